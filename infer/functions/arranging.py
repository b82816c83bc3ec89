"""Functions that repeat, shift, pad or pick out elements. Along a split axis, only what changes owner moves."""

import functools
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis, as_int, as_ints, as_shape, broadcast_shapes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import shapes
from nkern.infer.functions.arithmetic import own_dtype, takes
from nkern.infer.functions.indexing import elements_at, slices_at
from nkern.infer.functions.shapes import broadcast_to, concat, expand_dims, lying_along, moveaxis, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import as_value, where
from nkern.infer.primitives.movement import along

PADDINGS = ("constant", "edge", "reflect", "symmetric", "wrap")


def flip(x: Value, axis: Axes) -> Value:
    """Return `x` reversed along some axes."""
    for index in as_axes(axis, x.ndim):
        x = shapes.flip(x, index)
    return x


def roll(x: Value, shift: Any, axis: Axes) -> Value:
    """Return `x` shifted cyclically, in the layout that it has."""
    if axis is None:
        return _cut_as(reshape(roll(reshape(x, -1), sum(as_ints(shift, "a shift")), 0), x.shape), x)
    shifts, axes = as_ints(shift, "a shift"), as_ints(axis, "an axis")
    count = broadcast_shapes((len(shifts),), (len(axes),))[0]
    for places, index in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        extent = x.shape[index := as_axis(index, x.ndim)]
        if cut := -places % max(extent, 1):
            x = _cut_as(concat([along(x, index, cut, None), along(x, index, 0, cut)], index), x)
    return x


def _cut_as(result: Value, x: Value) -> Value:
    return shards.boxed(result, x.spec) if result.sbp == x.sbp else result


def repeat(x: Value, count: int, axis: int) -> Value:
    """Return each slice so many times running."""
    if count < 0:
        raise ArgumentError(f"a slice cannot be repeated {count} times.")
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, count, *after))
    return reshape(spread, (*before[:-1], before[-1] * count, *after))


