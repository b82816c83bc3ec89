"""What every direct write goes through."""

import os
import threading
from collections.abc import Callable

from nkern.runtime.interrupts import uninterrupted

# A write copies a base whose memory something else holds. If that were another thread's write, it would be lost.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def write(function: Callable[..., bool], *arguments: object) -> bool:
    """Return `function(*arguments)`, while no other thread writes and Ctrl-C is deferred."""
    with lock:
        return uninterrupted(function, *arguments)
