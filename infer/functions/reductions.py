"""Sums and products, running ones too, and extremes, means and variances. Ranks exchange only partial results."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError, AxisError, ShapeError
from nkern.infer.functions import arithmetic
from nkern.infer.functions.arithmetic import accumulator, root_of_squares, squared_size
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import concat, expand_dims, reshape, squeeze
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import Operand, astype, where, widen
from nkern.infer.primitives.movement import along
from nkern.infer.primitives.reduction import Reduce
from nkern.infer.primitives.scans import scan

# From this many elements, a line no longer fits the cache.
_LONG = 2**18


def reduce(x: Value, kind: str, axis: Axes, keepdims: bool = True) -> Value:
    """Add the primitive. An empty reduction gives the identity."""
    axes = as_axes(axis, x.ndim)
    result = x.graph.add(Reduce(kind, tuple(sorted(axes))), [x]) if axes else x
    return result if keepdims else squeeze(result, axes)


@function
def sum_(x: Value, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Value:
    """Return the sum, accurate at any length. Integers and bools accumulate in 64 bits unless `dtype` is given.

    >>> nk.sum(nk.asarray([[1, 2], [3, 4]]), axis=0).tolist()
    [4, 6]
    """
    return reduce(astype(x, accumulator(x.dtype) if dtype is None else dtype), "sum", axis, keepdims)


@function
def prod(x: Value, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Value:
    """Return the product. Integers and bools accumulate in 64 bits unless `dtype` is given."""
    x = astype(x, accumulator(x.dtype) if dtype is None else dtype)
    if dtypes.is_float(x.dtype) and x.size and not x.spec.boxing_disabled:
        return _float_product(x, axis, keepdims)
    if not dtypes.is_complex(x.dtype):
        return reduce(x, "prod", axis, keepdims)
    # A complex product does not act on each part alone, so it is the last of the running ones.
    for index in as_axes(axis, x.ndim):
        x = along(cumulative_prod(x, axis=index, include_initial=True), index, -1, None)
    return x if keepdims else squeeze(x, as_axes(axis, x.ndim))


def _float_product(x: Value, axis: Axes, keepdims: bool) -> Value:
    """A zero makes the product of finite numbers 0, even if another rank's or another lane's part of it overflows."""
    product = reduce(x, "prod", axis, keepdims)
    least = reduce(where(arithmetic.isfinite(x), abs(x), -1), "min", axis, keepdims)
    result = where((product != product) & (least == 0), 0, product)
    return calls.derived(result, lambda g, *_: [g], [product])


def extreme(x: Value, kind: str, axis: Axes, keepdims: bool) -> Value:
    if _count(x, axis) == 0:
        raise ShapeError(f"an empty axis has no {kind}imum.", "Reduce over axes that hold at least one element.")
    return reduce(x, kind, axis, keepdims)


@function(aliases=["amax"])
def max_(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the maximum, or NaN if any element is.

    >>> nk.max(nk.asarray([[1, 2], [3, 4]]), axis=1).tolist()
    [2, 4]
    """
    return extreme(x, "max", axis, keepdims)


