"""Reading and assigning by a key: integers, slices, None, the ellipsis, integer arrays and masks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_int, broadcast_shapes
from nkern.infer.errors import ArgumentError, IndexingError, ShapeError, TracingError
from nkern.infer.functions import indexing
from nkern.infer.functions.marks import may_share, takes
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import broadcast_to, flip, lying_along, moveaxis, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number, constant_difference, note_refused
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import Operand, as_value, astype, checked, where
from nkern.infer.primitives.movement import Slice, Update, Window
from nkern.infer.primitives.scans import scan

# A template has one of these for each axis that an array indexes. `_MASK` is followed by the mask's extent there.
_ARRAY = "array"
_MASK = "mask "
# A 0-d mask indexes a new axis of its own.
_NEW = "new"
_ALL = (None, None, None)
_BOUNDS = {int, type(None)}

# A key without its arrays. It can be hashed, since each slice is a triple.
Template = tuple[Any, ...]
_Bound = int | Number | None


class Selection(NamedTuple):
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
        """The result's extents before the arrays' axes, and after them."""
        rest = tuple(extent for axis, extent in enumerate(self.shape) if axis not in self.axes)
        return rest[: self.place], rest[self.place :]

    @property
    def extents(self) -> Shape:
        """The extents of the axes that the arrays index."""
        return tuple(self.shape[axis] for axis in self.axes)

    def merged(self, x: Value) -> Value:
        """Return the window's contents with the arrays' axes made one."""
        moved = moveaxis(reshape(x, self.shape), self.axes, range(self.place, self.place + len(self.axes)))
        return reshape(moved, (*self.around[0], math.prod(self.extents), *self.around[1]))

    def in_place(self, x: Value) -> Value:
        """Move the arrays' axes back from `place`."""
        return moveaxis(x, range(self.place, self.place + len(self.axes)), self.axes)


def plain_template(key: object) -> Template | None:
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


def separate(key: object, as_array: Callable[[Any], Any] = np.asarray) -> tuple[Template, list[Any]]:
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
        elif isinstance(item, list | tuple | range | bool | np.bool_) or _is_array(item):
            array = _index_array(item, as_array)
            if array.dtype != dtypes.bool_:
                template.append(_ARRAY)
            elif array.ndim:
                template += [f"{_MASK}{extent}" for extent in array.shape]
            else:
                template.append(_NEW)
                array = array.reshape(1)
            arrays.append(array)
        else:
            fix = "Use integers, slices, None, ..., integer arrays or masks."
            raise IndexingError(f"{item!r} is not an index.", fix)
    return tuple(template), arrays


def _is_array(item: object) -> bool:
    return hasattr(item, "shape") and hasattr(item, "dtype")


def _index_array(item: object, as_array: Callable[[object], Any]) -> Any:
    if hasattr(item, "shape") and not isinstance(item, np.generic):
        return item
    array = as_array(item)
    # NumPy makes floats of an empty list.
    return array if array.size else array.astype(np.int64)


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
    value = as_value(operand, x.dtype, x)
    selection = select(x.shape, template)
    before, after = selection.around
    # For a mask, this is how many slices the value brings.
    given = value.shape[-len(after) - 1] if value.ndim > len(after) else 1
    if not arrays:
        part = fitted(value, selection.shape)
    elif arrays[0].dtype == dtypes.bool_ and given == 1:
        # Every chosen slice gets the same, so the mask's axes need not be merged, which could move them.
        (mask,) = arrays
        ones = (1,) * len(selection.axes)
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
        count = value.shape[axis]
        total = mask.sum()
        check = checked(total, total == count, "count", f"the mask selects {{}} slices, but {count} were given.")
        # Adding this zero makes the result depend on the check, which would otherwise be dropped.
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
    awkward = _awkward(x, window)
    if awkward:
        axis, window, index = awkward
        return flip(read(x, window), axis) if index is None else read(indexing.slices_at(x, index, axis), window)
    return x if _is_whole(x, window) else x.graph.add(Slice(window), [x])


