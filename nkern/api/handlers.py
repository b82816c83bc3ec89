"""Makes the calls of the declared functions that need something of the runtime besides a plan."""

import numpy as np

from nkern.api.public import handles
from nkern.infer.functions import random
from nkern.infer.functions.registry import Declaration
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor


@handles(random.dropout)
def _dropout(declared: Declaration, x: object, p: object, key: object) -> Tensor:
    """NumPy's scalar would otherwise become a tensor, and `p` must be a number."""
    return call(declared.name, declared.apply, (x, p.item() if isinstance(p, np.generic) else p, key))