@function(aliases=["amin"])
def min_(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the minimum, or NaN if any element is."""
    return extreme(x, "min", axis, keepdims)


@function
def ptp(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the maximum less the minimum."""
    return extreme(x, "max", axis, keepdims) - extreme(x, "min", axis, keepdims)


@function
def any_(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return whether some element is true."""
    return reduce(astype(x, dtypes.bool_), "max", axis, keepdims)


@function
def all_(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return whether every element is true."""
    return reduce(astype(x, dtypes.bool_), "min", axis, keepdims)


@function
def count_nonzero(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return how many elements are true."""
    return sum_(astype(x, dtypes.bool_), axis, keepdims=keepdims)


@function
def mean(x: Value, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Value:
    """Return the mean.

    >>> float(nk.mean(nk.asarray([[1, 2], [3, 4]])))
    2.5
    """
    # A half type's sum and quotient are made in float32.
    x = inexact(x) if dtype is None else astype(x, dtype)
    return astype(reduce(widen(inexact(x)), "sum", axis, keepdims) / _count(x, axis), x.dtype)


@function
def var(
    x: Value,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    """Return the variance, dividing by the count less `correction`, which NumPy calls `ddof`.

    >>> float(nk.var(nk.asarray([1.0, 3.0]), ddof=1))
    2.0
    """
    x = inexact(x if dtype is None else astype(x, dtype))
    return astype(_variance(x, axis, correction_or_ddof(correction, ddof), keepdims), dtypes.part(x.dtype))


@function
def std(
    x: Value,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    """Return the standard deviation, the square root of `var`."""
    x = inexact(x if dtype is None else astype(x, dtype))
    variance = _variance(x, axis, correction_or_ddof(correction, ddof), keepdims)
    return astype(root_of_squares(variance), dtypes.part(x.dtype))


def correction_or_ddof(correction: float, ddof: float) -> float:
    """Return whichever was given: the standard calls it `correction`, and NumPy `ddof`."""
    given = [x for x in (correction, ddof) if not isinstance(x, int | float) or x]
    if len(given) > 1:
        raise ArgumentError("correction= and ddof= name the same thing.", "Pass only one.")
    return given[0] if given else 0.0


def _variance(x: Value, axis: Axes, correction: float, keepdims: bool) -> Value:
    """It is made from deviations about the mean, so that a large mean cancels nothing."""
    if not isinstance(correction, int | float | np.number | Number):
        raise ArgumentTypeError(f"correction must be a number, not {correction!r}.")
    deviation = widen(x) - mean(widen(x), axis, keepdims=True)
    freedom = max(_count(x, axis) - float(correction), 0)
    return reduce(squared_size(deviation), "sum", axis, keepdims) / freedom


@function
def argmax(x: Value, /, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Return the first position of the maximum, or of NaN, along an axis or in the flattened tensor.

    >>> int(nk.argmax(nk.asarray([3, 9, 9])))
    1
    """
    return position(x, "max", axis, keepdims)


@function
def argmin(x: Value, /, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Return the first position of the minimum, or of NaN, along an axis or in the flattened tensor."""
    return position(x, "min", axis, keepdims)


def position(x: Value, kind: str, axis: int | None, keepdims: bool) -> Value:
    """Return the first position of the maximum or minimum. NaN counts as both."""
    axes = as_axes(None if axis is None else as_axis(axis, x.ndim), x.ndim)
    size = x.size
    if _is_long_input(x, axes):
        # Two passes would read it from memory twice. NumPy makes one, and leaves a candidate from each piece.
        last = axes[0]
        lines = reshape(x, (*x.shape[:last], -1))
        few = shards.at_most(lines.spec, last, 1)
        specs = [replace(few, dtype=dtypes.int64), few]
        places, candidates = shards.call_each("best", [lines], [lines.spec], specs, kind=kind, axis=last)
        flat: Operand = expand_dims(places, axes[1:])
        x = expand_dims(candidates, axes[1:])
    else:
        flat = _flat_positions(x, axes)
    found = x == extreme(x, kind, axes, True)
    if dtypes.is_float(x.dtype):
        found = found | (x != x)
    return reduce(where(found, flat, size), "min", axes, keepdims)


def _flat_positions(x: Value, axes: Sequence[int]) -> Operand:
    flat: Operand = 0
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


def _count(x: Value, axis: Axes) -> int:
    return math.prod(x.shape[index] for index in as_axes(axis, x.ndim))


def inexact(x: Value) -> Value:
    """Return integers and bools as float64."""
    return x if dtypes.is_inexact(x.dtype) else astype(x, dtypes.float64)


@function
def cumulative_sum(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Return the running sum along an axis, which a vector need not name. With `include_initial`, it begins with 0."""
    return _cumulative(x, "sum", axis, dtype, include_initial)


@function
def cumulative_prod(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Return the running product, as `cumulative_sum` does the sum."""
    return _cumulative(x, "prod", axis, dtype, include_initial)


@function
def cumsum(x: Value, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Return `cumulative_sum`, of the flattened tensor if there is no axis.

    >>> nk.cumsum(nk.asarray([1, 2, 3])).tolist()
    [1, 3, 6]
    """
    return cumulative_sum(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


@function
def cumprod(x: Value, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Return `cumulative_prod`, of the flattened tensor if there is no axis."""
    return cumulative_prod(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


def _cumulative(x: Value, kind: str, axis: int | None, dtype: DTypeLike | None, include_initial: bool) -> Value:
    if axis is None and x.ndim > 1:
        raise AxisError(f"it needs an axis for {x.ndim} dimensions.", "Pass axis=, or flatten the tensor first.")
    x = astype(x if x.ndim else reshape(x, 1), accumulator(x.dtype) if dtype is None else dtype)
    axis = as_axis(axis or 0, x.ndim)
    result = astype(scan(astype(x, dtypes.int64) if x.dtype == dtypes.bool_ else widen(x), kind, axis), x.dtype)
    return concat([shards.filled(x, axis, 1, int(kind == "prod")), result], axis) if include_initial else result
