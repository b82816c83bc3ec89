"""Sorting and searching. Every order is stable and puts NaN last, so it does not depend on the layout."""

from dataclasses import replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, as_int, check_choice, with_extent
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import indexing
from nkern.infer.functions.arithmetic import own_dtype
from nkern.infer.functions.indexing import elements_at, take
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import expand_dims, flattened_if_none, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import B
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import Operand, as_value, astype, type_of, where, widen
from nkern.infer.primitives.movement import along
from nkern.infer.primitives.promotion import clamped
from nkern.infer.transforms import gradients

# With this many lines for each rank, splitting the lines instead is balanced, and takes one exchange.
_LINES = 8
# Comparing an element with so many others is quicker than a search.
_COMPARED = 512

Algorithm = Literal["quicksort", "mergesort", "heapsort", "stable"]
_Array = TypeVar("_Array")


class TopKResult(NamedTuple, Generic[_Array]):
    """What `top_k` returns."""

    values: _Array
    indices: _Array


@function
def sort(
    x: Value, /, axis: int | None = -1, kind: Algorithm | None = None, *, descending: bool = False, stable: bool = True
) -> Value:
    """Return the elements in order along an axis. On a split axis it is a sample sort, and shards keep their sizes.

    `stable=False` and NumPy's `kind` may permit any order of equal elements, and get the stable one.

    >>> nk.sort(nk.asarray([3, 1, 2]), descending=True).tolist()
    [3, 2, 1]
    """
    check_choice("kind", kind, Literal[None, Algorithm])
    x, index = flattened_if_none(x, axis)
    result = astype(_sorted(widen(x), index, bool(descending), False), x.dtype)
    return gradients.as_if(result, lambda x: elements_at(x, argsort(x, index, descending=descending), index), x)


@function
def argsort(
    x: Value, /, axis: int | None = -1, kind: Algorithm | None = None, *, descending: bool = False, stable: bool = True
) -> Value:
    """Return the positions that `sort` takes its elements from.

    >>> nk.argsort(nk.asarray([30, 10, 20])).tolist()
    [1, 2, 0]
    """
    check_choice("kind", kind, Literal[None, Algorithm])
    x, axis = flattened_if_none(x, axis)
    return _sorted(widen(x), axis, bool(descending), True)


def _sorted(x: Value, axis: int, descending: bool, gives_positions: bool) -> Value:
    spec = shards.settled(x)
    options = dict[str, Any](axis=axis, descending=descending)
    lines = max((extent for a, extent in enumerate(x.shape) if a != axis), default=0)
    routine = "argsort" if gives_positions else "sort"
    result = replace(spec, dtype=dtypes.int64) if gives_positions else spec
    if not shards.is_split(spec, axis) or lines >= _LINES * x.placement.size or not x.size:
        return calls.call_along(routine, [x], [(x.shape, result.dtype)], **options)[0]
    specs = [result, spec] if gives_positions else [result]
    runs = shards.call_each(routine, [x], [spec], specs, **options)[::-1]
    mesh_axes = spec.splitters(axis)
    return shards.call_each("merge", runs, specs[::-1], [result], mesh_axes, **options, cuts=spec.cuts[axis])[0]


