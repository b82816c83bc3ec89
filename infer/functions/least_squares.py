"""Ranks, pseudo-inverses and least squares, from the SVD."""

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import factorising
from nkern.infer.functions.arithmetic import squared_size
from nkern.infer.functions.decompositions import SINGULAR_VALUES, as_columns, svdvals
from nkern.infer.functions.factorising import adjoint
from nkern.infer.functions.reductions import inexact, reduce
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import concat, expand_dims, squeeze
from nkern.infer.functions.solvers import MatrixShapeError, keeps_halves, matrices
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import Operand, as_value, astype, where
from nkern.infer.primitives.movement import along


def _counted(s: Value, rtol: Operand | None, a: Value) -> Value:
    """Return which singular values of `a` count as other than zero."""
    rtol = as_value(max(a.shape[-2:]) * dtypes.epsilon(s.dtype) if rtol is None else rtol, s.dtype, s)
    return s > along(s, s.ndim - 1, 0, 1) * expand_dims(rtol, -1)


def _reciprocals(s: Value, kept: Value) -> Value:
    return where(kept, 1 / where(kept, s, 1), 0)


@function("linalg")
def matrix_rank(x: Value, /, *, rtol: Operand | None = None) -> Value:
    """Return how many singular values exceed `rtol` times the largest. By default it is the longer side times eps."""
    a = expand_dims(x, 0) if x.ndim == 1 else x
    return _counted(svdvals(matrices(a)), rtol, a).sum(-1)


@function("linalg")
def pinv(x: Value, /, rcond: Operand | None = None, *, rtol: Operand | None = None) -> Value:
    """Return the pseudo-inverse. `rtol`, which NumPy also calls `rcond`, is as for `matrix_rank`."""
    if rcond is not None and rtol is not None:
        raise ArgumentError("rcond= and rtol= name the same thing.", "Pass only one.")
    return _pinv(x, rtol if rcond is None else rcond)


@keeps_halves
def _pinv(a: Value, rtol: Operand | None) -> Value:
    """The gradient takes the rank to stay as it is."""
    a = matrices(a)
    u, s, vh = factorising.svd(a, False)

    def pull(g: Value, p: Value, a: Value) -> list[Value]:
        # Each matmul of two long sides is small, so a tall matrix forms nothing larger than itself.
        turned = a.shape[-2] < a.shape[-1]
        g, p, a = (adjoint(x) if turned else x for x in (g, p, a))
        gram, seen = p @ adjoint(p), g @ adjoint(p)
        outside = adjoint(g) - a @ adjoint(seen)
        total = outside @ gram + adjoint(p) @ (adjoint(seen) - adjoint(seen) @ (p @ a) - seen)
        return [adjoint(total) if turned else total]

    return derived(adjoint(vh) * as_columns(_reciprocals(s, _counted(s, rtol, a))) @ adjoint(u), pull, [a])


@function("linalg")
def lstsq(a: Value, b: Value, /, rcond: Operand | None = None) -> tuple[Value, Value, Value, Value]:
    """Return the least x that brings `a @ x` closest to `b`, its squared residuals, a's rank and singular values.

    Unlike NumPy's, the residuals are there whatever the rank, so that no shape depends on the data.

    >>> line, *_ = nk.linalg.lstsq(nk.asarray([[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]]), [1.0, 3.0, 5.0])
    >>> line.numpy().round(6).tolist()
    [2.0, 1.0]
    """
    if a.ndim != 2 or b.ndim not in (1, 2) or b.shape[0] != a.shape[0]:
        fix = "Pass one matrix, and a vector or a matrix with as many rows."
        raise MatrixShapeError(f"shapes {a.shape} and {b.shape} are not a system of equations.", fix)
    m, n = a.shape
    narrow = dtypes.promote(inexact(a).dtype, inexact(b).dtype)
    # As in NumPy it is worked in 64 bits. In 32, the default cut-off for a million rows would be an eighth.
    dtype = dtypes.promote(narrow, dtypes.float64)
    if rcond is not None:
        rcond = as_value(rcond, dtypes.float64, b)
        rcond = where(rcond < 0, dtypes.epsilon(dtype) / 2, rcond)
    a = astype(a, dtype)
    sides = astype(b if b.ndim == 2 else expand_dims(b, 1), dtype)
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
