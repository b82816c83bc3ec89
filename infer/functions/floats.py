"""NumPy's elementwise conveniences for floats."""

import math
from typing import Any

from nkern.infer import dtypes
from nkern.infer.functions.arithmetic import takes
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype, imag, joined, real, where, widen


def rescaled(x: Value, factor: float) -> Value:
    """Return `x` times a factor, in the smallest float that holds `x`."""
    x = astype(x, dtypes.floating(x.dtype))
    return astype(widen(x) * factor, x.dtype)


@takes(scalars=(1, 2, 3), none=(2, 3))
def nan_to_num(x: Value, nan: Any, above: Any, below: Any) -> Value:
    """Return `x` with these in place of NaN and the infinities. None stands for the dtype's limit."""
    if dtypes.is_complex(x.dtype):
        return joined(*(nan_to_num(part(x), nan, above, below) for part in (real, imag)))
    if not dtypes.is_float(x.dtype):
        return x
    limit = float(dtypes.limits(x.dtype).max)
    high, low = limit if above is None else above, -limit if below is None else below
    return astype(where(x != x, nan, where(x == math.inf, high, where(x == -math.inf, low, x))), x.dtype)
