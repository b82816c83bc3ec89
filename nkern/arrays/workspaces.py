"""The host memory that a run uses for its temporaries, kept from one run to the next."""

from collections.abc import Callable

from nkern.arrays import memory
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

# Aligned bytes, and their address.
Workspace = tuple[Array, int]

# Those of up to this size wait here between runs, one for each thread that is running at once.
_KEPT_BYTES = 2**22
_idle: list[Workspace] = []


def borrow(nbytes: int) -> Workspace:
    """Return a workspace of at least this size."""
    try:
        workspace = _idle.pop()
        if len(workspace[0]) >= nbytes:
            return workspace
    except IndexError:
        pass
    array = memory.empty((max(nbytes, memory.ALIGNED_FROM),), dtypes.uint8)
    return array, memory.address(array)


def returner(nbytes: int) -> Callable[[Workspace], None]:
    """Return what takes back a workspace that was borrowed for this size. For a small one, it runs no Python."""
    return _idle.append if nbytes <= _KEPT_BYTES else _release


def _release(workspace: Workspace) -> None:
    """A large workspace goes back to the pool, which is told to leave room for it."""
    nbytes = len(workspace[0])
    if nbytes > memory.IDLE_WHILE_GROWING:
        # The pool rounds a size up by at most a sixteenth.
        memory.pool.workspace_bytes = nbytes * 17 // 16
