"""The scalar ops. From each declaration come its public function, its operator, its gradient and its NumPy form.

Its code is in `backends/llvm/scalar_ops.py` for a CPU, and in `backends/cuda/generator/expressions.py` for a GPU. A
declaration gives the op's name, arity, kinds of dtype, NumPy form, summary, promotion and gradient rules. In a rule,
`g` is the gradient of the result `y`, and the operands follow.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.ir.graph import Value
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.primitives import elementwise, promotion, sampling
from nkern.infer.primitives.calls import derived, holomorphic
from nkern.infer.primitives.elementwise import GradientRule, Operand, ScalarFunction, astype, imag, joined, real, where
from nkern.infer.primitives.promotion import common, floating, numeric

# Arithmetic


def _linear(name: str, kinds: str, summary: str, *gradients: GradientRule) -> ScalarFunction:
    return ScalarFunction(
        name, len(gradients), kinds, getattr(np, name), summary, common, gradients, is_linear=True, is_exact=True
    )


add = _linear("add", "biufc", "`x1 + x2`", lambda g, *_: g, lambda g, *_: g)
subtract = _linear("subtract", "iufc", "`x1 - x2`", lambda g, *_: g, lambda g, *_: -g)
negative = _linear("negative", "iufc", "`-x`", lambda g, *_: -g)


def _complex_product(op: ScalarFunction, a: Value, b: Value) -> Value:
    x, y, u, v = real(a), imag(a), real(b), imag(b)
    return joined(x * u - y * v, x * v + y * u)


multiply = ScalarFunction(
    "multiply",
    2,
    "biuf",
    np.multiply,
    summary="`x1 * x2`",
    promotion=promotion.product,
    gradients=[lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    complex_form=_complex_product,
    is_scaling=True,
    is_exact=True,
)
divide = ScalarFunction(
    "divide",
    2,
    "f",
    np.divide,
    summary="`x1 / x2`",
    aliases=["true_divide"],
    promotion=promotion.quotient,
    gradients=[lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b],
    complex_form=holomorphic,
    is_scaling=True,
    is_exact=True,
    cost=6,
)
floor_divide = ScalarFunction("floor_divide", 2, "iuf", np.floor_divide, "`x1 // x2`", numeric, [None, None], cost=45)
_THROUGH_REMAINDER = (lambda g, *_: g, lambda g, y, a, b: -g * floor_divide(a, b))
remainder = ScalarFunction(
    "remainder", 2, "iuf", np.remainder, "`x1 % x2`", numeric, _THROUGH_REMAINDER, aliases=["mod"], cost=30
)


def _numpy_power(base: Array, exponent: Array) -> Array:
    """A check has reported any negative integer exponent. NumPy would raise for it, on this rank alone."""
    result: Array = np.power(base, np.maximum(exponent, 0) if exponent.dtype.kind == "i" else exponent)
    return result


def _base_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    """`a ** 0` is constant even where `1 / a` is not finite. Elsewhere the formula stays, for its derivative in b."""
    has_reciprocal = abs(a) >= float(dtypes.limits(dtypes.part(a.dtype)).tiny)
    return g * b * pow(a, where((b == 0) & ~has_reciprocal, 0, b - 1))


def _exponent_gradient(g: Value, y: Value, a: Value, b: Value) -> Value:
    """`0 ** b` is constant for a positive b. As in PyTorch, it counts as that for 0 too."""
    return g * y * log(where((a == 0) & (real(b) >= 0), 1, a))


pow = ScalarFunction(
    "pow",
    2,
    "iuf",
    _numpy_power,
    summary="`x1 ** x2`",
    aliases=["power"],
    promotion=promotion.power,
    gradients=[_base_gradient, _exponent_gradient],
    complex_form=holomorphic,
    cost=55,
)

# Signs and sizes


def _direction(x: Value) -> Value:
    """Return the sign, which as in PyTorch is 0 for NaN. So a NaN that is masked out later spoils no gradient."""
    return astype(x > 0, x.dtype) - astype(x < 0, x.dtype)


abs = ScalarFunction(
    "abs",
    1,
    "biuf",
    np.abs,
    summary="the absolute value",
    aliases=["absolute"],
    gradients=[lambda g, y, x: g * _direction(x)],
    complex_form=lambda op, z: hypot(real(z), imag(z)),
    is_exact=True,
)


def _of_two_floats(
    name: str, summary: str, *gradients: GradientRule | None, cost: float = 1, aliases: Sequence[str] = ()
) -> ScalarFunction:
    return ScalarFunction(name, 2, "f", getattr(np, name), summary, floating, gradients, aliases=aliases, cost=cost)


def _over_square(a: Value, b: Value) -> Value:
    """Return `a / (a**2 + b**2)`, without overflow. As in PyTorch it is 0 at the origin."""
    size = hypot(a, b)
    return elementwise.divide_or_zero(elementwise.divide_or_zero(a, size), size)


copysign = _of_two_floats(
    "copysign", "the size of `x1` with the sign of `x2`", lambda g, y, a, b: g * _direction(a) * _direction(y), None
)
# As for `abs`, the gradient at zero is zero.
hypot: ScalarFunction = _of_two_floats(
    "hypot",
    "`sqrt(x1**2 + x2**2)`, without overflow",
    lambda g, y, a, b: g * elementwise.divide_or_zero(a, y),
    lambda g, y, a, b: g * elementwise.divide_or_zero(b, y),
    cost=30,
)
atan2 = _of_two_floats(
    "atan2",
    "the angle of the point (`x2`, `x1`)",
    lambda g, y, a, b: g * _over_square(b, a),
    lambda g, y, a, b: -g * _over_square(a, b),
    cost=30,
    aliases=["arctan2"],
)


def _next_after(op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """Half types are computed in float32, whose own step would round away. Their step is the nearest to `step`."""
    dtype = promotion.float_type(a, b)
    if not dtypes.is_half(dtype):
        return op.apply(dtype, a, b)
    x, y = map(elementwise.widen, elementwise.as_values(dtype, a, b))
    limits = dtypes.limits(dtype)
    step = maximum(abs(x) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal))
    moved = where(abs(x) == math.inf, float(limits.max), x + where(x < y, step, -step))
    signed = where(x == 0, moved, copysign(moved, x))
    return astype(where((x == y) | (y != y), y, signed), dtype)


_NEXT_FLOAT = "the next float after `x1` in the direction of `x2`"
nextafter = ScalarFunction(
    "nextafter", 2, "f", np.nextafter, _NEXT_FLOAT, _next_after, [lambda g, *_: g, None], cost=12
)


def _share(g: Value, larger: Value, smaller: Value) -> Value:
    """A tie gives each side half."""
    return where(larger == smaller, g * 0.5, where(larger < smaller, 0, g))


def _extreme(name: str, which: str, *gradients: GradientRule) -> ScalarFunction:
    summary = f"the {which}, or NaN if either is"
    return ScalarFunction(name, 2, "biuf", getattr(np, name), summary, common, gradients, cost=3)


maximum = _extreme("maximum", "larger", lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a))
minimum = _extreme("minimum", "smaller", lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b))

# Rounding


def _rounding(name: str, summary: str = "", complex_form: Callable[..., Value] | None = None) -> ScalarFunction:
    reference = getattr(np, name)
    return ScalarFunction(name, 1, "f", reference, summary, promotion.rounding, [None], complex_form=complex_form)


floor = _rounding("floor", "`x` rounded down")
ceil = _rounding("ceil", "`x` rounded up")
trunc = _rounding("trunc", "`x` rounded toward zero")
round = _rounding("round", complex_form=lambda op, z: joined(op(real(z)), op(imag(z))))

# Roots and transcendental functions


def _elementary(name: str, summary: str, gradient: GradientRule, cost: float, **traits: Any) -> ScalarFunction:
    ufunc = getattr(np, name)
    traits.setdefault("complex_form", holomorphic)
    # NumPy's older name, such as arcsin, is an alias.
    aliases = [] if ufunc.__name__ == name else [ufunc.__name__]
    return ScalarFunction(name, 1, "f", ufunc, summary, floating, [gradient], aliases=aliases, cost=cost, **traits)


def _complex_exp(op: ScalarFunction, z: Value) -> Value:
    """On a CPU, Euler's formula fuses and is vectorised, as NumPy's routine is not."""
    if z.placement.device != "cpu":
        return holomorphic(op, z)
    x, y = real(z), imag(z)
    # Where exp(x) overflows a part may not, so it is applied in two halves.
    is_large = x > math.log(np.finfo(x.dtype).max) - 1
    first = exp(where(is_large, x / 2, x))
    second = where(is_large, first, 1)
    # With an infinite x, the standard ignores an angle that is not finite, but for the imaginary part at +inf.
    has_angle = abs(y) < math.inf
    cosine = where(has_angle | (abs(x) < math.inf), cos(y), 1)
    sine = where(has_angle | (x > -math.inf), sin(y), 0)
    result = joined(first * cosine * second, where(y == 0, y, first * sine * second))
    return derived(result, lambda g, power, _: [g * elementwise.conj(power)], [z])


def _complex_expm1(op: ScalarFunction, z: Value) -> Value:
    """NumPy's complex `expm1` misses the standard's special cases, which follow from those of `exp`."""
    result = holomorphic(op, z)
    is_finite = (abs(real(z)) < math.inf) & (abs(imag(z)) < math.inf)
    return where(is_finite, result, exp(z) - 1)


def _one_less_square(x: Value) -> Value:
    """The factors do not cancel near 1. But there the product rule would multiply an infinite gradient by 0."""
    return x.graph.derive((1 - x) * (1 + x), lambda g, _, x: [g * elementwise.conj(-2 * x)], [x])


def _root_of_square_less_one(x: Value) -> Value:
    """Two roots do not overflow, and have the complex `acosh`'s branch cut. For a real number it is even."""
    base = x if dtypes.is_complex(x.dtype) else abs(x)
    return x.graph.derive(sqrt(base - 1) * sqrt(base + 1), lambda g, y, x: [g * elementwise.conj(x / y)], [x])


