"""Cuts products and attention into tiles, and lays out their scratch memory."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from nkern.backends.cpu import amx, attention, attention_gradient, matmul, tiles
from nkern.backends.cpu.access import access_of
from nkern.backends.cpu.evaluator import Operands
from nkern.backends.cpu.launch import (
    Launch,
    batch_of,
    claims_of,
    grained,
    laid_out,
    operand_of,
    pieces_of,
    pitch_of,
    rounded,
    step_of,
    swapped,
)
from nkern.backends.cpu.rows import RowKernel
from nkern.backends.cpu.target import Target
from nkern.backends.cutting import scratch
from nkern.backends.passes import SAME
from nkern.infer.dtypes import DType, is_bfloat16
from nkern.infer.ir.steps import AttentionGradientStep, AttentionStep, MatmulStep
from nkern.infer.ir.views import View

# A thin product: the depth of one pass, the most bytes of sums in a tile, and its parts and their least depth.
_THIN_DEPTH, _THIN_SUMS, _PARTS, _LEAST_PART = 4096, 2**15, 8, 128
# From this depth, a product with few columns is worth transposing, though its results are then scattered.
_DEEP = 256
# Up to this depth, a product stores so many columns at a time, so that its stores overlap its arithmetic.
_SHALLOW, _RUN = 128, 128
# Sharing a row of the result between threads costs about as much as packing this many bytes.
_SHARED_ROW = 8192
# A product with no more rows and columns than the first is cut into up to so many parts, of at least this depth.
_SMALL, _DEEP_PARTS, _LEAST_DEEP_PART = 256, 64, 1024
# With no more rows or columns than this, a thin product beats AMX.
_FEW = 4
# The most rows in a product's block, and in attention's; and the keys that attention takes at a time.
_PRODUCT_ROWS, _QUERIES, _KEYS = 1536, 384, 256


def of_product(kernel: MatmulStep, target: Target, threads: int) -> list[Launch]:
    """Return a product's launches."""
    views, reduces = list(kernel.views), kernel.reduces
    is_dense = all(operand_of(view).order != tiles.STRIDED for view in views[:2])
    has_pairs = is_bfloat16(views[0].dtype) and is_dense
    uses_amx = has_pairs and min(views[0].shape[-2], views[1].shape[-1]) > _FEW and target.has_amx and amx.is_granted()
    if _is_better_transposed(views, target, reduces, uses_amx):
        views = [swapped(view) for view in (views[1], views[0], *views[2:])]
    (height, depth), width = views[0].shape[-2:], views[1].shape[-1]
    operands = Operands((SAME, SAME, *map(access_of, views[2:])), is_far=True)
    epilogue = matmul.Epilogue(RowKernel(kernel.program, operands))
    code = matmul.MatmulKernel(operand_of(views[0]), operand_of(views[1]), uses_amx)
    is_thin, target = height <= tiles.THIN_ROWS and not uses_amx, code.fitted(target)
    if uses_amx or (has_pairs and target.multiplies_pairs and not is_thin):
        code = replace(code, a=code.a._replace(pairs=1), b=code.b._replace(pairs=0))
    claims = claims_of(batch_of(views) * pieces_of(height, target.blocks.rows) * width * depth, threads)
    threads_used = min(claims, threads)
    launches = _thin(code, views, threads_used) if is_thin else _blocked(code, views, target, threads_used, reduces)
    return [
        grained(replace(launch, callee=epilogue), claims if index == 0 else claims_of(views[-1].size, threads))
        for index, launch in enumerate(launches)
    ]


def _is_better_transposed(views: Sequence[View], target: Target, reduces: bool, uses_amx: bool) -> bool:
    (height, depth), width = views[0].shape[-2:], views[1].shape[-1]
    is_deep = depth >= _DEEP and not reduces
    if uses_amx:
        # It reads a left operand where it lies, but would have to transpose this right one.
        return is_deep and height <= 2 * amx.SIDE < width and operand_of(views[1]).order == tiles.BY_COLUMNS
    # A matrix times a few vectors is, transposed, a thin product.
    return (is_deep and width <= tiles.THIN_ROWS < height) or (width == 1 and height > target.blocks.rows)


