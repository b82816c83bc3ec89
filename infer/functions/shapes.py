"""Reshapes, transposes, broadcasts and joins. Those that NumPy gives as views are made so by `nkern.api.handlers`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, Shape, ShapeLike, as_axes, as_axis, as_ints, as_shape
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.registry import function
from nkern.infer.functions.relayout import disable_boxing
from nkern.infer.ir.builtin import Broadcast
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Transpose, along


@function
def reshape(x: Value, /, shape: ShapeLike, *, copy: bool | None = None) -> Value:
    """Return the same elements, in row-major order, in another shape. One extent may be -1.

    It is a view where NumPy's would be, unless `copy` is True. With False, it raises if NumPy would have to copy, or if
    data would have to move between ranks.

    >>> nk.reshape(nk.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    if copy is False:
        return disable_boxing(reshape(disable_boxing(x, True), shape), x.spec.boxing_disabled)
    shape = as_ints(shape, "each extent of a shape")
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1:
            raise ShapeError(f"cannot reshape into {shape}.", "Only one extent may be -1.")
        if known <= 0 or x.size % known:
            raise ShapeError(f"cannot reshape {x.shape} into {shape}.", f"The new shape must hold {x.size} elements.")
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    if shape == x.shape:
        return x
    if x.size and math.prod(shape) == x.size and min(shape, default=1) > 0:
        for axis in range(x.ndim):
            nearer = _regrouped(x, axis, shape) if shards.is_split(x.spec, axis) else None
            if nearer is not None:
                return reshape(nearer, shape)
    return x.graph.add(Reshape(shape), [x])


def _regrouped(x: Value, axis: int, shape: Shape) -> Value | None:
    """Return a step towards a shape, if a split axis could not get there directly but by a gather or coarse cuts.

    The axes that trade elements with it are made one, which keeps the cuts. Any axis can be cut from that.
    """
    old_sizes, new_sizes = _leading_sizes(x.shape), _leading_sizes(shape)
    # No element crosses a place where both shapes begin an axis. The nearest two enclose the group.
    common = set(old_sizes) & set(new_sizes)
    low = max(size for size in common if size <= old_sizes[axis])
    high = min(size for size in common if size >= old_sizes[axis + 1])
    old = [a for a, extent in enumerate(x.shape) if extent > 1 and low <= old_sizes[a] < high]
    new = [a for a, extent in enumerate(shape) if extent > 1 and low <= new_sizes[a] < high]
    count = len(shards.pieces(x.spec, axis))
    if len(old) < 2 or x.shape[axis] == 1:
        return None
    if axis != old[0] and x.shape[old[0]] < count and not shards.is_split(x.spec, old[0]):
        # The leading axis is too short to take the split, so each of its slices moves on its own.
        return concat([along(x, old[0], at, at + 1) for at in range(x.shape[old[0]])], old[1])
    shared = math.gcd(x.shape[old[0]], shape[new[0]])
    if len(new) < 2 or shared in (x.shape[old[0]], shape[new[0]]):
        return None
    return x.graph.add(Reshape((*x.shape[: old[0]], high // low, *x.shape[old[-1] + 1 :])), [x])


def _leading_sizes(shape: Shape) -> list[int]:
    return [math.prod(shape[:count]) for count in range(len(shape) + 1)]


@function
def ravel(x: Value, /) -> Value:
    """Return the elements along one axis, as a view if they have no gaps."""
    return reshape(x, -1)


def flattened_if_none(x: Value, axis: int | None) -> tuple[Value, int]:
    """Return `x` and a valid axis of it. As in NumPy, None stands for the one axis of the flattened `x`."""
    return (reshape(x, -1), 0) if axis is None else (x, as_axis(axis, x.ndim))


def lying_along(line: Value, axis: int, ndim: int) -> Value:
    """Return a vector as one of so many axes."""
    return reshape(line, [line.size if a == axis else 1 for a in range(ndim)])


@function
def expand_dims(x: Value, /, axis: int | Sequence[int] = 0) -> Value:
    """Return `x` with new axes of extent 1, at these positions in the result."""
    ndim = x.ndim + len(as_ints(axis, "an axis"))
    new = as_axes(axis, ndim)
    old = iter(x.shape)
    return reshape(x, [1 if index in new else next(old) for index in range(ndim)])


@function
def squeeze(x: Value, /, axis: Axes = None) -> Value:
    """Return `x` without these axes of extent 1, or without all of them for None."""
    axes = [index for index, extent in enumerate(x.shape) if extent == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[index] != 1 for index in axes):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be squeezed.", "Only an axis of extent 1 can.")
    return reshape(x, [extent for index, extent in enumerate(x.shape) if index not in axes])


def at_least(x: Value, ndim: int) -> Value:
    """Return `x` with as many leading axes of extent 1 as it needs to have `ndim`."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


@function
def atleast_1d(x: Value, /) -> Value:
    """Return a number as a vector, and anything else as it is."""
    return at_least(x, 1)


@function
def atleast_2d(x: Value, /) -> Value:
    """Return a number or a vector as a row, and anything else as it is."""
    return at_least(x, 2)


@function
def flip(x: Value, /, axis: Axes = None) -> Value:
    """Return `x` reversed along some axes, or along all."""
    for index in as_axes(axis, x.ndim):
        x = _flip_one(x, index)
    return x


def _flip_one(x: Value, axis: int) -> Value:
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
    return calls.derived(result, lambda g, *_: [_flip_one(g, axis)], [x])


def permuted_order(ndim: int, axes: Axes) -> tuple[int, ...]:
    """Return the order of the axes after `transpose`."""
    return tuple(reversed(range(ndim))) if axes is None else as_axes(axes, ndim)


def swapped_order(ndim: int, first: int, second: int) -> tuple[int, ...]:
    """Return the order of the axes after `swapaxes`."""
    first, second = as_axis(first, ndim), as_axis(second, ndim)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim))


def last_two_swapped(ndim: int) -> tuple[int, ...]:
    """Return the order of the axes after `matrix_transpose`."""
    return swapped_order(ndim, -1, -2)


def moved_order(ndim: int, source: Axes, destination: Axes) -> tuple[int, ...]:
    """Return the order of the axes after `moveaxis`."""
    sources, destinations = as_axes(source, ndim), as_axes(destination, ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"{source} and {destination} name different numbers of axes.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(ndim) if axis not in sources)
    return tuple(moved[axis] if axis in moved else next(others) for axis in range(ndim))


@function(name="permute_dims", aliases=["transpose"])
def transpose(x: Value, /, axes: Sequence[int] | None = None) -> Value:
    """Return `x` with its axes in this order, or reversed for None.

    >>> nk.transpose(nk.asarray([[1, 2], [3, 4]])).tolist()
    [[1, 3], [2, 4]]
    """
    order = permuted_order(x.ndim, axes)
    return x if order == tuple(range(x.ndim)) else x.graph.add(Transpose(order), [x])


@function(aliases=["linalg.matrix_transpose"])
def matrix_transpose(x: Value, /) -> Value:
    """Return `x` with its last two axes swapped."""
    return transpose(x, last_two_swapped(x.ndim))


@function
def swapaxes(x: Value, /, axis1: int, axis2: int) -> Value:
    """Return `x` with two axes swapped."""
    return transpose(x, swapped_order(x.ndim, axis1, axis2))


@function
def moveaxis(x: Value, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    """Return `x` with some axes moved, and the others in their order."""
    return transpose(x, moved_order(x.ndim, source, destination))


@function
def broadcast_to(x: Value, /, shape: ShapeLike) -> Value:
    """Return `x` broadcast to `shape`, as a read-only view."""
    shape = as_shape(shape)
    return x if shape == x.shape else x.graph.add(Broadcast(shape), [x])


@function(aliases=["concatenate"])
def concat(arrays: Sequence[Value], /, axis: int | None = 0) -> Value:
    """Return the tensors joined along an axis, or flattened and joined for None.

    >>> nk.concat([nk.arange(2), [7]]).tolist()
    [0, 1, 7]
    """
    if not arrays:
        raise ArgumentError("there is nothing to join.", "Pass at least one tensor.")
    dtype = dtypes.promote(*(x.dtype for x in arrays))
    values = [astype(reshape(x, -1) if axis is None else x, dtype) for x in arrays]
    if len({x.ndim for x in values}) > 1:
        fix = "Give them the same number of axes."
        raise ShapeError(f"shapes {' and '.join(str(x.shape) for x in values)} cannot be joined.", fix)
    return values[0].graph.add(Concat(as_axis(axis or 0, values[0].ndim)), values)


@function
def stack(arrays: Sequence[Value], /, axis: int = 0) -> Value:
    """Return the tensors joined along a new axis.

    >>> nk.stack([nk.arange(2), [7, 8]]).tolist()
    [[0, 1], [7, 8]]
    """
    if len({x.shape for x in arrays}) > 1:
        raise ShapeError("the operands have different shapes.", "Give them all one shape, or use concat.")
    return concat([expand_dims(x, axis) for x in arrays], axis)
