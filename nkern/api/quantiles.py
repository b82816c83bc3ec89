"""Medians, quantiles and histograms, and the reductions that pass over NaN."""

from typing import Any

import numpy as np

from nkern.api import statistics as plain
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_int
from nkern.infer.errors import ArgumentError, located
from nkern.infer.functions import keys, statistics
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import is_scalar
from nkern.runtime import selecting
from nkern.runtime.dispatch import as_operand, call, is_tracing
from nkern.runtime.guards.inputs import note_values_read
from nkern.runtime.tensor import Tensor


def quantile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """Return the quantiles `q`, whose axes come first.

    `method` is "linear", "lower", "higher", "nearest" or "midpoint".
    """
    return call("quantile", statistics.quantile, (x, q), axis, method, keepdims, False)


def nanquantile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """Return `quantile` of what is not NaN."""
    return call("nanquantile", statistics.quantile, (x, q), axis, method, keepdims, True)


@located
def percentile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """Return `quantile` of `q / 100`."""
    return quantile(x, _share(q), axis, method=method, keepdims=keepdims)


@located
def nanpercentile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """Return `nanquantile` of `q / 100`."""
    return nanquantile(x, _share(q), axis, method=method, keepdims=keepdims)


def _share(q: Any) -> Any:
    return (q if is_scalar(q) else as_operand(q)) / 100


def median(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the median, or NaN if any element is."""
    return call("median", statistics.quantile, (x, 0.5), axis, "linear", keepdims, False)


def nanmedian(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the median of what is not NaN."""
    return call("nanmedian", statistics.quantile, (x, 0.5), axis, "linear", keepdims, True)


def nansum(x: Any, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the sum of what is not NaN."""
    return call("nansum", statistics.nan_accumulate, (x,), "sum", axis, dtype, keepdims)


def nanprod(x: Any, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the product of what is not NaN."""
    return call("nanprod", statistics.nan_accumulate, (x,), "prod", axis, dtype, keepdims)


def nanmean(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean of what is not NaN."""
    return call("nanmean", statistics.nan_mean, (x,), axis, keepdims)


def nanvar(x: Any, /, axis: Axes = None, *, correction: float = 0.0, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return `var` of what is not NaN."""
    return call("nanvar", statistics.nan_variance, (x, plain.either(correction, ddof)), axis, keepdims, False)


def nanstd(x: Any, /, axis: Axes = None, *, correction: float = 0.0, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return `std` of what is not NaN."""
    return call("nanstd", statistics.nan_variance, (x, plain.either(correction, ddof)), axis, keepdims, True)


def nanmax(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum of what is not NaN, or NaN if all is."""
    return call("nanmax", statistics.nan_extreme, (x,), "max", axis, keepdims)


def nanmin(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the minimum of what is not NaN, or NaN if all is."""
    return call("nanmin", statistics.nan_extreme, (x,), "min", axis, keepdims)


def nanargmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of `nanmax`. A line that is all NaN raises."""
    return call("nanargmax", statistics.nan_position, (x,), "max", axis, keepdims)


def nanargmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of `nanmin`. A line that is all NaN raises."""
    return call("nanargmin", statistics.nan_position, (x,), "min", axis, keepdims)


def _largest(ids: Value) -> Value:
    """Read as unsigned, a negative id is the largest."""
    return ids.astype(dtypes.uint64).max()


def _needed(ids: Any, name: str) -> tuple[int, bool]:
    """Return one more than the largest id, and whether they are known to be in range, which saves a pass."""
    if isinstance(ids, Tensor) and is_tracing():
        raise keys.shape_from_data(f"leaving out {name}=")
    ids = as_operand(ids)
    if not ids.size or dtypes.is_inexact(ids.dtype):
        return min(ids.size, 1), False
    if isinstance(ids, np.ndarray):
        note_values_read(ids)
    largest = _read(ids.astype(np.uint64).max() if isinstance(ids, np.ndarray) else call("max", _largest, (ids,)))
    if largest < 2**63:
        return largest + 1, True
    return max(_read(ids.max() if isinstance(ids, np.ndarray) else plain.max(ids)) + 1, 1), False


def _read(x: Any) -> int:
    return int(selecting.told_to_all("max", x, x.item) if isinstance(x, Tensor) else x)


@located
def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Tensor:
    """Return how often each integer from 0 up occurs, or the sum of its weights. `jit` needs the result's `length`."""
    if as_int(minlength, "minlength") < 0:
        raise ArgumentError(f"minlength is {minlength}.", "Pass a count that is not negative.")
    length, is_in_range = _needed(x, "length") if length is None else (as_int(length, "length"), False)
    return call("bincount", statistics.bincount, (x, weights), max(length, minlength), is_in_range)


@located
def segment_sum(data: Any, /, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """Return the sum of the slices of `data` that have each id, in any order. `jit` needs `num_segments`."""
    count, is_in_range = _needed(segment_ids, "num_segments") if num_segments is None else (num_segments, False)
    return call("segment_sum", statistics.segment_sum, (data, segment_ids), count, is_in_range)
