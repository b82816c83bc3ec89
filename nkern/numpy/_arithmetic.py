"""The ufuncs that `nk` lacks, as functions of values."""

import math

from nkern.infer import dtypes
from nkern.infer.arguments import broadcast_shapes
from nkern.infer.errors import DTypeError, UnsupportedError
from nkern.infer.functions import arithmetic, products
from nkern.infer.functions.marks import takes
from nkern.infer.functions.shapes import expand_dims, squeeze
from nkern.infer.ir.graph import Value
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.primitives import calls, promotion, scalar_ops
from nkern.infer.primitives.elementwise import Operand, as_value, as_values, astype, conj, first_value, where, widen
from nkern.infer.primitives.scalar_ops import copysign
from nkern.infer.transforms.gradients import as_if

_binary = takes(scalars=(0, 1))


def _real(x: Value) -> Value:
    """Return integers as floats, and refuse complex numbers."""
    dtypes.check_ordered(x.dtype, fix="Pass real numbers.")
    return astype(x, dtypes.floating(x.dtype))


def fabs(x: Value) -> Value:
    return abs(_real(x))


def rint(x: Value) -> Value:
    return scalar_ops.round(astype(x, dtypes.floating(x.dtype)))


def reciprocal(x: Value) -> Value:
    if dtypes.is_inexact(x.dtype):
        return 1 / x
    x = astype(x, dtypes.promote(x.dtype, dtypes.int8) if x.dtype == dtypes.bool_ else x.dtype)
    return where(abs(x) == 1, x, 0)


def conjugate(x: Value) -> Value:
    return astype(x, dtypes.int8) if x.dtype == dtypes.bool_ else conj(x)


def exp2(x: Value) -> Value:
    return scalar_ops.pow(2, astype(x, dtypes.floating(x.dtype)))


def cbrt(x: Value) -> Value:
    """A third is no float, so a step of Newton's method follows the power."""
    x = _real(x)
    size = abs(astype(x, dtypes.float64))
    rough = scalar_ops.pow(size, 1 / 3)
    root = where((size > 0) & (size < math.inf), rough - (rough - size / (rough * rough)) / 3, size)
    return calls.derived(copysign(astype(root, x.dtype), x), lambda g, y, x: [g / (3 * y * y)], [x])


@_binary
def float_power(a: Operand, b: Operand) -> Value:
    return scalar_ops.pow(*as_values(dtypes.promote(promotion.common_type(a, b), dtypes.float64), a, b))


@_binary
def fmax(a: Operand, b: Operand) -> Value:
    x, y = as_values(promotion.common_type(a, b), a, b)
    return where(y != y, x, where(x != x, y, scalar_ops.maximum(x, y)))


@_binary
def fmin(a: Operand, b: Operand) -> Value:
    x, y = as_values(promotion.common_type(a, b), a, b)
    return where(y != y, x, where(x != x, y, scalar_ops.minimum(x, y)))


@_binary
def fmod(a: Operand, b: Operand) -> Value:
    """The remainder has the sign of the dividend."""
    x, y = as_values(promotion.common_type(a, b), a, b)
    if dtypes.is_float(x.dtype):
        return copysign(abs(x) % abs(y), x)
    floored = x % y
    return where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


@_binary
def divmod(a: Operand, b: Operand) -> tuple[Value, Value]:
    return scalar_ops.floor_divide(a, b), scalar_ops.remainder(a, b)


def modf(x: Value) -> tuple[Value, Value]:
    x = _real(x)
    whole = scalar_ops.trunc(x)
    fraction = where(arithmetic.isinf(x), 0, x - whole)
    return as_if(copysign(fraction, x), lambda x: x, x), whole


@_binary
def heaviside(a: Operand, b: Operand) -> Value:
    x, at_zero = as_values(promotion.float_type(a, b), a, b)
    return where(x != x, math.nan, where(x == 0, at_zero, astype(x > 0, x.dtype)))


@_binary
def logaddexp2(a: Operand, b: Operand) -> Value:
    dtype = promotion.float_type(a, b)
    x, y = map(widen, as_values(dtype, a, b))
    # Equal infinities have no difference.
    gap = where(x == y, 0, abs(x - y))
    return astype(scalar_ops.maximum(x, y) + scalar_ops.log1p(exp2(-gap)) / math.log(2), dtype)


