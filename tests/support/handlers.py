"""Undoes what `should_stop` does to the process."""

import contextlib
import signal

from nkern.api import stopping


@contextlib.contextmanager
def restored():
    before = {number: signal.getsignal(number) for number in stopping._SIGNALS}
    replaced = dict(stopping._replaced)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        stopping._replaced.clear()
        stopping._replaced.update(replaced)
        stopping._received.clear()