sqrt = _elementary("sqrt", "the square root", lambda g, y, x: g / (y + y), 12, is_exact=True)
exp = _elementary("exp", "e to the power `x`", lambda g, y, x: g * y, 16, complex_form=_complex_exp)
expm1 = _elementary(
    "expm1", "`exp(x) - 1`, accurately near 0", lambda g, y, x: g * exp(x), 22, complex_form=_complex_expm1
)
log = _elementary("log", "the natural logarithm", lambda g, y, x: g / x, 20)
log1p = _elementary("log1p", "`log(1 + x)`, accurately near 0", lambda g, y, x: g / (1 + x), 22)
log2 = _elementary("log2", "the logarithm to base 2", lambda g, y, x: g / (x * math.log(2)), 22)
log10 = _elementary("log10", "the logarithm to base 10", lambda g, y, x: g / (x * math.log(10)), 22)
sin: ScalarFunction = _elementary("sin", "the sine", lambda g, y, x: g * cos(x), 30)
cos: ScalarFunction = _elementary("cos", "the cosine", lambda g, y, x: -g * sin(x), 30)
tan = _elementary("tan", "the tangent", lambda g, y, x: g * (1 + y * y), 30)
asin = _elementary("asin", "the inverse sine", lambda g, y, x: g / sqrt(_one_less_square(x)), 22)
acos = _elementary("acos", "the inverse cosine", lambda g, y, x: -g / sqrt(_one_less_square(x)), 22)
atan = _elementary("atan", "the inverse tangent", lambda g, y, x: g / (1 + x * x), 22)
sinh: ScalarFunction = _elementary("sinh", "the hyperbolic sine", lambda g, y, x: g * cosh(x), 22)
cosh: ScalarFunction = _elementary("cosh", "the hyperbolic cosine", lambda g, y, x: g * sinh(x), 22)
tanh = _elementary("tanh", "the hyperbolic tangent", lambda g, y, x: g * ((1 - y) * (1 + y)), 16)
asinh = _elementary("asinh", "the inverse hyperbolic sine", lambda g, y, x: g / cosh(y), 45)
acosh = _elementary("acosh", "the inverse hyperbolic cosine", lambda g, y, x: g / _root_of_square_less_one(x), 45)
atanh = _elementary("atanh", "the inverse hyperbolic tangent", lambda g, y, x: g / _one_less_square(x), 30)


