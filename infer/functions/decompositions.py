"""Decompositions and solutions of stacks of matrices, with their gradients. Half types are worked in float32."""

import functools
from collections.abc import Callable
from typing import Any

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, LinAlgError, ShapeError, UnsupportedError
from nkern.infer.functions import factorising
from nkern.infer.functions.arithmetic import squared_size, takes
from nkern.infer.functions.arranging import diagonal, diagonal_matrix, identity_mask, triangle
from nkern.infer.functions.cofactors import cofactors
from nkern.infer.functions.factorising import adjoint, lapack
from nkern.infer.functions.reductions import inexact, reduce
from nkern.infer.functions.shapes import concat, expand_dims, squeeze
from nkern.infer.functions.spectra import Spectrum
from nkern.infer.ir.builtin import summed_to
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import as_value, astype, conj, divide_or_zero, real, where, widen
from nkern.infer.primitives.movement import along


class MatrixShapeError(ShapeError, LinAlgError):
    """NumPy raises its LinAlgError for a shape too."""


def matrices(a: Value, is_square: bool = False) -> Value:
    """Return a stack of matrices in a dtype that LAPACK takes."""
    if a.ndim < 2 or (is_square and a.shape[-2] != a.shape[-1]):
        raise MatrixShapeError(f"shape {a.shape} does not end in a {'square ' * is_square}matrix.")
    return widen(inexact(a))


def _keeps_halves(function: Callable[..., Any]) -> Callable[..., Any]:
    """Round the results back to the operands' type, if that is a half."""

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        results, dtype = function(*arguments), dtypes.promote(*(x.dtype for x in arguments if isinstance(x, Value)))
        rounded = [
            astype(x, dtype) if dtypes.is_half(dtype) and dtypes.is_float(x.dtype) else x
            for x in (results if isinstance(results, tuple) else [results])
        ]
        return tuple(rounded) if isinstance(results, tuple) else rounded[0]

    return wrapper


def _columns(x: Value) -> Value:
    """Return a vector as what scales a matrix's columns."""
    return expand_dims(x, -2)


def _hermitian(a: Value) -> Value:
    return (a + adjoint(a)) * 0.5


def _over_gaps(x: Value, values: Value, is_unused: Value | None) -> Value:
    """Divide element (i, j) by `values[j] - values[i]`, but for the diagonal.

    The vectors of equal values have no derivative, which gives NaN or infinity unless the pair `is_unused`.
    """
    gaps = _columns(values) - expand_dims(values, -1)
    is_idle = identity_mask(x, x.shape[-1])
    if is_unused is not None:
        is_idle = is_idle | ((gaps == 0) & is_unused)
    return where(is_idle, 0, x / where(is_idle, 1, gaps))


def _unused_pairs(inner: Value) -> Value:
    """Return where neither of two vectors has a gradient along the other."""
    return (inner == 0) & (inner.mT == 0)


@_keeps_halves
def solve(a: Value, b: Value) -> Value:
    """Return x for which `a @ x` is `b`, a vector or a stack of matrices."""
    a = matrices(a, True)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ShapeError(f"shape {b.shape} is no right-hand side for {a.shape}.", "Give it a row for each equation.")
    if b.ndim == 1:
        return squeeze(solve(a, expand_dims(b, 1)), -1)
    dtype = dtypes.promote(a.dtype, inexact(b).dtype)
    a, b = astype(a, dtype), astype(b, dtype)

    def pull(g: Value, x: Value, a: Value, b: Value) -> list[Value]:
        back = solve(adjoint(a), g)
        return [summed_to(-back @ adjoint(x), a.shape), summed_to(back, b.shape)]

    return derived(lapack("solve", [a, b], [(b.shape[-2:], dtype)])[0], pull, [a, b])


@_keeps_halves
def inv(a: Value) -> Value:
    """Return the inverse."""
    a = matrices(a, True)
    (result,) = lapack("inv", [a], [(a.shape[-2:], a.dtype)])
    return derived(result, lambda g, y, a: [-adjoint(y) @ g @ adjoint(y)], [a])


