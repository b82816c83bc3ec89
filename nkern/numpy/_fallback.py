"""Leaves a call to NumPy: tensors are gathered for it, its arrays come back as tensors, and its writes are kept."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.api.creation import asarray
from nkern.infer import overrides
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, Error, UnsupportedError
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.spec import SPLIT_FROM
from nkern.numpy._layouts import default_sbp
from nkern.numpy._operands import is_supported
from nkern.runtime import callers, gather_warnings, views
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.tensor import Tensor
from nkern.runtime.tensor_data import View
from nkern.runtime.tracing import holds_tensors

Function = Callable[..., Any]

# These write to their first argument.
_IN_PLACE = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask", "shuffle"}
_INSTEAD = {
    "vectorize": "Pass the arrays by position, with no signature= or excluded=, or use nk.vmap.",
    "frompyfunc": "Write the function for whole arrays, with np.where for its branches.",
}


def adapted(theirs: Any, name: str) -> Any:
    """Return one of NumPy's public objects: a function as one of tensors, and anything else as it is."""
    if not (inspect.isroutine(theirs) or isinstance(theirs, np.ufunc) or hasattr(theirs, "_implementation")):
        return theirs

    @functools.wraps(theirs, updated=())
    def function(*args: object, **kwargs: object) -> Any:
        return call(name, theirs, args, kwargs)

    function.__module__ = f"nkern.{name.rpartition('.')[0]}"
    vars(function).update(theirs=theirs, is_fallback=True)
    return function


def call(
    name: str, theirs: Function, args: Sequence[object], kwargs: Mapping[str, object], gives_tensors: bool = True
) -> Any:
    """Return what one of NumPy's functions gives for the whole of each tensor."""
    try:
        if overrides.active and overrides.find(args, kwargs):
            raise untraceable(name)
        made = _Call(name, _written(name, theirs, args, kwargs))
        result = made.result(theirs, args, kwargs)
        return made.as_ours(result) if gives_tensors else result
    except Error as error:
        error.locate(name)
        raise


def untraceable(name: str) -> UnsupportedError:
    """Return the error for a call that needs its operands' values, and has been given traced ones."""
    fix = _INSTEAD.get(name.rpartition(".")[2], "Call it outside the jit function, or make it an op with nk.op.")
    return UnsupportedError("it cannot be traced, since nkern leaves it, or one of these options, to NumPy.", fix)


def _written(name: str, theirs: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return the arguments that a call writes to."""
    if isinstance(theirs, np.ufunc):
        out = kwargs.get("out", tuple(args[theirs.nin :]))
    else:
        out = kwargs.get("out", dict(zip(_positional_names(theirs), args, strict=False)).get("out"))
    written = list(out) if isinstance(out, tuple) else [out]
    if name.rpartition(".")[2] in _IN_PLACE:
        written.append(args[0] if args else kwargs.get(next(iter(_positional_names(theirs)), "")))
    return written


@functools.lru_cache(maxsize=1024)
def _positional_names(theirs: Function) -> list[str]:
    try:
        parameters = inspect.signature(theirs).parameters.values()
    except ValueError:
        return []
    has_variadic = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    return [] if has_variadic else [x.name for x in parameters]


class _Call:
    """The arrays that stand for the tensors of one call."""

    def __init__(self, name: str, written: Sequence[object]) -> None:
        self._name = name
        self._written = {id(x) for x in written}
        self._pairs: dict[int, tuple[Tensor, Array]] = {}
        self._placement: Placement | None = None

    def result(self, theirs: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        args = [self._as_numpy(x) for x in args]
        kwargs = {key: self._as_numpy(x) for key, x in kwargs.items()}
        # NumPy also looks for tensors inside other containers, and would come straight back here.
        theirs = theirs if self._pairs else getattr(theirs, "_implementation", theirs)
        try:
            result = theirs(*args, **kwargs)
        except ValueError as error:
            if not self._pairs or "read-only" not in str(error):
                raise
            fix = "Assign by an index or a mask, as in x[indices] = values."
            raise ArgumentError("it cannot write to a tensor, and gets a read-only copy.", fix) from None
        for x, array in self._pairs.values():
            if id(x) in self._written:
                x[...] = array
        return result

    def _as_numpy(self, x: Any) -> Any:
        if type(x) in (list, tuple) and holds_tensors(x):
            return type(x)(map(self._as_numpy, x))
        if type(x) is dict:
            return {key: self._as_numpy(item) for key, item in x.items()}
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._pairs:
            array = whole(self._name, x)
            # Any other write would never reach the tensor.
            array.flags.writeable = id(x) in self._written
            self._pairs[id(x)] = (x, array)
            self._placement = self._placement or x.placement
        array = self._pairs[id(x)][1]
        return array[()] if x._is_scalar and id(x) not in self._written else array

    def as_ours(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(self.as_ours, result))
        if isinstance(result, tuple) and hasattr(result, "_make"):
            return result._make(map(self.as_ours, result))
        if type(result) is not np.ndarray or not is_supported(result.dtype) or id(result) in self._written:
            return result
        for x, array in self._pairs.values():
            if result is array:
                return x
        sbp = default_sbp() if result.size >= SPLIT_FROM and self._states_no_layout() else None
        tensor = asarray(result, placement=self._placement, sbp=sbp)
        is_view = any(np.may_share_memory(result, array) for _, array in self._pairs.values())
        return read_only(tensor) if is_view else tensor

    def _states_no_layout(self) -> bool:
        tensors = [x for x, _ in self._pairs.values()]
        origins = {x.spec.is_automatic for x in tensors if x.spec.is_split or x.spec.pending}
        return origins == {True} if origins else not tensors or callers.leaves_layouts_open(tensors)


def read_only(x: Tensor) -> Tensor:
    """Return a new tensor, having forbidden writes to it. In NumPy they would reach the base that it is a view of."""
    views.attach(x, View(None, replace(x._chain, is_writable=False)))
    return x


def whole(name: str, x: Tensor) -> Array:
    """Return all of a tensor as a new array, for the function of this name."""
    if is_tracing() and x._known() is None:
        raise untraceable(name)
    fix = "nkern leaves it to NumPy. Write it with other functions or nk.op, or gather it yourself with x.numpy()."
    gather_warnings.warn_of_whole(name, x.spec, fix)
    return x.numpy()
