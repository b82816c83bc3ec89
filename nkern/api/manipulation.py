"""Functions that rearrange elements. They give views where NumPy's do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axis, as_int, as_list
from nkern.infer.errors import ArgumentError, ShapeError, located
from nkern.infer.functions import arithmetic, arranging, indexing, shapes
from nkern.infer.ir.graph import Value
from nkern.runtime import selecting, view_functions, views
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.tensor import Tensor


@located
def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Return the same elements, in row-major order, in another shape. One extent may be -1.

    It is a view where NumPy's would be, unless `copy` is True. With False, it raises if NumPy would have to copy, or if
    data would have to move between ranks.
    """
    if copy:
        return views.as_array(call("reshape", shapes.reshape, (x,), shape))
    result = view_functions.reshaped("reshape", _reshaped_in_place if copy is False else shapes.reshape, x, shape)
    if copy is False and isinstance(x, Tensor) and x.ndim and result._view is None:
        raise ArgumentError(f"a view with these strides cannot take the shape {result.shape}.", "Leave out copy=False.")
    return result


def _reshaped_in_place(x: Value, shape: Any) -> Value:
    return arithmetic.disable_boxing(shapes.reshape(arithmetic.disable_boxing(x, True), shape), x.spec.boxing_disabled)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` with its axes in this order, or reversed for None."""
    return view_functions.permuted("permute_dims", x, shapes.permuted_order, axes)


def matrix_transpose(x: Any, /) -> Tensor:
    """Return `x` with its last two axes swapped."""
    return view_functions.permuted("matrix_transpose", x, shapes.swapped_order, -1, -2)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """Return `x` with two axes swapped."""
    return view_functions.permuted("swapaxes", x, shapes.swapped_order, axis1, axis2)


def moveaxis(x: Any, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Return `x` with some axes moved, and the others in their order."""
    return view_functions.permuted("moveaxis", x, shapes.moved_order, source, destination)


def broadcast_to(x: Any, /, shape: int | Sequence[int]) -> Tensor:
    """Return `x` broadcast to `shape`, as a read-only view."""
    return view_functions.broadcast(call("broadcast_to", view_functions.sharing(shapes.broadcast_to), (x,), shape), x)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Return `x` with new axes of extent 1, at these positions in the result."""
    return view_functions.reshaped("expand_dims", shapes.expand_dims, x, axis)


def squeeze(x: Any, /, axis: Axes = None) -> Tensor:
    """Return `x` without these axes of extent 1, or without all of them for None."""
    return view_functions.reshaped("squeeze", shapes.squeeze, x, axis)


def joined(*arguments: Any) -> Value:
    """Return `join(values, axis)`, from the values and then those two."""
    *values, join, axis = arguments
    if not values:
        raise ArgumentError("there is nothing to join.", "Pass at least one tensor.")
    result: Value = join(values, axis)
    return result


@located
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    """Return the tensors joined along an axis, or flattened and joined for None."""
    return call("concat", joined, as_list(arrays), shapes.concat, axis)


@located
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    """Return the tensors joined along a new axis."""
    return call("stack", joined, as_list(arrays), shapes.stack, axis)


@arithmetic.may_share
def _unstacked(x: Value, axis: int) -> tuple[Value, ...]:
    moved = shapes.moveaxis(x, axis, 0)
    return tuple(moved[at] for at in range(moved.shape[0]))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return each slice along an axis."""
    parts = call_many("unstack", _unstacked, (x,), axis)
    return tuple(view_functions.sections(parts, x, axis, range(len(parts))))


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    """Return the tensors broadcast against each other. Those that grow are read-only views."""
    results = (
        call_many("broadcast_arrays", view_functions.sharing(arranging.broadcast_arrays), arrays) if arrays else ()
    )
    return [
        x if isinstance(x, Tensor) and x.spec is result.spec else view_functions.broadcast(result, x)
        for x, result in zip(arrays, results, strict=True)
    ]


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    """Return a grid of coordinates for each vector. With "xy" rather than "ij", the first two axes are swapped."""
    return list(call_many("meshgrid", arranging.meshgrid, arrays, indexing)) if arrays else []


def flip(x: Any, /, axis: Axes = None) -> Tensor:
    """Return `x` reversed along some axes, or along all."""
    return view_functions.flipped(x, axis)


def roll(x: Any, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Return `x` shifted cyclically along some axes, or as if it were flat."""
    return call("roll", arranging.roll, (x,), shift, axis)


def _repeated(x: Value, repeats: Value | int, axis: int | None, step: Any, *found: Any) -> Value:
    x, axis = (shapes.reshape(x, -1), 0) if axis is None else (x, as_axis(axis, x.ndim))
    if not isinstance(repeats, Value):
        return arranging.repeat(x, repeats, axis)
    if repeats.dtype not in dtypes.INTEGERS or repeats.shape not in ((), (1,), x.shape[axis : axis + 1]):
        raise ShapeError(f"repeats must be one integer, or one for each of the {x.shape[axis]} slices.")
    return step(x, shapes.broadcast_to(repeats.astype(dtypes.int64), x.shape[axis]), axis, *found)  # type: ignore[no-any-return]


@located
def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Return each slice along an axis, or each element, so many times running. `jit` takes only one fixed count."""
    if not isinstance(repeats, list | tuple) and (isinstance(repeats, np.generic) or not hasattr(repeats, "shape")):
        return call("repeat", _repeated, (x,), as_int(repeats, "repeats"), axis, None)
    found = selecting.read_counts("repeat", _repeated, (x, repeats), axis, indexing.counts)
    return call("repeat", _repeated, (x, repeats), axis, indexing.selected, found)


def tile(x: Any, /, reps: int | Sequence[int]) -> Tensor:
    """Return the whole of `x` so many times along each axis."""
    return call("tile", arranging.tile, (x,), reps)


def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Return `x` padded as by `np.pad`, in the mode "constant", "edge", "reflect", "symmetric" or "wrap"."""
    return call("pad", arranging.pad, (x, constant_values), pad_width, mode)


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Return the differences of neighbours along an axis, taken `n` times over."""
    result = call("diff", arranging.diff, (x, prepend, append), axis, n)
    return x if isinstance(x, Tensor) and not n else result


def tril(x: Any, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros above the diagonal `k`."""
    return call("tril", arranging.triangle, (x,), k, True)


def triu(x: Any, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros below the diagonal `k`."""
    return call("triu", arranging.triangle, (x,), k, False)


def take(x: Any, /, indices: Any, axis: int | None = None) -> Tensor:
    """Return the slices of `x` at `indices` along an axis, or the elements of the flattened `x` for None."""
    return call("take", indexing.take, (x, indices), axis)


def take_along_axis(x: Any, /, indices: Any, axis: int | None = -1) -> Tensor:
    """Return the element that `indices` names in each line along an axis."""
    return call("take_along_axis", indexing.take_along_axis, (x, indices), axis)


def disable_boxing(x: Any, /, disabled: bool = True) -> Tensor:
    """Return `x`, marked so that an op on it, or on what is computed from it, raises rather than move data.

    `.to` and reading a value still move it.
    """
    return views.of_kind(call("disable_boxing", view_functions.sharing(arithmetic.disable_boxing), (x,), disabled), x)
