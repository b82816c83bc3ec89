"""Transfers by the MPI library's own collectives, which know the network. The members have agreed on their order."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.comm.endpoint import Request
from nkern.comm.transports import merging, mpi_messages
from nkern.comm.transports.mpi_messages import COPIED_UP_TO, MpiMessages, segment_of, send_buffer
from nkern.comm.transports.patterns import Broadcast, Gather, Pattern, Reduce, cuts_of, spans
from nkern.comm.transports.transfer import Segment, Transfer, Transport, deliver, scratch, segment_count
from nkern.infer.dtypes import Array

# MPICH has about 2,000 communicators in all, and most are left for the user.
MAX_COMMUNICATORS = 256

# MPI's minimum and maximum lose NaN, it has no half types, and Open MPI's narrow integers saturate.
_OPS = {"add": "SUM", "multiply": "PROD"}
_ITEM_SIZES = (4, 8)
# MPI's displacements are signed 32-bit integers.
_DISPLACEMENT_LIMIT = 2**31


class MpiCollectives(Transport[Array]):
    """Carries any pattern among `ranks`: by a collective where MPI has one with our meaning, or else by messages."""

    def __init__(self, ranks: Sequence[int], group_rank: int) -> None:
        self._messages = MpiMessages(ranks, group_rank)
        # An `MPI.Intracomm`, or None. mpi4py's hints for arrays need Python 3.12.
        self._communicator: Any = None
        self._has_tried = False

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        source = send_buffer(source)
        if isinstance(pattern, Broadcast) and self._open(transfer):
            self._broadcast(pattern, source, target, transfer)
        elif isinstance(pattern, Gather) and self._open(transfer):
            self._gather(pattern, source, target, transfer)
        elif isinstance(pattern, Reduce) and _is_offered(pattern) and self._open(transfer):
            self._all_reduce(pattern, source, target, transfer)
        else:
            self._messages.run(pattern, source, target, transfer)

    def _open(self, transfer: Transfer) -> bool:
        """Return whether the members have a communicator. The first call tries to make one."""
        if not self._has_tried:
            endpoint = transfer.endpoint
            is_able = endpoint.is_threaded and endpoint.communicators < MAX_COMMUNICATORS
            if self._messages.all_agree(is_able, transfer):
                self._make_communicator(transfer)
            self._has_tried = True
        return self._communicator is not None

    def _make_communicator(self, transfer: Transfer) -> None:
        """MPI blocks while it makes one, so another thread does that, and this one can still give up."""
        made = []

        def make() -> None:
            made.append(transfer.endpoint.communicator_of(self._messages.ranks, transfer.tag))

        maker = threading.Thread(target=make, name="nkern-communicator", daemon=True)
        maker.start()
        transfer.wait(lambda: not maker.is_alive())
        self._communicator = made[0]

    def _confirmation(self, target: Array) -> Callable[[], list[Request]] | None:
        if target.size <= COPIED_UP_TO:
            return None
        return lambda: [self._communicator.Ibarrier()]

    def _broadcast(self, pattern: Broadcast, source: Array, target: Array, transfer: Transfer) -> None:
        length = mpi_messages.SEGMENT
        is_root = self._messages.group_rank == pattern.root

        def start(index: int) -> Segment:
            out = segment_of(target, index, length)
            buffer = segment_of(source, index, length) if is_root else transfer.receive_buffer(out)
            request = self._communicator.Ibcast(buffer, pattern.root)
            return Segment([request], lambda: deliver(buffer, out))

        transfer.pipeline(segment_count(pattern.nbytes, length), start, self._confirmation(target))

    def _gather(self, pattern: Gather, source: Array, target: Array, transfer: Transfer) -> None:
        parts = [block.within(target) for block in spans(pattern.cuts)]
        length = mpi_messages.SEGMENT // len(parts)
        is_in_reach = target.size < _DISPLACEMENT_LIMIT
        writes_target = is_in_reach and not transfer.is_borrowed and not np.may_share_memory(source, target)

        def start(index: int) -> Segment:
            own = segment_of(source, index, length)
            outs = [segment_of(part, index, length) for part in parts]
            counts = [out.size for out in outs]
            if writes_target:
                displacements = [min(cut + index * length, target.size) for cut in pattern.cuts[:-1]]
                return Segment([self._communicator.Iallgatherv(own, [target, (counts, displacements)])])
            cuts = cuts_of(counts)
            buffer = scratch(cuts[-1])

            def finish() -> None:
                for out, block in zip(outs, spans(cuts), strict=True):
                    deliver(block.within(buffer), out)

            return Segment([self._communicator.Iallgatherv(own, [buffer, counts])], finish)

        count = segment_count(max(part.size for part in parts), length)
        transfer.pipeline(count, start, self._confirmation(target))

    def _all_reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        op = getattr(transfer.endpoint.mpi, _OPS[pattern.op])
        length = mpi_messages.MERGED_SEGMENT

        def start(index: int) -> Segment:
            out = segment_of(target, index, length)
            buffer = transfer.receive_buffer(out)
            aligned = np.require(segment_of(source, index, length).view(pattern.dtype), requirements="A")
            request = self._communicator.Iallreduce(aligned, buffer.view(pattern.dtype), op)
            if pattern.divisor > 1:
                return Segment([request], lambda: merging.merge(pattern, out, [buffer]))
            return Segment([request], lambda: deliver(buffer, out))

        transfer.pipeline(segment_count(pattern.nbytes, length), start, self._confirmation(target))


def _is_offered(pattern: Reduce) -> bool:
    return pattern.cuts is None and pattern.op in _OPS and pattern.dtype.itemsize in _ITEM_SIZES
