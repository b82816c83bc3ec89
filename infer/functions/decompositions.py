"""Eigenvalues, QR and the SVD of stacks of matrices, with their gradients. Half types are worked in float32."""

import functools
from typing import Generic, Literal, NamedTuple, TypeVar

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, UnsupportedError
from nkern.infer.functions import factorising
from nkern.infer.functions.diagonals import diagonal_matrix, identity_mask, matrix_diagonal, tril
from nkern.infer.functions.factorising import adjoint, lapack
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import concat, expand_dims
from nkern.infer.functions.solvers import inv, keeps_halves, matrices, solve
from nkern.infer.functions.spectra import Spectrum
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import conj, divide_or_zero, real, where
from nkern.infer.primitives.movement import along

_Array = TypeVar("_Array")


class EighResult(NamedTuple, Generic[_Array]):
    """What `eigh` and `eig` return. The vectors are columns."""

    eigenvalues: _Array
    eigenvectors: _Array


class QRResult(NamedTuple, Generic[_Array]):
    """What `qr` returns."""

    Q: _Array
    R: _Array


class SVDResult(NamedTuple, Generic[_Array]):
    """What `svd` returns."""

    U: _Array
    S: _Array
    Vh: _Array


def as_columns(x: Value) -> Value:
    """Return a vector as what scales a matrix's columns."""
    return expand_dims(x, -2)


def _over_gaps(x: Value, values: Value, is_unused: Value | None) -> Value:
    """Divide element (i, j) by `values[j] - values[i]`, but for the diagonal.

    The vectors of equal values have no derivative, which gives NaN or infinity unless the pair `is_unused`.
    """
    gaps = as_columns(values) - expand_dims(values, -1)
    is_idle = identity_mask(x, x.shape[-1])
    if is_unused is not None:
        is_idle = is_idle | ((gaps == 0) & is_unused)
    return where(is_idle, 0, x / where(is_idle, 1, gaps))


def _unused_pairs(inner: Value) -> Value:
    """Return where neither of two vectors has a gradient along the other."""
    return (inner == 0) & (inner.mT == 0)


def _lower(x: Value, triangle: str) -> Value:
    """Return the matrix whose lower triangle is the one that is to be read."""
    if triangle not in ("L", "U"):
        raise ArgumentError(f"UPLO is {triangle!r}.", 'Pass "L" or "U".')
    return x if triangle == "L" or x.ndim < 2 else adjoint(x)


@function("linalg")
@keeps_halves
def eigh(x: Value, /, UPLO: Literal["L", "U"] = "L") -> EighResult[Value]:
    """Return the ascending eigenvalues of a Hermitian matrix, of which one triangle is read, and its eigenvectors."""
    a = matrices(_lower(x, UPLO), True)
    values, vectors = lapack("eigh", [a], [(a.shape[-1:], dtypes.part(a.dtype)), (a.shape[-2:], a.dtype)])

    def pull(g: Value, v: Value, a: Value) -> list[Value]:
        inner = adjoint(v) @ g
        return [v @ _over_gaps((inner - adjoint(inner)) * 0.5, eigh(a)[0], _unused_pairs(inner)) @ adjoint(v)]

    return EighResult(derived(values, EIGENVALUES.pull, [a]), derived(vectors, pull, [a]))


@function("linalg")
@keeps_halves
def eigvalsh(x: Value, /, UPLO: Literal["L", "U"] = "L") -> Value:
    """Return `eigh`'s eigenvalues.

    >>> nk.linalg.eigvalsh(nk.asarray([[2.0, 0.0], [0.0, 1.0]])).tolist()
    [1.0, 2.0]
    """
    a = matrices(_lower(x, UPLO), True)
    return derived(lapack("eigvalsh", [a], [(a.shape[-1:], dtypes.part(a.dtype))])[0], EIGENVALUES.pull, [a])


def _eigenvectors(a: Value) -> tuple[Value, Value]:
    vectors = eigh(a)[1]
    return vectors, adjoint(vectors)


EIGENVALUES = Spectrum(_eigenvectors, is_hermitian=True)


@function("linalg")
def eig(x: Value, /) -> EighResult[Value]:
    """Return the eigenvalues and eigenvectors of any square matrix. They are always complex."""
    return EighResult(*_eig(x))


@function("linalg")
def eigvals(x: Value, /) -> Value:
    """Return `eig`'s eigenvalues."""
    return eig(x).eigenvalues


