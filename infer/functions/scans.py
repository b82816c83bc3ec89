"""Running sums and products, with NumPy's dtypes."""

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import AxisError
from nkern.infer.functions.arithmetic import accumulator
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import concat, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype, widen
from nkern.infer.primitives.scans import scan
from nkern.infer.primitives.shards import filled


@function
def cumulative_sum(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Return the running sum along an axis, which a vector need not name. With `include_initial`, it begins with 0."""
    return _cumulative(x, "sum", axis, dtype, include_initial)


@function
def cumulative_prod(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Return the running product, as `cumulative_sum` does the sum."""
    return _cumulative(x, "prod", axis, dtype, include_initial)


@function
def cumsum(x: Value, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Return `cumulative_sum`, of the flattened tensor if there is no axis.

    >>> nk.cumsum(nk.asarray([1, 2, 3])).tolist()
    [1, 3, 6]
    """
    return cumulative_sum(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


@function
def cumprod(x: Value, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Return `cumulative_prod`, of the flattened tensor if there is no axis."""
    return cumulative_prod(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


def _cumulative(x: Value, kind: str, axis: int | None, dtype: DTypeLike | None, include_initial: bool) -> Value:
    """Return the running "sum" or "prod"."""
    if axis is None and x.ndim > 1:
        raise AxisError(f"it needs an axis for {x.ndim} dimensions.", "Pass axis=, or flatten the tensor first.")
    x = astype(x if x.ndim else reshape(x, 1), accumulator(x.dtype) if dtype is None else dtype)
    axis = as_axis(axis or 0, x.ndim)
    result = astype(scan(astype(x, dtypes.int64) if x.dtype == dtypes.bool_ else widen(x), kind, axis), x.dtype)
    return concat([filled(x, axis, 1, int(kind == "prod")), result], axis) if include_initial else result
