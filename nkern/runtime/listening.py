"""Which listener each thread reports the user's instructions to, and how nkern's own work goes unreported."""

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Thread(threading.local):
    """`hook` is Python 3.11's trace function, while it is ours and serves no other tool."""

    listener: Any = None
    hook: Callable[..., Any] | None = None


thread = _Thread()


def unreported(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Make a call whose code is no part of the traced function. Python 3.11 then runs it at its full speed."""
    listener = thread.listener
    if listener is None:
        return function(*arguments)
    hook = sys.gettrace()
    is_paused = hook is not None and hook == thread.hook
    thread.listener = None
    if is_paused:
        sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        thread.listener = listener
        if is_paused and sys.gettrace() is None:
            sys.settrace(hook)
