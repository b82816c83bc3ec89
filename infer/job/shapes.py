"""Functions that rearrange a value's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis, as_ints, as_shape
from nkern.infer.errors import ShapeError
from nkern.infer.job.arithmetic import astype

if TYPE_CHECKING:
    from nkern.infer.job.graph import Value


def reshape(x: Value, shape: Any) -> Value:
    """Return `x` in another shape, of which one extent may be -1."""
    shape = as_ints(shape, "each extent of a shape")
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or known <= 0 or x.size % known:
            raise ShapeError(f"cannot reshape {x.shape} into {shape}.", f"The new shape must hold {x.size} elements.")
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    return x if shape == x.shape else x.graph.add("reshape", [x], shape=shape)


def transpose(x: Value, axes: Axes) -> Value:
    """Return `x` with its axes permuted, or reversed for None."""
    order = as_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    return x if order == tuple(range(x.ndim)) else x.graph.add("transpose", [x], axes=order)


def swapaxes(x: Value, first: int, second: int) -> Value:
    """Return `x` with two axes swapped."""
    first, second = as_axis(first, x.ndim), as_axis(second, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Value, source: Axes, destination: Axes) -> Value:
    """Return `x` with some axes moved, and the others in their order."""
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"{source} and {destination} name different numbers of axes.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def broadcast_to(x: Value, shape: Any) -> Value:
    """Return `x` broadcast to `shape`."""
    shape = as_shape(shape)
    return x if shape == x.shape else x.graph.add("broadcast", [x], shape=shape)


def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Return `x` with new axes of extent 1, at these positions in the result."""
    ndim = x.ndim + len(as_ints(axis, "an axis"))
    new, old = as_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if index in new else next(old) for index in range(ndim)])


def squeeze(x: Value, axis: Axes) -> Value:
    """Return `x` without these axes of extent 1, or without all such axes for None."""
    axes = [index for index, extent in enumerate(x.shape) if extent == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[index] != 1 for index in axes):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be squeezed.", "Only an axis of extent 1 can.")
    return reshape(x, [extent for index, extent in enumerate(x.shape) if index not in axes])


def concat(values: Sequence[Value], axis: int | None) -> Value:
    """Return the values joined along an axis, or flattened and joined for None."""
    dtype = dtypes.promote(*(x.dtype for x in values))
    values = [astype(reshape(x, -1) if axis is None else x, dtype) for x in values]
    return values[0].graph.add("concat", values, axis=as_axis(axis or 0, values[0].ndim))


def stack(values: Sequence[Value], axis: int) -> Value:
    """Return the values joined along a new axis."""
    if len({x.shape for x in values}) > 1:
        raise ShapeError("the operands have different shapes.", "Give them all one shape, or use concat.")
    return concat([expand_dims(x, axis) for x in values], axis)