def _numpy_erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _numpy_ndtr(x: Array) -> Array:
    return np.asarray((1 + _numpy_erf(x.astype(np.float64) * math.sqrt(0.5))) / 2)


def _erf_gradient(g: Value, y: Value, x: Value) -> Value:
    return g * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))


def _ndtr_gradient(g: Value, y: Value, x: Value) -> Value:
    return g * (exp(x * x * -0.5) / math.sqrt(2 * math.pi))


erf = ScalarFunction("erf", 1, "f", _numpy_erf, "the error function", floating, [_erf_gradient], cost=30)
# The normal distribution function.
ndtr = ScalarFunction("ndtr", 1, "f", _numpy_ndtr, gradients=[_ndtr_gradient], cost=24)

# Comparisons


def _comparison(
    name: str, summary: str, compare: promotion.Comparison, complex_form: Callable[..., Value] | None = None
) -> ScalarFunction:
    promoted = functools.partial(promotion.comparison, compare)
    return ScalarFunction(
        name,
        2,
        "biuf",
        getattr(np, name),
        summary,
        promoted,
        complex_form=complex_form,
        result_type=lambda _: dtypes.bool_,
        is_exact=True,
    )


def _lexicographic(op: ScalarFunction, a: Value, b: Value) -> Value:
    """NumPy orders complex numbers by their real parts, and then their imaginary ones. A NaN in either is unordered."""
    is_ordered = (imag(a) == imag(a)) & (imag(b) == imag(b))
    return where(real(a) == real(b), op(imag(a), imag(b)), op(real(a), real(b)) & is_ordered)


