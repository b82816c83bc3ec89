"""`pad`, `roll` and `diff`. Along a split axis, only what changes owner moves."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axis, as_int, as_ints, as_shape, broadcast_shapes, check_choice, with_extent
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.arithmetic import own_dtype
from nkern.infer.functions.indexing import slices_at
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import broadcast_to, concat, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import Operand, as_value, where
from nkern.infer.primitives.movement import along

Mode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


@function
def pad(
    x: Value,
    /,
    pad_width: int | Sequence[int | Sequence[int]],
    mode: Mode = "constant",
    *,
    constant_values: Operand = 0,
) -> Value:
    """Return `x` padded as by `np.pad`, in the mode "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> nk.pad(nk.asarray([1, 2, 3]), 1, "wrap").tolist()
    [3, 1, 2, 3, 1]
    """
    check_choice("mode", mode, Mode)
    try:
        pairs = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()
        values = broadcast_to(as_value(constant_values, x.dtype, x), (x.ndim, 2))
    except ValueError:
        fix = "Pass one number, one pair, or a pair for each axis."
        raise ShapeError(f"the widths or the constants do not fit {x.ndim} axes.", fix) from None
    for axis, pair in enumerate(pairs):
        before, after = as_ints(pair, "a width")
        if min(before, after) < 0:
            raise ArgumentError(f"a width cannot be negative, as in {pair}.", "Take a slice instead.")
        as_shape(with_extent(x.shape, axis, before + x.shape[axis] + after))
        sides = []
        for side, first, width in [(0, -before, before), (1, x.shape[axis], after)]:
            if mode == "constant" or not width:
                sides.append(broadcast_to(values[axis, side], with_extent(x.shape, axis, width)))
            else:
                sides.append(_beyond(x, axis, first, width, mode))
        x = concat([sides[0], x, sides[1]], axis) if before or after else x
    return x


def _beyond(x: Value, axis: int, first: int, width: int, mode: str) -> Value:
    """Return the slices at some positions outside an axis."""
    extent = x.shape[axis]
    index = x.graph.iota((width,), 0, x.placement) + first
    if not extent:
        raise ShapeError(f"axis {axis} is empty, so it can only be padded with a constant.")
    if mode == "edge" or extent == 1:
        edge = along(x, axis, 0, 1) if first < 0 else along(x, axis, extent - 1, None)
        return broadcast_to(edge, with_extent(x.shape, axis, width))
    # A slice fuses with what reads it, and lets a loop of stencils be blocked.
    if mode == "wrap" and width <= extent:
        return along(x, axis, first % extent, first % extent + width)
    if width == 1:
        inward = int(mode == "reflect")
        position = inward if first < 0 else extent - 1 - inward
        return along(x, axis, position, position + 1)
    period = {"wrap": extent, "symmetric": 2 * extent, "reflect": 2 * extent - 2}[mode]
    index = index % period
    mirror = period - 1 if mode == "symmetric" else period
    return slices_at(x, where(index < extent, index, mirror - index), axis)


@function
def roll(x: Value, /, shift: int | Sequence[int], axis: Axes = None) -> Value:
    """Return `x` shifted cyclically along some axes, or as if it were flat.

    >>> nk.roll(nk.arange(4), 1).tolist()
    [3, 0, 1, 2]
    """
    if axis is None:
        return _cut_as(reshape(roll(reshape(x, -1), sum(as_ints(shift, "a shift")), 0), x.shape), x)
    shifts, axes = as_ints(shift, "a shift"), as_ints(axis, "an axis")
    count = broadcast_shapes((len(shifts),), (len(axes),))[0]
    for places, index in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        index = as_axis(index, x.ndim)
        cut = -places % max(x.shape[index], 1)
        if cut:
            x = _cut_as(concat([along(x, index, cut, None), along(x, index, 0, cut)], index), x)
    return x


def _cut_as(result: Value, x: Value) -> Value:
    return shards.boxed(result, x.spec) if result.sbp == x.sbp else result


@function
def diff(
    x: Value, /, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Value:
    """Return the differences of neighbours along an axis, taken `n` times over.

    >>> nk.diff(nk.asarray([1, 4, 9])).tolist()
    [3, 5]
    """
    axis = as_axis(axis, x.ndim)
    if as_int(n, "n") < 0:
        raise ArgumentError(f"n is {n}.", "Pass a count that is not negative.")
    if n and (prepend is not None or append is not None):
        x = concat([_end(y, x, axis) for y in (prepend, x, append) if y is not None], axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = along(x, axis, 1, None), along(x, axis, 0, -1)
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def _end(y: Operand, x: Value, axis: int) -> Value:
    """NumPy makes an array of a Python number here, so 0 widens uint8."""
    if not isinstance(y, Value):
        y = as_value(y, own_dtype(y), x)
    return y if y.ndim else broadcast_to(y, with_extent(x.shape, axis, 1))
