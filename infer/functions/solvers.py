"""Solutions, inverses, determinants and powers of stacks of matrices. Half types are worked in float32."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import LinAlgError, ShapeError
from nkern.infer.functions.cofactors import cofactors
from nkern.infer.functions.diagonals import identity_mask, tril
from nkern.infer.functions.factorising import adjoint, lapack
from nkern.infer.functions.reductions import inexact
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import expand_dims, squeeze
from nkern.infer.ir.builtin import summed_to
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import astype, conj, real, where, widen
from nkern.infer.primitives.movement import broadcast_to

_Composite = TypeVar("_Composite", bound=Callable[..., object])
_Array = TypeVar("_Array")


class SlogdetResult(NamedTuple, Generic[_Array]):
    """What `slogdet` returns."""

    sign: _Array
    logabsdet: _Array


class MatrixShapeError(ShapeError, LinAlgError):
    """A matrix has the wrong shape. As in NumPy, that is also a `LinAlgError`."""


def matrices(a: Value, is_square: bool = False) -> Value:
    """Return a stack of matrices in a dtype that LAPACK takes."""
    if a.ndim < 2 or (is_square and a.shape[-2] != a.shape[-1]):
        wanted = "square matrix" if is_square else "matrix"
        raise MatrixShapeError(f"shape {a.shape} does not end in a {wanted}.")
    return widen(inexact(a))


def keeps_halves(composite: _Composite) -> _Composite:
    """Round the results back to the operands' type, if that is a half."""

    @functools.wraps(composite)
    def wrapper(*args: object, **kwargs: object) -> object:
        results: Any = composite(*args, **kwargs)
        dtype = dtypes.promote(*(x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Value)))
        if not dtypes.is_half(dtype):
            return results
        if isinstance(results, Value):
            return astype(results, dtype)
        return results._make(astype(x, dtype) for x in results)

    return cast(_Composite, wrapper)


@function("linalg")
@keeps_halves
def solve(x1: Value, x2: Value, /) -> Value:
    """Return the x for which `x1 @ x` is `x2`, which is one vector or a stack of matrices.

    >>> nk.linalg.solve(nk.asarray([[2.0, 0.0], [0.0, 4.0]]), [1.0, 1.0]).tolist()
    [0.5, 0.25]
    """
    a = matrices(x1, True)
    b = x2
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ShapeError(f"shape {b.shape} is not a right-hand side for {a.shape}.", "Give it a row for each equation.")
    if b.ndim == 1:
        return squeeze(solve(a, expand_dims(b, 1)), -1)
    dtype = dtypes.promote(a.dtype, inexact(b).dtype)
    a, b = astype(a, dtype), astype(b, dtype)

    def pull(g: Value, x: Value, a: Value, b: Value) -> list[Value]:
        back = solve(adjoint(a), g)
        return [summed_to(-back @ adjoint(x), a.shape), summed_to(back, b.shape)]

    return derived(lapack("solve", [a, b], [(b.shape[-2:], dtype)])[0], pull, [a, b])


@function("linalg")
@keeps_halves
def inv(x: Value, /) -> Value:
    """Return the inverse."""
    a = matrices(x, True)
    (result,) = lapack("inv", [a], [(a.shape[-2:], a.dtype)])
    return derived(result, lambda g, y, a: [-adjoint(y) @ g @ adjoint(y)], [a])


@function("linalg")
@keeps_halves
def cholesky(x: Value, /, *, upper: bool = False) -> Value:
    """Return the lower triangle L for which `L @ L.mT` is `x`, or with `upper` its transpose."""
    a = matrices(x, True)
    if upper:
        return adjoint(cholesky(adjoint(a)))

    def pull(g: Value, lower: Value, a: Value) -> list[Value]:
        # As in PyTorch, the gradient is Hermitian.
        inner = tril(adjoint(lower) @ g)
        inner = where(identity_mask(a, a.shape[-1]), real(inner) * 0.5, inner)
        whole = solve(adjoint(lower), adjoint(solve(adjoint(lower), inner)))
        return [(whole + adjoint(whole)) * 0.5]

    return derived(lapack("cholesky", [a], [(a.shape[-2:], a.dtype)])[0], pull, [a])


@function("linalg")
@keeps_halves
def det(x: Value, /) -> Value:
    """Return the determinant."""
    a = matrices(x, True)

    def pull(g: Value, y: Value, a: Value) -> list[Value]:
        # The gradient is the matrix of cofactors, for a singular matrix too.
        return [expand_dims(g, (-2, -1)) * conj(cofactors(a, det, inv))]

    return derived(lapack("det", [a], [((), a.dtype)])[0], pull, [a])


@function("linalg")
@keeps_halves
def slogdet(x: Value, /) -> SlogdetResult[Value]:
    """Return the determinant's sign, and the logarithm of its size."""
    a = matrices(x, True)
    sign, size = lapack("slogdet", [a], [((), a.dtype), ((), dtypes.part(a.dtype))])

    def through_size(g: Value, _: Value, a: Value) -> list[Value]:
        return [expand_dims(g, (-2, -1)) * adjoint(inv(a))]

    def through_sign(g: Value, y: Value, a: Value) -> list[Value | None]:
        if not dtypes.is_complex(a.dtype):
            return [None]
        turn = g * conj(y)
        return [*through_size(turn - real(turn), y, a)]

    return SlogdetResult(derived(sign, through_sign, [a]), derived(size, through_size, [a]))


@function("linalg")
def matrix_power(x: Value, n: int, /) -> Value:
    """Return a matrix times itself `n` times. A negative `n` takes its inverse."""
    matrices(x, True)
    n = as_int(n, "n")
    if n == 0:
        identity = broadcast_to(astype(identity_mask(x, x.shape[-1]), x.dtype), x.shape)
        return x.graph.box(identity, shards.settled(x))
    result = base = inv(x) if n < 0 else x
    # It is squared for each binary digit after the first.
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
