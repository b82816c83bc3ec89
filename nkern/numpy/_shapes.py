"""The same elements in another shape or order. Most are views, as in NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer.arguments import Axes, ShapeLike, as_axes, as_axis, as_int, as_ints, as_shape
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import indexing
from nkern.infer.functions.shapes import flattened_if_none
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import Operand, as_value
from nkern.numpy._declaring import native, planned, pure
from nkern.numpy._layouts import split_if_large
from nkern.numpy._operands import ArrayLike, is_traced, shape_of, tensor
from nkern.numpy._writing import is_fortran
from nkern.runtime.dispatch import is_tracing


@native
def reshape(a: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Any:
    if order == "C" or not is_fortran(order, a):
        return nk.reshape(a, shape, copy=copy)
    extents = as_ints(shape, "each extent of a shape")
    return nk.reshape(tensor(a).T, extents[::-1], copy=copy).T


@native
def ravel(a: ArrayLike, order: str = "C") -> Any:
    if order == "K" and isinstance(a, nk.Tensor):
        strides = a.strides
        return nk.ravel(a.transpose(sorted(range(a.ndim), key=lambda axis: -abs(strides[axis]))))
    return nk.ravel(tensor(a).T if is_fortran(order, a) else a)


@native
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Any:
    return nk.transpose(a, axes)


@native
def permute_dims(a: ArrayLike, axes: Sequence[int] | None = None) -> Any:
    return nk.transpose(a, axes)


@native
def matrix_transpose(x: ArrayLike, /) -> Any:
    return nk.matrix_transpose(x)


@native
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Any:
    return nk.swapaxes(a, axis1, axis2)


@native
def moveaxis(a: ArrayLike, source: Any, destination: Any) -> Any:
    return nk.moveaxis(a, source, destination)


@native
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Any:
    ndim = len(shape_of(a))
    axis = as_axis(axis, ndim)
    start = start if start == ndim else as_axis(start, ndim)
    return nk.moveaxis(a, axis, start - 1 if axis < start else start)


@native
def expand_dims(a: ArrayLike, axis: Any) -> Any:
    return nk.expand_dims(a, axis=axis)


@native
def squeeze(a: ArrayLike, axis: Axes = None) -> Any:
    return nk.squeeze(a, axis)


def _with_axes(arrays: Sequence[ArrayLike], added: dict[int, tuple[int, ...]]) -> Any:
    """Return each array with the new axes that are listed for its number of axes."""
    results = [nk.expand_dims(x, axis=added[x.ndim]) if x.ndim in added else x for x in map(tensor, arrays)]
    return results[0] if len(results) == 1 else tuple(results)


@native
def atleast_1d(*arys: ArrayLike) -> Any:
    return _with_axes(arys, {0: (0,)})


@native
def atleast_2d(*arys: ArrayLike) -> Any:
    return _with_axes(arys, {0: (0, 1), 1: (0,)})


@native
def atleast_3d(*arys: ArrayLike) -> Any:
    return _with_axes(arys, {0: (0, 1, 2), 1: (0, 2), 2: (2,)})


@native
def broadcast_to(array: ArrayLike, shape: ShapeLike, subok: bool = False) -> Any:
    return nk.broadcast_to(array, shape)


@native
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> Any:
    return tuple(nk.broadcast_arrays(*args))


@native
def flip(m: ArrayLike, axis: Axes = None) -> Any:
    return nk.flip(m, axis=axis)


@native
def flipud(m: ArrayLike) -> Any:
    return nk.flip(m, axis=0)


@native
def fliplr(m: ArrayLike) -> Any:
    return nk.flip(m, axis=1)


@native
def rot90(m: ArrayLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Any:
    axes = as_axes(axes, len(shape_of(m)))
    if len(axes) != 2:
        raise ArgumentError(f"axes is {axes}.", "Pass two.")
    turns = as_int(k, "k") % 4
    reversed_by_turns = [(), axes[1:], axes, axes[:1]]
    turned = nk.flip(m, axis=reversed_by_turns[turns])
    return nk.swapaxes(turned, *axes) if turns % 2 else turned


@planned
def _rolled(x: Value, shift: Operand, axis: int | None) -> Value:
    """Return `roll` by a shift that is known only at run time."""
    lines, axis = flattened_if_none(x, axis)
    extent = lines.shape[axis]
    sources = (x.graph.iota((extent,), 0, x.placement) - as_value(shift, nk.int64, x)) % max(extent, 1)
    return indexing.slices_at(lines, sources, axis).reshape(x.shape)


@native
def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Any:
    if type(shift) is int or not is_tracing():
        return nk.roll(a, int(shift) if type(shift) is nk.Tensor and not shift.ndim else shift, axis=axis)
    shifts = list(shift) if shape_of(shift) else [shift]
    if not any(map(is_traced, shifts)):
        return nk.roll(a, shift, axis=axis)
    axes = list(axis) if shape_of(axis) else [axis]  # type: ignore[arg-type]
    (count,) = nk.broadcast_shapes(len(shifts), len(axes))
    for places, each_axis in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        a = _rolled(a, places, each_axis) if is_traced(places) else nk.roll(a, places, axis=each_axis)
    return a


@pure
def tile(A: ArrayLike, reps: Any) -> Any:
    return split_if_large(nk.tile(A, reps))


@pure
def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> Any:
    if is_tracing() and not is_traced(repeats) and shape_of(repeats):
        extent = tensor(a).size if axis is None else shape_of(a)[axis]
        return nk.take(a, np.repeat(np.arange(extent), repeats), axis=axis)
    return split_if_large(nk.repeat(a, repeats, axis=axis))


@pure
def resize(a: ArrayLike, new_shape: ShapeLike) -> Any:
    flat = tensor(a).reshape(-1)
    shape = as_shape(new_shape)
    size = math.prod(shape)
    if not flat.size or not size:
        return nk.zeros(shape, flat.dtype, placement=flat.placement)
    return nk.tile(flat, -(-size // flat.size))[:size].reshape(shape)


@native
def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> Any:
    return nk.split(ary, indices_or_sections, axis)


@native
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> Any:
    return nk.array_split(ary, indices_or_sections, axis)


def _with_at_least(ndim: int, ary: ArrayLike) -> Any:
    if len(shape_of(ary)) < ndim:
        raise ShapeError(f"it needs at least {ndim} axes, and shape {shape_of(ary)} has fewer.")
    return ary


@native
def hsplit(ary: ArrayLike, indices_or_sections: Any) -> Any:
    return nk.split(_with_at_least(1, ary), indices_or_sections, int(len(shape_of(ary)) > 1))


@native
def vsplit(ary: ArrayLike, indices_or_sections: Any) -> Any:
    return nk.split(_with_at_least(2, ary), indices_or_sections, 0)


@native
def dsplit(ary: ArrayLike, indices_or_sections: Any) -> Any:
    return nk.split(_with_at_least(3, ary), indices_or_sections, 2)


@native
def unstack(x: ArrayLike, /, *, axis: int = 0) -> Any:
    return nk.unstack(x, axis=axis)
