"""Walks a fused graph in order, giving each stored node a view and the steps that fill it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir import local_ops as ops
from nkern.infer.ir.local import Node
from nkern.infer.ir.routes import Route
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.ir.views import Buffer, View, is_row_major, row_major
from nkern.infer.passes.fusion import Fusion, Group, fuse
from nkern.infer.passes.programs import copy_kernel, write_kernel
from nkern.infer.passes.steps import COPIES, Collective, Kernel, Step, Teamwork

Strides = Mapping[int, tuple[int, ...]]


def schedule(
    nodes: list[Node], outputs: Sequence[Node | None], strides: Strides, rank: int, merges: bool
) -> tuple[list[Step], list[View | None]]:
    """Return the steps and each output's view. `strides` lists the inputs that are not row-major."""
    while True:
        scheduler = _Scheduler(fuse(nodes, [node for node in outputs if node], merges), strides, rank)
        for node in nodes:
            if node in scheduler.fusion.needed:
                scheduler.visit(node)
        if not scheduler.unmerged:
            return _with_waits(scheduler.steps), [scheduler.views[node] if node else None for node in outputs]
        nodes = [link for node in nodes for link in (_chain(node) if node in scheduler.unmerged else [node])]


def _with_waits(steps: Sequence[Step]) -> list[Step]:
    """End each collective that overlaps at the first step that reads its result."""
    running: dict[Buffer, Step] = {}
    ordered: list[Step] = []
    for step in steps:
        ordered += [running.pop(view.buffer) for view in step.views if view.buffer in running]
        ordered.append(step)
        if isinstance(step, Collective) and step.overlaps:
            running[step.views[-1].buffer] = Step("wait", step.views, step.ops, step.line)
    return [*ordered, *running.values()]


def _chain(node: Node) -> list[Node]:
    """Rewrite a reduction over several axes as one for each axis, which strides cannot get in the way of."""
    op = node.op
    assert isinstance(op, ops.Reduce)
    (x,) = node.inputs
    first, *others = op.axes
    links: list[Node] = []
    for axis in reversed(others):
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = replace(node, op=ops.Reduce(op.kind, (axis,)), inputs=(x,), shape=shape, size=math.prod(shape))
        links.append(x)
    node.op = ops.Reduce(op.kind, (first,))
    node.inputs = (x,)
    return [*links, node]


