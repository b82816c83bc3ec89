"""A ufunc's `reduce`, `accumulate`, `reduceat` and `at`, for any associative function of two values.

Each takes a number of passes that grows with the logarithm of the length.
"""

from collections.abc import Callable
from typing import TypeAlias

from nkern.infer import dtypes
from nkern.infer.errors import ShapeError
from nkern.infer.functions import indexing, sorting
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import concat, lying_along, squeeze
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import as_value, astype, where
from nkern.infer.primitives.movement import along

Combine: TypeAlias = Callable[[Value, Value], Value]


def reduced(x: Value, combine: Combine, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Return the fold of some axes, none of which is empty."""
    for axis in axes:
        while x.shape[axis] > 1:
            paired = x.shape[axis] // 2 * 2
            leading = (slice(None),) * axis
            pairs = combine(x[(*leading, slice(0, paired, 2))], x[(*leading, slice(1, paired, 2))])
            x = pairs if paired == x.shape[axis] else concat([pairs, along(x, axis, paired, None)], axis)
    return x if keepdims else squeeze(x, axes)


def accumulated(x: Value, combine: Combine, axis: int) -> Value:
    """Return the running fold along an axis. After each pass an element holds the fold of twice as many."""
    span = 1
    while span < x.shape[axis]:
        later = combine(along(x, axis, 0, -span), along(x, axis, span, None))
        x = laid_out_as(concat([along(x, axis, 0, span), later], axis), x)
        span *= 2
    return x


def reduced_between(x: Value, starts: Value, combine: Combine, axis: int) -> Value:
    """Return the fold from each start to the next. What follows a start is taken in spans of 1, 2, 4 and so on."""
    if starts.ndim != 1:
        raise ShapeError(f"the indices have shape {starts.shape}.", "Pass a vector.")
    extent = x.shape[axis]
    starts = indexing.positions(starts, extent, wrap=False)
    result = indexing.slices_at(x, starts, axis)
    if not starts.size:
        return result
    ends = concat([starts[1:], as_value(extent, dtypes.int64, x).reshape(1)])
    remaining = scalar_ops.maximum(ends - starts - 1, 0)
    position = starts + 1
    span = 1
    while span < extent:
        has_span = remaining & span != 0
        part = indexing.slices_at(x, where(has_span, position, 0), axis)
        result = where(lying_along(has_span, axis, x.ndim), combine(result, part), result)
        position = where(has_span, position + span, position)
        x = combine(along(x, axis, 0, -span), along(x, axis, span, None))
        span *= 2
    return result


def added_at(x: Value, index: Value, values: Value) -> Value:
    """Return `x` with each of `values` added to the row that `index` names."""
    wide = dtypes.promote(x.dtype, values.dtype)
    # Narrower integers cannot be scattered. Their sums wrap around in the same way when they are cast back.
    if not dtypes.is_inexact(wide) and wide != dtypes.uint64:
        wide = dtypes.int64
    sums = indexing.added_at(astype(values, wide), index, x.shape[0])
    return laid_out_as(astype(x + sums, x.dtype), x)


def combined_at(x: Value, index: Value, values: Value, combine: Combine) -> Value:
    """Return `x` with each of `values` folded into the row that `index` names.

    Sorting brings a row's values together. The last of their running folds is the one that an assignment keeps.
    """
    order = sorting.argsort(index)
    index = indexing.slices_at(index, order, 0)
    values = indexing.slices_at(values, order, 0)
    span = 1
    while span < index.size:
        is_same_row = lying_along(index[span:] == index[:-span], 0, x.ndim)
        later = where(is_same_row, combine(values[:-span], values[span:]), values[span:])
        values = concat([values[:span], later])
        span *= 2
    new = astype(combine(indexing.slices_at(x, index, 0), values), x.dtype)
    return laid_out_as(indexing.put(x, index, new, 0), x)
