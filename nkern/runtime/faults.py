"""An error that some ranks found and others have not, such as an index that is out of range in one shard.

Raising at once would leave the others waiting in the next collective. So it takes the place of the fingerprint in the
call's results, and in all that is made from them. A collective on one of those tells every member, and reading one
raises. If neither comes, it is reported when the process ends.
"""

import atexit
import sys

from nkern.comm import launcher
from nkern.comm.errors import Failure
from nkern.infer.errors import Error

# The first of those that no call has raised.
_unreported: list[Failure] = []


def kept(error: Error, rank: int | None = None) -> Failure:
    """Return an error as a fault. `rank` found it, unless its text already says who did."""
    fault = Failure.of(type(error), str(error) if rank is None else f"on rank {rank}, {error}")
    if not _unreported:
        _unreported.append(fault)
    return fault


def raised(fault: Failure) -> Error:
    """Return the error to raise for a fault."""
    if fault in _unreported:
        _unreported.clear()
    return fault.error()


@atexit.register
def _report() -> None:
    for fault in _unreported:
        print(f"{fault.kind}: {fault.cause}", file=sys.stderr)
        launcher.end_job()
