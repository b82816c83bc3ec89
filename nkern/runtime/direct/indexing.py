"""Indexing, assignment and the other views, at any position and of any size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm import timeline
from nkern.comm.errors import Failure
from nkern.comm.timeline import timelines
from nkern.infer.functions.view_steps import Part, Reshape, Transpose, Windows
from nkern.runtime import tape
from nkern.runtime.direct import calls, repeats, stamps, tensors
from nkern.runtime.direct.calls import PLANNED_FROM, REFUSALS, VARYING_PLANNED_FROM, has_gradient, plain
from nkern.runtime.direct.tensors import COMPLEX, KINDS, REAL, REORDERED, elements, new, new_view, writable_elements
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active

INDEX, ASSIGN, _NONZERO = stamps.digest("index"), stamps.digest("assign"), stamps.digest("nonzero")
_BOUNDS = frozenset([int, type(None)])
_ndarray = np.ndarray
_set_item: Callable[..., None] = np.ndarray.__setitem__

# What a key is made of. They are ordered, so that a tuple's is the greatest of its items'.
_FIXED, _BOUNDED, _OTHER = 0, 1, 2


def _sort_of(key: Any) -> int:
    """Return whether a key has only Python's integers, None, the ellipsis and slices, and if those have bounds."""
    found = _FIXED
    for item in key if type(key) is tuple else (key,):
        if type(item) is int:
            continue
        if type(item) is slice:
            start, stop = item.start, item.stop
            if item.step is not None and type(item.step) is not int:
                return _OTHER
            if start is None and stop is None:
                continue
            if type(start) not in _BOUNDS or type(stop) not in _BOUNDS:
                return _OTHER
            found = _BOUNDED
        elif item is not None and item is not Ellipsis:
            return _OTHER
    return found


def get(x: Tensor, key: Any) -> Tensor | None:
    """Return `x[key]`."""
    array = elements(x)
    if array is None or not array.ndim or active.get() is not None or (tape.sessions and has_gradient(x)):
        return None
    sort = _FIXED if type(key) is int else _sort_of(key)
    if sort == _OTHER:
        return _get_by_other(x, array, key)
    try:
        found = array[key]
    except REFUSALS:
        return None
    if next(repeats.calls) == repeats.NATIVE_FROM:
        repeats.go_native()
    kind: Any = x._direct
    if kind > REORDERED and found.ndim < 2:
        kind -= REORDERED
    if type(found) is _ndarray:
        return new_view(x, key, kind, True if sort else x._shape_varies)
    result = new(found, kind, None)
    if tensors.has_peers:
        result._fingerprint = stamps.stamp(hash((INDEX, key)), (x,))
    return result


def assign(x: Tensor, key: Any, value: Any) -> bool:
    """Carry out `x[key] = value`. Return whether that was done."""
    if active.get() is not None or (tape.sessions and has_gradient(x, value)):
        return False
    if type(key) is not int and _sort_of(key) == _OTHER:
        return _assign_by_other(x, key, value)
    target = writable_elements(x)
    if type(value) is Tensor:
        source = elements(value)
        is_complex = (value._direct or 0) & COMPLEX
    elif type(value) is float or type(value) is int:
        source = value
        is_complex = False
    else:
        source = plain(value)
        is_complex = np.iscomplexobj(source)
    if target is None or source is None or not target.ndim or (is_complex and target.dtype.kind != "c"):
        return False
    try:
        QUIET.copy().run(_set_item, target, key, source)
    except REFUSALS:
        if not _assign_as_array(target, key, value, source):
            return False
    if tensors.has_peers:
        calls.note_write(hash((ASSIGN, stamps.position(key))), x, (x, value))
    return True


def _assign_as_array(target: Any, key: object, value: object, source: object) -> bool:
    """NumPy refuses a scalar that does not fit, but casts a 0-d array. A tensor may hold either, on different ranks."""
    if type(value) is not Tensor or not isinstance(source, np.generic):
        return False
    try:
        QUIET.copy().run(_set_item, target, key, np.asarray(source))
    except REFUSALS:
        return False
    return True


class _Key:
    """A key whose integers are Python's, and whose arrays are NumPy's.

    Attributes:
        items: those of the key, unless NumPy cannot take it.
        operands: the tensors and arrays that it had, other than scalars.
        largest: the most elements that one of those has.
        outline: its items, with None in place of each array.
    """

    def __init__(self, key: Any) -> None:
        self.operands: list[Any] = []
        self.outline: list[Any] = []
        self.has_mask = False
        self.shape_varies: bool | None = None
        self.largest = 0
        try:
            self.items: tuple[Any, ...] | None = tuple(map(self._item, key if type(key) is tuple else (key,)))
        except REFUSALS:
            self.items = None

    def _item(self, item: Any) -> Any:
        if type(item) is Tensor and item.shape:
            self.outline.append(())
            return self._array(item)
        if type(item) is slice:
            item = slice(*[None if x is None else _integer(x) for x in (item.start, item.stop, item.step)])
            self.shape_varies = self.shape_varies or item.start is not None or item.stop is not None or None
        elif (type(item) is Tensor and item._is_scalar) or isinstance(item, np.integer):
            item = _integer(item)
        elif not (type(item) is int or item is None or item is Ellipsis):
            self.outline.append(())
            return self._array(item)
        self.outline.append(item)
        return item

    def _array(self, item: Any) -> Any:
        if type(item) is list and item:
            item = np.array([_integer(x) for x in item])
        array = _sound_elements(item) if type(item) is Tensor else item
        if type(array) is not _ndarray or not array.ndim or array.dtype.kind not in "biu":
            raise TypeError
        self.has_mask |= array.dtype.kind == "b"
        if array.dtype.kind == "b" or (type(item) is Tensor and item._shape_varies):
            self.shape_varies = True
        self.largest = max(self.largest, array.size)
        self.operands.append(item)
        return array


