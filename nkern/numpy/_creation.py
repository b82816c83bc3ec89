"""New arrays: converted from other data, or filled with one value."""

from typing import Any

import numpy as np

import nkern as nk
from nkern.infer.arguments import ShapeLike
from nkern.infer.ir.numbers import Number
from nkern.numpy import _small
from nkern.numpy._declaring import native, unconditional
from nkern.numpy._layouts import default_sbp, split_if_large
from nkern.numpy._operands import ArrayLike, converted, has_data, is_long_list, operand
from nkern.numpy._writing import in_order, is_fortran
from nkern.runtime import work_arrays
from nkern.runtime.tensor import Tensor


def _converted(a: ArrayLike, dtype: Any, copy: bool | None, order: str | None, device: Any = None) -> Any:
    if isinstance(a, Tensor):
        is_in_order = order not in ("C", "F") or a.flags[order]
        result = nk.asarray(a, dtype, copy=copy if is_in_order else copy is not False, device=as_device(device))
        return a if result is a else in_order(result, order)
    if type(a) in (list, tuple) and order != "F" and device is None:
        result = _small.of_list(a, dtype)
        if result is not None:
            return result
    if is_long_list(a) or (dtype is not None and dtype in (object, "O", "object")):
        return NotImplemented
    # NumPy's `copy=False` asks only that no copy be seen, and a tensor never writes to an array that it borrows.
    return in_order(converted(a, dtype, as_device(device)), order)


def as_device(device: Any) -> Any:
    """NumPy's one device is "cpu", which here leaves the choice to the scope."""
    return None if isinstance(device, str) and device == "cpu" else device


@unconditional
def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Any:
    if type(object) is Tensor and object.ndim and dtype is None and copy and order == "K" and not ndmin + ndmax:
        return object.__copy__()
    if ndmax or (subok and _is_subclass(object)):
        return NotImplemented
    result = _converted(object, dtype, copy, order)
    if result is NotImplemented or result.ndim >= ndmin:
        return result
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape)


@unconditional
def asarray(
    a: ArrayLike,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    if type(a) is Tensor and a.shape and dtype is order is device is copy is None:
        return a
    return _converted(a, dtype, copy, order, device)


def _is_subclass(a: object) -> bool:
    return isinstance(a, np.ndarray) and type(a) is not np.ndarray


@unconditional
def asanyarray(
    a: ArrayLike,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    return NotImplemented if _is_subclass(a) else _converted(a, dtype, copy, order, device)


@unconditional
def ascontiguousarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@unconditional
def asfortranarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@native
def asarray_chkfinite(a: ArrayLike, dtype: Any = None, order: str | None = None) -> Any:
    result = asarray(a, dtype, order)
    if not nk.all(nk.isfinite(result)):
        raise nk.ArgumentError("the array holds an infinity or NaN.")
    return result


@native
def require(a: ArrayLike, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    wanted = {name[0].upper() for name in requirements or ()}
    result = asarray(a, dtype, next((order for order in "CF" if order in wanted), None))
    lacks = ("W" in wanted and not result.flags.writeable) or ("O" in wanted and not result.flags.owndata)
    return copy(result) if lacks else result


@native
def copy(a: ArrayLike, order: str = "K", subok: bool = False) -> Any:
    return a.__copy__() if type(a) is Tensor and a.ndim and order == "K" else _converted(a, None, True, order)


@native
def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    return nk.astype(x, dtype, copy=copy, device=as_device(device))


@unconditional
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    return nk.from_dlpack(x, device=as_device(device), copy=copy)


def _filled(name: str) -> Any:
    plain = getattr(nk, name)
    # Every rank's copy of an empty array must be the same.
    theirs = np.ones if name == "ones" else np.zeros

    def function(shape: ShapeLike, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None) -> Any:
        if order == "C" and device is None:
            x = _small.created(theirs, _small.size_of(shape), shape, dtype)
            return plain(shape, dtype, sbp=default_sbp()) if x is None else work_arrays.marked(x, None)
        return in_order(plain(shape, dtype, device=as_device(device), sbp=default_sbp()), order)

    function.__name__ = function.__qualname__ = name
    return unconditional(function)


zeros = _filled("zeros")
ones = _filled("ones")
empty = _filled("empty")


def _fill(value: ArrayLike) -> Any:
    return value if isinstance(value, int | float | complex | Number | np.number) else operand(value)


@unconditional
def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    if order == "C" and device is None and type(fill_value) in (float, bool):
        x = _small.created(np.full, _small.size_of(shape), shape, fill_value, dtype)
        if x is not None:
            return work_arrays.marked(x, None)
    return in_order(nk.full(shape, _fill(fill_value), dtype, device=as_device(device), sbp=default_sbp()), order)


def _like(a: ArrayLike, value: Any, dtype: Any, order: str, shape: Any, device: Any) -> Any:
    if shape is None and has_data([a]):
        return in_order(nk.full_like(a, _fill(value), dtype, device=as_device(device)), order)
    a = operand(a)
    placement = as_device(device) or getattr(a, "placement", None)
    shape = a.shape if shape is None else shape
    dtype = a.dtype if dtype is None else dtype
    result = nk.full(shape, _fill(value), dtype, placement=placement, sbp=default_sbp())
    return in_order(result, "F" if is_fortran(order, a) else "C")


@native
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return _like(a, fill_value, dtype, order, shape, device)


def _filled_like(name: str, value: int) -> Any:
    plain = getattr(nk, name)

    def function(
        a: ArrayLike, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None, *, device: Any = None
    ) -> Any:
        if order == "K" and shape is None and device is None:
            return plain(a, dtype) if isinstance(a, Tensor) else split_if_large(plain(a, dtype))
        return _like(a, value, dtype, order, shape, device)

    function.__name__ = function.__qualname__ = name
    return native(function)


zeros_like = _filled_like("zeros_like", 0)
ones_like = _filled_like("ones_like", 1)
empty_like = _filled_like("empty_like", 0)


@unconditional
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    if order == "C" and device is None and type(k) is int:
        x = _small.created(np.eye, _small.size_of((N, N if M is None else M)), N, M, k, dtype)
        if x is not None:
            return x
    return in_order(nk.eye(N, M, k=k, dtype=dtype, device=as_device(device), sbp=default_sbp()), order)


@unconditional
def identity(n: int, dtype: Any = None, *, like: Any = None) -> Any:
    return eye(n, dtype=dtype)


@unconditional
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Any:
    return nk.tril(nk.ones((N, N if M is None else M), dtype, sbp=default_sbp()), k=k)
