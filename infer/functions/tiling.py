"""`tile`, `repeat`, `meshgrid` and the broadcasting of several values."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from nkern.infer import dtypes
from nkern.infer.arguments import as_ints, broadcast_shapes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import indexing
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import at_least, broadcast_to, expand_dims, flattened_if_none, lying_along, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import astype


@function
def tile(x: Value, /, reps: int | Sequence[int]) -> Value:
    """Return the whole of `x` so many times along each axis."""
    counts = as_ints(reps, "each of repetitions")
    if min(counts, default=0) < 0:
        raise ArgumentError(f"repetitions {counts} has a negative count.")
    x = at_least(x, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        before = x.shape[:axis]
        extent, *after = x.shape[axis:]
        spread = broadcast_to(expand_dims(x, axis), (*before, count, extent, *after))
        x = x if count == 1 else reshape(spread, (*before, count * extent, *after))
    return x


def repeat_evenly(x: Value, count: int, axis: int | None) -> Value:
    """Return each slice so many times running."""
    x, axis = flattened_if_none(x, axis)
    if count < 0:
        raise ArgumentError(f"a slice cannot be repeated {count} times.")
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, count, *after))
    return reshape(spread, (*before[:-1], before[-1] * count, *after))


def count_repeats(x: Value, repeats: Value, axis: int | None) -> Value:
    """Return how many slices `repeat_each` gives from each piece of the axis."""
    x, axis = flattened_if_none(x, axis)
    return indexing.counts(x, _one_for_each(repeats, x.shape[axis]), axis)


def repeat_each(x: Value, repeats: Value, axis: int | None, found: tuple[int, ...]) -> Value:
    """Return each slice as many times as `repeats` says. `found` is what `count_repeats` gave."""
    x, axis = flattened_if_none(x, axis)
    return indexing.selected(x, _one_for_each(repeats, x.shape[axis]), axis, found)


def _one_for_each(repeats: Value, extent: int) -> Value:
    if repeats.dtype not in dtypes.INTEGERS or repeats.shape not in ((), (1,), (extent,)):
        raise ShapeError(f"repeats must be one integer, or one for each of the {extent} slices.")
    return broadcast_to(astype(repeats, dtypes.int64), extent)


@function
def broadcast_arrays(*arrays: Value) -> tuple[Value, ...]:
    """Return the tensors broadcast against each other. Those that grow are read-only views."""
    shape = broadcast_shapes((), *(x.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@function
def meshgrid(*arrays: Value, indexing: Literal["xy", "ij"] = "xy") -> tuple[Value, ...]:
    """Return a grid of coordinates for each vector. With "xy" rather than "ij", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing is {indexing!r}.", 'Pass "xy" or "ij".')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    return aligned(*(lying_along(reshape(x, -1), axis, len(axes)) for x, axis in zip(arrays, axes, strict=True)))


def aligned(*values: Value) -> tuple[Value, ...]:
    """Return the values broadcast against each other, in the layout that an op of them all would have."""
    grids = broadcast_arrays(*values)
    common = functools.reduce(operator.and_, (grid != 0 for grid in grids)).spec
    return tuple(shards.boxed(grid, replace(common, dtype=grid.dtype)) for grid in grids)
