"""Says, once, that a long wait is the compiler's.

A cold training step is many short compiles, so those that follow each other closely are added up.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

# The seconds of compiling that are worth a word.
LONG = 3.0
# After a pause of so many seconds, the count starts again.
PAUSE = 5.0

# False on every rank but the first, and once it has been said.
is_due = True

_log = logging.getLogger("nkern")
_spent = 0.0
_ended = -math.inf


@contextlib.contextmanager
def compiling(is_kept: Callable[[], bool]) -> Iterator[None]:
    """Count a compile, and speak while it runs if it makes the wait long. The caller holds the cache's lock."""
    global _spent, _ended
    if not is_due:
        yield
        return
    start = time.monotonic()
    if start - _ended > PAUSE:
        _spent = 0.0
    timer = threading.Timer(LONG - _spent, _say, [is_kept])
    timer.name = "nkern-notice"
    timer.daemon = True
    # No thread can start while the interpreter shuts down.
    with contextlib.suppress(RuntimeError):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        _ended = time.monotonic()
        _spent += _ended - start


def _say(is_kept: Callable[[], bool]) -> None:
    global is_due
    is_due = False
    # Python shows nothing below a warning to a user who has not set up logging.
    if is_kept():
        _log.warning("nkern is compiling kernels. Later runs will find them in the cache.")
    else:
        _log.warning("nkern is compiling kernels, and cannot cache them for later runs. `nkern cache` says why.")
