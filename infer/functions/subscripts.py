"""Reading and assigning by a key: integers, slices, None, the ellipsis, integer arrays and masks."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_int, broadcast_shapes
from nkern.infer.errors import ArgumentError, IndexingError, ShapeError, TracingError
from nkern.infer.functions import indexing
from nkern.infer.functions.marks import may_share, takes
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import broadcast_to, flip, lying_along, moveaxis, reshape
from nkern.infer.ir.numbers import Number, constant_difference
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import as_value, astype, checked, where
from nkern.infer.primitives.movement import Slice, Update, Window
from nkern.infer.primitives.scans import scan

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from nkern.infer.ir.graph import Value
    from nkern.infer.primitives.elementwise import Operand

# A template has one of these for each axis that an array indexes. A mask's also gives its extent there, and a 0-d mask
# indexes an axis of its own.
_ARRAY, _MASK, _NEW = "array", "mask ", "new"
_ALL = (None, None, None)
_BOUNDS = {int, type(None)}

Template = tuple[Any, ...]


@dataclass(frozen=True)
class Selection:
    """A key applied to a shape.

    Attributes:
        window, shape: what it reads without its arrays, and the shape of that.
        axes, place: the axes of that shape which the arrays index, and where their own axes go in the result.
    """

    window: Window
    shape: Shape
    axes: tuple[int, ...]
    place: int

    @property
    def around(self) -> tuple[Shape, Shape]:
        rest = tuple(extent for axis, extent in enumerate(self.shape) if axis not in self.axes)
        return rest[: self.place], rest[self.place :]

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def merged(self, x: Value) -> Value:
        """Return the window's contents with the arrays' axes made one."""
        moved = moveaxis(reshape(x, self.shape), self.axes, range(self.place, self.place + len(self.axes)))
        return reshape(moved, (*self.around[0], math.prod(self.extents), *self.around[1]))

    def in_place(self, x: Value) -> Value:
        """Move the arrays' axes back from `place`."""
        return moveaxis(x, range(self.place, self.place + len(self.axes)), self.axes)


def plain_template(key: Any) -> Template | None:
    """Return the template of a key that has nothing but Python's integers, slices of them, None and the ellipsis.

    Equal ones are the same object, which is how a native call tells its options.
    """
    template = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            item = (item.start, item.stop, item.step)
            if not _BOUNDS.issuperset(map(type, item)):
                return None
        elif type(item) is not int and item is not None and item is not Ellipsis:
            return None
        template.append(item)
    return _interned(tuple(template))


@functools.lru_cache(maxsize=1024)
def _interned(template: Template) -> Template:
    return template


def separate(key: Any, as_array: Callable[[Any], Any] = np.asarray) -> tuple[Template, list[Any]]:
    """Return a key as a hashable template, in which slices are triples, and the arrays that it holds."""
    template: list[Any] = []
    arrays = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            template.append(tuple(_bound(x) for x in (item.start, item.stop, item.step)))
        elif item is None or item is Ellipsis:
            template.append(item)
        elif _is_position(item.example if isinstance(item, Number) else item):
            template.append(_bound(item))
        elif isinstance(item, list | tuple | range | bool | np.bool_) or (
            hasattr(item, "shape") and hasattr(item, "dtype")
        ):
            array = item if hasattr(item, "shape") and not isinstance(item, np.generic) else as_array(item)
            array = array.astype(np.int64) if array is not item and not array.size else array
            is_mask = array.dtype == dtypes.bool_
            template += [f"{_MASK}{extent}" for extent in array.shape] or [_NEW] if is_mask else [_ARRAY]
            arrays.append(array.reshape(1) if is_mask and not array.ndim else array)
        else:
            raise IndexingError(
                f"{item!r} is not an index.", "Use integers, slices, None, ..., integer arrays or masks."
            )
    return tuple(template), arrays


@may_share
def get(x: Value, *arguments: Any) -> Value:
    """Return `x[key]`, from the key's arrays, its template, and for a mask what `counted` gave."""
    *arrays, template, found = arguments
    selection = select(x.shape, template)
    x = read(x, selection.window)
    if not arrays:
        return reshape(x, selection.shape)
    if arrays[0].dtype != dtypes.bool_:
        return indexing.slices_at(selection.merged(x), _flat(arrays, selection), selection.place)
    if found is None:
        raise shape_from_data("a mask")
    return indexing.selected(selection.merged(x), reshape(arrays[0], -1), selection.place, found)


def picking(axes: Sequence[int]) -> Template:
    """Return the template of a key that has an integer array at each of some axes, and takes the others whole."""
    return tuple(_ARRAY if axis in axes else _ALL for axis in range(max(axes) + 1))


