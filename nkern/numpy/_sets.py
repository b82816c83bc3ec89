"""Distinct elements, and the operations on sets. Only `isin` has a shape that does not depend on the data."""

import math
from typing import Any

import numpy as np

import nkern as nk
from nkern.numpy._declaring import native, pure
from nkern.numpy._operands import ArrayLike, operand, tensor
from nkern.numpy._sorting import lexsort


@pure
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = tensor(ar)
    if axis is None or (x.ndim == 1 and axis in (0, -1)):
        if equal_nan:
            return nk.unique(x, return_index, return_inverse, return_counts)
        found = tuple(nk.unique_all(x))
    elif x.size:
        found = _unique_slices(x, axis)
    else:
        return NotImplemented
    wanted = (True, return_index, return_inverse, return_counts)
    results = tuple(result for result, is_wanted in zip(found, wanted, strict=True) if is_wanted)
    return results if len(results) > 1 else results[0]


def _unique_slices(x: Any, axis: int) -> tuple[Any, ...]:
    """Return the distinct slices, where each first occurs, each slice's place among them, and their counts."""
    slices = nk.moveaxis(x, axis, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    order = lexsort(list(rows.T)[::-1])
    rows = rows[order]
    begins = nk.concat([np.ones(1, bool), nk.any(rows[1:] != rows[:-1], axis=1)])
    inverse = nk.empty_like(order)
    inverse[order] = nk.cumsum(begins) - 1
    first = order[begins]
    return nk.take(x, first, axis=axis), first, inverse, nk.diff(nk.flatnonzero(begins), append=len(rows))


@pure
def unique_all(x: ArrayLike) -> Any:
    return nk.unique_all(x)


@pure
def unique_counts(x: ArrayLike) -> Any:
    return nk.unique_counts(x)


@pure
def unique_inverse(x: ArrayLike) -> Any:
    return nk.unique_inverse(x)


@native
def unique_values(x: ArrayLike) -> Any:
    return nk.unique_values(x)


@pure
def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Any:
    return nk.isin(element, test_elements, invert=invert)


@pure
def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Any:
    return nk.unique(nk.concat([ar1, ar2], axis=None))


@pure
def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False) -> Any:
    dtype = nk.result_type(operand(ar1), operand(ar2))
    if not return_indices:
        values = nk.unique(ar1)
        return values[nk.isin(values, ar2)].astype(dtype, copy=False)
    values, places = nk.unique(ar1, return_index=True)
    others, other_places = nk.unique(ar2, return_index=True)
    is_common = nk.isin(values, others)
    return values[is_common].astype(dtype), places[is_common], other_places[nk.isin(others, values)]


@pure
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Any:
    values = nk.reshape(ar1, -1) if assume_unique else nk.unique(ar1)
    return values[nk.isin(values, ar2, invert=True)]


@pure
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Any:
    return nk.sort(nk.concat([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]))
