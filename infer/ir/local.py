"""One rank's graph: ops on shards, which lowering writes and fusion reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.layout.spec import Shard, TensorSpec

# Position `start + step * i` of an operand's axis is read at position `i` of axis `axis` of the reader.
# With `axis` -1, position `start` is read everywhere.
Index = tuple[int, int, int]
IndexMap = tuple[Index, ...]


@dataclass(eq=False)
class Node:
    """A value on this rank. The methods of `LocalGraph` say what each op and its attributes mean."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType
    attributes: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    line: str = ""
    device: str = "cpu"
    subject: Any = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Call(NamedTuple):
    """A routine, and what it is told besides its arrays.

    Attributes:
        origins: where each operand's block begins in its tensor.
        team: the ranks that run it together, in the order of their pieces. It is empty if each works alone.
        failure: what to report if LAPACK refuses the operands.
        updates: whether its result starts as a copy of the first operand, which it is then not given.
        function: the routine itself, if it is a user's.
    """

    routine: str
    options: tuple[tuple[str, Any], ...]
    origins: tuple[Shape, ...]
    team: tuple[int, ...] = ()
    failure: str = ""
    updates: bool = False
    function: Callable[..., Any] | None = None

    @property
    def offsets(self) -> Shape:
        """The first operand's origin."""
        return self.origins[0]


@dataclass(frozen=True)
class Site:
    """What a record's `lower` is told: the graph, its operands, and where each shard lies in its tensor."""

    graph: "LocalGraph"
    inputs: Sequence[Node]
    input_specs: Sequence[TensorSpec]
    input_shards: Sequence[Shard]
    shard: Shard
    dtype: DType
    output: int


class LocalGraph:
    """Builds nodes in execution order. Each takes the label, line, device and subject that are current then.

    Attributes:
        subject: what a collective's members compare the fingerprints of.
        shared: nodes that serve several ops, under keys of those ops' choosing.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.shared: dict[tuple[Any, ...], list[Node]] = {}
        self.label = ""
        self.line = ""
        self.device = "cpu"
        self.subject: Any = None

    def add(self, op: str, inputs: Sequence[Node], shape: Shape, dtype: DType, /, **attributes: Any) -> Node:
        """Append a node."""
        node = Node(op, tuple(inputs), shape, dtype, attributes, self.label, self.line, self.device, self.subject)
        self.nodes.append(node)
        return node

    def constant(self, value: Scalar, dtype: DType, shape: Shape = ()) -> Node:
        """Return `value` everywhere in `shape`."""
        return self.broadcast(self.add("constant", (), (), dtype, value=value), shape)

    def reindex(self, x: Node, index: Sequence[Index], shape: Shape) -> Node:
        """Return `x` transposed, sliced or broadcast: `index` has an entry for each axis of `x`."""
        if shape == x.shape and all(entry == (axis, 0, 1) for axis, entry in enumerate(index)):
            return x
        index = [(-1, 0, 0) if extent == 1 else entry for entry, extent in zip(index, x.shape, strict=True)]
        return self.add("reindex", [x], shape, x.dtype, index=tuple(index))

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        """Return `x` with its axes permuted."""
        return self.reindex(x, [(axes.index(a), 0, 1) for a in range(len(axes))], tuple(x.shape[a] for a in axes))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        """Return `x` broadcast as NumPy would."""
        lead = len(shape) - len(x.shape)
        return self.reindex(x, [(lead + axis, 0, 1) for axis in range(len(x.shape))], shape)

    def window(self, x: Node, starts: Sequence[int], shape: Shape) -> Node:
        """Return the block of `x` with this shape that begins at `starts`."""
        return self.reindex(x, [(axis, start, 1) for axis, start in enumerate(starts)], shape)

    def reshape(self, x: Node, shape: Shape) -> Node:
        """Return `x` with its elements, in row-major order, in `shape`."""
        if [extent for extent in x.shape if extent != 1] != [extent for extent in shape if extent != 1]:
            return self.add("reshape", [x], shape, x.dtype)
        targets = (axis for axis, extent in enumerate(shape) if extent != 1)
        return self.reindex(x, [(-1, 0, 0) if extent == 1 else (next(targets), 0, 1) for extent in x.shape], shape)

    def map(self, function: str, inputs: Sequence[Node], dtype: DType, shape: Shape, **attributes: Any) -> Node:
        """Return a scalar op of operands that broadcast to `shape`."""
        return self.add(
            "map", [self.broadcast(x, shape) for x in inputs], shape, dtype, function=function, **attributes
        )

    def cast(self, x: Node, dtype: DType) -> Node:
        """Return `x` as `dtype`."""
        return x if x.dtype == dtype else self.map("cast", [x], dtype, x.shape)

    def reduce(self, kind: str, x: Node, axes: Sequence[int], dtype: DType) -> Node:
        """Return the reduction of `x` over `axes`, which stay, with extent 1."""
        if x.dtype == dtypes.bool_:
            kind = {"sum": "max", "prod": "min"}.get(kind, kind)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        if x.size == 0:
            return self.constant(0 if kind == "sum" else dtypes.identity(kind, dtype), dtype, shape)
        if shape != x.shape:
            axes = tuple(axis for axis in sorted(axes) if x.shape[axis] != 1)
            x = self.add("reduce", [x], shape, dtypes.widened(x.dtype), kind=kind, axes=axes)
        return self.cast(x, dtype)

    def assemble(self, parts: Sequence["Part"], shape: Shape, dtype: DType) -> Node:
        """Return a block into which `parts` are written in order."""
        parts = [part for part in parts if part.value.size]
        places = tuple((part.starts, part.steps, part.shifts) for part in parts)
        return self.add("assemble", [part.value for part in parts], shape, dtype, places=places)

    def patchwork(self, parts: Sequence["Part"], shape: Shape, dtype: DType) -> Node:
        """Return `assemble` of parts that cover the block and do not overlap."""
        if whole := next((part.value for part in parts if part.value.shape == shape), None):
            return whole
        node = self.assemble(parts, shape, dtype)
        node.attributes["is_tiled"] = True
        return node


@dataclass(frozen=True)
class Part:
    """A value and where it goes. `shifts` pairs an axis with the run-time number to add to its start."""

    value: Node
    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shifts: tuple[tuple[int, int], ...] = ()

    @classmethod
    def at(cls, value: Node, starts: Sequence[int] = ()) -> "Part":
        """Return the part that fills the block beginning at `starts`, or at the origin."""
        return cls(value, tuple(starts) or (0,) * len(value.shape), (1,) * len(value.shape))
