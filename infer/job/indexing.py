"""Reading and assigning by index: integers, slices, None, the ellipsis, and one integer array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_axis, as_int, broadcast_shapes
from nkern.infer.errors import ArgumentError, DTypeError, IndexingError, ShapeError, TracingError, UnsupportedError
from nkern.infer.job.arithmetic import as_value, astype, checked, laid_out_as, takes, where
from nkern.infer.job.numbers import Number, constant_difference
from nkern.infer.job.shapes import broadcast_to, expand_dims, moveaxis, reshape
from nkern.infer.ops.movement import Window

if TYPE_CHECKING:
    from nkern.infer.job.arithmetic import Operand
    from nkern.infer.job.graph import Value

_ARRAY = "array"
_ALL = (None, None, None)


@dataclass(frozen=True)
class _Selection:
    """A key applied to a shape: the window it reads, the result's shape, and where its array falls in that."""

    window: Window
    shape: Shape
    array_axis: int | None
    array_first: bool


def separate(key: Any) -> tuple[tuple[Any, ...], Any]:
    """Return a key as a hashable template, in which slices are triples, and the array that it holds or None."""
    template: list[Any] = []
    array = None
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            template.append(tuple(_bound(x) for x in (item.start, item.stop, item.step)))
        elif item is None or item is Ellipsis:
            template.append(item)
        elif isinstance(item, list | tuple | range) or (hasattr(item, "shape") and not _is_position(item)):
            if array is not None:
                raise UnsupportedError("an index may hold only one array.", "Use nk.take_along_axis, or index twice.")
            array = item if hasattr(item, "shape") or len(item) else np.zeros(0, np.int64)
            array = list(array) if isinstance(array, range) else array
            template.append(_ARRAY)
        elif _is_position(item.example if isinstance(item, Number) else item):
            template.append(_bound(item))
        else:
            raise IndexingError(f"{item!r} is not an index.", "Use integers, slices, None, ... or an integer array.")
    return tuple(template), array


@takes(none=(1,))
def get(x: Value, array: Value | None, template: tuple[Any, ...]) -> Value:
    """Return `x[key]`."""
    if array is not None and array.dtype == dtypes.bool_:
        raise UnsupportedError("a boolean index gives a shape that depends on the data.", "Use nk.where.")
    selection = _select(x, template)
    if selection.window != tuple((0, 1, extent, None) for extent in x.shape):
        x = x.graph.add("slice", [x], window=selection.window)
    x = reshape(x, selection.shape)
    if array is None or selection.array_axis is None:
        return x
    if selection.array_first:
        return take(moveaxis(x, selection.array_axis, 0), array, 0)
    return take(x, array, selection.array_axis)


@takes(scalars=(2,), none=(1,))
def assign(x: Value, array: Value | None, value: Operand, template: tuple[Any, ...]) -> Value:
    """Return what `x` becomes under `x[key] = value`."""
    value = as_value(value, x.dtype, x)
    if array is not None:
        if template != (_ARRAY,) or array.dtype != dtypes.bool_ or value.size != 1:
            raise UnsupportedError(
                "an array index can only be a mask that is assigned one number.", "Assign to a slice, or use nk.where."
            )
        if array.shape != x.shape[: array.ndim]:
            raise IndexingError(f"the mask {array.shape} does not match the leading axes of {x.shape}.")
        return laid_out_as(where(expand_dims(array, range(array.ndim, x.ndim)), reshape(value, ()), x), x)
    selection = _select(x, template)
    extra = max(value.ndim - len(selection.shape), 0)
    if broadcast_shapes(value.shape, selection.shape) != (1,) * extra + selection.shape:
        raise ShapeError(f"a value of shape {value.shape} does not fit the selection {selection.shape}.", "Reshape it.")
    value = broadcast_to(reshape(value, value.shape[extra:]), selection.shape)
    value = reshape(value, [entry[2] for entry in selection.window])
    return laid_out_as(x.graph.add("update", [x, value], window=selection.window), x)


def take(x: Value, indices: Value, axis: int | None, wrap: bool = True) -> Value:
    """Return the slices of `x` at `indices`, whose axes take the place of `axis`."""
    x, axis = (reshape(x, -1), 0) if axis is None else (x, as_axis(axis, x.ndim))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    count = max(indices.ndim, 1)
    data = reshape(x, before + (1,) * (count - 1) + x.shape[axis:])
    index = reshape(indices, (1,) * len(before) + (indices.shape or (1,)) + (1,) * len(after))
    return reshape(take_along_axis(data, index, axis + count - 1, wrap), before + indices.shape + after)


