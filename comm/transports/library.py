"""Transfers by the MPI library's own collectives, which know the network. The members have agreed on their order."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.comm.transports import merging, messages
from nkern.comm.transports.messages import Messages
from nkern.comm.transports.patterns import Broadcast, Gather, Pattern, Reduce, cuts_of, spans
from nkern.comm.transports.trip import COPIED, Segment, Trip, deliver, outgoing, scratch
from nkern.infer.dtypes import Array

# MPICH has about 2,000 communicators in all, and most are left for the user.
MAX_COMMUNICATORS = 256

# MPI's minimum and maximum lose NaN, it has no half types, and Open MPI's narrow integers saturate.
_OPS = {"add": "SUM", "multiply": "PROD"}
_WIDTHS = (4, 8)


class Library:
    """Carries any pattern among `ranks`: by a collective where MPI has one with our meaning, or else by messages."""

    def __init__(self, ranks: Sequence[int], seat: int) -> None:
        self.seat, self.size, self._messages = seat, len(ranks), Messages(ranks, seat)
        self._communicator: Any = None
        self._is_opened = False

    def run(self, pattern: Pattern, source: Array, target: Array, trip: Trip) -> None:
        """Carry out a pattern on arrays of bytes."""
        source = outgoing(source)
        if isinstance(pattern, Broadcast) and self._open(trip):
            self._broadcast(pattern, source, target, trip)
        elif isinstance(pattern, Gather) and self._open(trip):
            self._gather(pattern, source, target, trip)
        elif isinstance(pattern, Reduce) and _is_offered(pattern) and self._open(trip):
            self._all_reduce(pattern, source, target, trip)
        else:
            self._messages.run(pattern, source, target, trip)

    def _open(self, trip: Trip) -> bool:
        """Return whether there is a communicator. MPI blocks while it makes one, so another thread does that."""
        if not self._is_opened:
            wire, made = trip.wire, list[Any]()
            willing = wire.is_threaded and wire.communicators < MAX_COMMUNICATORS
            if all(answer for (answer,) in self._messages.share([willing], trip)):

                def make() -> None:
                    made.append(wire.communicator_of(self._messages.ranks, trip.tag))

                maker = threading.Thread(target=make, name="nkern-communicator", daemon=True)
                maker.start()
                trip.wait(lambda: not maker.is_alive())
                self._communicator = made[0]
            self._is_opened = True
        return self._communicator is not None

    def _confirmation(self, target: Array) -> Any:
        return (lambda: [self._communicator.Ibarrier()]) if target.size > COPIED else None

    def _broadcast(self, pattern: Broadcast, source: Array, target: Array, trip: Trip) -> None:
        length = messages.SEGMENT

        def start(index: int) -> Segment:
            given, out = (array[index * length :][:length] for array in (source, target))
            buffer = given if self.seat == pattern.root else trip.landing(out)
            return [self._communicator.Ibcast(buffer, pattern.root)], lambda: deliver(buffer, out)

        trip.stream(-(-pattern.nbytes // length), start, self._confirmation(target))

    def _gather(self, pattern: Gather, source: Array, target: Array, trip: Trip) -> None:
        parts, length = [part.within(target) for part in spans(pattern.cuts)], messages.SEGMENT // self.size
        is_direct = not trip.is_borrowed and target.size < 2**31 and not np.may_share_memory(source, target)

        def start(index: int) -> Segment:
            outs = [part[index * length :][:length] for part in parts]
            counts = [out.size for out in outs]
            mine = source[index * length :][:length]
            if is_direct:
                starts = [min(cut + index * length, target.size) for cut in pattern.cuts[:-1]]
                return [self._communicator.Iallgatherv(mine, [target, (counts, starts)])], lambda: None
            cuts = cuts_of(counts)
            landed = scratch(cuts[-1])

            def finish() -> None:
                for out, block in zip(outs, spans(cuts), strict=True):
                    deliver(block.within(landed), out)

            return [self._communicator.Iallgatherv(mine, [landed, counts])], finish

        trip.stream(-(-max(part.size for part in parts) // length), start, self._confirmation(target))

    def _all_reduce(self, pattern: Reduce, source: Array, target: Array, trip: Trip) -> None:
        op, length = getattr(trip.wire.mpi, _OPS[pattern.op]), messages.MERGED_SEGMENT

        def start(index: int) -> Segment:
            given, out = (array[index * length :][:length] for array in (source, target))
            landed = trip.landing(out)
            typed = np.require(given.view(pattern.dtype), requirements="A")
            request = self._communicator.Iallreduce(typed, landed.view(pattern.dtype), op)
            if pattern.divisor > 1:
                return [request], lambda: merging.merge(pattern, out, [landed])
            return [request], lambda: deliver(landed, out)

        trip.stream(-(-pattern.nbytes // length), start, self._confirmation(target))


def _is_offered(pattern: Reduce) -> bool:
    return pattern.cuts is None and pattern.op in _OPS and pattern.dtype.itemsize in _WIDTHS
