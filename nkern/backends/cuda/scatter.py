"""Adds rows into the rows that their positions name, without atomics, so that every run gives the same bits.

A warp owns some columns of every so-manyth row of the result. It looks through all the positions, 32 at a time, and
adds the items that are its own, in order.
"""

from collections.abc import Iterator

from nkern.backends.cuda.bodies import SCATTERED, THREADS, WARP, Scatter
from nkern.backends.cuda.intrinsics import Emitter
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes


def write(e: Emitter, body: Scatter, parameters: Iterator[Vec]) -> None:
    """Write the kernel. The result has been cleared, and the count of groups is a power of two."""
    batch, count, width, extent, groups = (next(parameters) for _ in range(5))
    operands = [[next(parameters) for _ in range(4)] for _ in range(3)]
    wide = dtypes.widened(body.dtype)
    lane = e.thread & (WARP - 1)
    across = (width + (SCATTERED - 1)) // SCATTERED
    warps = THREADS // WARP
    with e.range(e.block * warps + (e.thread >> 5), batch * groups * across, e.blocks * warps) as warp:
        item = warp // (groups * across)
        group = warp // across % groups
        first = warp % across * SCATTERED

        def address(operand: int, row: Vec, column: Vec | int) -> Vec:
            origin, *strides = operands[operand]
            return origin + strides[0] * item + strides[1] * row + strides[2] * column

        with e.range(0, count, WARP) as start:
            is_there = start + lane < count
            (position,) = e.load(address(0, select(is_there, start + lane, 0), 0), dtypes.int64)
            is_own = is_there & (position >= 0) & (position < extent) & (position & (groups - 1)).equals(group)
            left = Variable(e.ballot(is_own))
            with e.repeat(lambda: left.value.differs(0)):
                owner = e.lowest_bit(left.value)
                left.value &= left.value - 1
                row = e.of_lane(position, owner)
                with e.range(first + lane, (first + SCATTERED).at_most(width), WARP) as column:
                    (x,) = e.load(address(1, start + owner, column), body.dtype)
                    place = address(2, row, column)
                    e.store(place, [e.load(place, wide)[0] + x], wide)
