"""Elementwise functions of values, with NumPy's promotion. Python scalars and run-time numbers mix in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.errors import ArgumentError, DTypeError, ShapeError
from nkern.infer.functions import calls, complexes
from nkern.infer.ir.builtin import Box, Broadcast
from nkern.infer.ir.numbers import Number, is_wide
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.scalar import SCALAR_OPS

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value

    Operand = Value | Number | Scalar

SIMPLE_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
_NEGATIVE_POWER = "integers cannot be raised to a negative power, such as {}."
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def takes(scalars: Sequence[int] = (), none: Sequence[int] = ()) -> Callable[[_Function], _Function]:
    """Mark the positions at which a function takes weak scalars, and None. Any other operand is made a value."""

    def mark(function: _Function) -> _Function:
        function.__dict__.update(scalar_positions=scalars, none_positions=none)
        return function

    return mark


def may_share(function: _Function) -> _Function:
    """Mark a function whose results need no memory of their own: they are views, or no user gets them."""
    function.__dict__.update(may_share=True)
    return function


def gives_arrays(function: _Function) -> _Function:
    """Mark a function whose 0-d results are arrays rather than scalars. They can change, and may stay pending."""
    function.__dict__.update(gives_arrays=True)
    return function


def is_scalar(x: Any) -> bool:
    """Return whether `x` is a Python scalar or a run-time number."""
    return isinstance(x, (int, float, complex, Number))


def type_of(x: Operand) -> DType | type:
    """Return an operand's part in promotion."""
    return x.type if isinstance(x, Number) else type(x) if isinstance(x, int | float | complex) else x.dtype


def own_dtype(x: Operand) -> DType:
    """Return the dtype of the array that NumPy would make of an operand alone."""
    return dtypes.uint64 if is_wide(x) else dtypes.promote(type_of(x))


def astype(x: Value, dtype: Any) -> Value:
    """Return `x` converted to `dtype`."""
    dtype = dtypes.as_dtype(dtype)
    if dtypes.is_complex(x.dtype) and dtype == dtypes.bool_:
        return x != 0
    if dtypes.is_complex(x.dtype) and not dtypes.is_complex(dtype):
        raise DTypeError(
            f"converting {x.dtype} to {dtype} would lose the imaginary part.", "Take nk.real or abs first."
        )
    return x if x.dtype == dtype else x.graph.add(Map("cast", dtype=dtype), [x])


def accumulator(dtype: DType) -> DType:
    """Return the type of a sum or product: 64 bits for integers and bools."""
    return dtype if dtypes.is_inexact(dtype) else dtypes.uint64 if dtypes.kind(dtype) == "u" else dtypes.int64


def widen(x: Value) -> Value:
    """Return a half type as float32, and anything else as it is."""
    return astype(x, dtypes.widened(x.dtype))


def as_value(x: Operand, dtype: DType, beside: Value) -> Value:
    """Return `x` as a value of `dtype`. A scalar goes on the placement of `beside`."""
    if isinstance(x, int | float | complex | Number):
        return beside.graph.scalar(x, dtype, beside.placement)
    return astype(x, dtype)


def first_value(*operands: Any) -> Value:
    """Return the first operand that is not a scalar."""
    found: Value = next(x for x in operands if not is_scalar(x))
    return found


def apply(name: str, dtype: DType, *operands: Operand) -> Value:
    """Add a scalar op of operands converted to `dtype`."""
    beside = first_value(*operands)
    values = [as_value(x, dtype, beside) for x in operands]
    if dtypes.is_complex(dtype) and (result := complexes.applied(name, *values)) is not None:
        return result
    return beside.graph.add(Map(name), values)


