"""Indexing, assignment and the other views, at any position and of any size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm import timeline
from nkern.comm.timeline import timelines
from nkern.infer.functions.view_steps import Part, Reshape, Transpose, Windows
from nkern.runtime import tape
from nkern.runtime.direct import calls, repeats, stamps, tensors
from nkern.runtime.direct.calls import PLANNED_FROM, REFUSALS, VARYING_PLANNED_FROM, has_gradient, plain
from nkern.runtime.direct.rules import is_complex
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
        result._fingerprint = stamps.stamp(hash((INDEX, stamps.position(key))), (x,))
    return result


def assign(x: Tensor, key: Any, value: Any) -> bool:
    """Carry out `x[key] = value`. Return whether that was done."""
    if tape.sessions and has_gradient(x, value):
        return False
    if type(value) in (list, tuple) and elements(x) is not None:
        value = calls.listed(value, x.dtype)
    if type(key) is not int and _sort_of(key) == _OTHER:
        return _assign_by_other(x, key, value)
    target = writable_elements(x)
    source = plain(value)
    if target is None or source is None or not target.ndim or (is_complex(source) and target.dtype.kind != "c"):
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
    """A key whose integers are Python's, and whose arrays are NumPy's. It raises for one that is to be planned.

    Attributes:
        operands: the tensors and arrays that it had, other than scalars.
        largest: the most elements that one of those has.
    """

    __slots__ = ("has_mask", "items", "largest", "operands", "shape_varies")

    def __init__(self, key: Any, written: Tensor | None = None) -> None:
        """An array that shares memory with a base which is about to be `written` to is copied."""
        self.operands: list[Any] = []
        self.has_mask = False
        self.shape_varies: bool | None = None
        self.largest = 0
        if type(key) is tuple:
            self.items: Any = tuple([self._item(item, written) for item in key])
        else:
            self.items = self._item(key, written)

    def _item(self, item: Any, written: Tensor | None) -> Any:
        kind = type(item)
        if kind is int or item is None or item is Ellipsis:
            return item
        if kind is slice:
            start, stop, step = [None if x is None else _integer(x) for x in (item.start, item.stop, item.step)]
            if start is not None or stop is not None:
                self.shape_varies = True
            return slice(start, stop, step)
        if kind is list and item:
            item = np.array([_integer(x) for x in item])
        array = tensors.sound_elements(item) if kind is Tensor else item
        if type(array) is not _ndarray or not array.ndim:
            # NumPy takes a 0-d array for an index array, which gives no view.
            if kind is _ndarray or (kind is Tensor and not item._is_scalar):
                raise TypeError
            return _integer(array)
        is_mask = array.dtype.kind == "b"
        self.has_mask |= is_mask
        if is_mask or (kind is Tensor and item._shape_varies):
            self.shape_varies = True
        if array.size > self.largest:
            self.largest = array.size
        self.operands.append(item)
        return array.copy() if written is not None and _is_of(item, written) else array

    def digest(self, call: int) -> int:
        items = self.items if type(self.items) is tuple else (self.items,)
        return digest_of(call, [() if type(item) is _ndarray else item for item in items])


def digest_of(call: int, items: list[Any]) -> int:
    """Return the digest of a call whose key has arrays. Among its items, each of those is an empty tuple."""
    return hash((call, stamps.position(items)))


def _is_of(x: Any, base: Tensor) -> bool:
    return type(x) is Tensor and (x is base or x._root is base)


def _integer(x: Any) -> int:
    number = tensors.sound_elements(x) if type(x) is Tensor else x
    if type(number) is int:
        return number
    if type(number) not in tensors.NUMPYS or number.ndim or number.dtype.kind not in "iu":
        raise TypeError
    return int(number)


def _get_by_other(x: Tensor, array: Any, given: Any) -> Tensor | None:
    try:
        key = _Key(given)
    except REFUSALS:
        return None
    if not key.operands:
        return get(x, key.items)
    shape_varies = key.shape_varies or x._shape_varies
    if key.largest >= (VARYING_PLANNED_FROM if shape_varies else PLANNED_FROM):
        return None
    takes_rows = type(key.items) is _ndarray and not key.has_mask
    if takes_rows and key.largest * array.size >= VARYING_PLANNED_FROM * len(array):
        return None
    start = timeline.now() if timelines else 0
    try:
        found = array[key.items]
    except REFUSALS:
        return None
    result = new(found, KINDS[found.dtype], shape_varies)
    if tensors.has_peers:
        result._fingerprint = stamps.stamp(key.digest(INDEX), (x, *key.operands))
    if start:
        calls.note_call("index", start)
    return result


def _assign_by_other(x: Tensor, given: Any, value: Any) -> bool:
    if elements(x) is None:
        return False
    base = x if x._root is None else x._root
    source = plain(value)
    try:
        key = _Key(given, base)
    except REFUSALS:
        return False
    if not key.operands:
        del source
        return assign(x, key.items, value)
    if source is None or (is_complex(source) and x.dtype.kind != "c"):
        return False
    # A kernel is much quicker than NumPy at giving one number to all that a mask selects.
    may_fill = key.largest >= PLANNED_FROM and key.has_mask and x is base and not x._shape_varies
    if may_fill and np.ndim(source) == 0:
        return False
    if type(value) is Tensor:
        source = np.array(source) if _is_of(value, base) else np.asarray(source)
    start = timeline.now() if timelines else 0
    target = writable_elements(x)
    if not target.ndim:
        return False
    try:
        QUIET.copy().run(_set_item, target, key.items, source)
    except REFUSALS:
        return False
    if tensors.has_peers:
        calls.note_write(key.digest(ASSIGN), x, (x, value, *key.operands))
    if start:
        calls.note_call("assign", start)
    return True


def nonzero(x: object) -> tuple[Tensor, ...] | None:
    """Return the positions of the true elements, along each axis."""
    array = tensors.sound_elements(x) if type(x) is Tensor and active.get() is None else None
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
