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
# Native code shows Python only one in so many of the calls that have fewer elements than `SAMPLED_BELOW`.
SAMPLED, SAMPLED_BELOW = 4, 2**14
# A planned call that has not gone native in so many more never will. NumPy then takes it back, unless it is large.
_PATIENCE, _LARGE = 80, 2**17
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
        # How often NumPy has made each call. Once it has a plan, that counts down from -1.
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
            self._counts[key] = count - 1
            if count > -_PATIENCE or max(map(np.size, operands)) >= _LARGE:
                return self._run(name, function, operands, None, *options)
            return QUIET.copy().run(form, *operands, *options)
        result = QUIET.copy().run(form, *operands, *options)
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        size = 0 if result is None else result.size
        is_hot = count >= _CALLS and count * size * (SAMPLED if size < SAMPLED_BELOW else 1) >= _ELEMENTS
        self._counts[key] = -1 if is_hot and _may_take_over(result) else count + 1
        return result


def has_gaps(*operands: Any) -> bool:
    """Return whether NumPy would have to start its inner loop again for each row."""
    return any(type(x) is np.ndarray and x.ndim > 1 and not x.flags.c_contiguous for x in operands)


def _may_take_over(result: Any) -> bool:
    """A kernel's result is row-major."""
    return result.flags.c_contiguous and not tensors.settings().target and native_hook.is_on()
