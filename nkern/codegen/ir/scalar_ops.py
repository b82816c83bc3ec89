"""The code for each scalar op, with NumPy's results at the edges."""

import functools
import operator
from collections.abc import Callable

from nkern.codegen.ir import sampling
from nkern.codegen.ir.flow import Flow, Variable
from nkern.codegen.ir.vectors import Vec, matched, select


def apply(emitter: Flow, name: str, arguments: list[Vec]) -> Vec:
    """Return a scalar op's result, before any rounding to a half type."""
    if name == "where":
        return select(*arguments)
    arguments = matched(*arguments)
    kind = arguments[0].dtype.kind
    if name == "pow" and kind != "f":
        return _integer_power(emitter, *arguments)
    return _OPS[_LOGICAL.get(name, name) if kind == "b" else name](*arguments)


def maximum(a: Vec, b: Vec) -> Vec:
    """Return the larger, or NaN if either is."""
    return select(a.differs(a), a, select(a > b, a, b))


def minimum(a: Vec, b: Vec) -> Vec:
    """Return the smaller, or NaN if either is."""
    return select(a.differs(a), a, select(a < b, a, b))


def _divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Round the quotient down, and give the remainder the divisor's sign. An integer over zero gives zeros."""
    if a.dtype.kind == "f":
        rest = a % b
        crosses = rest.differs(0) & (rest < 0).differs(b < 0)
        exact = (a - rest) / b - crosses.to(a.dtype)
        quotient = exact.intrinsic("floor")
        quotient += (exact - quotient > 0.5).to(a.dtype)
        quotient = select(exact.equals(0), a.constant(0).intrinsic("copysign", a / b), quotient)
        rest = select(rest.equals(0), rest.intrinsic("copysign", b), select(crosses, rest + b, rest))
        return select(b.equals(0), a / b, quotient), rest
    # The machine traps on a zero divisor, and on the lowest integer over -1.
    negates = b.equals(-1) & (b < 0)
    safe = select(b.equals(0) | negates, 1, b)
    quotient = a // safe
    rest = a - quotient * safe
    crosses = rest.differs(0) & (rest < 0).differs(b < 0)
    quotient = select(b.equals(0), 0, select(negates, -a, quotient - crosses.to(a.dtype)))
    return quotient, select(crosses, rest + b, rest)


def _integer_power(emitter: Flow, base: Vec, exponent: Vec) -> Vec:
    result, square, left = Variable(base.constant(1)), Variable(base), Variable(exponent)
    with emitter.repeat(lambda: (left.value > 0).folded(operator.or_)):
        result.value *= select((left.value & 1).differs(0), square.value, 1)
        square.value *= square.value
        left.value >>= 1
    return result.value


def _shift(shift: Callable[[Vec, Vec | int], Vec], x: Vec, places: Vec) -> Vec:
    """A shift by the width or more is undefined in LLVM. NumPy shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    return select((places >= 0) & (places <= last), shift(x, places & last), shift(shift(x, last), 1))


def _intrinsic(name: str) -> Callable[..., Vec]:
    return lambda x, *others: x.intrinsic(name, *others)


_LOGICAL = {"add": "bitwise_or", "multiply": "bitwise_and"}
_OPS: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": functools.partial(_shift, operator.lshift),
    "bitwise_right_shift": functools.partial(_shift, operator.rshift),
    "equal": Vec.equals,
    "not_equal": Vec.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    **sampling.OPS,
    "cast": lambda x: x,
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "pow", "sin", "cos")},
    **{name: _intrinsic(name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "ndtr")},
    **{name: _intrinsic(name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: _intrinsic(name) for name in ("log2", "log10", "atan2", "hypot", "nextafter", "copysign")},
}
