"""What a call's key is. Calls that have equal keys are served by one program.

A key is `(callee, scope, options, *parts)`, with a part for each leaf that says all that a plan may assume of it:

| Leaf | Part |
|---|---|
| A tensor | Its `_key`: the spec, and any strides, reduced copy or view's form |
| A plain array | Its shape, strides and dtype |
| A number, or None | Its type. Its value is a run-time input |
| A `TensorSpec` that stands for a tensor | Itself, marked so |

An eager call's options are its static arguments. Those of a `jit` call are its tree and what is static in that. A
native call is found by this same key, written as machine words.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from nkern.arrays.devices import ARRAY_TYPES
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime.tensor_data import Tensor

Key = tuple[Hashable, ...]

# Where the leaves' parts begin.
FIRST_PART = 3
# The part of an integer that does not fit 64 bits, and so is promoted in another way.
_WIDE = "wide"


def call_key(callee: Hashable, options: Hashable, leaves: Iterable[Any]) -> Key:
    """Return a call's key. A view that is out of date is read again, and a tensor that cannot be used is refused.

    Anything that is no leaf has its type as its part. No program is kept under such a key, so a caller may look it up
    first, and convert its operands only if that fails.
    """
    key: list[Any] = [callee, entered.get(), options]
    for x in leaves:
        kind = type(x)
        if kind is Tensor:
            key.append(x._key or x._usable_key())
        elif kind is np.ndarray:
            key.append((x.shape, x.strides, x.dtype))
        elif kind is float:
            key.append(float)
        elif kind is int:
            key.append(int if -(2**63) <= x < 2**63 else _WIDE)
        elif isinstance(x, ARRAY_TYPES):
            key.append((x.shape, x.strides, x.dtype, kind))
        else:
            key.append((TensorSpec, x) if kind is TensorSpec else kind)
    return tuple(key)
