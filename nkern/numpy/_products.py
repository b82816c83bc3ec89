"""The products of vectors, matrices and tensors."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import products
from nkern.infer.functions.shapes import moveaxis, stack
from nkern.infer.ir.graph import Value
from nkern.numpy import _small
from nkern.numpy._declaring import composite, native, planned, pure
from nkern.numpy._layouts import split_if_large
from nkern.numpy._operands import ArrayLike, operand, shape_of
from nkern.numpy._writing import accumulating, check_cast, into

# The letter that each integer stands for, in the form of `einsum` that has no string.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@native
def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Any:
    return nk.dot(a, b) if out is None else into(out, nk.dot(a, b))


@composite
def vdot(a: Value, b: Value, /) -> Value:
    if a.shape == b.shape:
        # Flattening would stand in the way of fusion, and move the shards of a split.
        return products.summed_products(a, b, None)
    return products.vecdot(a.reshape(-1), b.reshape(-1))


@native
def inner(a: ArrayLike, b: ArrayLike, /) -> Any:
    return nk.inner(a, b)


@native
def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Any:
    return into(out, split_if_large(nk.outer(a, b), (a, b)))


@pure
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Any:
    return nk.tensordot(a, b, axes=axes)


@pure
def kron(a: ArrayLike, b: ArrayLike) -> Any:
    return split_if_large(nk.kron(a, b))


@pure
def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return into(out, nk.trace(a, offset, axis1, axis2, accumulating(a, dtype, out)), "unsafe")


@planned
def _cross(a: Value, b: Value, axisa: int, axisb: int, axisc: int) -> Value:
    """A vector of two elements has a third that is zero. The product of two such is its last element alone."""
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ShapeError(f"the vectors have lengths {a.shape[-1]} and {b.shape[-1]}.", "Each must be 2 or 3.")
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]

    def term(i: int, j: int) -> Any:
        return a[..., i] * b[..., j] if i < a.shape[-1] and j < b.shape[-1] else 0

    return stack([term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@pure
def cross(a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    if axisa == axisb == axisc and shape_of(a)[axisa:][:1] == shape_of(b)[axisb:][:1] == (3,):
        return nk.cross(a, b, axis=axisc)
    return _cross(a, b, axisa, axisb, axisc)


def _is_cheap(arrays: Sequence[ArrayLike]) -> bool:
    """NumPy's loops are slow, and may meet every pair of elements."""
    return math.prod(extent for x in arrays for extent in shape_of(x)) < 2**20


def _term(labels: Sequence[Any]) -> str:
    if not all(label is Ellipsis or 0 <= label < len(_LETTERS) for label in labels):
        raise ArgumentError(f"a subscript must be from 0 to {len(_LETTERS) - 1}, unlike those in {labels}.")
    return "".join("..." if label is Ellipsis else _LETTERS[label] for label in labels)


@native
def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: str = "K", casting: str = "safe"
) -> Any:
    """The order of the contractions changes only the rounding, so a good one is always chosen."""
    if isinstance(operands[0], str) and len(operands) <= 3 and out is dtype is None and _is_cheap(operands[1:]):
        result = _small.evaluate("numpy.einsum", np.einsum, operands, {})
        if result is not NotImplemented:
            return result
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:
        count = len(operands) // 2
        arrays = list(operands[: 2 * count : 2])
        subscripts = ",".join(map(_term, operands[1::2]))
        subscripts += f"->{_term(operands[-1])}" if len(operands) % 2 else ""
    if dtype is not None or out is not None:
        arrays = list(map(operand, arrays))
        dtype = nk.result_type(*arrays, out) if dtype is None else nk.result_type(dtype)
        for x in arrays:
            check_cast(x.dtype, dtype, casting)
        arrays = [x.astype(dtype, copy=False) for x in arrays]
    return into(out, nk.einsum(subscripts, *arrays), casting)
