"""Weighted means, covariances, histograms and interpolation."""

import functools
import math
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_int
from nkern.infer.errors import ShapeError
from nkern.infer.functions.arithmetic import clip, takes
from nkern.infer.functions.arranging import diagonal
from nkern.infer.functions.indexing import slices_at
from nkern.infer.functions.reductions import extreme, inexact, mean, reduce
from nkern.infer.functions.shapes import at_least, broadcast_to, concat, expand_dims, moveaxis, squeeze
from nkern.infer.functions.sorting import searchsorted
from nkern.infer.functions.statistics import segment_sum
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import astype, checked, conj, imag, joined, real, where, widen
from nkern.infer.transforms.gradients import as_if


def spread(x: Value, axis: Axes, keepdims: bool) -> Value:
    """Return the maximum less the minimum."""
    return extreme(x, "max", axis, keepdims) - extreme(x, "min", axis, keepdims)


@takes(none=(1,))
def average(x: Value, weights: Value | None, axis: Axes, keepdims: bool) -> Value:
    """Return the weighted mean."""
    if weights is None:
        return mean(x, axis, keepdims)
    axes, dtype = as_axes(axis, x.ndim), dtypes.promote(inexact(x).dtype, weights.dtype)
    if weights.shape != x.shape:
        if axis is None or weights.shape != tuple(x.shape[a] for a in axes):
            fix = "Give them the tensor's shape, or its extents along axis=."
            raise _WeightsError(f"weights of shape {weights.shape} do not fit shape {x.shape}.", fix)
        weights = moveaxis(at_least(weights, x.ndim), range(-len(axes), 0), axes)
    x, weights = (widen(astype(y, dtype)) for y in (x, weights))
    total = reduce(weights, "sum", axes, keepdims)
    is_valid = total != 0
    ones = checked(astype(is_valid, dtypes.int8), is_valid, "value", "the weights sum to zero.")
    return astype(reduce(x * weights, "sum", axes, keepdims) / (total * ones), dtype)


class _WeightsError(ShapeError, TypeError):
    """NumPy raises a TypeError if there is no axis."""


@takes(none=(1,))
def covariance(x: Value, y: Value | None, by_rows: bool, ddof: int) -> Value:
    """Return the covariance of each pair of variables. Split observations stay where they are."""
    given = [z for z in (x, y) if z is not None]
    if any(z.ndim > 2 for z in given):
        raise ShapeError("it takes vectors or matrices.")
    rows = concat([at_least(z, 2) if by_rows or z.ndim < 2 else z.T for z in given], 0)
    rows = astype(rows, dtypes.promote(rows.dtype, dtypes.float64))
    rows = rows - mean(rows, 1)
    return squeeze(rows @ conj(rows).T / max(rows.shape[1] - as_int(ddof, "ddof"), 0), None)


@takes(none=(1,))
def correlation(x: Value, y: Value | None, by_rows: bool) -> Value:
    """Return Pearson's coefficient for each pair of variables."""
    c = covariance(x, y, by_rows, 1)
    scale = scalar_ops.sqrt(real(diagonal(at_least(c, 2), 0)))
    result = squeeze(c / expand_dims(scale, 1) / scale, None)
    if dtypes.is_complex(c.dtype):
        return result
    # Clipping only undoes rounding, so the gradient passes through it.
    return as_if(clip(result, -1, 1), lambda x: x, result)


@takes(none=(2,))
def histogram(
    x: Value, edges: Value, weights: Value | None, density: bool, spans_x: bool = False
) -> tuple[Value, Value]:
    """Return each bin's count or weight, and the edges. What lies outside goes to two more bins, which are dropped.

    Edges that were spread over the range of `x`, which `spans_x` says, move with its extremes.
    """
    if spans_x and dtypes.is_float(x.dtype):
        edges = as_if(edges, functools.partial(_even_edges, edges.size, edges.dtype), x)
    if weights is not None and weights.shape != x.shape:
        raise ShapeError(f"weights of shape {weights.shape} do not match shape {x.shape}.")
    weights = broadcast_to(x.graph.scalar(1, dtypes.int64, x.placement), x.shape) if weights is None else weights
    index = where(x == edges[-1], edges.size - 1, searchsorted(edges, x, None, "right"))
    wide = (
        astype(weights, dtypes.promote(weights.dtype, dtypes.float64)) if dtypes.is_inexact(weights.dtype) else weights
    )
    sums = astype(segment_sum(wide, index, edges.size + 1, is_in_range=True)[1:-1], weights.dtype)
    return sums / astype(edges[1:] - edges[:-1], dtypes.float64) / sums.sum() if density else sums, edges


def _even_edges(count: int, dtype: dtypes.DType, x: Value) -> Value:
    shares = x.graph.iota((count,), 0, x.placement) / (count - 1)
    return astype(extreme(x, "min", None, False) + shares * spread(x, None, False), dtype)


@takes(scalars=(3, 4), none=(3, 4))
def interpolated(x: Value, known: Value, values: Value, left: Any, right: Any) -> Value:
    """Return the straight lines through some points, at `x`."""
    if known.ndim != 1 or known.shape != values.shape or not known.size:
        raise ShapeError(f"shapes {known.shape} and {values.shape} are not the coordinates of some points.")
    dtypes.check_ordered(x.dtype, known.dtype, fix="Only the values may be complex.")
    x, known, values = (astype(y, dtypes.promote(y.dtype, dtypes.float64)) for y in (x, known, values))
    # A knot belongs to the line on its right, and the last one to that on its left.
    first = clip(searchsorted(known, x, None, "right") - 1, 0, max(known.size - 2, 0))
    ends = first, clip(first + 1, None, known.size - 1)
    x0, x1 = (slices_at(known, at, 0) for at in ends)
    y0, y1 = (slices_at(values, at, 0) for at in ends)
    if dtypes.is_complex(values.dtype):
        result = joined(*(_on_line(x, x0, x1, part(y0), part(y1)) for part in (real, imag)))
    else:
        result = _on_line(x, x0, x1, y0, y1)
    if left is not None:
        result = where(x < known[0], left, result)
    if right is not None:
        result = where(x > known[-1], right, result)
    # With one point, NumPy gives its value even at NaN.
    return result if known.size == 1 else where(x != x, math.nan, result)


def _on_line(x: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    """As in NumPy, an end is exact, and a line that gives NaN from one end is tried from the other."""
    slope = (y1 - y0) / (x1 - x0)
    result = slope * (x - x0) + y0
    result = where(result != result, slope * (x - x1) + y1, result)
    result = where((result != result) & (y0 == y1), y0, result)
    result = where(x >= x1, y1, where(x <= x0, y0, result))
    return as_if(result, _blend, x, x0, x1, y0, y1)


def _blend(x: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    """The same line, with no case for its knots or for equal values, which would hide its derivatives there."""
    width = x1 - x0
    is_on_line = (x0 <= x) & (x <= x1) & (width > 0) & (width < math.inf)
    is_at_y1 = (x >= x1) | ((x0 == -math.inf) & (x > x0))
    share = where(is_on_line, where(is_on_line, x - x0, 0) / where(is_on_line, width, 1), is_at_y1)
    return y0 + share * (y1 - y0)