@_keeps_halves
def cholesky(a: Value, upper: bool) -> Value:
    """Return the triangular factor. As in PyTorch, the gradient is Hermitian."""
    a = matrices(a, True)
    if upper:
        return adjoint(cholesky(adjoint(a), False))

    def pull(g: Value, lower: Value, a: Value) -> list[Value]:
        inner = triangle(adjoint(lower) @ g, 0, True)
        inner = where(identity_mask(a, a.shape[-1]), real(inner) * 0.5, inner)
        return [_hermitian(solve(adjoint(lower), adjoint(solve(adjoint(lower), inner))))]

    return derived(lapack("cholesky", [a], [(a.shape[-2:], a.dtype)])[0], pull, [a])


@_keeps_halves
def det(a: Value) -> Value:
    """The gradient is the matrix of cofactors, for a singular matrix too."""
    a = matrices(a, True)

    def pull(g: Value, y: Value, a: Value) -> list[Value]:
        return [expand_dims(g, (-2, -1)) * conj(cofactors(a, det, inv))]

    return derived(lapack("det", [a], [((), a.dtype)])[0], pull, [a])


@_keeps_halves
def slogdet(a: Value) -> tuple[Value, Value]:
    """Return the determinant's sign, and the logarithm of its size."""
    a = matrices(a, True)
    sign, size = lapack("slogdet", [a], [((), a.dtype), ((), dtypes.part(a.dtype))])

    def through_size(g: Value, _: Value, a: Value) -> list[Value]:
        return [expand_dims(g, (-2, -1)) * adjoint(inv(a))]

    def through_sign(g: Value, y: Value, a: Value) -> list[Value | None]:
        return [*through_size((turn := g * conj(y)) - real(turn), y, a)] if dtypes.is_complex(a.dtype) else [None]

    return derived(sign, through_sign, [a]), derived(size, through_size, [a])


@_keeps_halves
def eigh(a: Value) -> tuple[Value, Value]:
    """Return the eigenvalues, ascending, and the eigenvectors. The gradient is Hermitian."""
    a = matrices(a, True)
    values, vectors = lapack("eigh", [a], [(a.shape[-1:], dtypes.part(a.dtype)), (a.shape[-2:], a.dtype)])

    def pull(g: Value, v: Value, a: Value) -> list[Value]:
        inner = adjoint(v) @ g
        return [v @ _over_gaps((inner - adjoint(inner)) * 0.5, eigh(a)[0], _unused_pairs(inner)) @ adjoint(v)]

    return derived(values, EIGENVALUES.pull, [a]), derived(vectors, pull, [a])


@_keeps_halves
def eigvalsh(a: Value) -> Value:
    """Return the eigenvalues alone."""
    a = matrices(a, True)
    return derived(lapack("eigvalsh", [a], [(a.shape[-1:], dtypes.part(a.dtype))])[0], EIGENVALUES.pull, [a])


def _eigenvectors(a: Value) -> tuple[Value, Value]:
    vectors = eigh(a)[1]
    return vectors, adjoint(vectors)


EIGENVALUES = Spectrum(_eigenvectors, is_hermitian=True)


def eig(a: Value, is_for_gradient: bool = False) -> tuple[Value, Value]:
    """Return the eigenvalues and eigenvectors of any square matrix, always as complex numbers.

    The eigenvalues' gradient uses every pair of vectors, even one whose own gradient cancels.
    """
    a = matrices(a, True)
    dtype = dtypes.promote(a.dtype, complex)
    values, vectors = lapack("eig", [a], [(a.shape[-1:], dtype), (a.shape[-2:], dtype)])

    def back(inner: Value, v: Value, a: Value) -> list[Value]:
        result = solve(adjoint(v), inner @ adjoint(v))
        return [result if dtypes.is_complex(a.dtype) else real(result)]

    def through_vectors(g: Value, v: Value, a: Value) -> list[Value]:
        # Each vector has length 1, so its gradient along itself counts for nothing.
        inner = adjoint(v) @ g
        inner = inner - adjoint(v) @ (v * _columns(real(diagonal(inner, 0))))
        is_unused = None if is_for_gradient else _unused_pairs(adjoint(v) @ g)
        return back(_over_gaps(inner, conj(eig(a)[0]), is_unused), v, a)

    def through_values(g: Value, _: Value, a: Value) -> list[Value]:
        return back(diagonal_matrix(g), eig(a, is_for_gradient=True)[1], a)

    return derived(values, through_values, [a]), derived(vectors, through_vectors, [a])


