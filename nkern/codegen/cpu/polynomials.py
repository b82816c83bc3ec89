"""exp, log, tanh and erf for float32 and float64 at any width, within 4 ulp and with NumPy's special values.

`tests/codegen/fit_polynomials.py` fits the coefficients, which are listed from the constant term up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.codegen.ir.vectors import Vec, select
from nkern.infer import dtypes


@dataclass(frozen=True)
class _Precision:
    """The constants of one float type.

    Attributes:
        ln2: ln 2 as a head with few enough bits that its multiples are exact, and the rest.
        exp_range: outside it, exp is zero or infinite.
        exp: (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2.
        log: (2 atanh(s) / s - 2) / z, in z = s**2.
        erf: log(erfc(x)) / x, from 0 to `erf_end`, where erf rounds to 1.
    """

    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    exp_range: tuple[float, float]
    erf_end: float
    exp: Sequence[float]
    log: Sequence[float]
    erf: Sequence[float]


_BY_SIZE = {
    4: _Precision(
        fraction_bits=23,
        bias=127,
        ln2=(0.693145751953125, 1.4286068203094173e-06),
        exp_range=(-104.0, 89.0),
        erf_end=4.0,
        exp=(0.49999998143485525, 0.1666654316966944, 0.04166720199178007, 0.008366581134366865, 0.0013882495557287398),
        log=(0.6666677639135672, 0.3997754063297048, 0.2987174906125809),
        erf=(
            -1.1283791716082308,
            -0.6366193821808604,
            -0.10277782807317498,
            0.01915305356031995,
            0.00016041717507442392,
            -0.0016670503183659634,
            0.0006328502460289458,
            -0.00011764526158188541,
            9.25673720726316e-06,
        ),
    ),
    8: _Precision(
        fraction_bits=52,
        bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        exp_range=(-746.0, 710.0),
        erf_end=6.0,
        exp=(
            0.5,
            0.16666666666666677,
            0.041666666666666505,
            0.008333333333321606,
            0.0013888888888962919,
            0.00019841269886209883,
            2.4801587171808613e-05,
            2.7557244102424458e-06,
            2.7557402969123095e-07,
            2.5109081964162668e-08,
            2.087531979742962e-09,
        ),
        log=(
            0.6666666666666734,
            0.3999999999941463,
            0.28571428742396404,
            0.22222198572397808,
            0.18183564362754992,
            0.15314049697045629,
            0.1479595760928396,
        ),
        erf=(
            -1.1283791670955126,
            -0.6366197723675836,
            -0.10277260330178833,
            0.019128447005063623,
            0.00020919469490362764,
            -0.0016962063861155645,
            0.00059012555449779,
            -2.587860943477704e-05,
            -6.449184824605653e-05,
            2.9724022307011465e-05,
            -3.4072300571781834e-06,
            -2.8351821276941973e-06,
            1.741587347819304e-06,
            -3.363954134398904e-07,
            -1.371628200899507e-07,
            1.417521469998195e-07,
            -6.572948154777126e-08,
            2.0961347211707775e-08,
            -4.997370015311987e-09,
            9.081564898656165e-10,
            -1.248310857895661e-10,
            1.2609922773734647e-11,
            -8.844773035731667e-13,
            3.850161554356619e-14,
            -7.833421284551465e-16,
        ),
    ),
}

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
    """Return e to the power `x`."""
    p = _BY_SIZE[x.dtype.itemsize]
    n, fraction = _reduced(x.at_most(p.exp_range[1]), p)
    # 2**n is applied in two halves, so that results near overflow, and subnormal ones, come out right.
    half = n >> 1
    first = _power_of_two(half, x, p)
    return select(x < p.exp_range[0], 0, fraction.fma(first, first) * _power_of_two(n - half, x, p))


def log(x: Vec) -> Vec:
    """Return the natural logarithm."""
    p = _BY_SIZE[x.dtype.itemsize]
    subnormal = x < 2.0 ** (1 - p.bias)
    bits = select(subnormal, x * 2.0**p.fraction_bits, x).bits
    # x = 2**k * (1 + f), with 1 + f between the square roots of a half and of two.
    k = bits - x.constant(math.sqrt(0.5)).bits >> p.fraction_bits
    f = (bits - (k << p.fraction_bits)).viewed(x.dtype) - 1
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - s f, so the leading term is exact.
    s = f / (f + 2)
    z = s * s
    correction = s * z.fma(_horner(z, p.log), -f)
    power = k.to(dtypes.int32).to(x.dtype) - select(subnormal, x.constant(p.fraction_bits), 0)
    result = power.fma(p.ln2[0], f + power.fma(p.ln2[1], correction))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def tanh(x: Vec) -> Vec:
    """Return the hyperbolic tangent, as t / (t + 2) for t = exp(2|x|) - 1."""
    t = _expm1(abs(x).at_most(20) * 2)
    return (t / (t + 2)).intrinsic("copysign", x)


def erf(x: Vec) -> Vec:
    """Return the error function, as 1 - exp(log erfc(|x|)): that logarithm is smooth, so one polynomial serves."""
    p = _BY_SIZE[x.dtype.itemsize]
    size = abs(x).at_most(p.erf_end)
    # The leading coefficient is -1 and a remainder, so that its rounding error counts for little.
    logarithm = size.fma(_horner(size, [p.erf[0] + 1, *p.erf[1:]]), -size)
    return _expm1(logarithm).intrinsic("copysign", x)


def ndtr(x: Vec) -> Vec:
    """Return the normal distribution function, to the absolute accuracy of (1 + erf(x / sqrt(2))) / 2.

    GELU needs no more, and in float32 that takes two thirds of the work of erf.
    """
    if x.dtype != dtypes.float32:
        return erf(x * math.sqrt(0.5)).fma(0.5, 0.5)
    size = abs(x)
    power = _horner(size, [-1, *_TAIL])
    shifted = power + (1.5 * 2.0**23 + 127)
    tail = _horner(power - (shifted - (1.5 * 2.0**23 + 127)), [1, *_EXP2]) * (shifted.bits << 23).viewed(x.dtype)
    tail = select(size > _TAIL_END, 0, tail)
    return select(x.bits < 0, tail, 1 - tail)


def _horner(x: Vec, coefficients: Sequence[float]) -> Vec:
    if len(coefficients) > 7:
        # One long chain leaves the processor waiting on each step. The higher terms run as two, in x**2.
        square = x * x
        even, odd = (_horner(square, coefficients[first::2]) for first in (1, 2))
        return odd.fma(x, even).fma(x, coefficients[0])
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _reduced(x: Vec, p: _Precision) -> tuple[Vec, Vec]:
    """Return the integer n and the fraction for which exp(x) = 2**n * (1 + fraction)."""
    # Beside this constant a float's last place is 1, so adding it rounds, and leaves n in the low bits.
    magic = x.constant(1.5 * 2.0**p.fraction_bits)
    shifted = x.fma(1 / math.log(2), magic)
    whole = shifted - magic
    r = whole.fma(-p.ln2[1], whole.fma(-p.ln2[0], x))
    return shifted.bits - magic.bits, (r * r).fma(_horner(r, p.exp), r)


def _power_of_two(n: Vec, like: Vec, p: _Precision) -> Vec:
    return (n + p.bias << p.fraction_bits).viewed(like.dtype)


def _expm1(x: Vec) -> Vec:
    """Return exp(x) - 1, for an `x` at which exp is a normal number."""
    p = _BY_SIZE[x.dtype.itemsize]
    n, fraction = _reduced(x, p)
    scale = _power_of_two(n, x, p)
    return scale.fma(fraction, scale - 1)
