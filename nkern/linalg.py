"""The array API standard's linear algebra, and NumPy's `norm`, `lstsq`, `eig` and `eigvals`.

A stack of matrices stays split along its stack. `qr`, `svd` and all that builds on them work on a tall matrix where its
rows lie. The other decompositions need each matrix whole.
"""

from typing import Any, NamedTuple

from nkern.api.functions import matmul
from nkern.api.manipulation import matrix_transpose
from nkern.api.statistics import tensordot, vecdot
from nkern.infer.arguments import Axes
from nkern.infer.errors import ArgumentError, LinAlgError, located
from nkern.infer.functions import decompositions, matrices
from nkern.infer.functions.factorising import adjoint
from nkern.infer.ir.graph import Value
from nkern.runtime import view_functions
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.spectra import with_curvature
from nkern.runtime.tensor import Tensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EighResult(NamedTuple):
    """What `eigh` and `eig` return. The vectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """What `qr` returns."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """What `slogdet` returns."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """What `svd` returns."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangle L for which `L @ L.mT` is `x`, or with `upper` its transpose."""
    return call("cholesky", decompositions.cholesky, (x,), upper)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors along an axis."""
    return call("cross", matrices.cross, (x1, x2), axis)


def det(x: Any, /) -> Tensor:
    """Return the determinant."""
    return call("det", decompositions.det, (x,))


def slogdet(x: Any, /) -> SlogdetResult:
    """Return the determinant's sign, and the logarithm of its size."""
    return SlogdetResult(*call_many("slogdet", decompositions.slogdet, (x,)))


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix. A positive offset is above the main one."""
    return view_functions.diagonal("diagonal", x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Return the sum of `diagonal`."""
    return call("trace", matrices.trace, (x,), offset, -2, -1, dtype)


def _on_triangle(x: Value, function: Any, which: str) -> Any:
    if which not in ("L", "U"):
        raise ArgumentError(f"UPLO is {which!r}.", 'Pass "L" or "U".')
    return function(x if which == "L" or x.ndim < 2 else adjoint(x))


def eigh(x: Any, /, UPLO: str = "L") -> EighResult:
    """Return the ascending eigenvalues of a Hermitian matrix, of which one triangle is read, and its eigenvectors."""
    values, vectors = call_many("eigh", _on_triangle, (x,), decompositions.eigh, UPLO)
    return EighResult(with_curvature(values, x, decompositions.EIGENVALUES), vectors)


def eigvalsh(x: Any, /, UPLO: str = "L") -> Tensor:
    """Return `eigh`'s eigenvalues."""
    values = call("eigvalsh", _on_triangle, (x,), decompositions.eigvalsh, UPLO)
    return with_curvature(values, x, decompositions.EIGENVALUES)


def eig(x: Any, /) -> EighResult:
    """Return the eigenvalues and eigenvectors of any square matrix. They are always complex."""
    return EighResult(*call_many("eig", decompositions.eig, (x,)))


@located
def eigvals(x: Any, /) -> Tensor:
    """Return `eig`'s eigenvalues."""
    return eig(x).eigenvalues


def inv(x: Any, /) -> Tensor:
    """Return the inverse."""
    return call("inv", decompositions.inv, (x,))


@located
def pinv(x: Any, /, rcond: Any = None, *, rtol: Any = None) -> Tensor:
    """Return the pseudo-inverse. `rtol`, which NumPy also calls `rcond`, is as for `matrix_rank`."""
    if rcond is not None and rtol is not None:
        raise ArgumentError("rcond= and rtol= name the same thing.", "Pass only one.")
    return call("pinv", decompositions.pinv, (x, rtol if rcond is None else rcond))


def solve(x1: Any, x2: Any, /) -> Tensor:
    """Return the x for which `x1 @ x` is `x2`, which is one vector or a stack of matrices."""
    return call("solve", decompositions.solve, (x1, x2))


def lstsq(a: Any, b: Any, /, rcond: Any = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the least x that brings `a @ x` closest to `b`, its squared residuals, a's rank and its singular values.

    Unlike NumPy's, the residuals are there whatever the rank, so that no shape depends on the data.
    """
    x, residuals, rank, values = call_many("lstsq", decompositions.lstsq, (a, b, rcond))
    return x, residuals, rank, with_curvature(values, a, decompositions.SINGULAR_VALUES)


def matrix_power(x: Any, n: int, /) -> Tensor:
    """Return a matrix times itself `n` times. A negative `n` takes its inverse."""
    result = call("matrix_power", matrices.matrix_power, (x,), n)
    return x if n == 1 and isinstance(x, Tensor) else result


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """Return how many singular values exceed `rtol` times the largest. By default it is the longer side times eps."""
    return call("matrix_rank", decompositions.matrix_rank, (x, rtol))


def outer(x1: Any, x2: Any, /) -> Tensor:
    """Return the outer product of two vectors."""
    return call("outer", matrices.outer, (x1, x2), False)


def qr(x: Any, /, mode: str = "reduced") -> Any:
    """Return the "reduced" or "complete" Q and R, or for "r" only R. The signs are LAPACK's under any layout."""
    factors = call_many("qr", decompositions.qr, (x,), mode)
    return factors[0] if mode == "r" else QRResult(*factors)


def svd(x: Any, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return U, the descending singular values, and Vh. A tall matrix stays split only with `full_matrices=False`."""
    if not compute_uv:
        return svdvals(x)
    u, values, vh = call_many("svd", decompositions.svd, (x,), full_matrices)
    return SVDResult(u, with_curvature(values, x, decompositions.SINGULAR_VALUES), vh)


def svdvals(x: Any, /) -> Tensor:
    """Return the singular values."""
    return with_curvature(call("svdvals", decompositions.svdvals, (x,)), x, decompositions.SINGULAR_VALUES)


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the norm of the vectors along some axes."""
    return call("vector_norm", matrices.vector_norm, (x,), axis, keepdims, ord)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return each matrix's norm of order "fro", "nuc", ±1, ±2 or ±inf."""
    return call("matrix_norm", matrices.matrix_norm, (x,), keepdims, ord)


def norm(x: Any, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `vector_norm` over one axis and `matrix_norm` over two, as `np.linalg.norm` does."""
    return call("norm", matrices.norm, (x,), ord, axis, keepdims)