@_keeps_halves
def qr(a: Value, mode: str) -> tuple[Value, ...]:
    """Return Q and R, or for the mode "r" only R."""
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "reduced", "complete" or "r".')
    a = matrices(a)
    (m, n), last = a.shape[-2:], a.ndim - 1
    if m < n:
        # The leading square decides Q, so the other columns stay where they are.
        q, r = qr(along(a, last, 0, m), "reduced")
        return (q, concat([r, adjoint(q) @ along(a, last, m, None)], last))[mode == "r" :]

    def pull(is_q: bool, g: Value, _: Value, a: Value) -> list[Value]:
        if mode == "complete" and m > n and is_q:
            raise UnsupportedError("the complete Q of a tall matrix has no gradient.", 'Pass mode="reduced".')
        q, r = qr(a, "reduced")
        inner = -adjoint(g) @ q if is_q else r @ adjoint(along(g, last - 1, 0, n))
        lower = triangle(inner, -1, True)
        total = q @ (lower + adjoint(lower) + where(identity_mask(a, n), real(inner), 0))
        return [(total + g if is_q else total) @ adjoint(inv(r))]

    factors = factorising.qr(a, "reduced" if m == n and mode == "complete" else mode)
    return tuple(derived(x, functools.partial(pull, x is not factors[-1]), [a]) for x in factors)


@_keeps_halves
def svd(a: Value, full_matrices: bool) -> tuple[Value, Value, Value]:
    """Return U, S and Vh."""
    a = matrices(a)

    def pull(is_left: bool, g: Value, _: Value, a: Value) -> list[Value]:
        u, s, vh = svd(a, False)
        if not is_left:
            g, u, vh = adjoint(g), adjoint(vh), adjoint(u)
        if g.shape != u.shape:
            raise UnsupportedError("the extra vectors of a full SVD have no gradient.", "Pass full_matrices=False.")
        inner = adjoint(u) @ g
        skew = inner - adjoint(inner)
        # The gaps are those between the squares, which are factored since they could overflow.
        shares = divide_or_zero(_columns(s), _columns(s) + expand_dims(s, -1))
        total = u @ (_over_gaps(skew, s, _unused_pairs(inner)) * shares)
        if dtypes.is_complex(a.dtype):
            total = total + u * _columns(_over(diagonal(skew, 0), 4 * s))
        if u.shape[-2] > u.shape[-1]:
            total = total + _over(g - u @ inner, _columns(s))
        return [total @ vh if is_left else adjoint(total @ vh)]

    u, s, vh = factorising.svd(a, bool(full_matrices) and a.shape[-2] != a.shape[-1])
    left, right = (derived(x, functools.partial(pull, x is u), [a]) for x in (u, vh))
    return left, derived(s, SINGULAR_VALUES.pull, [a]), right


def _over(x: Value, s: Value) -> Value:
    return x / where((s == 0) & (x == 0), 1, s)


@_keeps_halves
def svdvals(a: Value) -> Value:
    """Return S alone."""
    a = matrices(a)
    return derived(factorising.singular_values(a), SINGULAR_VALUES.pull, [a])


def _singular_vectors(a: Value) -> tuple[Value, Value]:
    u, _, vh = svd(a, False)
    return u, vh


SINGULAR_VALUES = Spectrum(_singular_vectors, is_hermitian=False)


