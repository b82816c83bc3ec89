"""Matrix multiplication, and the other products of vectors, matrices and tensors."""

import math
from collections.abc import Sequence

from nkern.infer import dtypes
from nkern.infer.arguments import as_axes, as_ints
from nkern.infer.errors import ShapeError
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import at_least, expand_dims, moveaxis, reshape, squeeze, stack
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype, conj, imag, joined, real, widen
from nkern.infer.primitives.reduction import Matmul


@function(aliases=["linalg.matmul"], kernel=True)
def matmul(x1: Value, x2: Value, /) -> Value:
    """Return the matrix multiplication `x1 @ x2`, with NumPy's rules for vectors and stacks of matrices.

    >>> nk.matmul(nk.eye(2), nk.asarray([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    if 0 in (x1.ndim, x2.ndim):
        raise ShapeError("a matrix multiplication needs at least one axis in each operand.", "Use * to scale.")
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    if dtypes.is_complex(dtype):
        return _complex_product(x1, x2, dtype)
    left = astype(expand_dims(x1, 0) if x1.ndim == 1 else x1, dtype)
    right = astype(expand_dims(x2, 1) if x2.ndim == 1 else x2, dtype)
    return squeeze(x1.graph.add(Matmul(), [left, right]), [axis for axis, x in ((-2, x1), (-1, x2)) if x.ndim == 1])


def _complex_product(a: Value, b: Value, dtype: dtypes.DType) -> Value:
    """It takes two real matmuls, or four if both operands are complex."""
    a_real, a_imag = _parts(a, dtypes.part(dtype))
    b_real, b_imag = _parts(b, dtypes.part(dtype))
    if a_imag is None:
        assert b_imag is not None
        return joined(a_real @ b_real, a_real @ b_imag)
    if b_imag is None:
        return joined(a_real @ b_real, a_imag @ b_real)
    return joined(a_real @ b_real - a_imag @ b_imag, a_real @ b_imag + a_imag @ b_real)


def _parts(z: Value, dtype: dtypes.DType) -> tuple[Value, Value | None]:
    return astype(real(z), dtype), astype(imag(z), dtype) if dtypes.is_complex(z.dtype) else None


@function(aliases=["linalg.vecdot"])
def vecdot(x1: Value, x2: Value, /, *, axis: int = -1) -> Value:
    """Return the dot products along an axis."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"the vectors have lengths {a.shape[-1]} and {b.shape[-1]}.", "They must be equal.")
    return summed_products(a, b, -1)


def summed_products(a: Value, b: Value, axis: int | None) -> Value:
    """Return the sum of `conj(a) * b` along one axis, or all."""
    return astype(reduce(conj(widen(a)) * widen(b), "sum", axis, False), dtypes.promote(a.dtype, b.dtype))


@function(aliases=["linalg.tensordot"])
def tensordot(x1: Value, x2: Value, /, axes: int | Sequence[int | Sequence[int]] = 2) -> Value:
    """Multiply, and sum over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    if not isinstance(axes, tuple):
        (count,) = as_ints(axes, "axes")
        if not 0 <= count <= min(x1.ndim, x2.ndim):
            raise ShapeError(f"cannot sum over {count} axes.")
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise ShapeError(f"axes must be a count or two lists of axes, not {axes}.")
    left, right = as_axes(axes[0], x1.ndim), as_axes(axes[1], x2.ndim)
    summed = [x1.shape[axis] for axis in left]
    if summed != [x2.shape[axis] for axis in right]:
        raise ShapeError(f"axes {left} and {right} have different extents.", "Sum over axes of equal extent.")
    a = moveaxis(x1, left, range(-len(left), 0))
    b = moveaxis(x2, right, range(len(right)))
    rows = a.shape[: a.ndim - len(left)]
    columns = b.shape[len(right) :]
    depth = math.prod(summed)
    return reshape(matmul(reshape(a, (*rows, depth)), reshape(b, (depth, math.prod(columns)))), rows + columns)


@function
def dot(a: Value, b: Value, /) -> Value:
    """Multiply, and sum over the last axis of `a` and the last but one of `b`. For matrices it is `matmul`."""
    if 0 in (a.ndim, b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@function
def inner(a: Value, b: Value, /) -> Value:
    """Multiply, and sum over the last axis of each."""
    return a * b if 0 in (a.ndim, b.ndim) else tensordot(a, b, (-1, -1))


@function
def outer(a: Value, b: Value, /) -> Value:
    """Return the outer product of two flattened tensors.

    >>> nk.outer(nk.asarray([1, 2]), [1, 10]).tolist()
    [[1, 10], [2, 20]]
    """
    return reshape(a, (a.size, 1)) * reshape(b, (1, b.size))


@function("linalg", name="outer")
def outer_of_vectors(x1: Value, x2: Value, /) -> Value:
    """Return the outer product of two vectors."""
    if (x1.ndim, x2.ndim) != (1, 1):
        raise ShapeError(f"it takes two vectors, not shapes {x1.shape} and {x2.shape}.")
    return outer(x1, x2)


@function("linalg", aliases=["cross"])
def cross(x1: Value, x2: Value, /, *, axis: int = -1) -> Value:
    """Return the cross products of the vectors along an axis."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ShapeError(f"the vectors have lengths {a.shape[-1]} and {b.shape[-1]}.", "Both must be 3.")
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@function
def kron(a: Value, b: Value, /) -> Value:
    """Return the Kronecker product: `b` times each element of `a`, as blocks."""
    a, b = at_least(a, b.ndim), at_least(b, a.ndim)
    blocks = expand_dims(a, range(1, 2 * a.ndim, 2)) * expand_dims(b, range(0, 2 * a.ndim, 2))
    return reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])
