"""The diagonals and triangles of matrices."""

from nkern.infer.arguments import as_int
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ShapeError
from nkern.infer.functions.indexing import elements_at
from nkern.infer.functions.padding import pad
from nkern.infer.functions.reductions import sum_
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import broadcast_to, expand_dims, lying_along, moveaxis, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.movement import along


@function
def tril(x: Value, /, k: int = 0) -> Value:
    """Return each matrix with zeros above the diagonal `k`.

    >>> nk.tril(nk.asarray([[1, 2], [3, 4]])).tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle(x, k, is_lower=True)


@function
def triu(x: Value, /, k: int = 0) -> Value:
    """Return each matrix with zeros below the diagonal `k`."""
    return _triangle(x, k, is_lower=False)


def _triangle(x: Value, k: int, is_lower: bool) -> Value:
    """Return each matrix with zeros above, or below, a diagonal. As in NumPy, a vector stands for each row."""
    if not x.ndim:
        raise ShapeError("a 0-d tensor holds no matrix.", "Pass at least two axes.")
    x = broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    rows, columns = (x.graph.iota(x.shape[-2:], axis, x.placement) for axis in (0, 1))
    edge = rows + min(max(as_int(k, "k"), -x.shape[-2]), x.shape[-1])
    return where(columns <= edge if is_lower else columns >= edge, x, False)


@function
def diagonal(x: Value, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """Return a diagonal of the matrices that two axes form, along a new last axis."""
    if x.ndim < 2:
        raise ShapeError(f"shape {x.shape} holds no matrix.", "Pass at least two axes.")
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    offset = as_int(offset, "offset")
    # Each rank reads its own part of the diagonal, so a split axis is made the rows.
    if not shards.is_split(x.spec, x.ndim - 2) and shards.is_split(x.spec, x.ndim - 1):
        x, offset = x.mT, -offset
    top, left = max(-offset, 0), max(offset, 0)
    count = max(min(x.shape[-2] - top, x.shape[-1] - left), 0)
    index = lying_along(x.graph.iota((count,), 0, x.placement) + min(left, x.shape[-1]), x.ndim - 2, x.ndim)
    picked = elements_at(along(x, x.ndim - 2, top, top + count), index, x.ndim - 1, may_route=False)
    return reshape(picked, (*x.shape[:-2], count))


@function("linalg", name="diagonal")
def matrix_diagonal(x: Value, /, *, offset: int = 0) -> Value:
    """Return a diagonal of each matrix. A positive offset is above the main one."""
    return diagonal(x, offset, -2, -1)


@function
def trace(x: Value, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Value:
    """Return the sum of `diagonal`."""
    return sum_(diagonal(x, offset, axis1, axis2), -1, dtype)


@function("linalg", name="trace")
def matrix_trace(x: Value, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Value:
    """Return the sum of `diagonal`."""
    return trace(x, offset, -2, -1, dtype)


@function
def diag(x: Value, /, k: int = 0) -> Value:
    """Return a matrix's diagonal `k`, or the matrix that has a vector there."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"it takes a vector or a matrix, not shape {x.shape}.")
    if x.ndim == 2:
        return diagonal(x, k)
    k = as_int(k, "k")
    above, below = max(-k, 0), max(k, 0)
    return pad(diagonal_matrix(x), ((above, below), (below, above)))


def diagonal_matrix(x: Value) -> Value:
    """Return the matrices whose diagonals lie along the last axis of `x`."""
    return where(identity_mask(x, x.shape[-1]), expand_dims(x, -1), False)


def identity_mask(beside: Value, extent: int) -> Value:
    """Return the square matrix that is true on its diagonal."""
    rows, columns = (beside.graph.iota((extent, extent), axis, beside.placement) for axis in (0, 1))
    return rows == columns