def _counted(s: Value, rtol: Any, a: Value) -> Value:
    """Return which singular values of `a` count as other than zero."""
    rtol = as_value(max(a.shape[-2:]) * dtypes.epsilon(s.dtype) if rtol is None else rtol, s.dtype, s)
    return s > along(s, s.ndim - 1, 0, 1) * expand_dims(rtol, -1)


@takes(scalars=(1,), none=(1,))
def matrix_rank(a: Value, rtol: Any) -> Value:
    """Return how many singular values are above `rtol` times the largest."""
    a = expand_dims(a, 0) if a.ndim == 1 else a
    return _counted(svdvals(matrices(a)), rtol, a).sum(-1)


def _reciprocals(s: Value, kept: Value) -> Value:
    return where(kept, 1 / where(kept, s, 1), 0)


@takes(scalars=(1,), none=(1,))
@_keeps_halves
def pinv(a: Value, rtol: Any) -> Value:
    """Return the pseudo-inverse. The gradient takes the rank to stay as it is."""
    a = matrices(a)
    u, s, vh = factorising.svd(a, False)

    def pull(g: Value, p: Value, a: Value) -> list[Value]:
        # Each product of two long sides is small, so a tall matrix forms nothing larger than itself.
        turned = a.shape[-2] < a.shape[-1]
        g, p, a = (adjoint(x) if turned else x for x in (g, p, a))
        gram, seen = p @ adjoint(p), g @ adjoint(p)
        outside = adjoint(g) - a @ adjoint(seen)
        total = outside @ gram + adjoint(p) @ (adjoint(seen) - adjoint(seen) @ (p @ a) - seen)
        return [adjoint(total) if turned else total]

    return derived(adjoint(vh) * _columns(_reciprocals(s, _counted(s, rtol, a))) @ adjoint(u), pull, [a])


@takes(scalars=(2,), none=(2,))
def lstsq(given: Value, b: Value, rcond: Any) -> tuple[Value, Value, Value, Value]:
    """Return the least solution, its sums of squared residuals, the rank and the singular values.

    As in NumPy it is worked in 64 bits. In 32, the default cut-off for a million rows would be an eighth.
    """
    if given.ndim != 2 or b.ndim not in (1, 2) or b.shape[0] != given.shape[0]:
        fix = "Pass one matrix, and a vector or a matrix with as many rows."
        raise MatrixShapeError(f"shapes {given.shape} and {b.shape} are not a system of equations.", fix)
    narrow, (m, n) = dtypes.promote(inexact(given).dtype, inexact(b).dtype), given.shape
    dtype = dtypes.promote(narrow, dtypes.float64)
    if rcond is not None:
        rcond = where((rcond := as_value(rcond, dtypes.float64, b)) < 0, dtypes.epsilon(dtype) / 2, rcond)
    a, sides = astype(given, dtype), astype(b if b.ndim == 2 else expand_dims(b, 1), dtype)
    small, projected = a, sides
    if m >= 2 * (n + sides.shape[1]):
        # The triangle of the two side by side is a small system with the same solution.
        (both,) = factorising.qr(concat([a, sides], 1), "r")
        small, projected = both[:n, :n], both[:n, n:]
    u, s, vh = factorising.svd(small, False)
    kept = _counted(s, rcond, a)
    x = adjoint(vh) * _reciprocals(s, kept) @ (adjoint(u) @ projected)

    def pull(g: Value, x: Value, a: Value, sides: Value) -> list[Value]:
        p = pinv(a, rcond)
        back = adjoint(p) @ g
        spare = g - adjoint(a) @ back
        return [(sides - a @ x) @ adjoint(p @ back) - back @ adjoint(x) + adjoint(p) @ x @ adjoint(spare), back]

    x = derived(x, pull, [a, sides])
    residuals = astype(reduce(squared_size(sides - a @ x), "sum", 0, False), dtypes.part(narrow))
    s = astype(derived(s, SINGULAR_VALUES.pull, [a]), dtypes.part(narrow))
    return astype(x if b.ndim == 2 else squeeze(x, 1), narrow), residuals, kept.sum(), s
