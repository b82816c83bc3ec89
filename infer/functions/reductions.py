"""Reductions and products of values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis, as_ints
from nkern.infer.errors import ArgumentTypeError, ShapeError
from nkern.infer.functions import arithmetic
from nkern.infer.functions.arithmetic import accumulator, root_of_squares, squared_size
from nkern.infer.functions.registry import function
from nkern.infer.functions.scans import cumulative
from nkern.infer.functions.shapes import expand_dims, moveaxis, reshape, squeeze
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype, conj, imag, joined, real, where, widen
from nkern.infer.primitives.movement import along
from nkern.infer.primitives.reduction import Matmul, Reduce

_LONG = 2**18


def reduce(x: Value, kind: str, axis: Axes, keepdims: bool = True) -> Value:
    """Add the primitive. An empty reduction gives the identity."""
    axes = as_axes(axis, x.ndim)
    result = x.graph.add(Reduce(kind, tuple(sorted(axes))), [x]) if axes else x
    return result if keepdims else squeeze(result, axes)


def accumulate(x: Value, kind: str, axis: Axes, dtype: Any, keepdims: bool) -> Value:
    """Return the sum or product. Integers and bools accumulate in 64 bits unless `dtype` says otherwise."""
    x = astype(x, accumulator(x.dtype) if dtype is None else dtype)
    if kind == "prod" and dtypes.is_float(x.dtype) and x.size and not x.spec.boxing_disabled:
        return _float_product(x, axis, keepdims)
    if kind == "sum" or not dtypes.is_complex(x.dtype):
        return reduce(x, kind, axis, keepdims)
    # A complex product does not act on each part alone, so it is the last of the running ones.
    for index in as_axes(axis, x.ndim):
        x = along(cumulative(x, "prod", index, None, True), index, -1, None)
    return x if keepdims else squeeze(x, as_axes(axis, x.ndim))


def _float_product(x: Value, axis: Axes, keepdims: bool) -> Value:
    """A zero makes the product of finite numbers 0, even if another rank's or another lane's part of it overflows."""
    product = reduce(x, "prod", axis, keepdims)
    least = reduce(where(arithmetic.isfinite(x), abs(x), -1), "min", axis, keepdims)
    result = where((product != product) & (least == 0), 0, product)
    return calls.derived(result, lambda g, *_: [g], [product])


def extreme(x: Value, kind: str, axis: Axes, keepdims: bool) -> Value:
    """Return the maximum or minimum."""
    if _count(x, axis) == 0:
        raise ShapeError(f"an empty axis has no {kind}imum.", "Reduce over axes that hold at least one element.")
    return reduce(x, kind, axis, keepdims)


def truth(x: Value, kind: str, axis: Axes, keepdims: bool) -> Value:
    """Return whether any element is true, for "max", or all are, for "min"."""
    return reduce(astype(x, dtypes.bool_), kind, axis, keepdims)


def mean(x: Value, axis: Axes, keepdims: bool = True, dtype: Any = None) -> Value:
    """Return the mean. A half type's sum and quotient are made in float32."""
    x = inexact(x) if dtype is None else astype(x, dtype)
    return astype(reduce(widen(inexact(x)), "sum", axis, keepdims) / _count(x, axis), x.dtype)


def variance(x: Value, axis: Axes, correction: float, keepdims: bool, root: bool, dtype: Any = None) -> Value:
    """Return the variance or its root, from deviations about the mean, so that a large mean cancels nothing."""
    if not isinstance(correction, int | float | np.number | Number):
        raise ArgumentTypeError(f"correction must be a number, not {correction!r}.")
    x = inexact(x if dtype is None else astype(x, dtype))
    deviation = widen(x) - mean(widen(x), axis)
    result = reduce(squared_size(deviation), "sum", axis, keepdims) / max(_count(x, axis) - float(correction), 0)
    return astype(root_of_squares(result) if root else result, dtypes.part(x.dtype))