def _with_parts(views: Sequence[View], count: int, dtype: DType) -> list[View]:
    """Add the operand that holds `count` rows of sums for each batch item, in memory that threads share."""
    shape = (*views[-1].shape[:-2], count, pitch_of(views[-1].shape[-1], dtype.itemsize) // dtype.itemsize)
    return [*views, scratch(shape, dtype, "cpu")]


def _in_parts(
    code: matmul.MatmulKernel, views: Sequence[View], layout: matmul.Layout, rows: int, step: int, nbytes: int
) -> list[Launch]:
    """Return the launch that sums each part of the depth into so many `rows`, and the one that merges those."""
    (height, depth), width = views[0].shape[-2:], views[1].shape[-1]
    parts = pieces_of(depth, layout.part_depth)
    views = _with_parts(views, parts * rows, code.dtype)
    layout = replace(layout, height=height, part_rows=rows, sums_pitch=views[-1].strides[-2])
    return [
        Launch(code, views, (parts, width), (1, step), astuple(layout), nbytes),
        Launch(code, views, (1, width), (1, step), astuple(replace(layout, mode=matmul.MERGE))),
    ]


def _thin(code: matmul.MatmulKernel, views: Sequence[View], threads: int) -> list[Launch]:
    (height, depth), width, batch = views[0].shape[-2:], views[1].shape[-1], batch_of(views)
    # The parts depend on the shape alone. Dot products stream separate runs without them.
    wanted = 1 if code.b.order == tiles.BY_COLUMNS else min(pieces_of(_PARTS, batch), pieces_of(depth, _LEAST_PART))
    part_depth = step_of(depth, wanted, 16)
    parts = pieces_of(depth, part_depth)
    widest = _THIN_SUMS // (height * code.dtype.itemsize)
    step = step_of(width, rounded(pieces_of(width, widest), pieces_of(threads, batch * parts)), 16)
    a_pitch = pitch_of(min(_THIN_DEPTH, depth), code.dtype.itemsize)
    layout = matmul.Layout(len(views), matmul.THIN, depth, _THIN_DEPTH, a_pitch, part_depth=part_depth)
    return _in_parts(code, views, layout, height, step, 0 if code.reads_in_place else tiles.THIN_ROWS * a_pitch)


def _blocked(
    code: matmul.MatmulKernel, views: Sequence[View], target: Target, threads: int, reduces: bool
) -> list[Launch]:
    (height, depth), width, blocks = views[0].shape[-2:], views[1].shape[-1], target.blocks
    size, tile_width, group = code.dtype.itemsize, tiles.tile_width(target, code.dtype), code.packed_rows(target)
    # The parts depend on the shape alone.
    parts = min(pieces_of(_DEEP_PARTS, batch_of(views)), depth // _LEAST_DEEP_PART)
    in_parts = parts >= _PARTS and max(height, width) <= _SMALL
    span, unit = step_of(depth, parts, 32) if in_parts else depth, 1 if code.a.pairs is None else 2
    # AMX's strip need not stay in L1, so a narrow product goes as deep as its panels fit.
    deepest = max(blocks.depth, blocks.panel // rounded(width, tile_width) if code.uses_amx else 0)
    depth_step = step_of(pieces_of(span, unit), pieces_of(span * size, deepest * unit), 16)
    widest = min(blocks.panel // (depth_step * size), 1024) // tile_width * tile_width
    down, across = pieces_of(height, _PRODUCT_ROWS), 1 if reduces else pieces_of(width, widest)
    # Threads that write parts of the same rows prefetch each other's lines, which only much packing outweighs.
    may_share_rows = not reduces and depth * width * size >= _SHARED_ROW * height
    # Cut further until the threads have equal shares, along the side that repeats the least packing.
    while not in_parts and down * across % pieces_of(threads, batch_of(views)):
        if may_share_rows and width // across >= min(height // down, 8 * tile_width):
            across += 1
        else:
            down += 1
    tile = (step_of(height, down, group), step_of(width, across, tile_width))
    a_pitch, panel_pitch, sums_pitch = (
        pitch_of(depth_step, size),
        depth_step * tile_width * size,
        pitch_of(tile[1], size),
    )
    panels, sums, total = laid_out(
        0 if code.reads_in_place else rounded(group, 16) * a_pitch,
        tile[1] // tile_width * panel_pitch,
        (tile[0] if depth > depth_step * unit else blocks.rows) * sums_pitch,
    )
    run = _RUN if depth <= _SHALLOW and not (reduces or code.uses_amx) else tile[1]
    layout = matmul.Layout(
        len(views), matmul.BLOCK, depth, depth_step * unit, a_pitch, panels, panel_pitch, sums, sums_pitch, run
    )
    if in_parts:
        return _in_parts(code, views, replace(layout, part_depth=span), rounded(height, blocks.rows), tile[1], sums)
    return [Launch(code, _with_parts(views, 0, code.dtype), (height, width), tile, astuple(layout), total)]


def of_attention(kernel: AttentionStep, target: Target, threads: int) -> list[Launch]:
    """Return attention's launch."""
    q, k, v, scale, *mask, out = kernel.views
    views = [q, swapped(k), v, scale, *mask, out]
    code = attention.AttentionKernel(*map(operand_of, views[:3]), operand_of(mask[0]) if mask else None)  # type: ignore[call-arg]
    (length, width), (keys, columns) = q.shape[-2:], v.shape[-2:]
    size, tile_width, height = code.dtype.itemsize, tiles.tile_width(target, code.dtype), target.blocks.rows
    claims = claims_of(batch_of(views) * pieces_of(length, height) * keys * (width + columns), threads)
    queries = step_of(length, max(pieces_of(length, _QUERIES), pieces_of(claims, batch_of(views))), height)
    q_pitch, scores_pitch, sums_pitch = (pitch_of(n, size) for n in (width, _KEYS, rounded(columns, tile_width)))
    k_pitch, v_pitch = rounded(width, 16) * tile_width * size, _KEYS * tile_width * size
    k_panels, v_panels, scores, sums, states, total = laid_out(
        rounded(queries, 16) * q_pitch,
        _KEYS // tile_width * k_pitch,
        pieces_of(columns, tile_width) * v_pitch,
        height * scores_pitch,
        queries * sums_pitch,
        queries * attention.STATE,
    )
    layout = attention.Layout(
        *(width, keys, kernel.reach, _KEYS, length <= height, kernel.is_strict, q_pitch),
        *(k_panels, k_pitch, v_panels, v_pitch, scores, scores_pitch, sums, sums_pitch, states),
    )
    return [grained(Launch(code, views, (length, columns), (queries, columns), astuple(layout), total), claims)]


def of_attention_gradient(kernel: AttentionGradientStep, target: Target, threads: int) -> list[Launch]:
    """Return the launch of attention's gradient."""
    q, k, v, _, g, *mask = kernel.views[:-3]
    code = attention_gradient.GradientKernel(*map(operand_of, (q, k, v, g)), operand_of(mask[0]) if mask else None)  # type: ignore[call-arg]
    (length, width), (keys, columns) = q.shape[-2:], v.shape[-2:]
    size, tile_width, height = code.dtype.itemsize, tiles.tile_width(target, code.dtype), target.blocks.rows
    # A short block wastes less beside a causal diagonal, and a long one reads the keys' sums less often.
    queries = 48 if length <= 512 else 96

    def rows_of(count: int, extent: int) -> tuple[int, int]:
        return pitch_of(rounded(extent, tile_width), size), count

    def panels_of(depth: int, extent: int) -> tuple[int, int]:
        return rounded(depth, 16) * tile_width * size, pieces_of(extent, tile_width)

    areas = [
        *(shape(queries, extent) for shape in (rows_of, panels_of) for extent in (width, columns)),
        *(
            panels_of(keys, width),
            panels_of(width, keys),
            panels_of(columns, keys),
            *[rows_of(queries, keys + height)] * 2,
        ),
        *(rows_of(queries, width), rows_of(keys + height, width), rows_of(keys + height, columns)),
    ]
    *offsets, total = laid_out(queries * attention.STATE, *(pitch * count for pitch, count in areas))
    places = [number for (pitch, _), offset in zip(areas, offsets, strict=True) for number in (pitch, offset)]
    extra = (*astuple(attention_gradient.Layout(width, keys, kernel.reach, queries, 0)), *places)
    launch = Launch(code, kernel.views, (length, columns), (length, columns), extra, total)
    return [
        grained(
            launch, claims_of(batch_of(kernel.views) * pieces_of(length, height) * keys * (width + columns), threads)
        )
    ]
