"""The gradients of attention's keys and values. The weights are computed again in registers, transposed.

With weights p and the result's gradient g, the values' gradient is `p.T @ g`. The keys' is the scores' gradient,
`p * (g @ v.T - mean)`, transposed and times q.

A block takes a tile of keys, and goes through the rows of all the query heads that share them, a tile at a time. So
each key is summed by one warp, in order, with no atomics. There are two buffers for the rows, and one is filled while
the other is used. Rows that see none of the keys are skipped, and tiles that see them all are not masked.

The widest heads have too many sums for the registers, so one launch gives each gradient.
"""

from typing import Any

from numba import cuda, float32, int32, uint32

from nkern.backends.cuda.intrinsics import (
    address_of,
    commit_copies,
    copy_async,
    fast_exp2,
    steps,
    unrolled,
    wait_for_copies,
    warp_products,
    warpgroup_products,
)
from nkern.backends.cuda.intrinsics.scores import (
    Head,
    Mask,
    find_tile,
    masked,
    reach_of,
    span_of,
    units,
    value_of,
)
from nkern.backends.cuda.intrinsics.tiles import (
    column_of,
    copy_rows,
    fill,
    first_tile,
    load_shared_four,
    row_of,
    store_rows,
    tile_after,
    tile_at,
    tile_end,
)

WIDTH = 64
VALUE_WIDTH = 64
# The query heads that share a key head.
GROUP = 1
WARPS = 4
# Whether four warps multiply together, which only sm_90 can. Each then has 16 keys.
BY_WARPGROUPS = False
# The keys of one warp: 16 or 32.
WARP_KEYS = 32
TILE_ROWS = 32
HAS_MASK = False
IS_ADDITIVE = False
# The mask's stride along the keys, in elements.
MASK_STEP = 1
GIVES_K = True
GIVES_V = True

THREADS = 32 * WARPS
TILE_KEYS = WARP_KEYS * WARPS
# What one lane holds of its warp's matrices.
KEYS = WARP_KEYS // 8
ROWS = TILE_ROWS // 4
K_COLUMNS = (WIDTH + 31) // 32 * 8
V_COLUMNS = (VALUE_WIDTH + 31) // 32 * 8
SUMMARY_BYTES = 16
# A swizzled tile comes after them, and must be aligned.
SUMMARIES_BYTES = max(SUMMARY_BYTES * TILE_ROWS, 1024 if BY_WARPGROUPS else 0)
SCALE_UNIT, EXPONENT_UNIT = units(IS_ADDITIVE)
products = warpgroup_products if BY_WARPGROUPS else warp_products


@cuda.jit(device=True, forceinline=True)
def buffer_at(address: int) -> Any:
    """Return the tiles of q and g in one buffer, and the address of their rows' summaries, which end it."""
    q_tile = tile_at(address, TILE_ROWS, WIDTH, THREADS, BY_WARPGROUPS)
    g_tile = tile_after(q_tile, TILE_ROWS, VALUE_WIDTH)
    return q_tile, g_tile, tile_end(g_tile)


@cuda.jit(device=True, forceinline=True)
def fill_buffer(address: int, q: Any, g: Any, summaries: Any, first: int, rows: int) -> None:
    """Start to copy a tile of rows. Those past the end are zeros, which gives them weights of zero."""
    q_tile, g_tile, own_summaries = buffer_at(address)
    copy_rows(q_tile, q, GROUP, first, rows, rows, None)
    copy_rows(g_tile, g, GROUP, first, rows, rows, None)
    if cuda.threadIdx.x < TILE_ROWS:
        row = uint32(first + cuda.threadIdx.x)
        nbytes = 12 if row < uint32(rows) else 0
        copy_async(own_summaries + SUMMARY_BYTES * cuda.threadIdx.x, address_of(summaries, (row, 0)), nbytes)
    commit_copies()


