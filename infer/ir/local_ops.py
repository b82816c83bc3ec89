"""The ops of one rank's graph. They work on shards, and know nothing of layouts but what a collective must agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Scalar
from nkern.infer.ir.routes import PeerBlock, Route
from nkern.infer.ir.row_programs import Reduction
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.ir.views import Fault, IndexMap, Shifts
from nkern.infer.layout.spec import TensorSpec


class LocalOp:
    """What a node computes from its inputs. The passes ask these questions of every op.

    Attributes:
        is_view: whether its result is its one operand's memory, seen another way.
        is_fusible: whether it can be part of a row program.
        is_heavy: whether it takes as long as a matrix multiplication.
        communicates: whether other ranks take part, so that its operands are needed even if its result is not.
        is_required: whether other ranks count on it, so that it runs even if nothing reads its result.
    """

    is_view: bool = False
    is_fusible: bool = False
    is_heavy: bool = False
    communicates: bool = False
    is_required: bool = False

    def __repr__(self) -> str:
        # One method serves every op, since each that `dataclass` writes adds to the time of a program's first call.
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass(eq=False, repr=False)
class Input(LocalOp):
    """This rank's shard of one of the plan's inputs."""

    index: int


@dataclass(eq=False, repr=False)
class Constant(LocalOp):
    """One number."""

    value: Scalar
    is_fusible = True


@dataclass(eq=False, repr=False)
class Iota(LocalOp):
    """The integers from `start`, along one axis."""

    start: int
    is_fusible = True


@dataclass(eq=False, repr=False)
class Reindex(LocalOp):
    """Its operand transposed, sliced or broadcast. `index` has an entry for each of the operand's axes."""

    index: IndexMap
    is_view = True
    is_fusible = True


class Reshape(LocalOp):
    """Its operand's elements in row-major order. They are copied if no strides can describe them."""

    is_view = True


@dataclass(eq=False, repr=False)
class Shift(LocalOp):
    """Its operand, read further along some axes. `shifts` pairs each of those with a run-time number."""

    shifts: Shifts
    is_view = True


@dataclass(eq=False, repr=False)
class Map(LocalOp):
    """A scalar op of operands that have the result's shape."""

    function: ScalarOp
    is_fusible = True


@dataclass(eq=False, repr=False)
class Check(Map):
    """Gives its second operand, and reports that as a fault wherever its first is false."""

    fault: Fault
    is_required: bool = False


@dataclass(eq=False, repr=False)
class Reduce(LocalOp):
    """A reduction over `axes`, which stay, with extent 1."""

    reduction: Reduction
    axes: tuple[int, ...]
    is_fusible = True


@dataclass(eq=False, repr=False)
class Gather(LocalOp):
    """`np.take_along_axis` of positions and then data, with zero for a position that is out of range."""

    axis: int
    is_fusible = True


class Matmul(LocalOp):
    """Multiplies (..., m, k) by (..., k, n). The leading axes are the same."""

    is_fusible = True
    is_heavy = True


@dataclass(eq=False, repr=False)
class FusedMatmul(Matmul):
    """A GPU's `scale * (a @ b) + bias + residual`. The last two are further operands, in the result's shape.

    `labels` are the public calls that it carries out.
    """

    labels: tuple[str, ...]
    scale: float = 1.0
    has_bias: bool = False
    has_residual: bool = False


class Gelu(LocalOp):
    """The tanh form of GELU, of the `FusedMatmul` that comes just before it. The two share a kernel."""

    is_fusible = True


class ScatterAdd(LocalOp):
    """Adds values (batch, n, width) to zeros (batch, rows, width). The first operand, (batch, n, 1), says where."""


@dataclass(eq=False, repr=False)
class Attention(LocalOp):
    """Attention of q, k, v, the scale and perhaps a mask, which have the same leading axes.

    Query i sees the keys below `i + reach`. One that sees none gives zeros, or NaN if the op `is_strict`.
    """

    reach: int
    is_strict: bool
    is_heavy = True


