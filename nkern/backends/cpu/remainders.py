"""The exact remainder of floats, at any width and with C's special values."""

from nkern.backends.cpu import machine
from nkern.backends.cpu.coefficients import precision
from nkern.backends.cpu.polynomials import nearest
from nkern.backends.llvm.vectors import Vec, select


def fmod(x: Vec, y: Vec) -> Vec:
    """Return the remainder with the sign of `x`. A fused product finds it exactly, if a float holds the quotient."""
    if not machine.fuses(x):
        return machine.library("fmod", x, y)
    a, b = abs(x), abs(y)
    ratio = a / b
    rest = nearest(ratio, 1)[1].fma(-b, a)
    rest = select(a < b, a, select(rest < 0, rest + b, rest)).intrinsic("copysign", x)
    is_huge = (ratio > 2.0 ** (precision(x).fraction_bits - 1)) & (b > 0)
    return machine.unless(is_huge, rest, lambda: machine.library("fmod", x, y))