@takes(scalars=(1, 2))
def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Return `a` where `condition` is true, and `b` elsewhere."""
    dtype = dtypes.promote(type_of(a), type_of(b))
    beside = first_value(condition, a, b)
    operands = [as_value(condition, dtypes.bool_, beside), as_value(a, dtype, beside), as_value(b, dtype, beside)]
    return beside.graph.add(Map("where"), operands)


def checked(x: Value, valid: Value, kind: str, message: str) -> Value:
    """Return the integers `x`, reporting at run time one that is not `valid`. It replaces `{}` in `message`."""
    return x.graph.add(Map("check", fault=(kind, message)), [valid, x])


def _is_complex(x: Operand) -> bool:
    return dtypes.is_complex(dtypes.promote(type_of(x)))


def _binary(name: str, a: Operand, b: Operand) -> Value:
    dtype = dtypes.promote(type_of(a), type_of(b))
    if dtypes.is_complex(dtype) and name in ("multiply", "divide"):
        z, factor = (b, a) if name == "multiply" and _is_complex(b) else (a, b)
        if _is_complex(factor):
            return apply(name, dtype, a, b)
        # A real factor scales each part, so an infinite part leaves the other alone.
        z = as_value(z, dtype, first_value(a, b))
        return complexes.joined(*(_binary(name, part(z), factor) for part in (complexes.real, complexes.imag)))
    if name == "divide" and not dtypes.is_float(dtype):
        dtype = dtypes.float64
    elif dtype == dtypes.bool_ and name != "subtract" and "b" not in SCALAR_OPS[name].kinds:
        dtype = dtypes.int8
    if name == "pow" and dtypes.kind(dtype) == "i":
        b = _non_negative(b, dtype)
    return apply(name, dtype, a, b)


def _non_negative(exponent: Operand, dtype: DType) -> Operand:
    if isinstance(exponent, Number):
        return exponent.tape.apply(_non_negative, exponent, dtype)
    if isinstance(exponent, int | float | complex | np.generic):
        if exponent.real < 0:
            raise ArgumentError(_NEGATIVE_POWER.format(exponent), "Cast the base to a float.")
        return exponent
    value = astype(exponent, dtype)
    return checked(value, value >= 0, "value", _NEGATIVE_POWER)


def _compare(name: str, a: Operand, b: Operand) -> Value:
    """Integers compare exactly, even where no dtype holds both."""
    types = [type_of(a), type_of(b)]
    dtype = dtypes.promote(*types)
    integers = all(t is int or (not isinstance(t, type) and t in dtypes.INTEGERS) for t in types)
    weak = any(t is int for t in types)
    if integers and (is_wide(a) or is_wide(b)):
        return _compare_wide(name, a, b, dtype)
    if integers and (dtype == dtypes.float64 or (weak and dtype == dtypes.uint64)):
        # One side is uint64 and the other may be negative, which settles the comparison.
        on_left = isinstance(types[0], type) or types[0] != dtypes.uint64
        signed: Any = a if on_left else b
        if_negative = name in ("not_equal", *(("less", "less_equal") if on_left else ("greater", "greater_equal")))
        unsigned = signed * (signed >= 0)
        return where(
            signed < 0, if_negative, apply(name, dtypes.uint64, *((unsigned, b) if on_left else (a, unsigned)))
        )
    if integers and weak:
        dtype = dtypes.int64
    return apply(name, dtype, a, b)


def _compare_wide(name: str, a: Operand, b: Operand, dtype: DType) -> Value:
    """A number that the dtype does not hold compares with every element as it does with zero."""
    beside = first_value(a, b)
    number = b if beside is a else a
    nearest, fits = clamped(number, dtype, beside)
    within = apply(name, dtype, *((a, nearest) if beside is a else (nearest, b)))
    compare = _COMPARISONS[name]
    return where(as_value(fits, dtypes.bool_, beside), within, compare(0, b) if beside is a else compare(a, 0))


def clamped(number: Any, dtype: DType, beside: Value) -> tuple[Any, Any]:
    """Return the integer of `dtype` that is nearest to a Python one, and whether that is the number itself."""
    tape = beside.graph.tape
    above_least = tape.apply(max, number, dtypes.identity("max", dtype))
    nearest = tape.apply(min, above_least, dtypes.identity("min", dtype))
    return nearest, nearest == number


def simple_power(x: Value, exponent: float, exponent_type: type) -> Value:
    """Return `x` to one of `SIMPLE_POWERS`, by products and square roots."""
    dtype = dtypes.promote(x.dtype, exponent_type)
    if not dtypes.is_inexact(dtype):
        _non_negative(exponent, dtype)
    if x.dtype == dtypes.bool_ and exponent == 2 and exponent_type is int:
        return astype(x, dtypes.int8)
    result = base = widen(astype(x, dtype))
    if exponent == -0.5 and dtypes.is_float(dtype):
        # NumPy takes this one for a general power, which ignores the signs of zero and infinity.
        base = where(base == -math.inf, math.inf, base + 0.0)
    if abs(exponent) == 0.5:
        result = UNARY["sqrt"](base)
    if exponent < 0:
        result = base = 1 / result
    for _ in range(int(abs(exponent)) - 1):
        result = result * base
    return astype(result, dtype)


def _plain(name: str, x: Value) -> Value:
    return apply(name, x.dtype, x)


def _float_for(*operands: Operand) -> DType:
    """Two integer types need only a float that holds each, as NumPy has it, and not one for their promotion."""
    types = list(map(type_of, operands))
    exact = [dtypes.floating(t) for t in types if not isinstance(t, type) and t in dtypes.INTEGERS]
    return dtypes.promote(*exact) if exact[1:] else dtypes.floating(dtypes.promote(*types))


def _floating(name: str, *operands: Operand) -> Value:
    return apply(name, _float_for(*operands), *operands)


def _exp_less_one(x: Value) -> Value:
    """NumPy's complex `expm1` misses the standard's special cases, which follow from those of `exp`."""
    result = _floating("expm1", x)
    return where(_is_finite(x), result, _floating("exp", x) - 1) if dtypes.is_complex(x.dtype) else result


def _next_after(a: Operand, b: Operand) -> Value:
    """Half types are worked in float32, whose own step would round away. Theirs is the nearest to this one."""
    if not dtypes.is_half(dtype := _float_for(a, b)):
        return _floating("nextafter", a, b)
    x, y, limits = *(widen(as_value(z, dtype, first_value(a, b))) for z in (a, b)), dtypes.limits(dtype)
    step = _binary("maximum", abs(x) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal))
    moved = where(_is_infinite(x), float(limits.max), x + where(x < y, step, -step))
    return astype(where(x == y, y, where(y != y, y, where(x == 0, moved, _floating("copysign", moved, x)))), dtype)


def _rounding(name: str, x: Value) -> Value:
    return _plain(name, x) if dtypes.is_inexact(x.dtype) else x


def rounded(x: Value, decimals: int) -> Value:
    """Return the nearest number that has so many decimals. As in NumPy, it is scaled, rounded and scaled back."""
    decimals = max(min(as_int(decimals, "decimals"), 308), -308)
    if decimals == 0 or (decimals > 0 and not dtypes.is_inexact(x.dtype)):
        return _rounding("round", x)
    scale, wide = 10.0 ** abs(decimals), widen(x)
    return astype(
        _plain("round", wide * scale) / scale if decimals > 0 else _plain("round", wide / scale) * scale, x.dtype
    )


def _logical(name: str, *operands: Operand) -> Value:
    return apply(name, dtypes.bool_, *operands)


def _is_infinite(x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return _is_infinite(complexes.real(x)) | _is_infinite(complexes.imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) == math.inf


def _is_finite(x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return _is_finite(complexes.real(x)) & _is_finite(complexes.imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) < math.inf


def logistic(x: Value) -> Value:
    """An exponential that overflows gives the right limit, zero, but would make the primitives' gradient NaN."""
    return x.graph.derive(1 / (1 + UNARY["exp"](-x)), lambda g, y, _: [g * (y * (1 - y))], [x])