@dataclass(eq=False, repr=False)
class AttentionGradient(LocalOp):
    """The gradients of q, k and v, laid end to end in one array. Those of q and k still lack the scale.

    Its operands are q, k, v, the scale, the result's gradient and perhaps a mask.
    """

    reach: int
    is_heavy = True


@dataclass(eq=False, repr=False)
class FlashAttention(LocalOp):
    """A GPU's `Attention`. It gives the result, and each query's highest score and total weight, by key head.

    Its operands are q, k and v, as (batch, heads, length, width), and a 0-d scale. A mask is followed by three
    summaries, with which the kernels skip most of it: whether any query of a key head sees each key; for each query,
    how many of the first keys the mask leaves as they are; and one past the last that it does not hide.
    """

    reach: int
    is_heavy = True


@dataclass(eq=False, repr=False)
class FlashGradient(LocalOp):
    """The gradients of `FlashAttention`'s q, k and v. Unless it `is_scaled`, the first two still lack the scale.

    Its operands are the same, but that after the scale come the result's gradient and the two results.
    """

    reach: int
    is_scaled: bool
    is_heavy = True


class Place(NamedTuple):
    """Where a block lies in a larger one. `shifts` pairs an axis with the run-time number to add to its start."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shifts: Shifts = ()


@dataclass(eq=False, repr=False)
class Assemble(LocalOp):
    """A block into which the operands are written, in order.

    It `is_piecewise` if they are known to cover it without overlapping.
    """

    places: tuple[Place, ...]
    is_piecewise: bool = False


class DeviceCopy(LocalOp):
    """Its operand, copied from the host to the GPU or back."""


class RoutineCall(NamedTuple):
    """A routine, and what it is told besides its arrays.

    Attributes:
        origins: where each operand's block begins in its tensor.
        ranks: those that run it together, in the order of their pieces. It is empty if each works alone.
        failure: what to report if LAPACK refuses the operands.
        updates: whether its result starts as a copy of the first operand, which it is then not given.
        function: the routine itself, if it is a user's.
        mapped: for each leading axis along which it is called a row at a time, whether each operand has that axis.
    """

    routine: str
    options: tuple[tuple[str, Any], ...]
    origins: tuple[Shape, ...]
    ranks: tuple[int, ...] = ()
    failure: str = ""
    updates: bool = False
    function: Callable[..., Any] | None = None
    mapped: tuple[tuple[bool, ...], ...] = ()


@dataclass(eq=False, repr=False)
class Routine(LocalOp):
    """A call of a routine, which has several results. `fault` is what it reports if it fails."""

    call: RoutineCall
    fault: Fault | None


@dataclass(eq=False, repr=False)
class DistributedRoutine(Routine):
    """A routine that several ranks run together. `spec` is its first operand's layout, which they compare."""

    spec: TensorSpec
    communicates = True
    is_required = True


@dataclass(eq=False, repr=False)
class Result(LocalOp):
    """One of the results of its operand, which is the node of an op that has several."""

    index: int


@dataclass(eq=False, repr=False)
class Collective(LocalOp):
    """Communication whose messages have fixed sizes."""

    route: Route
    communicates = True
    is_required = True


@dataclass(eq=False, repr=False)
class AllReduce(Collective):
    """The members' operands, reduced. If it `overlaps`, it runs on beside other steps until its result is read."""

    overlaps: bool


@dataclass(eq=False, repr=False)
class ReduceScatter(Collective):
    """This member's run of the members' flattened operands, reduced. `cuts` are the bounds of the runs."""

    cuts: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Exchange(Collective):
    """Sends blocks of its operand, if it has one, and receives blocks of its result. `fill` goes where none lands."""

    sends: tuple[PeerBlock, ...]
    receives: tuple[PeerBlock, ...]
    fill: Scalar | None = None
