"""The interface of a transport, what it is told about the transfer that it carries, and how it waits."""

import abc
import collections
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray
from nkern.comm.endpoint import Endpoint, Request, pause
from nkern.comm.transports.patterns import Pattern
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

Buffer = TypeVar("Buffer", Array, DeviceArray)

# What records and profiles call any transport that calls MPI.
MPI_NAME = "mpi"

# How many segments are in flight at once, and how many times a poll tests them.
_WINDOW = 2
_TRIES = 24
# MPI moves data only while it is called, and does not say whether any is moving. So a transfer's wait counts as
# this fraction of its length, which puts off its sleeping.
_WAIT_WEIGHT = 0.01


class Segment(NamedTuple):
    """The requests of one part of a transfer, and what to do once they have completed."""

    requests: list[Request]
    finish: Callable[[], None] | None = None


@dataclass
class Transfer:
    """One agreed transfer.

    Attributes:
        order: a number that the members share, and that no other transfer of theirs has.
        tag: the MPI tag of its messages.
        is_borrowed: whether the target is the caller's. MPI cannot cancel a transfer, so it is never given such
            memory to write to: after a failure, late data would land in an array that has been handed back.
        report: hears whether the transfer has advanced, and raises if it has been given up.
        transports: the names of those that have carried it, to which each adds its own.
    """

    endpoint: Endpoint
    order: int
    tag: int
    is_borrowed: bool
    in_background: bool
    report: Callable[[bool], None]
    transports: set[str]

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Wait until `is_done()`, or raise if the transfer is given up."""
        start = time.monotonic()
        while not is_done():
            self.report(False)
            pause((time.monotonic() - start) * _WAIT_WEIGHT, self.in_background)
        self.report(True)

    def pipeline(
        self, count: int, start: Callable[[int], Segment], confirm: Callable[[], list[Request]] | None
    ) -> None:
        """Run `count` segments of MPI requests in order, starting each before the one before it has ended.

        MPI goes on reading the array of a sender that has given up, and its caller may have changed that array.
        So data counts only once its sender has said, by `confirm`, that its sends completed.
        """
        self.transports.add(MPI_NAME)
        self.report(True)
        running = collections.deque[Segment]()

        def is_oldest_done() -> bool:
            return self.endpoint.test(running[0].requests, _TRIES)

        try:
            for index in range(count + _WINDOW - 1):
                if index < count:
                    running.append(start(index))
                if index >= _WINDOW - 1:
                    self.wait(is_oldest_done)
                    finish = running.popleft().finish
                    if finish:
                        finish()
            if confirm:
                running.append(Segment(confirm()))
                self.wait(is_oldest_done)
        except BaseException:
            self.endpoint.abandon(request for segment in running for request in segment.requests)
            raise

    def receive_buffer(self, target: Array) -> Array:
        """Return memory that MPI may write to in place of some bytes of the target."""
        return scratch(target.nbytes) if self.is_borrowed else target


class Transport(abc.ABC, Generic[Buffer]):
    """Moves data among a fixed list of members: arrays of bytes on the host, or contiguous arrays on a GPU.

    Every member runs the same transfers in the same order, one at a time, and has checked that they agree. A transport
    waits only through its `Transfer`, so that it can be given up. After that it is never used again.

    Attributes:
        needs_own_target: whether it might write to a target after it has raised, and so must never get a borrowed one.
    """

    needs_own_target = False

    @abc.abstractmethod
    def run(self, pattern: Pattern, source: Buffer, target: Buffer, transfer: Transfer) -> None:
        """Carry out this member's part of a pattern, and return once its target is complete."""


def scratch(nbytes: int) -> Array:
    """Return uninitialised bytes."""
    return memory.empty((nbytes,), dtypes.uint8)


def deliver(data: Array, target: Array) -> None:
    """Copy bytes to where they belong, unless they are there. One of the two may be in rows."""
    if target.ndim > data.ndim:
        target[...] = data.reshape(target.shape)
    elif data.ndim > 1 or memory.address(data) != memory.address(target):
        target.reshape(data.shape)[...] = data


def segment_count(nbytes: int, length: int) -> int:
    """Return how many segments of `length` it takes to cover some bytes."""
    return (nbytes + length - 1) // length
