"""The norms of vectors and matrices."""

import functools
import math
import numbers
from typing import Literal, cast

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import arithmetic
from nkern.infer.functions.arithmetic import root_of_squares, squared_size
from nkern.infer.functions.decompositions import svdvals
from nkern.infer.functions.reductions import extreme, inexact, reduce, sum_
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import expand_dims, moveaxis, reshape
from nkern.infer.functions.solvers import matrices
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls
from nkern.infer.primitives.elementwise import astype, divide_or_zero, multiply_or_zero, where, widen

# Within this factor of 1, a float64 norm has lost nothing in its squares.
_SAFE_NORM = 2.0**450
# Beyond it, this factor brings the elements back.
_SCALE = 2.0**600


@function("linalg")
def vector_norm(x: Value, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    """Return the norm of the vectors along some axes."""
    if not isinstance(ord, numbers.Real):
        raise ArgumentError(f"{ord!r} is not the order of a vector's norm.", "Pass a number, or inf.")
    order = float(ord)
    x = inexact(x)
    dtype = dtypes.part(x.dtype)
    x = widen(x)
    if order == 2:
        # A float32's squares are summed in float64, where they neither overflow nor vanish.
        squares = reduce(squared_size(astype(x, dtypes.promote(x.dtype, dtypes.float64))), "sum", axis, keepdims)
        result = root_of_squares(squares)
        if dtypes.part(x.dtype) == dtypes.float64:
            result = calls.derived(result, functools.partial(_through_two_norm, axis), [x])
    elif order == math.inf:
        result = reduce(abs(x), "max", axis, keepdims)
        result = where(result < 0, 0, result)
    elif order == -math.inf:
        result = extreme(abs(x), "min", axis, keepdims)
    elif order in (0, 1):
        result = sum_(abs(x) if order else x != 0, axis, keepdims=keepdims)
    else:
        result = reduce(abs(x) ** order, "sum", axis, keepdims) ** (1 / order)
        result = calls.derived(result, functools.partial(_through_p_norm, axis, order), [x])
    return astype(result, dtype)


def _kept(reduced: Value, x: Value, axis: Axes) -> Value:
    """Return what was reduced from `x` with the reduced axes in their places."""
    axes = as_axes(axis, x.ndim)
    return reshape(reduced, [1 if index in axes else extent for index, extent in enumerate(x.shape)])


def _through_two_norm(axis: Axes, g: Value, norm: Value, x: Value) -> list[Value]:
    """The gradient is `x / norm`, even where the squares have overflowed or vanished.

    As in Blue's algorithm, the large and the small elements are also summed to scales of their own, in the same pass.
    """
    norm = _kept(norm, x, axis)
    squares = squared_size(x)
    large = reduce(squared_size(where(squares > _SCALE, x, 0) * (1 / _SCALE)), "sum", axis)
    small = reduce(squared_size(where(squares < 1 / _SCALE, x, 0) * _SCALE), "sum", axis)
    is_large, is_small = norm > _SAFE_NORM, norm < 1 / _SAFE_NORM
    scale = where(is_large, 1 / _SCALE, where(is_small, _SCALE, 1.0))
    scaled_norm = where(is_large | is_small, root_of_squares(where(is_large, large, small)), norm)
    return [x * scale * divide_or_zero(_kept(g, x, axis), scaled_norm)]


def _through_p_norm(axis: Axes, order: float, g: Value, norm: Value, x: Value) -> list[Value]:
    """The gradient does not depend on the vector's scale, so the element that dominates is scaled to 1.

    As in PyTorch, an element that is 0 has gradient 0, and so has all of a vector whose norm is.
    """
    sizes = abs(x)
    ratios = divide_or_zero(sizes, x.graph.stopped(reduce(sizes, "max" if order > 0 else "min", axis)))
    powers = where(ratios == 0, 0, where(ratios == 0, 1, ratios) ** (order - 1))
    total = reduce(multiply_or_zero(powers, ratios), "sum", axis)
    factor = _kept(g, x, axis) * where(total == 0, 1, total) ** (1 / order - 1)
    return [arithmetic.sign(x) * powers * factor]


@function("linalg")
def matrix_norm(x: Value, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Value:
    """Return each matrix's norm of order "fro", "nuc", ±1, ±2 or ±inf."""
    a = matrices(x)
    dtype = dtypes.part(inexact(x).dtype)
    if ord == "fro":
        result = vector_norm(a, axis=(-2, -1))
    elif ord == "nuc":
        result = reduce(svdvals(a), "sum", -1, False)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(a) if abs(ord) == 2 else reduce(abs(a), "sum", -2 if abs(ord) == 1 else -1, False)
        result = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ArgumentError(f"{ord!r} is not the order of a matrix's norm.", 'Pass "fro", "nuc", or ±1, ±2 or ±inf.')
    return astype(expand_dims(result, (-2, -1)) if keepdims else result, dtype)


@function("linalg")
def norm(
    x: Value, /, ord: float | Literal["fro", "nuc"] | None = None, axis: Axes = None, keepdims: bool = False
) -> Value:
    """Return `vector_norm` over one axis and `matrix_norm` over two, as `np.linalg.norm` does.

    >>> float(nk.linalg.norm(nk.asarray([3.0, 4.0])))
    5.0
    """
    axes = as_axes(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else cast(float, ord))
    if len(axes) != 2:
        raise ShapeError(f"a norm of order {ord!r} is over one axis or two, not {len(axes)}.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result
