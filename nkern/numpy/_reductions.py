"""Sums, extremes, means and variances, with NumPy's `out`, `initial` and `where`."""

import builtins
import math
from typing import Any

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes
from nkern.infer.errors import ArgumentError
from nkern.numpy._declaring import native, pure
from nkern.numpy._operands import ArrayLike, operand, tensor
from nkern.numpy._writing import accumulating, into


def _masked(a: ArrayLike, where: Any, other: Any) -> Any:
    """A bool promotes to any dtype, so False and True serve as 0 and 1."""
    return a if where is True else nk.where(nk.broadcast_to(where, operand(a).shape), a, other)


def _like(x: Any, result: Any) -> Any:
    return operand(x).astype(result.dtype)


@native
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if out is None and initial is None and where is True:
        return nk.sum(a, axis, dtype, keepdims=keepdims)
    result = nk.sum(_masked(a, where, False), axis, accumulating(a, dtype, out), keepdims=keepdims)
    return into(out, result if initial is None else result + _like(initial, result), "unsafe")


@native
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    result = nk.prod(_masked(a, where, True), axis, accumulating(a, dtype, out), keepdims=keepdims)
    return into(out, result if initial is None else result * _like(initial, result), "unsafe")


def _from_initial(kind: str, a: ArrayLike, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Any:
    """Return `nk`'s "max", "min", "nanmax" or "nanmin" of the chosen elements and the initial one."""
    if initial is None and where is not True:
        raise ArgumentError("an extreme has no identity to put where the mask is false.", "Pass initial= too.")
    if initial is None:
        return getattr(nk, kind)(a, axis, keepdims=keepdims)
    a = operand(a)
    initial = _like(initial, a)
    if not a.size:
        return nk.sum(a, axis, a.dtype, keepdims=keepdims) + initial
    result = getattr(nk, kind)(_masked(a, where, initial), axis, keepdims=keepdims)
    result = nk.where(result != result, initial, result) if kind.startswith("nan") else result
    return nk.maximum(result, initial) if kind.endswith("max") else nk.minimum(result, initial)


def _extreme(name: str, kind: str) -> Any:
    plain = getattr(nk, kind)

    def function(
        a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        if out is None and initial is None and where is True:
            return plain(a, axis, keepdims=keepdims)
        return into(out, _from_initial(kind, a, axis, keepdims, initial, where), "unsafe")

    return _named(name, function)


def _position(name: str) -> Any:
    plain = getattr(nk, name)

    def function(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return into(out, plain(a, axis, keepdims=keepdims), "unsafe")

    return _named(name, function)


def _named(name: str, function: Any) -> Any:
    function.__name__ = function.__qualname__ = name
    return native(function, is_pure=name.startswith("nan"))


max = _extreme("max", "max")
min = _extreme("min", "min")
amax = _extreme("amax", "max")
amin = _extreme("amin", "min")
nanmax = _extreme("nanmax", "nanmax")
nanmin = _extreme("nanmin", "nanmin")
argmax = _position("argmax")
argmin = _position("argmin")
nanargmax = _position("nanargmax")
nanargmin = _position("nanargmin")


@pure
def ptp(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    return into(out, nk.ptp(a, axis, keepdims=keepdims))


@native
def any(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    return into(out, nk.any(_masked(a, where, False), axis, keepdims=keepdims))


@native
def all(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    return into(out, nk.all(_masked(a, where, True), axis, keepdims=keepdims))


@native
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return nk.count_nonzero(a, axis, keepdims=keepdims)


def _inexact(a: ArrayLike, dtype: Any) -> Any:
    a = tensor(a)
    if dtype is None:
        dtype = a.dtype if dtypes.is_inexact(a.dtype) else dtypes.float64
    return a.astype(
        dtypes.promote(dtypes.as_dtype(dtype), complex) if dtypes.is_complex(a.dtype) else dtype, copy=False
    )


def _count(x: Any, axis: Axes, keepdims: bool, where: Any) -> Any:
    """Return how many elements are chosen, in the dtype that divides their sum."""
    if where is True:
        return math.prod(x.shape[at] for at in as_axes(axis, x.ndim))
    count = nk.count_nonzero(nk.broadcast_to(where, x.shape), axis, keepdims=keepdims)
    return count.astype(dtypes.widened(dtypes.part(x.dtype)))


def _mean(x: Any, axis: Axes, keepdims: bool, where: Any) -> Any:
    total = nk.sum(_masked(x, where, False), axis, dtypes.widened(x.dtype), keepdims=keepdims)
    return (total / _count(x, axis, keepdims, where)).astype(x.dtype, copy=False)


@native
def mean(
    a: ArrayLike, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    if where is not True:
        return into(out, _mean(_inexact(a, dtype), axis, keepdims, where), "unsafe")
    if out is None:
        return nk.mean(a, axis, dtype, keepdims=keepdims)
    return into(out, nk.mean(a, axis, accumulating(a, dtype, out), keepdims=keepdims), "unsafe")


def _present(x: Any, where: Any) -> Any:
    return x == x if where is True else (x == x) & where


@pure
def nanmean(
    a: ArrayLike, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    x = _masked(_inexact(a, accumulating(a, dtype, out)), where, math.nan)
    return into(out, nk.nanmean(x, axis, keepdims=keepdims), "unsafe")


def _spread(name: str) -> Any:
    """Return "var", "std", "nanvar" or "nanstd"."""
    plain = getattr(nk, name)

    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float = 0.0,
    ) -> Any:
        dtype = accumulating(a, dtype, out)
        if where is True and mean is None:
            x = a if dtype is None else _inexact(a, dtype)
            return into(out, plain(x, axis, correction=correction, ddof=ddof, keepdims=keepdims), "unsafe")
        x = _inexact(a, dtype)
        where = _present(x, where) if name.startswith("nan") else where
        deviation = builtins.abs(x - (_mean(x, axis, True, where) if mean is None else mean))
        squares = nk.sum(_masked(deviation * deviation, where, False), axis, keepdims=keepdims)
        freedom = _count(x, axis, keepdims, where) - (ddof or correction)
        variance = nk.where(freedom > 0, squares / freedom, squares * (math.nan if name[0] == "n" else math.inf))
        result = nk.sqrt(variance) if name.endswith("std") else variance
        return into(out, result.astype(squares.dtype)[()], "unsafe")

    return _named(name, function)


var = _spread("var")
std = _spread("std")
nanvar = _spread("nanvar")
nanstd = _spread("nanstd")


def _without_nan(a: ArrayLike, other: bool) -> Any:
    a = operand(a)
    return nk.where(a != a, other, a)


@pure
def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if out is None and initial is None and where is True:
        return nk.nansum(a, axis, dtype=dtype, keepdims=keepdims)
    return sum(_without_nan(a, False), axis, dtype, out, keepdims, initial, where)


@pure
def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return prod(_without_nan(a, True), axis, dtype, out, keepdims, initial, where)


@native
def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    return into(out, nk.cumsum(a, axis, accumulating(a, dtype, out)), "unsafe")


@pure
def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    return into(out, nk.cumprod(a, axis, accumulating(a, dtype, out)), "unsafe")


@pure
def nancumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    return cumsum(_without_nan(a, False), axis, dtype, out)


@pure
def nancumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    return cumprod(_without_nan(a, True), axis, dtype, out)


@pure
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    dtype = accumulating(x, dtype, out)
    return into(out, nk.cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial), "unsafe")


@pure
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    dtype = accumulating(x, dtype, out)
    return into(out, nk.cumulative_prod(x, axis=axis, dtype=dtype, include_initial=include_initial), "unsafe")
