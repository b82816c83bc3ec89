"""The code for each scalar op, with NumPy's results at the edges."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from nkern.backends.llvm import division
from nkern.backends.llvm.flow import Flow, Variable
from nkern.backends.llvm.vectors import Vec, matched, select
from nkern.infer.ir.scalar import ScalarOp, cast
from nkern.infer.primitives import sampling
from nkern.infer.primitives import scalar_ops as ops
from nkern.infer.primitives.elementwise import where


def apply(emitter: Flow, op: ScalarOp, arguments: list[Vec]) -> Vec:
    """Return a scalar op's result, before any rounding to a half type."""
    if op is where:
        return select(*arguments)
    if op is ops.floor_divide:
        return division.floored(*arguments)[0]
    if op is ops.remainder:
        return division.remainder(emitter, *arguments)
    arguments = matched(*arguments)
    kind = arguments[0].dtype.kind
    if op is ops.hypot:
        return _hypot(emitter, *arguments)
    if op is ops.pow and kind != "f":
        return _integer_power(emitter, *arguments)
    if kind == "b":
        op = _LOGICAL.get(op, op)
    return _OPS[op](*arguments) if op in _OPS else arguments[0].intrinsic(op.name, *arguments[1:])


def maximum(a: Vec, b: Vec) -> Vec:
    """Return the larger, or NaN if either is."""
    return select(a.differs(a), a, select(a > b, a, b))


def minimum(a: Vec, b: Vec) -> Vec:
    """Return the smaller, or NaN if either is."""
    return select(a.differs(a), a, select(a < b, a, b))


def _hypot(emitter: Flow, x: Vec, y: Vec) -> Vec:
    """Operands of ordinary size need no scaling."""
    squares = x.fma(x, y * y)
    limit = 2.0 ** (np.finfo(x.dtype).maxexp * 3 // 4)
    is_ordinary = (squares < limit) & (squares > 1 / limit)
    result = Variable(squares.intrinsic("sqrt"))
    with emitter.when((~is_ordinary).any()):
        result.value = _scaled_hypot(x, y)
    return result.value


def _scaled_hypot(x: Vec, y: Vec) -> Vec:
    """Scaling by a power of two keeps the squares in range."""
    larger = abs(x).at_least(abs(y))
    top = np.finfo(x.dtype).maxexp
    limit = 2.0 ** (top * 2 // 5)
    factor = 2.0 ** (top * 3 // 4)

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


_LOGICAL: dict[ScalarOp, ScalarOp] = {ops.add: ops.bitwise_or, ops.multiply: ops.bitwise_and}
# Any other op is the target's function of the same name.
_OPS: dict[ScalarOp, Callable[..., Vec]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: operator.truediv,
    ops.negative: operator.neg,
    ops.abs: abs,
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.bitwise_and: operator.and_,
    ops.bitwise_or: operator.or_,
    ops.bitwise_xor: operator.xor,
    ops.bitwise_invert: operator.invert,
    ops.bitwise_left_shift: functools.partial(_shift, operator.lshift),
    ops.bitwise_right_shift: functools.partial(_shift, operator.rshift),
    ops.equal: Vec.equals,
    ops.not_equal: Vec.differs,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.greater: operator.gt,
    ops.greater_equal: operator.ge,
    ops.threefry: sampling.threefry,
    ops.multiply_high: sampling.multiply_high,
    ops.portable_log: sampling.portable_log,
    ops.normal_tail: sampling.normal_tail,
    cast: lambda x: x,
    ops.round: lambda x: x.intrinsic("rint"),
    ops.nextafter: _nextafter,
}