def _log_add_exp(a: Operand, b: Operand) -> Value:
    """Equal infinities have no difference, so they count as any equal pair does."""
    dtype, beside = _float_for(a, b), first_value(a, b)
    a, b = (widen(as_value(x, dtype, beside)) for x in (a, b))
    gap = where(a == b, 0, a - b)
    result = _binary("maximum", a, b) + UNARY["log1p"](UNARY["exp"](-abs(gap)))

    def pull(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
        gap = where(_is_infinite(a) & (a == b), 0, a - b)
        return [g * logistic(x) for x in (gap, -gap)]

    wide = [x if x.shape == result.shape else x.graph.add(Broadcast(result.shape), [x]) for x in (a, b)]
    return astype(calls.derived(result, pull, wide), dtype)


def _angle(x: Value) -> Value:
    """That of a real number is 0 or pi, and has no gradient."""
    result = _floating("atan2", complexes.imag(x), complexes.real(x))
    return result if dtypes.is_complex(x.dtype) else x.graph.stopped(result)


def _sign(x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        # As in NumPy, a number that has one infinite part points along that part's axis.
        parts = [part(x) for part in (complexes.real, complexes.imag)]
        is_far = _is_infinite(parts[0]) ^ _is_infinite(parts[1])
        axial = complexes.joined(*(where(_is_infinite(part), _sign(part), 0) for part in parts))
        direction = where(x == 0, 0, x / where(x == 0, 1, abs(x)))
        return where(is_far & (x == x), axial, direction)
    return where(x > 0, 1, where(x < 0, -1 if dtypes.kind(x.dtype) != "u" else 0, abs(x)))


@takes(scalars=(1, 2), none=(1, 2))
def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Return `x` held between two bounds, either of which may be None."""
    x = astype(x, dtypes.promote(x.dtype, *(type_of(bound) for bound in (low, high) if bound is not None)))
    for name, bound, limit in (("maximum", low, max), ("minimum", high, min)):
        if bound is not None and type_of(bound) is int and x.dtype in dtypes.INTEGERS:
            # A bound beyond the dtype's range holds nothing back.
            bound = x.graph.tape.apply(limit, bound, dtypes.identity(name[:3], x.dtype))
        x = x if bound is None else _binary(name, x, bound)
    return x


@takes(scalars=(1,))
def in_place(x: Value, other: Operand, function: Callable[[Value, Any], Value]) -> Value:
    """Return what `x` becomes under an operator such as `+=`: it keeps its shape, dtype and splits."""
    result = function(x, other)
    if result.shape != x.shape:
        raise ShapeError(f"the result, of shape {result.shape}, does not fit the left operand.", "Write x = x + y.")
    order = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4}
    if order[dtypes.kind(result.dtype)] > order[dtypes.kind(x.dtype)]:
        raise DTypeError(f"the result, of {result.dtype}, does not fit the left operand.", "Write x = x + y.")
    return laid_out_as(astype(result, x.dtype), x)


def laid_out_as(result: Value, x: Value) -> Value:
    """Return `result` with the splits of `x`. It stays pending only where both are."""
    resolve = [m for m, entry in enumerate(x.sbp) if entry is not result.sbp[m]]
    spec = replace(x.spec.resolved(resolve), dtype=result.dtype, boxing_disabled=result.spec.boxing_disabled)
    return calls.boxed(result, spec)


@may_share
def moved(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `x` on another placement or SBP."""
    return x.graph.box(x, x.spec.moved(placement, sbp))


def moved_by_user(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `moved`, with an SBP that an automatic choice of layouts will keep."""
    spec = x.spec.moved(placement, sbp)
    return x.graph.box(x, spec) if sbp is None else x.graph.add(Box(spec, is_stated=True), [x])


@gives_arrays
def left_pending(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `moved_by_user` of a 0-d value that is to be pending, as no scalar is."""
    return moved_by_user(x, placement, sbp)


def disable_boxing(x: Value, disabled: bool) -> Value:
    """Return `x`, with its boxing disabled or not."""
    return x.graph.box(x, replace(x.spec, boxing_disabled=bool(disabled)))


def _each(function: Callable[..., Value], names: str) -> dict[str, Callable[..., Value]]:
    return {name: functools.partial(function, name) for name in names.split()}


UNARY: dict[str, Callable[..., Value]] = {
    **_each(_plain, "negative abs bitwise_invert"),
    **_each(_floating, "sqrt exp log log1p tanh erf sin cos"),
    **_each(_floating, "tan asin acos atan sinh cosh asinh acosh atanh log2 log10"),
    **_each(_rounding, "floor ceil trunc round"),
    "expm1": _exp_less_one,
    "positive": lambda x: x,
    "square": lambda x: simple_power(x, 2, int),
    "reciprocal": lambda x: 1 / x,
    "sign": _sign,
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "signbit": lambda x: _compare("less", _floating("copysign", 1, x), 0),
    "real": complexes.real,
    "imag": complexes.imag,
    "conj": complexes.conj,
    "angle": _angle,
    "logical_not": functools.partial(_logical, "bitwise_invert"),
}

BINARY: dict[str, Callable[..., Value]] = {
    **_each(_binary, "add subtract multiply divide floor_divide remainder pow maximum minimum"),
    **_each(_binary, "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    **_each(_floating, "atan2 hypot copysign"),
    "nextafter": _next_after,
    "logaddexp": _log_add_exp,
    **{name: functools.partial(_compare, name) for name in _COMPARISONS},
    **{f"logical_{name}": functools.partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor")},
}
for _function in BINARY.values():
    takes(scalars=(0, 1))(_function)
