"""What determines the code of a GPU's kernels. These are plain data, so that a warm start imports no compiler.

Every kernel's parameters are int64: the extents of its axes, and for each operand its address and its stride along
each axis, or else just its value. Any number of blocks can run it, since each strides through the work.
"""

from dataclasses import dataclass

from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import Program

# The access of an operand that is one number on the host, besides those of `passes`.
VALUE = "value"
ENTRY = "nkern"
THREADS, WARP = 256, 32
# The bytes of the widest load or store.
WIDEST = 16
# The columns that one warp of a scatter adds.
SCATTERED = 128


@dataclass(frozen=True)
class Rows:
    """A row program. Its last axis is the one that it reduces, if it does. The schedules are:

    - "flat": each thread takes `lanes` elements along the last axis.
    - "row": a thread `group`, a warp or the block, takes a row, and each thread `lanes` adjacent elements of it.
    - "column": a block takes 32 times `lanes` positions along the axis before the last, and its warps share the last.

    Attributes:
        access: how each operand runs along the axis of the lanes.
        moving: the operands that vary along the last axis.
        depth: the loads that a thread has in flight for each operand.
        is_resident: whether those cover its whole part of a row, which is then read only once.
        full: how many of those are sure to lie inside the row. They need no registers for their addresses.
    """

    program: Program
    schedule: str
    axes: int
    access: tuple[str, ...]
    moving: tuple[int, ...] = ()
    lanes: int = 1
    group: int = 1
    depth: int = 1
    is_resident: bool = False
    full: int = 0

    @property
    def parameters(self) -> int:
        return self.axes + sum(1 if access == VALUE else 1 + self.axes for access in self.access)


@dataclass(frozen=True)
class Scatter:
    """A scatter-add. Its axes are the batch, the items, the columns, the result's rows and the groups among those."""

    dtype: DType

    parameters = 5 + 3 * 4


Body = Rows | Scatter


@dataclass(frozen=True)
class Code:
    """A kernel. If it `is_tabled`, each of its members owns a range of the blocks, and runs one of the `bodies`.

    Its parameters are then the address of a table and the number of members. For each member the table has its first
    block, its count of blocks, its body, and the position in the table of its parameters.
    """

    bodies: tuple[Body, ...]
    threads: int = THREADS
    is_tabled: bool = False

    @property
    def parameters(self) -> int:
        return 2 if self.is_tabled else self.bodies[0].parameters
