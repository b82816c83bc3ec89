"""Running sums and products down the rows of a block. Floats run in float64, so a float32 sum does not stall."""

import operator
from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu import tiles
from nkern.backends.cpu.emitter import SIGNATURE, Emitter
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes


@dataclass(frozen=True)
class ScanKernel:
    """Determines the code. Its operands are the values, a row of what precedes them, and the result.

    One that `is_wide` has adjacent columns in its result, and keeps a row of running values in scratch memory.
    """

    values: Operand
    result_dtype: dtypes.DType
    kind: str
    is_wide: bool

    def emit(self, target: Target) -> Module:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, _, height, start, stop, scratch = e.arguments
        values, before, result = (Matrix.operand(addresses, parameters, index) for index in range(3))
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

                def step(column: Vec, lanes: int, mask: Vec | None) -> None:
                    place = scratch + (column - start) * wide.itemsize
                    x = tiles.load_along_row(e, self.values, values.at(row, column), lanes, mask)
                    total = combine(place.load(wide, lanes), x.to(wide))
                    place.store(total)
                    result.at(row, column).origin.store(total, self.result_dtype, mask)

                e.sweep(start, stop, e.lanes(wide), 4, step)
        return e.finish()
