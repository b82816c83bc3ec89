"""The kernel IR. A row program loads, computes, reduces over one inner axis and stores, with no lanes or threads.

Back ends cache code under a program's `repr`, so that holds only names and numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.dtypes import DType
from nkern.infer.ir.cost import REDUCTION_COSTS
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.ir.views import View


@dataclass(frozen=True, eq=False, repr=False)
class RowOp:
    """What a line does, if it is not a scalar op. There is one object for each, so compare them with `is`.

    Its attributes mean what a `ScalarOp`'s do.
    """

    name: str
    arity: int
    cost: float
    is_exact: bool = False
    is_expensive: bool = False

    def __repr__(self) -> str:
        return self.name


class Reduction(RowOp):
    """Its argument reduced over the inner axis, and broadcast back along it."""


# The operand's element.
LOAD = RowOp("load", 0, 0.5, is_exact=True)
# Writes its argument to the operand.
STORE = RowOp("store", 1, 1, is_exact=True)
# The operand's offset at this position.
COUNTER = RowOp("counter", 0, 2)
# Given a position, an extent and a stride, the element that many strides past the operand's. It is the identity of a
# sum if the position is out of range.
GATHER = RowOp("gather", 3, 4)
# This position's element of the kernel's matrix multiplication.
MATMUL = RowOp("matmul", 0, 0.5)

REDUCTIONS = {name: Reduction(name, 1, cost) for name, cost in REDUCTION_COSTS.items()}
SUM = REDUCTIONS["sum"]


class Instruction(NamedTuple):
    """One line of a row program. `arguments` are earlier lines, and `operand` is one of the kernel's views.

    Of the scalar ops only `check` has an operand, to which it writes its fault.
    """

    op: ScalarOp | RowOp
    dtype: DType
    arguments: tuple[int, ...] = ()
    operand: int | None = None


Program = tuple[Instruction, ...]


class Draft:
    """A row program that is being written, and its views. Those begin with a matmul's two operands, if it has one."""

    def __init__(self, views: Sequence[View] = ()) -> None:
        self.program: list[Instruction] = []
        self.views = list(views)

    def emit(self, op: ScalarOp | RowOp, dtype: DType, arguments: Sequence[int] = (), view: View | None = None) -> int:
        """Append a line, whose operand is `view`, and return its number."""
        operand = None
        if view is not None:
            operand = len(self.views)
            self.views.append(view)
        self.program.append(Instruction(op, dtype, tuple(arguments), operand))
        return len(self.program) - 1


def reductions_in(program: Program) -> list[int]:
    """Return the lines that reduce."""
    return [index for index, line in enumerate(program) if type(line.op) is Reduction]
