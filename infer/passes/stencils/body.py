"""Plans one iteration of a loop as if one rank held every tensor, and finds the elements that each kernel touches."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir import local_ops, regions
from nkern.infer.ir.graph import Region, Value
from nkern.infer.ir.local import LocalGraph, LoweringContext, Node
from nkern.infer.ir.numbers import Tape
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import Buffer, BufferKind, IndexMap, View, row_major
from nkern.infer.layout.spec import Shard
from nkern.infer.passes.buffers import work_in_place
from nkern.infer.passes.lineage import Lineage
from nkern.infer.passes.patches import by_patches
from nkern.infer.passes.peephole import cheapened
from nkern.infer.passes.schedule import schedule
from nkern.infer.passes.selections import drop_covered_selections
from nkern.infer.passes.simplify import simplify

# Finding the dependences takes time that grows with the square of the kernels, and of the iterations in a rotation.
_MOST_KERNELS = 256
_LONGEST_ROTATION = 6


class UnsuitableError(Exception):
    """A loop cannot be blocked, or would not gain by it. It then runs as any other does."""


class Array(NamedTuple):
    """Memory that a body works in. `parameter` is the position of the one that it starts with, if any."""

    shape: Shape
    dtype: DType
    parameter: int | None


class Access(NamedTuple):
    """The elements of an array that one of a kernel's views has."""

    view: int
    array: int
    index_map: IndexMap
    writes: bool


class BodyKernel(NamedTuple):
    """A kernel, each of whose axes runs along one axis of each array. Its other views are only read, as they are."""

    step: RowStep
    accesses: tuple[Access, ...]

    @property
    def shape(self) -> Shape:
        return self.step.views[-1].shape


@dataclass(frozen=True)
class Body:
    """One iteration.

    Attributes:
        arrays: the carries come first.
        successors: for each array, the one whose memory it has in the next iteration.
        digest: a hash of its ops, for fingerprints.
    """

    kernels: Sequence[BodyKernel]
    arrays: Sequence[Array]
    carries: int
    successors: Sequence[int]
    digest: int

    @property
    def nbytes(self) -> int:
        """The memory that its kernels touch, with what they only read."""
        buffers = {view.buffer for kernel in self.kernels for view in kernel.step.views}
        return sum(buffer.nbytes for buffer in buffers)

    @property
    def rotation(self) -> list[list[int]]:
        """For each iteration until they repeat, whose memory each array has."""
        owners = [list(range(len(self.arrays)))]
        while (following := [owners[-1][successor] for successor in self.successors]) != owners[0]:
            owners.append(following)
        return owners


def plan_body(region: Region, fields: Collection[int]) -> Body:
    """Plan a region whose results are the next values of its first parameters, the carries.

    Other parameters that are among the `fields` become arrays too.
    """
    carries = len(region.results)
    # A stencil reads no run-time number.
    graph, results = regions.as_graph(region, [x.spec for x in region.parameters], Tape())
    values, results = simplify(graph.values, results, True)
    nodes, outputs = _lowered(values, results)
    drop_covered_selections(nodes, outputs)
    nodes = by_patches(cheapened(nodes, outputs), outputs, range(carries))
    steps, views = schedule(nodes, outputs, {}, 0, True)
    steps, views = work_in_place(steps, views, range(carries))
    kernels = [step for step in steps if isinstance(step, RowStep)]
    if len(kernels) != len(steps) or not 0 < len(kernels) <= _MOST_KERNELS:
        raise UnsuitableError

    parameters = [*range(carries), *fields]
    arrays = [Array(region.parameters[at].shape, region.parameters[at].dtype, at) for at in parameters]
    numbers: dict[Buffer, int] = {}
    for view in filter(None, [*(view for kernel in kernels for view in kernel.views), *views]):
        buffer = view.buffer
        if buffer.kind is BufferKind.INPUT and buffer.index in parameters:
            numbers[buffer] = parameters.index(buffer.index)
        elif buffer.kind in (BufferKind.TEMPORARY, BufferKind.OUTPUT) and buffer not in numbers:
            if buffer.shape is None:
                raise UnsuitableError
            numbers[buffer] = len(arrays)
            arrays.append(Array(buffer.shape, view.dtype, None))

    lineage = Lineage(values, results[0].placement.ranks[0])
    digest = hash(tuple(recipe.digest for recipe in map(lineage.recipe, results) if recipe))
    successors = _successors(views, numbers, arrays)
    body = Body([_unmerged(kernel, numbers, arrays) for kernel in kernels], arrays, carries, successors, digest)
    if len(body.rotation) > _LONGEST_ROTATION:
        raise UnsuitableError
    return body


