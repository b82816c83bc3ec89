"""The public functions of each element, with NumPy's promotion. Python scalars and run-time numbers mix in."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, DTypeError, ShapeError
from nkern.infer.functions.marks import takes
from nkern.infer.functions.registry import Composite, Declaration, RunTimeFloat, declaration_of, function
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import is_wide
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.primitives import calls, elementwise, promotion, scalar_ops
from nkern.infer.primitives.elementwise import Operand, astype, imag, joined, real, type_of, where, widen
from nkern.infer.primitives.movement import broadcast_to

SIMPLE_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
# The declarations of the functions that act as NumPy's ufuncs do, by name.
ELEMENTWISE: dict[str, Declaration] = {}

_Function = TypeVar("_Function", bound=Composite)


def _elementwise(*aliases: str) -> Callable[[_Function], _Function]:
    """Declare a public function, as `function` does, and add it to `ELEMENTWISE`."""

    def declare(body: _Function) -> _Function:
        declaration = declaration_of(function(aliases=aliases)(body))
        ELEMENTWISE[declaration.name] = declaration
        return body

    return declare


def _declare_scalar_op(op: elementwise.ScalarFunction) -> None:
    def unary(x: Value, /) -> Value:
        return op(x)

    def binary(x1: Operand, x2: Operand, /) -> Value:
        return op(x1, x2)

    body: Composite = unary if op.arity == 1 else binary
    body.__name__ = op.name
    body.__doc__ = f"Return {op.summary}, for each element."
    _elementwise(*op.aliases)(body)


for _op in SCALAR_OPS.values():
    if isinstance(_op, elementwise.ScalarFunction) and _op.summary:
        _declare_scalar_op(_op)


def own_dtype(x: Operand) -> DType:
    """Return the dtype of the array that NumPy would make of an operand alone."""
    return dtypes.uint64 if is_wide(x) else dtypes.promote(type_of(x))


def accumulator(dtype: DType) -> DType:
    """Return the type of a sum or product: 64 bits for integers and bools."""
    if dtypes.is_inexact(dtype):
        return dtype
    return dtypes.uint64 if dtypes.kind(dtype) == "u" else dtypes.int64


@_elementwise()
def positive(x: Value, /) -> Value:
    """Return `+x`, for each element."""
    return x


@_elementwise()
def square(x: Value, /) -> Value:
    """Return `x * x`, for each element."""
    return simple_power(x, 2, int)


@_elementwise()
def reciprocal(x: Value, /) -> Value:
    """Return `1 / x`, for each element."""
    return 1 / x


def simple_power(x: Value, exponent: float, exponent_type: type) -> Value:
    """Return `x` to one of `SIMPLE_POWERS`, by products and square roots."""
    dtype = dtypes.promote(x.dtype, exponent_type)
    if not dtypes.is_inexact(dtype):
        promotion.non_negative(exponent, dtype)
    if x.dtype == dtypes.bool_ and exponent == 2 and exponent_type is int:
        return astype(x, dtypes.int8)
    result = base = widen(astype(x, dtype))
    if exponent == -0.5 and dtypes.is_float(dtype):
        # NumPy takes this one for a general power, which ignores the signs of zero and infinity.
        base = where(base == -math.inf, math.inf, base + 0.0)
    if abs(exponent) == 0.5:
        result = scalar_ops.sqrt(base)
    if exponent < 0:
        result = base = 1 / result
    for _ in range(int(abs(exponent)) - 1):
        result = result * base
    return astype(result, dtype)


def root_of_squares(squares: Value) -> Value:
    """Return the square root of a sum of squares. Like `abs`, it has gradient 0 at 0."""
    root = scalar_ops.sqrt(squares)
    return squares.graph.derive(root, lambda g, y, _: [elementwise.divide_or_zero(g, y + y)], [squares])


def logistic(x: Value) -> Value:
    """Return `1 / (1 + exp(-x))`."""
    result = 1 / (1 + scalar_ops.exp(-x))
    # An exponential that overflows gives the right limit, zero, but would make the primitives' gradient NaN.
    return x.graph.derive(result, lambda g, y, _: [g * (y * (1 - y))], [x])


@_elementwise()
def logaddexp(x1: Operand, x2: Operand, /) -> Value:
    """Return `log(exp(x1) + exp(x2))`, without overflow, for each element."""
    dtype = promotion.float_type(x1, x2)
    a, b = map(widen, elementwise.as_values(dtype, x1, x2))
    # Equal infinities have no difference, so they count as any equal pair does.
    gap = where(a == b, 0, a - b)
    result = scalar_ops.maximum(a, b) + scalar_ops.log1p(scalar_ops.exp(-abs(gap)))

    def pull(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
        gap = where(isinf(a) & (a == b), 0, a - b)
        return [g * logistic(x) for x in (gap, -gap)]

    return astype(calls.derived(result, pull, [broadcast_to(x, result.shape) for x in (a, b)]), dtype)


@_elementwise("around")
def round_(x: Value, /, decimals: int = 0) -> Value:
    """Return the nearest number that has so many decimals, ties to even, for each element."""
    decimals = max(min(as_int(decimals, "decimals"), 308), -308)
    if decimals == 0 or (decimals > 0 and not dtypes.is_inexact(x.dtype)):
        return scalar_ops.round(x)
    # As in NumPy, it is scaled, rounded and scaled back.
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return astype(scalar_ops.round(widen(x) * scale) / scale, x.dtype)
    return astype(scalar_ops.round(widen(x) / scale) * scale, x.dtype)


@_elementwise()
def clip(
    x: Value,
    /,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
) -> Value:
    """Return `x` held between two bounds, either of which may be None. NumPy also calls them `a_min` and `a_max`.

    >>> nk.clip(nk.arange(5), 1, 3).tolist()
    [1, 1, 2, 3, 3]
    """
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise ArgumentError("it was given one bound twice.", "Pass min= and max=, or a_min= and a_max=.")
    return _between(x, a_min if min is None else min, a_max if max is None else max)


def _between(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = astype(x, promotion.common_type(x, *(bound for bound in (low, high) if bound is not None)))
    for op, bound, limit in ((scalar_ops.maximum, low, max), (scalar_ops.minimum, high, min)):
        if bound is None:
            continue
        if type_of(bound) is int and x.dtype in dtypes.INTEGERS:
            # A bound beyond the dtype's range holds nothing back.
            bound = x.graph.tape.apply(limit, bound, dtypes.identity(limit.__name__, x.dtype))
        x = op(x, bound)
    return x


@_elementwise()
def sign(x: Value, /) -> Value:
    """Return -1, 0 or 1, or NaN for NaN, for each element."""
    if not dtypes.is_complex(x.dtype):
        below = 0 if dtypes.kind(x.dtype) == "u" else -1
        return where(x > 0, 1, where(x < 0, below, abs(x)))
    # As in NumPy, a number that has one infinite part points along that part's axis.
    parts = [real(x), imag(x)]
    is_far = isinf(parts[0]) ^ isinf(parts[1])
    axial = joined(*(where(isinf(part), sign(part), 0) for part in parts))
    direction = where(x == 0, 0, x / where(x == 0, 1, abs(x)))
    return where(is_far & (x == x), axial, direction)


@_elementwise()
def signbit(x: Value, /) -> Value:
    """Return where the sign bit of `x` is set, for each element."""
    return scalar_ops.copysign(1, x) < 0


@_elementwise()
def isnan(x: Value, /) -> Value:
    """Return where `x` is NaN, for each element."""
    return x != x


@_elementwise()
def isinf(x: Value, /) -> Value:
    """Return where `x` is infinite, for each element."""
    if dtypes.is_complex(x.dtype):
        return isinf(real(x)) | isinf(imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) == math.inf


@_elementwise()
def isfinite(x: Value, /) -> Value:
    """Return where `x` is neither NaN nor infinite, for each element."""
    if dtypes.is_complex(x.dtype):
        return isfinite(real(x)) & isfinite(imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) < math.inf


@function
def nan_to_num(
    x: Value, /, *, nan: RunTimeFloat = 0.0, posinf: RunTimeFloat | None = None, neginf: RunTimeFloat | None = None
) -> Value:
    """Return `x` with numbers in place of NaN and the infinities, by default zero and the dtype's limits."""
    if dtypes.is_complex(x.dtype):
        return joined(*(nan_to_num(part(x), nan=nan, posinf=posinf, neginf=neginf) for part in (real, imag)))
    if not dtypes.is_float(x.dtype):
        return x
    limit = float(dtypes.limits(x.dtype).max)
    high = limit if posinf is None else posinf
    low = -limit if neginf is None else neginf
    return astype(where(x != x, nan, where(x == math.inf, high, where(x == -math.inf, low, x))), x.dtype)


