"""NumPy's forms of the functions that make new tensors. Each declines one that is large, or is given a layout."""

import math
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import as_shape
from nkern.infer.layout.spec import AUTOMATIC, SPLIT_FROM
from nkern.runtime.direct.calls import PLANNED_FROM


def _is_small_and_whole(size: int, placement: object, sbp: object) -> bool:
    is_whole = sbp is None or (sbp is AUTOMATIC and size < SPLIT_FROM)
    return size < PLANNED_FROM and placement is None and is_whole


def full(value: Any, shape: Any, dtype: Any, placement: object, sbp: object) -> Any:
    shape = as_shape(shape)
    if type(value) not in (bool, int, float) or not _is_small_and_whole(math.prod(shape), placement, sbp):
        return None
    dtype = dtypes.as_dtype(type(value) if dtype is None else dtype)
    result = np.empty(shape, dtype)
    result[...] = dtypes.scalar_array(value, dtype)
    return result


def steps(start: Any, step: Any, last: Any, count: int, dtype: Any, placement: object, sbp: object) -> Any:
    """Only a range of integers."""
    is_plain = type(start) is int and type(step) is int and last is None and dtype is not None
    if not is_plain or not _is_small_and_whole(count, placement, sbp):
        return None
    return (np.arange(count) * step + start).astype(dtypes.as_dtype(dtype), copy=False)


def converted(x: Any, dtype: Any, placement: object, sbp: object) -> Any:
    if placement is not None or sbp is not None:
        return None
    wanted = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    return None if x.dtype.kind == "c" and wanted.kind != "c" else np.array(x, wanted)
