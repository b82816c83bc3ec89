"""Warns, once, of a function that is traced at nearly every call."""

import sys
import weakref
from collections.abc import Callable, Mapping
from types import CodeType

from nkern.infer.errors import RetraceWarning, warn

# It takes this many traces to warn, and only if they are most of the calls.
TRACES = 12
_WRAPPED_AGAIN = "is given to jit again for each call, and so traced again. Call jit once, outside the loop."

# For each function's code, how many of its latest wrappers were called only once, all with the signature of this hash.
# The count is negative once the warning has been given.
_used_once: "weakref.WeakKeyDictionary[CodeType, tuple[int, int]]" = weakref.WeakKeyDictionary()


class RetraceWatch:
    """Follows one `jit` function, which counts its `calls` here. `advice` is for one that is made anew each time."""

    def __init__(self, function: Callable[..., object], advice: str = _WRAPPED_AGAIN) -> None:
        self.calls = 0
        self._advice = advice
        self._traces = 0
        self._code: CodeType | None = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        self._last: dict[int | str, object] = {}

    def traced(self, name: str, arguments: Mapping[int | str, object], why: Callable[[], str]) -> None:
        """Note a trace, given what each argument added to its signature. `why` tells of what the function captures."""
        changed = [repr(key) for key, found in arguments.items() if self._last.get(key, found) != found]
        self._last = dict(arguments)
        self._traces += 1
        if self._traces >= TRACES and 2 * self._traces > self.calls >= self._traces - 1:
            self.silence()
            cause = why()
            if cause:
                fix = "Use a changing number or array only as an operand of tensors, or pass it as an argument."
            else:
                cause = f"argument {' and '.join(changed)} keeps changing" if changed else "the scope keeps changing"
                fix = (
                    "Keep a changing number out of static=, shapes, branches and ranges, pad tensors to a few fixed "
                    "shapes, and define a function that is passed in only once."
                )
            text = f"{name} has been traced for most of its {self.calls + 1} calls, because {cause}. {fix}"
            warn(text, RetraceWarning)
        if self._code is not None and _used_once.get(self._code, (0, 0))[0] >= TRACES:
            _used_once[self._code] = (-1, 0)
            warn(f"{name} {self._advice}", RetraceWarning)

    def silence(self) -> None:
        """Never warn of its traces."""
        self._traces = -sys.maxsize

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self._code is None or not self.calls:
            return
        count, last_signature = _used_once.get(self._code, (0, 0))
        if count >= 0:
            signature = hash(tuple(self._last.values()))
            is_another = self.calls == 1 and signature == last_signature
            _used_once[self._code] = (count + 1 if is_another else 0, signature)
