"""The constants of the public namespace, and the dtypes that `nkern.infer.dtypes` does not hold under their names."""

import math

from nkern.infer import dtypes

e = math.e
inf = math.inf
nan = math.nan
pi = math.pi
newaxis = None
bool = dtypes.bool_
bfloat16: dtypes.DType


def __getattr__(name: str) -> dtypes.DType:
    if name != "bfloat16":
        raise AttributeError(name)
    return dtypes.bfloat16()