def spacing(x: Value) -> Value:
    x = _real(x)
    # For float16 alone, NumPy steps upwards from a negative number.
    is_downwards = (x < 0) & (x.dtype != dtypes.float16)
    beyond = astype(where(is_downwards, -math.inf, math.inf), x.dtype)
    return where(arithmetic.isinf(x), math.nan, scalar_ops.nextafter(x, beyond) - x)


def _power_of_two(exponent: Value) -> Value:
    """Return it exactly, in float64, for an exponent from -1022 to 1023."""
    result = as_value(1, dtypes.float64, exponent)
    for bit in range(10):
        result = where(abs(exponent) & (1 << bit) != 0, result * 2.0 ** (1 << bit), result)
    return where(exponent < 0, 1 / result, result)


def _scaled(x: Value, exponent: Value) -> Value:
    """Three factors span the floats. The most extreme comes last, so that a subnormal result is rounded once."""
    exponent = arithmetic.clip(exponent, -2200, 2200)
    last = arithmetic.clip(exponent, -1022, 1023)
    middle = arithmetic.clip(exponent - last, -1022, 1023)
    return x * _power_of_two(exponent - last - middle) * _power_of_two(middle) * _power_of_two(last)


@_binary
def ldexp(a: Operand, b: Operand) -> Value:
    if dtypes.is_inexact(arithmetic.own_dtype(b)):
        raise DTypeError("an exponent must be an integer.")
    beside = first_value(a, b)
    x = _real(as_value(a, arithmetic.own_dtype(a), beside))
    return astype(_scaled(astype(x, dtypes.float64), as_value(b, dtypes.int64, beside)), x.dtype)


def frexp(x: Value) -> tuple[Value, Value]:
    x = _real(x)
    wide = astype(x, dtypes.float64)
    is_regular = arithmetic.isfinite(wide) & (wide != 0)
    guess = astype(scalar_ops.floor(scalar_ops.log2(where(is_regular, abs(wide), 0.5))), dtypes.int64) + 1
    # The logarithm may have been rounded across an integer.
    size = abs(_scaled(wide, -guess))
    exponent = where(is_regular, where(size >= 1, guess + 1, where(size < 0.5, guess - 1, guess)), 0)
    return astype(_scaled(wide, -exponent), x.dtype), astype(exponent, dtypes.int32)


def bitwise_count(x: Value) -> Value:
    """Neighbouring fields are added, from single bits up to bytes, whose sum a product gathers in the top one."""
    if dtypes.is_inexact(x.dtype):
        raise DTypeError(f"{x.dtype} has no bits to count.")
    bits = astype(abs(astype(x, dtypes.int64)) if dtypes.kind(x.dtype) == "i" else x, dtypes.uint64)
    for width, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        bits = (bits & mask) + ((bits >> width) & mask)
    return astype((bits * 0x0101010101010101) >> 56, dtypes.uint8)


def _by_routine(name: str, a: Operand, b: Operand) -> Value:
    """Euclid's loop has no fixed length, so NumPy runs it on each shard."""
    dtype = promotion.common_type(a, b)
    if dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{name} is not defined for {dtype}.", "Pass integers.")
    x, y = as_values(dtype, a, b)
    if x.placement.device != "cpu":
        raise UnsupportedError(f"{name} has no kernel for a GPU.", 'Move its operands with .to("cpu").')
    result = (broadcast_shapes(x.shape, y.shape), dtype)
    return calls.call(SpecialRoutine.MAP, "..., ... -> ...", [x, y], [result], function=name)[0]


@_binary
def gcd(a: Operand, b: Operand) -> Value:
    return _by_routine("gcd", a, b)


@_binary
def lcm(a: Operand, b: Operand) -> Value:
    return _by_routine("lcm", a, b)


def matvec(matrix: Value, vector: Value) -> Value:
    return squeeze(products.matmul(matrix, expand_dims(vector, -1)), -1)


def vecmat(vector: Value, matrix: Value) -> Value:
    return squeeze(products.matmul(expand_dims(conj(vector), -2), matrix), -2)
