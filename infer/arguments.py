"""Checks that turn a caller's integers, shapes and axes into their plain forms."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import numpy as np

from nkern.infer.errors import ArgumentError, ArgumentTypeError, AxisError, Error, ShapeError
from nkern.infer.misplaced import fix_for

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]
Axes = int | Sequence[int] | None

MAX_AXES = 32
MAX_SIZE = 2**59


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except Error:
        raise
    except TypeError:
        raise ArgumentTypeError(f"{what} must be an integer, not {value!r}.", fix_for(value)) from None


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple."""
    several = isinstance(values, tuple | list | range) or (isinstance(values, np.ndarray) and values.ndim > 0)
    return tuple(as_int(value, what) for value in (values if several else [values]))


def as_list(arrays: Any) -> list[Any]:
    """Return the operands that a function takes as one sequence."""
    if not isinstance(arrays, Iterable) or getattr(arrays, "ndim", 1) == 0:
        raise ArgumentTypeError(f"it takes a sequence of tensors, not {arrays!r:.60}.", "Put them in a list.")
    return list(arrays)


def as_shape(value: Any) -> Shape:
    shape = as_ints(value, "each extent of a shape")
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"shape {shape} has a negative extent.")
    if len(shape) > MAX_AXES or math.prod(max(extent, 1) for extent in shape) > MAX_SIZE:
        raise ShapeError(f"shape {shape} is too large.", f"The limits are {MAX_AXES} axes and 2**59 elements.")
    return shape


def as_axis(value: Any, ndim: int) -> int:
    """Return the non-negative form of an axis."""
    axis = as_int(value, "an axis")
    if not -ndim <= axis < ndim:
        fix = f"Pass an axis from {-ndim} to {ndim - 1}." if ndim else "A 0-d tensor has no axes."
        raise AxisError(f"axis {axis} is out of range for {ndim} dimensions.", fix)
    return axis % ndim


def as_axes(value: Axes, ndim: int) -> tuple[int, ...]:
    """Return distinct non-negative axes, in the order given. None stands for all."""
    if value is None:
        return tuple(range(ndim))
    axes = tuple(as_axis(axis, ndim) for axis in as_ints(value, "an axis"))
    if len(set(axes)) != len(axes):
        raise AxisError(f"axes {value} name one axis twice.", "Name each axis once.")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    ndim = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(extents) - {1}
        if len(distinct) > 1:
            fix = "Counted from the last axis, extents must be equal or 1: reshape or transpose an operand."
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast.", fix)
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    """Return a shape with another extent along one axis. The axis must not be negative."""
    return (*shape[:axis], extent, *shape[axis + 1 :])


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not among those of a `Literal`."""
    if value not in get_args(choices):
        raise ArgumentError(f"{name} is {value!r}.", f"Pass one of {', '.join(map(repr, get_args(choices)))}.")
