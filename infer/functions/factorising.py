"""LAPACK's routines on stacks of matrices, without gradients. A tall matrix is factorised where its rows lie."""

from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, broadcast_shapes
from nkern.infer.dtypes import DType
from nkern.infer.functions.shapes import concat
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import S
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import conj
from nkern.infer.primitives.movement import along

_FAN_IN = 8
_FAILURES = {
    "cholesky": "a matrix is not positive definite.",
    "solve": "a matrix is singular.",
    "inv": "a matrix is singular.",
}


def adjoint(a: Value) -> Value:
    """Return the conjugate transpose."""
    return conj(a).mT


def lapack(name: str, operands: list[Value], results: Sequence[tuple[Shape, DType]], **options: Any) -> list[Value]:
    """Call one of `numpy.linalg`'s functions. Each of `results` has the shape that follows the stack's."""
    stack = broadcast_shapes(*(x.shape[:-2] for x in operands))
    notation = f"{','.join(['... _ _'] * len(operands))} -> {','.join('...' + ' _' * len(x) for x, _ in results)}"
    failure = _FAILURES.get(name, "the decomposition did not converge.")
    stacked = [(stack + shape, dtype) for shape, dtype in results]
    return calls.call("lapack", notation, operands, stacked, failure, function=name, **options)


def is_tall(a: Value) -> bool:
    """Return whether a matrix is split, and so tall that LAPACK too would begin by reducing it to a triangle."""
    m, n = a.shape[-2:]
    spec = shards.settled(a)
    return m >= 2 * n > 0 and a.size > 0 and any(shards.is_split(spec, axis) for axis in (a.ndim - 2, a.ndim - 1))


def qr(a: Value, mode: str) -> list[Value]:
    """Return Q and R, or for the mode "r" only R."""
    m, n = a.shape[-2:]
    rows = a.ndim - 2
    if mode == "complete" or not is_tall(a):
        k = m if mode == "complete" else min(m, n)
        shapes = [(k, n)] if mode == "r" else [(m, k), (k, n)]
        return lapack("qr", [a], [(shape, a.dtype) for shape in shapes], mode=mode)
    # Householder's reflections depend on the first n rows, and on the others only through their inner products. So with
    # those rows kept and each rank's others replaced by their triangle, R is LAPACK's for the whole, signs included.
    spec = shards.settled(a)
    if shards.is_split(spec, rows + 1):
        spec = spec.moved(sbp=[S(rows) if entry.axis == rows + 1 else entry for entry in spec.sbp])
    a = shards.boxed(a, spec)
    top, rest = along(a, rows, 0, n), along(a, rows, n, None)
    triangles, expanded = _condensed(rest, mode != "r")
    *small, r = qr(concat([shards.boxed(top, shards.whole_along(top.spec, rows)), triangles], rows), mode)
    if not small:
        return [r]
    parts = [along(small[0], rows, 0, n), expanded(along(small[0], rows, n, None))]
    return [shards.boxed(concat(parts, rows), spec), r]


def _condensed(a: Value, has_bases: bool) -> tuple[Value, Callable[[Value], Value]]:
    """Return a few rows that every rank holds, and what multiplies by the orthonormal Q that takes them to `a`.

    Many ranks' triangles meet in a tree, so that no rank holds more than `_FAN_IN` of them.
    """
    rows = a.ndim - 2
    spec = shards.at_most(a.spec, rows, a.shape[-1])
    heights = shards.pieces(spec, rows)
    busy = [at for at, height in enumerate(heights) if height]
    *bases, found = shards.call_each("triangle", [a], [a.spec], [a.spec, spec] if has_bases else [spec])
    inner: Callable[[Value], Value] | None = None
    if len(busy) <= _FAN_IN:
        few = shards.boxed(found, shards.whole_along(spec, rows))
    else:
        # The first rank of each group takes the group's triangles.
        taken = {busy[at]: sum(heights[x] for x in busy[at : at + _FAN_IN]) for at in range(0, len(busy), _FAN_IN)}
        grouped = shards.with_pieces(spec, rows, [taken.get(at, 0) for at in range(len(heights))])
        few, inner = _condensed(shards.boxed(found, grouped), has_bases)
    return few, lambda y: _matmul_each(bases[0], shards.boxed(inner(y) if inner else y, spec))


def _matmul_each(a: Value, b: Value) -> Value:
    if dtypes.is_complex(a.dtype):
        return shards.call_each("matmul", [a, b], [a.spec, b.spec], [a.spec])[0]
    return shards.each("matmul", [a, b], [a.spec, b.spec], a.spec)


def svd(a: Value, full_matrices: bool) -> list[Value]:
    """Return U, S and Vh."""
    m, n = a.shape[-2:]
    k = min(m, n)
    if not full_matrices and is_tall(a):
        q, r = qr(a, "reduced")
        u, s, vh = svd(r, False)
        return [q @ u, s, vh]
    if not full_matrices and is_tall(a.mT):
        q, r = qr(adjoint(a), "reduced")
        u, s, vh = svd(adjoint(r), False)
        return [u, s, vh @ adjoint(q)]
    left, right = (m, n) if full_matrices else (k, k)
    results = [((m, left), a.dtype), ((k,), dtypes.part(a.dtype)), ((right, n), a.dtype)]
    return lapack("svd", [a], results, full_matrices=full_matrices)


def singular_values(a: Value) -> Value:
    """Return S alone."""
    a = a.mT if a.shape[-2] < a.shape[-1] and is_tall(a.mT) else a
    a = qr(a, "r")[0] if is_tall(a) else a
    return lapack("svd", [a], [((min(a.shape[-2:]),), dtypes.part(a.dtype))], compute_uv=False)[0]