def position(x: Value, kind: str, axis: int | None, keepdims: bool) -> Value:
    """Return the first position of the maximum or minimum. NaN counts as both."""
    axes = as_axes(None if axis is None else as_axis(axis, x.ndim), x.ndim)
    size = x.size
    if _is_long_input(x, axes):
        # Two passes would read it from memory twice. NumPy makes one, and leaves a candidate from each piece.
        lines, last = reshape(x, (*x.shape[: axes[0]], -1)), axes[0]
        few = shards.with_pieces(lines.spec, last, [min(extent, 1) for extent in shards.pieces(lines.spec, last)])
        specs = [replace(few, dtype=dtypes.int64), few]
        flat, x = (
            expand_dims(y, axes[1:])
            for y in shards.call_each("best", [lines], [lines.spec], specs, kind=kind, axis=last)
        )
    else:
        flat = _positions(x, axes)
    found = x == extreme(x, kind, axes, True)
    if dtypes.is_float(x.dtype):
        found = found | (x != x)
    return reduce(where(found, flat, size), "min", axes, keepdims)


def _positions(x: Value, axes: Sequence[int]) -> Any:
    flat: Any = 0
    for index in axes:
        count = x.graph.iota(x.shape, index, x.placement)
        flat = count if index == axes[0] else flat * x.shape[index] + count
    return flat


def _is_long_input(x: Value, axes: Sequence[int]) -> bool:
    """Return whether `x` has no producer to fuse with, and lines that are too long for the cache as they lie."""
    is_plain = (
        isinstance(x.op, Input) and x.placement.device == "cpu" and not x.spec.pending and not dtypes.is_half(x.dtype)
    )
    is_whole = not any(shards.is_split(x.spec, index) for index in axes[1:])
    return is_plain and is_whole and x.size > 0 and _count(x, axes) >= _LONG and axes[-1] == x.ndim - 1


@function(aliases=["linalg.matmul"], kernel=True)
def matmul(x1: Value, x2: Value, /) -> Value:
    """Return `x1 @ x2`, with NumPy's rules for vectors and stacks of matrices.

    >>> nk.matmul(nk.eye(2), nk.asarray([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    if 0 in (x1.ndim, x2.ndim):
        raise ShapeError("a matrix product needs at least one axis in each operand.", "Use * to scale.")
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    if dtypes.is_complex(dtype):
        return _complex_product(x1, x2, dtype)
    left = astype(expand_dims(x1, 0) if x1.ndim == 1 else x1, dtype)
    right = astype(expand_dims(x2, 1) if x2.ndim == 1 else x2, dtype)
    return squeeze(x1.graph.add(Matmul(), [left, right]), [axis for axis, x in ((-2, x1), (-1, x2)) if x.ndim == 1])


def _complex_product(a: Value, b: Value, dtype: dtypes.DType) -> Value:
    """Two real products, or four."""
    (x, *y), (u, *v) = (
        [astype(part(z), dtypes.part(dtype)) for part in (real, imag)[: 1 + dtypes.is_complex(z.dtype)]] for z in (a, b)
    )
    if y and v:
        return joined(x @ u - y[0] @ v[0], x @ v[0] + y[0] @ u)
    return joined(x @ u, y[0] @ u if y else x @ v[0])


def vecdot(a: Value, b: Value, axis: int) -> Value:
    """Return the dot products along an axis, with `a` conjugated."""
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"the vectors have lengths {a.shape[-1]} and {b.shape[-1]}.", "They must be equal.")
    return astype(reduce(conj(widen(a)) * widen(b), "sum", -1, False), dtypes.promote(a.dtype, b.dtype))


def tensordot(a: Value, b: Value, axes: Any) -> Value:
    """Return the product summed over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    if not isinstance(axes, tuple):
        (count,) = as_ints(axes, "axes")
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ShapeError(f"cannot sum over {count} axes.")
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise ShapeError(f"axes must be a count or two lists of axes, not {axes}.")
    left, right = as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim)
    summed = [a.shape[axis] for axis in left]
    if summed != [b.shape[axis] for axis in right]:
        raise ShapeError(f"axes {left} and {right} have different extents.", "Sum over axes of equal extent.")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, columns, inner = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    return reshape(matmul(reshape(a, (*rows, inner)), reshape(b, (inner, math.prod(columns)))), rows + columns)


def _count(x: Value, axis: Axes) -> int:
    return math.prod(x.shape[index] for index in as_axes(axis, x.ndim))


def inexact(x: Value) -> Value:
    """Return integers and bools as float64."""
    return x if dtypes.is_inexact(x.dtype) else astype(x, dtypes.float64)
