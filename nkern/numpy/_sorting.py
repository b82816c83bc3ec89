"""Sorting and searching. Every sort is stable, which any `kind` permits, and a plan's partition is a full sort."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import indexing, sorting
from nkern.infer.ir.graph import Value
from nkern.numpy._declaring import composite, native, pure
from nkern.numpy._operands import ArrayLike, is_traced, operand, tensor


def _spelled(kind: Any) -> Any:
    """NumPy reads only the first letter."""
    names = [name for name in get_args(sorting.Algorithm) if isinstance(kind, str) and name[0] == kind[:1].lower()]
    return names[0] if names else kind


def _reversed_order(a: ArrayLike) -> Any:
    """Return keys that sort the other way. NaNs stay last, where NumPy's descending sort too puts them."""
    x = tensor(a)
    return -x if dtypes.is_inexact(x.dtype) else ~x


@native
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool | None = None,
) -> Any:
    if order is not None:
        return NotImplemented
    if descending:
        return _reversed_order(sort(_reversed_order(a), axis, kind))
    return nk.sort(a, axis=axis, kind=_spelled(kind))


@native
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool | None = None,
) -> Any:
    if order is not None:
        return NotImplemented
    return nk.argsort(_reversed_order(a) if descending else a, axis=axis, kind=_spelled(kind))


@native
def sort_complex(a: ArrayLike) -> Any:
    x = nk.sort(a)
    if dtypes.is_complex(x.dtype):
        return x
    return x.astype(nk.complex64 if x.dtype in dtypes.INTEGERS and x.itemsize <= 2 else nk.complex128)


def _checked(a: ArrayLike, kth: Any, axis: int | None) -> Any:
    a = operand(a)
    extent = a.size if axis is None else a.shape[axis]
    for place in [] if is_traced(kth) else np.asarray(kth).ravel().tolist():
        if not -extent <= place < extent:
            raise ArgumentError(f"kth is {place}, but the axis has {extent} elements.")
    return a


@pure
def partition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Any:
    return sort(_checked(a, kth, axis), axis, order=order)


@pure
def argpartition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Any:
    return argsort(_checked(a, kth, axis), axis, order=order)


@composite
def lexsort(keys: Sequence[Value], axis: int = -1) -> Value:
    """Each stable sort keeps the order of the earlier keys among its ties."""
    if len({key.shape for key in keys}) != 1:
        raise ShapeError("it takes at least one key, and all of one shape.")
    order = sorting.argsort(keys[0], axis)
    axis %= order.ndim
    for key in keys[1:]:
        order = indexing.elements_at(order, sorting.argsort(indexing.elements_at(key, order, axis), axis), axis)
    return order


@pure
def searchsorted(a: ArrayLike, v: ArrayLike, side: Any = "left", sorter: ArrayLike = None) -> Any:
    return nk.searchsorted(a, v, side=side, sorter=sorter)
