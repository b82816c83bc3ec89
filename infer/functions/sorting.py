"""Sorting and searching. Every order is stable and puts NaN last, so it does not depend on the layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, as_int
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import indexing
from nkern.infer.functions.arithmetic import own_dtype, takes
from nkern.infer.functions.indexing import elements_at, take
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.shapes import expand_dims, reshape
from nkern.infer.ir.factors import numbered
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import B
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import as_value, astype, type_of, where, widen
from nkern.infer.primitives.movement import along
from nkern.infer.primitives.promotion import clamped
from nkern.infer.transforms import gradients

# With this many lines for each rank, splitting the lines instead is balanced, and takes one exchange.
_LINES = 8
# Comparing an element with so many others is quicker than a search.
_COMPARED = 512


def sort(x: Value, axis: int, descending: bool) -> Value:
    """Return the elements in order along an axis."""
    axis = as_axis(axis, x.ndim)
    result = astype(_sorted(widen(x), axis, bool(descending), False), x.dtype)
    return gradients.as_if(result, lambda x: elements_at(x, argsort(x, axis, descending), axis), x)


def argsort(x: Value, axis: int, descending: bool) -> Value:
    """Return the positions that put the elements in order along an axis."""
    return _sorted(widen(x), as_axis(axis, x.ndim), bool(descending), True)


def _sorted(x: Value, axis: int, descending: bool, gives_positions: bool) -> Value:
    spec, options = shards.settled(x), dict[str, Any](axis=axis, descending=descending)
    lines = max((extent for a, extent in enumerate(x.shape) if a != axis), default=0)
    routine, result = ("argsort", replace(spec, dtype=dtypes.int64)) if gives_positions else ("sort", spec)
    if not shards.is_split(spec, axis) or lines >= _LINES * x.placement.size or not x.size:
        term = numbered(x.ndim, _=[axis])
        return calls.call(routine, f"{term} -> {term}", [x], [(x.shape, result.dtype)], **options)[0]
    specs = [result, spec][: 1 + gives_positions]
    runs = shards.call_each(routine, [x], [spec], specs, **options)[::-1]
    team, cuts = spec.splitters(axis), spec.cuts[axis]
    return shards.call_each("merge", runs, specs[::-1], [result], team, **options, cuts=cuts)[0]


def top_k(x: Value, k: int, axis: int, mode: str) -> tuple[Value, Value]:
    """Return the first `k` of the sorted elements, and their positions. Each rank sends only its own first `k`."""
    axis, k = as_axis(axis, x.ndim), as_int(k, "k")
    if mode not in ("largest", "smallest"):
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "largest" or "smallest".')
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"k is {k}, but the axis has {x.shape[axis]} elements.")
    dtypes.check_ordered(x.dtype)
    wide, options = widen(x), dict[str, Any](axis=axis, descending=mode == "largest")
    spec, found = shards.settled(wide), None
    if shards.is_split(spec, axis):
        if 2 * k * len(shards.pieces(spec, axis)) > x.shape[axis] and x.nbytes >= indexing.ROUTED:
            # The candidates would be most of the tensor.
            order = along(argsort(x, axis, mode == "largest"), axis, 0, k)
            return elements_at(x, order, axis), order
        few = shards.with_pieces(spec, axis, [min(extent, k) for extent in shards.pieces(spec, axis)])
        candidates = shards.call_each("top_k", [wide], [spec], [few, replace(few, dtype=dtypes.int64)], **options)
        wide, found = (shards.boxed(y, shards.whole_along(y.spec, axis)) for y in candidates)
    term, shape = numbered(x.ndim, _=[axis]), (*x.shape[:axis], k, *x.shape[axis + 1 :])
    results = [(shape, wide.dtype), (shape, dtypes.int64)]
    values, order = calls.call("top_k", f"{term} -> {term},{term}", [wide], results, **options)
    order = order if found is None else elements_at(found, order, axis)
    return gradients.as_if(astype(values, x.dtype), lambda x: elements_at(x, order, axis), x), order


@takes(scalars=(1,), none=(2,))
def searchsorted(line: Value, wanted: Any, sorter: Value | None, side: str) -> Value:
    """Return how many elements of a sorted vector come before each of `wanted`. Each piece counts its own."""
    if line.ndim != 1 or (sorter is not None and sorter.shape != line.shape):
        raise ShapeError("it searches one vector, and a sorter has that vector's shape.")
    if side not in ("left", "right"):
        raise ArgumentError(f"side is {side!r}.", 'Pass "left" or "right".')
    line = line if sorter is None else take(line, sorter, 0)
    if type_of(wanted) is int and line.dtype in dtypes.INTEGERS:
        # A Python integer need not fit the vector's dtype. Then it is below every element, or above them all.
        nearest, fits = clamped(wanted, line.dtype, line)
        within = searchsorted(line, as_value(nearest, line.dtype, line), None, side)
        return where(as_value(fits, dtypes.bool_, line), within, (wanted > 0) * line.shape[0])
    # As in NumPy, any other Python number counts as an array of its own dtype.
    dtype = dtypes.promote(line.dtype, own_dtype(wanted))
    operands = [widen(astype(line, dtype)), widen(as_value(wanted, dtype, line))]
    return calls.call("searchsorted", "n, ... -> ...", operands, [(operands[1].shape, dtypes.int64)], side=side)[0]


def isin(x: Value, among: Value, invert: bool) -> Value:
    """Return where an element of `x` equals one of `among`."""
    if not among.size:
        return x.graph.full(replace(shards.settled(x), dtype=dtypes.bool_), bool(invert))
    if among.size <= _COMPARED:
        among = shards.boxed(among, among.spec.moved(sbp=B))
        found = reduce(expand_dims(x, -1) == reshape(among, -1), "max", -1, False)
    elif {x.dtype, among.dtype} <= {*dtypes.INTEGERS} and dtypes.promote(x.dtype, among.dtype) == dtypes.float64:
        found = _isin_across_signs(x, among)
    else:
        line = sort(reshape(among, -1), 0, False)
        counts = searchsorted(line, x, None, "right") - searchsorted(line, x, None, "left")
        found = (counts > 0) & (x == x)
    return ~found if invert else found


def _isin_across_signs(x: Value, among: Value) -> Value:
    """One is uint64 and the other signed. Cast to int64, they match falsely only below zero."""
    bits = astype(x, dtypes.int64)
    return isin(bits, astype(among, dtypes.int64), False) & (bits >= 0)
