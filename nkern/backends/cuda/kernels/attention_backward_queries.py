"""The gradient of attention's queries. The weights are computed again in registers, from the forward statistics.

With weights p and the result's gradient g, the scores' gradient is `p * (g @ v.T - mean)`, where a row's mean is the
product of its g and its result. The queries' gradient is that times k.

A block takes a tile of a key head's rows, and goes through the keys as `attention_forward` does. So each row is summed
by one warp, in order, with no atomics. The keys are copied while `g @ v.T` is computed, and the next values during the
other two products.

It also writes the few numbers about each row that `attention_backward_keys` needs.
"""

from typing import Any

from numba import cuda, float32, int32, uint32

from nkern.backends.cuda.intrinsics import (
    add,
    commit_copies,
    fast_exp2,
    load,
    steps,
    unravel,
    unrolled,
    wait_for_copies,
    warp_products,
    warpgroup_products,
)
from nkern.backends.cuda.intrinsics.scores import (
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
# The rows of one warp: 16 or 32.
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
COLUMNS = (WIDTH + 31) // 32 * 8
VALUE_BLOCKS = (VALUE_WIDTH + 31) // 32
SCALE_UNIT, EXPONENT_UNIT = units(IS_ADDITIVE)
products = warpgroup_products if BY_WARPGROUPS else warp_products


@cuda.jit(device=True, forceinline=True)
def mean_of(g: Any, result: Any, row: int) -> Any:
    """Return the product of a row of g and of the result. The row's four lanes each take 8 columns in every 32."""
    position, member = unravel(row, uint32(GROUP))
    g_piece = cuda.local.array(8, float32)
    result_piece = cuda.local.array(8, float32)
    mean = float32(0)
    for block in unrolled(VALUE_BLOCKS):
        place = (position, member, 32 * block + 8 * (cuda.threadIdx.x & 3))
        load(g, place, 8, g_piece)
        load(result, place, 8, result_piece)
        for j in unrolled(8):
            mean = cuda.fma(g_piece[j], result_piece[j], mean)
    return across_row(mean, add)


@cuda.jit(launch_bounds=THREADS)
def attention_backward_queries(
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
    g: Any,
    result: Any,
    statistics: Any,
    multiplier: Any,
    for_q: Any,
    summaries: Any,
) -> None:
    """The arrays' axes are batch, key head, position, member of the group, and width.

    `for_q` gets the gradient times the `multiplier`. `summaries` gets each row's highest score, the inverse of its
    total weight, and its mean.
    """
    batches, heads, length = q.shape[:3]
    head = Head(GROUP, int32(length * GROUP), int32(k.shape[2]), int32(reach))
    tiles = uint32(head.rows + TILE_ROWS - 1) // TILE_ROWS
    b, h, tile = find_tile(cuda.blockIdx.x, tiles, batches, heads, together)
    # Under a causal mask the last rows see the most keys, so they go first.
    first_row = int32((tiles - 1 - tile) * TILE_ROWS)
    warp_row = int32((cuda.threadIdx.x >> 5) * WARP_ROWS)

    q_tile = first_tile(TILE_ROWS, WIDTH, THREADS, BY_WARPGROUPS)
    g_tile = tile_after(q_tile, TILE_ROWS, VALUE_WIDTH)
    k_tile = tile_after(g_tile, TILE_KEYS, WIDTH)
    v_tile = tile_after(k_tile, TILE_KEYS, VALUE_WIDTH)
    copy_rows(q_tile, q[b, h], GROUP, first_row, head.rows, head.rows, None)
    copy_rows(g_tile, g[b, h], GROUP, first_row, head.rows, head.rows, None)

    # A key or value that no row sees may be NaN, which a weight of zero would not hide. So it is not read.
    seen = seen_keys[b, h] if HAS_MASK else None
    mask = Mask(mask_values[b, h], MASK_STEP, seen, clears[b, h], ends[b, h]) if HAS_MASK else None
    clear, end = span_of(head, mask, first_row, TILE_ROWS)
    copy_rows(v_tile, v[b, h], 1, int32(0), clear, end, seen)
    commit_copies()

    highest = cuda.local.array(ROWS, float32)
    normalisers = cuda.local.array(ROWS, float32)
    means = cuda.local.array(ROWS, float32)
    for i in unrolled(ROWS):
        # The rows past the end repeat the last, and are not stored.
        row = min(uint32(first_row + warp_row + row_of(i)), uint32(head.rows - 1))
        highest[i] = statistics[b, h, row, 0]
        normalisers[i] = inverse(statistics[b, h, row, 1])
        means[i] = mean_of(g[b, h], result[b, h], row)
    for i in unrolled(ROWS):
        row = uint32(first_row + warp_row + row_of(i))
        if row < head.rows and column_of(0) == 0:
            summaries[b, h, row, 0] = highest[i]
            summaries[b, h, row, 1] = normalisers[i]
            summaries[b, h, row, 2] = means[i]

    factor = value_of(scale) * SCALE_UNIT
    scores = cuda.local.array((ROWS, KEYS), float32)
    slopes = cuda.local.array((ROWS, KEYS), float32)
    sums = cuda.local.array((ROWS, COLUMNS), float32)
    fill(sums, 0)
    for first_key in steps(int32(0), end, TILE_KEYS):
        products.wait_for_tiles()
        copy_rows(k_tile, k[b, h], 1, first_key, clear, end, seen)
        commit_copies()
        products.multiply_transposed(slopes, g_tile, warp_row, v_tile, q.dtype)

        products.wait_for_tiles()
        next_key = int32(first_key + TILE_KEYS)
        if next_key < end:
            copy_rows(v_tile, v[b, h], 1, next_key, clear, end, seen)
            commit_copies()
        products.multiply_transposed(scores, q_tile, warp_row, k_tile, q.dtype)

        for i in unrolled(ROWS):
            for j in unrolled(KEYS):
                scores[i, j] *= factor
        if next_key > clear:
            own_key = int32(first_key + column_of(0))
            for i in unrolled(ROWS):
                query_row = first_row + warp_row + row_of(i)
                for j in unrolled(KEYS):
                    scores[i, j] = masked(scores[i, j], head, mask, query_row, own_key, 8 * (j >> 1) + (j & 1))

        for i in unrolled(ROWS):
            for j in unrolled(KEYS):
                weight = fast_exp2((scores[i, j] - highest[i]) * EXPONENT_UNIT) * normalisers[i]
                slopes[i, j] = weight * (slopes[i, j] - means[i])
        products.add_product(sums, slopes, k_tile, q.dtype)

    for i in unrolled(ROWS):
        for j in unrolled(COLUMNS):
            sums[i, j] *= value_of(multiplier)
    wait_for_copies()
    cuda.syncthreads()
    store_rows(for_q[b, h], GROUP, first_row + warp_row, sums)
