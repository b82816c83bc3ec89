"""Lets NumPy's own function make a small eager call on whole host tensors, as `runtime.direct` does for operators.

A plan is made for one set of shapes, and so would cost a loop over growing slices a millisecond at each step.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm import timeline
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import SPLIT_FROM
from nkern.numpy._fallback import Function
from nkern.numpy._layouts import split_if_large
from nkern.runtime import tape, views
from nkern.runtime.direct import calls, stamps, tensors
from nkern.runtime.direct.tensors import KINDS, REORDERED
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import active

# A plan's way is meant for split tensors, and NumPy's is the quicker at any size. So it is for a ufunc's running folds.
_AT_ANY_SIZE = {"numpy.histogram", "numpy.partition", "numpy.argpartition", "numpy.bincount", "numpy.frexp"}
_INTEGERS = frozenset((int, np.int64))
_FLOATS = frozenset((float, np.float64))
_NUMBERS = _INTEGERS | _FLOATS
_OPTIONS = frozenset((int, float, bool, str, type(None)))


class _DeclinedError(ValueError):
    """The call is to be planned."""


def evaluate(name: str, theirs: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Return the result of a function, or `NotImplemented` if it is to be planned.

    NumPy gets read-only arrays. So a call that writes fails, and one that gives a view is known by its result.
    """
    if active.get() is not None or tape.sessions:
        return NotImplemented
    start = timeline.now() if timeline.timelines else 0
    call = _Call(name in _AT_ANY_SIZE or name.endswith((".accumulate", ".reduceat")))
    try:
        arrays = [x if type(x) in _OPTIONS else call.as_numpy(x) for x in args]
        named = {key: call.as_numpy(x) for key, x in kwargs.items()}
        if not call.has_tensors:
            return NotImplemented
        if tensors.has_peers:
            options = stamps.position(_without_operands([*args, *kwargs.items()]))
            call.digest = hash((stamps.digest(name), options))
        found = calls.alike_on_all_ranks(call.largest, theirs, *arrays, **named)
        result = call.as_ours(found)
    except calls.REFUSALS:
        return NotImplemented
    if start:
        calls.note_call(name.rpartition(".")[2], start)
    return result


def apply_at(theirs: np.ufunc, x: Tensor, indices: object, values: object) -> bool:
    """Carry out a ufunc's `at`, at any size. Return whether that was done."""
    if active.get() is not None or tape.sessions or tensors.elements(x) is None:
        return False
    start = timeline.now() if timeline.timelines else 0
    call = _Call(takes_any_size=True)
    try:
        # An operand that shares the base's memory now has it to itself, since the base then takes a copy.
        operands = [call.as_numpy(each) for each in (indices, values) if each is not None]
        options = stamps.position(_without_operands([indices, values])) if tensors.has_peers else 0
        target = tensors.writable_elements(x)
        if not target.ndim or not target.flags.writeable:
            return False
        # NumPy checks every index before it writes.
        QUIET.copy().run(theirs.at, target, *operands)
    except calls.REFUSALS:
        return False
    calls.note_write(hash((stamps.digest(theirs.__name__), options)), x, (x, *call.operands))
    if start:
        calls.note_call("at", start)
    return True


def created(theirs: Function, size: Any, *args: object) -> Tensor | None:
    """Return what NumPy makes of numbers and dtypes, which has about `size` elements, unless it is to be planned."""
    if active.get() is not None or entered.get() is not None or not tensors.is_on():
        return None
    start = timeline.now() if timeline.timelines else 0
    try:
        if not (size < calls.PLANNED_FROM and size < SPLIT_FROM):
            return None
        array = QUIET.copy().run(theirs, *args)
        x = tensors.new(array, KINDS[array.dtype], None)
        if tensors.has_peers:
            x._fingerprint = stamps.stamp(hash((stamps.digest(theirs.__name__), stamps.position(args))), ())
    except calls.REFUSALS:
        return None
    if start:
        calls.note_call(theirs.__name__, start)
    return x if array.ndim else views.as_array(x)


