"""Running sums and products down the rows of a block. Floats run in float64, so a float32 sum does not stall."""

import operator
from dataclasses import dataclass

from nkern.backends.cpu import columns, tiles
from nkern.backends.cpu.emitter import Emitter, FunctionCode, Mask
from nkern.backends.cpu.launch import Launch, batch_of, claims_of
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Operand
from nkern.backends.cutting import pieces_of, step_of
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.steps import RoutineStep
from nkern.infer.ir.views import View


@dataclass(frozen=True)
class ScanKernel(FunctionCode):
    """Determines the code. Its operands are the values, a row of what precedes them, and the result.

    One that `is_wide` has adjacent columns in its result, and keeps a row of running values in scratch memory.
    """

    values: Operand
    result_dtype: dtypes.DType
    kind: str
    is_wide: bool

    def write(self, e: Emitter) -> None:
        *_, height, start, stop, scratch = e.arguments
        values, before, result = tiles.operands(e, 3)
        dtype = self.values.dtype
        combine = operator.add if self.kind == "sum" else operator.mul
        wide = dtypes.float64 if dtypes.is_float(dtype) else dtype

        with e.range(start, stop) as column:
            running = Variable(before.at(0, column).origin.load(dtype).to(wide))
            if self.is_wide:
                (scratch + (column - start) * wide.itemsize).store(running.value)
            else:
                with e.range(0, height) as row:
                    running.value = combine(running.value, values.at(row, column).origin.load(dtype).to(wide))
                    result.at(row, column).origin.store(running.value, self.result_dtype)

        if self.is_wide:
            with e.range(0, height) as row:

                def step(column: Vec, lanes: int, mask: Mask) -> None:
                    place = scratch + (column - start) * wide.itemsize
                    x = tiles.load_along_row(e, self.values, values.at(row, column), lanes, mask)
                    total = combine(place.load(wide, lanes), x.to(wide))
                    place.store(total)
                    result.at(row, column).origin.store(total, self.result_dtype, mask)

                e.sweep(start, stop, e.lanes(wide), 4, step)


def launches(kernel: RoutineStep, target: Target, threads: int) -> list[Launch]:
    options = dict(kernel.call.options)
    result = kernel.views[-1]
    views = [_down_rows(view, result.shape, options["axis"], options["backwards"]) for view in kernel.views]
    height, width = views[-1].shape[-2:]
    claims = claims_of(result.size, threads)
    is_wide = width > 1 and views[-1].strides[-1] == result.dtype.itemsize
    step = step_of(width, pieces_of(claims, batch_of(views)), 64 if is_wide else 1)
    tile = (height, min(step, columns.COLUMNS))
    code = ScanKernel(Operand.of(views[0]), result.dtype, options["kind"], is_wide)
    return [Launch(code, views, (height, width), tile, scratch=columns.COLUMN_PITCH).grained(claims)]


def _down_rows(view: View, shape: Shape, axis: int, backwards: bool) -> View:
    """Return an operand of a scan whose result has this shape, as matrices that are scanned from top to bottom."""
    others = [other for other, extent in enumerate(shape) if other != axis and extent > 1]
    order = [*others[:-1], axis, *others[-1:]]
    # For each axis of the view, the axis that it becomes, where that starts and its step. Those of extent 1 go.
    index = [(order.index(each), 0, 1) if each in order else (-1, 0, 0) for each in range(len(view.shape))]
    if backwards:
        index[axis] = (order.index(axis), view.shape[axis] - 1, -1)
    extents = tuple(shape[each] for each in order)
    return view.reindexed(tuple(index), extents if others else (*extents, 1))