equal = _comparison("equal", "`x1 == x2`", operator.eq, lambda op, a, b: op(real(a), real(b)) & op(imag(a), imag(b)))
not_equal = _comparison(
    "not_equal", "`x1 != x2`", operator.ne, lambda op, a, b: op(real(a), real(b)) | op(imag(a), imag(b))
)
less = _comparison("less", "`x1 < x2`", operator.lt, _lexicographic)
less_equal = _comparison("less_equal", "`x1 <= x2`", operator.le, _lexicographic)
greater = _comparison("greater", "`x1 > x2`", operator.gt, _lexicographic)
greater_equal = _comparison("greater_equal", "`x1 >= x2`", operator.ge, _lexicographic)

# Bits


def _bitwise(name: str, summary: str) -> ScalarFunction:
    return ScalarFunction(name, 2, "biu", getattr(np, name), summary, common, is_exact=True)


def _shift(name: str, summary: str, alias: str) -> ScalarFunction:
    return ScalarFunction(name, 2, "iu", getattr(np, name), summary, numeric, aliases=[alias])


bitwise_and = _bitwise("bitwise_and", "`x1 & x2`")
bitwise_or = _bitwise("bitwise_or", "`x1 | x2`")
bitwise_xor = _bitwise("bitwise_xor", "`x1 ^ x2`")
bitwise_invert = ScalarFunction("bitwise_invert", 1, "biu", np.bitwise_invert, summary="`~x`", aliases=["invert"])
bitwise_left_shift = _shift("bitwise_left_shift", "`x1 << x2`", "left_shift")
bitwise_right_shift = _shift("bitwise_right_shift", "`x1 >> x2`", "right_shift")

# Random numbers. These only ever see random bits, so they have no gradients. The first two take only uint64.

threefry = ScalarFunction("threefry", 2, "u", sampling.threefry, cost=45)
multiply_high = ScalarFunction("multiply_high", 2, "u", sampling.multiply_high, cost=12)
portable_log = ScalarFunction("portable_log", 1, "f", sampling.portable_log, cost=30)
normal_tail = ScalarFunction("normal_tail", 1, "f", sampling.normal_tail, cost=80)


@functools.cache
def holomorphic_names() -> frozenset[str]:
    """Return the names of the ops whose complex forms may call the array library's."""
    functions = [op for op in SCALAR_OPS.values() if isinstance(op, ScalarFunction)]
    return frozenset(op.name for op in functions if op.complex_form in (holomorphic, _complex_exp, _complex_expm1))
