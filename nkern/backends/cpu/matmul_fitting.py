"""Cuts a matrix multiplication into tiles, and lays out its scratch memory."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from nkern.backends.cpu import amx, matmul, tiles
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
from nkern.infer.ir.steps import MatmulStep
from nkern.infer.ir.views import View

# The depth of one pass of a thin matmul.
_THIN_DEPTH = 4096
# The most bytes of sums in one of its tiles.
_THIN_SUMS = 2**15
# The parts into which its depth is cut, and the least depth of one.
_PARTS = 8
_LEAST_PART = 128
# From this depth, a matmul with few columns is worth transposing, though its results are then scattered.
_DEEP = 256
# Up to this depth, a matmul stores only `_RUN` columns at a time, so that its stores overlap its arithmetic.
_SHALLOW = 128
_RUN = 128
# Sharing a row of the result between threads costs about as much as packing this many bytes.
_SHARED_ROW = 8192
# A result with no more rows and columns than this is summed in parts of the depth.
_SMALL = 256
# The most of those parts, and the least depth of one.
_DEEP_PARTS = 64
_LEAST_DEEP_PART = 1024
# With no more rows or columns than this, a thin matmul beats AMX.
_FEW = 4
# The most rows in a block.
_BLOCK_ROWS = 1536


def of_matmul(kernel: MatmulStep, target: Target, threads: int) -> list[Launch]:
    """Return a matmul's launches."""
    views = list(kernel.views)
    height, depth, width = _sizes(views)
    is_dense = all(operand_of(view).order != tiles.STRIDED for view in views[:2])
    has_pairs = is_bfloat16(views[0].dtype) and is_dense
    uses_amx = has_pairs and min(height, width) > _FEW and target.has_amx and amx.is_granted()
    if _is_better_transposed(views, target, kernel.reduces, uses_amx):
        views = [swapped(view) for view in (views[1], views[0], *views[2:])]
        height, depth, width = _sizes(views)

    operands = Operands((SAME, SAME, *map(access_of, views[2:])), is_far=True)
    epilogue = matmul.Epilogue(RowKernel(kernel.program, operands))
    code = matmul.MatmulKernel(operand_of(views[0]), operand_of(views[1]), uses_amx)
    target = code.fitted(target)
    is_thin = height <= tiles.THIN_ROWS and not uses_amx
    if uses_amx or (has_pairs and target.multiplies_pairs and not is_thin):
        code = replace(code, a=code.a._replace(pairs=1), b=code.b._replace(pairs=0))

    strips = batch_of(views) * pieces_of(height, target.blocks.rows)
    claims = claims_of(strips * width * depth, threads)
    used = min(claims, threads)
    launches = _thin(code, views, used) if is_thin else _blocked(code, views, target, used, kernel.reduces)
    multiply, *merges = (replace(launch, callee=epilogue) for launch in launches)
    return [grained(multiply, claims), *(grained(merge, claims_of(views[-1].size, threads)) for merge in merges)]


def _sizes(views: Sequence[View]) -> tuple[int, int, int]:
    """Return the height of the result, the depth of its sums, and its width."""
    height, depth = views[0].shape[-2:]
    return height, depth, views[1].shape[-1]


def _is_better_transposed(views: Sequence[View], target: Target, reduces: bool, uses_amx: bool) -> bool:
    height, depth, width = _sizes(views)
    is_deep = depth >= _DEEP and not reduces
    if uses_amx:
        # It reads a left operand where it lies, but would have to transpose this right one.
        return is_deep and height <= 2 * amx.SIDE < width and operand_of(views[1]).order == tiles.BY_COLUMNS
    # A matrix times a few vectors is, transposed, a thin matmul.
    return (is_deep and width <= tiles.THIN_ROWS < height) or (width == 1 and height > target.blocks.rows)


def _with_parts(views: Sequence[View], count: int, dtype: DType) -> list[View]:
    """Add the operand that holds `count` rows of sums for each batch item, in memory that threads share."""
    *batch, _, width = views[-1].shape
    padded_width = pitch_of(width, dtype.itemsize) // dtype.itemsize
    return [*views, scratch((*batch, count, padded_width), dtype, "cpu")]


