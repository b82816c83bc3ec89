"""Attention in float32 for a few queries, as in decoding. Its time is that of reading the keys and values, once.

A block takes one row and some of the keys. Each eight lanes share a key, and keep their own highest score, total weight
and weighted sum of the values, as `attention_forward` does for a row. At the end the block joins those, in order.
"""

from typing import Any

from numba import cuda, float32, int32, uint32

from nkern.backends.cuda.intrinsics import (
    add,
    approximate_exp,
    load_aligned_if,
    max_float32,
    reduce_block,
    reduce_lanes,
    steps,
    unravel,
    unrolled,
)
from nkern.backends.cuda.intrinsics.scores import HIDDEN, LOWEST, Head, Mask, inverse, masked, span_of, value_of
from nkern.backends.cuda.intrinsics.tiles import fill

WIDTH = 64
VALUE_WIDTH = 64
# The query heads that share a key head.
GROUP = 1
HAS_MASK = False
# The mask's stride along the keys, in elements.
MASK_STEP = 1

WARPS = 16
THREADS = 32 * WARPS
SLOTS = THREADS // 8
# A lane has four columns in every 32.
PIECES = (WIDTH + 31) // 32
VALUE_PIECES = (VALUE_WIDTH + 31) // 32
# The keys whose loads a lane has in flight together.
AT_ONCE = max(8 // max(PIECES, VALUE_PIECES), 1)


@cuda.jit(launch_bounds=THREADS)
def attention_few_queries(
    q: Any,
    k: Any,
    v: Any,
    scale: Any,
    reach: int,
    mask_values: Any,
    seen_keys: Any,
    clears: Any,
    ends: Any,
    split_keys: int,
    out: Any,
    statistics: Any,
) -> None:
    """The arguments are like those of `attention_forward`. The widths are multiples of four."""
    splits, _, heads, length = out.shape[:4]
    head = Head(GROUP, int32(length * GROUP), int32(k.shape[2]), int32(reach))
    # The rows of a key head run together, so that all but one find the keys in the cache.
    rest, row = unravel(uint32(cuda.blockIdx.x), uint32(head.rows))
    rest, split = unravel(rest, uint32(splits))
    b, h = unravel(rest, uint32(heads))
    position, member = unravel(row, uint32(GROUP))
    slot, lane = unravel(uint32(cuda.threadIdx.x), uint32(8))

    query = cuda.local.array((PIECES, 4), float32)
    for i in unrolled(PIECES):
        column = 32 * i + 4 * lane
        load_aligned_if(q, (b, h, position, member, column), 4, query[i], column < WIDTH)
    mask = Mask(mask_values[b, h], MASK_STEP, seen_keys[b, h], clears[b, h], ends[b, h]) if HAS_MASK else None
    _, end = span_of(head, mask, int32(row), 1)
    start = int32(split * split_keys)
    stop = min(end, int32(start + split_keys))

    keys = cuda.local.array((AT_ONCE, PIECES, 4), float32)
    values = cuda.local.array((AT_ONCE, VALUE_PIECES, 4), float32)
    scores = cuda.local.array(AT_ONCE, float32)
    sums = cuda.local.array((VALUE_PIECES, 4), float32)
    fill(sums, 0)
    highest = LOWEST
    total = float32(0)
    for first in steps(start, stop, AT_ONCE * SLOTS):
        for n in unrolled(AT_ONCE):
            key = int32(first + n * SLOTS + slot)
            for i in unrolled(PIECES):
                column = 32 * i + 4 * lane
                load_aligned_if(k, (b, h, key, 0, column), 4, keys[n, i], (key < stop) & (column < WIDTH))
            for i in unrolled(VALUE_PIECES):
                column = 32 * i + 4 * lane
                load_aligned_if(v, (b, h, key, 0, column), 4, values[n, i], (key < stop) & (column < VALUE_WIDTH))

        top = highest
        for n in unrolled(AT_ONCE):
            key = int32(first + n * SLOTS + slot)
            product = float32(0)
            for i in unrolled(PIECES):
                for j in unrolled(4):
                    product = cuda.fma(query[i, j], keys[n, i, j], product)
            score = masked(reduce_lanes(product, add, 8) * value_of(scale), head, mask, row, key, 0)
            scores[n] = score if key < stop else HIDDEN
            top = max_float32(top, scores[n])

        shrink = approximate_exp(highest - top)
        highest = top
        total *= shrink
        for i in unrolled(VALUE_PIECES):
            for j in unrolled(4):
                sums[i, j] *= shrink
        for n in unrolled(AT_ONCE):
            # A hidden value may be NaN, which a weight of zero would not hide.
            if scores[n] != HIDDEN:
                weight = approximate_exp(scores[n] - top)
                total += weight
                for i in unrolled(VALUE_PIECES):
                    for j in unrolled(4):
                        sums[i, j] = cuda.fma(weight, values[n, i, j], sums[i, j])

    top = reduce_block(highest, max_float32, WARPS)
    shrink = approximate_exp(highest - top)
    total = reduce_block(total * shrink if lane == 0 else float32(0), add, WARPS)
    by_warp = cuda.shared.array((WARPS, VALUE_PIECES, 8, 4), float32)
    for i in unrolled(VALUE_PIECES):
        for j in unrolled(4):
            part = sums[i, j] * shrink
            part += cuda.shfl_xor_sync(-1, part, 8)
            part += cuda.shfl_xor_sync(-1, part, 16)
            if slot & 3 == 0:
                by_warp[slot >> 2, i, lane, j] = part
    cuda.syncthreads()

    own = uint32(cuda.threadIdx.x)
    if own < VALUE_WIDTH:
        weighted = float32(0)
        for warp in unrolled(WARPS):
            weighted += by_warp[warp, own >> 5, own >> 2 & 7, own & 3]
        out[split, b, h, position, member, own] = weighted * inverse(total)
    if own == 0:
        statistics[split, b, h, row, 0] = top
        statistics[split, b, h, row, 1] = total