@_elementwise()
def deg2rad(x: Value, /) -> Value:
    """Return degrees as radians."""
    return _rescaled(x, math.pi / 180)


@_elementwise()
def rad2deg(x: Value, /) -> Value:
    """Return radians as degrees."""
    return _rescaled(x, 180 / math.pi)


def _rescaled(x: Value, factor: float) -> Value:
    x = astype(x, dtypes.floating(x.dtype))
    return astype(widen(x) * factor, x.dtype)


@function
def isclose(
    a: Value, b: Value, /, rtol: RunTimeFloat = 1e-5, atol: RunTimeFloat = 1e-8, equal_nan: bool = False
) -> Value:
    """Return where `abs(a - b) <= atol + rtol * abs(b)`."""
    b = widen(b if dtypes.is_inexact(b.dtype) else astype(b, dtypes.float64))
    close: Value = ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@_elementwise()
def logical_not(x: Value, /) -> Value:
    """Return where `x` is false, for each element."""
    return scalar_ops.bitwise_invert.apply(dtypes.bool_, x)


@_elementwise()
def logical_and(x1: Operand, x2: Operand, /) -> Value:
    """Return where both are true, for each element."""
    return scalar_ops.bitwise_and.apply(dtypes.bool_, x1, x2)


@_elementwise()
def logical_or(x1: Operand, x2: Operand, /) -> Value:
    """Return where either is true, for each element."""
    return scalar_ops.bitwise_or.apply(dtypes.bool_, x1, x2)


