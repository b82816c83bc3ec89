"""Hands a direct call over to a compiled kernel, once it has been repeated often enough to pay for the plan.

Only exact functions are handed over, so no bit changes. Each rank may therefore decide for itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.runtime import native_hook
from nkern.runtime.caching import ProgramCache
from nkern.runtime.direct import tensors
from nkern.runtime.native_hook import MISSED

# With fewer elements than this, NumPy is as quick.
WORTHWHILE_FROM = 2**11
# A call is planned once it has been made so often, and on so many elements in all.
_CALLS, _ELEMENTS = 8, 2**21
# Counting starts afresh at so many different calls, so that a loop whose shapes keep changing plans nothing.
_MOST_COUNTED = 256


class Kernels:
    """The kernels on plain arrays, as `dispatch` keeps them.

    Args:
        run: makes a call with Python, from its name, function, operands, `out` and options.
    """

    def __init__(self, cache: ProgramCache[Any], run: Callable[..., Any]) -> None:
        self._cache = cache
        self._run = run
        self._counts: dict[tuple[Any, ...], int] = {}

    def evaluate(
        self,
        name: str,
        function: Callable[..., Any],
        form: Callable[..., Any],
        operands: Sequence[Any],
        options: tuple[Any, ...],
    ) -> Any:
        """Return `form(*operands, *options)`, which is what `function` gives."""
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in operands]
        result = self._cache.shortcut(function, operands, options, None)
        if result is not MISSED:
            return result
        key = (
            function,
            options,
            *[(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else type(x) for x in operands],
        )
        count = self._counts.get(key, 0)
        if count < 0:
            return self._run(name, function, operands, None, *options)
        result = QUIET.copy().run(form, *operands, *options)
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        is_hot = result is not None and count >= _CALLS and count * result.size >= _ELEMENTS
        self._counts[key] = -1 if is_hot and _may_take_over(result) else count + 1
        return result


def has_gaps(*operands: Any) -> bool:
    """Return whether NumPy would have to start its inner loop again for each row."""
    return any(type(x) is np.ndarray and x.ndim > 1 and not x.flags.c_contiguous for x in operands)


def _may_take_over(result: Any) -> bool:
    """A kernel's result is row-major."""
    return result.flags.c_contiguous and not tensors.settings().target and native_hook.is_on()
