"""Each ufunc, made on first use from `nk`'s function of that name, or from the one in `_arithmetic`."""

import functools

import numpy as np

from nkern.infer.functions import products
from nkern.infer.functions.arithmetic import ELEMENTWISE
from nkern.infer.functions.registry import declaration_of
from nkern.numpy import _arithmetic
from nkern.numpy._ufunc import Power, ufunc

_DECLARED = ELEMENTWISE | {"matmul": declaration_of(products.matmul), "vecdot": declaration_of(products.vecdot)}
# NumPy names a ufunc once, whatever its aliases: `np.acos` is called "arccos".
_OUR_NAMES = {getattr(np, name).__name__: name for name in _DECLARED if isinstance(getattr(np, name, None), np.ufunc)}
_OUR_NAMES |= {"degrees": "rad2deg", "radians": "deg2rad"}


@functools.cache
def of(theirs: np.ufunc) -> ufunc | None:
    """Return our form of a ufunc, if there is one. SciPy's have none."""
    name = theirs.__name__
    if getattr(np, name, None) is not theirs:
        return None
    if name == "vecdot":
        return ufunc(theirs, products.vecdot)
    if hasattr(_arithmetic, name) and getattr(_arithmetic, name).__module__ == _arithmetic.__name__:
        return ufunc(theirs, getattr(_arithmetic, name), _OUR_NAMES.get(name, name))
    if name not in _OUR_NAMES:
        return None
    kind = Power if name == "power" else ufunc
    return kind(theirs, _DECLARED[_OUR_NAMES[name]].apply, _OUR_NAMES[name])


def __getattr__(name: str) -> ufunc:
    theirs = getattr(np, name, None)
    found = of(theirs) if isinstance(theirs, np.ufunc) else None
    if found is None:
        raise AttributeError(name)
    return found
