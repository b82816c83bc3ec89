"""Linear interpolation."""

import math

from nkern.infer import dtypes
from nkern.infer.errors import ShapeError
from nkern.infer.functions.arithmetic import clip
from nkern.infer.functions.indexing import slices_at
from nkern.infer.functions.registry import function
from nkern.infer.functions.sorting import searchsorted
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import Operand, astype, imag, joined, real, where
from nkern.infer.transforms.gradients import as_if


@function
def interp(x: Value, /, xp: Value, fp: Value, left: Operand | None = None, right: Operand | None = None) -> Value:
    """Return, at `x`, the straight lines through the points (`xp`, `fp`), of which `xp` ascends.

    >>> nk.interp(nk.asarray([0.5, 9.0]), [0.0, 1.0], [10.0, 20.0]).tolist()
    [15.0, 20.0]
    """
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"shapes {xp.shape} and {fp.shape} are not the coordinates of some points.")
    dtypes.check_ordered(x.dtype, xp.dtype, fix="Only the values may be complex.")
    x, xp, fp = (astype(y, dtypes.promote(y.dtype, dtypes.float64)) for y in (x, xp, fp))
    # A knot belongs to the line on its right, and the last one to that on its left.
    first = clip(searchsorted(xp, x, "right") - 1, 0, max(xp.size - 2, 0))
    ends = first, clip(first + 1, None, xp.size - 1)
    x0, x1 = (slices_at(xp, at, 0) for at in ends)
    y0, y1 = (slices_at(fp, at, 0) for at in ends)
    if dtypes.is_complex(fp.dtype):
        result = joined(*(_on_line(x, x0, x1, part(y0), part(y1)) for part in (real, imag)))
    else:
        result = _on_line(x, x0, x1, y0, y1)
    if left is not None:
        result = where(x < xp[0], left, result)
    if right is not None:
        result = where(x > xp[-1], right, result)
    # With one point, NumPy gives its value even at NaN.
    return result if xp.size == 1 else where(x != x, math.nan, result)


def _on_line(x: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    """As in NumPy, an end is exact, and a line that gives NaN from one end is tried from the other."""
    slope = (y1 - y0) / (x1 - x0)
    result = slope * (x - x0) + y0
    result = where(result != result, slope * (x - x1) + y1, result)
    result = where((result != result) & (y0 == y1), y0, result)
    result = where(x >= x1, y1, where(x <= x0, y0, result))
    return as_if(result, _blend, x, x0, x1, y0, y1)


def _blend(x: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    """The same line, with no case for its knots or for equal values, which would hide its derivatives there."""
    width = x1 - x0
    is_on_line = (x0 <= x) & (x <= x1) & (width > 0) & (width < math.inf)
    is_at_y1 = (x >= x1) | ((x0 == -math.inf) & (x > x0))
    share = where(is_on_line, where(is_on_line, x - x0, 0) / where(is_on_line, width, 1), is_at_y1)
    return y0 + share * (y1 - y0)
