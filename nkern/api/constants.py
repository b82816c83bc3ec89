"""The dtypes and constants of the public namespace."""

from math import e, inf, nan, pi

from nkern.infer import dtypes
from nkern.infer.dtypes import bool_ as bool
from nkern.infer.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

__all__ = [
    "bfloat16",
    "bool",
    "bool_",
    "complex64",
    "complex128",
    "e",
    "float16",
    "float32",
    "float64",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "nan",
    "newaxis",
    "pi",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool_ = bool
newaxis = None
bfloat16: dtypes.DType


def __getattr__(name: str) -> dtypes.DType:
    if name != "bfloat16":
        raise AttributeError(name)
    return dtypes.bfloat16()
