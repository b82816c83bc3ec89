"""Runs a transform that has to trace its function, when it is called outside `jit`."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.runtime import tape
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.jit.retracing import RetraceWatch
from nkern.runtime.signatures import CONSTANTS
from nkern.runtime.taped_traces import run_traced
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import flatten, flatten_holders

Function = Callable[..., Any]

_RETRACED = "is traced again by each call of nk.{}. Call that once, outside the loop, or inside a jit function."
_JIT_TAKES = (Tensor, np.ndarray, np.number, int, float, complex, *CONSTANTS)

_kept: dict[Hashable, Jitted] = {}
_MOST_KEPT = 64


class Staged:
    """A function that runs as one plan. `transform` made it of the user's function `f`, with some `options`."""

    def __init__(self, function: Function, transform: str, f: Function, options: object) -> None:
        self._function = function
        self._transform = transform
        self._f = f
        self._options = options

    def __call__(self, *args: object, **kwargs: object) -> Any:
        leaves = flatten((args, kwargs))[0]
        if not tape.sessions and all(isinstance(x, _JIT_TAKES) or is_cupy_array(x) for x in leaves):
            return self._jitted(*args, **kwargs)
        return self._once(args, kwargs)

    @functools.cached_property
    def _jitted(self) -> Jitted:
        """A global function keeps its plans from one transform to the next. Any other's would keep its tensors."""
        f = self._f
        is_global = isinstance(f, types.FunctionType) and f.__qualname__.isidentifier() and not f.__closure__
        key = (self._transform, f, repr(self._options)) if is_global else None
        jitted = _kept.get(key)
        if jitted is not None:
            return jitted
        jitted = Jitted(self._function)
        # As for any eager call, a small plan does not wait for the compiler.
        jitted._wants_code = False
        jitted._watch = RetraceWatch(f, _RETRACED.format(self._transform))
        if is_global:
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            _kept[key] = jitted
        return jitted

    def _once(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Trace, plan and run a call that cannot be kept, or that an eager gradient has to see."""
        returned: list[Any] = []

        def tensors() -> list[Tensor]:
            returned.extend(flatten_holders(self._function(*args, **kwargs), _is_tensor))
            return list(filter(_is_tensor, returned[0]))

        found = iter(run_traced(tensors))
        leaves, structure = returned
        return structure.unflatten([next(found) if _is_tensor(x) else x for x in leaves])


def _is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)
