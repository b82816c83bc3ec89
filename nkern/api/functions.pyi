# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from nkern.api.public import TensorLike
from nkern.runtime.tensor import Tensor

def abs(x: TensorLike, /) -> Tensor:
    """Return the absolute value, for each element."""

def acos(x: TensorLike, /) -> Tensor:
    """Return the inverse cosine, for each element."""

def acosh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic cosine, for each element."""

def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 + x2`, for each element."""

def angle(x: TensorLike, /) -> Tensor:
    """Return the angle from the positive real axis, for each element."""

def asin(x: TensorLike, /) -> Tensor:
    """Return the inverse sine, for each element."""

def asinh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic sine, for each element."""

def atan(x: TensorLike, /) -> Tensor:
    """Return the inverse tangent, for each element."""

def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the angle of the point (`x2`, `x1`), for each element."""

def atanh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic tangent, for each element."""

def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 & x2`, for each element."""

def bitwise_invert(x: TensorLike, /) -> Tensor:
    """Return `~x`, for each element."""

def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 << x2`, for each element."""

def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 | x2`, for each element."""

def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 >> x2`, for each element."""

def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 ^ x2`, for each element."""

def ceil(x: TensorLike, /) -> Tensor:
    """Return `x` rounded up, for each element."""

def clip(
    x: TensorLike,
    /,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    *,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
) -> Tensor:
    """Return `x` held between two bounds, either of which may be None. NumPy also calls them `a_min` and `a_max`."""

def conj(x: TensorLike, /) -> Tensor:
    """Return the complex conjugate, for each element."""

def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the size of `x1` with the sign of `x2`, for each element."""

def cos(x: TensorLike, /) -> Tensor:
    """Return the cosine, for each element."""

def cosh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic cosine, for each element."""

def deg2rad(x: TensorLike, /) -> Tensor:
    """Return degrees as radians."""

def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 / x2`, for each element."""

def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 == x2`, for each element."""

def erf(x: TensorLike, /) -> Tensor:
    """Return the error function, for each element."""

def exp(x: TensorLike, /) -> Tensor:
    """Return e to the power `x`, for each element."""

def expm1(x: TensorLike, /) -> Tensor:
    """Return `exp(x) - 1`, accurately near 0, for each element."""

def floor(x: TensorLike, /) -> Tensor:
    """Return `x` rounded down, for each element."""

def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 // x2`, for each element."""

def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 > x2`, for each element."""

def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 >= x2`, for each element."""

def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)`, without overflow, for each element."""

def imag(x: TensorLike, /) -> Tensor:
    """Return the imaginary parts, as a view if `x` is complex."""

def isfinite(x: TensorLike, /) -> Tensor:
    """Return where `x` is neither NaN nor infinite, for each element."""

def isinf(x: TensorLike, /) -> Tensor:
    """Return where `x` is infinite, for each element."""

def isnan(x: TensorLike, /) -> Tensor:
    """Return where `x` is NaN, for each element."""

def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 < x2`, for each element."""

def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 <= x2`, for each element."""

def log(x: TensorLike, /) -> Tensor:
    """Return the natural logarithm, for each element."""

def log10(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 10, for each element."""

def log1p(x: TensorLike, /) -> Tensor:
    """Return `log(1 + x)`, accurately near 0, for each element."""

def log2(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 2, for each element."""

def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without overflow, for each element."""

def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where both are true, for each element."""

def logical_not(x: TensorLike, /) -> Tensor:
    """Return where `x` is false, for each element."""

def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where either is true, for each element."""

def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where exactly one is true, for each element."""

def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 @ x2`, with NumPy's rules for vectors and stacks of matrices."""

def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the larger, or NaN if either is, for each element."""

def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the smaller, or NaN if either is, for each element."""

def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 * x2`, for each element."""

def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Return `x` with numbers in place of NaN and the infinities, by default zero and the dtype's limits."""

def negative(x: TensorLike, /) -> Tensor:
    """Return `-x`, for each element."""

def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the next float after `x1` in the direction of `x2`, for each element."""

def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 != x2`, for each element."""

def positive(x: TensorLike, /) -> Tensor:
    """Return `+x`, for each element."""

def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 ** x2`, for each element."""

def rad2deg(x: TensorLike, /) -> Tensor:
    """Return radians as degrees."""

def real(x: TensorLike, /) -> Tensor:
    """Return the real parts, as a view."""

def reciprocal(x: TensorLike, /) -> Tensor:
    """Return `1 / x`, for each element."""

def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 % x2`, for each element."""

def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Return the nearest number that has so many decimals, ties to even, for each element."""

def sign(x: TensorLike, /) -> Tensor:
    """Return -1, 0 or 1, or NaN for NaN, for each element."""

def signbit(x: TensorLike, /) -> Tensor:
    """Return where the sign bit of `x` is set, for each element."""

def sin(x: TensorLike, /) -> Tensor:
    """Return the sine, for each element."""

def sinh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic sine, for each element."""

def sqrt(x: TensorLike, /) -> Tensor:
    """Return the square root, for each element."""

def square(x: TensorLike, /) -> Tensor:
    """Return `x * x`, for each element."""

def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 - x2`, for each element."""

def tan(x: TensorLike, /) -> Tensor:
    """Return the tangent, for each element."""

def tanh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic tangent, for each element."""

def trunc(x: TensorLike, /) -> Tensor:
    """Return `x` rounded toward zero, for each element."""

absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
around = round
conjugate = conj
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
right_shift = bitwise_right_shift
true_divide = divide