def _in_parts(
    code: matmul.MatmulKernel, views: Sequence[View], layout: matmul.Layout, rows: int, step: int, nbytes: int
) -> list[Launch]:
    """Return the launch that sums each part of the depth into so many `rows`, and the one that merges those."""
    height, depth, width = _sizes(views)
    parts = pieces_of(depth, layout.part_depth)
    views = _with_parts(views, parts * rows, code.dtype)
    layout = replace(layout, height=height, part_rows=rows, sums_pitch=views[-1].strides[-2])
    return [
        Launch(code, views, (parts, width), (1, step), astuple(layout), nbytes),
        Launch(code, views, (1, width), (1, step), astuple(replace(layout, mode=matmul.MERGE))),
    ]


def _thin(code: matmul.MatmulKernel, views: Sequence[View], threads: int) -> list[Launch]:
    height, depth, width = _sizes(views)
    batch = batch_of(views)
    size = code.dtype.itemsize
    # The parts depend on the shape alone. Dot products stream separate runs without them.
    wanted = 1 if code.b.order == tiles.BY_COLUMNS else min(pieces_of(_PARTS, batch), pieces_of(depth, _LEAST_PART))
    part_depth = step_of(depth, wanted, 16)
    parts = pieces_of(depth, part_depth)
    widest = _THIN_SUMS // (height * size)
    across = rounded(pieces_of(width, widest), pieces_of(threads, batch * parts))
    a_pitch = pitch_of(min(_THIN_DEPTH, depth), size)
    layout = matmul.Layout(len(views), matmul.THIN, depth, _THIN_DEPTH, a_pitch, part_depth=part_depth)
    nbytes = 0 if code.reads_in_place else tiles.THIN_ROWS * a_pitch
    return _in_parts(code, views, layout, height, step_of(width, across, 16), nbytes)


def _blocked(
    code: matmul.MatmulKernel, views: Sequence[View], target: Target, threads: int, reduces: bool
) -> list[Launch]:
    height, depth, width = _sizes(views)
    blocks = target.blocks
    size = code.dtype.itemsize
    tile_width = tiles.tile_width(target, code.dtype)
    packed_rows = code.packed_rows(target)

    # The parts depend on the shape alone.
    parts = min(pieces_of(_DEEP_PARTS, batch_of(views)), depth // _LEAST_DEEP_PART)
    in_parts = parts >= _PARTS and max(height, width) <= _SMALL
    part_depth = step_of(depth, parts, 32) if in_parts else depth
    # A packed word holds so many elements of the depth.
    in_word = 1 if code.a.pairs is None else 2
    deepest = blocks.depth
    if code.uses_amx:
        # AMX's strip need not stay in L1, so a narrow matmul goes as deep as its panels fit.
        deepest = max(deepest, blocks.panel // rounded(width, tile_width))
    passes = pieces_of(part_depth * size, deepest * in_word)
    words = step_of(pieces_of(part_depth, in_word), passes, 16)
    depth_step = words * in_word

    widest = min(blocks.panel // (words * size), 1024) // tile_width * tile_width
    down = pieces_of(height, _BLOCK_ROWS)
    across = 1 if reduces else pieces_of(width, widest)
    # Threads that write parts of the same rows prefetch each other's lines, which only much packing outweighs.
    may_share_rows = not reduces and depth * width * size >= _SHARED_ROW * height
    # Cut further until the threads have equal shares, along the side that repeats the least packing.
    while not in_parts and down * across % pieces_of(threads, batch_of(views)):
        if may_share_rows and width // across >= min(height // down, 8 * tile_width):
            across += 1
        else:
            down += 1
    rows = step_of(height, down, packed_rows)
    columns = step_of(width, across, tile_width)

    a_pitch = pitch_of(words, size)
    panel_pitch = words * tile_width * size
    sums_pitch = pitch_of(columns, size)
    panels, sums, total = laid_out(
        0 if code.reads_in_place else rounded(packed_rows, 16) * a_pitch,
        columns // tile_width * panel_pitch,
        (rows if depth > depth_step else blocks.rows) * sums_pitch,
    )
    run = _RUN if depth <= _SHALLOW and not (reduces or code.uses_amx) else columns
    layout = matmul.Layout(
        len(views), matmul.BLOCK, depth, depth_step, a_pitch, panels, panel_pitch, sums, sums_pitch, run
    )
    if in_parts:
        layout = replace(layout, part_depth=part_depth)
        return _in_parts(code, views, layout, rounded(height, blocks.rows), columns, sums)
    return [Launch(code, _with_parts(views, 0, code.dtype), (height, width), (rows, columns), astuple(layout), total)]
