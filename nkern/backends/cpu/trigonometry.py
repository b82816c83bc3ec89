"""The circular functions and their inverses, at any width, within 4 ulp and with NumPy's special values."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from nkern.backends.cpu import machine
from nkern.backends.cpu.coefficients import precision
from nkern.backends.cpu.polynomials import horner, nearest
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes

_QUARTER_TURN = Fraction(0x1921FB54442D18469898CC51701B839A252049C1114CF98E804, 2**200)
# By the float's size and whether products are fused: the last binary place of each piece of pi / 2, and the largest
# angle that they reduce. With no fusing, the pieces are short enough for their multiples to be exact.
_REDUCTIONS = {
    (4, True): ((23, 47, 71), 2.0**18),
    (8, True): ((52, 106, 161), 2.0**40),
    (8, False): ((26, 53, 80, 133), 2.0**22),
}


def _circular(name: str, x: Vec) -> Vec:
    """|x| is n quarter turns and a small r. Each quarter turn swaps the sine and the cosine, and negates one."""
    if (x.dtype.itemsize, machine.fuses(x)) not in _REDUCTIONS:
        return _circular(name, x.to(dtypes.float64)).to(x.dtype)
    p = precision(x)
    places, limit = _REDUCTIONS[x.dtype.itemsize, machine.fuses(x)]
    top = 8 * x.dtype.itemsize - 1
    r = size = abs(x)
    n, whole = nearest(size, 2 / math.pi)
    for piece in _pieces(places):
        r = whole.fma(-piece, r)
    z = r * r
    sine, cosine = _odd(r, z, p.sin), horner(z, [1, -0.5, *p.cos])
    swaps = (n & 1).differs(0)
    if name == "tan":
        result, sign = select(swaps, cosine, sine) / select(swaps, sine, cosine), n << top ^ x.bits
    elif name == "sin":
        result, sign = select(swaps, cosine, sine), n << top - 1 ^ x.bits
    else:
        result, sign = select(swaps, sine, cosine), n + 1 << top - 1
    result = (result.bits ^ sign & -1 << top).viewed(x.dtype)
    return machine.unless(size > limit, result, lambda: machine.library(name, x))


sin = functools.partial(_circular, "sin")
cos = functools.partial(_circular, "cos")
tan = functools.partial(_circular, "tan")


def _pieces(places: Sequence[int]) -> list[float]:
    pieces: list[Fraction] = []
    for place in places:
        pieces.append(Fraction(round((_QUARTER_TURN - sum(pieces)) * 2**place), 2**place))
    return list(map(float, pieces))


def asin(x: Vec) -> Vec:
    is_large, angle = _half_angle(x)
    return select(is_large, angle.fma(-2, math.pi / 2), angle).intrinsic("copysign", x)


def acos(x: Vec) -> Vec:
    is_large, angle = _half_angle(x)
    signed = angle.intrinsic("copysign", x)
    return select(is_large, signed.fma(2, select(x < 0, x.constant(math.pi), 0)), math.pi / 2 - signed)


def _half_angle(x: Vec) -> tuple[Vec, Vec]:
    """Return whether |x| is over a half; and if so acos(|x|) / 2, or else asin(|x|)."""
    size = abs(x)
    is_large = size > 0.5
    z = select(is_large, size.fma(-0.5, 0.5), x * x)
    return is_large, _odd(select(is_large, z.intrinsic("sqrt"), size), z, precision(x).asin)


def atan(x: Vec) -> Vec:
    size = abs(x)
    return _angle(select(size > 1, 1 / size, size), size > 1).intrinsic("copysign", x)


def atan2(y: Vec, x: Vec) -> Vec:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros lie along the axis, and two infinities along the diagonal.
    angle = _angle(select(rise.equals(run), select(rise > 0, 1, rise), ratio), is_steep)
    return select(x.bits < 0, math.pi - angle, angle).intrinsic("copysign", y)


def _angle(ratio: Vec, is_steep: Vec) -> Vec:
    angle = _odd(ratio, ratio * ratio, precision(ratio).atan)
    return select(is_steep, math.pi / 2 - angle, angle)


def _odd(x: Vec, square: Vec, coefficients: Sequence[float]) -> Vec:
    return (x * square).fma(horner(square, coefficients), x)