def take_along_axis(x: Value, indices: Value, axis: int, wrap: bool = True) -> Value:
    """Return the elements at `indices` along an axis. With `wrap`, negative ones count from the end."""
    axis = as_axis(axis, x.ndim)
    extent = x.shape[axis]
    if indices.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"indices must be integers, not {indices.dtype}.", "Cast them with astype.")
    if extent == 0 and indices.size:
        raise IndexingError(f"axis {axis} is empty, so no index is in range.")
    wrap = wrap and dtypes.kind(indices.dtype) == "i"
    indices, lowest = astype(indices, dtypes.int64), -extent if wrap else 0
    message = f"index {{}} is out of range for an axis of extent {extent}."
    indices = checked(indices, (indices >= lowest) & (indices < extent), "index", message)
    return x.graph.add("gather", [x, where(indices < 0, indices + extent, indices) if wrap else indices], axis=axis)


def _is_position(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _bound(x: Any) -> Any:
    return x if x is None or isinstance(x, Number) else as_int(x, "the bound of a slice")


def _select(x: Value, template: tuple[Any, ...]) -> _Selection:
    consumed = sum(item is not None and item is not Ellipsis for item in template)
    ellipses = [index for index, item in enumerate(template) if item is Ellipsis]
    if consumed > x.ndim or len(ellipses) > 1:
        raise IndexingError(f"the index has {consumed} entries and {len(ellipses)} ellipses for {x.ndim} axes.")
    at = ellipses[0] if ellipses else len(template)
    window: list[tuple[int, int, int, int | None]] = []
    shape: list[int] = []
    array_axis = None
    for item in (*template[:at], *[_ALL] * (x.ndim - consumed), *template[at + 1 :]):
        if item is None:
            shape.append(1)
        elif isinstance(item, tuple | str):
            array_axis = len(shape) if isinstance(item, str) else array_axis
            window.append(_sliced(x, len(window), *(_ALL if isinstance(item, str) else item)))
            shape.append(window[-1][2])
        elif isinstance(item, Number):
            window.append((0, 1, 1, x.graph.tape.apply(_position, item, len(window), x.shape[len(window)]).index))
        else:
            window.append((_position(item, len(window), x.shape[len(window)]), 1, 1, None))
    # NumPy puts the array's axes first when a slice, None or the ellipsis parts it from an integer.
    advanced = [index for index, item in enumerate(template) if isinstance(item, str | int | Number)]
    apart = bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)
    return _Selection(tuple(window), tuple(shape), array_axis, apart)


def _position(index: int, axis: int, extent: int) -> int:
    if not -extent <= as_int(index, "an index") < extent:
        raise IndexingError(f"index {index} is out of range for axis {axis}, of extent {extent}.")
    return int(index) % extent


def _sliced(x: Value, axis: int, start: Any, stop: Any, step: Any) -> tuple[int, int, int, int | None]:
    step = 1 if step is None else as_int(step, "the step of a slice")
    if step == 0:
        raise ArgumentError("the step of a slice cannot be zero.")
    if not isinstance(start, Number) and not isinstance(stop, Number):
        chosen = range(x.shape[axis])[start:stop:step]
        return (chosen.start if chosen else 0, step if len(chosen) > 1 else 1, len(chosen), None)
    span = constant_difference(stop, start)
    if span is None:
        raise TracingError(
            "the length of this slice depends on a run-time number, and so would the result's shape.",
            "Write it as i:i + n with n fixed, use a mask, or list the number in jit(..., static=...).",
        )
    count = len(range(0, span, step))
    return (0, step, count, x.graph.tape.apply(_first, start, stop, step, count, x.shape[axis]).index)


def _first(start: int, stop: int, step: int, count: int, extent: int) -> int:
    chosen = range(extent)[start:stop:step]
    if len(chosen) != count:
        raise IndexingError(
            f"the slice {start}:{stop} takes {len(chosen)} of its {count} positions from an axis of extent {extent}.",
            "Under jit a slice must lie wholly inside the axis, since its length is fixed.",
        )
    return chosen.start if chosen else 0
