"""Functions that rearrange a value's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, Shape, as_axes, as_axis, as_ints, as_shape
from nkern.infer.errors import ShapeError
from nkern.infer.ir.builtin import Broadcast
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Transpose, along

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


def reshape(x: Value, shape: Any) -> Value:
    """Return `x` in another shape, of which one extent may be -1."""
    shape = as_ints(shape, "each extent of a shape")
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or known <= 0 or x.size % known:
            raise ShapeError(f"cannot reshape {x.shape} into {shape}.", f"The new shape must hold {x.size} elements.")
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    if shape == x.shape:
        return x
    if x.size and math.prod(shape) == x.size and min(shape, default=1) > 0:
        for axis in range(x.ndim):
            if shards.is_split(x.spec, axis) and (nearer := _regrouped(x, axis, shape)) is not None:
                return reshape(nearer, shape)
    return x.graph.add(Reshape(shape), [x])


def _regrouped(x: Value, axis: int, shape: Shape) -> Value | None:
    """Return a step towards a shape, if a split axis could not get there directly but by a gather or coarse cuts.

    The axes that trade elements with it are made one, which keeps the cuts. Any axis can be cut from that.
    """
    ends = [[math.prod(each[:count]) for count in range(len(each) + 1)] for each in (x.shape, shape)]
    common, count = set(ends[0]) & set(ends[1]), len(shards.pieces(x.spec, axis))
    low, high = max(n for n in common if n <= ends[0][axis]), min(n for n in common if n >= ends[0][axis + 1])
    old, new = (
        [a for a, n in enumerate(each) if n > 1 and low <= e[a] < high]
        for each, e in zip((x.shape, shape), ends, strict=True)
    )
    if len(old) < 2 or x.shape[axis] == 1:
        return None
    if axis != old[0] and x.shape[old[0]] < count and not shards.is_split(x.spec, old[0]):
        # The leading axis is too short to take the split, so each of its slices moves on its own.
        return concat([along(x, old[0], at, at + 1) for at in range(x.shape[old[0]])], old[1])
    shared = math.gcd(x.shape[old[0]], shape[new[0]])
    if len(new) < 2 or shared in (x.shape[old[0]], shape[new[0]]):
        return None
    return x.graph.add(Reshape((*x.shape[: old[0]], high // low, *x.shape[old[-1] + 1 :])), [x])


def lying_along(line: Value, axis: int, ndim: int) -> Value:
    """Return a vector as one of so many axes."""
    return reshape(line, [line.size if a == axis else 1 for a in range(ndim)])


def flip(x: Value, axis: int) -> Value:
    """Return `x` reversed along an axis.

    Each piece of a split one is reversed where it lies. That is the result as a mirror image of the mesh would hold it.
    """
    spec = shards.settled(x)
    if not shards.is_split(spec, axis):
        window = tuple((n - 1, -1, n, None) if a == axis and n else (0, 1, n, None) for a, n in enumerate(x.shape))
        return calls.split_alike(x.graph.add(Slice(window), [x]), x)
    mirrored = shards.with_pieces(spec, axis, shards.pieces(spec, axis)[::-1])
    mirrored = replace(mirrored, placement=spec.placement._reversed(spec.splitters(axis)))
    result = shards.boxed(shards.each("reverse", [x], [spec], mirrored, axis), spec)
    return calls.derived(result, lambda g, *_: [flip(g, axis)], [x])


def permuted_order(ndim: int, axes: Axes) -> tuple[int, ...]:
    """Return the order of the axes after `transpose`."""
    return as_axes(axes, ndim)[:: -1 if axes is None else 1]


def swapped_order(ndim: int, first: int, second: int) -> tuple[int, ...]:
    """Return the order of the axes after `swapaxes`."""
    first, second = as_axis(first, ndim), as_axis(second, ndim)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim))


def moved_order(ndim: int, source: Axes, destination: Axes) -> tuple[int, ...]:
    """Return the order of the axes after `moveaxis`."""
    sources, destinations = as_axes(source, ndim), as_axes(destination, ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"{source} and {destination} name different numbers of axes.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(ndim) if axis not in sources)
    return tuple(moved[axis] if axis in moved else next(others) for axis in range(ndim))


def transpose(x: Value, axes: Axes) -> Value:
    """Return `x` with its axes permuted, or reversed for None."""
    order = permuted_order(x.ndim, axes)
    return x if order == tuple(range(x.ndim)) else x.graph.add(Transpose(order), [x])


def swapaxes(x: Value, first: int, second: int) -> Value:
    """Return `x` with two axes swapped."""
    return transpose(x, swapped_order(x.ndim, first, second))


def moveaxis(x: Value, source: Axes, destination: Axes) -> Value:
    """Return `x` with some axes moved, and the others in their order."""
    return transpose(x, moved_order(x.ndim, source, destination))


def broadcast_to(x: Value, shape: Any) -> Value:
    """Return `x` broadcast to `shape`."""
    shape = as_shape(shape)
    return x if shape == x.shape else x.graph.add(Broadcast(shape), [x])


def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Return `x` with new axes of extent 1, at these positions in the result."""
    ndim = x.ndim + len(as_ints(axis, "an axis"))
    new, old = as_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if index in new else next(old) for index in range(ndim)])


def at_least(x: Value, ndim: int) -> Value:
    """Return `x` with as many leading axes of extent 1 as it needs to have `ndim`."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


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
    if len({x.ndim for x in values}) > 1:
        raise ShapeError(
            f"shapes {' and '.join(str(x.shape) for x in values)} cannot be joined.",
            "Give them the same number of axes.",
        )
    return values[0].graph.add(Concat(as_axis(axis or 0, values[0].ndim)), values)


def stack(values: Sequence[Value], axis: int) -> Value:
    """Return the values joined along a new axis."""
    if len({x.shape for x in values}) > 1:
        raise ShapeError("the operands have different shapes.", "Give them all one shape, or use concat.")
    return concat([expand_dims(x, axis) for x in values], axis)
