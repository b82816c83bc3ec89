"""This rank's end of a private MPI communicator.

Every call is non-blocking and polled, so a wait can yield its core, be interrupted, and give up.
"""

import contextlib
import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from mpi4py import MPI

Communicator: TypeAlias = "MPI.Intracomm"
Request: TypeAlias = "MPI.Request"
# A rank, and a contiguous array that goes to it or comes from it. mpi4py's hints for arrays need Python 3.12.
Addressed: TypeAlias = tuple[int, Any]

# A wait yields its core for this many seconds, and then sleeps between polls.
_YIELD_FOR = 0.005
_LONGEST_SLEEP = 0.002

_NO_LOCK = contextlib.nullcontext()


class _Turnstile:
    """A lock that our own threads can take only while one of the user's is waiting for us.

    It is for an MPI that was started without THREAD_MULTIPLE, where our calls must not overlap the user's.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._waiting_users = 0

    def __enter__(self) -> None:
        self._condition.acquire()
        if is_ours(threading.current_thread()):
            self._condition.wait_for(lambda: self._waiting_users)

    def __exit__(self, *_: object) -> None:
        self._condition.release()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        count = 0 if is_ours(threading.current_thread()) else 1
        with self._condition:
            self._waiting_users += count
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._waiting_users -= count


def is_ours(thread: threading.Thread) -> bool:
    """Return whether nkern started a thread."""
    return thread.name.startswith("nkern-")


class Endpoint:
    """Sends and receives on a communicator of our own. With no arguments it is a world of one, which needs neither.

    Attributes:
        mpi: the module `mpi4py.MPI`, or None in a world of one.
        is_threaded: whether MPI may be called at any time, from any thread.
        mpi_lock: held around a call of MPI. It does nothing if `is_threaded`.
        lock: a re-entrant lock that includes `mpi_lock`.
        communicators: how many `communicator_of` has made.
    """

    communicator: Communicator

    def __init__(self, mpi: ModuleType | None = None, communicator: "Communicator | None" = None) -> None:
        self.mpi = mpi
        self.rank = 0
        self.size = 1
        self.last_tag = 1
        self.is_threaded = True
        self.communicators = 0
        if mpi is not None and communicator is not None:
            self.communicator = communicator
            self.rank = communicator.rank
            self.size = communicator.size
            self.last_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
            self.is_threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
            self._test_all = mpi.Request.Testall
            # Open MPI makes a communicator by messages on its parent, under the caller's tag.
            self._parent = communicator.Dup()
        self._turnstile = None if self.is_threaded else _Turnstile()
        self.mpi_lock: AbstractContextManager[object] = self._turnstile or _NO_LOCK
        self.lock: AbstractContextManager[object] = self._turnstile or threading.RLock()
        # A request keeps its buffer alive, and MPI may write to that even during its finalisation.
        # So this list is never freed.
        self._abandoned: list[Request] = []
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._abandoned))

    def waiting(self) -> AbstractContextManager[None]:
        """Return the context in which a user's thread waits for our threads, which may then call MPI."""
        return self._turnstile.opened() if self._turnstile else _NO_LOCK

    def start(self, sends: Iterable[Addressed], receives: Iterable[Addressed], tag: int) -> list[Request]:
        """Start sending and receiving, and return the requests."""
        with self.mpi_lock:
            requests = [self.communicator.Irecv(data, rank, tag) for rank, data in receives]
            return requests + [self.communicator.Isend(data, rank, tag) for rank, data in sends]

    def test(self, requests: list[Request], tries: int = 1) -> bool:
        """Advance requests, and return whether all are complete. Over TCP, a try moves a few kilobytes."""
        with self.mpi_lock:
            return not requests or any(map(self._test_all, itertools.repeat(requests, tries)))

    def abandon(self, requests: Iterable[Request]) -> None:
        """Keep the buffers of unfinished requests for as long as MPI may touch them."""
        self._abandoned.extend(requests)

    def release_abandoned(self) -> None:
        """Let go of the abandoned requests that have completed after all."""
        for request in self._abandoned[:]:
            if self.test([request]):
                self._abandoned.remove(request)

    def communicator_of(self, ranks: Sequence[int], tag: int) -> Communicator:
        """Return a new communicator. This blocks until all of `ranks` call it, and needs `is_threaded`."""
        self.communicators += 1
        return self._parent.Create_group(self._parent.group.Incl(ranks), tag)


def world_ranks(communicator: object) -> tuple[int, ...]:
    """Return the world rank of each rank of a user's communicator."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(communicator, mpi.Comm) or not communicator or communicator.Is_inter():
        raise TypeError(f"{communicator!r} is not an mpi4py intracommunicator that holds this rank.")
    ranks = tuple(communicator.group.Translate_ranks(None, mpi.COMM_WORLD.group))
    if mpi.UNDEFINED in ranks:
        raise ValueError("the communicator holds processes from outside this job.")
    return ranks


def pause(waited: float, in_background: bool = False) -> None:
    """Give up the core, for longer as a wait goes on.

    A background thread always sleeps, since after a yield it would wait for a whole time slice of computation.
    """
    if waited < _YIELD_FOR and not in_background:
        os.sched_yield()
    else:
        time.sleep(min(waited / 50, _LONGEST_SLEEP))
