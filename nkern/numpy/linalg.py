"""NumPy's `linalg`. Where its results' dtypes or shapes depend on the data, they do here too, except under `jit`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import as_axes
from nkern.infer.errors import ArgumentError
from nkern.numpy import _modules
from nkern.numpy._declaring import native, pure
from nkern.numpy._operands import ArrayLike, operand, tensor
from nkern.numpy._writing import into
from nkern.runtime.dispatch import is_tracing

# NumPy's default. `nk`'s is the standard's, which grows with the matrix.
_PINV_CUTOFF = 1e-15
# From NumPy 2.5 they are always complex. A planned call must agree with a small one, which NumPy makes.
_EIGENVALUES_MAY_BE_REAL = np.lib.NumpyVersion(np.__version__) < "2.5.0.dev0"


def _same(name: str) -> Any:
    """Return a function that is `nk.linalg`'s, whose operands NumPy also takes by keyword."""
    ours = getattr(nk.linalg, name)

    @functools.wraps(getattr(np.linalg, name), updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        named = [kwargs.pop(key) for key in ("a", "x", "b") + ("n",) * (name == "matrix_power") if key in kwargs]
        return ours(*args, *named, **kwargs)

    function.__module__ = __name__
    return pure(function)


cholesky = _same("cholesky")
cross = _same("cross")
det = _same("det")
diagonal = _same("diagonal")
eigh = _same("eigh")
eigvalsh = _same("eigvalsh")
inv = _same("inv")
matmul = _same("matmul")
matrix_norm = _same("matrix_norm")
matrix_power = _same("matrix_power")
matrix_transpose = _same("matrix_transpose")
outer = _same("outer")
slogdet = _same("slogdet")
solve = _same("solve")
svdvals = _same("svdvals")
tensordot = _same("tensordot")
trace = _same("trace")
vecdot = _same("vecdot")
vector_norm = _same("vector_norm")


@native
def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return nk.linalg.norm(x, ord, axis, keepdims)


@pure
def qr(a: ArrayLike, mode: Any = "reduced") -> Any:
    return NotImplemented if mode == "raw" else nk.linalg.qr(a, mode=mode)


@pure
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    return nk.linalg.svd(_mirrored(a) if hermitian else a, full_matrices=full_matrices, compute_uv=compute_uv)


def _mirrored(a: ArrayLike) -> Any:
    """Of a matrix that is said to be Hermitian, NumPy reads only the lower triangle."""
    return nk.tril(a) + nk.conj(nk.tril(a, k=-1)).mT


def _are_real(a: ArrayLike, eigenvalues: Any) -> bool:
    return not is_tracing() and not dtypes.is_complex(operand(a).dtype) and not nk.any(eigenvalues.imag)


def _narrowest_eigenvalues(a: ArrayLike) -> Any:
    """Return the eigenvalues, in a real dtype if they and the matrix are known to be real."""
    values = nk.linalg.eigvals(a)
    return values.real.copy() if _are_real(a, values) else values


@pure
def eig(a: ArrayLike) -> Any:
    result: Any = nk.linalg.eig(a)
    is_real = _EIGENVALUES_MAY_BE_REAL and _are_real(a, result[0])
    return result._make(x.real.copy() for x in result) if is_real else result


@pure
def eigvals(a: ArrayLike) -> Any:
    return _narrowest_eigenvalues(a) if _EIGENVALUES_MAY_BE_REAL else nk.linalg.eigvals(a)


@pure
def lstsq(a: ArrayLike, b: ArrayLike, rcond: Any = None) -> Any:
    a = operand(a)
    x, residuals, rank, values = nk.linalg.lstsq(a, b, rcond)
    rows, columns = a.shape
    has_residuals = rows > columns and (is_tracing() or rank == columns)
    return x, residuals if has_residuals else residuals[:0], rank.astype(nk.int32), values


@pure
def matrix_rank(A: ArrayLike, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ArgumentError("it was given both tol and rtol.", "Pass only one.")
    a = _mirrored(A) if hermitian else operand(A)
    if a.ndim < 2:
        return nk.any(a).astype(nk.int64)
    if tol is None:
        return nk.linalg.matrix_rank(a, rtol=rtol)
    return nk.count_nonzero(nk.linalg.svdvals(a) > operand(tol)[..., None], axis=-1)


@pure
def pinv(a: ArrayLike, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Any:
    if rtol is ...:
        rcond, rtol = _PINV_CUTOFF if rcond is None else rcond, None
    return nk.linalg.pinv(_mirrored(a) if hermitian else a, rcond, rtol=rtol)


@pure
def cond(x: ArrayLike, p: Any = None) -> Any:
    if p in (None, 2, -2):
        values = nk.linalg.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return nk.where(ratio != ratio, math.inf, ratio)[()]
    x = tensor(x) + 0.0
    is_singular = nk.linalg.slogdet(x)[0] == 0
    # The identity stands in for a singular matrix, whose inverse would raise.
    inverse = nk.linalg.inv(nk.where(is_singular[..., None, None], np.eye(x.shape[-1], dtype=bool), x))
    ratio = nk.linalg.matrix_norm(x, ord=p) * nk.linalg.matrix_norm(inverse, ord=p)
    return nk.where(is_singular, math.inf, ratio)[()]


@pure
def multi_dot(arrays: Sequence[ArrayLike], *, out: Any = None) -> Any:
    factors = [operand(x) for x in arrays]
    if len(factors) < 2:
        raise ArgumentError("it needs at least two arrays.")
    if len(factors) > 2 and any(x.ndim != 2 for x in factors[1:-1]):
        raise nk.LinAlgError("only the first and the last operand may be vectors.")
    rows = [1 if factors[0].ndim == 1 else factors[0].shape[0], *(x.shape[0] for x in factors[1:])]
    extents = [*rows, 1 if factors[-1].ndim == 1 else factors[-1].shape[-1]]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """Return the fewest multiplications for some of the factors, and where their last product parts them."""
        choices = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + extents[start] * extents[cut] * extents[stop], cut)
            for cut in range(start + 1, stop)
        ]
        return min(choices, default=(0, start))

    def product(start: int, stop: int) -> Any:
        _, cut = cheapest(start, stop)
        return factors[start] if cut == start else nk.dot(product(start, cut), product(cut, stop))

    return into(out, product(0, len(factors)))


@pure
def tensorinv(a: ArrayLike, ind: int = 2) -> Any:
    a = tensor(a)
    if ind <= 0:
        raise ArgumentError(f"ind is {ind}.", "Pass a positive number of axes.")
    return nk.linalg.inv(a.reshape(math.prod(a.shape[:ind]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@pure
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Any:
    a, b = tensor(a), operand(b)
    if axes is not None:
        a = nk.moveaxis(a, as_axes(axes, a.ndim), tuple(range(-len(axes), 0)))
    shape = a.shape[b.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise nk.LinAlgError(f"shapes {a.shape} and {b.shape} are not a square system.")
    return nk.linalg.solve(a.reshape(-1, math.prod(shape)), b.reshape(-1)).reshape(shape)


_modules.complete(globals())
