"""One rank's graph, which lowering writes and fusion reads."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir import local_ops as ops
from nkern.infer.ir import scalar
from nkern.infer.ir.local_ops import LocalOp, Place, RoutineCall
from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.routes import PeerBlock, Route
from nkern.infer.ir.row_programs import REDUCTIONS
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.ir.views import FIRST, Fault, Index, Shifts
from nkern.infer.layout.spec import Shard, TensorSpec

ArrayType = tuple[Shape, DType]


@dataclass(eq=False, slots=True)
class Node:
    """An op, and the array that it gives on this rank.

    The node of an op with several results is no array itself. It lists `results`, each of which is a node.

    Attributes:
        label: the public call that it belongs to.
        line: the user's `file:line`.
        subject: what a collective's members compare the fingerprints of.
        passes: how many passes over large tensors come before it. It is 0 for a node that lowering did not make.
    """

    op: LocalOp
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: DType
    label: str
    line: str
    device: str
    subject: Subject | None
    size: int
    passes: int = 0
    results: tuple["Node", ...] = field(default=(), repr=False)


class Part(NamedTuple):
    """A value, and where it goes in a larger one."""

    value: Node
    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shifts: Shifts = ()

    @classmethod
    def at(cls, value: Node, starts: Sequence[int] = ()) -> "Part":
        """Return the part that fills the block beginning at `starts`, or at the origin."""
        ndim = len(value.shape)
        return cls(value, tuple(starts) or (0,) * ndim, (1,) * ndim)

    @property
    def place(self) -> Place:
        return Place(self.starts, self.steps, self.shifts)


class LoweringContext(NamedTuple):
    """What a primitive's `lower` is told: the graph, its operands, and where each shard lies in its tensor.

    `shard` and `dtype` are those of the result that is wanted, which is number `output` among the primitive's.
    """

    graph: "LocalGraph"
    inputs: Sequence[Node]
    input_specs: Sequence[TensorSpec]
    input_shards: Sequence[Shard]
    shard: Shard
    dtype: DType
    output: int


class LocalGraph:
    """Builds nodes in execution order. Each takes the label, line, device and subject that are current then.

    A method that is named for one of `local_ops` takes that op's operands, and works out the result's shape.

    Attributes:
        shared: nodes that serve several primitives, under keys of those primitives' choosing.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.shared: dict[Hashable, list[Node]] = {}
        self.label = self.line = ""
        self.device = "cpu"
        self.subject: Subject | None = None
        self.passes = 0

    def add(self, op: LocalOp, inputs: Sequence[Node], shape: Shape, dtype: DType) -> Node:
        node = Node(op, tuple(inputs), shape, dtype, self.label, self.line, self.device, self.subject, math.prod(shape))
        node.passes = self.passes
        self.nodes.append(node)
        return node

    def add_several(self, op: LocalOp, inputs: Sequence[Node], types: Sequence[ArrayType]) -> list[Node]:
        """Append an op that has several results, and return those."""
        node = self.add(op, inputs, (), dtypes.bool_)
        results = [self.add(ops.Result(index), [node], shape, dtype) for index, (shape, dtype) in enumerate(types)]
        node.results = tuple(results)
        return results

    def input(self, index: int, shape: Shape, dtype: DType) -> Node:
        return self.add(ops.Input(index), (), shape, dtype)

    def constant(self, value: Scalar, dtype: DType, shape: Shape = ()) -> Node:
        return self.broadcast(self.add(ops.Constant(value), (), (), dtype), shape)

    def iota(self, start: int, axis: int, shape: Shape) -> Node:
        """Return int64s that count from `start` along one axis of `shape`."""
        counter = self.add(ops.Iota(start), (), (shape[axis],), dtypes.int64)
        return self.reindex(counter, [(axis, 0, 1)], shape)

    def reindex(self, x: Node, index: Sequence[Index], shape: Shape) -> Node:
        """Return `x` transposed, sliced or broadcast: `index` has an entry for each axis of `x`."""
        if shape == x.shape and all(entry == (axis, 0, 1) for axis, entry in enumerate(index)):
            return x
        index = [FIRST if extent == 1 else entry for entry, extent in zip(index, x.shape, strict=True)]
        return self.add(ops.Reindex(tuple(index)), [x], shape, x.dtype)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        index = [(axes.index(axis), 0, 1) for axis in range(len(axes))]
        return self.reindex(x, index, tuple([x.shape[axis] for axis in axes]))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if shape == x.shape:
            return x
        first = len(shape) - len(x.shape)
        return self.reindex(x, [(axis, 0, 1) for axis in range(first, len(shape))], shape)

    def window(self, x: Node, starts: Sequence[int], shape: Shape) -> Node:
        """Return the block of `x` with this shape that begins at `starts`."""
        return self.reindex(x, [(axis, start, 1) for axis, start in enumerate(starts)], shape)

    def shift(self, x: Node, shifts: Shifts) -> Node:
        return self.add(ops.Shift(shifts), [x], x.shape, x.dtype) if shifts else x

    def reshape(self, x: Node, shape: Shape) -> Node:
        if [extent for extent in x.shape if extent != 1] != [extent for extent in shape if extent != 1]:
            # It needs its operand stored, which should not be a wide copy.
            narrow = self.before_widening(x)
            return self.cast(self.add(ops.Reshape(), [narrow], shape, narrow.dtype), x.dtype)
        # Only axes of extent 1 come or go, which an index map can say. That can fuse.
        targets = (axis for axis, extent in enumerate(shape) if extent != 1)
        return self.reindex(x, [FIRST if extent == 1 else (next(targets), 0, 1) for extent in x.shape], shape)

    def map(self, function: ScalarOp, inputs: Sequence[Node], dtype: DType, shape: Shape) -> Node:
        """Return a scalar op of operands that broadcast to `shape`."""
        return self.add(ops.Map(function), [self.broadcast(x, shape) for x in inputs], shape, dtype)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype == dtype:
            return x
        if isinstance(x.op, ops.Reshape) and isinstance(x.inputs[0].op, ops.Map) and _narrows(x.dtype, dtype):
            # The reshape needs its operand stored, which then is narrow.
            return self.add(ops.Reshape(), [self.cast(x.inputs[0], dtype)], x.shape, dtype)
        return self.map(scalar.cast, [x], dtype, x.shape)

    def before_widening(self, x: Node) -> Node:
        """Return the same values in a narrower float, if `x` was cast from one."""
        if not isinstance(x.op, ops.Map) or x.op.function is not scalar.cast:
            return x
        (narrow,) = x.inputs
        is_widened = _narrows(x.dtype, narrow.dtype) and narrow.device == x.device
        return self.before_widening(narrow) if is_widened else x

    def copy(self, x: Node) -> Node:
        """Return `x` as computed by a kernel, so that storing it takes memory of its own."""
        return self.map(scalar.cast, [x], x.dtype, x.shape)

    def check(
        self, inputs: Sequence[Node], shape: Shape, error: tuple[str, str], is_common: bool, is_required: bool
    ) -> Node:
        """Return the second of two operands, reporting a kind of error and a message wherever the first is false."""
        op = ops.Check(scalar.check, Fault(*error, self.label, is_common), is_required)
        return self.add(op, [self.broadcast(x, shape) for x in inputs], shape, inputs[1].dtype)

    def reduce(self, kind: str, x: Node, axes: Sequence[int], dtype: DType) -> Node:
        """Return the reduction of `x` over `axes`, which stay, with extent 1."""
        if x.dtype == dtypes.bool_:
            kind = {"sum": "max", "prod": "min"}.get(kind, kind)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        if x.size == 0:
            return self.constant(0 if kind == "sum" else dtypes.identity(kind, dtype), dtype, shape)
        if shape != x.shape:
            axes = tuple(axis for axis in sorted(axes) if x.shape[axis] != 1)
            x = self.add(ops.Reduce(REDUCTIONS[kind], axes), [x], shape, dtypes.widened(x.dtype))
        return self.cast(x, dtype)

    def matmul(self, a: Node, b: Node, dtype: DType) -> Node:
        return self.add(ops.Matmul(), [a, b], (*a.shape[:-1], b.shape[-1]), dtype)

    def gather(self, positions: Node, data: Node, axis: int) -> Node:
        return self.add(ops.Gather(axis), [positions, data], positions.shape, data.dtype)

    def scatter_add(self, positions: Node, values: Node, rows: int) -> Node:
        batch, _, width = values.shape
        return self.add(ops.ScatterAdd(), [positions, values], (batch, rows, width), dtypes.widened(values.dtype))

    def attention(self, operands: Sequence[Node], dtype: DType, reach: int, is_strict: bool) -> Node:
        q, _, v, *_ = operands
        return self.add(ops.Attention(reach, is_strict), operands, (*q.shape[:-1], v.shape[-1]), dtype)

    def attention_gradient(self, operands: Sequence[Node], dtype: DType, reach: int) -> list[Node]:
        """Return the gradients of q, k and v, given those, the scale, the result's gradient and perhaps a mask."""
        size = sum(x.size for x in operands[:3])
        joined = self.add(ops.AttentionGradient(reach), operands, (size,), dtype)
        return self.unpack(joined, [x.shape for x in operands[:3]])

    def unpack(self, flat: Node, shapes: Sequence[Shape]) -> list[Node]:
        """Return the arrays of these shapes that lie end to end in a node of one axis."""
        sizes = [math.prod(shape) for shape in shapes]
        runs = zip(itertools.accumulate(sizes, initial=0), sizes, shapes, strict=False)
        return [self.reshape(self.window(flat, [start], (size,)), shape) for start, size, shape in runs]

    def assemble(self, parts: Sequence[Part], shape: Shape, dtype: DType, is_piecewise: bool = False) -> Node:
        parts = [part for part in parts if part.value.size]
        op = ops.Assemble(tuple([part.place for part in parts]), is_piecewise)
        return self.add(op, [part.value for part in parts], shape, dtype)

    def piecewise(self, parts: Sequence[Part], shape: Shape, dtype: DType) -> Node:
        """Return `assemble` of parts that cover the block and do not overlap."""
        for part in parts:
            if part.value.shape == shape:
                return part.value
        return self.assemble(parts, shape, dtype, is_piecewise=True)

    def on_host(self, x: Node) -> Node:
        """Return `x` in the host's memory, copying it there at most once."""
        if x.device == "cpu":
            return x
        if isinstance(x.op, ops.DeviceCopy | ops.Map) and len(x.inputs) == 1:
            (source,) = x.inputs
            if (source.device, source.shape, source.dtype) == ("cpu", x.shape, x.dtype):
                return source
        key = (x, "cpu")
        if key not in self.shared:
            copy = self.add(ops.DeviceCopy(), [x], x.shape, x.dtype)
            copy.device = "cpu"
            self.shared[key] = [copy]
        return self.shared[key][0]

    def call(
        self, call: RoutineCall, inputs: Sequence[Node], specs: Sequence[TensorSpec], types: Sequence[ArrayType]
    ) -> list[Node]:
        """Return a routine's results. `specs` are its operands' layouts. The same call is made only once."""
        # Options that are equal may still differ, as 2 and 2.0 do.
        key = (call, repr(call.options), *types, *inputs)
        if key not in self.shared:
            is_common = all(spec.is_broadcast for spec in specs)
            fault = Fault("linalg", call.failure, self.label, is_common) if call.failure else None
            op = ops.DistributedRoutine(call, fault, specs[0]) if call.ranks else ops.Routine(call, fault)
            self.shared[key] = self.add_several(op, inputs, types)
        return self.shared[key]

    def exchange_edges(
        self, x: Node, route: Route, leaving: Sequence[PeerBlock], arriving: Sequence[PeerBlock]
    ) -> list[Part]:
        """Send blocks of `x`, packed end to end, and return those that arrive, each with its place."""
        sends, sent = _end_to_end(leaving)
        receives, received = _end_to_end(arriving)
        packed = []
        for block, run in zip(leaving, sends, strict=True):
            edge = self.window(x, block.starts, block.shape)
            packed.append(Part.at(self.reshape(edge, run.shape), run.starts))
        message = [self.piecewise(packed, (sent,), x.dtype)] if packed else []
        flat = self.add(ops.Exchange(route, sends, receives), message, (received,), x.dtype)
        edges = self.unpack(flat, [block.shape for block in arriving])
        return [Part.at(edge, block.starts) for edge, block in zip(edges, arriving, strict=True)]


def _end_to_end(blocks: Sequence[PeerBlock]) -> tuple[tuple[PeerBlock, ...], int]:
    """Return where each block lies in one flat message, and the length of that."""
    sizes = [math.prod(block.shape) for block in blocks]
    runs = zip(blocks, itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return tuple(PeerBlock(block.peer, (start,), (size,)) for block, start, size in runs), sum(sizes)


def _narrows(given: DType, wanted: DType) -> bool:
    """Return whether both are floats, and the second is the smaller."""
    return dtypes.is_float(given) and dtypes.is_float(wanted) and wanted.itemsize < given.itemsize
