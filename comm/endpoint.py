"""Messages between ranks: small notes, and transfers of bytes whose sizes both ends have agreed.

Everything is non-blocking and polled, so a wait can yield its core, be interrupted, and give up.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nkern.infer.dtypes import Array

Note = list[Any]

_NOTE_TAG = 0
# A wait yields its core for this many seconds, and then sleeps between polls.
_YIELD_FOR = 0.005
_LONGEST_NAP = 0.002

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class _Turnstile:
    """A lock that our own threads can take only while one of the user's is waiting for us.

    It is for an MPI that was started without THREAD_MULTIPLE, where our calls must not meet the user's.
    """

    def __init__(self) -> None:
        self._condition, self._visitors = threading.Condition(), 0

    def __enter__(self) -> None:
        self._condition.acquire()
        if is_ours(threading.current_thread()):
            self._condition.wait_for(lambda: self._visitors)

    def __exit__(self, *_: object) -> None:
        self._condition.release()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        count = not is_ours(threading.current_thread())
        with self._condition:
            self._visitors += count
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._visitors -= count


def is_ours(thread: threading.Thread) -> bool:
    """Return whether nkern started a thread."""
    return thread.name.startswith("nkern-")


class Wire:
    """This rank's end of a private communicator, or with no arguments, of a world of one.

    Notes from one rank arrive in order. Hold `lock` to post or read them.

    Attributes:
        is_threaded: whether MPI may be called at any time, from any thread.
        opened: gives the context in which a user's thread waits for our threads.
        communicators: how many it has made.
    """

    def __init__(self, mpi: Any = None, communicator: Any = None) -> None:
        self.mpi, self._communicator = mpi, communicator
        self.rank: int = communicator.rank if mpi else 0
        self.size: int = communicator.size if mpi else 1
        self.is_threaded = mpi is None or mpi.Query_thread() == mpi.THREAD_MULTIPLE
        turnstile, free = _Turnstile(), contextlib.nullcontext()
        self._turn = free if self.is_threaded else turnstile
        self.lock: Any = threading.RLock() if self.is_threaded else turnstile
        self.opened: Callable[[], Any] = (lambda: free) if self.is_threaded else turnstile.opened
        self.communicators = 0
        self.last_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) if mpi else 1
        # Open MPI makes a communicator by messages on its parent, under the caller's tag.
        self._parent: Any = communicator.Dup() if mpi else None
        self._status: Any = mpi.Status() if mpi else None
        self._own = collections.deque[Note]()
        self._leaving, self._arriving = collections.deque[Any](), collections.deque[tuple[int, Any, bytearray]]()
        self._posted, self._read = [0] * self.size, 0
        # A request keeps its buffer alive. MPI may write to that even while it is being finalised.
        self._abandoned: list[Any] = []
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._abandoned))

    def post(self, ranks: Iterable[int], note: Note) -> None:
        """Send a note, which holds only what JSON can."""
        text = b""
        for rank in ranks:
            if rank == self.rank:
                self._own.append(note)
                continue
            text = text or _encode(note).encode()
            self._leaving.append(self._communicator.Isend(text, rank, _NOTE_TAG))
            self._posted[rank] += 1

    def read(self) -> tuple[int, Note] | None:
        """Return the next note and its sender. This rank's own come first."""
        if self._own:
            return self.rank, self._own.popleft()
        if self.mpi is None:
            return None
        if message := self._communicator.Improbe(self.mpi.ANY_SOURCE, _NOTE_TAG, self._status):
            text = bytearray(self._status.count)
            self._arriving.append((self._status.source, message.Irecv(text), text))
        elif self._leaving and self._leaving[0].Test():
            self._leaving.popleft()
        if not (self._arriving and self._arriving[0][1].Test()):
            return None
        rank, _, text = self._arriving.popleft()
        self._read += 1
        while len(self._leaving) > 16 and self._leaving[0].Test():
            self._leaving.popleft()
        return rank, _decode(text.decode())[0]

    def start(self, sends: Iterable[tuple[int, Array]], receives: Iterable[tuple[int, Array]], tag: int) -> list[Any]:
        """Start sending and receiving contiguous arrays, and return the requests."""
        with self._turn:
            requests = [self._communicator.Irecv(data, rank, tag) for rank, data in receives]
            return requests + [self._communicator.Isend(data, rank, tag) for rank, data in sends]

    def finished(self, requests: list[Any], tries: int = 1) -> bool:
        """Advance requests, and return whether all are complete. Over TCP, a try moves a few kilobytes."""
        with self._turn:
            return not requests or any(map(self.mpi.Request.Testall, itertools.repeat(requests, tries)))

    def abandon(self, requests: Iterable[Any]) -> None:
        """Keep the buffers of unfinished requests for as long as MPI may touch them."""
        self._abandoned.extend(requests)

    def release_abandoned(self) -> None:
        """Let go of the abandoned requests that have completed after all."""
        for request in self._abandoned[:]:
            if self.finished([request]):
                self._abandoned.remove(request)

    def world_ranks(self, communicator: Any) -> tuple[int, ...]:
        """Return the world rank of each rank of a user's communicator."""
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(communicator, mpi.Comm) or not communicator or communicator.Is_inter():
            raise TypeError(f"{communicator!r} is not an mpi4py intracommunicator that holds this rank.")
        ranks = tuple(communicator.group.Translate_ranks(None, mpi.COMM_WORLD.group))
        if mpi.UNDEFINED in ranks:
            raise ValueError("the communicator holds processes from outside this job.")
        return ranks

    def communicator_of(self, ranks: Sequence[int], tag: int) -> Any:
        """Return a new communicator. This blocks until all of `ranks` call it, and needs `is_threaded`."""
        self.communicators += 1
        return self._parent.Create_group(self._parent.group.Incl(ranks), tag)

    def close(self, serve: Callable[[], None]) -> None:
        """Call `serve` until every rank is here, and then discard the notes that are still on their way."""

        def wait(done: Callable[[], bool], meanwhile: Callable[[], object]) -> None:
            start = time.monotonic()
            while not done():
                meanwhile()
                pause(time.monotonic() - start)

        with self._turn:
            requests = [self._communicator.Ibarrier()]
        wait(lambda: self.finished(requests), serve)
        posted, expected = np.array(self._posted, np.int64), np.zeros(1, np.int64)
        with self._turn:
            requests = [self._communicator.Ireduce_scatter_block(posted, expected), *self._leaving]
        wait(lambda: self.finished(requests) and self._read == expected[0], self.read)
        self.release_abandoned()


def pause(waited: float, in_background: bool = False) -> None:
    """Give up the core, for longer as a wait goes on. A yield would put a background thread behind computation."""
    if waited < _YIELD_FOR and not in_background:
        os.sched_yield()
    else:
        time.sleep(min(waited / 50, _LONGEST_NAP))
