"""Elementwise functions of values, with NumPy's promotion. Python scalars and run-time numbers mix in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.dtypes import DType
from nkern.infer.errors import DTypeError, ShapeError
from nkern.infer.ir.builtin import Box, Broadcast
from nkern.infer.ir.numbers import is_wide
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.primitives import calls, promotion, scalar_ops, shards
from nkern.infer.primitives.elementwise import (
    ScalarFunction,
    as_value,
    astype,
    conj,
    divide_or_zero,
    first_value,
    imag,
    joined,
    real,
    type_of,
    where,
    widen,
)

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value
    from nkern.infer.primitives.elementwise import Operand

SIMPLE_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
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


def own_dtype(x: Operand) -> DType:
    """Return the dtype of the array that NumPy would make of an operand alone."""
    return dtypes.uint64 if is_wide(x) else dtypes.promote(type_of(x))


def accumulator(dtype: DType) -> DType:
    """Return the type of a sum or product: 64 bits for integers and bools."""
    return dtype if dtypes.is_inexact(dtype) else dtypes.uint64 if dtypes.kind(dtype) == "u" else dtypes.int64


def simple_power(x: Value, exponent: float, exponent_type: type) -> Value:
    """Return `x` to one of `SIMPLE_POWERS`, by products and square roots."""
    dtype = dtypes.promote(x.dtype, exponent_type)
    if not dtypes.is_inexact(dtype):
        promotion.non_negative(exponent, dtype)
    if x.dtype == dtypes.bool_ and exponent == 2 and exponent_type is int:
        return astype(x, dtypes.int8)
    result = base = widen(astype(x, dtype))
    if exponent == -0.5 and dtypes.is_float(dtype):
        # NumPy takes this one for a general power, which ignores the signs of zero and infinity.
        base = where(base == -math.inf, math.inf, base + 0.0)
    if abs(exponent) == 0.5:
        result = scalar_ops.sqrt(base)
    if exponent < 0:
        result = base = 1 / result
    for _ in range(int(abs(exponent)) - 1):
        result = result * base
    return astype(result, dtype)


def rounded(x: Value, decimals: int) -> Value:
    """Return the nearest number that has so many decimals. As in NumPy, it is scaled, rounded and scaled back."""
    decimals = max(min(as_int(decimals, "decimals"), 308), -308)
    if decimals == 0 or (decimals > 0 and not dtypes.is_inexact(x.dtype)):
        return scalar_ops.round(x)
    scale, wide = 10.0 ** abs(decimals), widen(x)
    return astype(
        scalar_ops.round(wide * scale) / scale if decimals > 0 else scalar_ops.round(wide / scale) * scale, x.dtype
    )


def positive(x: Value) -> Value:
    """Return `+x`, for each element."""
    return x


def square(x: Value) -> Value:
    """Return `x * x`, for each element."""
    return simple_power(x, 2, int)


def reciprocal(x: Value) -> Value:
    """Return `1 / x`, for each element."""
    return 1 / x


def squared_size(z: Value) -> Value:
    """Return `abs(z) ** 2`."""
    if not dtypes.is_complex(z.dtype):
        return z * z
    x, y = real(z), imag(z)
    return x * x + y * y


def root_of_squares(squares: Value) -> Value:
    """Return the square root of a sum of squares. Like `abs`, it has gradient 0 at 0."""
    root = scalar_ops.sqrt(squares)
    return squares.graph.derive(root, lambda g, y, _: [divide_or_zero(g, y + y)], [squares])


def logical_not(x: Value) -> Value:
    """Return where `x` is false, for each element."""
    return scalar_ops.bitwise_invert.apply(dtypes.bool_, x)


@takes(scalars=(0, 1))
def logical_and(x1: Operand, x2: Operand) -> Value:
    """Return where both are true, for each element."""
    return scalar_ops.bitwise_and.apply(dtypes.bool_, x1, x2)


@takes(scalars=(0, 1))
def logical_or(x1: Operand, x2: Operand) -> Value:
    """Return where either is true, for each element."""
    return scalar_ops.bitwise_or.apply(dtypes.bool_, x1, x2)


@takes(scalars=(0, 1))
def logical_xor(x1: Operand, x2: Operand) -> Value:
    """Return where exactly one is true, for each element."""
    return scalar_ops.bitwise_xor.apply(dtypes.bool_, x1, x2)


def isnan(x: Value) -> Value:
    """Return where `x` is NaN, for each element."""
    return x != x


def isinf(x: Value) -> Value:
    """Return where `x` is infinite, for each element."""
    if dtypes.is_complex(x.dtype):
        return isinf(real(x)) | isinf(imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) == math.inf


def isfinite(x: Value) -> Value:
    """Return where `x` is neither NaN nor infinite, for each element."""
    if dtypes.is_complex(x.dtype):
        return isfinite(real(x)) & isfinite(imag(x))
    return abs(astype(x, dtypes.floating(x.dtype))) < math.inf


def signbit(x: Value) -> Value:
    """Return where the sign bit of `x` is set, for each element."""
    return scalar_ops.copysign(1, x) < 0


def logistic(x: Value) -> Value:
    """An exponential that overflows gives the right limit, zero, but would make the primitives' gradient NaN."""
    return x.graph.derive(1 / (1 + scalar_ops.exp(-x)), lambda g, y, _: [g * (y * (1 - y))], [x])


