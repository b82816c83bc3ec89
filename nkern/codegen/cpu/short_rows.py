"""Reductions along rows that are too short to fill a few vectors.

Folding each row's lanes would take most of the time. So a block of rows is transposed into scratch memory, where the
column schedule gives each row a lane of its own, and the results are transposed back.
"""

from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu import tiles
from nkern.codegen.cpu.emitter import Emitter
from nkern.codegen.cpu.rows import SIGNATURE, RowKernel, Writer
from nkern.codegen.cpu.target import Target
from nkern.codegen.cpu.tiles import Matrix, Operand
from nkern.codegen.ir.vectors import Vec
from nkern.infer.dtypes import DType

# The rows in a block, and the most elements in each. A transposed block then stays in L1.
BLOCK, LONGEST = 64, 32
_PITCH = BLOCK * 8 + 64


@dataclass(frozen=True)
class ShortRows:
    """Determines the code. `columns` is the kernel of the transposed operands, of which the `turned` are in scratch."""

    columns: RowKernel
    turned: tuple[int, ...]

    @property
    def scratch(self) -> int:
        """The bytes that it needs."""
        return len(self.turned) * LONGEST * _PITCH + self.columns.scratch(BLOCK)

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e, count = Emitter(target, SIGNATURE), len(self.columns.access)
        addresses, parameters, first_row, last_row, _, length, scratch = e.arguments
        origins, strides = e.stack(8 * count), e.stack(16 * count)
        lines = {line.operand: line for line in self.columns.program}
        homes = {
            x: Matrix(scratch + at * LONGEST * _PITCH, _PITCH, lines[x].dtype.itemsize)
            for at, x in enumerate(self.turned)
        }
        with e.range(first_row, last_row, BLOCK) as top:
            rows = (last_row - top).at_most(BLOCK)
            given = [Matrix.operand(addresses, parameters, index).at(top, 0) for index in range(count)]
            for index, x in enumerate(given):
                seen = homes.get(index, turned := Matrix(x.origin, x.column_stride, x.row_stride))
                (origins + 8 * index).store(seen.origin.as_int())
                for at, stride in enumerate(seen.parts[1:], 2 * index):
                    (strides + 8 * at).store(e.int(stride))
                if index in homes and lines[index].op == "load":
                    pack = tiles.row_packer(e, Operand(lines[index].dtype, tiles.BY_COLUMNS))
                    pack(*turned.parts, length, rows, seen.origin, _PITCH)
            rest = scratch + len(homes) * LONGEST * _PITCH
            Writer(e, self.columns, origins, strides).columns(e.int(0), length, e.int(0), rows, rest)
            for index, home in homes.items():
                if lines[index].op == "store":
                    _turn_back(e, home, given[index], lines[index].dtype, rows, length)
        return e.finish()


def _turn_back(e: Emitter, source: Matrix, result: Matrix, dtype: DType, rows: Vec, length: Vec) -> None:
    lanes = e.lanes(dtype)
    with e.range(0, rows, lanes) as top, e.range(0, length, lanes) as left:
        square = [source.at(left + lane, top).origin.load(dtype, lanes) for lane in range(lanes)]
        mask = e.first(length - left, lanes)
        for lane, x in enumerate(tiles.transposed(square)):
            with e.when(top + lane < rows):
                result.at(top + lane + BLOCK, left).origin.prefetch(2)
                result.at(top + lane, left).origin.store(x, dtype, mask)