@function
def top_k(
    x: Value, /, k: int, axis: int = -1, *, mode: Literal["largest", "smallest"] = "largest"
) -> TopKResult[Value]:
    """Return the `k` "largest" or "smallest" elements along an axis, in order, and their positions.

    >>> nk.top_k(nk.asarray([3, 9, 5]), 2).indices.tolist()
    [1, 2]
    """
    axis = as_axis(axis, x.ndim)
    k = as_int(k, "k")
    if mode not in ("largest", "smallest"):
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "largest" or "smallest".')
    if k < 0:
        raise ShapeError(f"k is {k}, which is negative.")
    if k > x.shape[axis]:
        raise ShapeError(f"k is {k}, but the axis has {x.shape[axis]} elements.")
    dtypes.check_ordered(x.dtype)
    wide = widen(x)
    options = dict[str, Any](axis=axis, descending=mode == "largest")
    spec = shards.settled(wide)
    found = None
    if shards.is_split(spec, axis):
        # Each rank sends only its own first k, as candidates.
        if 2 * k * len(shards.pieces(spec, axis)) > x.shape[axis] and x.nbytes >= indexing.ROUTED:
            # The candidates would be most of the tensor.
            order = along(argsort(x, axis, descending=mode == "largest"), axis, 0, k)
            return TopKResult(elements_at(x, order, axis), order)
        few = shards.at_most(spec, axis, k)
        candidates = shards.call_each("top_k", [wide], [spec], [few, replace(few, dtype=dtypes.int64)], **options)
        wide, found = (shards.boxed(y, shards.whole_along(y.spec, axis)) for y in candidates)
    shape = with_extent(x.shape, axis, k)
    results = [(shape, wide.dtype), (shape, dtypes.int64)]
    values, order = calls.call_along("top_k", [wide], results, **options)
    order = order if found is None else elements_at(found, order, axis)
    values = gradients.as_if(astype(values, x.dtype), lambda x: elements_at(x, order, axis), x)
    return TopKResult(values, order)


@function
def searchsorted(
    x1: Value, x2: Operand, /, side: Literal["left", "right"] = "left", sorter: Value | None = None
) -> Value:
    """Return where each of `x2` would go in the sorted vector `x1`."""
    if x1.ndim != 1 or (sorter is not None and sorter.shape != x1.shape):
        raise ShapeError("it searches one vector, and a sorter has that vector's shape.")
    if side not in ("left", "right"):
        raise ArgumentError(f"side is {side!r}.", 'Pass "left" or "right".')
    line = x1 if sorter is None else take(x1, sorter, 0)
    if type_of(x2) is int and line.dtype in dtypes.INTEGERS:
        # A Python integer need not fit the vector's dtype. Then it is below every element, or above them all.
        nearest, fits = clamped(x2, line.dtype, line)
        within = searchsorted(line, as_value(nearest, line.dtype, line), side)
        return where(as_value(fits, dtypes.bool_, line), within, (cast(int, x2) > 0) * line.shape[0])
    # As in NumPy, any other Python number counts as an array of its own dtype.
    dtype = dtypes.promote(line.dtype, own_dtype(x2))
    operands = [widen(astype(line, dtype)), widen(as_value(x2, dtype, line))]
    return calls.call("searchsorted", "n, ... -> ...", operands, [(operands[1].shape, dtypes.int64)], side=side)[0]


@function
def isin(x1: Value, x2: Value, /, *, invert: bool = False) -> Value:
    """Return where an element of `x1` equals one of `x2`."""
    if not x2.size:
        return x1.graph.full(replace(shards.settled(x1), dtype=dtypes.bool_), bool(invert))
    if x2.size <= _COMPARED:
        x2 = shards.boxed(x2, x2.spec.moved(sbp=B))
        found = reduce(expand_dims(x1, -1) == reshape(x2, -1), "max", -1, False)
    elif {x1.dtype, x2.dtype} <= {*dtypes.INTEGERS} and dtypes.promote(x1.dtype, x2.dtype) == dtypes.float64:
        found = _isin_across_signs(x1, x2)
    else:
        line = sort(reshape(x2, -1), 0)
        counts = searchsorted(line, x1, "right") - searchsorted(line, x1, "left")
        found = (counts > 0) & (x1 == x1)
    return ~found if invert else found


def _isin_across_signs(x: Value, among: Value) -> Value:
    """One is uint64 and the other signed. Cast to int64, they match falsely only below zero."""
    bits = astype(x, dtypes.int64)
    return isin(bits, astype(among, dtypes.int64)) & (bits >= 0)