@cuda.jit(launch_bounds=THREADS)
def attention_backward_keys(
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
    summaries: Any,
    multiplier: Any,
    for_k: Any,
    for_v: Any,
) -> None:
    """The arrays' axes are batch, key head, position, member of the group, and width.

    `summaries` is from `attention_backward_queries`. `for_k` gets its gradient times the `multiplier`.
    """
    batches, heads, length = q.shape[:3]
    head = Head(GROUP, int32(length * GROUP), int32(k.shape[2]), int32(reach))
    tiles = uint32(head.keys + TILE_KEYS - 1) // TILE_KEYS
    # Under a causal mask the first keys are seen by the most rows, and they go first.
    b, h, tile = find_tile(cuda.blockIdx.x, tiles, batches, heads, together)
    first_key = int32(tile * TILE_KEYS)
    warp_key = int32((cuda.threadIdx.x >> 5) * WARP_KEYS)

    k_tile = first_tile(TILE_KEYS, WIDTH, THREADS, BY_WARPGROUPS)
    v_tile = tile_after(k_tile, TILE_KEYS, VALUE_WIDTH)
    this_buffer = tile_end(v_tile)
    other_buffer = uint32(buffer_at(this_buffer)[2] + SUMMARIES_BYTES)

    # A key or value that no row sees may be NaN, which a weight of zero would not hide. So it is not read.
    seen = seen_keys[b, h] if HAS_MASK else None
    mask = Mask(mask_values[b, h], MASK_STEP, seen, clears[b, h], ends[b, h]) if HAS_MASK else None
    last_end = reach_of(head, head.rows - 1)
    copy_rows(k_tile, k[b, h], 1, first_key, int32(0), last_end, seen)
    if GIVES_K:
        copy_rows(v_tile, v[b, h], 1, first_key, int32(0), last_end, seen)
    start = int32(min(max(first_key + 1 - reach, 0), length) * GROUP)
    fill_buffer(this_buffer, q[b, h], g[b, h], summaries[b, h], start, head.rows)

    factor = value_of(scale) * SCALE_UNIT
    scores = cuda.local.array((KEYS, ROWS), float32)
    slopes = cuda.local.array((KEYS, ROWS), float32)
    k_sums = cuda.local.array((KEYS, K_COLUMNS), float32)
    v_sums = cuda.local.array((KEYS, V_COLUMNS), float32)
    fill(k_sums, 0)
    fill(v_sums, 0)
    for first_row in steps(start, head.rows, TILE_ROWS):
        clear, end = span_of(head, mask, first_row, TILE_ROWS)
        q_tile, g_tile, own_summaries = buffer_at(this_buffer)
        this_buffer, other_buffer = other_buffer, this_buffer
        products.wait_for_tiles()
        next_row = int32(first_row + TILE_ROWS)
        if next_row < head.rows:
            fill_buffer(this_buffer, q[b, h], g[b, h], summaries[b, h], next_row, head.rows)
        if HAS_MASK and end <= first_key:
            continue

        products.multiply_transposed(scores, k_tile, warp_key, q_tile, q.dtype)
        for i in unrolled(KEYS):
            for j in unrolled(ROWS):
                scores[i, j] *= factor
        if int32(first_key + TILE_KEYS) > clear:
            own_key = int32(first_key + warp_key + row_of(0))
            for j in unrolled(ROWS):
                for i in unrolled(KEYS):
                    scores[i, j] = masked(scores[i, j], head, mask, first_row + column_of(j), own_key, 8 * i)

        if GIVES_K:
            products.multiply_transposed(slopes, v_tile, warp_key, g_tile, q.dtype)
        for j in unrolled(ROWS):
            highest, normaliser, mean, _ = load_shared_four(own_summaries + SUMMARY_BYTES * column_of(j))
            for i in unrolled(KEYS):
                scores[i, j] = fast_exp2((scores[i, j] - highest) * EXPONENT_UNIT) * normaliser
                if GIVES_K:
                    slopes[i, j] = scores[i, j] * (slopes[i, j] - mean)
        if GIVES_V:
            products.add_product(v_sums, scores, g_tile, q.dtype)
        if GIVES_K:
            products.add_product(k_sums, slopes, q_tile, q.dtype)

    wait_for_copies()
    cuda.syncthreads()
    if GIVES_K:
        for i in unrolled(KEYS):
            for j in unrolled(K_COLUMNS):
                k_sums[i, j] *= value_of(multiplier)
        store_rows(for_k[b, h], 1, first_key + warp_key, k_sums)
    if GIVES_V:
        store_rows(for_v[b, h], 1, first_key + warp_key, v_sums)
