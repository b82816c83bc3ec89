"""Stable orders of one shard, with NaN last. `xp` is NumPy or CuPy."""

from collections.abc import Callable
from types import ModuleType
from typing import cast

import numpy as np

from nkern.infer.dtypes import Array

# Shorter lines than this are not worth the passes that pack their keys.
_PACKED_FROM = 256

# Gives a mask of an array.
_Test = Callable[[Array], Array]


def along(axis: int, key: slice | Array) -> tuple[slice | Array, ...]:
    """Return the index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def flipped(x: Array, axis: int, is_flipped: bool = True) -> Array:
    """Return a view that runs backwards along an axis."""
    return x[along(axis, slice(None, None, -1))] if is_flipped else x


def sort(xp: ModuleType, x: Array, axis: int, descending: bool, out: Array) -> None:
    """Put each line in order, in `out`, which may be `x`. Equal elements keep their order, as their signs may show."""
    if x.dtype.kind == "c":
        out[...] = xp.take_along_axis(x, order(xp, x, axis, descending), axis)
        return
    # A vectorised sort is many times quicker than a stable one, but may even repeat one equal element for another.
    ties = _ties(xp, xp.moveaxis(x, axis, -1)) if x.dtype.kind == "f" and x.size else []
    if descending or xp is not np:
        out[...] = flipped(xp.sort(x, axis), axis, descending)
    else:
        out[...] = x
        out.sort(axis)
    for find, elements in ties:
        lines = xp.moveaxis(out, axis, -1)
        lines[find(lines)] = elements


def _ties(xp: ModuleType, lines: Array) -> list[tuple[_Test, Array]]:
    """Return the zeros, if any is negative, and the NaNs, if there are any, each after the test that finds them."""
    tests: list[_Test] = []
    # Read as a signed integer, -0.0 is the least.
    signed = np.dtype(f"i{lines.itemsize}")
    if lines.view(signed).min() == np.iinfo(signed).min:
        tests.append(lambda x: x == 0)
    if xp.isnan(lines.min()):
        tests.append(xp.isnan)
    return [(find, lines[find(lines)]) for find in tests]


def order(xp: ModuleType, x: Array, axis: int, descending: bool = False) -> Array:
    """Return the positions that sort each line. Equal elements keep their order, whichever way it runs."""
    if descending:
        backwards = flipped(order(xp, flipped(x, axis), axis), axis)
        return cast(Array, x.shape[axis] - 1 - backwards)
    if xp is not np or x.shape[axis] < _PACKED_FROM or x.itemsize <= 2 or x.dtype.kind == "c" or not x.size:
        return cast(Array, xp.argsort(x, axis=axis, kind="stable"))
    return np.moveaxis(_by_packing(np.moveaxis(x, axis, -1)), -1, axis)


def _by_packing(lines: Array) -> Array:
    """NumPy's stable argsort is not vectorised, but its sort is. So sort words that hold a key and its position."""
    extent = lines.shape[-1]
    bits = (extent - 1).bit_length()
    words = _keys(lines)
    lowest = words.min()
    # A key loses its last bits if it does not fit beside a position.
    dropped = max(int(words.max() - lowest).bit_length() + bits - 64, 0)
    words -= lowest
    words >>= np.uint64(dropped)
    words <<= np.uint64(bits)
    words |= np.arange(extent, dtype=np.uint64)
    words.sort()
    flat = words.reshape(-1)
    mask = np.uint64(2**bits - 1)
    ties = np.flatnonzero((flat[1:] ^ flat[:-1]) <= mask) if dropped else np.arange(0)
    words &= mask
    found = flat.view(np.int64)
    if len(ties):
        # Neighbours whose keys were cut to the same bits are sorted again by the whole.
        is_tied = np.zeros(found.size, bool)
        is_tied[ties] = is_tied[ties + 1] = True
        places = np.flatnonzero(is_tied)
        line = places // extent
        keys = lines.reshape(-1, extent)[line, found[places]]
        found[places] = found[places][np.lexsort((keys, line))]
    return found.reshape(lines.shape)


def _keys(x: Array) -> Array:
    """Return a new, row-major uint64 array that is ordered as `x` is."""
    signed, unsigned = np.dtype(f"i{x.itemsize}"), np.dtype(f"u{x.itemsize}")
    # Adding zero makes the two zeros one.
    keys = np.add(x, 0, order="C").view(signed)
    if x.dtype.kind == "f":
        keys ^= (keys >> 8 * x.itemsize - 1) & np.iinfo(signed).max
        if np.isnan(x.min()):
            keys[np.isnan(x)] = np.iinfo(signed).max
    if x.dtype.kind != "u":
        keys ^= np.iinfo(signed).min
    return keys.view(unsigned).astype(np.uint64, copy=False)


def first(xp: ModuleType, x: Array, count: int, axis: int, descending: bool) -> Array:
    """Return the first so many of `order`."""
    extent = x.shape[axis]
    if xp is not np or 8 * count > extent or not count or not x.size:
        return order(xp, x, axis, descending)[along(axis, slice(count))]
    moved = np.moveaxis(x, axis, -1)
    lines = moved.reshape(-1, extent)
    last = extent - count if descending else count - 1
    limits = np.partition(lines, last)[:, last, None]
    # Only the elements that are not beyond their line's limit are sorted. Those include its ties, and any NaN.
    is_beyond = lines < limits if descending else lines > limits
    line, column = np.divmod(np.flatnonzero(~is_beyond), extent)
    step = -1 if descending else 1
    by_line_and_value = np.lexsort((lines[line, column][::step], step * line[::step]))[::step]
    ranked: Array = column[::step][by_line_and_value]
    starts = np.searchsorted(line, np.arange(len(lines)))
    chosen: Array = ranked[starts[:, None] + np.arange(count)]
    return np.moveaxis(chosen.reshape(*moved.shape[:-1], count), -1, axis)
