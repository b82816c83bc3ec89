"""What a transport needs to know about the transfer that it is carrying, and how it waits."""

import collections
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nkern.arrays import memory
from nkern.comm.endpoint import Wire, pause
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

# A segment's requests, and what to do once they have completed.
Segment = tuple[list[Any], Callable[[], None]]

# An array of up to this many bytes is sent from a copy, which costs less than confirming it.
COPIED = 2**16

_WINDOW, _TRIES = 2, 24
# MPI moves data only while it is called, and does not say whether any is moving. So its waits are slow to sleep.
_HASTE = 0.01


@dataclass
class Transfer:
    """One agreed transfer.

    Attributes:
        order: a number that the members share, and that no other transfer of theirs has.
        is_borrowed: whether the target is the caller's. MPI cannot cancel a transfer, so it is never given such
            memory to write to: after a failure, late data would land in an array that has been handed back.
        report: hears whether the transfer has advanced, and raises if it has been given up.
    """

    wire: Wire
    order: int
    tag: int
    is_borrowed: bool
    in_background: bool
    report: Callable[[bool], None]
    transports: set[str]

    def wait(self, done: Callable[[], bool]) -> None:
        """Wait until `done()`."""
        start = time.monotonic()
        while not done():
            self.report(False)
            pause((time.monotonic() - start) * _HASTE, self.in_background)
        self.report(True)

    def stream(self, count: int, start: Callable[[int], Segment], confirm: Callable[[], list[Any]] | None) -> None:
        """Run `count` segments in order, starting each before the one before it has ended.

        MPI goes on reading the array of a sender that has given up, and its caller may have changed that array.
        So data counts only once its sender has said, by `confirm`, that it saw its sends through.
        """
        self.transports.add("mpi")
        self.report(True)
        running = collections.deque[Segment]()
        try:
            for index in range(count + _WINDOW - 1):
                if index < count:
                    running.append(start(index))
                if index >= _WINDOW - 1:
                    self.wait(lambda: self.wire.finished(running[0][0], _TRIES))
                    running.popleft()[1]()
            if confirm:
                running.append((confirm(), lambda: None))
                self.wait(lambda: self.wire.finished(running[0][0], _TRIES))
        except BaseException:
            self.wire.abandon(request for requests, _ in running for request in requests)
            raise

    def landing(self, target: Array) -> Array:
        """Return memory that MPI may write to in place of some bytes of the target."""
        return scratch(target.nbytes) if self.is_borrowed else target


def outgoing(data: Array) -> Array:
    """Return what to send for some bytes."""
    return data.copy() if data.size <= COPIED else data


def scratch(nbytes: int) -> Array:
    """Return uninitialised bytes."""
    return memory.empty((nbytes,), dtypes.uint8)


def deliver(landed: Array, target: Array) -> None:
    """Copy bytes to where they belong, unless they are there. One of the two may be in rows."""
    if target.ndim > landed.ndim:
        target[...] = landed.reshape(target.shape)
    elif landed.ndim > 1 or memory.address(landed) != memory.address(target):
        target.reshape(landed.shape)[...] = landed
