"""Weighted means, covariances and correlations."""

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_int
from nkern.infer.errors import ShapeError
from nkern.infer.functions.arithmetic import clip
from nkern.infer.functions.diagonals import matrix_diagonal
from nkern.infer.functions.reductions import inexact, mean, reduce
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import at_least, concat, expand_dims, moveaxis, squeeze
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import astype, checked, conj, real, widen
from nkern.infer.transforms.gradients import as_if


@function
def average(x: Value, /, axis: Axes = None, weights: Value | None = None, *, keepdims: bool = False) -> Value:
    """Return the mean, with weights that have the shape of `x` or its extents along `axis`."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    axes = as_axes(axis, x.ndim)
    dtype = dtypes.promote(inexact(x).dtype, weights.dtype)
    if weights.shape != x.shape:
        if axis is None or weights.shape != tuple(x.shape[a] for a in axes):
            fix = "Give them the tensor's shape, or its extents along axis=."
            raise _WeightsError(f"weights of shape {weights.shape} do not fit shape {x.shape}.", fix)
        weights = moveaxis(at_least(weights, x.ndim), range(-len(axes), 0), axes)
    x, weights = (widen(astype(y, dtype)) for y in (x, weights))
    total = reduce(weights, "sum", axes, keepdims)
    is_valid = total != 0
    ones = checked(astype(is_valid, dtypes.int8), is_valid, "value", "the weights sum to zero.")
    return astype(reduce(x * weights, "sum", axes, keepdims) / (total * ones), dtype)


class _WeightsError(ShapeError, TypeError):
    """NumPy raises a TypeError if there is no axis."""


@function
def cov(x: Value, /, y: Value | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    """Return the covariance matrix of the rows of `x` and `y`, or with `rowvar=False` of their columns."""
    given = [z for z in (x, y) if z is not None]
    if any(z.ndim > 2 for z in given):
        raise ShapeError("it takes vectors or matrices.")
    rows = concat([at_least(z, 2) if rowvar or z.ndim < 2 else z.T for z in given], 0)
    rows = astype(rows, dtypes.promote(rows.dtype, dtypes.float64))
    rows = rows - mean(rows, 1, keepdims=True)
    correction = int(not bias) if ddof is None else as_int(ddof, "ddof")
    return squeeze(rows @ conj(rows).T / max(rows.shape[1] - correction, 0), None)


@function
def corrcoef(x: Value, /, y: Value | None = None, rowvar: bool = True) -> Value:
    """Return `cov`, scaled to Pearson's coefficients."""
    c = cov(x, y, rowvar)
    scale = scalar_ops.sqrt(real(matrix_diagonal(at_least(c, 2))))
    result = squeeze(c / expand_dims(scale, 1) / scale, None)
    if dtypes.is_complex(c.dtype):
        return result
    # Clipping only undoes rounding, so the gradient passes through it.
    return as_if(clip(result, -1, 1), lambda x: x, result)
