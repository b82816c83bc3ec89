"""NumPy's ways to join, split and locate, beyond the array API standard's."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from nkern.api.manipulation import joined, reshape, stack
from nkern.infer.arguments import as_axis, as_int, as_ints, as_list, as_shape
from nkern.infer.errors import ArgumentError, ShapeError, located
from nkern.infer.functions import arithmetic, indexing, shapes
from nkern.infer.ir.graph import Value
from nkern.infer.layout.spec import even_cuts
from nkern.infer.primitives import movement
from nkern.runtime import selecting, view_functions
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.tensor import Tensor


def atleast_1d(x: Any, /) -> Tensor:
    """Return a number as a vector, and anything else as it is."""
    return view_functions.reshaped("atleast_1d", shapes.at_least, x, 1)


def atleast_2d(x: Any, /) -> Tensor:
    """Return a number or a vector as a row, and anything else as it is."""
    return view_functions.reshaped("atleast_2d", shapes.at_least, x, 2)


def _side_by_side(values: Sequence[Value], ndim: int) -> Value:
    parts = [shapes.at_least(x, ndim).T if x.ndim < 2 else x for x in values]
    return shapes.concat(parts, int(parts[0].ndim > 1))


def _one_above_another(values: Sequence[Value], ndim: int) -> Value:
    return shapes.concat([shapes.at_least(x, ndim) for x in values], 0)


@located
def hstack(arrays: Sequence[Any], /) -> Tensor:
    """Return vectors joined end to end, or anything else along axis 1."""
    return call("hstack", joined, as_list(arrays), _side_by_side, 1)


@located
def vstack(arrays: Sequence[Any], /) -> Tensor:
    """Return the tensors joined along axis 0, with each vector as a row."""
    return call("vstack", joined, as_list(arrays), _one_above_another, 2)


@located
def column_stack(arrays: Sequence[Any], /) -> Tensor:
    """Return the tensors joined along axis 1, with each vector as a column."""
    return call("column_stack", joined, as_list(arrays), _side_by_side, 2)


def append(x: Any, /, values: Any, axis: int | None = None) -> Tensor:
    """Return `concat` of two operands, which are flattened if there is no axis."""
    return call("append", joined, (x, values), shapes.concat, axis)


def _cuts(extent: int, sections: Any, are_equal: bool) -> Sequence[int]:
    if isinstance(sections, tuple | list | range):
        return (0, *as_ints(sections, "each index"), extent)
    if not 0 < (count := as_int(sections, "the number of sections")) <= 2**16:
        raise ArgumentError(f"there cannot be {count} sections.")
    if are_equal and extent % count:
        raise ShapeError(f"an axis of extent {extent} has no {count} equal sections.", "Use array_split.")
    return even_cuts(extent, [count])


@arithmetic.may_share
def _parts(x: Value, sections: Any, axis: int, are_equal: bool) -> tuple[Value, ...]:
    cuts = _cuts(x.shape[axis := as_axis(axis, x.ndim)], sections, are_equal)
    return tuple(movement.along(x, axis, *bounds) for bounds in itertools.pairwise(cuts))


def _split(name: str, x: Any, sections: Any, axis: int, are_equal: bool) -> list[Tensor]:
    parts = call_many(name, _parts, (x,), sections, axis, are_equal)
    if not isinstance(x, Tensor):
        return list(parts)
    extent = x.shape[axis]
    return view_functions.sections(
        parts, x, axis, [range(extent)[cut:].start for cut in _cuts(extent, sections, are_equal)[:-1]]
    )


def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Return so many equal slices along an axis, or the slices between some indices. Each stays where it lies."""
    return _split("split", x, _listed(indices_or_sections), axis, True)


def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Return `split`, but the sections' extents may differ by one."""
    return _split("array_split", x, _listed(indices_or_sections), axis, False)


def _listed(x: Any) -> Any:
    return x.tolist() if hasattr(x, "tolist") else x


@located
def flatnonzero(x: Any, /) -> Tensor:
    """Return the positions of the true elements in the flattened tensor."""
    return selecting.nonzero(reshape(x, -1))[0]


@located
def argwhere(x: Any, /) -> Tensor:
    """Return a row for each true element, which holds its position along each axis."""
    x = call("argwhere", shapes.at_least, (x,), 0)
    return stack(selecting.nonzero(atleast_1d(x)), 1)[:, : x.ndim]


def _unravelled(flat: Value, shape: Any) -> tuple[Value, ...]:
    return indexing.unravelled(indexing.positions(flat, math.prod(shape := as_shape(shape)), wrap=False), shape)


def unravel_index(indices: Any, /, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Return positions in a flattened tensor as positions along each of its axes."""
    return call_many("unravel_index", _unravelled, (indices,), shape)