@_elementwise()
def logical_xor(x1: Operand, x2: Operand, /) -> Value:
    """Return where exactly one is true, for each element."""
    return scalar_ops.bitwise_xor.apply(dtypes.bool_, x1, x2)


@_elementwise()
def real_(x: Value, /) -> Value:
    """Return the real parts, as a view."""
    return real(x)


@_elementwise()
def imag_(x: Value, /) -> Value:
    """Return the imaginary parts, as a view if `x` is complex."""
    return imag(x)


@_elementwise("conjugate")
def conj_(x: Value, /) -> Value:
    """Return the complex conjugate, for each element."""
    return elementwise.conj(x)


@_elementwise()
def angle(x: Value, /) -> Value:
    """Return the angle from the positive real axis, for each element."""
    result = scalar_ops.atan2(imag(x), real(x))
    # That of a real number is 0 or pi, and has no gradient.
    return result if dtypes.is_complex(x.dtype) else x.graph.stopped(result)


def squared_size(z: Value) -> Value:
    """Return `abs(z) ** 2`."""
    if not dtypes.is_complex(z.dtype):
        return z * z
    x, y = real(z), imag(z)
    return x * x + y * y


@takes(scalars=(1,))
def in_place(x: Value, other: Operand, function: Callable[[Value, Any], Value]) -> Value:
    """Return what `x` becomes under an operator such as `+=`: it keeps its shape, dtype and splits."""
    result = function(x, other)
    if result.shape != x.shape:
        raise ShapeError(f"the result, of shape {result.shape}, does not fit the left operand.", "Write x = x + y.")
    order = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4}
    if order[dtypes.kind(result.dtype)] > order[dtypes.kind(x.dtype)]:
        raise DTypeError(f"the result, of {result.dtype}, does not fit the left operand.", "Write x = x + y.")
    return laid_out_as(astype(result, x.dtype), x)
