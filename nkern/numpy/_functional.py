"""Applying a user's function to each element, to each line, or to the parts of an array that meet conditions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, as_ints
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.numpy import _fallback
from nkern.numpy._declaring import native
from nkern.numpy._operands import ArrayLike, has_data, is_supported, operand, tensor
from nkern.runtime.dispatch import is_tracing

# From this many calls of a user's function, tracing it once is the quicker.
_MANY = 2**14


def _at_once(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Return a function of each row of some tensors, by `vmap`; or `NotImplemented` if NumPy is to call it on each.

    `jit` refuses what tracing would get wrong, such as a branch on a value or a random draw.
    """
    if is_tracing():
        return nk.vmap(function)(*operands)
    if len(operands[0]) < _MANY and all(x.spec.is_broadcast for x in operands):
        return NotImplemented
    try:
        return _mapped(function, *operands)
    except Exception:
        # If the function itself is at fault, it will raise again.
        return NotImplemented


@functools.partial(nk.jit, static=("function",))
def _mapped(function: Callable[..., Any], *operands: Any) -> Any:
    return nk.vmap(function)(*operands)


def _as_python(x: Any) -> Any:
    """NumPy hands each element over as one of Python's numbers."""
    widest = {"i": dtypes.int64, "u": dtypes.int64, "f": dtypes.float64, "c": dtypes.complex128}
    return x if x.dtype == dtypes.uint64 else x.astype(widest.get(dtypes.kind(x.dtype), x.dtype), copy=False)


class vectorize:
    """NumPy's `vectorize`. A function that can be traced is applied to whole tensors, and any other to each element."""

    def __new__(cls, pyfunc: Any = None, *args: Any, **options: Any) -> Any:
        return functools.partial(cls, **options) if pyfunc is None else super().__new__(cls)

    def __init__(
        self,
        pyfunc: Any = None,
        otypes: Any = None,
        doc: str | None = None,
        excluded: Any = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        functools.update_wrapper(self, pyfunc, updated=())
        self._theirs: Any = np.vectorize(self._giving_numbers, otypes, doc, excluded, cache, signature)
        self.__doc__ = doc or pyfunc.__doc__
        self.pyfunc = pyfunc
        self.otypes = self._theirs.otypes
        self.excluded = self._theirs.excluded
        self.signature = signature

    def _giving_numbers(self, *args: Any, **kwargs: Any) -> Any:
        result = self.pyfunc(*args, **kwargs)
        if type(result) is tuple:
            return tuple(x.numpy()[()] if isinstance(x, nk.Tensor) else x for x in result)
        return result.numpy()[()] if isinstance(result, nk.Tensor) else result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        has_numbers = all(is_supported(np.dtype(x)) for x in self.otypes or ())
        if not (kwargs or self.excluded or self.signature) and has_numbers and has_data(args):
            result = self._traced(args)
        return _fallback.call("numpy.vectorize", self._theirs, args, kwargs) if result is NotImplemented else result

    def _traced(self, args: Sequence[Any]) -> Any:
        if not all(has_data([x]) or isinstance(x, int | float | complex | np.number) for x in args):
            return NotImplemented
        grids = nk.broadcast_arrays(*args)
        found = _at_once(self.pyfunc, [_as_python(x).reshape(-1) for x in grids])
        results = found if type(found) is tuple else (found,)
        if not all(isinstance(x, nk.Tensor) and x.ndim == 1 for x in results):
            return NotImplemented
        wanted = self.otypes or [x.dtype for x in results]
        results = tuple(x.astype(dtype).reshape(grids[0].shape) for x, dtype in zip(results, wanted, strict=True))
        return results if type(found) is tuple else results[0]


@native
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Any:
    x = tensor(arr)
    axis = as_axis(axis, x.ndim)
    lines = nk.moveaxis(x, axis, -1)
    outer = lines.shape[:-1]
    if 0 in outer:
        raise ShapeError(f"shape {x.shape} has no lines along axis {axis}.")
    rows = lines.reshape(-1, x.shape[axis])
    is_plain = not args and not kwargs and inspect.isfunction(func1d)
    found = _at_once(func1d if is_plain else lambda row: func1d(row, *args, **kwargs), [rows])
    if found is NotImplemented:
        return found
    found = nk.stack(found, axis=1) if isinstance(found, tuple | list) else found
    added = found.ndim - 1
    return nk.moveaxis(
        found.reshape(outer + found.shape[1:]), tuple(range(-added, 0)), tuple(range(axis, axis + added))
    )


@native
def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Any) -> Any:
    result = tensor(a)
    ndim = result.ndim
    for axis in (as_axis(each, ndim) for each in as_ints(axes, "an axis")):
        result = func(result, axis)
        result = result if result.ndim == ndim else nk.expand_dims(result, axis=axis)
        if result.ndim != ndim:
            raise ShapeError("the function must keep the axis that it is given, or drop only that one.")
    return result


@native
def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Any:
    """Under `jit`, each function gets all of `x`, so it must act on each element alone."""
    x = tensor(x)
    is_one = hasattr(condlist, "ndim") and condlist.ndim == x.ndim
    is_one = is_one or (x.ndim and isinstance(condlist, list) and not operand(condlist[0]).ndim)
    masks = [operand(mask).astype(bool, copy=False) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(nk.logical_not(functools.reduce(nk.logical_or, masks)))
    if len(funclist) != len(masks):
        raise ArgumentError(f"there are {len(funclist)} functions for {len(masks)} conditions.")
    result = nk.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif is_tracing():
            result = nk.where(mask, operand(piece(x, *args, **kw)).astype(x.dtype), result)
        elif (chosen := x[mask]).size:
            result[mask] = piece(chosen, *args, **kw)
    return result
