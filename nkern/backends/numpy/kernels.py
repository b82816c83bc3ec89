"""The NumPy target: the tests' reference, and the way to run what is too small to be worth compiling."""

import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.ir.views import View
from nkern.infer.passes.steps import Instruction, Kernel

# Attention holds the scores of this many (query, key) pairs for each head at a time.
_SCORES = 2**16

REDUCERS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# NumPy keeps its error state in the context, and entering a copy of this costs an eighth of what `errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class NumpyKernel:
    """A kernel that NumPy evaluates, on a list of values that begins with the operands and gains each line's result.

    Attributes:
        views: the arrays to run it on. A counter needs none, and is None.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.views: list[View | None] = list(kernel.views)
        self._lines: list[tuple[Callable[..., Any], Callable[[list[Any]], Any], DType]] = []
        places: list[int] = []
        for line in kernel.program:
            given = [0, 1] if line.op == "product" else [places[x] for x in line.arguments]
            if line.operand is not None:
                self.views[line.operand] = self._compact(line, kernel.views[line.operand])
                given.insert(0, line.operand)
            # With several stores a load is a copy, since one may overwrite what another has yet to write.
            if line.op == "load" and kernel.writes == 1 and kernel.views[given[0]].dtype == line.dtype:
                places.append(given[0])
                continue
            places.append(len(self.views) + len(self._lines))
            pick = operator.itemgetter(*given) if given[1:] else operator.itemgetter(slice(given[0], given[0] + 1))
            self._lines.append((self._function(line), pick, line.dtype))

    def _compact(self, line: Instruction, view: View) -> View | None:
        """Leave broadcasting to NumPy, and give a gathered operand and a fault their own axes."""
        shape = tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True))
        if line.op == "check":
            return view.strided((2,), (view.dtype.itemsize,))
        if line.op != "gather":
            return None if line.op == "counter" else view.strided(shape, view.strides)
        extent, stride = (self._constant(argument) for argument in line.arguments[1:])
        return view.strided((*shape, extent), (*view.strides, stride))

    def _constant(self, line: int) -> int:
        data = self.kernel.views[self.kernel.program[line].operand or 0].buffer.data
        assert data is not None
        return int(data)

    def run(self, arrays: list[Any]) -> None:
        """Evaluate the kernel, using up a list of an array for each of `views`."""
        _QUIET.copy().run(self._evaluate, arrays)

    def _evaluate(self, values: list[Any]) -> None:
        if not self._lines:
            _WHOLES[self.kernel.kind](values, self.kernel)
        for function, pick, dtype in self._lines:
            result = function(*pick(values))
            values.append(result if result is None or result.dtype is dtype else result.astype(dtype, copy=False))

    def _function(self, line: Instruction) -> Callable[..., Any]:
        """Return what takes a line's operand, if it has one, and then its arguments."""
        kernel, op = self.kernel, line.op
        if op == "counter":
            return functools.partial(_count, kernel.views[line.operand or 0])
        if op in _ON_OPERANDS:
            return _ON_OPERANDS[op]
        if op in REDUCERS:
            return _reducer(op, kernel.program[line.arguments[0]].dtype, kernel.views[-1].shape[-1])
        read = kernel.views[:2] if op == "product" else [kernel.program[x] for x in line.arguments]
        function = np.matmul if op == "product" else SCALAR_OPS[op].reference
        assert function is not None
        if op not in ("cast", "where") and any(dtypes.is_half(x.dtype) for x in read):
            return lambda *xs: function(*map(_wide, xs))
        return function


def _count(view: View, _: None) -> Any:
    steps = zip(np.indices(view.shape, sparse=True), view.strides, strict=True)
    return sum((index * stride for index, stride in steps if stride), np.full([1] * len(view.shape), view.offset))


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


def _wide(x: Any) -> Any:
    return x.astype(np.float32) if x.itemsize == 2 and dtypes.is_half(x.dtype) else x


def _reducer(op: str, dtype: DType, extent: int) -> Callable[[Array], Any]:
    reduce, is_half, is_sum = REDUCERS[op].reduce, dtypes.is_half(dtype), op == "sum" and dtypes.is_float(dtype)
    # NumPy sums pairwise only along a contiguous axis, which float64 needs and float32 does not.
    is_packed, running = is_sum and dtype.itemsize == 8, dtypes.float64 if is_sum else dtypes.widened(dtype)

    def reduced(x: Array) -> Any:
        x = x if x.shape[-1] == extent else np.broadcast_to(x, (*x.shape[:-1], extent))
        return reduce(_wide(x) if is_half else np.ascontiguousarray(x) if is_packed else x, -1, running, None, True)

    return reduced


def _scatter_add(arrays: Sequence[Array], _: Kernel) -> None:
    index, values, out = arrays
    items, rows = np.nonzero((index[..., 0] >= 0) & (index[..., 0] < out.shape[1]))
    out[...] = 0
    np.add.at(out, (items, index[items, rows, 0]), _wide(values[items, rows]))


def _weights(
    q: Array, k: Array, scale: Array, mask: Sequence[Array], kernel: Kernel
) -> Iterator[tuple[Any, Array, Array]]:
    """Give some rows at a time, their softmax of the scores, and which keys any of them sees."""
    k, keys = _wide(k).swapaxes(-1, -2), k.shape[-2]
    step = max(_SCORES // keys, 1)
    for first in range(0, q.shape[-2], step):
        rows = np.s_[..., first : first + step, :]
        scores = _wide(q[rows]) @ k * scale
        allowed = np.arange(keys) < np.arange(first, first + scores.shape[-2])[:, None] + kernel.reach
        if mask and mask[0].dtype == np.bool_:
            allowed = allowed & mask[0][rows]
        elif mask:
            scores, allowed = scores + mask[0][rows], allowed & ((mask[0][rows] != -np.inf) | kernel.is_strict)
        scores = np.where(allowed, scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        # Whatever a cache holds beyond its end must not matter, even if it is NaN.
        seen = np.expand_dims(allowed.any(-2), -1) | kernel.is_strict
        yield rows, weights / (total if kernel.is_strict else np.where(total == 0, 1, total)), seen


def _attention(arrays: Sequence[Array], kernel: Kernel) -> None:
    q, k, v, scale, *mask, out = arrays
    for rows, weights, seen in _weights(q, k, scale, mask, kernel):
        is_blank = ~weights.any(-1, keepdims=True)
        out[rows] = np.where(is_blank, 0, weights @ np.where(seen, _wide(v), 0))


def _attention_gradient(arrays: Sequence[Array], kernel: Kernel) -> None:
    q, k, v, scale, g, *mask, for_q, for_k, for_v = arrays
    for_k[...] = for_v[...] = 0
    for rows, weights, seen in _weights(q, k, scale, mask, kernel):
        pulled = _wide(g[rows]) @ np.where(seen, _wide(v), 0).swapaxes(-1, -2)
        slopes = weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
        for_q[rows] = slopes @ np.where(seen, _wide(k), 0)
        for_k += slopes.swapaxes(-1, -2) @ _wide(q[rows])
        for_v += weights.swapaxes(-1, -2) @ _wide(g[rows])


_ON_OPERANDS: dict[str, Callable[..., Any]] = {
    "load": np.ndarray.copy,
    "store": _store,
    "gather": _gather,
    "check": _check,
}
_WHOLES = {"attention": _attention, "attention_gradient": _attention_gradient, "scatter_add": _scatter_add}
