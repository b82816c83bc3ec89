"""Matrix multiplication, with a row program as its epilogue.

The epilogue is a function of its own, so that a new one compiles nothing else. A matmul has three modes, chosen at
run time so that no size needs new code.

- `BLOCK` makes a block of the result. Its sums stay in scratch memory until the last pass over the depth, when each
  strip goes through the epilogue while it is still in L1. If the result is small and the depth great, it instead sums
  over one part of the depth, which its "row" names, so that threads do not all pack the same operand.
- `THIN`, for a matmul of only a few rows, always sums over such a part. Threads then stream separate runs of
  the right operand, which is a third faster than taking halves of every row.
- `MERGE` adds up those parts, in order, and runs the epilogue.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite.ir import Module

from nkern.backends.cpu import amx, tiles
from nkern.backends.cpu.access import access_of
from nkern.backends.cpu.emitter import SIGNATURE, Emitter, FunctionCode, Pointer
from nkern.backends.cpu.evaluator import Evaluator, Operands
from nkern.backends.cpu.launch import Launch, batch_of, claims_of, laid_out, pitch_of
from nkern.backends.cpu.rows import RowKernel, Writer
from nkern.backends.cpu.target import AMX_BLOCKS, Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.cutting import pieces_of, rounded, scratch, step_of, swapped
from nkern.backends.llvm.vectors import Vec, select
from nkern.backends.passes import SAME
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import MATMUL
from nkern.infer.ir.steps import MatmulStep
from nkern.infer.ir.views import View

BLOCK, THIN, MERGE = range(3)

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


class Layout(NamedTuple):
    """The kernel's parameters, after the epilogue's address and before the strides.

    They are the position of the operand for parts, the sizes, and the offsets and pitches in its scratch. A `run` is
    the columns of a strip that go through the epilogue together.
    """

    parts: int
    mode: int
    depth: int
    depth_step: int
    a_pitch: int
    panels: int = 0
    panel_pitch: int = 0
    sums: int = 0
    sums_pitch: int = 0
    run: int = 0
    height: int = 0
    part_depth: int = 0
    part_rows: int = 0


@dataclass(frozen=True)
class Epilogue(FunctionCode):
    """Finishes some rows of a matmul, given where their sums are and their pitch."""

    rows: RowKernel

    signature = SIGNATURE + "i"

    def write(self, e: Emitter) -> None:
        assert not self.rows.stashed(), "an epilogue has no scratch memory of its own"
        _, _, first_row, last_row, first_column, last_column, sums, pitch = e.arguments
        lines = Evaluator.of(e, self.rows.program, self.rows.operands)
        (size,) = {line.dtype.itemsize for line in self.rows.program if line.op is MATMUL}
        with e.range(first_row, last_row) as row:
            own = sums + ((row - first_row) * pitch - first_column * size)
            Writer(self.rows, lines, row, first_column, last_column).write(sums, own)


@dataclass(frozen=True)
class MatmulKernel(FunctionCode):
    """Its operands are `a`, `b`, the epilogue's, and the memory for parts."""

    a: Operand
    b: Operand
    uses_amx: bool = False

    @property
    def dtype(self) -> DType:
        """The dtype of the sums."""
        return dtypes.widened(self.a.dtype)

    @property
    def reads_in_place(self) -> bool:
        """Whether the tile can read `a` where it lies."""
        return self.a == Operand(self.dtype, tiles.BY_ROWS)

    def fitted(self, target: Target) -> Target:
        """Return the target, with the block sizes of the unit that multiplies."""
        return replace(target, blocks=AMX_BLOCKS) if self.uses_amx else target

    def packed_rows(self, target: Target) -> int:
        """Return how many rows of `a` are taken at a time. Transposing works on squares of up to 16."""
        return math.lcm(target.blocks.rows, 16 if self.a.order == tiles.BY_COLUMNS else 1)

    def emit(self, target: Target) -> Module:
        return super().emit(self.fitted(target))

    def write(self, e: Emitter) -> None:
        writer = _Writer(e, self)
        thin = [(THIN, writer.thin)] if self.a.pairs is None else []
        for mode, write in [(BLOCK, writer.block), *thin, (MERGE, writer.merge)]:
            with e.when(writer.at.mode.equals(mode)):
                write()


