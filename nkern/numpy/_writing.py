"""Results that are written to `out=`, and the order of a new array's axes."""

from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError
from nkern.infer.functions import memory_order
from nkern.runtime import views
from nkern.runtime.tensor import Tensor
from nkern.runtime.tensor_data import View


def into(out: Any, result: Any, casting: Any = "same_kind") -> Any:
    """Return `result`, or `out` once it has been assigned. Writing to a NumPy array is left to NumPy."""
    if out is None or result is NotImplemented:
        return result
    if not isinstance(out, Tensor):
        return NotImplemented
    if result.shape != out.shape:
        raise ShapeError(f"the result has shape {result.shape}, but out has {out.shape}.")
    check_cast(result.dtype, out.dtype, casting)
    out[...] = result
    return out


def check_cast(given: dtypes.DType, wanted: dtypes.DType, casting: Any) -> None:
    """Refuse a conversion that one of NumPy's casting rules forbids."""
    are_floats = dtypes.is_float(given) and dtypes.is_float(wanted)
    # NumPy does not count bfloat16 among the floats.
    if not (are_floats and casting == "same_kind") and not np.can_cast(given, wanted, casting):
        raise ArgumentTypeError(f"{given} does not fit {wanted} under the rule {casting!r}.")


def accumulating(x: Any, dtype: Any, out: Any) -> Any:
    """Return a reduction's `dtype`. NumPy accumulates in that of `out`, if it is the wider."""
    if dtype is not None or out is None or not hasattr(x, "dtype"):
        return dtype
    return out.dtype if x.dtype != out.dtype and np.can_cast(x.dtype, out.dtype) else None


def is_fortran(order: str | None, x: Any = None) -> bool:
    """Return whether an `order=` means column-major. "A" and "K" ask `x`."""
    letter = "C" if order is None else str(order).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ArgumentError(f"order is {order!r}.", 'Pass "C", "F", "A" or "K".')
    if letter in ("A", "K") and isinstance(x, Tensor):
        flags = x.flags
        return flags.f_contiguous and not flags.c_contiguous
    return letter == "F"


def in_order(x: Tensor, order: str | None) -> Tensor:
    """Return a new tensor, having given it the strides of this order. Those only decide which reshapes are views."""
    if order is None or str(order).upper() in ("A", "K") or x.ndim < 2:
        return x
    axes = range(x.ndim)
    chain = memory_order.in_order(x.shape, axes[::-1] if is_fortran(order) else axes)
    if chain is not None:
        views.attach(x, View(None, chain))
    elif x._view is not None:
        return x.copy()
    return x
