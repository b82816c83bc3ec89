"""Stable orders of one shard, with NaN last. `xp` is NumPy or CuPy."""

from typing import Any

import numpy as np

from nkern.infer.dtypes import Array

# Shorter lines than this are not worth the passes that pack their keys.
_PACKED_FROM = 256


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """Return the index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def flipped(x: Any, axis: int, is_flipped: bool = True) -> Any:
    """Return a view that runs backwards along an axis."""
    return x[along(axis, slice(None, None, -1))] if is_flipped else x


def sort(xp: Any, x: Any, axis: int, descending: bool, out: Any) -> None:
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


def _ties(xp: Any, lines: Any) -> list[tuple[Any, Any]]:
    """Return the zeros, if any is negative, and the NaNs, if there are any, each after the test that finds them."""
    tests: list[Any] = []
    # Read as a signed integer, -0.0 is the least.
    signed = np.dtype(f"i{lines.itemsize}")
    if lines.view(signed).min() == np.iinfo(signed).min:
        tests.append(lambda x: x == 0)
    if xp.isnan(lines.min()):
        tests.append(xp.isnan)
    return [(find, lines[find(lines)]) for find in tests]


def order(xp: Any, x: Any, axis: int, descending: bool = False) -> Any:
    """Return the positions that sort each line. Equal elements keep their order, whichever way it runs."""
    if descending:
        return x.shape[axis] - 1 - flipped(order(xp, flipped(x, axis), axis), axis)
    if xp is not np or x.shape[axis] < _PACKED_FROM or x.itemsize <= 2 or x.dtype.kind == "c" or not x.size:
        return xp.argsort(x, axis=axis, kind="stable")
    return np.moveaxis(_by_packing(np.moveaxis(x, axis, -1)), -1, axis)


def _by_packing(lines: Array) -> Array:
    """NumPy's stable argsort is not vectorised, but its sort is. So sort words that hold a key and its position."""
    extent, words = lines.shape[-1], _keys(lines)
    bits, lowest = (extent - 1).bit_length(), words.min()
    dropped = max(int(words.max() - lowest).bit_length() + bits - 64, 0)
    words -= lowest
    words >>= np.uint64(dropped)
    words <<= np.uint64(bits)
    words |= np.arange(extent, dtype=np.uint64)
    words.sort()
    flat, mask = words.reshape(-1), np.uint64(2**bits - 1)
    ties = np.flatnonzero((flat[1:] ^ flat[:-1]) <= mask) if dropped else np.arange(0)
    words &= mask
    found = flat.view(np.int64)
    if len(ties):
        # Neighbours whose keys were cut to the same bits are sorted again by the whole.
        is_tied = np.zeros(found.size, bool)
        is_tied[ties] = is_tied[ties + 1] = True
        line = (places := np.flatnonzero(is_tied)) // extent
        found[places] = found[places][np.lexsort((lines.reshape(-1, extent)[line, found[places]], line))]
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


def first(xp: Any, x: Any, count: int, axis: int, descending: bool) -> Any:
    """Return the first so many of `order`."""
    extent = x.shape[axis]
    if xp is not np or 8 * count > extent or not count or not x.size:
        return order(xp, x, axis, descending)[along(axis, slice(count))]
    moved = np.moveaxis(x, axis, -1)
    lines, place = moved.reshape(-1, extent), extent - count if descending else count - 1
    limits = np.partition(lines, place)[:, place, None]
    line, column = np.divmod(np.flatnonzero(~(lines < limits if descending else lines > limits)), extent)
    step = -1 if descending else 1
    ranked = column[::step][np.lexsort((lines[line, column][::step], step * line[::step]))[::step]]
    starts = np.searchsorted(line, np.arange(len(lines)))
    return np.moveaxis(ranked[starts[:, None] + np.arange(count)].reshape(*moved.shape[:-1], count), -1, axis)
