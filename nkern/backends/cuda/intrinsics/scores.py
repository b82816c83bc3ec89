"""What the attention kernels share: which tile a block takes, which keys a query sees, and the scores' units.

A row is one query of one head. The rows of a key head are numbered as in `tiles`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import cuda, float32, int32, uint32
from numba.cuda import types
from numba.cuda.extending import intrinsic

from nkern.backends.cuda.intrinsics.instructions import instruction
from nkern.backends.cuda.intrinsics.loops import unravel, unrolled
from nkern.backends.cuda.intrinsics.scalar_ops import device
from nkern.backends.cuda.intrinsics.vectors import address_of

ALL_LANES = -1
# The highest score of a row that has seen no key. Unlike minus infinity, it can be subtracted from itself.
LOWEST = np.finfo(np.float32).min
HIDDEN = np.float32(-math.inf)
_LOG2_E = np.float32(math.log2(math.e))
_ONE = np.float32(1)


def _load_if(suffix: str, kind: types.Type) -> Any:
    """Return `load(address, condition, otherwise)`. It takes no branch, so many such loads can be in flight at once."""
    text = f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; mov.b32 $0, $3; @p ld.global.nc.{suffix} $0, [$1]; }}"
    return instruction(text, [kind], [types.int64, types.uint32, kind], is_pure=True)


_load_bool_if = _load_if("u8", types.uint32)
_load_float_if = _load_if("f32", types.float32)


def units(is_additive: bool) -> tuple[np.float32, np.float32]:
    """Return the factors for the scale and for an exponent, one of which turns `exp` into `exp2`.

    It costs nothing in the scale. But an additive mask may hold the lowest float32, which it would make infinite.
    """
    return (_ONE, _LOG2_E) if is_additive else (_LOG2_E, _ONE)


class Head(NamedTuple):
    """A key head's rows and keys. `group` rows have each position, and position i sees the keys below `i + reach`."""

    group: int
    rows: int
    keys: int
    reach: int


class Mask(NamedTuple):
    """A key head's part of a mask.

    Attributes:
        values: bools or float32, by position, member and key.
        step: their stride along the keys, in elements. It should be a constant.
        seen: whether any row sees each key.
        clears: by position and member, how many of the first keys the mask leaves as they are.
        ends: by position and member, one past the last key that it does not hide.
    """

    values: Any
    step: int
    seen: Any
    clears: Any
    ends: Any


@intrinsic
def value_of(typing: object, x: types.Type) -> Any:
    """Return a number, or the element of an array with no axes."""

    def generate(context: Any, builder: IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        if not isinstance(x, types.Array):
            return arguments[0]
        return builder.load(context.make_array(x)(context, builder, arguments[0]).data)

    return (x.dtype if isinstance(x, types.Array) else x)(x), generate


@device
def find_tile(block: int, tiles: int, batches: int, heads: int, together: int) -> Any:
    """Return a block's batch item, key head and tile.

    So many heads go `together` as fit in the L2 cache. Among those, all the first tiles come before any second one. So
    if the first are the longest, the GPU ends with short ones.
    """
    section, within = unravel(uint32(block), uint32(together * tiles))
    first = uint32(section * together)
    tile, own = unravel(within, min(uint32(together), uint32(batches * heads - first)))
    batch, head = unravel(uint32(first + own), uint32(heads))
    return batch, head, int32(tile)


@device
def reach_of(head: Head, row: int) -> Any:
    """Return one past the last key that a row could see, if there were no mask. It may be negative."""
    position, _ = unravel(uint32(row), uint32(head.group))
    return min(int32(position + head.reach), int32(head.keys))


@device
def span_of(head: Head, mask: Any, first: int, count: int) -> Any:
    """Return how many of the first keys need no masking for some rows, and one past the last that any of them sees.

    All the lanes of a warp must ask about the same rows.
    """
    last = min(int32(first + count), int32(head.rows)) - 1
    clear = reach_of(head, first)
    end = reach_of(head, last)
    if mask is not None:
        mask_end = int32(0)
        for i in unrolled((count + 31) // 32):
            row = min(int32(first + 32 * i + (cuda.threadIdx.x & 31)), int32(last))
            place = unravel(uint32(row), uint32(head.group))
            clear = min(clear, mask.clears[place])
            mask_end = max(mask_end, mask.ends[place])
        for step in unrolled(5):
            clear = min(clear, cuda.shfl_xor_sync(ALL_LANES, clear, 1 << step))
            mask_end = max(mask_end, cuda.shfl_xor_sync(ALL_LANES, mask_end, 1 << step))
        # Every lane has these already. Taking the first's tells the assembler so, and it keeps one copy for the warp.
        clear = cuda.shfl_sync(ALL_LANES, clear, 0)
        end = min(end, cuda.shfl_sync(ALL_LANES, mask_end, 0))
    return clear, end


@device
def masked(score: float, head: Head, mask: Any, row: int, first_key: int, later: int) -> Any:
    """Return a row's score for the key so many `later` than another, or minus infinity if the row does not see it.

    A hidden score may be NaN, so it is replaced rather than added to.
    """
    end = reach_of(head, row)
    if mask is not None:
        # The mask has nothing for a row past the last.
        end = end if int32(row) < head.rows else int32(0)
    is_seen = int32(later) < int32(end - first_key)
    if mask is not None:
        position, member = unravel(uint32(row), uint32(head.group))
        address = address_of(mask.values, (position, member, first_key * mask.step))
        address += later * mask.step * mask.values.itemsize
        if mask.values.itemsize == 1:
            is_seen = _load_bool_if(address, is_seen, 0) != 0
        else:
            bias = _load_float_if(address, is_seen, HIDDEN)
            is_seen = bias != HIDDEN
            score += bias
    return score if is_seen else HIDDEN


@device
def across_row(x: float, combine: Any) -> Any:
    """Reduce over the four lanes that hold a row of a warp's matrix."""
    x = combine(x, cuda.shfl_xor_sync(ALL_LANES, x, 1))
    return combine(x, cuda.shfl_xor_sync(ALL_LANES, x, 2))


@device
def inverse(total: float) -> Any:
    """Return what normalises a row's weights, which is zero if the row sees no key."""
    return float32(0) if total == float32(0) else float32(1) / total
