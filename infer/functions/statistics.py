"""Quantiles, counts, and the reductions that pass over NaN."""

import math
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_int
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import arithmetic, reductions
from nkern.infer.functions.arithmetic import accumulator, root_of_squares, squared_size, takes
from nkern.infer.functions.indexing import added_at, elements_at, positions
from nkern.infer.functions.reductions import inexact, reduce
from nkern.infer.functions.shapes import broadcast_to, moveaxis, reshape
from nkern.infer.functions.sorting import sort
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops, shards
from nkern.infer.primitives.elementwise import as_value, astype, checked, where, widen
from nkern.infer.primitives.movement import along

METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


def count_nonzero(x: Value, axis: Axes, keepdims: bool) -> Value:
    """Return how many elements are true."""
    return reductions.accumulate(astype(x, dtypes.bool_), "sum", axis, None, keepdims)


def segment_sum(data: Value, ids: Value, count: int, is_in_range: bool = False) -> Value:
    """Return the sum of the slices that have each id."""
    if ids.shape != data.shape[: ids.ndim]:
        fix = "Give one id for each slice along the data's leading axes."
        raise ShapeError(f"ids of shape {ids.shape} do not match data of shape {data.shape}.", fix)
    if (count := as_int(count, "num_segments")) < 0:
        raise ArgumentError(f"there cannot be {count} segments.")
    values = reshape(astype(data, accumulator(data.dtype)), (ids.size, *data.shape[ids.ndim :]))
    index = astype(ids, dtypes.int64) if is_in_range else positions(ids, count, wrap=False)
    return added_at(values, reshape(index, -1), count)


@takes(none=(1,))
def bincount(x: Value, weights: Value | None, length: int, is_in_range: bool = False) -> Value:
    """Return how often each integer occurs, or the sum of its weights."""
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ShapeError("it takes a vector, and perhaps a weight for each element.")
    x = astype(x, dtypes.int64) if x.dtype == dtypes.bool_ else x
    if dtypes.kind(x.dtype) == "i" and not is_in_range:
        x = scalar_ops.maximum(checked(x, x >= 0, "negative", "it counts from 0 up, and so not {}."), 0)
    if weights is None:
        return segment_sum(broadcast_to(as_value(1, dtypes.int64, x), x.shape), x, length, is_in_range)
    return segment_sum(astype(weights, dtypes.promote(weights.dtype, dtypes.float64)), x, length, is_in_range)