def counted(x: Value, mask: Value, template: Template) -> Value:
    """Return how many elements of a key's one mask are true in each piece."""
    selection = select(x.shape, template)
    return indexing.counts(selection.merged(read(x, selection.window)), reshape(mask, -1), selection.place)


def shape_from_data(cause: str) -> TracingError:
    """Return the error for a result that cannot be traced."""
    return TracingError(
        f"{cause} gives a shape that depends on the data, which a plan cannot have.",
        "Do this outside jit, or keep the shape and use nk.where.",
    )


@takes(scalars=(1,))
def assign(x: Value, operand: Operand, *arguments: Any) -> Value:
    """Return what `x` becomes under `x[key] = operand`. The other arguments are as for `get`."""
    *arrays, template, found = arguments
    value, selection = as_value(operand, x.dtype, x), select(x.shape, template)
    before, after = selection.around
    given = ((1,) * (len(after) + 1) + value.shape)[-len(after) - 1]
    if not arrays:
        part = fitted(value, selection.shape)
    elif arrays[0].dtype == dtypes.bool_ and given == 1:
        # Every chosen slice gets the same, so the mask's axes need not be merged, which could move them.
        (mask,), ones = arrays, (1,) * len(selection.axes)
        value = reshape(fitted(value, (*before, 1, *after)), before + ones + after)
        mask = reshape(mask, (1,) * len(before) + mask.shape + (1,) * len(after))
        old = reshape(read(x, selection.window), selection.shape)
        part = where(selection.in_place(mask), selection.in_place(value), old)
    else:
        old = selection.merged(read(x, selection.window))
        if arrays[0].dtype == dtypes.bool_:
            count = given if found is None else sum(found)
            value = fitted(value, (*before, count, *after))
            new = _masked(old, reshape(arrays[0], -1), value, selection.place, found)
        else:
            index = _flat(arrays, selection)
            value = reshape(fitted(value, before + index.shape + after), (*before, index.size, *after))
            new = indexing.put(old, reshape(index, -1), value, selection.place)
        part = selection.in_place(reshape(new, before + selection.extents + after))
    if arrays and _is_whole(x, selection.window):
        return laid_out_as(reshape(part, x.shape), x)
    return laid_out_as(written(x, reshape(part, [entry[2] for entry in selection.window]), selection.window), x)


def _masked(old: Value, mask: Value, value: Value, axis: int, found: Sequence[int] | None) -> Value:
    if found is not None:
        value = indexing.restored(value, old, mask, axis, found)
    elif mask.size:
        count, total = value.shape[axis], mask.sum()
        check = checked(total, total == count, "count", f"the mask selects {{}} slices, but {count} were given.")
        running = scan(astype(mask, dtypes.int64), "sum", 0) + (check - total)
        value = indexing.slices_at(value, where(running > count, count, running) - (running > 0), axis)
    return where(lying_along(mask, axis, old.ndim), value if mask.size else old, old)


def fitted(value: Value, shape: Shape) -> Value:
    """Return a value broadcast to the shape that it is assigned to."""
    extra = max(value.ndim - len(shape), 0)
    if broadcast_shapes(value.shape, shape) != (1,) * extra + shape:
        raise ShapeError(f"a value of shape {value.shape} does not fit the selection {shape}.", "Reshape it.")
    return broadcast_to(reshape(value, value.shape[extra:]), shape)


def _flat(arrays: Sequence[Value], selection: Selection) -> Value:
    """Return the positions that the arrays name once their axes are one."""
    if len(arrays) != len(selection.axes):
        raise shape_from_data("a mask")
    try:
        broadcast_shapes(*(x.shape for x in arrays))
    except ShapeError as error:
        raise IndexingError(f"the index arrays' {error.cause}", error.fix) from None
    flat = indexing.positions(arrays[0], selection.extents[0])
    for array, extent in zip(arrays[1:], selection.extents[1:], strict=True):
        flat = flat * extent + indexing.positions(array, extent)
    return flat


def _awkward(x: Value, window: Window) -> tuple[int, Window, Value | None] | None:
    """Find a split axis whose cuts a window cannot keep. Return it, the window that can, and perhaps its positions."""
    for axis, (start, step, extent, number) in enumerate(window):
        if shards.is_split(shards.settled(x), axis) and (number is not None or step < 0):
            index = None
            if number is not None:
                index = x.graph.iota((extent,), 0, x.placement) * step + Number(x.graph.tape, number, 0)
            entry = (start + step * (extent - 1), -step, extent, None) if number is None else (0, 1, extent, None)
            return axis, (*window[:axis], entry, *window[axis + 1 :]), index
    return None


