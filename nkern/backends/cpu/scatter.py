"""Adds rows into the rows that their positions name. Threads take different columns, so the order is fixed."""

from dataclasses import dataclass

from nkern.backends.cpu import tiles
from nkern.backends.cpu.emitter import Emitter, FunctionCode, Mask
from nkern.backends.cpu.launch import Launch, claims_of
from nkern.backends.cpu.rows import AHEAD
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.cutting import pieces_of, step_of
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes
from nkern.infer.ir.steps import ScatterStep


@dataclass(frozen=True)
class ScatterKernel(FunctionCode):
    """Determines the code. Its operands are positions, values and the result, whose rows are its last parameter.

    One that `is_narrow` takes an element at a time, since a masked store cannot be forwarded to the next load.
    One that `is_single` has one column, as a histogram does.
    """

    values: Operand
    is_narrow: bool
    is_single: bool

    def write(self, e: Emitter) -> None:
        _, parameters, _, count, start, stop, _ = e.arguments
        positions, values, result = tiles.operands(e, 3)
        dtype = dtypes.widened(self.values.dtype)
        extent = parameters[6]
        result = Matrix(result.origin, result.row_stride, dtype.itemsize)
        with e.range(0, extent) as row:

            def clear(column: Vec, lanes: int, mask: Mask) -> None:
                result.at(row, column).origin.store(e.constant(0, dtype, lanes), mask=mask)

            e.sweep(start, stop, e.lanes(dtype), 4, clear)
        with e.range(0, count) as item:
            position = positions.at(item, 0).origin.load(dtypes.int64)

            def add(column: Vec, lanes: int, mask: Mask) -> None:
                place = result.at(position, column).origin
                at = values.at(item, column)
                if lanes == 1:
                    x = at.origin.load(self.values.dtype)
                else:
                    (at.origin + AHEAD).prefetch()
                    x = tiles.load_along_row(e, self.values, at, lanes, mask)
                place.store(place.load(dtype, lanes, mask) + x, mask=mask)

            with e.when(position.viewed(dtypes.uint64) < extent.viewed(dtypes.uint64)):
                if self.is_single:
                    add(e.int(0), 1, None)
                elif self.is_narrow:
                    with e.range(start, stop) as column:
                        add(column, 1, None)
                else:
                    middle = stop - (stop - start & e.lanes(dtype) - 1)
                    with e.range(start, middle, e.lanes(dtype)) as column:
                        add(column, e.lanes(dtype), None)
                    with e.when(middle < stop):
                        add(middle, e.lanes(dtype), e.first(stop - middle, e.lanes(dtype)))


def launches(kernel: ScatterStep, target: Target, threads: int) -> list[Launch]:
    _, values, result = kernel.views
    batch, count, width = values.shape
    claims = claims_of(values.size + result.size, threads)
    columns_in_tile = step_of(width, pieces_of(min(claims, threads), batch), 64)
    code = ScatterKernel(Operand.of(values), width < 4, width == 1)
    launch = Launch(code, kernel.views, (count, width), (count, columns_in_tile), result.shape[1:2])
    return [launch.grained(claims)]