def _present(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    return count_nonzero(x == x, axis, keepdims)


def nan_accumulate(x: Value, kind: str, axis: Axes, dtype: Any, keepdims: bool) -> Value:
    """Return the sum or product of what is not NaN."""
    return reductions.accumulate(where(x != x, kind == "prod", x), kind, axis, dtype, keepdims)


def nan_extreme(x: Value, kind: str, axis: Axes, keepdims: bool) -> Value:
    """Return the maximum or minimum of what is not NaN, or NaN if all is."""
    if not dtypes.is_float(x.dtype):
        return reductions.extreme(x, kind, axis, keepdims)
    result = reductions.extreme(where(x != x, dtypes.identity(kind, x.dtype), x), kind, axis, keepdims)
    return where(reduce(x == x, "max", axis, keepdims), result, math.nan)


def nan_position(x: Value, kind: str, axis: int | None, keepdims: bool) -> Value:
    """Return the first position of `nan_extreme`."""
    found = reductions.position(x == nan_extreme(x, kind, axis, True), "max", axis, keepdims)
    return checked(found, reduce(x == x, "max", axis, keepdims), "nan", "a line holds nothing but NaN.")


def nan_mean(x: Value, axis: Axes, keepdims: bool) -> Value:
    """Return the mean of what is not NaN."""
    wide = widen(x := inexact(x))
    count = astype(_present(x, axis, keepdims), dtypes.part(wide.dtype))
    return astype(_per(nan_accumulate(wide, "sum", axis, None, keepdims), count), x.dtype)


def _per(total: Value, count: Value) -> Value:
    """Return the quotient, or NaN where the count is not positive. Such a line has gradient 0."""
    return where(count > 0, total / where(count > 0, count, 1), math.nan)


@takes(scalars=(1,))
def nan_variance(x: Value, correction: Any, axis: Axes, keepdims: bool, root: bool) -> Value:
    """Return the variance, or its root, of what is not NaN."""
    wide = widen(x := inexact(x))
    squares = reduce(squared_size(where(x != x, 0, wide - nan_mean(wide, axis, True))), "sum", axis, keepdims)
    freedom = astype(_present(x, axis, keepdims) - correction, squares.dtype)
    result = _per(squares, freedom)
    return astype(root_of_squares(result) if root else result, dtypes.part(x.dtype))


@takes(scalars=(1,))
def quantile(x: Value, q: Any, axis: Axes, method: str, keepdims: bool, skips_nan: bool) -> Value:
    """Return the quantiles, whose axes come first. The order of a line does not matter, so its split axes lead."""
    if method not in METHODS:
        raise ArgumentError(f"method is {method!r}.", f"Pass one of {', '.join(map(repr, METHODS))}.")
    dtypes.check_ordered(x.dtype)
    axes = sorted(as_axes(axis, x.ndim), key=lambda a: (not shards.is_split(x.spec, a), a))
    kept = tuple(extent for a, extent in enumerate(x.shape) if a not in axes)
    given, q = q, as_value(q, dtypes.float64, x)
    shape = q.shape + (tuple(1 if a in axes else n for a, n in enumerate(x.shape)) if keepdims else kept)
    extent, last = math.prod(x.shape[a] for a in axes), len(kept)
    dtype = x.dtype if method in ("lower", "higher", "nearest") and extent else inexact(x).dtype
    if isinstance(given, Value) and method in ("linear", "midpoint"):
        dtype = dtypes.promote(dtype, given.dtype)
    if not extent:
        return broadcast_to(as_value(math.nan, dtype, x), shape)
    lines = sort(reshape(moveaxis(x, axes, range(last, x.ndim)), (*kept, extent)), last, False)
    q = reshape(q, (1,) * last + (q.size,))
    count = _present(lines, last) if skips_nan else extent
    place = q * (count - 1)
    if method in ("lower", "higher", "nearest"):
        place = {"lower": scalar_ops.floor, "higher": scalar_ops.ceil, "nearest": scalar_ops.round}[method](place)
    low, high = (astype(op(scalar_ops.maximum(place, 0)), dtypes.int64) for op in (scalar_ops.floor, scalar_ops.ceil))
    if method == "linear":
        # Even a place that is exactly at an element lies on a line between two, whose slope is the gradient of q.
        high = scalar_ops.maximum(scalar_ops.minimum(low + 1, count - 1), 0)
        low = scalar_ops.maximum(high - 1, 0)
    low = checked(low, (q >= 0) & (q <= 1), "quantile", "a quantile is not between 0 and 1.")
    result, above = (widen(astype(elements_at(lines, index, last), dtype)) for index in (low, high))
    if method in ("linear", "midpoint"):
        result = _between(result, above, astype(place - low if method == "linear" else (high - low) * 0.5, above.dtype))
    if not skips_nan and dtypes.is_float(x.dtype):
        result = where(arithmetic.isnan(along(lines, last, -1, None)), math.nan, result)
    return reshape(moveaxis(astype(result, dtype), -1, 0), shape)


def _between(a: Value, b: Value, share: Value) -> Value:
    """Step from the nearer end, which is exact at both. An infinite end has no step, but does have a weight."""
    gap = b - a
    stepped = where(share < 0.5, a + gap * share, b - gap * (1 - share))
    weighted = where(share == 0, a, where(share == 1, b, a * (1 - share) + b * share))
    return where(arithmetic.isfinite(gap), stepped, weighted)


@takes(scalars=(2, 3))
def isclose(a: Value, b: Value, rtol: Any, atol: Any, equal_nan: bool) -> Value:
    """Return where `a` is within a tolerance of `b`."""
    b = widen(inexact(b))
    close: Value = ((abs(a - b) <= atol + rtol * abs(b)) & arithmetic.isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close
