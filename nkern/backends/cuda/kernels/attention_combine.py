"""Joins the results that `attention_forward` gave for each split of the keys. Splits let a few queries fill the GPU.

Each split's result is an average of its own values, so the whole is their average, weighted by each one's total weight.
A warp takes 32 columns of one row. It adds the splits in order, so that every run gives the same bits.
"""

from typing import Any

from numba import cuda, float32, uint32

from nkern.backends.cuda.intrinsics import fast_exp2, max_float32, reduce_lanes, steps, unravel, unrolled
from nkern.backends.cuda.intrinsics.scores import LOWEST, inverse, units

# Whether the highest scores are exponents of e, rather than of 2.
IS_NATURAL = False

_, EXPONENT_UNIT = units(IS_NATURAL)
# The splits whose loads are in flight together.
AT_ONCE = 8


@cuda.jit(launch_bounds=32)
def attention_combine(parts: Any, part_statistics: Any, out: Any, statistics: Any) -> None:
    """The first two arrays are like the last two, with a first axis for the splits."""
    splits, _, heads, length, group, width = parts.shape
    rest, strip = unravel(uint32(cuda.blockIdx.x), uint32((width + 31) >> 5))
    rest, row = unravel(rest, uint32(length * group))
    b, h = unravel(rest, uint32(heads))
    position, member = unravel(row, uint32(group))
    lane = uint32(cuda.threadIdx.x)
    column = uint32(32 * strip + lane)

    highest = LOWEST
    for split in steps(lane, splits, 32):
        highest = max_float32(highest, part_statistics[split, b, h, row, 0])
    highest = reduce_lanes(highest, max_float32, 32)
    if column >= width:
        return

    total = float32(0)
    weighted = float32(0)
    for first in steps(uint32(0), splits, AT_ONCE):
        for later in unrolled(AT_ONCE):
            # Reading the last split again, rather than branching, lets the loads start together.
            split = min(uint32(first + later), uint32(splits - 1))
            shrink = fast_exp2((part_statistics[split, b, h, row, 0] - highest) * EXPONENT_UNIT)
            weight = part_statistics[split, b, h, row, 1] * shrink
            part = parts[split, b, h, position, member, column]
            is_new = first + later < splits
            total += weight if is_new else float32(0)
            weighted = cuda.fma(weight, part if is_new else float32(0), weighted)
    out[b, h, position, member, column] = weighted * inverse(total)
    if column == 0:
        statistics[b, h, row, 0] = highest
        statistics[b, h, row, 1] = total
