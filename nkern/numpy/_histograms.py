"""Counts by bin, in any number of dimensions. Under `jit` the bins' edges may come from the data."""

import math
from collections.abc import Sequence
from typing import Any

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ShapeError, TracingError
from nkern.infer.functions import arithmetic, histograms, reductions, sorting
from nkern.infer.functions.shapes import broadcast_to, flip, lying_along
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import Operand, as_value, astype, checked, where
from nkern.numpy._declaring import composite, planned, pure
from nkern.numpy._operands import ArrayLike, operand, shape_of
from nkern.runtime.dispatch import call_many, is_tracing


def _requiring(x: Value, is_valid: Value, message: str) -> Value:
    """Return `x`, which cannot be computed without a check."""
    one = checked(astype(is_valid, dtypes.int8), is_valid, "value", message)
    return astype(x * one, x.dtype)


@planned
def _even_edges(x: Value, low: Operand | None, high: Operand | None, count: int) -> Value:
    if count < 1:
        raise ArgumentError(f"there cannot be {count} bins.")
    dtypes.check_ordered(x.dtype)
    dtype = reductions.inexact(x).dtype
    if low is None or high is None:
        low, high = (x.min(), x.max()) if x.size else (0, 1)
    else:
        # NumPy spaces edges between Python's numbers in float64, and only then rounds them.
        x = astype(x, dtypes.float64)
    first, last = (as_value(end, reductions.inexact(x).dtype, x) for end in (low, high))
    is_valid = arithmetic.isfinite(first) & arithmetic.isfinite(last) & (first <= last)
    first, last = where(first == last, first - 0.5, first), where(first == last, last + 0.5, last)
    position = x.graph.iota((count + 1,), 0, x.placement)
    edges = where(position == count, last, astype(position, first.dtype) * ((last - first) / count) + first)
    return _requiring(astype(edges, dtype), is_valid, "the range of the bins is not finite, or runs backwards.")


@planned
def _given_edges(edges: Value) -> Value:
    if edges.ndim != 1:
        raise ShapeError(f"the edges have shape {edges.shape}.", "Pass a vector.")
    return _requiring(edges, reductions.all_(edges[1:] >= edges[:-1]), "the bins' edges do not ascend.")


def _edges(x: Any, bins: Any, range: Any) -> Any:
    if shape_of(bins):
        return _given_edges(bins)
    low, high = (None, None) if range is None else range
    return _even_edges(x, low, high, as_int(bins, "bins"))


@pure
def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None) -> Any:
    return NotImplemented if isinstance(bins, str) else _edges(a, bins, range)


@pure
def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> Any:
    if isinstance(bins, str):
        return NotImplemented
    a = operand(a)
    operands = (a, _edges(a, bins, range), weights)
    return call_many("histogram", histograms.histogram, operands, bool(density), not shape_of(bins))


@planned
def _counted(weights: Value | None, columns_and_edges: Sequence[Value], density: bool) -> Value:
    """Each axis has two more bins, which take what lies outside and are dropped."""
    ndim = len(columns_and_edges) // 2
    columns, all_edges = columns_and_edges[:ndim], columns_and_edges[ndim:]
    flat = as_value(0, dtypes.int64, columns[0])
    for x, edges in zip(columns, all_edges, strict=True):
        flat = flat * (edges.size + 1) + where(x == edges[-1], edges.size - 1, sorting.searchsorted(edges, x, "right"))
    extents = [edges.size + 1 for edges in all_edges]
    terms = broadcast_to(as_value(1 if weights is None else weights, dtypes.float64, flat), flat.shape)
    sums = histograms.segment_sum(terms, flat, math.prod(extents), is_in_range=True)
    sums = sums.reshape(extents)[(slice(1, -1),) * ndim]
    if not density:
        return sums
    total = sums.sum()
    for axis, edges in enumerate(all_edges):
        sums = sums / lying_along(edges[1:] - edges[:-1], axis, ndim)
    return sums / total


@pure
def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> Any:
    if hasattr(sample, "shape"):
        columns = list(sample.T) if sample.ndim == 2 else [sample]
    else:
        columns = [operand(x) for x in sample] if shape_of(sample[0]) else [operand(sample)]
    is_one_count = not isinstance(bins, list | tuple) and not shape_of(bins)
    all_bins = [bins] * len(columns) if is_one_count else list(bins)
    ranges = [None] * len(columns) if range is None else list(range)
    if not len(all_bins) == len(ranges) == len(columns):
        raise ArgumentError(f"bins and range need an entry for each of the sample's {len(columns)} dimensions.")
    edges = [_edges(*each) for each in zip(columns, all_bins, ranges, strict=True)]
    return _counted(weights, [*columns, *edges], bool(density)), edges


@pure
def histogram2d(
    x: ArrayLike, y: ArrayLike, bins: Any = 10, range: Any = None, density: Any = None, weights: ArrayLike = None
) -> Any:
    is_sized = isinstance(bins, list | tuple) or shape_of(bins)
    if is_sized and len(bins) not in (1, 2):
        bins = [bins, bins]
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges


@pure
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Any:
    """A plan's shapes are fixed, so under `jit` the least length is the length, and a larger integer raises."""
    if is_tracing() and as_int(minlength, "minlength"):
        return nk.bincount(x, weights, length=minlength)
    try:
        return nk.bincount(x, weights, minlength)
    except TracingError:
        fix = "Pass minlength=n, where n is more than the largest integer."
        raise TracingError("its length depends on the data, which a plan's cannot.", fix) from None


@composite
def digitize(x: Value, bins: Value, right: bool = False) -> Value:
    dtypes.check_ordered(x.dtype, bins.dtype)
    if bins.ndim != 1:
        raise ShapeError(f"the bins have shape {bins.shape}.", "Pass a vector.")
    ascends = reductions.all_(~(bins[1:] < bins[:-1]))
    descends = reductions.all_(~(bins[1:] > bins[:-1]))
    found = sorting.searchsorted(where(ascends, bins, flip(bins)), x, "left" if right else "right")
    return checked(where(ascends, found, bins.size - found), ascends | descends, "value", "the bins are not in order.")
