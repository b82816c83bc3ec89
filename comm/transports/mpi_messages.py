"""Transfers as MPI messages straight between members."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nkern.arrays.devices import AnyArray
from nkern.comm.endpoint import Addressed, Request
from nkern.comm.transports import merging
from nkern.comm.transports.patterns import Exchange, Gather, Pattern, Reduce, bytes_of, even_cuts, spans
from nkern.comm.transports.transfer import Buffer, Segment, Transfer, Transport, deliver, scratch, segment_count
from nkern.infer.dtypes import Array

# MPI counts in 32 bits. Shorter messages would be slower: over TCP each one's handshake queues behind the others' data.
SEGMENT = 2**30
# Pieces that wait to be merged take about this much memory in all.
MERGED_SEGMENT = 2**23
# An array of up to this many bytes is sent from a copy, which costs less than confirming it.
COPIED_UP_TO = 2**16
# Up to this many bytes in all, every member merges the whole, which saves a round.
_ONE_ROUND = 2**16

# Arrays of bytes, each with the group rank that it goes to or comes from.
Buffers = Sequence[tuple[int, Array]]


class MpiMessages(Transport[Array]):
    """Carries any pattern among `ranks`. Pieces are merged in order of group rank."""

    def __init__(self, ranks: Sequence[int], group_rank: int) -> None:
        self.ranks = ranks
        self.group_rank = group_rank
        self.size = len(ranks)

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, transfer)
        else:
            self._exchange(pattern.as_exchange(self.group_rank, self.size), source, target, transfer)

    def all_gather_numbers(self, numbers: Sequence[int], transfer: Transfer) -> list[list[int]]:
        """Return every member's few numbers."""
        table = np.empty((self.size, len(numbers)), np.int64)
        pattern = Gather(even_cuts(self.size, self.size, table[0].nbytes))
        self.run(pattern, bytes_of(np.array(numbers, np.int64)), bytes_of(table), transfer)
        return table.tolist()

    def all_agree(self, answer: bool, transfer: Transfer) -> bool:
        """Return whether every member's answer is yes."""
        return all(each for (each,) in self.all_gather_numbers([answer], transfer))

    def send_receive(self, sends: Buffers, receives: Buffers, transfer: Transfer) -> None:
        """Send and receive arrays of bytes. Those between two members pair up in order."""
        sends = [(peer, send_buffer(data)) for peer, data in sends]

        def start(index: int) -> Segment:
            wanted = segments(receives, index, SEGMENT)
            buffers = [(peer, transfer.receive_buffer(part)) for peer, part in wanted]

            def finish() -> None:
                for (_, buffer), (_, part) in zip(buffers, wanted, strict=True):
                    deliver(buffer, part)

            return Segment(self.start(segments(sends, index, SEGMENT), buffers, transfer), finish)

        count = longest_count((data for _, data in (*sends, *receives)), SEGMENT)
        transfer.pipeline(count, start, self._confirmation(sends, receives, transfer))

    def _confirmation(
        self, sends: Buffers, receives: Buffers, transfer: Transfer
    ) -> Callable[[], list[Request]] | None:
        """Return what follows each message that was not sent from a copy with an empty one."""
        told = [(peer, scratch(0)) for peer, data in sends if data.size > COPIED_UP_TO]
        heard = [(peer, scratch(0)) for peer, data in receives if data.size > COPIED_UP_TO]
        if not told and not heard:
            return None
        return lambda: self.start(told, heard, transfer)

    def start(self, sends: Iterable[Addressed], receives: Iterable[Addressed], transfer: Transfer) -> list[Request]:
        """Start sending to and receiving from group ranks."""
        outgoing = [(self.ranks[peer], data) for peer, data in sends]
        incoming = [(self.ranks[peer], data) for peer, data in receives]
        return transfer.endpoint.start(outgoing, incoming, transfer.tag)

    def _exchange(self, pattern: Exchange, source: Array, target: Array, transfer: Transfer) -> None:
        sends = {peer: block.within(source) for peer, block in pattern.sends}
        receives = {peer: block.within(target) for peer, block in pattern.receives}
        own_source = sends.pop(self.group_rank, None)
        own_target = receives.pop(self.group_rank, None)
        # A block in rows is packed for the journey.
        outgoing = [(peer, part.ravel()) for peer, part in sends.items()]
        incoming = [(peer, part if part.ndim == 1 else scratch(part.size)) for peer, part in receives.items()]
        self.send_receive(outgoing, incoming, transfer)
        for peer, packed in incoming:
            deliver(packed, receives[peer])
        if own_source is not None and own_target is not None:
            deliver(own_source, own_target)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        if pattern.cuts is None and (self.size == 2 or pattern.nbytes * self.size <= _ONE_ROUND):
            self._reduce_scatter(pattern, [source] * self.size, target, transfer)
            return
        cuts = pattern.parts(self.size)
        parts = [block.within(source) for block in spans(cuts)]
        if pattern.cuts:
            self._reduce_scatter(pattern, parts, target, transfer)
            return
        own = target[cuts[self.group_rank] : cuts[self.group_rank + 1]]
        self._reduce_scatter(pattern, parts, own, transfer)
        self.run(Gather(cuts), own, target, transfer)

    def _reduce_scatter(self, pattern: Reduce, parts: Sequence[Array], target: Array, transfer: Transfer) -> None:
        """Send each member its part, and merge those that arrive."""
        peers = [peer for peer in range(self.size) if peer != self.group_rank]
        sends = [(peer, send_buffer(parts[peer])) for peer in peers]
        # The peers share the memory, in lengths that are powers of two and so hold whole elements.
        length = max(MERGED_SEGMENT >> (len(peers) - 1).bit_length(), MERGED_SEGMENT // 128)

        def start(index: int) -> Segment:
            own = segment_of(parts[self.group_rank], index, length)
            out = segment_of(target, index, length)
            pieces = [own if member == self.group_rank else scratch(own.size) for member in range(self.size)]
            receives = [(peer, pieces[peer]) for peer in peers] if own.size else []
            requests = self.start(segments(sends, index, length), receives, transfer)
            return Segment(requests, lambda: merging.merge(pattern, out, pieces))

        confirm = self._confirmation(sends, [(peer, target) for peer in peers], transfer)
        transfer.pipeline(longest_count(parts, length), start, confirm)


def send_buffer(data: Array) -> Array:
    """Return what to hand to MPI in order to send some bytes."""
    return data.copy() if data.size <= COPIED_UP_TO else data


def segment_of(data: Array, index: int, length: int) -> Array:
    """Return one segment of some bytes, which is empty past their end."""
    return data[index * length : (index + 1) * length]


def longest_count(arrays: Iterable[AnyArray], length: int) -> int:
    """Return how many segments the longest of some arrays of bytes has."""
    return segment_count(max((data.size for data in arrays), default=0), length)


def segments(buffers: Iterable[tuple[int, Buffer]], index: int, length: int) -> list[tuple[int, Buffer]]:
    """Return one segment of each buffer that reaches so far."""
    start = index * length
    return [(peer, data[start : start + length]) for peer, data in buffers if data.size > start]
