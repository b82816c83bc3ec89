"""Makes the calls of `nk.linalg`'s functions that need more than a plan. Only that namespace imports it."""

from nkern.api.public import handles
from nkern.infer.functions import decompositions, least_squares, solvers
from nkern.infer.functions.registry import Declaration, declaration_of
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.spectra import with_curvature
from nkern.runtime.tensor import Tensor


@handles(solvers.matrix_power)
def _matrix_power(declared: Declaration, x: object, n: int) -> Tensor:
    """As in NumPy, the first power is the operand itself."""
    result = call(declared.name, declared.apply, (x,), n)
    return x if n == 1 and isinstance(x, Tensor) else result


@handles(decompositions.eigh)
def _eigh(declared: Declaration, x: object, triangle: str) -> decompositions.EighResult[Tensor]:
    values, vectors = call_many(declared.name, declared.apply, (x,), triangle)
    return decompositions.EighResult(with_curvature(values, x, decompositions.EIGENVALUES), vectors)


@handles(decompositions.eigvalsh)
def _eigvalsh(declared: Declaration, x: object, triangle: str) -> Tensor:
    return with_curvature(call(declared.name, declared.apply, (x,), triangle), x, decompositions.EIGENVALUES)


@handles(decompositions.svd)
def _svd(declared: Declaration, x: object, full_matrices: bool, compute_uv: bool) -> object:
    if not compute_uv:
        return _svdvals(declaration_of(decompositions.svdvals), x)
    u, values, vh = call_many(declared.name, declared.apply, (x,), full_matrices, True)
    return decompositions.SVDResult(u, with_curvature(values, x, decompositions.SINGULAR_VALUES), vh)


@handles(decompositions.svdvals)
def _svdvals(declared: Declaration, x: object) -> Tensor:
    return with_curvature(call(declared.name, declared.apply, (x,)), x, decompositions.SINGULAR_VALUES)


@handles(least_squares.lstsq)
def _lstsq(declared: Declaration, a: object, b: object, rcond: object) -> tuple[Tensor, ...]:
    x, residuals, rank, values = call_many(declared.name, declared.apply, (a, b, rcond))
    return x, residuals, rank, with_curvature(values, a, decompositions.SINGULAR_VALUES)
