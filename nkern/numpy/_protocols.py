"""Sends NumPy's own ufuncs and functions, when they are called on tensors, to this package's."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer import overrides
from nkern.numpy import _fallback, _ufuncs
from nkern.numpy._fallback import Function
from nkern.runtime import callers, dispatch, tape

# These take what `np.atleast_1d` and the like return for arrays, whose memory they read directly.
_LIBRARIES = ("matplotlib", "mpl_toolkits", "pandas", "scipy", "skimage", "sklearn")
# These read no elements.
_INSPECTING = {np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size}
_INSPECTING |= {np.may_share_memory, np.shares_memory}


def ufunc(theirs: np.ufunc, method: str, operands: Sequence[object], options: dict[str, Any]) -> Any:
    """Answer `__array_ufunc__`."""
    ours = _ufuncs.of(theirs)
    if ours is None:
        is_call = method == "__call__"
        name = theirs.__name__ if is_call else f"{theirs.__name__}.{method}"
        return _fallback.call(name, theirs if is_call else getattr(theirs, method), operands, options)
    return ours(*operands, **options) if method == "__call__" else getattr(ours, method)(*operands, **_given(options))


def function(theirs: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Answer `__array_function__`."""
    if theirs not in _INSPECTING and _caller_needs_arrays(args, kwargs):
        result = _fallback.call(f"{theirs.__module__}.{theirs.__name__}", theirs, args, kwargs, gives_tensors=False)
        return result.copy() if type(result) is np.ndarray and callers.is_linear_operator() else result
    return _counterpart(theirs)(*args, **_given(kwargs))


def _caller_needs_arrays(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """What is traced, or has a gradient, cannot be made an array."""
    is_in_job = overrides.active and overrides.find(args, kwargs)
    has_values = not (dispatch.is_tracing() or tape.sessions or is_in_job)
    return has_values and callers.calling_module().partition(".")[0] in _LIBRARIES


def _given(options: Mapping[str, object]) -> dict[str, object]:
    """Libraries pass on NumPy's marker for an argument that was left out."""
    return {name: x for name, x in options.items() if x is not np._NoValue}


@functools.cache
def _counterpart(theirs: Function) -> Function:
    module, name = theirs.__module__, theirs.__name__
    is_public = module.partition(".")[0] == "numpy" and "._" not in module
    ours = getattr(importlib.import_module(f"nkern.{module}"), name, None) if is_public else None
    found: Function = ours or _fallback.adapted(theirs, f"{module}.{name}")
    return found
