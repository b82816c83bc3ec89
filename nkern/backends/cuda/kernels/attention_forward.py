"""Attention on the tensor cores. The scores stay in registers, so memory sees only q, k, v and the result.

A block takes a tile of a key head's rows, and goes through the keys a tile at a time. Each row keeps its highest score,
its total weight, and its weighted sum of the values. When a tile raises the highest, the other two are scaled down to
match. The values are copied while the scores are computed, and the next keys while the values are summed.

Tiles after the last key that any of the rows sees are skipped, and those that all of them see whole are not masked.

If there are too few rows to fill the GPU, the keys are split among several blocks, and `attention_combine` joins their
results.
"""

from typing import Any

from numba import cuda, float32, int32, uint32

from nkern.backends.cuda.intrinsics import (
    add,
    commit_copies,
    fast_exp2,
    max_float32,
    steps,
    unravel,
    unrolled,
    wait_for_copies,
    warp_products,
    warpgroup_products,
)
from nkern.backends.cuda.intrinsics.scores import (
    LOWEST,
    Head,
    Mask,
    across_row,
    find_tile,
    inverse,
    masked,
    span_of,
    units,
    value_of,
)
from nkern.backends.cuda.intrinsics.tiles import (
    column_of,
    copy_rows,
    fill,
    first_tile,
    row_of,
    store_rows,
    tile_after,
)

WIDTH = 64
VALUE_WIDTH = 64
# The query heads that share a key head.
GROUP = 1
WARPS = 4
# Whether four warps multiply together, which only sm_90 can. Each then has 16 rows.
BY_WARPGROUPS = False
# The rows of one warp: 16 or 32. With 32, each piece of k and v that is read from shared memory is used twice.
WARP_ROWS = 32
TILE_KEYS = 64
HAS_MASK = False
IS_ADDITIVE = False
# The mask's stride along the keys, in elements.
MASK_STEP = 1

THREADS = 32 * WARPS
TILE_ROWS = WARP_ROWS * WARPS
# What one lane holds of its warp's matrices.
ROWS = WARP_ROWS // 8
KEYS = TILE_KEYS // 4
COLUMNS = (VALUE_WIDTH + 31) // 32 * 8
SCALE_UNIT, EXPONENT_UNIT = units(IS_ADDITIVE)
products = warpgroup_products if BY_WARPGROUPS else warp_products


@cuda.jit(launch_bounds=THREADS)
def attention_forward(
    q: Any,
    k: Any,
    v: Any,
    scale: Any,
    reach: int,
    together: int,
    mask_values: Any,
    seen_keys: Any,
    clears: Any,
    ends: Any,
    split_keys: int,
    out: Any,
    statistics: Any,
) -> None:
    """The arrays' axes are batch, key head, position, member of the group, and width.

    The results have a first axis for the splits, of `split_keys` each. `statistics` gets each row's highest score and
    total weight.
    """
    splits, batches, heads, length = out.shape[:4]
    head = Head(GROUP, int32(length * GROUP), int32(k.shape[2]), int32(reach))
    tiles = uint32(head.rows + TILE_ROWS - 1) // TILE_ROWS
    block, split = unravel(uint32(cuda.blockIdx.x), uint32(splits))
    b, h, tile = find_tile(block, tiles, batches, heads, together)
    # Under a causal mask the last rows see the most keys, so they go first.
    first_row = int32((tiles - 1 - tile) * TILE_ROWS)
    warp_row = int32((cuda.threadIdx.x >> 5) * WARP_ROWS)

    q_tile = first_tile(TILE_ROWS, WIDTH, THREADS, BY_WARPGROUPS)
    k_tile = tile_after(q_tile, TILE_KEYS, WIDTH)
    v_tile = tile_after(k_tile, TILE_KEYS, VALUE_WIDTH)
    copy_rows(q_tile, q[b, h], GROUP, first_row, head.rows, head.rows, None)

    seen = seen_keys[b, h] if HAS_MASK else None
    mask = Mask(mask_values[b, h], MASK_STEP, seen, clears[b, h], ends[b, h]) if HAS_MASK else None
    clear, end = span_of(head, mask, first_row, TILE_ROWS)
    start = int32(split * split_keys)
    stop = min(end, int32(start + split_keys))
    copy_rows(k_tile, k[b, h], 1, start, clear, stop, None)
    commit_copies()

    factor = value_of(scale) * SCALE_UNIT
    scores = cuda.local.array((ROWS, KEYS), float32)
    sums = cuda.local.array((ROWS, COLUMNS), float32)
    highest = cuda.local.array(ROWS, float32)
    totals = cuda.local.array(ROWS, float32)
    fill(sums, 0)
    for i in unrolled(ROWS):
        highest[i] = LOWEST
        totals[i] = 0

    for first_key in steps(start, stop, TILE_KEYS):
        products.wait_for_tiles()
        # A value that no row sees may be NaN, which a weight of zero would not hide. So it is not read.
        copy_rows(v_tile, v[b, h], 1, first_key, clear, stop, seen)
        commit_copies()
        products.multiply_transposed(scores, q_tile, warp_row, k_tile, q.dtype)

        products.wait_for_tiles()
        next_key = int32(first_key + TILE_KEYS)
        if next_key < stop:
            copy_rows(k_tile, k[b, h], 1, next_key, clear, stop, None)
            commit_copies()

        for i in unrolled(ROWS):
            for j in unrolled(KEYS):
                scores[i, j] *= factor
        if next_key > clear:
            own_key = int32(first_key + column_of(0))
            for i in unrolled(ROWS):
                row = first_row + warp_row + row_of(i)
                for j in unrolled(KEYS):
                    scores[i, j] = masked(scores[i, j], head, mask, row, own_key, 8 * (j >> 1) + (j & 1))

        for i in unrolled(ROWS):
            top = highest[i]
            for j in unrolled(KEYS):
                top = max_float32(top, scores[i, j])
            top = across_row(top, max_float32)
            shrink = fast_exp2((highest[i] - top) * EXPONENT_UNIT)
            highest[i] = top
            totals[i] *= shrink
            for j in unrolled(COLUMNS):
                sums[i, j] *= shrink
            for j in unrolled(KEYS):
                scores[i, j] = fast_exp2((scores[i, j] - top) * EXPONENT_UNIT)
                totals[i] += scores[i, j]
        products.add_product(sums, scores, v_tile, q.dtype)

    for i in unrolled(ROWS):
        total = across_row(totals[i], add)
        normaliser = inverse(total)
        for j in unrolled(COLUMNS):
            sums[i, j] = float32(0) if total == float32(0) else sums[i, j] * normaliser
        row = uint32(first_row + warp_row + row_of(i))
        if row < head.rows and column_of(0) == 0:
            statistics[split, b, h, row, 0] = highest[i]
            statistics[split, b, h, row, 1] = total
    wait_for_copies()
    cuda.syncthreads()
    store_rows(out[split, b, h], GROUP, first_row + warp_row, sums)
