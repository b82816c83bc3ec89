"""NumPy's names for functions that the array API standard names otherwise, and a few of its conveniences."""

from collections.abc import Sequence
from typing import Any

from nkern import elementwise, manipulation, statistics
from nkern.creation import How, Where, asarray
from nkern.infer.errors import located
from nkern.infer.job import arranging, matrices
from nkern.infer.job import statistics as composites
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array

absolute, power, mod, conjugate = elementwise.abs, elementwise.pow, elementwise.remainder, elementwise.conj
arcsin, arccos, arctan, arctan2 = elementwise.asin, elementwise.acos, elementwise.atan, elementwise.atan2
arcsinh, arccosh, arctanh = elementwise.asinh, elementwise.acosh, elementwise.atanh
concatenate, transpose = manipulation.concat, manipulation.permute_dims


@located
def array(obj: Any, /, dtype: Any = None, *, placement: Where = None, sbp: How = None) -> Tensor:
    """Return `asarray`, always as a new tensor."""
    return asarray(obj, dtype, copy=True, placement=placement, sbp=sbp)


def copy(x: Any, /) -> Tensor:
    """Return a tensor that assigning into `x` does not change. Nothing is copied until one of them is assigned into."""
    return asarray(x, copy=True)


@located
def ravel(x: Any, /) -> Tensor:
    """Return the elements along one axis."""
    return manipulation.reshape(x, -1)


@located
def hstack(arrays: Sequence[Any], /) -> Tensor:
    """Return vectors joined end to end, or anything else along axis 1."""
    parts = [x if x.ndim else x.reshape(1) for x in map(_operand, arrays)]
    return manipulation.concat(parts, int(any(x.ndim > 1 for x in parts)))


@located
def vstack(arrays: Sequence[Any], /) -> Tensor:
    """Return the tensors joined along axis 0, with each vector as a row."""
    return manipulation.concat([x if x.ndim > 1 else x.reshape(1, x.size) for x in map(_operand, arrays)])


def _operand(x: Any) -> Any:
    return x if isinstance(x, Tensor) else plain_array(x)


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


def outer(a: Any, b: Any, /) -> Tensor:
    """Return the outer product of two flattened tensors."""
    return call("outer", matrices.outer, (a, b), True)


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a diagonal of the matrices that two axes form, along a new last axis."""
    return call("diagonal", arranging.diagonal, (x,), offset, axis1, axis2)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """Return the sum of `diagonal`."""
    return call("trace", matrices.trace, (x,), offset, axis1, axis2, dtype)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """Return a matrix's diagonal `k`, or the matrix that has a vector there."""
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
    return _operand(a).shape == _operand(b).shape and bool(statistics.all(elementwise.equal(a, b)))
