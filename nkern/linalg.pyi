# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from typing import Any, Literal

import nkern
from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import LinAlgError as LinAlgError
from nkern.infer.functions.decompositions import EighResult
from nkern.infer.functions.solvers import SlogdetResult
from nkern.runtime.tensor_data import Tensor

def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangle L for which `L @ L.mT` is `x`, or with `upper` its transpose."""

def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors along an axis."""

def det(x: TensorLike, /) -> Tensor:
    """Return the determinant."""

def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix. A positive offset is above the main one."""

def eig(x: TensorLike, /) -> EighResult[Tensor]:
    """Return the eigenvalues and eigenvectors of any square matrix. They are always complex."""

def eigh(x: TensorLike, /, UPLO: Literal["L", "U"] = "L") -> EighResult[Tensor]:
    """Return the ascending eigenvalues of a Hermitian matrix, of which one triangle is read, and its eigenvectors."""

def eigvals(x: TensorLike, /) -> Tensor:
    """Return `eig`'s eigenvalues."""

def eigvalsh(x: TensorLike, /, UPLO: Literal["L", "U"] = "L") -> Tensor:
    """Return `eigh`'s eigenvalues."""

def inv(x: TensorLike, /) -> Tensor:
    """Return the inverse."""

def lstsq(a: TensorLike, b: TensorLike, /, rcond: TensorLike | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the least x that brings `a @ x` closest to `b`, its squared residuals, a's rank and singular values."""

def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    """Return each matrix's norm of order "fro", "nuc", ±1, ±2 or ±inf."""

def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """Return a matrix times itself `n` times. A negative `n` takes its inverse."""

def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """Return how many singular values exceed `rtol` times the largest. By default it is the longer side times eps."""

def norm(
    x: TensorLike, /, ord: float | Literal["fro", "nuc"] | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """Return `vector_norm` over one axis and `matrix_norm` over two, as `np.linalg.norm` does."""

def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the outer product of two vectors."""

def pinv(x: TensorLike, /, rcond: TensorLike | None = None, *, rtol: TensorLike | None = None) -> Tensor:
    """Return the pseudo-inverse. `rtol`, which NumPy also calls `rcond`, is as for `matrix_rank`."""

def qr(x: TensorLike, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    """Return the "reduced" or "complete" Q and R, or for "r" only R. The signs are LAPACK's under any layout."""

def slogdet(x: TensorLike, /) -> SlogdetResult[Tensor]:
    """Return the determinant's sign, and the logarithm of its size."""

def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the x for which `x1 @ x` is `x2`, which is one vector or a stack of matrices."""

def svd(x: TensorLike, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return U, the descending singular values, and Vh. A tall matrix stays split only with `full_matrices=False`."""

def svdvals(x: TensorLike, /) -> Tensor:
    """Return the singular values."""

def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of `diagonal`."""

def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the norm of the vectors along some axes."""

matmul = nkern.matmul
matrix_transpose = nkern.matrix_transpose
tensordot = nkern.tensordot
vecdot = nkern.vecdot
