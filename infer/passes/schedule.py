"""Walks a fused graph in order, giving each stored node a view and the steps that fill it."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.ir import local_ops as ops
from nkern.infer.ir import steps as ir
from nkern.infer.ir.local import Node
from nkern.infer.ir.routes import Route, RouteKind
from nkern.infer.ir.row_programs import LOAD
from nkern.infer.ir.steps import Collective, FusedKernel, RowStep, Step
from nkern.infer.ir.sweeps import LocalStencilLoop, StencilLoopStep
from nkern.infer.ir.views import Buffer, BufferKind, View, identity_map, is_row_major, row_major
from nkern.infer.passes.destinations import destinations
from nkern.infer.passes.fusion import Fusion, Group
from nkern.infer.passes.loops import LocalLoop, LoopStep
from nkern.infer.passes.patches import LEAST
from nkern.infer.passes.pitches import padded_nodes
from nkern.infer.passes.programs import write_kernel

Strides = Mapping[int, tuple[int, ...]]

# The most that an update copies of its operands so as to be in place, as a share of its result.
_SET_ASIDE = 1 / 8


def schedule(
    nodes: list[Node], outputs: Sequence[Node | None], strides: Strides, rank: int, merges: bool
) -> tuple[list[Step], list[View | None]]:
    """Return the steps and each output's view. `strides` lists the inputs that are not row-major."""
    while True:
        fusion = Fusion(nodes, [node for node in outputs if node], merges)
        scheduler = _Scheduler(fusion, padded_nodes(nodes, outputs), strides, rank)
        scheduler.views |= destinations([node for node in nodes if node in fusion.needed], outputs)
        for node in nodes:
            if node in fusion.needed:
                scheduler.visit(node)
        if not scheduler.unmerged:
            return _with_waits(scheduler.steps), [scheduler.views[node] if node else None for node in outputs]
        nodes = [link for node in nodes for link in (_chain(node) if node in scheduler.unmerged else [node])]


def _with_waits(steps: Sequence[Step]) -> list[Step]:
    """End each collective that overlaps at the first step that reads its result."""
    running: dict[Buffer, Step] = {}
    ordered: list[Step] = []
    for step in steps:
        if running:
            ordered += [running.pop(view.buffer) for view in step.views if view.buffer in running]
        ordered.append(step)
        if isinstance(step, Collective) and step.overlaps:
            running[step.views[-1].buffer] = ir.WaitStep(step.views, step.ops, step.line)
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
        x = replace(node, op=ops.Reduce(op.reduction, (axis,)), inputs=(x,), shape=shape, size=math.prod(shape))
        links.append(x)
    node.op = ops.Reduce(op.reduction, (first,))
    node.inputs = (x,)
    return [*links, node]


