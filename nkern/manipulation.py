"""Functions that rearrange elements. They copy nothing where strides can do the work."""

from collections.abc import Sequence
from typing import Any

from nkern.infer.arguments import Axes
from nkern.infer.errors import ArgumentError
from nkern.infer.job import arithmetic, indexing, shapes
from nkern.infer.job.graph import Value
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor


def reshape(x: Any, /, shape: int | Sequence[int]) -> Tensor:
    """Return the same elements, in row-major order, in another shape. One extent may be -1."""
    return call("reshape", shapes.reshape, (x,), shape)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` with its axes in this order, or reversed for None."""
    return call("permute_dims", shapes.transpose, (x,), axes)


def matrix_transpose(x: Any, /) -> Tensor:
    """Return `x` with its last two axes swapped."""
    return call("matrix_transpose", shapes.swapaxes, (x,), -1, -2)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """Return `x` with two axes swapped."""
    return call("swapaxes", shapes.swapaxes, (x,), axis1, axis2)


def moveaxis(x: Any, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Return `x` with some axes moved, and the others in their order."""
    return call("moveaxis", shapes.moveaxis, (x,), source, destination)


def broadcast_to(x: Any, /, shape: int | Sequence[int]) -> Tensor:
    """Return `x` broadcast to `shape`."""
    return call("broadcast_to", shapes.broadcast_to, (x,), shape)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Return `x` with new axes of extent 1, at these positions in the result."""
    return call("expand_dims", shapes.expand_dims, (x,), axis)


def squeeze(x: Any, /, axis: Axes = None) -> Tensor:
    """Return `x` without these axes of extent 1, or without all of them for None."""
    return call("squeeze", shapes.squeeze, (x,), axis)


def _joined(*arguments: Any) -> Value:
    *values, join, axis = arguments
    if not values:
        raise ArgumentError("there is nothing to join.", "Pass at least one tensor.")
    result: Value = join(values, axis)
    return result


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    """Return the tensors joined along an axis, or flattened and joined for None."""
    return call("concat", _joined, tuple(arrays), shapes.concat, axis)


def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    """Return the tensors joined along a new axis."""
    return call("stack", _joined, tuple(arrays), shapes.stack, axis)


def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """Return the slices of `x` at `indices` along an axis, or the elements of the flattened `x` for None."""
    return call("take", indexing.take, (x, indices), axis)


def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Tensor:
    """Return the element that `indices` names in each line along an axis."""
    return call("take_along_axis", indexing.take_along_axis, (x, indices), axis)


def disable_boxing(x: Any, /, disabled: bool = True) -> Tensor:
    """Return `x`, marked so that an op on it, or on what is computed from it, raises rather than move data.

    `.to` and reading a value still move it.
    """
    return call("disable_boxing", arithmetic.disable_boxing, (x,), disabled)
