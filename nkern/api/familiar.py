"""NumPy's names for functions that the array API standard names otherwise, and a few of its conveniences."""

from typing import Any

from nkern import linalg
from nkern.api import functions, manipulation, statistics
from nkern.api.creation import How, Where, asarray, eye
from nkern.infer import dtypes
from nkern.infer.errors import located
from nkern.infer.functions import arranging, matrices
from nkern.infer.functions import statistics as composites
from nkern.runtime import view_functions
from nkern.runtime.dispatch import as_operand, call
from nkern.runtime.tensor import Tensor

amax, amin, cross, ndarray, bool_ = statistics.max, statistics.min, linalg.cross, Tensor, dtypes.bool_
concatenate, transpose = manipulation.concat, manipulation.permute_dims


@located
def array(
    obj: Any, /, dtype: Any = None, *, copy: bool | None = True, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return `asarray`, by default as a new tensor."""
    return asarray(obj, dtype, copy=copy, placement=placement, sbp=sbp)


def identity(n: int, dtype: Any = None, *, placement: Where = None, sbp: How = None) -> Tensor:
    """Return the square `eye`."""
    return eye(n, dtype=dtype, placement=placement, sbp=sbp)


def copy(x: Any, /) -> Tensor:
    """Return a new tensor with the same values and layout."""
    return x.__copy__() if isinstance(x, Tensor) else asarray(x)


@located
def ravel(x: Any, /) -> Tensor:
    """Return the elements along one axis, as a view if they have no gaps."""
    return view_functions.raveled(x)


@located
def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return `cumulative_sum`, of the flattened tensor if there is no axis."""
    return statistics.cumulative_sum(ravel(x) if axis is None else x, axis=axis, dtype=dtype)


@located
def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return `cumulative_prod`, of the flattened tensor if there is no axis."""
    return statistics.cumulative_prod(ravel(x) if axis is None else x, axis=axis, dtype=dtype)


def dot(a: Any, b: Any, /) -> Tensor:
    """Return the product summed over the last axis of `a` and the last but one of `b`, or its only one."""
    return call("dot", matrices.dot, (a, b))


def inner(a: Any, b: Any, /) -> Tensor:
    """Return the product summed over the last axis of each."""
    return call("inner", matrices.inner, (a, b))


def kron(a: Any, b: Any, /) -> Tensor:
    """Return the Kronecker product: `b` times each element of `a`, as blocks."""
    return call("kron", matrices.kron, (a, b))


def outer(a: Any, b: Any, /) -> Tensor:
    """Return the outer product of two flattened tensors."""
    return call("outer", matrices.outer, (a, b), True)


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a diagonal of the matrices that two axes form, along a new last axis."""
    return view_functions.diagonal("diagonal", x, offset, axis1, axis2)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """Return the sum of `diagonal`."""
    return call("trace", matrices.trace, (x,), offset, axis1, axis2, dtype)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """Return a matrix's diagonal `k`, or the matrix that has a vector there."""
    if isinstance(x, Tensor) and x.ndim == 2:
        return view_functions.diagonal("diag", x, k, 0, 1)
    return call("diag", arranging.diag, (x,), k)


def isclose(a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Return where `abs(a - b) <= atol + rtol * abs(b)`."""
    return call("isclose", composites.isclose, (a, b, rtol, atol), equal_nan)


@located
def allclose(a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Return whether `isclose` holds everywhere. It reads a value, so every rank must call it."""
    return bool(statistics.all(isclose(a, b, rtol, atol, equal_nan)))


@located
def array_equal(a: Any, b: Any, /) -> bool:
    """Return whether the shapes and the elements are equal. It reads a value, so every rank must call it."""
    return as_operand(a).shape == as_operand(b).shape and bool(statistics.all(functions.equal(a, b)))