class _Scheduler:
    """Writes the steps of the nodes that must be stored.

    Attributes:
        unmerged: the reductions whose axes turned out not to merge into one, so that no kernel was written.
    """

    def __init__(self, fusion: Fusion, strides: Strides, rank: int) -> None:
        self.fusion = fusion
        self.strides = strides
        self.rank = rank
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []
        self.unmerged: set[Node] = set()

    def visit(self, node: Node) -> None:
        """Add the steps that compute a node, and note where its results then are."""
        if node.results:
            self.views.update(zip(node.results, self.store_several(node), strict=True))
        elif node not in self.views:
            self.views[node] = self.store(node)

    def store_several(self, node: Node) -> list[View]:
        results = [View.fresh(x.shape, x.dtype, x.device) for x in node.results]
        assert isinstance(node.op, ops.Routine)
        self.call(node, node.op, results)
        return results

    def store(self, node: Node) -> View:
        op = node.op
        if op.is_view and node.size:
            return self.move(node)
        match op:
            case ops.Input(index):
                buffer = Buffer("input", node.size * node.dtype.itemsize, index, device=node.device)
                strides = self.strides.get(index) or row_major(node.shape, node.dtype)
                return View(buffer, node.dtype, node.shape, strides)
            case ops.Constant(value):
                return View.constant(value, node.dtype, (), node.device)
        result = View.fresh(node.shape, node.dtype, node.device)
        if op.communicates:
            self.communicate(node, result)
        elif op.is_fusible:
            # It has no kernel of its own if it is empty, or if its first reader stores it.
            for group in self.fusion.groups.get(node, ()):
                self.steps += self.kernel(group, result)
        elif node.size:
            self.compute(node, result)
        return result

    def compute(self, node: Node, result: View) -> None:
        """Add the steps of an op that fuses with nothing."""
        if isinstance(node.op, ops.Assemble):
            self.assemble(node, node.op, result)
            return
        operands = [self.views[x] for x in node.inputs]
        about = (node.label,), node.line
        match node.op:
            case ops.Attention(reach, is_strict):
                self.steps.append(Kernel("attention", (*operands, result), *about, reach=reach, is_strict=is_strict))
            case ops.AttentionGradient(reach):
                results = _end_to_end(result, [x.shape for x in operands[:3]])
                self.steps.append(Kernel("attention_gradient", (*operands, *results), *about, writes=3, reach=reach))
            case ops.ScatterAdd():
                self.steps.append(Kernel("scatter_add", (*operands, result), *about))
            case ops.DeviceCopy():
                (source,) = operands
                if not is_row_major(source.shape, source.strides, source.dtype):
                    source = self.packed(source, node)
                self.steps.append(Step(COPIES[node.device == "cpu"], (source, result), *about))
            case _:
                raise AssertionError(f"{node.op} has no steps.")

    def call(self, node: Node, op: ops.Routine, results: Sequence[View]) -> None:
        """An update's copy is dropped by the buffer pass if its source then dies, as in `assemble`."""
        call = op.call
        views = [self.views[x] for x in node.inputs]
        about = (node.label,), node.line
        if call.updates:
            self.steps.append(copy_kernel(views.pop(0), results[0], node))
        if op.fault:
            views.insert(0, View(Buffer("fault", 16, fault=op.fault), dtypes.int64, (2,), (8,)))
        if isinstance(op, ops.DistributedRoutine):
            assert node.subject is not None
            route = Route(call.routine, tuple(sorted(call.team)), op.spec, op.spec)
            nbytes = _routine_traffic(call, views, results)
            step = Teamwork(
                call.routine,
                (*views, *results),
                *about,
                route,
                nbytes,
                subject=node.subject,
                call=call,
                writes=len(results),
            )
            self.steps.append(step)
        else:
            self.steps.append(Kernel("call", (*views, *results), *about, writes=len(results), call=call))

    def kernel(self, group: Group, result: View) -> list[Kernel]:
        kernel = write_kernel(group, self.views.__getitem__, result)
        if kernel is None:
            self.unmerged.update(node for node, _ in group.members if isinstance(node.op, ops.Reduce))
        return [kernel] if kernel else []

    def move(self, node: Node) -> View:
        source = self.views[node.inputs[0]]
        match node.op:
            case ops.Reindex(index):
                return source.reindexed(index, node.shape)
            case ops.Shift(shifts):
                return source.shifted(shifts)
        return source.reshaped(node.shape) or self.packed(source, node)

    def packed(self, source: View, node: Node) -> View:
        """Return a row-major copy, in the node's shape."""
        view = View.fresh(node.shape, node.dtype, source.buffer.device)
        self.steps.append(copy_kernel(source, view.strided(source.shape, row_major(source.shape, source.dtype)), node))
        return view

    def assemble(self, node: Node, op: ops.Assemble, result: View) -> None:
        """An update is a copy of the whole, then a store. The buffer pass drops the copy if its source then dies."""
        steps: list[Kernel] = []
        for group, (starts, strides, shifts) in zip(self.fusion.groups[node], op.places, strict=True):
            place = result.shifted(shifts).window(starts, group.root.shape, strides)
            kernels = self.kernel(group, place)
            base = self.views.get(node.inputs[0])
            if len(steps) == 1 and base and base.is_whole and base.size == result.size:
                kernels = [_reading_copy(kernel, base, result) for kernel in kernels]
            if steps and base and base.size == result.size and _reads(kernels, base.buffer):
                # Work out the new part first, or reading the old whole would keep it alive.
                part = View.fresh(place.shape, place.dtype, node.device)
                self.steps += self.kernel(group, part)
                kernels = [copy_kernel(part, place, node)]
            steps += [
                replace(k, ops=tuple(dict.fromkeys((*(k.ops if group.members else ()), node.label)))) for k in kernels
            ]
        self.steps += steps

    def communicate(self, node: Node, result: View) -> None:
        op = node.op
        assert isinstance(op, ops.Collective)
        assert node.subject is not None
        route = op.route
        head = route.kind, (*(self.views[x] for x in node.inputs), result), (node.label,), node.line, route
        itemsize = node.dtype.itemsize
        match op:
            case ops.AllReduce(overlaps=overlaps):
                count = 2 * node.size * (len(route.ranks) - 1) // len(route.ranks)
                step = Collective(*head, count * itemsize, overlaps=overlaps, subject=node.subject)
            case ops.ReduceScatter(cuts=cuts):
                count = node.inputs[0].size - node.size
                step = Collective(*head, count * itemsize, cuts=cuts, subject=node.subject)
            case ops.Exchange(_, sends, receives, fill):
                count = sum(math.prod(block.shape) for block in sends if block.peer != self.rank)
                step = Collective(*head, count * itemsize, sends, receives, fill, subject=node.subject)
        self.steps.append(step)


def _routine_traffic(call: ops.RoutineCall, operands: Sequence[View], results: Sequence[View]) -> int:
    """Return the bytes that a member of a distributed routine would send if the data were in random order."""
    size = len(call.team)
    if call.routine == SpecialRoutine.CARRY:
        # Each member sends the others one slice.
        own = operands[1]
        axis = dict(call.options)["axis"]
        return math.prod(n for at, n in enumerate(own.shape) if at != axis) * own.dtype.itemsize * (size - 1)
    if call.routine == SpecialRoutine.FETCH:
        moved: Sequence[View] = [*operands[1:], *results]
    else:
        moved = operands[1:] if call.routine == SpecialRoutine.DELIVER else operands
    return sum(x.size * x.dtype.itemsize for x in moved) * (size - 1) // size


def _end_to_end(flat: View, shapes: Sequence[Shape]) -> list[View]:
    views = []
    offset = 0
    for shape in shapes:
        views.append(View(flat.buffer, flat.dtype, shape, row_major(shape, flat.dtype), offset))
        offset += math.prod(shape) * flat.dtype.itemsize
    return views


def _reading_copy(kernel: Kernel, base: View, copy: View) -> Kernel:
    """Where a kernel loads from an array just what it then stores over in that array's copy, let it load the copy."""
    place = kernel.views[-1]
    if kernel.kind != "rows" or base.shape != copy.shape or not all(place.strides):
        return kernel
    loaded, same = {line.operand for line in kernel.program if line.op == "load"}, replace(place, buffer=base.buffer)
    return replace(kernel, views=tuple(place if x == same and at in loaded else x for at, x in enumerate(kernel.views)))


def _reads(kernels: Sequence[Kernel], buffer: Buffer) -> bool:
    return any(view.buffer is buffer for kernel in kernels for view in kernel.views)