def tile(x: Value, repetitions: Any) -> Value:
    """Return the whole so many times along each axis."""
    counts = as_ints(repetitions, "each of repetitions")
    if min(counts, default=0) < 0:
        raise ArgumentError(f"repetitions {counts} has a negative count.")
    x = shapes.at_least(x, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        before, (extent, *after) = x.shape[:axis], x.shape[axis:]
        spread = broadcast_to(expand_dims(x, axis), (*before, count, extent, *after))
        x = x if count == 1 else reshape(spread, (*before, count * extent, *after))
    return x


@takes(scalars=(1,))
def pad(x: Value, constant: Any, widths: Any, mode: str) -> Value:
    """Return `x` with more positions before and after it along each axis, as `np.pad` does."""
    if mode not in PADDINGS:
        raise ArgumentError(f"mode is {mode!r}.", f"Pass one of {', '.join(map(repr, PADDINGS))}.")
    try:
        pairs = np.broadcast_to(np.asarray(widths), (x.ndim, 2)).tolist()
        values = broadcast_to(as_value(constant, x.dtype, x), (x.ndim, 2))
    except ValueError:
        fix = "Pass one number, one pair, or a pair for each axis."
        raise ShapeError(f"the widths or the constants do not fit {x.ndim} axes.", fix) from None
    for axis, pair in enumerate(pairs):
        before, after = as_ints(pair, "a width")
        if min(before, after) < 0:
            raise ArgumentError(f"a width cannot be negative, as in {pair}.", "Take a slice instead.")
        as_shape((*x.shape[:axis], before + x.shape[axis] + after, *x.shape[axis + 1 :]))
        sides = [
            broadcast_to(values[axis, side], (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            if mode == "constant" or not width
            else _beyond(x, axis, first, width, mode)
            for side, first, width in [(0, -before, before), (1, x.shape[axis], after)]
        ]
        x = concat([sides[0], x, sides[1]], axis) if before or after else x
    return x


def _beyond(x: Value, axis: int, first: int, width: int, mode: str) -> Value:
    """Return the slices at some positions outside an axis."""
    extent, index = x.shape[axis], x.graph.iota((width,), 0, x.placement) + first
    if not extent:
        raise ShapeError(f"axis {axis} is empty, so it can only be padded with a constant.")
    if mode == "edge" or extent == 1:
        edge = along(x, axis, 0, 1) if first < 0 else along(x, axis, extent - 1, None)
        return broadcast_to(edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
    period = {"wrap": extent, "symmetric": 2 * extent, "reflect": 2 * extent - 2}[mode]
    index = index % period
    return slices_at(x, where(index < extent, index, period - (mode == "symmetric") - index), axis)


@takes(scalars=(1, 2), none=(1, 2))
def diff(x: Value, prepend: Any, append: Any, axis: int, n: int) -> Value:
    """Return the differences of neighbours, taken `n` times over."""
    axis = as_axis(axis, x.ndim)
    if as_int(n, "n") < 0:
        raise ArgumentError(f"n is {n}.", "Pass a count that is not negative.")
    if n and (prepend is not None or append is not None):
        x = concat([_end(y, x, axis) for y in (prepend, x, append) if y is not None], axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = along(x, axis, 1, None), along(x, axis, 0, -1)
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def _end(y: Any, x: Value, axis: int) -> Value:
    """NumPy makes an array of a Python number here, so 0 widens uint8."""
    if not isinstance(y, Value):
        y = as_value(y, own_dtype(y), x)
    return y if y.ndim else broadcast_to(y, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def triangle(x: Value, k: int, is_lower: bool) -> Value:
    """Return each matrix with zeros above, or below, a diagonal. As in NumPy, a vector stands for each row."""
    if not x.ndim:
        raise ShapeError("a 0-d tensor holds no matrix.", "Pass at least two axes.")
    x = broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    rows, columns = (x.graph.iota(x.shape[-2:], axis, x.placement) for axis in (0, 1))
    edge = rows + min(max(as_int(k, "k"), -x.shape[-2]), x.shape[-1])
    return where(columns <= edge if is_lower else columns >= edge, x, False)


def diagonal(x: Value, offset: int, first: int = -2, second: int = -1) -> Value:
    """Return a diagonal of each matrix, along a new last axis. Each rank reads its own part of it."""
    if x.ndim < 2:
        raise ShapeError(f"shape {x.shape} holds no matrix.", "Pass at least two axes.")
    x, offset = moveaxis(x, (first, second), (-2, -1)), as_int(offset, "offset")
    if not shards.is_split(x.spec, x.ndim - 2) and shards.is_split(x.spec, x.ndim - 1):
        x, offset = x.mT, -offset
    top, left = max(-offset, 0), max(offset, 0)
    count = max(min(x.shape[-2] - top, x.shape[-1] - left), 0)
    index = lying_along(x.graph.iota((count,), 0, x.placement) + min(left, x.shape[-1]), x.ndim - 2, x.ndim)
    picked = elements_at(along(x, x.ndim - 2, top, top + count), index, x.ndim - 1, may_route=False)
    return reshape(picked, (*x.shape[:-2], count))


def diag(x: Value, k: int) -> Value:
    """Return a matrix's diagonal, or the matrix that has a vector on a diagonal."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"it takes a vector or a matrix, not shape {x.shape}.")
    if x.ndim == 2:
        return diagonal(x, k)
    k = as_int(k, "k")
    return pad(diagonal_matrix(x), 0, ((max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))), "constant")


def diagonal_matrix(x: Value) -> Value:
    """Return the matrices whose diagonals lie along the last axis of `x`."""
    return where(identity_mask(x, x.shape[-1]), expand_dims(x, -1), False)


def identity_mask(beside: Value, extent: int) -> Value:
    """Return the square matrix that is true on its diagonal."""
    rows, columns = (beside.graph.iota((extent, extent), axis, beside.placement) for axis in (0, 1))
    return rows == columns


def broadcast_arrays(*xs: Value) -> tuple[Value, ...]:
    """Return the values broadcast against each other."""
    shape = broadcast_shapes(*(x.shape for x in xs))
    return tuple(broadcast_to(x, shape) for x in xs)


def meshgrid(*arguments: Any) -> tuple[Value, ...]:
    """Return a grid for each vector, all in one layout."""
    *lines, indexing = arguments
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing is {indexing!r}.", 'Pass "xy" or "ij".')
    axes = list(range(len(lines)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    return aligned(*(lying_along(reshape(x, -1), axis, len(axes)) for x, axis in zip(lines, axes, strict=True)))


def aligned(*xs: Value) -> tuple[Value, ...]:
    """Return the values broadcast against each other, in the layout that an op of them all would have."""
    grids = broadcast_arrays(*xs)
    common = functools.reduce(operator.and_, (grid != 0 for grid in grids)).spec
    return tuple(shards.boxed(grid, replace(common, dtype=grid.dtype)) for grid in grids)
