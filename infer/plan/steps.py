"""The steps of a plan, as plain data: kernels and collectives over views."""

from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.dtypes import DType, Scalar
from nkern.infer.plan.boxing import Route
from nkern.infer.plan.views import View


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


@dataclass(frozen=True)
class Step:
    """What every step has.

    Attributes:
        views: its operands, of which the last is the one that it writes.
        ops: the public calls that it carries out.
        line: the user's `file:line`.
    """

    kind: str
    views: tuple[View, ...]
    ops: tuple[str, ...]
    line: str


@dataclass(frozen=True)
class Kernel(Step):
    """Local work. The `kind` says how it is laid out:

    - "rows": `program` over views of one shape, whose last axis is the inner one if the program reduces.
    - "matmul": the first two views are (..., m, k) and (..., k, n). `program`, the epilogue, runs over the
      others, which are (..., m, n).
    - "attention": q, k, v, the scale, perhaps a mask, and the result, with the same leading axes. Query i sees
      the keys below `i + reach`.
    - "scatter_add": positions along `axis`, values of the same shape, and the result, which starts as zeros.
    """

    program: Program = ()
    reach: int = 0
    axis: int = 0


Transfer = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Collective(Step):
    """Communication. The `kind` is "all_reduce", "all_gather", "all_to_all", "reduce_scatter" or "transfer".

    An all-reduce has a source view and a result. The others are exchanges: each of `sends` and `receives` is a
    peer and the start and shape of a block, of the first view and of the last. `fill` goes where nothing lands.
    `nbytes` is what this rank sends to the others.
    """

    route: Route
    nbytes: int
    sends: tuple[Transfer, ...] = ()
    receives: tuple[Transfer, ...] = ()
    fill: Scalar | None = None
