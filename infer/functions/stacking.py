"""NumPy's other ways to join tensors, and the ways to split one."""

import itertools
from collections.abc import Sequence

from nkern.infer.arguments import as_axis, as_int, as_ints
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.marks import may_share
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import at_least, concat, moveaxis
from nkern.infer.ir.graph import Value
from nkern.infer.layout.spec import even_cuts
from nkern.infer.primitives.movement import along


@function
def hstack(arrays: Sequence[Value], /) -> Value:
    """Return vectors joined end to end, or anything else along axis 1."""
    return _side_by_side(arrays, 1)


@function
def column_stack(arrays: Sequence[Value], /) -> Value:
    """Return the tensors joined along axis 1, with each vector as a column."""
    return _side_by_side(arrays, 2)


def _side_by_side(arrays: Sequence[Value], ndim: int) -> Value:
    parts = [at_least(x, ndim).T if x.ndim < 2 else x for x in arrays]
    return concat(parts, 1 if parts and parts[0].ndim > 1 else 0)


@function
def vstack(arrays: Sequence[Value], /) -> Value:
    """Return the tensors joined along axis 0, with each vector as a row."""
    return concat([at_least(x, 2) for x in arrays], 0)


@function
def append(x: Value, /, values: Value, axis: int | None = None) -> Value:
    """Return `concat` of two operands, which are flattened if there is no axis."""
    return concat([x, values], axis)


@function
@may_share
def unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    """Return each slice along an axis."""
    moved = moveaxis(x, axis, 0)
    return tuple(moved[at] for at in range(moved.shape[0]))


@function
@may_share
def split(x: Value, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Return so many equal slices along an axis, or the slices between some indices. Each stays where it lies.

    >>> [part.tolist() for part in nk.split(nk.arange(5), [2])]
    [[0, 1], [2, 3, 4]]
    """
    extent = x.shape[as_axis(axis, x.ndim)]
    count = len(cuts_of(extent, indices_or_sections)) - 1
    if not isinstance(indices_or_sections, tuple | list | range) and extent % count:
        raise ShapeError(f"an axis of extent {extent} has no {count} equal sections.", "Use array_split.")
    return array_split(x, indices_or_sections, axis)


@function
@may_share
def array_split(x: Value, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Return `split`, but the sections' extents may differ by one."""
    axis = as_axis(axis, x.ndim)
    cuts = cuts_of(x.shape[axis], indices_or_sections)
    return [along(x, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


def cuts_of(extent: int, sections: int | Sequence[int]) -> Sequence[int]:
    """Return where each section of an axis begins, and where the last ends."""
    if isinstance(sections, tuple | list | range):
        return (0, *as_ints(sections, "each index"), extent)
    count = as_int(sections, "the number of sections")
    if not 0 < count <= 2**16:
        raise ArgumentError(f"there cannot be {count} sections.")
    return even_cuts(extent, [count])