def read(x: Value, window: Window) -> Value:
    """Return what lies in a window."""
    if awkward := _awkward(x, window):
        axis, window, index = awkward
        return flip(read(x, window), axis) if index is None else read(indexing.slices_at(x, index, axis), window)
    return x if _is_whole(x, window) else x.graph.add(Slice(window), [x])


def _is_whole(x: Value, window: Window) -> bool:
    return window == tuple((0, 1, extent, None) for extent in x.shape)


def written(x: Value, part: Value, window: Window) -> Value:
    """Return `x` with `part` in a window."""
    if awkward := _awkward(x, window):
        axis, window, index = awkward
        if index is None:
            return written(x, flip(part, axis), window)
        return indexing.put(x, index, written(indexing.slices_at(x, index, axis), part, window), axis)
    return x.graph.add(Update(window), [x, part])


def _is_position(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _bound(x: Any) -> Any:
    return x if x is None or isinstance(x, Number) else as_int(x, "the bound of a slice")


def select(extents: Shape, template: Template) -> Selection:
    """Apply a key to a shape."""
    consumed = sum(item is not None and item is not Ellipsis and not _is_new(item) for item in template)
    ellipses = [index for index, item in enumerate(template) if item is Ellipsis]
    if consumed > len(extents) or len(ellipses) > 1:
        raise IndexingError(f"the index has {consumed} entries and {len(ellipses)} ellipses for {len(extents)} axes.")
    at = ellipses[0] if ellipses else len(template)
    window: list[tuple[int, int, int, int | None]] = []
    shape: list[int] = []
    axes: list[int] = []
    for item in (*template[:at], *[_ALL] * (len(extents) - consumed), *template[at + 1 :]):
        axis = len(window)
        axes += [len(shape)] * isinstance(item, str)
        if item is None or _is_new(item):
            shape.append(1)
        elif isinstance(item, tuple | str):
            if isinstance(item, str) and item not in (_ARRAY, f"{_MASK}{extents[axis]}"):
                found = f"{item.removeprefix(_MASK)} where axis {axis} has {extents[axis]}"
                raise IndexingError(f"the mask does not match the tensor: it has extent {found}.")
            window.append(_sliced(extents[axis], *(_ALL if isinstance(item, str) else item)))
            shape.append(window[-1][2])
        elif isinstance(item, Number):
            window.append((0, 1, 1, item.tape.apply(_position, item, axis, extents[axis]).index))
        else:
            window.append((_position(item, axis, extents[axis]), 1, 1, None))
    # NumPy puts the arrays' axes first when a slice, None or the ellipsis parts two arrays, or one and an integer.
    advanced = [index for index, item in enumerate(template) if isinstance(item, str | int | Number)]
    is_adjacent = bool(axes) and advanced[-1] - advanced[0] < len(advanced)
    return Selection(tuple(window), tuple(shape), tuple(axes), axes[0] if is_adjacent else 0)


def _is_new(item: Any) -> bool:
    return isinstance(item, str) and item == _NEW


def _position(index: int, axis: int, extent: int) -> int:
    if not -extent <= as_int(index, "an index") < extent:
        raise IndexingError(f"index {index} is out of range for axis {axis}, of extent {extent}.")
    return int(index) % extent


def _sliced(extent: int, start: Any, stop: Any, step: Any) -> tuple[int, int, int, int | None]:
    step = 1 if step is None else as_int(step, "the step of a slice")
    if step == 0:
        raise ArgumentError("the step of a slice cannot be zero.")
    if not isinstance(start, Number) and not isinstance(stop, Number):
        chosen = range(extent)[start:stop:step]
        return (chosen.start if chosen else 0, step if len(chosen) > 1 else 1, len(chosen), None)
    span = constant_difference(stop, start)
    if span is None:
        raise TracingError(
            "the length of this slice depends on a run-time number, and so would the result's shape.",
            "Write it as i:i + n with n fixed, use a mask, or list the number in jit(..., static=...).",
        )
    count, tape = len(range(0, span, step)), (start if isinstance(start, Number) else stop).tape
    return (0, step, count, tape.apply(_first, start, stop, step, count, extent).index)


def _first(start: int, stop: int, step: int, count: int, extent: int) -> int:
    chosen = range(extent)[start:stop:step]
    if len(chosen) != count:
        raise IndexingError(
            f"the slice {start}:{stop} takes {len(chosen)} of its {count} positions from an axis of extent {extent}.",
            "Under jit a slice must lie wholly inside the axis, since its length is fixed.",
        )
    return chosen.start if chosen else 0
