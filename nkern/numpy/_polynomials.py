"""Polynomials as vectors of coefficients, the highest power's first. NumPy handles its own `poly1d`."""

from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError
from nkern.infer.functions import padding, reductions
from nkern.infer.functions.shapes import at_least, broadcast_to, concat, expand_dims, flip
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import as_value, astype, where
from nkern.numpy import linalg
from nkern.numpy._convolution import convolve, convolved
from nkern.numpy._declaring import composite, planned, pure
from nkern.numpy._joining import trim_zeros
from nkern.numpy._operands import ArrayLike, operand, tensor
from nkern.runtime.dispatch import is_tracing


def _has_object(*given: object) -> bool:
    return any(isinstance(x, np.poly1d) for x in given)


@planned
def _polyval(p: Value, x: Value) -> Value:
    result = broadcast_to(as_value(0, x.dtype, x), x.shape)
    for at in range(p.shape[0]):
        result = result * x + p[at]
    return result


@pure
def polyval(p: ArrayLike, x: ArrayLike) -> Any:
    if _has_object(x):
        return NotImplemented
    p = operand(p.coeffs if _has_object(p) else p)
    if not p.ndim:
        raise ArgumentTypeError("the coefficients must be a sequence.")
    return _polyval(p, x)


@planned
def _aligned(a: Value, b: Value) -> tuple[Value, Value]:
    a, b = at_least(a, 1), at_least(b, 1)
    length = max(a.size, b.size)
    return padding.pad(a, [(length - a.size, 0)]), padding.pad(b, [(length - b.size, 0)])


@pure
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Any:
    return NotImplemented if _has_object(a1, a2) else nk.add(*_aligned(a1, a2))


@pure
def polysub(a1: ArrayLike, a2: ArrayLike) -> Any:
    return NotImplemented if _has_object(a1, a2) else nk.subtract(*_aligned(a1, a2))


def _trimmed(p: ArrayLike) -> Any:
    """Drop leading zeros. Under `jit` they stay, since a shape cannot depend on them."""
    p = nk.atleast_1d(p)
    if is_tracing():
        return p
    trimmed = trim_zeros(p, "f")
    return trimmed if trimmed.size else p[-1:]


@pure
def polymul(a1: ArrayLike, a2: ArrayLike) -> Any:
    return NotImplemented if _has_object(a1, a2) else convolve(_trimmed(a1), _trimmed(a2))


@planned
def _divided(u: Value, v: Value) -> tuple[Value, Value]:
    dtype = dtypes.promote(u.dtype, v.dtype, float)
    rest, v = astype(at_least(u, 1), dtype), astype(at_least(v, 1), dtype)
    terms = []
    for at in range(rest.size - v.size + 1):
        terms.append(rest[at : at + 1] / v[0])
        rest = rest - padding.pad(terms[-1] * v, [(at, rest.size - v.size - at)])
    return concat(terms) if terms else as_value(0, dtype, v).reshape(1), rest


@pure
def polydiv(u: ArrayLike, v: ArrayLike) -> Any:
    if _has_object(u, v):
        return NotImplemented
    quotient, rest = _divided(u, v)
    while not is_tracing() and rest.size > 1 and abs(rest[0]) <= 1e-8:
        rest = rest[1:]
    return quotient, rest


def _order(m: int) -> int:
    if as_int(m, "m") < 0:
        raise ArgumentError(f"m is {m}.", "Pass a count that is not negative.")
    return int(m)


@pure
def polyder(p: ArrayLike, m: int = 1) -> Any:
    result = tensor(p)
    for _ in range(_order(m)):
        result = result[:-1] * np.arange(len(result) - 1, 0, -1)
    return result


@pure
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Any:
    if _has_object(p):
        return NotImplemented
    result = tensor(p)
    constants = operand(0.0 if k is None else k).reshape(-1)
    if 1 != constants.size < _order(m):
        raise ArgumentError(f"there are {constants.size} constants for {m} integrations.")
    for turn in range(_order(m)):
        at = turn % constants.size
        result = nk.concat([result / np.arange(len(result), 0, -1), constants[at : at + 1]])
    return result


@planned
def _with_roots(roots: Value) -> Value:
    roots = reductions.inexact(roots)
    one = as_value(1, roots.dtype, roots).reshape(1)
    result = one
    for at in range(roots.size):
        result = convolved(result, concat([one, -roots[at : at + 1]]))
    return result


@pure
def poly(seq_of_zeros: ArrayLike) -> Any:
    zeros = nk.atleast_1d(seq_of_zeros)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = linalg._narrowest_eigenvalues(zeros)
    if zeros.ndim != 1:
        raise ShapeError(f"it takes a vector or a square matrix, not shape {zeros.shape}.")
    if not zeros.size:
        return 1.0
    result = _with_roots(zeros)
    if dtypes.is_complex(zeros.dtype) and not is_tracing() and nk.all(nk.sort(zeros) == nk.sort(zeros.conj())):
        return result.real.copy()
    return result


@pure
def roots(p: ArrayLike) -> Any:
    """They are the eigenvalues of the companion matrix, and a zero for each trailing zero."""
    p = _trimmed(p)
    if p.ndim != 1:
        raise ShapeError(f"it takes a vector, not shape {p.shape}.")
    leading = p if is_tracing() else trim_zeros(p, "b")
    degree = leading.size - 1
    if degree < 1:
        return nk.zeros(p.size - 1 if leading.size else 0)
    first_row = -(leading[None, 1:] / leading[0])
    companion = nk.concat([first_row, np.eye(degree - 1, degree, dtype=first_row.dtype)])
    return nk.pad(linalg._narrowest_eigenvalues(companion), [(0, p.size - leading.size)])


@composite
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    if x.ndim != 1:
        raise ShapeError(f"it takes a vector, not shape {x.shape}.")
    count = x.size if N is None else as_int(N, "N")
    column = expand_dims(astype(x, dtypes.promote(x.dtype, dtypes.int64)), 1)
    powers = reductions.cumprod(where(x.graph.iota((count,), 0, x.placement) == 0, 1, column), 1)
    return powers if increasing else flip(powers, 1)


@pure
def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: Any = None, full: bool = False, w: ArrayLike = None, cov: Any = False
) -> Any:
    x, y = tensor(x) + 0.0, tensor(y) + 0.0
    count = _order(deg) + 1
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x):
        raise ArgumentTypeError(f"shapes {x.shape} and {y.shape} are not some points and the values at them.")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = vander(x, count)
    if w is not None:
        powers = powers * operand(w)[:, None]
        y = (y.T * operand(w)).T
    # Columns of equal length keep the system well conditioned.
    lengths = nk.sqrt(nk.sum(powers * powers, axis=0))
    powers = powers / lengths
    scaled, residuals, rank, singular_values = linalg.lstsq(powers, y, rcond)
    coefficients = (scaled.T / lengths).T
    if full:
        return coefficients, residuals, rank, singular_values, rcond
    if not cov:
        return coefficients
    covariance = nk.linalg.inv(powers.T @ powers) / nk.outer(lengths, lengths)
    if cov != "unscaled" and len(x) <= count:
        raise ArgumentError("scaling the covariance needs more points than coefficients.")
    scale = 1 if cov == "unscaled" else residuals / (len(x) - count)
    return coefficients, (covariance if y.ndim == 1 else covariance[:, :, None]) * scale