class _Scheduler:
    """Writes the steps of the nodes that must be stored."""

    def __init__(self, fusion: Fusion, padded: Collection[Node], strides: Strides, rank: int) -> None:
        self.fusion = fusion
        self.padded = padded
        self.strides = strides
        self.rank = rank
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []
        # The reductions whose axes turned out not to merge into one, so that no kernel was written.
        self.unmerged: set[Node] = set()

    def visit(self, node: Node) -> None:
        """Add the steps that compute a node, and note where its results then are."""
        if node.results:
            results = [self.views.get(x) or View.fresh(x.shape, x.dtype, x.device) for x in node.results]
            self.views.update(zip(node.results, results, strict=True))
            if isinstance(node.op, LocalLoop):
                self.loop(node, node.op, results)
            elif isinstance(node.op, LocalStencilLoop):
                self.stencil_loop(node, node.op, results)
            elif isinstance(node.op, ops.FlashAttention | ops.FlashGradient):
                self.flash(node, node.op, results)
            else:
                assert isinstance(node.op, ops.Routine)
                self.call(node, node.op, results)
        elif node not in self.views:
            self.views[node] = self.store(node)

    def loop(self, node: Node, op: LocalLoop, results: Sequence[View]) -> None:
        """A carry's copy is dropped by the buffer pass if its first value then dies."""
        operands = [self.dense(x, x) for x in node.inputs[op.carries :]]
        for x, carry in zip(node.inputs[: op.carries], results, strict=False):
            if carry.size:
                self.steps.append(_copy(self.views[x], carry, node))
        self.steps.append(LoopStep((*operands, *results), (node.label,), node.line, op.loop, len(results)))

    def stencil_loop(self, node: Node, op: LocalStencilLoop, results: Sequence[View]) -> None:
        operands = [self.dense(x, x) for x in node.inputs[op.carries :]]
        for x, carry in zip(node.inputs[: op.carries], results, strict=False):
            self.steps.append(_copy(self.views[x], carry, node))
        self.steps.append(StencilLoopStep((*operands, *results), (node.label,), node.line, op.schedule, len(results)))

    def flash(self, node: Node, op: ops.FlashAttention | ops.FlashGradient, results: Sequence[View]) -> None:
        common = ((*(self.views[x] for x in node.inputs), *results), (node.label,), node.line, op.reach)
        if isinstance(op, ops.FlashGradient):
            self.steps.append(ir.FlashGradientStep(*common, op.is_scaled))
        else:
            self.steps.append(ir.FlashStep(*common))

    def store(self, node: Node) -> View:
        op = node.op
        if op.is_view and node.size:
            return self.move(node)
        match op:
            case ops.Input(index):
                buffer = Buffer(BufferKind.INPUT, node.size * node.dtype.itemsize, index, device=node.device)
                strides = self.strides.get(index) or row_major(node.shape, node.dtype)
                return View(buffer, node.dtype, node.shape, strides)
            case ops.Constant(value):
                return View.constant(value, node.dtype, (), node.device)
        allocate = View.padded if node in self.padded else View.fresh
        result = allocate(node.shape, node.dtype, node.device)
        if op.is_fusible:
            # It has no kernel of its own if it is empty, or if its first reader stores it.
            for group in self.fusion.groups.get(node, ()):
                self.steps += self.kernel(group, result)
        elif isinstance(op, ops.Collective):
            self.steps.append(self.collective(node, op, result))
        elif node.size and isinstance(op, ops.Assemble):
            self.assemble(node, op, result)
        elif node.size:
            self.steps.append(self.unfused(node, result))
        return result

    def move(self, node: Node) -> View:
        source = self.views[node.inputs[0]]
        match node.op:
            case ops.Reindex(index):
                return source.reindexed(index, node.shape)
            case ops.Shift(shifts):
                return source.shifted(shifts)
        return source.reshaped(node.shape) or self.packed(source, node)

    def dense(self, x: Node, reader: Node) -> View:
        """Return a stored node in row-major order, which may take a copy."""
        view = self.views[x]
        return view if is_row_major(view.shape, view.strides, view.dtype) else self.packed(view, reader)

    def packed(self, source: View, node: Node) -> View:
        """Return a row-major copy, in the node's shape."""
        view = View.fresh(node.shape, node.dtype, source.buffer.device)
        self.steps.append(_copy(source, view.strided(source.shape, row_major(source.shape, source.dtype)), node))
        return view

    def kernel(self, group: Group, result: View) -> list[FusedKernel]:
        kernel = write_kernel(group, self.views, result)
        if kernel is None:
            self.unmerged.update(node for node, _ in group.members if isinstance(node.op, ops.Reduce))
        return [kernel] if kernel else []

    def unfused(self, node: Node, result: View) -> Step:
        operands = [self.views[x] for x in node.inputs]
        labels = (node.label,)
        match node.op:
            case ops.Attention(reach, is_strict):
                return ir.AttentionStep((*operands, result), labels, node.line, reach, is_strict)
            case ops.AttentionGradient(reach):
                starts = itertools.accumulate([x.size * result.dtype.itemsize for x in operands[:2]], initial=0)
                results = [
                    View(result.buffer, result.dtype, x.shape, row_major(x.shape, result.dtype), start)
                    for x, start in zip(operands, starts, strict=False)
                ]
                return ir.AttentionGradientStep((*operands, *results), labels, node.line, reach)
            case ops.ScatterAdd():
                return ir.ScatterStep((*operands, result), labels, node.line)
            case ops.DeviceCopy():
                return ir.CopyStep((self.dense(node.inputs[0], node), result), labels, node.line)
        raise AssertionError(f"{node.op} has no step.")

    def collective(self, node: Node, op: ops.Collective, result: View) -> Collective:
        assert node.subject is not None
        views = (*(self.views[x] for x in node.inputs), result)
        common = (views, (node.label,), node.line, op.route, node.subject)
        match op:
            case ops.AllReduce():
                return ir.AllReduceStep(*common, op.overlaps)
            case ops.ReduceScatter():
                return ir.ReduceScatterStep(*common, op.cuts)
            case ops.Exchange():
                return ir.ExchangeStep(*common, self.rank, op.sends, op.receives, op.fill)
        raise AssertionError(f"{op} has no step.")

    def call(self, node: Node, op: ops.Routine, results: Sequence[View]) -> None:
        """An update's copy is dropped by the buffer pass if its source then dies, as in `assemble`."""
        call = op.call
        operands = [self.views[x] for x in node.inputs]
        if call.updates:
            self.steps.append(_copy(operands.pop(0), results[0], node))
        if op.fault:
            operands.insert(0, View(Buffer.for_fault(op.fault, "cpu"), dtypes.int64, (2,), (8,)))
        common = ((*operands, *results), (node.label,), node.line)
        if isinstance(op, ops.DistributedRoutine):
            assert node.subject is not None
            route = Route(RouteKind.ROUTINE, tuple(sorted(call.ranks)), op.spec, op.spec)
            self.steps.append(ir.DistributedRoutineStep(*common, route, node.subject, call, len(results)))
        else:
            self.steps.append(ir.RoutineStep(*common, call, len(results)))

    def assemble(self, node: Node, op: ops.Assemble, result: View) -> None:
        """An update is a copy of the whole, then a store. The buffer pass drops the copy if its source then dies."""
        base = self.views.get(node.inputs[0])
        if base and base.size != result.size:
            base = None
        steps: list[FusedKernel] = []
        for group, (starts, strides, shifts) in zip(self.fusion.groups[node], op.places, strict=True):
            place = result.shifted(shifts).window(starts, group.root.shape, strides)
            kernels = self.kernel(group, place)
            if len(steps) == 1 and base and base.is_whole:
                kernels = [_reading_copy(kernel, base, result) for kernel in kernels]
                kernels = [self.with_repeats_set_aside(kernel, base, node) for kernel in kernels]
            if steps and base and any(view.buffer is base.buffer for kernel in kernels for view in kernel.views):
                # Work out the new part first, or reading the old whole would keep it alive.
                part = View.fresh(place.shape, place.dtype, node.device)
                self.steps += self.kernel(group, part)
                kernels = [_copy(part, place, node)]
            for kernel in kernels:
                labels = (*kernel.ops, node.label) if group.members else (node.label,)
                steps.append(replace(kernel, ops=tuple(dict.fromkeys(labels))))
        self.steps += steps

    def with_repeats_set_aside(self, kernel: FusedKernel, base: View, node: Node) -> FusedKernel:
        """Copy first what a large update still reads of its base, if that is little, as an elimination's pivots are.

        The update can then be in place, where its whole result would have needed a copy.
        """
        size = kernel.views[-1].size
        if not isinstance(kernel, RowStep) or kernel.reduces or kernel.device != "cpu" or size < LEAST:
            return kernel
        loaded = {line.operand for line in kernel.program if line.op is LOAD}
        sources = {at: _without_repeats(x) for at, x in enumerate(kernel.views) if x.buffer is base.buffer}
        if not loaded.issuperset(sources) or sum(x.size for x in sources.values()) > _SET_ASIDE * size:
            return kernel
        views = list(kernel.views)
        for at, source in sources.items():
            aside = View.fresh(source.shape, source.dtype, kernel.device)
            self.steps.append(_copy(source, aside, node))
            views[at] = aside.reindexed(identity_map(source.shape), views[at].shape)
        return replace(kernel, views=tuple(views))


def _without_repeats(view: View) -> View:
    shape = tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True))
    return view.strided(shape, view.strides)


def _copy(source: View, result: View, node: Node) -> RowStep:
    return RowStep.copy(source, result, (node.label,), node.line)


def _reading_copy(kernel: FusedKernel, base: View, copy: View) -> FusedKernel:
    """Let a kernel that stores into an array's copy load from the copy too, wherever that has the same values.

    It does if the kernel loads just what it then stores over, or nothing that it stores, as the rows of a sweep do.
    """
    place = kernel.views[-1]
    if not isinstance(kernel, RowStep) or base.shape != copy.shape or not all(place.strides):
        return kernel
    loaded = {line.operand for line in kernel.program if line.op is LOAD}
    views = list(kernel.views)
    for at, view in enumerate(views):
        if view.buffer is base.buffer and at in loaded:
            in_copy = replace(view, buffer=place.buffer)
            if in_copy == place or in_copy.is_apart_from(place):
                views[at] = in_copy
    return replace(kernel, views=tuple(views))
