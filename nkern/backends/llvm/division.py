"""Division that rounds down, with a remainder of the divisor's sign. An integer over zero gives zeros."""

from nkern.backends.llvm.flow import Flow, Variable
from nkern.backends.llvm.vectors import Vec, matched, select
from nkern.infer import dtypes
from nkern.infer.primitives.sampling import multiply_high


def floored(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Return the quotient and the remainder."""
    if a.dtype.kind == "f":
        return _of_floats(*matched(a, b))
    # No processor divides vectors of integers.
    if a.dtype.itemsize < 8 and max(a.lanes, b.lanes) > 1:
        quotient = _through_floats(a, b)
    elif a.lanes > b.lanes:
        quotient = _by_one_divisor(a, b)
    else:
        quotient = _by_the_machine(*matched(a, b))
    return quotient, select(b.equals(0), 0, a - quotient * b)


def remainder(emitter: Flow, a: Vec, b: Vec) -> Vec:
    """Return the remainder, by a shorter way if every lane allows one."""
    if max(a.lanes, b.lanes) == 1 or (a.dtype.kind != "f" and a.dtype.itemsize < 8):
        return floored(a, b)[1]
    if a.dtype.kind == "f":
        # A position on a periodic grid is within one period of it.
        is_easy = (a >= select(b > 0, -b, 0)) & (a < select(b > 0, b + b, 0))
    else:
        is_easy = _fits_half(a) & _fits_half(b)
    is_hard = (~is_easy).any()
    result = Variable(matched(a, b)[0])
    with emitter.when(is_hard):
        result.value = floored(a, b)[1]
    with emitter.when(~is_hard):
        if a.dtype.kind == "f":
            result.value = a + select(a < 0, b, select(a >= b, -b, 0))
        else:
            result.value = floored(a.to(dtypes.int32), b.to(dtypes.int32))[1].to(a.dtype)
    return result.value


def _fits_half(x: Vec) -> Vec:
    """Return where a 64-bit integer is also an int32."""
    least = 0 if x.dtype.kind == "u" else -(2**31)
    return (x - least).viewed(dtypes.uint64) < 2**31 - least


def _of_floats(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    rest = a.intrinsic("fmod", b)
    crosses = rest.differs(0) & (rest < 0).differs(b < 0)
    exact = (a - rest) / b - crosses.to(a.dtype)
    quotient = exact.intrinsic("floor")
    quotient += (exact - quotient > 0.5).to(a.dtype)
    quotient = select(exact.equals(0), a.constant(0).intrinsic("copysign", a / b), quotient)
    rest = select(rest.equals(0), rest.intrinsic("copysign", b), select(crosses, rest + b, rest))
    return select(b.equals(0), a / b, quotient), rest


def _through_floats(a: Vec, b: Vec) -> Vec:
    """a / b + 1 / |2b| is never within 1 / |2b| of an integer, which is far more than a wide float's error."""
    real, places = (dtypes.float32, 23) if a.dtype.itemsize < 4 else (dtypes.float64, 52)
    inverse = 1 / b.to(real)
    offset = select(b.equals(0), 0, abs(inverse) * 0.5 - 0.5)
    # The addition rounds to the nearest integer, and leaves it in the low bits.
    return (a.to(real).fma(select(b.equals(0), 0, inverse), offset) + 1.5 * 2.0**places).bits.to(a.dtype)


def _by_one_divisor(a: Vec, b: Vec) -> Vec:
    """The product with a 64-bit reciprocal is at most one short. Below zero, floor(-n / d) is ~((n - 1) // d)."""
    size = abs(a).viewed(dtypes.uint64)
    divisor = abs(b).viewed(dtypes.uint64).at_least(1)
    flip = select(((a ^ b) < 0) & a.differs(0), size.constant(2**64 - 1), 0)
    size += flip
    quotient: Vec = multiply_high(size, divisor.constant(2**64 - 1) // divisor)
    quotient += (size - quotient * divisor >= divisor).to(dtypes.uint64)
    return select(b.equals(0), 0, (quotient ^ flip).viewed(a.dtype))


def _by_the_machine(a: Vec, b: Vec) -> Vec:
    """It traps on a zero divisor, and on the lowest integer over -1."""
    negates = b.equals(-1) & (b < 0)
    safe = select(b.equals(0) | negates, 1, b)
    quotient = a // safe
    rest = a - quotient * safe
    crosses = rest.differs(0) & (rest < 0).differs(b < 0)
    return select(b.equals(0), 0, select(negates, -a, quotient - crosses.to(a.dtype)))