def _lowered(values: Sequence[Value], results: Sequence[Value]) -> tuple[list[Node], list[Node]]:
    """Return the nodes of whole tensors, and for each result one that has memory of its own."""
    graph = LocalGraph()
    nodes: dict[Value, Node] = {}
    for value in values:
        graph.label, graph.line = value.label, value.line
        operands = [nodes[x] for x in value.inputs]
        shards = [_whole(x) for x in value.inputs]
        specs = value.signature.inputs
        context = LoweringContext(graph, operands, specs, shards, _whole(value), value.dtype, value.output)
        nodes[value] = value.op.lower(context)
    outputs: list[Node] = []
    for value in results:
        graph.label, graph.line = value.label, value.line
        node = nodes[value]
        is_captured = isinstance(node.op, local_ops.Input) and node.op.index >= len(results)
        is_shared = node.op.is_view or is_captured or node in outputs
        outputs.append(graph.copy(node) if is_shared else node)
    return graph.nodes, outputs


def _whole(value: Value) -> Shard:
    return Shard(0, (0,) * value.ndim, value.shape)


def _successors(outputs: Sequence[View | None], numbers: dict[Buffer, int], arrays: Sequence[Array]) -> list[int]:
    """Each carry moves to where the body left it. A new array that it moves to is replaced by one that is left over."""
    successors = list(range(len(arrays)))
    for carry, view in enumerate(outputs):
        if view is None or not view.is_whole or view.buffer not in numbers:
            raise UnsuitableError
        successors[carry] = numbers[view.buffer]
    carries = range(len(outputs))
    taken = successors[: len(outputs)]
    if len(set(taken)) < len(taken) or not all(_are_alike(arrays[carry], arrays[taken[carry]]) for carry in carries):
        raise UnsuitableError
    spare = [carry for carry in carries if carry not in taken]
    for new in taken:
        if new not in carries:
            if arrays[new].parameter is not None:
                raise UnsuitableError
            successors[new] = next(carry for carry in spare if _are_alike(arrays[carry], arrays[new]))
            spare.remove(successors[new])
    return successors


def _are_alike(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.dtype.itemsize == b.dtype.itemsize


def _unmerged(kernel: RowStep, numbers: dict[Buffer, int], arrays: Sequence[Array]) -> BodyKernel:
    """Split each axis of a kernel that runs through several axes of an array."""
    viewed = [(at, numbers[view.buffer]) for at, view in enumerate(kernel.views) if view.buffer in numbers]
    for at, number in viewed:
        while split := _overrun(kernel.views[at], arrays[number]):
            kernel = replace(kernel, views=tuple(_split(view, *split) for view in kernel.views))
    first_result = len(kernel.operands)
    accesses = [
        Access(at, number, _index_map(kernel.views[at], arrays[number]), at >= first_result) for at, number in viewed
    ]
    return BodyKernel(kernel, tuple(accesses))


def _directions(view: View, array: Array) -> list[tuple[int, int, int]]:
    """Return each axis along which a view moves, the array's axis that it moves along, and the step."""
    if view.shifts or view.dtype.itemsize != array.dtype.itemsize:
        raise UnsuitableError
    pitches = [(axis, pitch) for axis, pitch in enumerate(row_major(array.shape, array.dtype)) if array.shape[axis] > 1]
    found = []
    for own, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if stride and extent > 1:
            axis, pitch = next((axis, pitch) for axis, pitch in pitches if stride % pitch == 0)
            found.append((own, axis, stride // pitch))
    return found


def _overrun(view: View, array: Array) -> tuple[int, int] | None:
    """Return an axis of a view that is longer than the array's, and how many of its elements the array's has."""
    for own, axis, step in _directions(view, array):
        if abs(step) * (view.shape[own] - 1) >= array.shape[axis]:
            inner, rest = divmod(array.shape[axis], abs(step))
            if rest or inner < 2 or view.shape[own] % inner:
                raise UnsuitableError
            return own, inner
    return None


def _split(view: View, axis: int, inner: int) -> View:
    shape = (*view.shape[:axis], view.shape[axis] // inner, inner, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], view.strides[axis] * inner, *view.strides[axis:])
    return view.strided(shape, strides)


def _index_map(view: View, array: Array) -> IndexMap:
    starts = np.unravel_index(view.offset // array.dtype.itemsize, array.shape)
    index = [(-1, int(start), 0) for start in starts]
    for own, axis, step in _directions(view, array):
        taken_by, start, _ = index[axis]
        last = start + step * (view.shape[own] - 1)
        if taken_by >= 0 or not 0 <= last < array.shape[axis]:
            raise UnsuitableError
        index[axis] = (own, start, step)
    return tuple(index)