@takes(scalars=(0, 1))
def logaddexp(a: Operand, b: Operand) -> Value:
    """Equal infinities have no difference, so they count as any equal pair does."""
    dtype, beside = promotion.float_type(a, b), first_value(a, b)
    a, b = (widen(as_value(x, dtype, beside)) for x in (a, b))
    gap = where(a == b, 0, a - b)
    result = scalar_ops.maximum(a, b) + scalar_ops.log1p(scalar_ops.exp(-abs(gap)))

    def pull(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
        gap = where(isinf(a) & (a == b), 0, a - b)
        return [g * logistic(x) for x in (gap, -gap)]

    wide = [x if x.shape == result.shape else x.graph.add(Broadcast(result.shape), [x]) for x in (a, b)]
    return astype(calls.derived(result, pull, wide), dtype)


def angle(x: Value) -> Value:
    """That of a real number is 0 or pi, and has no gradient."""
    result = scalar_ops.atan2(imag(x), real(x))
    return result if dtypes.is_complex(x.dtype) else x.graph.stopped(result)


def sign(x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        # As in NumPy, a number that has one infinite part points along that part's axis.
        parts = [part(x) for part in (real, imag)]
        is_far = isinf(parts[0]) ^ isinf(parts[1])
        axial = joined(*(where(isinf(part), sign(part), 0) for part in parts))
        direction = where(x == 0, 0, x / where(x == 0, 1, abs(x)))
        return where(is_far & (x == x), axial, direction)
    return where(x > 0, 1, where(x < 0, -1 if dtypes.kind(x.dtype) != "u" else 0, abs(x)))


@takes(scalars=(1, 2), none=(1, 2))
def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Return `x` held between two bounds, either of which may be None."""
    x = astype(x, dtypes.promote(x.dtype, *(type_of(bound) for bound in (low, high) if bound is not None)))
    for op, bound, limit in ((scalar_ops.maximum, low, max), (scalar_ops.minimum, high, min)):
        if bound is not None and type_of(bound) is int and x.dtype in dtypes.INTEGERS:
            # A bound beyond the dtype's range holds nothing back.
            bound = x.graph.tape.apply(limit, bound, dtypes.identity(limit.__name__, x.dtype))
        x = x if bound is None else op(x, bound)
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
    return shards.boxed(result, spec)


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


_PUBLIC = [op for op in SCALAR_OPS.values() if isinstance(op, ScalarFunction) and op.summary]
_PUBLIC += [scalar_ops.round, real, imag]
UNARY: dict[str, Callable[..., Value]] = {op.name: op for op in _PUBLIC if op.arity == 1}
UNARY |= {f.__name__: f for f in (positive, square, reciprocal, sign, isnan, isinf, isfinite, signbit, angle)}
UNARY |= {"conj": conj, "logical_not": logical_not}
BINARY: dict[str, Callable[..., Value]] = {op.name: op for op in _PUBLIC if op.arity == 2}
BINARY |= {f.__name__: f for f in (logaddexp, logical_and, logical_or, logical_xor)}
