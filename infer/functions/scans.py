"""Running sums and products, and their gradients. Along a split axis, ranks exchange only each piece's total.

Each piece is scanned on its own, and then combined with the running total of the pieces before it. A piece's last
result is thus the very number from which the next one starts. So, as on one rank, adding 0 repeats a result, and adding
a positive number never lowers it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis
from nkern.infer.errors import AxisError
from nkern.infer.functions import calls
from nkern.infer.functions.arithmetic import accumulator, astype, where, widen
from nkern.infer.functions.complexes import conj
from nkern.infer.functions.shapes import along, concat, filled, reshape
from nkern.infer.functions.singular import multiply_or_zero
from nkern.infer.ir.factors import numbered
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.reduction import Reduce

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


def cumulative(x: Value, kind: str, axis: int | None, dtype: Any, include_initial: bool) -> Value:
    """Return the running "sum" or "prod"."""
    if axis is None and x.ndim > 1:
        raise AxisError(f"it needs an axis for {x.ndim} dimensions.", "Pass axis=, or flatten the tensor first.")
    x = astype(x if x.ndim else reshape(x, 1), accumulator(x.dtype) if dtype is None else dtype)
    axis = as_axis(axis or 0, x.ndim)
    result = astype(scan(astype(x, dtypes.int64) if x.dtype == dtypes.bool_ else widen(x), kind, axis), x.dtype)
    return concat([filled(x, axis, 1, int(kind == "prod")), result], axis) if include_initial else result


def scan(x: Value, kind: str, axis: int, backwards: bool = False) -> Value:
    """Return the running sum or product, in the dtype of `x`."""
    if calls.is_split(calls.settled(x), axis) and x.size:
        result = _split_scan(x, kind, axis, backwards)
    else:
        term = numbered(x.ndim, _=[axis])
        operands = [x, filled(x, axis, 1, dtypes.identity(kind, x.dtype))]
        options: dict[str, Any] = {"kind": kind, "axis": axis, "backwards": backwards}
        (result,) = calls.call("scan", f"{term},{term} -> {term}", operands, [(x.shape, x.dtype)], **options)
    pull = _through_product if kind == "prod" else _through_sum
    return calls.derived(result, functools.partial(pull, axis, backwards), [x])


def _split_scan(x: Value, kind: str, axis: int, backwards: bool) -> Value:
    spec = calls.settled(x)
    own = _scan_pieces(x, spec, kind, axis, backwards)
    # A piece's own total can overflow where the running value does not, unless it is a float32 sum, made in float64.
    can_overflow = dtypes.is_inexact(x.dtype) and (kind == "prod" or own.dtype == x.dtype)
    # A GPU's scan is a tree of partial totals on one rank too, so it has no such promise to keep.
    if can_overflow and x.placement.device == "cpu":
        options: dict[str, Any] = {"kind": kind, "axis": axis, "backwards": backwards}
        return calls.call_each("carry", [x, own], [spec, own.spec], [spec], spec.splitters(axis), **options)[0]
    running = scan(_ends(own, axis, backwards), kind, axis, backwards)
    before = _spread(_shifted(running, axis, backwards, dtypes.identity(kind, own.dtype)), own.spec, axis)
    return astype(before + own if kind == "sum" else before * own, x.dtype)


def _scan_pieces(x: Value, spec: TensorSpec, kind: str, axis: int, backwards: bool) -> Value:
    """Return the scan of each piece alone, not yet rounded from 64 bits."""
    stacked = calls.with_pieces(spec, axis, [1] * len(calls.pieces(spec, axis)))
    identities = x.graph.full(stacked, dtypes.identity(kind, x.dtype))
    result = replace(spec, dtype=_running_type(x.dtype))
    options: dict[str, Any] = {"kind": kind, "axis": axis, "backwards": backwards}
    return calls.call_each("scan", [x, identities], [spec, stacked], [result], **options)[0]


def _running_type(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtype


def _one_for_each_piece(spec: TensorSpec, axis: int) -> TensorSpec:
    return calls.with_pieces(spec, axis, [min(extent, 1) for extent in calls.pieces(spec, axis)])


def _ends(x: Value, axis: int, backwards: bool) -> Value:
    """Return, on every rank, the slice at which a scan leaves each piece that is not empty."""
    few = _one_for_each_piece(x.spec, axis)
    ends = calls.each("first" if backwards else "last", [x], [x.spec], few, axis)
    return calls.boxed(ends, calls.whole_along(few, axis))


def _spread(slices: Value, spec: TensorSpec, axis: int) -> Value:
    """Return a value that is laid out as `spec`, in which each piece that is not empty repeats one of `slices`."""
    return calls.each("repeat", [slices], [_one_for_each_piece(spec, axis)], spec, axis)


def _shifted(x: Value, axis: int, backwards: bool, start: Any) -> Value:
    """Return the element that a scan meets before each, or `start` for the first. It is cut as `x` is."""
    if not x.size:
        return x
    first = filled(x, axis, 1, start)
    parts = [along(x, axis, 1, None), first] if backwards else [first, along(x, axis, 0, -1)]
    return calls.boxed(concat(parts, axis), calls.settled(x))


def _through_sum(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    return [scan(g, "sum", axis, not backwards)]


def _through_product(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    """Element i gets `y[i - 1] * s[i]`, where `s[i] = g[i] + x[i + 1] * s[i + 1]`.

    Nothing is divided, so zeros need no care in this derivative or in later ones.
    """
    wide = conj(astype(x, _running_type(x.dtype)))
    later = _recurrence(_shifted(wide, axis, not backwards, 0), astype(g, wide.dtype), axis, not backwards)
    return [astype(multiply_or_zero(_product_before(wide, axis, backwards), later), x.dtype)]


def _product_before(x: Value, axis: int, backwards: bool) -> Value:
    return _shifted(scan(x, "prod", axis, backwards), axis, backwards, 1)


def product_of_others(x: Value, axes: Sequence[int]) -> Value:
    """Return, for each element, the product of the others along some axes, in 64 bits.

    Dividing the whole product by the element would fail at 0, and wherever that product overflows or underflows.
    """
    x = astype(x, _running_type(x.dtype))
    others, is_zero = _products_around(x, axes), astype(x == 0, dtypes.int64)
    has_zero = x.graph.add(Reduce("sum", tuple(axes)), [is_zero]) > is_zero
    # A zero among the others makes their product 0, even if the rest of it has overflowed.
    return where(has_zero & (others != others), 0, others)


def _products_around(x: Value, axes: Sequence[int]) -> Value:
    *outer, axis = axes
    others = _product_before(x, axis, False) * _product_before(x, axis, True)
    if not outer:
        return others
    return others * _products_around(x.graph.add(Reduce("prod", (axis,)), [x]), outer)


def _recurrence(a: Value, b: Value, axis: int, backwards: bool) -> Value:
    """Return the s for which `s[i] = a[i] * s[i - 1] + b[i]`, from 0."""
    spec, options = calls.settled(a), dict[str, Any](axis=axis, backwards=backwards)
    if calls.is_split(spec, axis) and a.size:
        (own,) = calls.call_each("recurrence", [a, b], [spec, spec], [spec], **options)
        factors = _scan_pieces(a, spec, "prod", axis, backwards)
        running = _recurrence(_ends(factors, axis, backwards), _ends(own, axis, backwards), axis, backwards)
        result = own + multiply_or_zero(factors, _spread(_shifted(running, axis, backwards, 0), spec, axis))
    else:
        term = numbered(a.ndim, _=[axis])
        (result,) = calls.call("recurrence", f"{term},{term} -> {term}", [a, b], [(a.shape, a.dtype)], **options)

    def pull(g: Value, s: Value, a: Value, b: Value) -> list[Value]:
        for_b = _recurrence(_shifted(conj(a), axis, not backwards, 0), g, axis, not backwards)
        return [multiply_or_zero(for_b, conj(_shifted(s, axis, backwards, 0))), for_b]

    return calls.derived(result, pull, [a, b])
