"""The code for each scalar op, with NumPy's results at the edges."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from nkern.backends.llvm import division
from nkern.backends.llvm.flow import Flow, Variable
from nkern.backends.llvm.vectors import Vec, matched, select
from nkern.infer.primitives import sampling


def apply(emitter: Flow, name: str, arguments: list[Vec]) -> Vec:
    """Return a scalar op's result, before any rounding to a half type."""
    if name == "where":
        return select(*arguments)
    if name in ("floor_divide", "remainder"):
        return division.floored(emitter, *arguments)[name == "remainder"]
    arguments = matched(*arguments)
    kind = arguments[0].dtype.kind
    if name == "pow" and kind != "f":
        return _integer_power(emitter, *arguments)
    if name not in _OPS:
        return emitter.elementary(name, *arguments)
    return _OPS[_LOGICAL.get(name, name) if kind == "b" else name](*arguments)


def maximum(a: Vec, b: Vec) -> Vec:
    """Return the larger, or NaN if either is."""
    return select(a.differs(a), a, select(a > b, a, b))


def minimum(a: Vec, b: Vec) -> Vec:
    """Return the smaller, or NaN if either is."""
    return select(a.differs(a), a, select(a < b, a, b))


def _hypot(x: Vec, y: Vec) -> Vec:
    """Scaling by a power of two keeps the squares in range."""
    top, larger = np.finfo(x.dtype).maxexp, abs(x).at_least(abs(y))
    limit, factor = 2.0 ** (top * 2 // 5), 2.0 ** (top * 3 // 4)

    def scale(by: float) -> Vec:
        return select(larger > limit, 1 / by, select(larger < 1 / limit, x.constant(by), 1))

    a, b = x * scale(factor), y * scale(factor)
    result = a.fma(a, b * b).intrinsic("sqrt") * scale(1 / factor)
    return select(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, result)


def _nextafter(x: Vec, toward: Vec) -> Vec:
    """Floats of one sign are in the order of their bits."""
    step = select((x < toward) ^ (x < 0), x.bits.constant(1), -1)
    least = x.bits.constant(1).viewed(x.dtype).intrinsic("copysign", toward)
    moved = select(x.equals(0), least, (x.bits + step).viewed(x.dtype))
    return select((x < toward) | (x > toward), moved, select(x.differs(x), x, toward))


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
    **{name: getattr(sampling, name) for name in ("threefry", "multiply_high", "portable_log", "normal_tail")},
    "cast": lambda x: x,
    "round": _intrinsic("rint"),
    "hypot": _hypot,
    "nextafter": _nextafter,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
}
