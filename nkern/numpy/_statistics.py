"""Weighted means, quantiles, covariances and correlations."""

from typing import Any, get_args

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes
from nkern.infer.errors import ShapeError
from nkern.infer.functions import quantiles
from nkern.infer.functions.shapes import at_least, concat, squeeze
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import astype, conj
from nkern.numpy._declaring import planned, pure
from nkern.numpy._operands import ArrayLike, operand
from nkern.numpy._writing import into


@pure
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    result = nk.average(a, axis, weights, keepdims=keepdims)
    if not returned:
        return result
    a = operand(a)
    weights = nk.ones_like(a) if weights is None else operand(weights)
    if weights.shape == a.shape:
        total = nk.sum(weights, as_axes(axis, a.ndim), result.dtype, keepdims=keepdims)
    else:
        total = nk.sum(weights, None, result.dtype)
    return result, nk.zeros_like(result) + total


@pure
def median(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    return into(out, nk.median(a, axis, keepdims=keepdims))


@pure
def nanmedian(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    return into(out, nk.nanmedian(a, axis, keepdims=keepdims))


def _quantile(name: str) -> Any:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
    ) -> Any:
        if weights is not None or method not in get_args(quantiles.Method):
            return NotImplemented
        return into(out, getattr(nk, name)(a, q, axis, method=method, keepdims=keepdims))

    function.__name__ = function.__qualname__ = name
    return pure(function)


quantile = _quantile("quantile")
percentile = _quantile("percentile")
nanquantile = _quantile("nanquantile")
nanpercentile = _quantile("nanpercentile")


@planned
def _weighted_cov(
    x: Value, y: Value | None, frequencies: Value | None, reliabilities: Value | None, rowvar: bool, ddof: int
) -> Value:
    rows = concat([at_least(z, 2) if rowvar or z.ndim < 2 else z.T for z in (x, y) if z is not None])
    rows = astype(rows, dtypes.promote(rows.dtype, dtypes.float64))
    given = [astype(z, dtypes.float64) for z in (frequencies, reliabilities) if z is not None]
    if rows.ndim != 2 or any(z.shape != rows.shape[1:] for z in given):
        raise ShapeError("it takes vectors or matrices, and one weight for each observation.")
    weights = given[0] * given[1] if len(given) == 2 else given[0]
    total = weights.sum()
    lost = ddof if reliabilities is None else ddof * (weights * reliabilities).sum() / total
    rows = rows - (rows * weights).sum(1, keepdims=True) / total
    return squeeze(rows @ conj(rows * weights).T / scalar_ops.maximum(total - lost, 0))


@pure
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: Any = None,
) -> Any:
    if fweights is None and aweights is None:
        result = nk.cov(m, y, rowvar, bias, ddof)
    else:
        result = _weighted_cov(m, y, fweights, aweights, rowvar, int(not bias) if ddof is None else ddof)
    return result if dtype is None else result.astype(dtype)


@pure
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    result = nk.corrcoef(x, y, rowvar)
    return result if dtype is None else result.astype(dtype)
