"""Adds rows into the rows that their positions name. Threads take different columns, so the order is fixed."""

from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu import tiles
from nkern.codegen.cpu.emitter import Emitter
from nkern.codegen.cpu.rows import SIGNATURE
from nkern.codegen.cpu.target import Target
from nkern.codegen.cpu.tiles import Matrix, Operand
from nkern.codegen.ir.vectors import Vec
from nkern.infer import dtypes


@dataclass(frozen=True)
class ScatterKernel:
    """Determines the code. Its operands are positions, values and the result, whose rows are its last parameter."""

    values: Operand

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, _, count, start, stop, _ = e.arguments
        positions, values, result = (Matrix.operand(addresses, parameters, index) for index in range(3))
        dtype, extent = dtypes.widened(self.values.dtype), parameters[6]
        result = Matrix(result.origin, result.row_stride, dtype.itemsize)
        with e.range(0, extent) as row:

            def clear(column: Vec, lanes: int, mask: Vec | None) -> None:
                result.at(row, column).origin.store(e.constant(0, dtype, lanes), mask=mask)

            e.sweep(start, stop, e.lanes(dtype), 4, clear)
        with e.range(0, count) as item:
            position = positions.at(item, 0).origin.load(dtypes.int64)

            def add(column: Vec, lanes: int, mask: Vec | None) -> None:
                place = result.at(position, column).origin
                x = tiles.load_along_row(e, self.values, values.at(item, column), lanes, mask)
                place.store(place.load(dtype, lanes, mask) + x, mask=mask)

            with e.when((position >= 0) & (position < extent)):
                e.sweep(start, stop, e.lanes(dtype), 4, add)
        return e.finish()
