"""Transfers by the MPI library's own collectives, which know the network. The members have agreed on their order."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.comm.transports import merging
from nkern.comm.transports import mpi_messages as messages
from nkern.comm.transports.mpi_messages import Messages
from nkern.comm.transports.patterns import Broadcast, Gather, Pattern, Reduce, cuts_of, spans
from nkern.comm.transports.transfer import COPIED, Segment, Transfer, deliver, outgoing, scratch
from nkern.infer.dtypes import Array

# MPICH has about 2,000 communicators in all, and most are left for the user.
MAX_COMMUNICATORS = 256

# MPI's minimum and maximum lose NaN, it has no half types, and Open MPI's narrow integers saturate.
_OPS = {"add": "SUM", "multiply": "PROD"}
_WIDTHS = (4, 8)


class Library:
    """Carries any pattern among `ranks`: by a collective where MPI has one with our meaning, or else by messages."""

    def __init__(self, ranks: Sequence[int], group_rank: int) -> None:
        self.group_rank, self.size, self._messages = group_rank, len(ranks), Messages(ranks, group_rank)
        self._communicator: Any = None
        self._is_opened = False

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        """Carry out a pattern on arrays of bytes."""
        source = outgoing(source)
        if isinstance(pattern, Broadcast) and self._open(transfer):
            self._broadcast(pattern, source, target, transfer)
        elif isinstance(pattern, Gather) and self._open(transfer):
            self._gather(pattern, source, target, transfer)
        elif isinstance(pattern, Reduce) and _is_offered(pattern) and self._open(transfer):
            self._all_reduce(pattern, source, target, transfer)
        else:
            self._messages.run(pattern, source, target, transfer)

    def _open(self, transfer: Transfer) -> bool:
        """Return whether there is a communicator. MPI blocks while it makes one, so another thread does that."""
        if not self._is_opened:
            wire, made = transfer.wire, list[Any]()
            willing = wire.is_threaded and wire.communicators < MAX_COMMUNICATORS
            if all(answer for (answer,) in self._messages.share([willing], transfer)):

                def make() -> None:
                    made.append(wire.communicator_of(self._messages.ranks, transfer.tag))

                maker = threading.Thread(target=make, name="nkern-communicator", daemon=True)
                maker.start()
                transfer.wait(lambda: not maker.is_alive())
                self._communicator = made[0]
            self._is_opened = True
        return self._communicator is not None

    def _confirmation(self, target: Array) -> Any:
        return (lambda: [self._communicator.Ibarrier()]) if target.size > COPIED else None

    def _broadcast(self, pattern: Broadcast, source: Array, target: Array, transfer: Transfer) -> None:
        length = messages.SEGMENT

        def start(index: int) -> Segment:
            given, out = (array[index * length :][:length] for array in (source, target))
            buffer = given if self.group_rank == pattern.root else transfer.landing(out)
            return [self._communicator.Ibcast(buffer, pattern.root)], lambda: deliver(buffer, out)

        transfer.stream(-(-pattern.nbytes // length), start, self._confirmation(target))

    def _gather(self, pattern: Gather, source: Array, target: Array, transfer: Transfer) -> None:
        parts, length = [part.within(target) for part in spans(pattern.cuts)], messages.SEGMENT // self.size
        is_direct = not transfer.is_borrowed and target.size < 2**31 and not np.may_share_memory(source, target)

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

        transfer.stream(-(-max(part.size for part in parts) // length), start, self._confirmation(target))

    def _all_reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        op, length = getattr(transfer.wire.mpi, _OPS[pattern.op]), messages.MERGED_SEGMENT

        def start(index: int) -> Segment:
            given, out = (array[index * length :][:length] for array in (source, target))
            landed = transfer.landing(out)
            typed = np.require(given.view(pattern.dtype), requirements="A")
            request = self._communicator.Iallreduce(typed, landed.view(pattern.dtype), op)
            if pattern.divisor > 1:
                return [request], lambda: merging.merge(pattern, out, [landed])
            return [request], lambda: deliver(landed, out)

        transfer.stream(-(-pattern.nbytes // length), start, self._confirmation(target))


def _is_offered(pattern: Reduce) -> bool:
    return pattern.cuts is None and pattern.op in _OPS and pattern.dtype.itemsize in _WIDTHS
