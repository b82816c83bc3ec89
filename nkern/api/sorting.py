"""Sorting, searching and sets. Orders are stable, and NaN counts as the largest."""

from typing import Any, NamedTuple

from nkern.api.creation import asarray
from nkern.infer.errors import ArgumentError, located
from nkern.infer.functions import arranging, indexing, sorting
from nkern.infer.functions.scans import cumulative
from nkern.infer.functions.shapes import concat, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.shards import filled
from nkern.runtime import selecting
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.tensor import Tensor

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


class TopKResult(NamedTuple):
    """What `top_k` returns."""

    values: Tensor
    indices: Tensor


class UniqueAllResult(NamedTuple):
    """What `unique_all` returns."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` returns."""

    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` returns."""

    values: Tensor
    inverse_indices: Tensor


def _flat_if_none(x: Value, function: Any, axis: int | None, descending: bool, kind: str | None) -> Value:
    if kind not in _KINDS:
        raise ArgumentError(f"kind is {kind!r}.", f"Pass one of {', '.join(map(repr, _KINDS))}.")
    return function(reshape(x, -1), 0, descending) if axis is None else function(x, axis, descending)  # type: ignore[no-any-return]


def sort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the elements in order along an axis. Along a split one it is a sample sort, and keeps the cuts.

    `stable=False` and NumPy's `kind` may permit any order of equal elements, and get the stable one.
    """
    return call("sort", _flat_if_none, (x,), sorting.sort, axis, descending, kind)


def argsort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the positions that `sort` takes its elements from."""
    return call("argsort", _flat_if_none, (x,), sorting.argsort, axis, descending, kind)


def top_k(x: Any, /, k: int, axis: int = -1, *, mode: str = "largest") -> TopKResult:
    """Return the `k` "largest" or "smallest" elements along an axis, in order, and their positions."""
    return TopKResult(*call_many("top_k", sorting.top_k, (x,), k, axis, mode))


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Tensor:
    """Return where each of `x2` would go in the sorted vector `x1`."""
    return call("searchsorted", sorting.searchsorted, (x1, x2, sorter), side)


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Return where an element of `x1` equals one of `x2`."""
    return call("isin", sorting.isin, (x1, x2), invert)


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """Return the positions of the true elements along each axis, each on the rank that holds its element."""
    return selecting.nonzero(x)


def _runs(x: Value, is_ordered: bool, equal_nan: bool) -> tuple[Value, ...]:
    """Return the sorted elements, where each run of equal ones begins, and perhaps their positions."""
    flat = reshape(x, -1)
    order = [sorting.argsort(flat, 0, False)] if is_ordered else []
    line = indexing.slices_at(flat, order[0], 0) if order else sorting.sort(flat, 0, False)
    differs = line[1:] != line[:-1]
    differs = differs & (line[:-1] == line[:-1]) if equal_nan else differs
    return line, concat([filled(differs, 0, min(x.size, 1), True), differs], 0), *order


def _inverse(begins: Value, order: Value, shape: tuple[int, ...]) -> Value:
    return reshape(indexing.put(order, order, cumulative(begins, "sum", 0, None, False) - 1, 0), shape)


def _lengths(starts: Value, size: int) -> Value:
    return arranging.diff(starts, None, size, 0, 1)


def _unique(x: Any, index: bool, inverse: bool, counts: bool, equal_nan: bool = False) -> list[Tensor]:
    x = asarray(x)
    line, begins, *order = call_many("unique", _runs, (x,), index or inverse, equal_nan)
    found = [line[begins], *([order[0][begins]] if index else [])]
    found += [call("unique", _inverse, (begins, order[0]), x.shape)] if inverse else []
    return found + ([call("unique", _lengths, selecting.nonzero(begins), x.size)] if counts else [])


@located
def unique_values(x: Any, /) -> Tensor:
    """Return the distinct elements, sorted. Each NaN is distinct."""
    return _unique(x, False, False, False)[0]


@located
def unique_counts(x: Any, /) -> UniqueCountsResult:
    """Return `unique_values`, and how often each occurs."""
    return UniqueCountsResult(*_unique(x, False, False, True))


@located
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """Return `unique_values`, and each element's position among them."""
    return UniqueInverseResult(*_unique(x, False, True, False))


@located
def unique_all(x: Any, /) -> UniqueAllResult:
    """Return `unique_values`, where each first occurs, each element's position among them, and their counts."""
    return UniqueAllResult(*_unique(x, True, True, True))


@located
def unique(x: Any, /, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """Return what `np.unique` does for a flattened array. Here all NaNs are one."""
    found = _unique(x, bool(return_index), bool(return_inverse), bool(return_counts), True)
    return tuple(found) if found[1:] else found[0]
