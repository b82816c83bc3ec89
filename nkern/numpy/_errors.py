"""NumPy's settings for floating-point errors. They apply to what NumPy computes, and kernels report no such errors."""

from typing import Any

import numpy as np

from nkern.infer.errors import warn
from nkern.numpy._declaring import unconditional


def _check(modes: dict[str, Any]) -> None:
    if any(mode in ("raise", "call") for mode in modes.values()):
        warn("operations on tensors report no floating-point errors. Test np.isfinite(x) instead.", UserWarning)


class errstate(np.errstate):
    """NumPy's `errstate`, which warns if it is asked to raise, since operations on tensors never do."""

    def __init__(self, **modes: Any) -> None:
        _check(modes)
        super().__init__(**modes)


@unconditional
def seterr(all: Any = None, divide: Any = None, over: Any = None, under: Any = None, invalid: Any = None) -> Any:
    modes = {"all": all, "divide": divide, "over": over, "under": under, "invalid": invalid}
    _check(modes)
    return np.seterr(**modes)
