"""Counts and sums by bin. Unless they are told the bins, they first read the data to find them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.api import functions
from nkern.api.public import TensorLike, public
from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError
from nkern.infer.functions import histograms, subscripts
from nkern.infer.ir.graph import Value
from nkern.runtime.dispatch import as_operand, call, call_many, is_tracing
from nkern.runtime.guards.inputs import note_values_read
from nkern.runtime.methods import selecting
from nkern.runtime.tensor import Tensor


@public
def histogram(
    x: TensorLike,
    /,
    bins: int | Sequence[float] = 10,
    range: Sequence[float] | None = None,
    density: bool = False,
    weights: TensorLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the count or the weight in each bin, and the bins' edges. `jit` needs the edges or their `range`.

    >>> counts, edges = nk.histogram(nk.asarray([0.5, 1.5, 1.7]), bins=2, range=(0, 2))
    >>> counts.tolist(), edges.tolist()
    ([1, 2], [0.0, 1.0, 2.0])
    """
    data = as_operand(x)
    if isinstance(bins, str):
        raise ArgumentTypeError(f"bins is {bins!r}.", "Pass their number, or their edges.")
    dtypes.check_ordered(data.dtype)
    given = np.asarray(as_operand(bins))
    ends = []
    if range is None and not given.ndim and data.size:
        if is_tracing():
            raise subscripts.shape_from_data("leaving out range=")
        ends = [functions.min(data).item(), functions.max(data).item()]
    try:
        sample = np.array(ends, {"b": np.uint8, "V": np.float32}.get(data.dtype.kind, data.dtype))
        edges = np.histogram_bin_edges(sample, given, None if range is None else tuple(as_operand(range).tolist()))
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"there is no room for {bins} bins.") from None
    except (TypeError, ValueError, IndexError) as error:
        raise (ArgumentTypeError if isinstance(error, TypeError) else ArgumentError)(f"{error}.") from None
    options = (density, not given.ndim, bool(ends))
    counts, edges_there = call_many("histogram", histograms.histogram, (data, edges, weights), *options)
    return counts, edges_there


@public
def bincount(
    x: TensorLike, /, weights: TensorLike | None = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """Return how often each integer from 0 up occurs, or the sum of its weights. `jit` needs the result's `length`."""
    minlength = _count(minlength, "minlength")
    length, is_in_range = _needed(x, "length") if length is None else (_count(length, "length"), False)
    return call("bincount", histograms.bincount, (x, weights), max(length, minlength), is_in_range)


@public
def segment_sum(data: TensorLike, /, segment_ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """Return the sum of the slices of `data` that have each id, in any order. `jit` needs `num_segments`.

    >>> nk.segment_sum(nk.asarray([1.0, 2.0, 4.0]), [1, 0, 1], num_segments=2).tolist()
    [2.0, 5.0]
    """
    count, is_in_range = _needed(segment_ids, "num_segments") if num_segments is None else (num_segments, False)
    return call("segment_sum", histograms.segment_sum, (data, segment_ids), count, is_in_range)


def _count(given: int, name: str) -> int:
    count = as_int(given, name)
    if count < 0:
        raise ArgumentError(f"{name} is {count}.", "Pass a count that is not negative.")
    return count


def _needed(ids: Any, name: str) -> tuple[int, bool]:
    """Return one more than the largest id, and whether they are known to be in range, which saves a pass."""
    if isinstance(ids, Tensor) and is_tracing():
        raise subscripts.shape_from_data(f"leaving out {name}=")
    ids = as_operand(ids)
    if not ids.size or dtypes.is_inexact(ids.dtype):
        return min(ids.size, 1), False
    if isinstance(ids, np.ndarray):
        note_values_read(ids)
    largest = _read(ids.astype(np.uint64).max() if isinstance(ids, np.ndarray) else call("max", _largest, (ids,)))
    if largest < 2**63:
        return largest + 1, True
    return max(_read(ids.max() if isinstance(ids, np.ndarray) else functions.max(ids)) + 1, 1), False


def _largest(ids: Value) -> Value:
    """Read as unsigned, a negative id is the largest."""
    return ids.astype(dtypes.uint64).max()


def _read(x: Any) -> int:
    return int(selecting.told_to_all("max", x, x.item) if isinstance(x, Tensor) else x)
