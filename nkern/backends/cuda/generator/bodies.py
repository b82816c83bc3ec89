"""What determines the text of a generated kernel: a row program, its schedule, and how it reaches each operand."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import Program

THREADS = 256
# The side of a transposed operand's tile.
TILE = 32


class Schedule(enum.StrEnum):
    """How the threads share the work. Each name is also that of the kernel. The last axis is always the columns."""

    # Each thread takes `lanes` adjacent columns.
    ELEMENTWISE = "elementwise"
    # A block takes a square of the last two axes, and turns the operands that are transposed in shared memory.
    TILES = "elementwise_tiles"
    # A `group` of threads reduces a row, each taking `lanes` adjacent columns at a time.
    ROWS = "reduce_rows"
    # A block takes 32 times `lanes` columns, and its warps share the rows, which it reduces.
    COLUMNS = "reduce_columns"


class Role(enum.StrEnum):
    """What an operand is. A kernel's parameters are in this order."""

    ARRAY = "array"
    # An array that is gathered from, along a first axis of its own.
    TABLE = "table"
    RESULT = "result"
    # Two int64, which a check sets if it fails.
    FAULT = "fault"
    # These are passed by value. A counter is its start, and its step along each axis unless that is 1.
    NUMBER = "number"
    CONSTANT = "constant"
    COUNTER = "counter"


class Operand(NamedTuple):
    """An operand has only the `axes` along which it varies, so a bias is a vector.

    Attributes:
        unit_axes: those along which it steps by one element.
        is_aligned: whether each of its vectors lies whole at an aligned address.
    """

    role: Role
    dtype: DType
    axes: tuple[int, ...] = ()
    unit_axes: tuple[int, ...] = ()
    is_aligned: bool = False


@dataclass(frozen=True)
class Body:
    """A row program over so many `axes`. Any number of blocks can run it, since each strides through the work.

    Attributes:
        operands: None stands for one that is not needed.
        is_narrow: whether its indices fit in 32 bits.
        is_ragged: whether a row may begin or end within a vector. The vectors then start at the last aligned address.
        group: the threads that share a row: part of a warp, a warp, a block, or a `cluster` of blocks.
        depth: the vectors that a thread has in flight for each operand.
        is_resident: whether those cover its whole part of a row, which is then read only once.
        is_full: whether the row is just as long as they are, so that no vector needs a check.
        has_running_maximum: whether its first pass finds both a softmax's maximum and its sum.
        least_blocks: how many blocks must fit on a multiprocessor, which limits their registers.
    """

    program: Program
    schedule: Schedule
    axes: int
    operands: tuple[Operand | None, ...]
    is_narrow: bool
    lanes: int = 1
    is_ragged: bool = False
    group: int = 1
    cluster: int = 1
    depth: int = 1
    is_resident: bool = False
    is_full: bool = False
    has_running_maximum: bool = False
    least_blocks: int = 1

    @property
    def threads(self) -> int:
        """Those in a block."""
        return max(self.group // self.cluster, THREADS)

    def along(self, axis: int) -> list[int]:
        """Return the operands that vary along an axis."""
        return [at for at, operand in enumerate(self.operands) if operand and axis in operand.axes]

    def in_order(self, *roles: Role) -> list[tuple[int, Operand]]:
        """Return the operands that have some roles, with their positions. By default it is all, as they are passed."""
        return [(at, x) for role in roles or Role for at, x in enumerate(self.operands) if x and x.role is role]

    def holder_of(self, axis: int) -> tuple[int, int] | None:
        """Return an array that has an axis, and which of its own that is. If none has, the extent is a parameter."""
        for at, operand in self.in_order(Role.ARRAY, Role.RESULT):
            if axis in operand.axes:
                return at, operand.axes.index(axis)
        return None
