"""The element types and their promotion."""

import functools
import importlib
from typing import Any

import numpy as np

from nkern.infer.errors import DTypeError, RangeError
from nkern.infer.misplaced import fix_for

DType = np.dtype[Any]
DTypeLike = DType | type | str
Array = np.ndarray[Any, Any]
Scalar = bool | int | float | complex

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
SUPPORTED = {dtype: dtype for dtype in (bool_, *INTEGERS, float16, float32, float64, complex64, complex128)}
_PARTS = {complex64: float32, complex128: float64}


@functools.cache
def bfloat16() -> DType:
    """Return the bfloat16 dtype. It waits for first use because importing ml_dtypes 0.7 takes most of a second."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return SUPPORTED.setdefault(dtype, dtype)


def is_bfloat16(dtype: DType) -> bool:
    """Return whether `dtype` is bfloat16, without importing it."""
    return dtype.type.__name__ == "bfloat16"


def as_dtype(like: Any) -> DType:
    """Return the supported, native-order dtype that `like` names."""
    if isinstance(like, np.dtype) and like in SUPPORTED:
        return SUPPORTED[like]
    try:
        dtype = bfloat16() if isinstance(like, str) and like == "bfloat16" else np.dtype(like)
    except (TypeError, ValueError):
        raise DTypeError(f"{like!r} is not a dtype.", fix_for(like, "Pass one such as nk.float32.")) from None
    found = bfloat16() if is_bfloat16(dtype) else SUPPORTED.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None:
        fix = "Convert to bool, an integer type, float16, bfloat16, float32, float64, complex64 or complex128."
        raise DTypeError(f"dtype {dtype} is not supported.", fix)
    return found


def kind(dtype: DType) -> str:
    """Return "b", "i", "u", "f" or "c". NumPy's own `kind` does not call bfloat16 a float."""
    return dtype.kind if dtype.kind in "biuc" else "f"


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Return whether `dtype` is a float or complex, and so can have a gradient."""
    return kind(dtype) in "fc"


def part(dtype: DType) -> DType:
    """Return the type of a complex number's two parts, and any other as it is."""
    return _PARTS[dtype] if is_complex(dtype) else dtype


def is_half(dtype: DType) -> bool:
    """Return whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def widened(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is carried out: float32 for the half types."""
    return float32 if is_half(dtype) else dtype


def limits(dtype: DType) -> Any:
    """Return NumPy's `finfo` of an inexact type."""
    return importlib.import_module("ml_dtypes" if is_bfloat16(dtype) else "numpy").finfo(dtype)


def epsilon(dtype: DType) -> float:
    """Return the gap between 1 and the next number of an inexact type."""
    return float(limits(dtype).eps)


def floating(dtype: DType) -> DType:
    """Return the smallest float that NumPy lets hold `dtype`."""
    return promote(dtype, float16) if not is_inexact(dtype) else dtype


@functools.lru_cache(maxsize=1024, typed=True)
def promote(*operands: DType | type) -> DType:
    """Promote as NumPy 2 does. The types `bool`, `int`, `float` and `complex` stand for Python's weak scalars."""
    strong = {operand for operand in operands if isinstance(operand, np.dtype)}
    weak = [operand(0) for operand in operands if isinstance(operand, type)]
    if not any(map(is_bfloat16, strong)):
        return as_dtype(np.result_type(*strong, *weak))
    # bfloat16 promotes as float16 does, and neither holds the other.
    result = as_dtype(np.result_type(float32 if float16 in strong else float16, *(strong - {bfloat16()}), *weak))
    return bfloat16() if result == float16 else result


def identity(op: str, dtype: DType) -> Scalar:
    """Return the value that leaves every other unchanged under a reduction; for a float sum that is -0.0."""
    if op == "prod":
        return 1
    if op == "sum":
        return {"c": complex(-0.0, -0.0), "f": -0.0}.get(kind(dtype), 0)
    if dtype == bool_:
        return op == "min"
    if kind(dtype) == "f":
        return float("inf") if op == "min" else float("-inf")
    return int(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)


def scalar_array(value: Any, dtype: DType) -> Array:
    """Return `value` as a 0-d array. An integer that does not fit raises; a float overflows to infinity."""
    if isinstance(value, complex | np.complexfloating) and not is_complex(dtype) and dtype != bool_:
        raise DTypeError(f"the number {value} does not fit {dtype}.", "Take its real part, or use a complex dtype.")
    try:
        if dtype in INTEGERS or abs(value) < 6e4:
            return np.array(value, dtype)
        with np.errstate(over="ignore"):
            return np.array(value if is_complex(dtype) else float(value), dtype)
    except (OverflowError, ValueError):
        raise RangeError(f"the number {value} does not fit {dtype}.", "Cast the tensor to a wider dtype.") from None


def check_ordered(*given: DType, fix: str = "Compare their abs, or their real parts.") -> None:
    if any(map(is_complex, given)):
        raise DTypeError("complex numbers have no order.", fix)
