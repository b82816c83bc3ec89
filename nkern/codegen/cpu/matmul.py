"""The matrix product, with a row program as its epilogue.

One call makes a block of the result. Its sums stay in scratch memory until the last pass over the depth, when
each strip goes through the epilogue while it is still in L1.
"""

from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu import tiles
from nkern.codegen.cpu.emitter import Emitter, Pointer
from nkern.codegen.cpu.rows import SIGNATURE, RowKernel, Writer
from nkern.codegen.cpu.target import Target
from nkern.codegen.cpu.tiles import Matrix, Operand
from nkern.codegen.cpu.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

# Transposing works on squares of a vector's lanes, so it packs several strips at once.
_STRIPS_TRANSPOSED = 8


@dataclass(frozen=True)
class Layout:
    """The kernel's parameters after the strides: its block sizes, and the offsets and pitches in its scratch."""

    depth: int
    depth_step: int
    thin: int
    a_pitch: int
    panels: int
    panel_pitch: int
    sums: int
    sums_pitch: int


@dataclass(frozen=True)
class MatmulKernel:
    """Determines the code of a product. Its operands are `a`, `b`, then the epilogue's."""

    a: Operand
    b: Operand
    epilogue: RowKernel

    @property
    def dtype(self) -> DType:
        """The dtype of the sums."""
        return dtypes.widened(self.a.dtype)

    @property
    def reads_in_place(self) -> bool:
        """Whether the tile can read `a` where it lies."""
        return self.a == Operand(self.dtype, tiles.BY_ROWS)

    def packed_rows(self, target: Target) -> int:
        """Return how many rows of `a` are taken at a time."""
        return target.blocks.rows * (_STRIPS_TRANSPOSED if self.a.order == tiles.BY_COLUMNS else 1)

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, first_row, last_row, first_column, last_column, scratch = e.arguments
        a, b = (Matrix(addresses.follow(i), parameters[2 * i], parameters[2 * i + 1]) for i in range(2))
        count = 2 * len(self.epilogue.access)
        depth, depth_step, thin, a_pitch, panels, panel_pitch, sums, sums_pitch = (
            parameters[count + i] for i in range(8)
        )
        pack_b, multiply = tiles.panel_packer(e, self.b), tiles.strip_multiplier(e, self.dtype)
        multiply_thin, finish = tiles.thin_multiplier(e, self.b), e.helper(SIGNATURE + "i", self._finish)
        columns, group, height = last_column - first_column, self.packed_rows(target), target.blocks.rows
        # With a single pass over the depth, every strip can use the same few rows of scratch.
        row_pitch = select(depth > depth_step, sums_pitch, 0)
        with e.range(0, depth, depth_step) as k:
            part, right = (depth - k).at_most(depth_step), b.at(k, first_column)
            with e.when(thin.equals(0)):
                pack_b(*right.parts, part, columns, scratch + panels, panel_pitch)
            with e.range(first_row, last_row, group) as top:
                left, bottom = a.at(top, k), (top + group).at_most(last_row)
                if not self.reads_in_place:
                    tiles.row_packer(e, self.a)(*left.parts, bottom - top, part, scratch, a_pitch)
                    left = Matrix(scratch, a_pitch, self.dtype.itemsize)
                with e.range(top, bottom, height) as row:
                    rows = (bottom - row).at_most(height)
                    strip = (left.at(row - top, 0).origin, left.row_stride, rows)
                    out = scratch + sums + (row - first_row) * row_pitch
                    with e.when(thin.equals(0)):
                        multiply(*strip, scratch + panels, panel_pitch, part, columns, out, sums_pitch, k)
                    with e.when(thin.differs(0)):
                        multiply_thin(*strip, *right.parts, part, columns, out, sums_pitch, k)
                    with e.when((k + part).equals(depth)):
                        finish(addresses, parameters, row, row + rows, first_column, last_column, out, sums_pitch)
        return e.finish()

    def _finish(self, e: Emitter, addresses: Pointer, parameters: Pointer, *_: Vec) -> None:
        first_row, last_row, first_column, last_column, sums, pitch = e.arguments[2:]
        writer = Writer(e, self.epilogue, addresses, parameters)
        with e.range(first_row, last_row) as row:
            product = sums + ((row - first_row) * pitch - first_column * self.dtype.itemsize)
            writer.row(row, first_column, last_column, sums, product)
