"""Evaluates row programs with NumPy: the tests' reference, and the way to run what is too small to compile."""

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.row_programs import COUNTER, GATHER, LOAD, MATMUL, STORE, SUM, Instruction, Reduction, RowOp
from nkern.infer.ir.scalar import ScalarOp, cast, check
from nkern.infer.ir.steps import FusedKernel
from nkern.infer.ir.views import View
from nkern.infer.primitives.elementwise import where

REDUCERS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# NumPy keeps its error state in the context, and entering a copy of this costs an eighth of what `errstate` does.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

# A line's function, what picks its arguments from the values so far, and its dtype.
_Line = tuple[Callable[..., Array | None], Callable[[list[Any]], Sequence[Array]], DType]


class NumpyKernel:
    """A kernel that NumPy evaluates, on a list of values that begins with the operands and gains each line's result.

    It runs on an array for each of `views`. A counter needs none, and is None.
    """

    def __init__(self, kernel: FusedKernel) -> None:
        self.kernel = kernel
        self.views: list[View | None] = list(kernel.views)
        self._lines: list[_Line] = []
        # Where each line's result is among the values.
        places: list[int] = []
        for line in kernel.program:
            given = [0, 1] if line.op is MATMUL else [places[x] for x in line.arguments]
            if line.operand is not None:
                self.views[line.operand] = self._compact(line, kernel.views[line.operand])
                given.insert(0, line.operand)
            # With several stores a load is a copy, since one may overwrite what another has yet to write.
            if line.op is LOAD and kernel.writes == 1 and kernel.views[given[0]].dtype == line.dtype:
                places.append(given[0])
                continue
            places.append(len(self.views) + len(self._lines))
            # Given one position, `itemgetter` would return the value itself rather than a sequence.
            pick = operator.itemgetter(*given) if given[1:] else operator.itemgetter(slice(given[0], given[0] + 1))
            self._lines.append((self._function(line), pick, line.dtype))

    def _compact(self, line: Instruction, view: View) -> View | None:
        """Leave broadcasting to NumPy, and give a gathered operand and a fault their own axes."""
        shape = tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True))
        if line.op is check:
            return view.strided((2,), (view.dtype.itemsize,))
        if line.op is not GATHER:
            return None if line.op is COUNTER else view.strided(shape, view.strides)
        extent, stride = (self._constant(argument) for argument in line.arguments[1:])
        return view.strided((*shape, extent), (*view.strides, stride))

    def _constant(self, line: int) -> int:
        data = self.kernel.views[self.kernel.program[line].operand or 0].buffer.data
        assert data is not None
        return int(data)

    def run(self, arrays: list[Any]) -> None:
        """Evaluate the kernel, using up the list."""
        QUIET.copy().run(self._evaluate, arrays)

    def _evaluate(self, values: list[Any]) -> None:
        for function, pick, dtype in self._lines:
            result = function(*pick(values))
            values.append(result if result is None or result.dtype is dtype else result.astype(dtype, copy=False))

    def _function(self, line: Instruction) -> Callable[..., Array | None]:
        """Return what takes a line's operand, if it has one, and then its arguments."""
        kernel, op = self.kernel, line.op
        if op in _ON_OPERANDS:
            return _ON_OPERANDS[op]
        if op is COUNTER:
            return functools.partial(_count, kernel.views[line.operand or 0])
        if op is MATMUL:
            return _widening(np.matmul, [view.dtype for view in kernel.views[:2]])
        read = [kernel.program[x].dtype for x in line.arguments]
        if isinstance(op, Reduction):
            return _reducer(op, read[0], kernel.views[-1].shape[-1])
        assert isinstance(op, ScalarOp)
        assert op.reference is not None
        return op.reference if op in (cast, where) else _widening(op.reference, read)


def _widening(function: Callable[..., Array], read: Sequence[DType]) -> Callable[..., Array]:
    """Half types are computed on in float32."""
    if any(map(dtypes.is_half, read)):
        return lambda *operands: function(*map(wide, operands))
    return function


def _count(view: View, _: None) -> Array:
    offsets = np.full([1] * len(view.shape), view.offset)
    for index, stride in zip(np.indices(view.shape, sparse=True), view.strides, strict=True):
        if stride:
            offsets = offsets + index * stride
    return offsets


def _store(array: Array, x: Array) -> None:
    array[...] = x


def _gather(array: Array, positions: Array, *_: Array) -> Array:
    inside = (positions >= 0) & (positions < array.shape[-1])
    found = np.take_along_axis(array, np.where(inside, positions, 0)[..., None], -1)[..., 0]
    return np.where(inside, found, np.array(dtypes.identity("sum", array.dtype), array.dtype))


def _check(fault: Array, valid: Array, x: Array) -> Array:
    valid, x = np.broadcast_arrays(valid, x)
    if not valid.all():
        fault[:] = 1, x[~valid][0]
    return x


def wide(x: Array) -> Array:
    """Return an array of a half type as float32, and any other as it is."""
    return x.astype(np.float32) if x.itemsize == 2 and dtypes.is_half(x.dtype) else x


def _reducer(op: Reduction, dtype: DType, extent: int) -> Callable[[Array], Array]:
    reduce = REDUCERS[op.name].reduce
    is_half = dtypes.is_half(dtype)
    is_float_sum = op is SUM and dtypes.is_float(dtype)
    running = dtypes.float64 if is_float_sum else dtypes.widened(dtype)
    # NumPy sums pairwise only along a contiguous axis, which float64 needs and float32 does not.
    needs_packing = is_float_sum and dtype.itemsize == 8

    def reduced(x: Array) -> Array:
        if x.shape[-1] != extent:
            x = np.broadcast_to(x, (*x.shape[:-1], extent))
        if is_half:
            x = wide(x)
        elif needs_packing:
            x = np.ascontiguousarray(x)
        result: Array = reduce(x, -1, running, None, True)
        return result

    return reduced


_ON_OPERANDS: dict[ScalarOp | RowOp, Callable[..., Array | None]] = {
    LOAD: np.ndarray.copy,
    STORE: _store,
    GATHER: _gather,
    check: _check,
}
