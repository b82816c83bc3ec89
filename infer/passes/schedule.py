"""Walks a fused graph in order, giving each stored node a view and the steps that fill it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.ir.local import Node
from nkern.infer.ir.views import Buffer, View, is_row_major, row_major
from nkern.infer.passes.boxing import Route
from nkern.infer.passes.fusion import COLLECTIVES, MOVES, Fusion, Group, fuse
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
                scheduler.views[node] = scheduler.store(node)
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
    first, *others = node.attributes["axes"]
    links: list[Node] = []
    for axis in reversed(others):
        (x,) = node.inputs
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        links.append(replace(node, shape=shape, attributes={**node.attributes, "axes": (axis,)}))
        node.inputs = (links[-1],)
    node.attributes["axes"] = (first,)
    return [*links, node]


class _Scheduler:
    def __init__(self, fusion: Fusion, strides: Strides, rank: int) -> None:
        self.fusion, self.strides, self.rank = fusion, strides, rank
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []
        self.unmerged: set[Node] = set()
        self.results: dict[Node, list[View]] = {}

    def store(self, node: Node) -> View:
        if node.op == "input":
            index = node.attributes["index"]
            buffer = Buffer("input", node.size * node.dtype.itemsize, index, device=node.device)
            return View(buffer, node.dtype, node.shape, self.strides.get(index) or row_major(node.shape, node.dtype))
        if node.op == "constant":
            return View.constant(node.attributes["value"], node.dtype, (), node.device)
        if node.op in ("call", "team"):
            return self.call(node)
        if node.op == "result" and node.inputs[0] in self.results:
            return self.results[node.inputs[0]][node.attributes["index"]]  # type: ignore[no-any-return]
        if node.op in MOVES and node.size:
            return self.move(node)
        result = View.fresh(node.shape, node.dtype, node.device)
        if node.op in COLLECTIVES:
            self.communicate(node, result)
        elif node.size and node.op in ("attention", "attention_gradient", "scatter_add"):
            self.steps.append(self.whole(node, result))
        elif node.size and node.op == "copy":
            source = self.views[node.inputs[0]]
            source = source if is_row_major(source.shape, source.strides, source.dtype) else self.packed(source, node)
            self.steps.append(Step(COPIES[node.device == "cpu"], (source, result), (node.label,), node.line))
        elif node.size and node.op == "assemble":
            self.assemble(node, result)
        elif node in self.fusion.groups:
            self.steps += self.kernel(self.fusion.groups[node][0], result)
        return result

    def whole(self, node: Node, result: View) -> Kernel:
        """Return a kernel that fuses with nothing. One with several results lays these `shapes` end to end."""
        attributes, results = dict(node.attributes), [result]
        if shapes := attributes.pop("shapes", None):
            starts = itertools.accumulate((math.prod(shape) * node.dtype.itemsize for shape in shapes), initial=0)
            pairs = zip(shapes, starts, strict=False)
            results = [View(result.buffer, node.dtype, x, row_major(x, node.dtype), start) for x, start in pairs]
        views = (*(self.views[x] for x in node.inputs), *results)
        return Kernel(node.op, views, (node.label,), node.line, writes=len(results), **attributes)

    def call(self, node: Node) -> View:
        """An update's copy is dropped by the buffer pass if its source then dies, as in `assemble`."""
        call, views = node.attributes["call"], [self.views[x] for x in node.inputs]
        self.results[node] = results = [
            View.fresh(shape, dtype, node.device) for shape, dtype in node.attributes["results"]
        ]
        about = (node.label,), node.line
        if call.updates:
            self.steps.append(copy_kernel(views.pop(0), results[0], node))
        if call.failure:
            fault = Buffer("fault", 16, fault=("linalg", call.failure, node.label, node.attributes["common"]))
            views.insert(0, View(fault, dtypes.int64, (2,), (8,)))
        if call.team:
            spec, size = node.attributes["spec"], len(call.team)
            route = Route(call.routine, tuple(sorted(call.team)), spec, spec)
            moved = [*views[1:], *results] if call.routine == "fetch" else views[call.routine == "deliver" :]
            nbytes = sum(x.size * x.dtype.itemsize for x in moved) * (size - 1) // size
            if call.routine == "carry":
                # Each member sends the others one slice.
                own, axis = views[1], dict(call.options)["axis"]
                nbytes = math.prod(own.shape[:axis] + own.shape[axis + 1 :]) * own.dtype.itemsize * (size - 1)
            details = {"subject": node.subject, "call": call, "writes": len(results)}
            self.steps.append(Teamwork(call.routine, (*views, *results), *about, route, nbytes, **details))
        else:
            self.steps.append(Kernel("call", (*views, *results), *about, writes=len(results), call=call))
        return results[0]

    def kernel(self, group: Group, result: View) -> list[Kernel]:
        kernel = write_kernel(group, self.views.__getitem__, result)
        if kernel is None:
            self.unmerged.update(node for node, _ in group.members if node.op == "reduce")
        return [kernel] if kernel else []

    def move(self, node: Node) -> View:
        source = self.views[node.inputs[0]]
        if node.op == "reindex":
            return source.reindexed(node.attributes["index"], node.shape)
        if node.op == "shift":
            return source.shifted(node.attributes["shifts"])
        return source.reshaped(node.shape) or self.packed(source, node)

    def packed(self, source: View, node: Node) -> View:
        """Return a row-major copy, in the node's shape."""
        view = View.fresh(node.shape, node.dtype, source.buffer.device)
        self.steps.append(copy_kernel(source, view.strided(source.shape, row_major(source.shape, source.dtype)), node))
        return view

    def assemble(self, node: Node, result: View) -> None:
        """An update is a copy of the whole, then a store. The buffer pass drops the copy if its source then dies."""
        steps: list[Kernel] = []
        for group, (starts, strides, shifts) in zip(self.fusion.groups[node], node.attributes["places"], strict=True):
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
        attributes = node.attributes
        route = attributes["route"]
        sends, receives = tuple(attributes.get("sends", ())), tuple(attributes.get("receives", ()))
        if node.op == "all_reduce":
            count = 2 * node.size * (len(route.ranks) - 1) // len(route.ranks)
        elif node.op == "reduce_scatter":
            count = node.inputs[0].size - node.size
        else:
            count = sum(math.prod(shape) for peer, _, shape in sends if peer != self.rank)
        views = (*(self.views[x] for x in node.inputs), result)
        details = (
            count * node.dtype.itemsize,
            sends,
            receives,
            attributes.get("fill"),
            attributes.get("overlaps", False),
            attributes.get("cuts", ()),
        )
        self.steps.append(
            Collective(route.kind, views, (node.label,), node.line, route, *details, subject=node.subject)
        )


def _reading_copy(kernel: Kernel, base: View, copy: View) -> Kernel:
    """Where a kernel loads from an array just what it then stores over in that array's copy, let it load the copy."""
    place = kernel.views[-1]
    if kernel.kind != "rows" or base.shape != copy.shape or not all(place.strides):
        return kernel
    loaded, same = {line.operand for line in kernel.program if line.op == "load"}, replace(place, buffer=base.buffer)
    return replace(kernel, views=tuple(place if x == same and at in loaded else x for at, x in enumerate(kernel.views)))


def _reads(kernels: Sequence[Kernel], buffer: Buffer) -> bool:
    return any(view.buffer is buffer for kernel in kernels for view in kernel.views)
