"""Functions of each element. Tensors, NumPy arrays and Python scalars mix, broadcast and promote as in NumPy 2."""

from collections.abc import Callable
from typing import Any, overload

from nkern.api.creation import Where, asarray
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import arithmetic
from nkern.infer.primitives import elementwise
from nkern.runtime import selecting, view_functions, views
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor


def _unary(name: str, result: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return call(name, arithmetic.UNARY[name], (x,))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {result}, for each element."
    return function


def _binary(name: str, result: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        if elementwise.is_scalar(x1) and elementwise.is_scalar(x2):
            x1 = asarray(x1)
        return call(name, arithmetic.BINARY[name], (x1, x2))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {result}, for each element."
    return function


abs = _unary("abs", "the absolute value")
negative = _unary("negative", "`-x`")
positive = _unary("positive", "`+x`")
sign = _unary("sign", "-1, 0 or 1, or NaN for NaN")
square = _unary("square", "`x * x`")
reciprocal = _unary("reciprocal", "`1 / x`")
sqrt = _unary("sqrt", "the square root")
exp = _unary("exp", "e to the power `x`")
expm1 = _unary("expm1", "`exp(x) - 1`, accurately near 0")
log = _unary("log", "the natural logarithm")
log1p = _unary("log1p", "`log(1 + x)`, accurately near 0")
tanh = _unary("tanh", "the hyperbolic tangent")
erf = _unary("erf", "the error function")
sin = _unary("sin", "the sine")
cos = _unary("cos", "the cosine")
tan = _unary("tan", "the tangent")
asin = _unary("asin", "the inverse sine")
acos = _unary("acos", "the inverse cosine")
atan = _unary("atan", "the inverse tangent")
sinh = _unary("sinh", "the hyperbolic sine")
cosh = _unary("cosh", "the hyperbolic cosine")
asinh = _unary("asinh", "the inverse hyperbolic sine")
acosh = _unary("acosh", "the inverse hyperbolic cosine")
atanh = _unary("atanh", "the inverse hyperbolic tangent")
log2 = _unary("log2", "the logarithm to base 2")
log10 = _unary("log10", "the logarithm to base 10")
floor = _unary("floor", "`x` rounded down")
ceil = _unary("ceil", "`x` rounded up")
trunc = _unary("trunc", "`x` rounded toward zero")
isnan = _unary("isnan", "where `x` is NaN")
isinf = _unary("isinf", "where `x` is infinite")
isfinite = _unary("isfinite", "where `x` is neither NaN nor infinite")
signbit = _unary("signbit", "where the sign bit of `x` is set")
conj = _unary("conj", "the complex conjugate")
angle = _unary("angle", "the angle from the positive real axis")
logical_not = _unary("logical_not", "where `x` is false")
bitwise_invert = _unary("bitwise_invert", "`~x`")

add = _binary("add", "`x1 + x2`")
subtract = _binary("subtract", "`x1 - x2`")
multiply = _binary("multiply", "`x1 * x2`")
divide = _binary("divide", "`x1 / x2`")
floor_divide = _binary("floor_divide", "`x1 // x2`")
remainder = _binary("remainder", "`x1 % x2`")
pow = _binary("pow", "`x1 ** x2`")
atan2 = _binary("atan2", "the angle of the point (`x2`, `x1`)")
hypot = _binary("hypot", "`sqrt(x1**2 + x2**2)`, without overflow")
nextafter = _binary("nextafter", "the next float after `x1` in the direction of `x2`")
copysign = _binary("copysign", "the size of `x1` with the sign of `x2`")
logaddexp = _binary("logaddexp", "`log(exp(x1) + exp(x2))`, without overflow")
maximum = _binary("maximum", "the larger, or NaN if either is")
minimum = _binary("minimum", "the smaller, or NaN if either is")
equal = _binary("equal", "`x1 == x2`")
not_equal = _binary("not_equal", "`x1 != x2`")
less = _binary("less", "`x1 < x2`")
less_equal = _binary("less_equal", "`x1 <= x2`")
greater = _binary("greater", "`x1 > x2`")
greater_equal = _binary("greater_equal", "`x1 >= x2`")
logical_and = _binary("logical_and", "where both are true")
logical_or = _binary("logical_or", "where either is true")
logical_xor = _binary("logical_xor", "where exactly one is true")
bitwise_and = _binary("bitwise_and", "`x1 & x2`")
bitwise_or = _binary("bitwise_or", "`x1 | x2`")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`")


def real(x: Any, /) -> Tensor:
    """Return the real parts, as a view."""
    return view_functions.part("real", x)


def imag(x: Any, /) -> Tensor:
    """Return the imaginary parts, as a view if `x` is complex."""
    return view_functions.part("imag", x)


def round(x: Any, /, decimals: int = 0) -> Tensor:
    """Return the nearest number that has so many decimals, ties to even, for each element."""
    return call("round", arithmetic.rounded, (x,), decimals)


@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """Return `x1` where `condition` is true, and `x2` elsewhere. With neither, it is `nonzero`."""
    if x1 is None and x2 is None:
        return selecting.nonzero(condition)
    return views.as_array(call("where", elementwise.where, (condition, x1, x2)))


def clip(x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    """Return `x` held between two bounds, either of which may be None. NumPy also calls them `a_min` and `a_max`."""
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise ArgumentError("clip was given one bound twice.", "Pass min= and max=, or a_min= and a_max=.")
    return call("clip", arithmetic.clip, (x, a_min if min is None else min, a_max if max is None else max))


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Where = None) -> Tensor:
    """Return `x` converted to `dtype`. With `copy=False`, a tensor that already has it is returned itself."""
    if device is not None and device is not getattr(x, "placement", None):
        return asarray(x, dtype, device=device)
    if not copy and isinstance(x, Tensor) and x.dtype == dtype:
        return x
    return views.of_kind(call("astype", elementwise.astype, (x,), dtype), x)
