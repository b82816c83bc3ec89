"""Floating-point results that are rounded once, in any of the four directions."""

import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np

TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


def two_sum(a, b):
    """Return the rounded sum, and what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a, b):
    def halves(x):
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a1, a0), (b1, b0) = a * b, halves(a), halves(b)
    return product, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0


def to_odd(nearest, error):
    """Make the last bit of an inexact float64 odd, so that rounding it again to fewer bits does no harm."""
    bits, inexact = nearest.view(np.int64), np.abs(error) > 0
    return ((bits - (inexact & (np.signbit(error) != np.signbit(nearest)))) | inexact).view(np.float64)


def direct(nearest, error, mode):
    """Turn the nearest float64 into the one that `mode` asks for, given the sign of what it lacks."""
    if mode == "rn":
        return nearest
    wrong = {"rm": error < 0, "rp": error > 0, "rz": np.sign(error) * np.sign(nearest) < 0}[mode]
    return np.where(wrong, np.nextafter(nearest, {"rm": -np.inf, "rp": np.inf, "rz": 0.0}[mode]), nearest)


def narrow(x, dtype, mode):
    """Round a float32 or float64 to `dtype`."""
    # ml_dtypes takes a float64 through float32, which rounds twice.
    if x.dtype == dtype or (mode == "rn" and (dtype != ml_dtypes.bfloat16 or x.itemsize == 4)):
        return x.astype(dtype, copy=False)
    x, info = x.astype(np.float64), ml_dtypes.finfo(dtype)
    unit = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    scaled = np.ldexp(x, -unit)
    rounded = np.ldexp(TO_INTEGER[mode](scaled), unit)
    low = -float(info.max) if mode in ("rz", "rp") else -np.inf
    high = float(info.max) if mode in ("rz", "rm") else np.inf
    return np.where(np.isinf(x), x, np.clip(rounded, low, high)).astype(dtype)


def fma(a, b, c, mode):
    if mode == "rm":
        # This gives a sum that cancels its negative zero.
        return -fma(-a, b, -c, "rp")
    if a.itemsize == 8:
        return _fma64(a, b, c, mode)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    if mode != "rn" or a.itemsize != 4:
        return narrow(to_odd(*two_sum(product, addend)), a.dtype, mode)
    total = product + addend
    result = total.astype(np.float32)
    # Rounding twice goes wrong only at a tie, and ties among subnormals lie at other bits.
    doubtful = np.flatnonzero((total.view(np.uint64) << 35 == 1 << 63) | ((np.abs(result) <= 2.0**-126) & (total != 0)))
    if doubtful.size:
        result[doubtful] = to_odd(*two_sum(*(x if x.size == 1 else x[doubtful] for x in (product, addend))))
    return result


def _fma64(a, b, c, mode):
    """Boldo and Melquiond's emulation, and fractions where that overflows or underflows."""
    product, product_error = _two_product(a, b)
    total, total_error = two_sum(c, product)
    rest = to_odd(*two_sum(total_error, product_error))
    nearest, error = two_sum(total, rest)
    result = np.where(rest == 0, total, direct(nearest, error, mode))
    doubtful = ~np.isfinite(error) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if doubtful.any():
        a, b, c = (np.broadcast_to(x, result.shape)[doubtful] for x in (a, b, c))
        finite = np.isfinite(a) & np.isfinite(b)
        nearest, error = np.where(finite & np.isinf(c), c, a * b + c), np.zeros(a.size)
        for i in np.flatnonzero(finite & np.isfinite(c) & (a != 0) & (b != 0)):
            nearest[i], error[i] = _round(Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i]))
        result[doubtful] = direct(nearest, error, mode)
    return result


def _round(exact):
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > sys.float_info.max else -math.inf
    return nearest, (exact > nearest) - (exact < nearest)
