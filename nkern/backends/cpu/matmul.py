"""The matrix product, with a row program as its epilogue.

The epilogue is a function of its own, so that a new one compiles nothing else. The product has three modes, chosen at
run time so that no size needs new code.

- `BLOCK` makes a block of the result. Its sums stay in scratch memory until the last pass over the depth, when each
  strip goes through the epilogue while it is still in L1. If the result is small and the depth great, it instead sums
  over one part of the depth, which its "row" names, so that threads do not all pack the same operand.
- `THIN`, for a product of only a few rows, always sums over such a part. Threads then stream separate runs of
  the right operand, which is a third faster than taking halves of every row.
- `MERGE` adds up those parts, in order, and runs the epilogue.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from llvmlite.ir import Module

from nkern.backends.cpu import amx, tiles
from nkern.backends.cpu.emitter import SIGNATURE, Emitter, Pointer
from nkern.backends.cpu.evaluator import Evaluator
from nkern.backends.cpu.rows import RowKernel, Writer
from nkern.backends.cpu.target import AMX_BLOCKS, Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import MATMUL

BLOCK, THIN, MERGE = range(3)
_FINISH = SIGNATURE + "i"


@dataclass(frozen=True)
class Layout:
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
class Epilogue:
    """Determines the code that finishes some rows of a product, given where their sums are and their pitch."""

    rows: RowKernel

    def emit(self, target: Target) -> Module:
        """Return the module."""
        assert not self.rows.stashed(), "an epilogue has no scratch memory of its own"
        e = Emitter(target, _FINISH)
        addresses, parameters, first_row, last_row, first_column, last_column, sums, pitch = e.arguments
        writer = Writer(self.rows, Evaluator.of(e, self.rows.program, self.rows.operands, addresses, parameters))
        (size,) = {line.dtype.itemsize for line in self.rows.program if line.op is MATMUL}
        with e.range(first_row, last_row) as row:
            writer.row(row, first_column, last_column, sums, sums + ((row - first_row) * pitch - first_column * size))
        return e.finish()


@dataclass(frozen=True)
class MatmulKernel:
    """Determines the code of a product. Its operands are `a`, `b`, the epilogue's, and the memory for parts."""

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
        """Return the module."""
        e = Emitter(self.fitted(target), SIGNATURE)
        writer = _Writer(e, self)
        thin = [(THIN, writer.thin)] if self.a.pairs is None else []
        for mode, write in [(BLOCK, writer.block), *thin, (MERGE, writer.merge)]:
            with e.when(writer.at.mode.equals(mode)):
                write()
        return e.finish()


class _Writer:
    def __init__(self, e: Emitter, kernel: MatmulKernel) -> None:
        self.e = e
        self.kernel = kernel
        addresses, parameters, self.first_row, self.last_row, self.first_column, last_column, self.scratch = e.arguments
        self.at: Any = Layout(*(parameters[1 + index] for index in range(len(fields(Layout)))))
        strides = parameters + 8 * (1 + len(fields(Layout)))
        self.a, b, parts = (Matrix.operand(addresses, strides, index) for index in (0, 1, self.at.parts))
        self.b = b.at(0, self.first_column)
        self.parts = parts.at(0, self.first_column)
        self.columns = last_column - self.first_column
        self.pack_a = None if kernel.reads_in_place else tiles.row_packer(e, kernel.a)
        self.finish: Callable[..., None] = lambda *bounds_and_sums: e.call_at(
            parameters.follow(0), _FINISH, [addresses, strides, *bounds_and_sums]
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
            tiles.panel_packer(e, self.kernel.b)(*self.b.at(k, 0).parts, depth, self.columns, *panels)
            with e.range(first_row, last_row, group) as top:
                bottom = (top + group).at_most(last_row)
                left = self._left(top, bottom - top, k, depth)
                upcoming = self.a.at(bottom, k).parts if self.kernel.uses_amx else ()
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
            operands = (left.origin, left.row_stride, at.height, *self.b.at(k, 0).parts)
            tiles.thin_multiplier(e, self.kernel.b)(*operands, depth, self.columns, *sums.parts[:2], k - first)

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
        self.finish(0, at.height, self.first_column, self.first_column + self.columns, *self.parts.parts[:2])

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
            self.pack_a(*block.parts, rows, depth, self.scratch, self.at.a_pitch)
        origin = _either(packs, self.scratch, block.origin)
        return Matrix(origin, select(packs, self.at.a_pitch, block.row_stride), self.kernel.dtype.itemsize)


def _either(condition: Vec, a: Pointer, b: Pointer) -> Pointer:
    return Pointer(a.emitter, condition.builder.select(condition.ir, a.ir, b.ir))
