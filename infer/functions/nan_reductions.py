"""The reductions that pass over NaN."""

import math

from nkern.infer import dtypes
from nkern.infer.arguments import Axes
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import DTypeError
from nkern.infer.functions.arithmetic import root_of_squares, squared_size
from nkern.infer.functions.reductions import count_nonzero, extreme, inexact, position, prod, reduce, sum_
from nkern.infer.functions.registry import RunTimeFloat, function
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import Operand, astype, checked, where, widen


def count_present(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    """Return how many elements are not NaN."""
    return count_nonzero(x == x, axis, keepdims=keepdims)


@function
def nansum(x: Value, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """Return the sum of what is not NaN.

    >>> float(nk.nansum(nk.asarray([1.0, nk.nan, 2.0])))
    3.0
    """
    return sum_(where(x != x, False, x), axis, dtype, keepdims=keepdims)


@function
def nanprod(x: Value, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """Return the product of what is not NaN."""
    return prod(where(x != x, True, x), axis, dtype, keepdims=keepdims)


@function
def nanmax(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the maximum of what is not NaN, or NaN if all is."""
    return _extreme(x, "max", axis, keepdims)


@function
def nanmin(x: Value, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the minimum of what is not NaN, or NaN if all is."""
    return _extreme(x, "min", axis, keepdims)


def _extreme(x: Value, kind: str, axis: Axes, keepdims: bool) -> Value:
    if not dtypes.is_float(x.dtype):
        return extreme(x, kind, axis, keepdims)
    result = extreme(where(x != x, dtypes.identity(kind, x.dtype), x), kind, axis, keepdims)
    return where(reduce(x == x, "max", axis, keepdims), result, math.nan)


@function
def nanargmax(x: Value, /, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Return the first position of `nanmax`. A line that is all NaN raises."""
    return _position(x, "max", axis, keepdims)


@function
def nanargmin(x: Value, /, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Return the first position of `nanmin`. A line that is all NaN raises."""
    return _position(x, "min", axis, keepdims)


def _position(x: Value, kind: str, axis: int | None, keepdims: bool) -> Value:
    found = position(x == _extreme(x, kind, axis, True), "max", axis, keepdims)
    return checked(found, reduce(x == x, "max", axis, keepdims), "nan", "a line holds nothing but NaN.")


@function
def nanmean(x: Value, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """Return the mean of what is not NaN."""
    x = _as_inexact(x, dtype)
    wide = widen(x)
    count = astype(count_present(x, axis, keepdims), dtypes.part(wide.dtype))
    return astype(_per(nansum(wide, axis, keepdims=keepdims), count), x.dtype)


def _as_inexact(x: Value, dtype: DTypeLike | None) -> Value:
    if dtype is None:
        return inexact(x)
    if dtypes.kind(dtypes.as_dtype(dtype)) not in "fc":
        raise DTypeError(f"{dtypes.as_dtype(dtype)} has no NaN to pass over.", "Pass a floating-point dtype.")
    return astype(x, dtype)


def _per(total: Value, count: Value) -> Value:
    """Return the quotient, or NaN where the count is not positive. Such a line has gradient 0."""
    return where(count > 0, total / where(count > 0, count, 1), math.nan)


@function
def nanvar(
    x: Value,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    correction: RunTimeFloat = 0.0,
    ddof: RunTimeFloat = 0,
    keepdims: bool = False,
) -> Value:
    """Return `var` of what is not NaN."""
    x = _as_inexact(x, dtype)
    return astype(_variance(x, axis, correction + ddof, keepdims), dtypes.part(x.dtype))


@function
def nanstd(
    x: Value,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    correction: RunTimeFloat = 0.0,
    ddof: RunTimeFloat = 0,
    keepdims: bool = False,
) -> Value:
    """Return `std` of what is not NaN."""
    x = _as_inexact(x, dtype)
    variance = _variance(x, axis, correction + ddof, keepdims)
    return astype(root_of_squares(variance), dtypes.part(x.dtype))


def _variance(x: Value, axis: Axes, correction: Operand, keepdims: bool) -> Value:
    wide = widen(x)
    deviation = where(x != x, 0, wide - nanmean(wide, axis, keepdims=True))
    squares = reduce(squared_size(deviation), "sum", axis, keepdims)
    freedom = astype(count_present(x, axis, keepdims) - correction, squares.dtype)
    return _per(squares, freedom)