def _is_whole(x: Value, window: Window) -> bool:
    return window == tuple((0, 1, extent, None) for extent in x.shape)


def written(x: Value, part: Value, window: Window) -> Value:
    """Return `x` with `part` in a window."""
    awkward = _awkward(x, window)
    if awkward:
        axis, window, index = awkward
        if index is None:
            return written(x, flip(part, axis), window)
        return indexing.put(x, index, written(indexing.slices_at(x, index, axis), part, window), axis)
    return x.graph.add(Update(window), [x, part])


def _is_position(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _bound(x: object) -> _Bound:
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
        if isinstance(item, str):
            axes.append(len(shape))
        if item is None or _is_new(item):
            shape.append(1)
        elif isinstance(item, tuple | str):
            if isinstance(item, str) and item not in (_ARRAY, f"{_MASK}{extents[axis]}"):
                found = f"{item.removeprefix(_MASK)} where axis {axis} has {extents[axis]}"
                raise IndexingError(f"the mask does not match the tensor: it has extent {found}.")
            window.append(_sliced(extents[axis], *(_ALL if isinstance(item, str) else item)))
            shape.append(window[-1][2])
        elif isinstance(item, Number):
            window.append((0, 1, 1, item.tape.apply(checked_position, item, axis, extents[axis]).index))
        else:
            window.append((checked_position(item, axis, extents[axis]), 1, 1, None))
    # NumPy puts the arrays' axes first when a slice, None or the ellipsis parts two arrays, or one and an integer.
    advanced = [index for index, item in enumerate(template) if isinstance(item, str | int | Number)]
    is_adjacent = bool(axes) and advanced[-1] - advanced[0] < len(advanced)
    return Selection(tuple(window), tuple(shape), tuple(axes), axes[0] if is_adjacent else 0)


def _is_new(item: object) -> bool:
    return isinstance(item, str) and item == _NEW


def checked_position(index: int, axis: int, extent: int) -> int:
    """Return an index as a position from the start of its axis."""
    if not -extent <= as_int(index, "an index") < extent:
        raise IndexingError(f"index {index} is out of range for axis {axis}, of extent {extent}.")
    return int(index) % extent


def _sliced(extent: int, start: Any, stop: Any, step: _Bound) -> tuple[int, int, int, int | None]:
    step = 1 if step is None else as_int(step, "the step of a slice")
    if step == 0:
        raise ArgumentError("the step of a slice cannot be zero.")
    if not isinstance(start, Number) and not isinstance(stop, Number):
        chosen = range(extent)[start:stop:step]
        return (chosen.start if chosen else 0, step if len(chosen) > 1 else 1, len(chosen), None)
    span = constant_difference(stop, start)
    if span is None:
        if any(isinstance(x, Number) and x.index in x.tape.varying for x in (start, stop)):
            raise TracingError(
                "the length of this slice depends on a loop's counter, and so would the result's shape.",
                "Write it as i:i + n with n fixed, use a mask, or use an inner nk.fori_loop.",
            )
        note_refused(start, stop)
        raise TracingError(
            "the length of this slice depends on a run-time number, and so would the result's shape.",
            "Write it as i:i + n with n fixed, use a mask, or list the number in jit(..., static=...).",
        )
    count = len(range(0, span, step))
    tape = (start if isinstance(start, Number) else stop).tape
    return (0, step, count, tape.apply(checked_start, start, stop, step, count, extent).index)


def checked_start(start: int, stop: int, step: int, count: int, extent: int) -> int:
    """Return the first position of a slice that has to have `count` of them."""
    chosen = range(extent)[start:stop:step]
    if len(chosen) != count:
        raise IndexingError(
            f"the slice {start}:{stop} takes {len(chosen)} of its {count} positions from an axis of extent {extent}.",
            "Under jit a slice must lie wholly inside the axis, since its length is fixed.",
        )
    return chosen.start if chosen else 0
