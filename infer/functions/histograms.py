"""Sums by bin. How many bins there are may depend on the data, so the public functions are in `nkern.api`."""

import functools

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.arithmetic import accumulator
from nkern.infer.functions.indexing import added_at, positions, slices_at
from nkern.infer.functions.marks import takes
from nkern.infer.functions.reductions import min_, ptp
from nkern.infer.functions.shapes import broadcast_to, reshape
from nkern.infer.functions.sorting import searchsorted
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import as_value, astype, checked, where
from nkern.infer.transforms.gradients import as_if


def segment_sum(data: Value, ids: Value, count: int, is_in_range: bool = False) -> Value:
    """Return the sum of the slices that have each id."""
    if ids.shape != data.shape[: ids.ndim]:
        fix = "Give one id for each slice along the data's leading axes."
        raise ShapeError(f"ids of shape {ids.shape} do not match data of shape {data.shape}.", fix)
    count = as_int(count, "num_segments")
    if count < 0:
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


@takes(none=(2,))
def histogram(
    x: Value, edges: Value, weights: Value | None, density: bool, is_even: bool = False, spans_x: bool = False
) -> tuple[Value, Value]:
    """Return each bin's count or weight, and the edges. What lies outside goes to two more bins, which are dropped.

    Edges that were spread over the range of `x`, which `spans_x` says, move with its extremes.
    """
    if spans_x and dtypes.is_float(x.dtype):
        edges = as_if(edges, functools.partial(_even_edges, edges.size, edges.dtype), x)
    if weights is not None and weights.shape != x.shape:
        raise ShapeError(f"weights of shape {weights.shape} do not match shape {x.shape}.")
    weights = broadcast_to(x.graph.scalar(1, dtypes.int64, x.placement), x.shape) if weights is None else weights
    index = _bins(x, edges, is_even)
    wide = weights
    if dtypes.is_inexact(weights.dtype):
        wide = astype(weights, dtypes.promote(weights.dtype, dtypes.float64))
    sums = astype(segment_sum(wide, index, edges.size + 1, is_in_range=True)[1:-1], weights.dtype)
    if density:
        sums = sums / astype(edges[1:] - edges[:-1], dtypes.float64) / sums.sum()
    return sums, edges


def _bins(x: Value, edges: Value, is_even: bool) -> Value:
    """Return how many edges each element has reached. The last edge belongs to the bin before it."""
    count = edges.size - 1
    if not is_even or edges.dtype not in (dtypes.float32, dtypes.float64):
        return where(x == edges[-1], count, searchsorted(edges, x, "right"))
    # Between evenly spaced edges, rounding misses by one bin at most. The two edges of the estimate settle that.
    wide, marks = astype(x, dtypes.float64), astype(edges, dtypes.float64)
    position = (wide - marks[0]) / (marks[-1] - marks[0]) * count
    estimate = astype(where(position > 0, where(position < count, position, count - 1), 0), dtypes.int64)
    lower, upper = (slices_at(ends, estimate, 0, may_route=False) for ends in (marks[:-1], marks[1:]))
    reached = estimate + astype(wide >= lower, dtypes.int64) + astype(wide >= upper, dtypes.int64)
    return where(wide == marks[-1], count, reached)


def _even_edges(count: int, dtype: dtypes.DType, x: Value) -> Value:
    shares = x.graph.iota((count,), 0, x.placement) / (count - 1)
    return astype(min_(x) + shares * ptp(x), dtype)
