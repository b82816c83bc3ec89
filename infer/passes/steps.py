"""The steps of a plan, as plain data: kernels and collectives over views."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir.local_ops import RoutineCall
from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.routes import PeerBlock, Route
from nkern.infer.ir.views import View


class Instruction(NamedTuple):
    """One line of a row program. `arguments` are earlier lines, and `operand` is one of the kernel's views.

    Besides the scalar ops there are:

    - `load`: the operand's element. `counter`: the operand's offset at this position.
    - `sum`, `prod`, `max`, `min`: the argument reduced over the inner axis, and broadcast back along it.
    - `gather`: given a position, an extent and a stride, the element that many strides past the operand's, or
      the identity of a sum if the position is not below the extent.
    - `product`: this position's element of the kernel's matrix product.
    - `store`: writes its argument to the operand. `check` writes its fault there.
    """

    op: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    operand: int | None = None


Program = tuple[Instruction, ...]

COPIES = ("to_device", "to_host")


class Draft:
    """A row program that is being written, and its views. Those begin with a product's two operands, if it has one."""

    def __init__(self, views: Sequence[View]) -> None:
        self.program: list[Instruction] = []
        self.views = list(views)

    def emit(self, op: str, dtype: DType, arguments: Sequence[int] = (), view: View | None = None) -> int:
        """Append a line, whose operand is `view`, and return its number."""
        if view is not None:
            self.views.append(view)
        self.program.append(Instruction(op, dtype, tuple(arguments), None if view is None else len(self.views) - 1))
        return len(self.program) - 1


@dataclass(frozen=True)
class Step:
    """What every step has. One that is nothing more is a "wait", or one of `COPIES` between row-major views.

    Attributes:
        views: its operands, of which it writes the last, or the last few.
        ops: the public calls that it carries out.
        line: the user's `file:line`.
    """

    kind: str
    views: tuple[View, ...]
    ops: tuple[str, ...]
    line: str

    @property
    def device(self) -> str:
        """Where its result is: "cpu" or "cuda"."""
        return self.views[-1].buffer.device

    @property
    def results(self) -> tuple[View, ...]:
        """The views that it writes."""
        return self.views[-1:]


@dataclass(frozen=True)
class Kernel(Step):
    """Local work. The `kind` says how it is laid out:

    - "rows": `program` over views of one shape, whose last axis is the inner one if the program reduces.
    - "matmul": the first two views are (..., m, k) and (..., k, n). `program`, the epilogue, runs over the
      others, which are (..., m, n).
    - "attention": q, k, v, the scale, perhaps a mask, and the result, with the same leading axes. Query i sees
      the keys below `i + reach`. One that sees none gives zeros, or NaN if it `is_strict`.
    - "attention_gradient": q, k, v, the scale, the result's gradient and perhaps a mask. Then the gradients of q and
      of k, both still to be multiplied by the scale, and of v.
    - "scatter_add": positions (batch, n, 1), values (batch, n, width), and the result (batch, rows, width), which
      starts as zeros.
    - "call": perhaps a fault, and then the operands and the results of a routine.

    It `writes` its last few views. `shape` is its result's before axes were merged, if that is known.
    """

    program: Program = ()
    writes: int = 1
    shape: Shape | None = None
    reach: int = 0
    is_strict: bool = False
    call: RoutineCall | None = None

    @property
    def results(self) -> tuple[View, ...]:
        """The views that it writes."""
        return self.views[-self.writes :]

    @property
    def members(self) -> tuple["Kernel", ...]:
        """The kernels that its launch runs."""
        return (self,)

    def view_of(self, line: Instruction) -> View | None:
        """Return the operand of one of its lines, if that has one."""
        return None if line.operand is None else self.views[line.operand]


class Estimate(NamedTuple):
    """What the cost model says of independent kernels. Times are in seconds.

    Attributes:
        blocks: how many of a shared launch's blocks each would own, in order.
        gain: the time that sharing a launch saves.
        fusion_type: "block_fusion", or "none" if it saves nothing.
        bottleneck: the time of the longest block.
        seconds: the time of the shared launch.
        threads: the threads that it is worth.
        times: each kernel's time on one core.
    """

    blocks: tuple[int, ...]
    gain: float
    fusion_type: str
    bottleneck: float
    seconds: float
    threads: int
    times: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Parallel(Kernel):
    """Independent `kernels` in one launch, of the kind "parallel". Its views are all of theirs."""

    kernels: tuple[Kernel, ...]
    estimate: Estimate

    @property
    def results(self) -> tuple[View, ...]:
        """The views that it writes."""
        return tuple(view for kernel in self.kernels for view in kernel.results)

    @property
    def members(self) -> tuple[Kernel, ...]:
        """The kernels that its launch runs."""
        return self.kernels


@dataclass(frozen=True)
class Collective(Step):
    """Communication. The `kind` is "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "edges" or "transfer".

    An all-reduce has a source view and a result. So has a reduce-scatter that has `cuts`, the bounds of each member's
    elements. The others are exchanges: each of `sends` and `receives` is a peer and the start and shape of a block, of
    the first view and of the last. `fill` goes where nothing lands. `nbytes` is what this rank sends to the others.
    One that `overlaps` the steps after it ends at a step of the kind "wait", which has the same views.
    Its members first compare their fingerprints of its `subject`.
    """

    route: Route
    nbytes: int
    sends: tuple[PeerBlock, ...] = ()
    receives: tuple[PeerBlock, ...] = ()
    fill: Scalar | None = None
    overlaps: bool = False
    cuts: tuple[int, ...] = ()
    subject: Subject = field(kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Teamwork(Collective):
    """A routine of the kind "merge", "fetch" or "deliver", whose messages depend on the data.

    It `writes` its last few views. `nbytes` is what this rank would send if the data were in random order.
    """

    call: RoutineCall
    writes: int

    @property
    def results(self) -> tuple[View, ...]:
        """The views that it writes."""
        return self.views[-self.writes :]