class _Writer:
    def __init__(self, e: Emitter, kernel: MatmulKernel) -> None:
        self.e = e
        self.kernel = kernel
        addresses, parameters, self.first_row, self.last_row, self.first_column, last_column, self.scratch = e.arguments
        self.at: Any = Layout(*parameters.words(len(Layout._fields), 1))
        strides = parameters + 8 * (1 + len(Layout._fields))
        self.a, b, parts = (Matrix.operand(addresses, strides, index) for index in (0, 1, self.at.parts))
        self.b = b.at(0, self.first_column)
        self.parts = parts.at(0, self.first_column)
        self.columns = last_column - self.first_column
        self.pack_a = None if kernel.reads_in_place else tiles.row_packer(e, kernel.a)
        self.finish: Callable[..., None] = lambda *bounds_and_sums: e.call_at(
            parameters.follow(0), Epilogue.signature, [addresses, strides, *bounds_and_sums]
        )

    def block(self) -> None:
        e, at, scratch = self.e, self.at, self.scratch
        group = self.kernel.packed_rows(e.target)
        height = e.target.blocks.rows
        in_pairs = self.kernel.a.pairs is not None
        if self.kernel.uses_amx:
            multiply = amx.strip_multiplier(e)
        else:
            multiply = tiles.strip_multiplier(e, self.kernel.dtype, in_pairs=in_pairs)
        is_part = at.part_depth > 0
        first_row = select(is_part, 0, self.first_row)
        last_row = select(is_part, at.height, self.last_row)
        first = self.first_row * at.part_depth
        last = select(is_part, (first + at.part_depth).at_most(at.depth), at.depth)
        origin = _either(is_part, self.parts.at(self.first_row * at.part_rows, 0).origin, scratch + at.sums)
        # With a single pass over the depth, every run of every strip can use the same bit of scratch.
        are_kept = (is_part | (at.depth > at.depth_step)).to(dtypes.int64)
        all_sums = Matrix(origin, are_kept * at.sums_pitch, are_kept * self.kernel.dtype.itemsize)
        with e.range(first, last, at.depth_step) as k:
            depth = (last - k).at_most(at.depth_step)
            panels = (scratch + at.panels, at.panel_pitch)
            tiles.panel_packer(e, self.kernel.b)(*self.b.at(k, 0), depth, self.columns, *panels)
            with e.range(first_row, last_row, group) as top:
                bottom = (top + group).at_most(last_row)
                left = self._left(top, bottom - top, k, depth)
                upcoming = self.a.at(bottom, k) if self.kernel.uses_amx else ()
                with e.range(top, bottom, height) as row, e.range(0, self.columns, at.run) as column:
                    rows = (bottom - row).at_most(height)
                    steps = (depth + 1) >> 1 if in_pairs else depth
                    strip = (left.at(row - top, 0).origin, left.row_stride, rows)
                    sums = all_sums.at(row - first_row, column).origin, at.sums_pitch
                    start = self.first_column + column
                    columns = (self.columns - column).at_most(at.run)
                    panel = panels[0] + column // tiles.tile_width(e.target, self.kernel.dtype) * at.panel_pitch
                    multiply(*strip, panel, at.panel_pitch, steps, columns, *sums, k - first, *upcoming)
                    with e.when(~is_part & (k + depth).equals(last)):
                        self.finish(row, row + rows, start, start + columns, *sums)

    def thin(self) -> None:
        e, at = self.e, self.at
        first = self.first_row * at.part_depth
        last = (first + at.part_depth).at_most(at.depth)
        sums = self.parts.at(self.first_row * at.part_rows, 0)
        with e.range(first, last, at.depth_step) as k:
            depth = (last - k).at_most(at.depth_step)
            left = self._left(e.int(0), at.height, k, depth)
            operands = (left.origin, left.row_stride, at.height, *self.b.at(k, 0))
            tiles.thin_multiplier(e, self.kernel.b)(*operands, depth, self.columns, *sums[:2], k - first)

    def merge(self) -> None:
        e = self.e
        at = self.at
        dtype = self.kernel.dtype
        parts = (at.depth + at.part_depth - 1) // at.part_depth
        lanes = e.lanes(dtype)
        with e.range(1, parts) as part, e.range(0, at.height) as row, e.range(0, self.columns, lanes) as column:
            total = self.parts.at(row, column).origin
            addend = self.parts.at(part * at.part_rows + row, column).origin
            total.store(total.load(dtype, lanes) + addend.load(dtype, lanes))
        self.finish(0, at.height, self.first_column, self.first_column + self.columns, *self.parts[:2])

    def _left(self, top: Vec, rows: Vec, k: Vec, depth: Vec) -> Matrix:
        """Return a block of `a` as rows of the sums' dtype."""
        block = self.a.at(top, k)
        packs = self.e.constant(True, dtypes.bool_)
        if self.pack_a is None:
            return block
        if self.kernel.uses_amx and self.kernel.a.order == tiles.BY_ROWS:
            # It has no masks, so only whole tiles can be read where they lie.
            packs = ((rows | depth) & 2 * amx.SIDE - 1).differs(0) | (self.columns > amx.NARROW)
        with self.e.when(packs):
            self.pack_a(*block, rows, depth, self.scratch, self.at.a_pitch)
        origin = _either(packs, self.scratch, block.origin)
        return Matrix(origin, select(packs, self.at.a_pitch, block.row_stride), self.kernel.dtype.itemsize)