def _eig(a: Value, is_for_gradient: bool = False) -> tuple[Value, Value]:
    """The eigenvalues' gradient uses every pair of vectors, even one whose own gradient cancels."""
    a = matrices(a, True)
    dtype = dtypes.promote(a.dtype, complex)
    values, vectors = lapack("eig", [a], [(a.shape[-1:], dtype), (a.shape[-2:], dtype)])

    def back(inner: Value, v: Value, a: Value) -> list[Value]:
        result = solve(adjoint(v), inner @ adjoint(v))
        return [result if dtypes.is_complex(a.dtype) else real(result)]

    def through_vectors(g: Value, v: Value, a: Value) -> list[Value]:
        # Each vector has length 1, so its gradient along itself counts for nothing.
        inner = adjoint(v) @ g
        inner = inner - adjoint(v) @ (v * as_columns(real(matrix_diagonal(inner))))
        is_unused = None if is_for_gradient else _unused_pairs(adjoint(v) @ g)
        return back(_over_gaps(inner, conj(_eig(a)[0]), is_unused), v, a)

    def through_values(g: Value, _: Value, a: Value) -> list[Value]:
        return back(diagonal_matrix(g), _eig(a, is_for_gradient=True)[1], a)

    return derived(values, through_values, [a]), derived(vectors, through_vectors, [a])


@function("linalg")
@keeps_halves
def qr(x: Value, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> QRResult[Value] | Value:
    """Return the "reduced" or "complete" Q and R, or for "r" only R. The signs are LAPACK's under any layout.

    >>> tall = nk.random.normal(nk.random.key(0), (60, 2), nk.float64, sbp=nk.S(0))
    >>> q, r = nk.linalg.qr(tall)
    >>> q.sbp, r.shape, nk.allclose(q @ r, tall)
    ((S(0),), (2, 2), True)
    """
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "reduced", "complete" or "r".')
    factors = _qr(matrices(x), mode)
    return factors[0] if mode == "r" else QRResult(*factors)


def _qr(a: Value, mode: str) -> tuple[Value, ...]:
    m, n = a.shape[-2:]
    last = a.ndim - 1
    if m < n:
        # The leading square decides Q, so the other columns stay where they are.
        q, r = _qr(along(a, last, 0, m), "reduced")
        r = concat([r, adjoint(q) @ along(a, last, m, None)], last)
        return (r,) if mode == "r" else (q, r)

    def pull(is_q: bool, g: Value, _: Value, a: Value) -> list[Value]:
        if mode == "complete" and m > n and is_q:
            raise UnsupportedError("the complete Q of a tall matrix has no gradient.", 'Pass mode="reduced".')
        q, r = _qr(a, "reduced")
        inner = -adjoint(g) @ q if is_q else r @ adjoint(along(g, last - 1, 0, n))
        lower = tril(inner, -1)
        total = q @ (lower + adjoint(lower) + where(identity_mask(a, n), real(inner), 0))
        return [(total + g if is_q else total) @ adjoint(inv(r))]

    factors = factorising.qr(a, "reduced" if m == n and mode == "complete" else mode)
    return tuple(derived(x, functools.partial(pull, x is not factors[-1]), [a]) for x in factors)


@function("linalg")
@keeps_halves
def svd(x: Value, /, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult[Value] | Value:
    """Return U, the descending singular values, and Vh. A tall matrix stays split only with `full_matrices=False`.

    >>> u, s, vh = nk.linalg.svd(nk.asarray([[3.0, 0.0], [0.0, 4.0], [0.0, 0.0]]), full_matrices=False)
    >>> u.shape, s.tolist()
    ((3, 2), [4.0, 3.0])
    """
    return _svd(matrices(x), full_matrices) if compute_uv else svdvals(x)


def _svd(a: Value, full_matrices: bool) -> SVDResult[Value]:
    def pull(is_left: bool, g: Value, _: Value, a: Value) -> list[Value]:
        u, s, vh = _svd(a, False)
        if not is_left:
            g, u, vh = adjoint(g), adjoint(vh), adjoint(u)
        if g.shape != u.shape:
            raise UnsupportedError("the extra vectors of a full SVD have no gradient.", "Pass full_matrices=False.")
        inner = adjoint(u) @ g
        skew = inner - adjoint(inner)
        # The gaps are those between the squares, which are factored since they could overflow.
        shares = divide_or_zero(as_columns(s), as_columns(s) + expand_dims(s, -1))
        total = u @ (_over_gaps(skew, s, _unused_pairs(inner)) * shares)
        if dtypes.is_complex(a.dtype):
            total = total + u * as_columns(_over(matrix_diagonal(skew), 4 * s))
        if u.shape[-2] > u.shape[-1]:
            total = total + _over(g - u @ inner, as_columns(s))
        return [total @ vh if is_left else adjoint(total @ vh)]

    u, s, vh = factorising.svd(a, bool(full_matrices) and a.shape[-2] != a.shape[-1])
    left, right = (derived(x, functools.partial(pull, x is u), [a]) for x in (u, vh))
    return SVDResult(left, derived(s, SINGULAR_VALUES.pull, [a]), right)


def _over(x: Value, s: Value) -> Value:
    return x / where((s == 0) & (x == 0), 1, s)


@function("linalg")
@keeps_halves
def svdvals(x: Value, /) -> Value:
    """Return the singular values."""
    a = matrices(x)
    return derived(factorising.singular_values(a), SINGULAR_VALUES.pull, [a])


def _singular_vectors(a: Value) -> tuple[Value, Value]:
    u, _, vh = _svd(a, False)
    return u, vh


SINGULAR_VALUES = Spectrum(_singular_vectors, is_hermitian=False)
