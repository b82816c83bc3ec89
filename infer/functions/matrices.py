"""Norms, powers and products of vectors and matrices."""

import functools
import math
import numbers
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_int
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import arithmetic, reductions
from nkern.infer.functions.arithmetic import root_of_squares, squared_size
from nkern.infer.functions.arranging import diagonal, identity_mask
from nkern.infer.functions.decompositions import inv, matrices, svdvals
from nkern.infer.functions.reductions import inexact, reduce
from nkern.infer.functions.shapes import at_least, broadcast_to, expand_dims, moveaxis, reshape, stack
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype, divide_or_zero, multiply_or_zero, where, widen

# Within this factor of 1, a float64 norm has lost nothing in its squares. Beyond it, `_SCALE` brings the elements back.
_SAFE_NORM, _SCALE = 2.0**450, 2.0**600


def vector_norm(x: Value, axis: Axes, keepdims: bool, order: Any) -> Value:
    """Return the norm. A float32's squares are summed in float64, where they neither overflow nor vanish."""
    if not isinstance(order, numbers.Real):
        raise ArgumentError(f"{order!r} is not the order of a vector's norm.", "Pass a number, or inf.")
    x, dtype, order = widen(inexact(x)), dtypes.part(inexact(x).dtype), float(order)
    if order == 2:
        squares = reduce(squared_size(astype(x, dtypes.promote(x.dtype, dtypes.float64))), "sum", axis, keepdims)
        result = root_of_squares(squares)
        if dtypes.part(x.dtype) == dtypes.float64:
            result = calls.derived(result, functools.partial(_through_two_norm, axis), [x])
    elif order == math.inf:
        result = reduce(abs(x), "max", axis, keepdims)
        result = where(result < 0, 0, result)
    elif order == -math.inf:
        result = reductions.extreme(abs(x), "min", axis, keepdims)
    elif order in (0, 1):
        result = reductions.accumulate(abs(x) if order else x != 0, "sum", axis, None, keepdims)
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
    norm, squares = _kept(norm, x, axis), squared_size(x)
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


def matrix_norm(x: Value, keepdims: bool, order: Any) -> Value:
    """Return the norm of each matrix."""
    a, dtype = matrices(x), dtypes.part(inexact(x).dtype)
    if order == "fro":
        result = vector_norm(a, (-2, -1), False, 2)
    elif order == "nuc":
        result = reduce(svdvals(a), "sum", -1, False)
    elif order in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(a) if abs(order) == 2 else reduce(abs(a), "sum", -2 if abs(order) == 1 else -1, False)
        result = vector_norm(sizes, -1, False, math.copysign(math.inf, order))
    else:
        raise ArgumentError(f"{order!r} is not the order of a matrix's norm.", 'Pass "fro", "nuc", or ±1, ±2 or ±inf.')
    return astype(expand_dims(result, (-2, -1)) if keepdims else result, dtype)


def norm(x: Value, order: Any, axis: Axes, keepdims: bool) -> Value:
    """Return a vector's norm over one axis and a matrix's over two, as `np.linalg.norm` does."""
    axes = as_axes(axis, x.ndim)
    if order is None or len(axes) == 1:
        return vector_norm(x, axes, keepdims, 2 if order is None else order)
    if len(axes) != 2:
        raise ShapeError(f"a norm of order {order!r} is over one axis or two, not {len(axes)}.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), False, order)
    return expand_dims(result, axes) if keepdims else result


def matrix_power(x: Value, n: int) -> Value:
    """Return a power of each matrix, by repeated squaring."""
    matrices(x, True)
    if (n := as_int(n, "n")) == 0:
        identity = broadcast_to(astype(identity_mask(x, x.shape[-1]), x.dtype), x.shape)
        return x.graph.box(identity, shards.settled(x))
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def cross(a: Value, b: Value, axis: int) -> Value:
    """Return the cross products along an axis."""
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ShapeError(f"the vectors have lengths {a.shape[-1]} and {b.shape[-1]}.", "Both must be 3.")
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def outer(a: Value, b: Value, flattens: bool) -> Value:
    """Return the product of each element of one vector with each of another."""
    if not flattens and (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"it takes two vectors, not shapes {a.shape} and {b.shape}.")
    return reshape(a, (a.size, 1)) * reshape(b, (1, b.size))


def trace(x: Value, offset: int, first: int, second: int, dtype: Any) -> Value:
    """Return the sum of a diagonal of each matrix."""
    return reductions.accumulate(diagonal(x, offset, first, second), "sum", -1, dtype, False)


def dot(a: Value, b: Value) -> Value:
    """Return `np.dot`."""
    if 0 in (a.ndim, b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else reductions.tensordot(a, b, (-1, -2))


def inner(a: Value, b: Value) -> Value:
    """Return `np.inner`."""
    return a * b if 0 in (a.ndim, b.ndim) else reductions.tensordot(a, b, (-1, -1))


def kron(a: Value, b: Value) -> Value:
    """Return the Kronecker product."""
    a, b = at_least(a, b.ndim), at_least(b, a.ndim)
    blocks = expand_dims(a, range(1, 2 * a.ndim, 2)) * expand_dims(b, range(0, 2 * a.ndim, 2))
    return reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])
