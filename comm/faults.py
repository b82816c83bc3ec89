"""An error that a kernel found on this rank alone, held until the other ranks can be told.

Raising at once would leave them waiting in the next collective. So that collective carries it, and every member
raises. A read of a value raises it sooner, and if neither comes it is reported when the process ends.
"""

import atexit
import sys

from nkern.comm import launcher
from nkern.comm.errors import Failure
from nkern.infer import errors

# At most one. It is a list so that its readers can test it without a call.
held: list[Failure] = []


def hold(error: errors.Error) -> None:
    """Keep `error` for this process's next collective or read, unless an earlier one is waiting."""
    if not held:
        held.append(Failure.of(type(error), str(error)))


def take() -> Failure | None:
    """Return the held fault, and forget it."""
    try:
        return held.pop() if held else None
    except IndexError:
        return None


def raise_held() -> None:
    """Raise the held fault, if there is one."""
    if fault := take():
        raise fault.error()


@atexit.register
def _report() -> None:
    if fault := take():
        print(f"{fault.kind}: {fault.cause}", file=sys.stderr)
        launcher.end_job()