def of_list(items: Sequence[object], dtype: Any) -> Any:
    """Return `np.array` of a short list of numbers or of tensors, or None if that is to be planned."""
    kinds = set(map(type, items))
    if _NUMBERS.issuperset(kinds):
        return created(np.array, len(items), items, dtype)
    result = evaluate("numpy.array", np.array, (items, dtype), {}) if Tensor in kinds else NotImplemented
    return None if result is NotImplemented else result


def of_scalars(theirs: np.ufunc, args: Sequence[Any]) -> Tensor | None:
    """Return a ufunc of the float64 scalars that a loop over elements has, if they need no fingerprints."""
    if tensors.has_peers or tape.sessions or timeline.timelines or active.get() is not None:
        return None
    numbers = [x._shard if type(x) is Tensor else x for x in args]
    if not _FLOATS.issuperset(map(type, numbers)):
        return None
    result = QUIET.copy().run(theirs, *numbers)
    return tensors.new(result, tensors.REAL, None)


def size_of(shape: Any) -> float:
    """Return the size of a shape of plain integers, and infinity for any other."""
    if type(shape) is int:
        return shape
    return math.prod(shape) if type(shape) in (tuple, list) and _INTEGERS.issuperset(map(type, shape)) else math.inf


def is_small(x: Tensor) -> bool:
    """Return whether an assignment to `x` takes no plan."""
    array = None if active.get() is not None else tensors.elements(x)
    return array is not None and (array.size < calls.PLANNED_FROM or x._root is not None)


def _without_operands(x: Any) -> Any:
    if type(x) in (list, tuple):
        return list(map(_without_operands, x))
    return None if type(x) in (Tensor, np.ndarray) else x


class _Call:
    """The operands of one call, and what its results take from them."""

    __slots__ = ("digest", "has_tensors", "largest", "operands", "shape_varies", "takes_any_size")

    def __init__(self, takes_any_size: bool) -> None:
        self.takes_any_size = takes_any_size
        self.operands: list[object] = []
        self.has_tensors = False
        self.largest = 0
        self.shape_varies: bool | None = None
        self.digest = 0

    def as_numpy(self, x: Any) -> Any:
        kind = type(x)
        if kind is Tensor:
            array = tensors.sound_elements(x)
            if array is None or x._direct & REORDERED:
                raise _DeclinedError
            self.has_tensors = True
            self.shape_varies = self.shape_varies or x._shape_varies
            is_varying = x._shape_varies
            array = array[()] if not array.ndim and x._is_scalar else array
        elif kind is np.ndarray:
            array = x
            is_varying = False
        elif kind is list or kind is tuple:
            return x if _OPTIONS.issuperset(map(type, x)) else kind(map(self.as_numpy, x))
        elif kind in _OPTIONS or isinstance(x, complex | np.number | np.bool_ | np.dtype | type | slice):
            return x
        else:
            raise _DeclinedError
        limit = calls.VARYING_PLANNED_FROM if is_varying else calls.PLANNED_FROM
        if array.size >= limit and not self.takes_any_size:
            raise _DeclinedError
        self.operands.append(x)
        self.largest = max(self.largest, array.size)
        if type(array) is np.ndarray:
            array = array.view()
            array.setflags(write=False)
        return array

    def as_ours(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            # A histogram gives back the edges that it was given, of which a plan too makes a copy.
            parts = [self.as_ours(x.copy() if type(x) is np.ndarray and not x.flags.writeable else x) for x in result]
            return result._make(parts) if hasattr(result, "_make") else type(result)(parts)
        if type(result) in _OPTIONS:
            return result
        is_array = type(result) is np.ndarray
        if not (result.flags.writeable if is_array else isinstance(result, np.generic)) or result.dtype not in KINDS:
            raise _DeclinedError
        if is_array and result.base is not None:
            result = np.array(result)
        x = tensors.new(result, KINDS[result.dtype], self.shape_varies if result.ndim else None)
        if is_array and not result.ndim:
            views.as_array(x)
        if not tensors.has_peers:
            return x
        # Each of several results gets a fingerprint of its own.
        self.digest = hash((self.digest, 1))
        x._fingerprint = stamps.stamp(self.digest, self.operands)
        return split_if_large(x, self.operands)
