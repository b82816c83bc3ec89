"""Arrays joined, padded, or with slices put in and taken out."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

import nkern as nk
from nkern.infer.arguments import as_axis, as_int, with_extent
from nkern.infer.errors import ArgumentError, ArgumentTypeError, IndexingError
from nkern.infer.functions import padding
from nkern.infer.functions.subscripts import shape_from_data
from nkern.infer.ir.numbers import Number
from nkern.numpy._declaring import native, pure
from nkern.numpy._operands import ArrayLike, is_traced, operand, shape_of, tensor
from nkern.numpy._ranges import of_slice
from nkern.numpy._shapes import atleast_3d
from nkern.numpy._writing import check_cast, into

_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}


def _parts(arrays: Any, dtype: Any, casting: str) -> Any:
    """Return what is to be joined, converted to any `dtype`."""
    if dtype is None:
        return arrays
    parts = [operand(x) for x in arrays]
    for x in parts:
        check_cast(x.dtype, np.dtype(dtype), casting)
    return [x.astype(dtype, copy=False) for x in parts]


@native
def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    return into(out, nk.concat(_parts(arrays, dtype, casting), axis=axis), casting)


concat = concatenate


@native
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Any:
    return into(out, nk.stack(_parts(arrays, dtype, casting), axis=axis), casting)


@native
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Any:
    return nk.hstack(_parts(tup, dtype, casting))


@native
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Any:
    return nk.vstack(_parts(tup, dtype, casting))


@pure
def dstack(tup: Any) -> Any:
    return nk.concat([atleast_3d(x) for x in tup], axis=2)


@pure
def column_stack(tup: Any) -> Any:
    return nk.column_stack(tup)


@native
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Any:
    return nk.append(arr, values, axis)


def _depth(blocks: Any) -> tuple[int, int]:
    """Return how deeply lists are nested, and the most axes that a block has."""
    if isinstance(blocks, tuple):
        raise ArgumentTypeError("a tuple cannot arrange blocks.", "Use lists.")
    if not isinstance(blocks, list):
        return 0, len(shape_of(blocks))
    found = list(map(_depth, blocks))
    if len({depth for depth, _ in found}) != 1:
        raise ArgumentError("the lists are empty, or are not all nested equally deep.")
    return found[0][0] + 1, max(ndim for _, ndim in found)


def _assembled(blocks: Any, depth: int, ndim: int) -> Any:
    if depth:
        return nk.concat([_assembled(x, depth - 1, ndim) for x in blocks], axis=-depth)
    x = operand(blocks)
    return x.reshape((1,) * (ndim - x.ndim) + x.shape)


@pure
def block(arrays: Any) -> Any:
    depth, ndim = _depth(arrays)
    return _assembled(arrays, depth, max(depth, ndim)) if depth else nk.copy(arrays)


@pure
def pad(array: ArrayLike, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    if isinstance(pad_width, dict):
        widths = {as_axis(axis, len(shape_of(array))): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(widths.get(axis, 0), 2).tolist() for axis in range(len(shape_of(array)))]
    if mode == "constant" and kwargs.keys() <= {"constant_values"}:
        return nk.pad(array, pad_width, **kwargs)
    if kwargs not in ({}, {"reflect_type": "even"}):
        return NotImplemented
    if mode in _STATISTICS:
        return _padded_by_statistic(tensor(array), pad_width, getattr(nk, _STATISTICS[mode]))
    if mode == "empty":
        return nk.pad(array, pad_width)
    return nk.pad(array, pad_width, mode) if mode in get_args(padding.Mode) else NotImplemented


def _padded_by_statistic(x: Any, pad_width: Any, statistic: Any) -> Any:
    for axis, widths in enumerate(np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()):
        value = statistic(x, axis=axis, keepdims=True)
        value = value if value.dtype == x.dtype else nk.round(value).astype(x.dtype)
        before, after = (nk.broadcast_to(value, with_extent(x.shape, axis, width)) for width in widths)
        x = nk.concat([before, x, after], axis=axis)
    return x


def _flat_if_none(arr: ArrayLike, axis: int | None) -> tuple[Any, int]:
    x = tensor(arr)
    return (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim))


def _around(x: Any, axis: int, stop: int, start: int) -> tuple[Any, Any]:
    leading = (slice(None),) * axis
    return x[(*leading, slice(stop))], x[(*leading, slice(start, None))]


def _position(index: Any, extent: int, count: int) -> int:
    """Return one of `count` positions. A negative index counts back from `extent`."""
    position = as_int(index, "an index")
    if not -extent <= position < count:
        raise IndexingError(f"index {position} is out of range for an axis of extent {extent}.")
    return position + extent if position < 0 else position


@pure
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Any:
    x, axis = _flat_if_none(arr, axis)
    extent = x.shape[axis]
    is_one = not isinstance(obj, slice) and not shape_of(obj)
    if is_one and is_traced(obj):
        kept = nk.arange(extent - 1, placement=x.placement)
        # Taking it checks its range.
        deleted = nk.take(nk.arange(extent, placement=x.placement), obj)
        return nk.take(x, kept + (kept >= deleted), axis=axis)
    if is_one:
        position = _position(obj, extent, extent)
        return nk.concat(_around(x, axis, position, position + 1), axis=axis)
    if not isinstance(obj, nk.Tensor):
        return nk.take(x, np.delete(np.arange(extent), obj), axis=axis)
    is_kept = nk.ones(extent, nk.bool, placement=x.placement)
    is_kept[obj] = False
    return x[(*[slice(None)] * axis, is_kept)]


@pure
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Any:
    x, axis = _flat_if_none(arr, axis)
    extent = x.shape[axis]
    if is_traced(obj):
        raise shape_from_data("a position that is known only at run time")
    places = np.arange(*obj.indices(extent)) if isinstance(obj, slice) else np.asarray(obj)
    places = np.flatnonzero(places) if places.dtype == bool else places
    new = operand(values).astype(x.dtype)
    new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
    if places.size == 1:
        # One index alone takes the values' leading axis for the new slices.
        new = nk.moveaxis(new, 0, axis) if not places.ndim else new
        new = nk.broadcast_to(new, with_extent(x.shape, axis, new.shape[axis]))
        position = _position(places.item(), extent, extent + 1)
        before, after = _around(x, axis, position, position)
        return nk.concat([before, new, after], axis=axis)
    new = nk.broadcast_to(new, with_extent(x.shape, axis, places.size))
    order = np.insert(np.arange(extent), places if places.size else [], extent + np.arange(places.size))
    return nk.take(nk.concat([x, new], axis=axis), order, axis=axis)


@native
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Any = None) -> Any:
    if not isinstance(filt, nk.Tensor) or trim.lower() not in ("f", "b", "fb", "bf"):
        return NotImplemented
    key = [slice(None)] * filt.ndim
    for each in range(filt.ndim) if axis is None else [as_axis(x, filt.ndim) for x in np.atleast_1d(axis)]:
        others = tuple(other for other in range(filt.ndim) if other != each)
        (used,) = nk.nonzero(nk.any(filt, axis=others))
        start = int(used[0]) if used.size and "f" in trim.lower() else 0
        stop = int(used[-1]) + 1 if used.size and "b" in trim.lower() else None
        key[each] = slice(start, stop if used.size else 0)
    return filt[tuple(key)]


class _Joiner:
    """`r_` or `c_`: index it by arrays, numbers and slices to join them.

    A leading string gives the axis to join along, the least number of axes, and where an operand's own axes then go.
    """

    def __init__(self, theirs: Any, settings: Sequence[int]) -> None:
        self._theirs = theirs
        self._settings = settings

    def __getitem__(self, key: Any) -> Any:
        items = list(key) if isinstance(key, tuple) else [key]
        given = items.pop(0).split(",") if isinstance(items[0], str) else []
        if given in (["r"], ["c"]):
            return self._theirs[key]
        axis, least, place = (*map(int, given), *self._settings[len(given) :])
        items = [of_slice(x) if isinstance(x, slice) else x for x in items]
        items = [x if isinstance(x, int | float | complex | Number) else operand(x) for x in items]
        dtype = nk.result_type(*items)
        parts = []
        for item in items:
            x = operand(item).astype(dtype, copy=False)
            added = max(least - x.ndim, 0)
            before = place if place >= 0 else added + place + 1
            before = min(before, added)
            parts.append(x.reshape((1,) * before + x.shape + (1,) * (added - before)))
        return nk.concat(parts, axis=axis)


r_ = _Joiner(np.r_, (0, 1, -1))
c_ = _Joiner(np.c_, (-1, 2, 0))
