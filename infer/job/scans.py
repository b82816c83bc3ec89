"""Running sums and products. Along a split axis, ranks exchange only each piece's total."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis
from nkern.infer.errors import AxisError
from nkern.infer.job import calls
from nkern.infer.job.arithmetic import accumulator, astype, where, widen
from nkern.infer.job.complexes import conj
from nkern.infer.job.shapes import along, concat, filled, reshape
from nkern.infer.ops.factors import numbered

if TYPE_CHECKING:
    from nkern.infer.job.graph import Value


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
    spec, identity = calls.settled(x), dtypes.identity(kind, x.dtype)
    options: dict[str, Any] = {"kind": kind, "axis": axis, "backwards": backwards}
    if not calls.is_split(spec, axis):
        term = numbered(x.ndim, _=[axis])
        operands = [x, filled(x, axis, 1, identity)]
        (result,) = calls.call("scan", f"{term},{term} -> {term}", operands, [(x.shape, x.dtype)], **options)
    else:
        stacked = calls.with_pieces(spec, axis, [1] * len(calls.pieces(spec, axis)))
        if dtypes.is_complex(x.dtype) and kind == "prod":
            (totals,) = calls.call_each("product", [x], [spec], [stacked], axis=axis)
        else:
            totals = calls.each(kind, [x], [spec], stacked, axis)
        running = scan(calls.boxed(totals, calls.whole_along(stacked, axis)), kind, axis, backwards)
        first = filled(x, axis, 1, identity)
        before = [along(running, axis, 1, None), first] if backwards else [first, along(running, axis, 0, -1)]
        (result,) = calls.call_each("scan", [x, concat(before, axis)], [spec, stacked], [spec], **options)
    pull = _through_product if kind == "prod" else _through_sum
    return calls.derived(result, functools.partial(pull, axis, backwards), [x])


def _through_sum(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    return [scan(g, "sum", axis, not backwards)]


def _through_product(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    """Dividing by an element gives the product of the others only before the first zero. After it they are zero."""
    zeros = scan(astype(x == 0, dtypes.int64), "sum", axis, backwards)
    is_first = (x == 0) & (zeros == 1)
    without = scan(where(is_first, 1, x), "prod", axis, backwards)
    before, at_first = (scan(g * conj(products), "sum", axis, not backwards) for products in (y, without))
    return [where(zeros == 0, before / conj(where(zeros == 0, x, 1)), where(is_first, at_first, 0))]
