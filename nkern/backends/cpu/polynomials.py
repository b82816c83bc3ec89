"""Exponentials and what is made of them, at any width, within 4 ulp and with NumPy's special values."""

import math
from collections.abc import Sequence

from nkern.backends.cpu import machine
from nkern.backends.cpu.coefficients import precision
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes

# Beyond this power of two, 1 and the reciprocal count for nothing beside it.
_LARGE = 60

# For float32 `ndtr`: (log2(ndtr(-x)) + 1) / x up to `_TAIL_END`, and (2**r - 1) / r for |r| <= 1/2.
_TAIL_END = 6.0
_TAIL = (
    -1.1511088401364578,
    -0.4591643123777934,
    -0.05266663703009217,
    0.007363161333700966,
    -0.0004070012265035692,
    -5.769133611573001e-05,
    8.857835006738287e-06,
)
_EXP2 = (0.6931469775556355, 0.24022242057325385, 0.05550733805731592, 0.009671513926006146, 0.0013264708407097797)


def exp(x: Vec) -> Vec:
    least, most = precision(x).exp_range
    n, whole, r = _reduced(x.at_most(most))
    near_one = horner(r, precision(x).exp).fma(r, 1).fma(r, 1)
    if machine.has_avx512(x):
        return machine.scaled(near_one, whole, x < least)
    # 2**n is applied in two halves, so that results near overflow, and subnormal ones, come out right.
    half = n >> 1
    return select(x < least, 0, near_one * power_of_two(half, x) * power_of_two(n - half, x))


def expm1(x: Vec) -> Vec:
    n, _, r = _reduced(x.at_most(precision(x).exp_range[1]).at_least(-40))
    first = n.at_most(_LARGE)
    scale = power_of_two(first, x)
    return (scale.fma(_fraction(r), scale - 1) * power_of_two(n - first, x)).intrinsic("copysign", x)


def sinh(x: Vec) -> Vec:
    return _hyperbolic(x, -1).intrinsic("copysign", x)


def cosh(x: Vec) -> Vec:
    return _hyperbolic(x, 1)


def _hyperbolic(x: Vec, sign: int) -> Vec:
    """Return (exp(|x|) + sign * exp(-|x|)) / 2, by the addition formula for n ln(2) + r."""
    p = precision(x)
    n, _, r = _reduced(abs(x).at_most(p.exp_range[1] + 1))
    first, z = n.at_most(_LARGE), r * r
    up, down = power_of_two(first - 1, x), power_of_two(~first, x)
    own, other = (up + down, up - down)[::sign]
    even, odd = z * horner(z, p.exp[::2]), (r * z).fma(horner(z, p.exp[1::2]), r)
    return (own + other.fma(odd, own * even)) * power_of_two(n - first, x)


def tanh(x: Vec) -> Vec:
    """Return the hyperbolic tangent, as t / (t + 2) for t = exp(2|x|) - 1."""
    t = _expm1(abs(x).at_most(20) * 2)
    return (t / (t + 2)).intrinsic("copysign", x)


def erf(x: Vec) -> Vec:
    """Return the error function, as 1 - exp(log erfc(|x|)): that logarithm is smooth, so one polynomial serves."""
    p = precision(x)
    size = abs(x).at_most(p.erf_end)
    # The leading coefficient is -1 and a remainder, so that its rounding error counts for little.
    logarithm = size.fma(horner(size, [p.erf[0] + 1, *p.erf[1:]]), -size)
    return _expm1(logarithm).intrinsic("copysign", x)


def ndtr(x: Vec) -> Vec:
    """Return the normal distribution function, to the absolute accuracy of (1 + erf(x / sqrt(2))) / 2.

    GELU needs no more, and in float32 that takes two thirds of the work of erf.
    """
    if x.dtype != dtypes.float32:
        return erf(x * math.sqrt(0.5)).fma(0.5, 0.5)
    size = abs(x)
    power = horner(size, [-1, *_TAIL])
    shifted = power + (1.5 * 2.0**23 + 127)
    tail = horner(power - (shifted - (1.5 * 2.0**23 + 127)), [1, *_EXP2]) * (shifted.bits << 23).viewed(x.dtype)
    tail = select(size > _TAIL_END, 0, tail)
    return select(x.bits < 0, tail, 1 - tail)


def horner(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Return a polynomial, whose coefficients are listed from the constant term up."""
    if len(coefficients) > 7:
        # One long chain leaves the processor waiting on each step. The higher terms run as two, in x**2.
        square = x * x
        even, odd = (horner(square, coefficients[first::2]) for first in (1, 2))
        return odd.fma(x, even).fma(x, coefficients[0])
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def power_of_two(n: Vec, like: Vec) -> Vec:
    """Return 2**n, which must be a normal number, for an integer `n` of the float's size."""
    p = precision(like)
    return (n + p.bias << p.fraction_bits).viewed(like.dtype)


def nearest(x: Vec, factor: float) -> tuple[Vec, Vec]:
    """Return the whole number nearest to `x * factor`, as an integer and as a float."""
    magic = x.constant(precision(x).magic)
    shifted = x.fma(factor, magic)
    return shifted.bits - magic.bits, shifted - magic


def _reduced(x: Vec) -> tuple[Vec, Vec, Vec]:
    """Return n, as an integer and as a float, and the small r for which x = n ln(2) + r."""
    n, whole = nearest(x, 1 / math.log(2))
    head, rest = precision(x).ln2
    return n, whole, whole.fma(-rest, whole.fma(-head, x))


def _fraction(r: Vec) -> Vec:
    return (r * r).fma(horner(r, precision(r).exp), r)


def _expm1(x: Vec) -> Vec:
    """Return exp(x) - 1, for an `x` at which exp is a normal number."""
    n, _, r = _reduced(x)
    scale = power_of_two(n, x)
    return scale.fma(_fraction(r), scale - 1)
