"""NumPy's rules for the dtype in which a scalar op is computed. Each takes the op and its operands, and applies it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number, is_wide
from nkern.infer.primitives import elementwise
from nkern.infer.primitives.elementwise import Operand, ScalarFunction, as_value, first_value, type_of, where

# One of Python's operators, such as `operator.lt`.
Comparison = Callable[[Any, Any], Operand]

_NEGATIVE_POWER = "integers cannot be raised to a negative power, such as {}."


def common_type(*operands: Operand) -> DType:
    return dtypes.promote(*map(type_of, operands))


def float_type(*operands: Operand) -> DType:
    """Return the operands' float. As in NumPy it holds each integer type, but not always their promotion."""
    types = [type_of(x) for x in operands]
    floats = [dtypes.floating(each) for each in types if not isinstance(each, type) and each in dtypes.INTEGERS]
    if len(floats) > 1:
        return dtypes.promote(*floats)
    return dtypes.floating(dtypes.promote(*types))


def common(op: ScalarFunction, *operands: Operand) -> Value:
    return op.apply(common_type(*operands), *operands)


def numeric(op: ScalarFunction, *operands: Operand) -> Value:
    """Work in the common type, but take bools as int8."""
    dtype = common_type(*operands)
    return op.apply(dtypes.int8 if dtype == dtypes.bool_ else dtype, *operands)


def floating(op: ScalarFunction, *operands: Operand) -> Value:
    return op.apply(float_type(*operands), *operands)


def rounding(op: ScalarFunction, x: Value) -> Value:
    """Leave integers as they are."""
    return op.apply(x.dtype, x) if dtypes.is_inexact(x.dtype) else x


def product(op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """Work in the common type, unless just one factor is complex."""
    dtype = common_type(a, b)
    if dtypes.is_complex(dtype) and _is_complex(a) != _is_complex(b):
        return _scale_parts(op, b, a) if _is_complex(b) else _scale_parts(op, a, b)
    return op.apply(dtype, a, b)


def quotient(op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """Work in the common type, or for integers in float64."""
    dtype = common_type(a, b)
    if dtypes.is_complex(dtype) and not _is_complex(b):
        return _scale_parts(op, a, b)
    return op.apply(dtype if dtypes.is_inexact(dtype) else dtypes.float64, a, b)


def _is_complex(x: Operand) -> bool:
    return dtypes.is_complex(common_type(x))


def _scale_parts(op: ScalarFunction, z: Operand, factor: Operand) -> Value:
    """A real factor scales each part, so an infinite part leaves the other alone."""
    value = as_value(z, common_type(z, factor), first_value(z, factor))
    return elementwise.joined(op(elementwise.real(value), factor), op(elementwise.imag(value), factor))


def power(op: ScalarFunction, base: Operand, exponent: Operand) -> Value:
    """Promote as `numeric` does, and refuse a negative exponent of integers."""
    dtype = common_type(base, exponent)
    if dtype == dtypes.bool_:
        dtype = dtypes.int8
    if dtypes.kind(dtype) == "i":
        exponent = non_negative(exponent, dtype)
    return op.apply(dtype, base, exponent)


def non_negative(exponent: Operand, dtype: DType) -> Operand:
    """Return an integer exponent, which is checked as soon as its value is known."""
    if isinstance(exponent, Number):
        return exponent.tape.apply(non_negative, exponent, dtype)
    if isinstance(exponent, int | float | complex | np.generic):
        if exponent.real < 0:
            raise ArgumentError(_NEGATIVE_POWER.format(exponent), "Cast the base to a float.")
        return exponent
    value = elementwise.astype(exponent, dtype)
    return elementwise.checked(value, value >= 0, "value", _NEGATIVE_POWER)


def comparison(compare: Comparison, op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """Compare integers exactly, even where no dtype holds both. `compare` is the op on Python's numbers."""
    types = [type_of(a), type_of(b)]
    dtype = dtypes.promote(*types)
    if not all(each is int or (not isinstance(each, type) and each in dtypes.INTEGERS) for each in types):
        return op.apply(dtype, a, b)
    if is_wide(a) or is_wide(b):
        return _compare_wide(compare, op, a, b)
    is_weak = any(each is int for each in types) and not _holds(dtype, a) and not _holds(dtype, b)
    if dtype == dtypes.float64 or (is_weak and dtype == dtypes.uint64):
        return _compare_unsigned(compare, op, a, b)
    return op.apply(dtypes.int64 if is_weak else dtype, a, b)


def _holds(dtype: DType, x: Operand) -> bool:
    """Return whether `x` is a Python integer that is known to fit an integer dtype."""
    return type(x) is int and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


def _compare_unsigned(compare: Comparison, op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """One side is uint64 and the other may be negative, which settles the comparison."""
    left_type = type_of(a)
    is_left_signed = isinstance(left_type, type) or left_type != dtypes.uint64
    signed: Any = a if is_left_signed else b
    unsigned = signed * (signed >= 0)
    is_negative = signed < 0
    if is_left_signed:
        return where(is_negative, compare(-1, 0), op.apply(dtypes.uint64, unsigned, b))
    return where(is_negative, compare(0, -1), op.apply(dtypes.uint64, a, unsigned))


def _compare_wide(compare: Comparison, op: ScalarFunction, a: Operand, b: Operand) -> Value:
    """A number that the dtype does not hold compares with every element as it does with zero."""
    dtype = common_type(a, b)
    value = first_value(a, b)
    nearest, fits = clamped(b if value is a else a, dtype, value)
    within = op.apply(dtype, a, nearest) if value is a else op.apply(dtype, nearest, b)
    condition = as_value(fits, dtypes.bool_, value)
    return where(condition, within, compare(0, b) if value is a else compare(a, 0))


def clamped(number: Operand, dtype: DType, beside: Value) -> tuple[Number, Number]:
    """Return the integer of `dtype` that is nearest to a Python one, and whether that is the number itself."""
    tape = beside.graph.tape
    above_least = tape.apply(max, number, dtypes.identity("max", dtype))
    nearest = tape.apply(min, above_least, dtypes.identity("min", dtype))
    return nearest, nearest == number