def _either(condition: Vec, a: Pointer, b: Pointer) -> Pointer:
    return Pointer(a.emitter, condition.builder.select(condition.ir, a.ir, b.ir))


def launches(kernel: MatmulStep, target: Target, threads: int) -> list[Launch]:
    views = list(kernel.views)
    height, depth, width = _sizes(views)
    is_dense = all(Operand.of(view).order != tiles.STRIDED for view in views[:2])
    has_pairs = dtypes.is_bfloat16(views[0].dtype) and is_dense
    uses_amx = has_pairs and min(height, width) > _FEW and target.has_amx and amx.is_granted()
    if _is_better_transposed(views, target, kernel.reduces, uses_amx):
        views = [swapped(view) for view in (views[1], views[0], *views[2:])]
        height, depth, width = _sizes(views)

    operands = Operands((SAME, SAME, *map(access_of, views[2:])), is_far=True)
    epilogue = Epilogue(RowKernel(kernel.program, operands))
    code = MatmulKernel(Operand.of(views[0]), Operand.of(views[1]), uses_amx)
    target = code.fitted(target)
    is_thin = height <= tiles.THIN_ROWS and not uses_amx
    if uses_amx or (has_pairs and target.multiplies_pairs and not is_thin):
        code = replace(code, a=code.a._replace(pairs=1), b=code.b._replace(pairs=0))

    strips = batch_of(views) * pieces_of(height, target.blocks.rows)
    claims = claims_of(strips * width * depth, threads)
    used = min(claims, threads)
    found = _thin(code, views, used) if is_thin else _blocked(code, views, target, used, kernel.reduces)
    multiply, *merges = (replace(launch, callee=epilogue) for launch in found)
    return [multiply.grained(claims), *(merge.grained(claims_of(views[-1].size, threads)) for merge in merges)]


def _sizes(views: Sequence[View]) -> tuple[int, int, int]:
    """Return the height of the result, the depth of its sums, and its width."""
    height, depth = views[0].shape[-2:]
    return height, depth, views[1].shape[-1]


def _is_better_transposed(views: Sequence[View], target: Target, reduces: bool, uses_amx: bool) -> bool:
    height, depth, width = _sizes(views)
    is_deep = depth >= _DEEP and not reduces
    if uses_amx:
        # It reads a left operand where it lies, but would have to transpose this right one.
        return is_deep and height <= 2 * amx.SIDE < width and Operand.of(views[1]).order == tiles.BY_COLUMNS
    # A matrix times a few vectors is, transposed, a thin matmul.
    return (is_deep and width <= tiles.THIN_ROWS < height) or (width == 1 and height > target.blocks.rows)


def _with_parts(views: Sequence[View], count: int, dtype: DType) -> list[View]:
    """Add the operand that holds `count` rows of sums for each batch item, in memory that threads share."""
    *batch, _, width = views[-1].shape
    padded_width = pitch_of(width, dtype.itemsize) // dtype.itemsize
    return [*views, scratch((*batch, count, padded_width), dtype, "cpu")]


def _in_parts(
    code: MatmulKernel, views: Sequence[View], layout: Layout, rows: int, step: int, nbytes: int
) -> list[Launch]:
    """Return the launch that sums each part of the depth into so many `rows`, and the one that merges those."""
    height, depth, width = _sizes(views)
    parts = pieces_of(depth, layout.part_depth)
    views = _with_parts(views, parts * rows, code.dtype)
    layout = layout._replace(height=height, part_rows=rows, sums_pitch=views[-1].strides[-2])
    return [
        Launch(code, views, (parts, width), (1, step), layout, nbytes),
        Launch(code, views, (1, width), (1, step), layout._replace(mode=MERGE)),
    ]


def _thin(code: MatmulKernel, views: Sequence[View], threads: int) -> list[Launch]:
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
    layout = Layout(len(views), THIN, depth, _THIN_DEPTH, a_pitch, part_depth=part_depth)
    nbytes = 0 if code.reads_in_place else tiles.THIN_ROWS * a_pitch
    return _in_parts(code, views, layout, height, step_of(width, across, 16), nbytes)


def _blocked(code: MatmulKernel, views: Sequence[View], target: Target, threads: int, reduces: bool) -> list[Launch]:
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
    layout = Layout(len(views), BLOCK, depth, depth_step, a_pitch, panels, panel_pitch, sums, sums_pitch, run)
    if in_parts:
        layout = layout._replace(part_depth=part_depth)
        return _in_parts(code, views, layout, rounded(height, blocks.rows), columns, sums)
    return [Launch(code, _with_parts(views, 0, code.dtype), (height, width), (rows, columns), layout, total)]
