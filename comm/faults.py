"""An error that a kernel found on this rank alone, held until the other ranks can be told.

Raising at once would leave them waiting in the next collective. So that collective carries it, and every member
raises. A read of a value raises it sooner, and if neither comes it is reported when the process ends.
"""

import atexit
import sys

from nkern.comm import launcher
from nkern.infer import errors

_KINDS = {kind.__name__: kind for kind in (errors.IndexingError, errors.ArgumentError)}


_held: list[tuple[str, str]] = []


def hold(error: errors.Error) -> None:
    """Keep `error` for this process's next collective or read, unless an earlier one is waiting."""
    if not _held:
        _held.append((type(error).__name__, str(error)))


def take() -> tuple[str, str] | None:
    """Return the held fault's kind and text, and forget it."""
    try:
        return _held.pop() if _held else None
    except IndexError:
        return None


def rebuilt(kind: str, text: str) -> errors.Error:
    """Return the error that `take` described."""
    return _KINDS[kind](text)


def raise_held() -> None:
    """Raise the held fault, if there is one."""
    if fault := take():
        raise rebuilt(*fault)


@atexit.register
def _report() -> None:
    if fault := take():
        print(f"{fault[0]}: {fault[1]}", file=sys.stderr)
        launcher.end_job()
