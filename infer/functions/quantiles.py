"""Medians, quantiles and percentiles."""

import math
from typing import Literal

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, check_choice
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import arithmetic
from nkern.infer.functions.indexing import elements_at
from nkern.infer.functions.nan_reductions import count_present
from nkern.infer.functions.reductions import inexact
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import broadcast_to, moveaxis, reshape
from nkern.infer.functions.sorting import sort
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops, shards
from nkern.infer.primitives.elementwise import Operand, as_value, astype, checked, where, widen
from nkern.infer.primitives.movement import along

Method = Literal["linear", "lower", "higher", "nearest", "midpoint"]

# These methods give an element itself, at the place that is rounded so.
_ROUNDINGS = {"lower": scalar_ops.floor, "higher": scalar_ops.ceil, "nearest": scalar_ops.round}
_OUT_OF_RANGE = "a quantile is not between 0 and 1."


@function
def quantile(x: Value, /, q: Operand, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False) -> Value:
    """Return the quantiles `q`, whose axes come first.

    `method` is "linear", "lower", "higher", "nearest" or "midpoint".

    >>> nk.quantile(nk.asarray([1.0, 2.0, 5.0]), [0.5, 0.75]).tolist()
    [2.0, 3.5]
    """
    return _quantile(x, q, axis, method, keepdims, skips_nan=False)


@function
def nanquantile(
    x: Value, /, q: Operand, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False
) -> Value:
    """Return `quantile` of what is not NaN."""
    return _quantile(x, q, axis, method, keepdims, skips_nan=True)


@function
def percentile(
    x: Value, /, q: Operand, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False
) -> Value:
    """Return `quantile` of `q / 100`."""
    return quantile(x, q / 100, axis, method=method, keepdims=keepdims)


@function
def nanpercentile(
    x: Value, /, q: Operand, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False
) -> Value:
    """Return `nanquantile` of `q / 100`."""
    return nanquantile(x, q / 100, axis, method=method, keepdims=keepdims)


@function
def median(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the median, or NaN if any element is.

    >>> float(nk.median(nk.asarray([7, 1, 2, 4])))
    3.0
    """
    return quantile(x, 0.5, axis, keepdims=keepdims)


@function
def nanmedian(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the median of what is not NaN."""
    return nanquantile(x, 0.5, axis, keepdims=keepdims)


def _quantile(x: Value, given: Operand, axis: Axes, method: str, keepdims: bool, skips_nan: bool) -> Value:
    """Return the quantiles, whose axes come first. The order of a line does not matter, so its split axes lead."""
    check_choice("method", method, Method)
    if isinstance(given, int | float) and not 0 <= given <= 1:
        raise ArgumentError(_OUT_OF_RANGE)
    dtypes.check_ordered(x.dtype)
    axes = sorted(as_axes(axis, x.ndim), key=lambda a: (not shards.is_split(x.spec, a), a))
    kept = tuple(extent for a, extent in enumerate(x.shape) if a not in axes)
    q = as_value(given, dtypes.float64, x)
    shape = q.shape + (tuple(1 if a in axes else n for a, n in enumerate(x.shape)) if keepdims else kept)
    extent = math.prod(x.shape[a] for a in axes)
    last = len(kept)
    dtype = x.dtype if method in _ROUNDINGS and extent else inexact(x).dtype
    if isinstance(given, Value) and method in ("linear", "midpoint"):
        dtype = dtypes.promote(dtype, given.dtype)
    if not extent:
        return broadcast_to(as_value(math.nan, dtype, x), shape)
    lines = sort(reshape(moveaxis(x, axes, range(last, x.ndim)), (*kept, extent)), last)
    q = reshape(q, (1,) * last + (q.size,))
    count = count_present(lines, last) if skips_nan else extent
    place = q * (count - 1)
    if method in _ROUNDINGS:
        place = _ROUNDINGS[method](place)
    low = astype(scalar_ops.floor(scalar_ops.maximum(place, 0)), dtypes.int64)
    high = astype(scalar_ops.ceil(scalar_ops.maximum(place, 0)), dtypes.int64)
    if method == "linear":
        # Even a place that is exactly at an element lies on a line between two, whose slope is the gradient of q.
        high = scalar_ops.maximum(scalar_ops.minimum(low + 1, count - 1), 0)
        low = scalar_ops.maximum(high - 1, 0)
    low = checked(low, (q >= 0) & (q <= 1), "quantile", _OUT_OF_RANGE)
    result, above = (widen(astype(elements_at(lines, index, last), dtype)) for index in (low, high))
    if method in ("linear", "midpoint"):
        share = place - low if method == "linear" else (high - low) * 0.5
        result = _between(result, above, astype(share, above.dtype))
    if not skips_nan and dtypes.is_float(x.dtype):
        result = where(arithmetic.isnan(along(lines, last, -1, None)), math.nan, result)
    return reshape(moveaxis(astype(result, dtype), -1, 0), shape)


def _between(a: Value, b: Value, share: Value) -> Value:
    """Step from the nearer end, which is exact at both. An infinite end has no step, but does have a weight."""
    gap = b - a
    stepped = where(share < 0.5, a + gap * share, b - gap * (1 - share))
    weighted = where(share == 0, a, where(share == 1, b, a * (1 - share) + b * share))
    return where(arithmetic.isfinite(gap), stepped, weighted)
