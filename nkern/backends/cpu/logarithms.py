"""Logarithms and the inverse hyperbolic functions, at any width, within 4 ulp and with NumPy's special values."""

import math

from nkern.backends.cpu import machine
from nkern.backends.cpu.coefficients import precision
from nkern.backends.cpu.polynomials import horner, nearest, power_of_two
from nkern.backends.llvm.vectors import Vec, select

# log10(2) as a head of 12 bits, whose multiples are exact, and the rest.
_LOG10_2 = (0.301025390625, 4.605038981195214e-06)
# From here on, asinh and acosh are log(2x).
_LARGE = 2.0**58


def log(x: Vec) -> Vec:
    k, m = machine.split(x)
    return _joined(k, m - 1)


def log2(x: Vec) -> Vec:
    """Return the logarithm to base 2, which is exact at its powers."""
    k, m = machine.split(x)
    return _near_one(m - 1).fma(1 / math.log(2), k)


def log10(x: Vec) -> Vec:
    """Return the logarithm to base 10, which is exact at its powers."""
    k, m = machine.split(x)
    return k.fma(_LOG10_2[0], _near_one(m - 1).fma(0.4342944819032518, k * _LOG10_2[1]))


def log1p(x: Vec) -> Vec:
    return _joined(*_split_sum(x)).intrinsic("copysign", x)


def asinh(x: Vec) -> Vec:
    """Return the inverse hyperbolic sine, in a form that does not cancel near zero."""
    size, square = abs(x), x * x
    excess = size + square / ((square + 1).intrinsic("sqrt") + 1)
    return _area(size, excess).intrinsic("copysign", x)


def acosh(x: Vec) -> Vec:
    """Return the inverse hyperbolic cosine, in a form that does not cancel near one."""
    t = select(x < 1, math.nan, x - 1)
    return _area(x, t + t.fma(t, t + t).intrinsic("sqrt"))


def atanh(x: Vec) -> Vec:
    """Return the inverse hyperbolic tangent, which is half the logarithm of (1 + x) / (1 - x)."""
    size = abs(x)
    k, _ = machine.split((1 + size) / (1 - size))
    scaled = (1 - size) * power_of_two(nearest(k.at_most(64), 1)[0], x)
    # That ratio is 2**k (1 + s) / (1 - s), and where k is zero, s is x itself.
    s = select(k.equals(0), size, (1 - scaled + size) / (1 + scaled + size))
    z = s * s
    series = horner(z, [c / 2 for c in precision(x).log])
    return k.fma(math.log(2) / 2, (s * z).fma(series, s)).intrinsic("copysign", x)


def _area(size: Vec, excess: Vec) -> Vec:
    """Return log(1 + excess), or log(2 size) for a size whose square might have overflowed."""
    is_large = size > _LARGE
    k, f = _split_sum(select(is_large, size, excess))
    return _joined(select(is_large, k + 1, k), f)


def _split_sum(x: Vec) -> tuple[Vec, Vec]:
    """Return k and f for which 1 + x = 2**k * (1 + f). Rounding the sum would matter only where k is zero."""
    k, m = machine.split(x + 1)
    return k, select(k.equals(0), x, m - 1)


def _near_one(f: Vec) -> Vec:
    """log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - s f, so the leading term is exact."""
    s = f / (f + 2)
    z = s * s
    return s.fma(z.fma(horner(z, precision(f).log), -f), f)


def _joined(k: Vec, f: Vec) -> Vec:
    head, rest = precision(f).ln2
    return k.fma(head, k.fma(rest, _near_one(f)))
