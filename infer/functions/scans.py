"""Running sums and products, with NumPy's dtypes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis
from nkern.infer.errors import AxisError
from nkern.infer.functions.arithmetic import accumulator
from nkern.infer.functions.shapes import concat, reshape
from nkern.infer.primitives.elementwise import astype, widen
from nkern.infer.primitives.scans import scan
from nkern.infer.primitives.shards import filled

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


def cumulative(x: Value, kind: str, axis: int | None, dtype: Any, include_initial: bool) -> Value:
    """Return the running "sum" or "prod"."""
    if axis is None and x.ndim > 1:
        raise AxisError(f"it needs an axis for {x.ndim} dimensions.", "Pass axis=, or flatten the tensor first.")
    x = astype(x if x.ndim else reshape(x, 1), accumulator(x.dtype) if dtype is None else dtype)
    axis = as_axis(axis or 0, x.ndim)
    result = astype(scan(astype(x, dtypes.int64) if x.dtype == dtypes.bool_ else widen(x), kind, axis), x.dtype)
    return concat([filled(x, axis, 1, int(kind == "prod")), result], axis) if include_initial else result
