"""Messages between ranks: small keyed notes, and transfers of bytes whose sizes both ends have agreed.

Everything is non-blocking and polled, so a wait can yield its core, be interrupted, and give up.
"""

import atexit
import collections
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.comm.errors import CollectiveError
from nkern.infer.dtypes import Array

# The most notes kept under one key from one rank. Only those that nobody is waiting for can pile up so.
MAX_WAITING = 4096

_NOTE_TAG = 0
_GOODBYE = "goodbye"
# MPI counts in 32 bits.
_CHUNK = 2**30
# A wait yields its core for this many seconds, and then sleeps between polls.
_SPIN = 0.05


@dataclass(frozen=True)
class Note:
    """Plain fields, and perhaps the bytes of a small array."""

    fields: list[Any]
    payload: Array


class Wire:
    """This rank's end of a private communicator. Notes under one key from one rank arrive in order."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self.departed: set[int] = set()
        self._mpi, self._communicator = mpi, communicator
        self._inbox: dict[tuple[str, int], collections.deque[Note]] = {}
        self._tags, self._last_tag = itertools.count(), mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._status, self._lock, self._process = mpi.Status(), threading.Lock(), os.getpid()
        # A request keeps its buffer alive, and MPI cannot cancel a transfer.
        self._abandoned: list[Any] = []
        atexit.register(self._leave)

    def new_tag(self) -> int:
        """Return a tag that none of this rank's recent transfers has used."""
        return 1 + next(self._tags) % int(self._last_tag)

    def post(self, key: str, ranks: Iterable[int], fields: Sequence[Any], payload: Array | None = None) -> list[Any]:
        """Start sending a note, and return the requests."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            raise CollectiveError("only a rank's own process can communicate, and only until MPI is finalised.")
        text = json.dumps([key, *fields]).encode()
        text += b" " * (-(len(text) + 4) % 16)
        message = b"".join([len(text).to_bytes(4, "little"), text, b"" if payload is None else payload.tobytes()])
        return [self._communicator.Isend(message, rank, _NOTE_TAG) for rank in ranks]

    def collect(self, key: str, ranks: Sequence[int]) -> dict[int, Note]:
        """Take the oldest note under `key` from each of `ranks` that has sent one."""
        found = {}
        with self._lock:
            self._receive_notes()
            for rank in ranks:
                if queue := self._inbox.get((key, rank)):
                    found[rank] = queue.popleft()
                    if not queue:
                        del self._inbox[key, rank]
        return found

    def has_note(self, key: str, rank: int) -> bool:
        """Return whether `collect` would find a note from `rank`."""
        return (key, rank) in self._inbox

    def other_keys(self, rank: int) -> list[str]:
        """Return the keys of the notes from `rank` that nothing here has asked for."""
        with self._lock:
            return [key for key, sender in self._inbox if sender == rank]

    def send(self, data: Array, rank: int, tag: int) -> list[Any]:
        """Start sending a contiguous array, and return the requests."""
        return [self._communicator.Isend(chunk, rank, tag) for chunk in _chunks(data)]

    def receive(self, data: Array, rank: int, tag: int) -> list[Any]:
        """Start receiving into a contiguous array, and return the requests."""
        return [self._communicator.Irecv(chunk, rank, tag) for chunk in _chunks(data)]

    def finished(self, requests: list[Any]) -> bool:
        """Advance requests, and return whether all are complete."""
        return bool(self._mpi.Request.Testall(requests))

    def abandon(self, requests: Iterable[Any]) -> None:
        """Keep the buffers of unfinished requests for as long as MPI may touch them."""
        with self._lock:
            self._abandoned = [request for request in (*self._abandoned, *requests) if not request.Test()]

    def _receive_notes(self) -> None:
        while message := self._communicator.Improbe(self._mpi.ANY_SOURCE, _NOTE_TAG, self._status):
            rank, data = self._status.source, np.empty(self._status.count, np.uint8)
            message.Recv(data)
            end = 4 + int.from_bytes(data[:4].tobytes(), "little")
            key, *fields = json.loads(data[4:end].tobytes())
            if key == _GOODBYE:
                self.departed.add(rank)
            else:
                self._inbox.setdefault((key, rank), collections.deque(maxlen=MAX_WAITING)).append(
                    Note(fields, data[end:])
                )

    def _leave(self) -> None:
        """Tell the others, so that none waits for this rank, and take their notes until they have left too."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        others = [rank for rank in range(self._communicator.size) if rank != self._communicator.rank]
        requests = self.post(_GOODBYE, others, ())

        def all_left() -> bool:
            self.collect(_GOODBYE, ())
            return len(self.departed) == len(others) and self.finished(requests)

        poll(all_left)


def poll(done: Callable[[], bool], overdue: Callable[[float], None] | None = None) -> None:
    """Wait until `done()`. Once the wait is no longer brief, `overdue` hears the seconds so far, and may raise."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited < _SPIN:
            os.sched_yield()
            continue
        if overdue is not None:
            overdue(waited)
        time.sleep(min(waited / 500, 0.005))


def _chunks(data: Array) -> list[Array]:
    raw = data.reshape(-1).view(np.uint8)
    return [raw[start : start + _CHUNK] for start in range(0, raw.size, _CHUNK)]