def _sound_elements(x: Tensor) -> Any:
    """Return `elements`, unless a fault stands in their place. A shape that depended on those could differ by rank."""
    array = elements(x)
    base = x if x._root is None else x._root
    return None if type(base._fingerprint) is Failure else array


def _integer(x: Any) -> int:
    number = _sound_elements(x) if type(x) is Tensor else x
    if type(number) is int:
        return number
    if type(number) not in tensors.NUMPYS or number.ndim or number.dtype.kind not in "iu":
        raise TypeError
    return int(number)


def _get_by_other(x: Tensor, array: Any, given: Any) -> Tensor | None:
    key = _Key(given)
    if key.items is None:
        return None
    if not key.operands:
        return get(x, key.items if type(given) is tuple else key.items[0])
    shape_varies = key.shape_varies or x._shape_varies
    if not key.has_mask and key.largest >= (VARYING_PLANNED_FROM if shape_varies else PLANNED_FROM):
        return None
    start = timeline.now() if timelines else 0
    try:
        found = array[key.items]
    except REFUSALS:
        return None
    result = new(found, KINDS[found.dtype], shape_varies)
    if tensors.has_peers:
        result._fingerprint = stamps.stamp(hash((INDEX, stamps.position(key.outline))), (x, *key.operands))
    if start:
        calls.note_call("index", start)
    return result


def _assign_by_other(x: Tensor, given: Any, value: Any) -> bool:
    if elements(x) is None or plain(value) is None:
        return False
    key = _Key(given)
    if key.items is None:
        return False
    if not key.operands:
        return assign(x, key.items if type(given) is tuple else key.items[0], value)
    source = plain(value)
    # A kernel is much quicker than NumPy at giving one number to all that a mask selects.
    is_fill = key.has_mask and np.ndim(source) == 0 and x._root is None and not x._shape_varies
    if (is_fill and key.largest >= PLANNED_FROM) or (np.iscomplexobj(source) and x.dtype.kind != "c"):
        return False
    start = timeline.now() if timelines else 0
    base = x if x._root is None else x._root
    # What shares the base's memory has to be read before any of that is written.
    items = tuple(item.copy() if _shares(item, base) else item for item in key.items)
    source = source.copy() if _shares(source, base) else source
    key.items = None
    target = writable_elements(x)
    try:
        QUIET.copy().run(_set_item, target, items, np.asarray(source) if type(value) is Tensor else source)
    except REFUSALS:
        return False
    calls.note_write(hash((ASSIGN, stamps.position(key.outline))), x, (x, value, *key.operands))
    if start:
        calls.note_call("assign", start)
    return True


def _shares(item: object, base: Tensor) -> bool:
    return type(item) is _ndarray and np.may_share_memory(item, base._shard)


def nonzero(x: object) -> tuple[Tensor, ...] | None:
    """Return the positions of the true elements, along each axis."""
    array = _sound_elements(x) if type(x) is Tensor and active.get() is None else None
    if array is None or not array.ndim:
        return None
    results = tuple(new(np.array(found), REAL, True) for found in array.nonzero())
    if tensors.has_peers:
        for axis, result in enumerate(results):
            result._fingerprint = stamps.stamp(hash((_NONZERO, axis)), (x,))
    return results


def _viewed(x: object) -> Any:
    if type(x) is not Tensor or active.get() is not None or has_gradient(x):
        return None
    array = elements(x)
    return array if array is not None and array.ndim else None


def reshaped(x: Any, shape: Any) -> Tensor | None:
    """Return `x` in another shape, as a view if NumPy's is one."""
    array = _viewed(x)
    extents = shape if type(shape) in (tuple, list) else (shape,)
    if array is None or not all(type(extent) is int and extent >= -1 for extent in extents):
        return None
    if x._base._direct & REORDERED:
        return None
    try:
        found = array.reshape(extents, copy=False)
    except REFUSALS:
        return None
    return new_view(x, Reshape(found.shape), KINDS[found.dtype], x._shape_varies)


def flipped(x: Any, axis: Any) -> Tensor | None:
    """Return `x` reversed along one axis, or along all."""
    array = _viewed(x)
    if array is None or not (axis is None or (type(axis) is int and -array.ndim <= axis < array.ndim)):
        return None
    reversed_axes = range(array.ndim) if axis is None else [axis % array.ndim]
    return get(x, tuple(slice(None, None, -1 if at in reversed_axes else None) for at in range(array.ndim)))


def part(x: Any, is_real: bool) -> Tensor | None:
    """Return the real or the imaginary part of a complex tensor that is no scalar."""
    return None if _viewed(x) is None else new_view(x, Part(is_real), x._direct ^ COMPLEX | REAL, x._shape_varies)


def windows(x: Any, steps: Sequence[Windows]) -> Tensor | None:
    """Return sliding windows, which then take no memory. They must fit inside `x`."""
    if _viewed(x) is None:
        return None
    view = x
    for step in steps:
        view = new_view(view, step, x._direct, x._shape_varies)
    return view  # type: ignore[no-any-return]


def permuted(x: Any, order: Callable[..., tuple[int, ...]], options: tuple[object, ...]) -> Tensor | None:
    """Return `x` with its axes in the order `order(x.ndim, *options)`."""
    array = _viewed(x)
    if array is None:
        return None
    try:
        axes = order(array.ndim, *options)
        array.transpose(axes)
    except REFUSALS:
        return None
    return new_view(x, Transpose(tuple(axes)), x._direct, x._shape_varies)
