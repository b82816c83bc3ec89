"""x**y as exp(y log|x|), at any width and with C's special values.

The exponential turns the logarithm's error into hundreds of times as much, so that is carried as the sum of two floats.
A power that the type holds, such as 10**3, then comes out exactly.
"""

import math
from fractions import Fraction

from nkern.backends.cpu import machine
from nkern.backends.cpu.coefficients import precision
from nkern.backends.cpu.polynomials import horner, nearest, power_of_two
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes


def power(x: Vec, y: Vec) -> Vec:
    p = precision(x)
    logarithm, logarithm_rest = _logarithm(abs(x))
    exponent = y * logarithm
    n, whole = nearest(exponent, 1 / math.log(2))
    # The result is 2**n * m, for m = exp(head + rest). Only the last of its roundings is not small.
    head = whole.fma(-p.ln2[0], exponent)
    rest = whole.fma(-p.ln2[1], y.fma(logarithm_rest, machine.cancelled(y, logarithm, -exponent)))
    r, leading = head + rest, 1 + head
    m = leading + (r * r).fma(horner(r, p.exp), 1 - leading + head + rest)

    def with_care() -> Vec:
        half = n >> 1
        size = m * power_of_two(half, x) * power_of_two(n - half, x)
        size = select(exponent < p.exp_range[0], 0, select(exponent > p.exp_range[1], math.inf, size))
        size = select(y.equals(0) | (abs(x).equals(1) & y.equals(y)) | x.equals(1), 1, size)
        is_whole = y.intrinsic("trunc").equals(y)
        is_odd = is_whole & (y * 0.5).intrinsic("trunc").differs(y * 0.5)
        is_undefined = (x < 0) & (x > -math.inf) & ~is_whole
        return select(is_undefined, math.nan, select(is_odd, size.intrinsic("copysign", x), size))

    is_usual = (abs(exponent) < (p.bias - 2) * math.log(2)) & (x > 0)
    return machine.unless(~is_usual, (m.bits + (n << p.fraction_bits)).viewed(x.dtype), with_care)


def _logarithm(x: Vec) -> tuple[Vec, Vec]:
    """Return log(x) = k ln(2) + t (1 + w), for t = 2 (m - 1) / (m + 1) and w = t**2 / 12 + ..., and the rest."""
    p = precision(x)
    k, m = machine.split(x)
    f, inverse = m - 1, 2 / (m + 1)
    t = f * inverse
    t_rest = machine.cancelled(t, f * -0.5, f - t) * inverse
    z, twelfth = t * t, float(x.dtype.type(1 / 12))
    higher = [float(Fraction(1, 12) - Fraction(twelfth)), *(c / 32 / 4**i for i, c in enumerate(p.power))]
    # The series' slope is 1 / (1 - z / 4).
    rest = t_rest * horner(z, [1, 1 / 4, 1 / 16][: 2 + (x.dtype == dtypes.float64)])
    if x.dtype == dtypes.float32:
        w = z.fma(twelfth, z * horner(z, higher))
    else:
        factor, factor_rest = _added(z.constant(twelfth), z, horner(z, higher[1:]))
        w = z * factor
        w_rest = machine.cancelled(t, t, -z).fma(factor, machine.cancelled(z, factor, -w))
        rest = t.fma(z.fma(factor_rest + higher[0], w_rest), rest)
    first = k.fma(p.ln2[0], t)
    rest += k.fma(p.ln2[0], -first) + t
    total, total_rest = _added(first, t, w)
    return total, k.fma(p.ln2[1], rest + total_rest)


def _added(large: Vec, a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Return `large + a * b`, and what the rounding left out."""
    total = a.fma(b, large)
    return total, machine.cancelled(a, b, large - total)
