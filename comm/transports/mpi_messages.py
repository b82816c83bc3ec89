"""Transfers as MPI messages straight between members."""

from collections.abc import Callable, Sequence

import numpy as np

from nkern.comm.transports import merging
from nkern.comm.transports.patterns import Exchange, Gather, Pattern, Reduce, bytes_of, even_cuts, spans
from nkern.comm.transports.transfer import COPIED, Segment, Transfer, deliver, outgoing, scratch
from nkern.infer.dtypes import Array

# MPI counts in 32 bits. Shorter messages would be slower: over TCP each one's handshake queues behind the others' data.
SEGMENT = 2**30
# Pieces that wait to be merged take about this much memory in all.
MERGED_SEGMENT = 2**23
# Up to this many bytes in all, every member merges the whole, which saves a round.
_ONE_ROUND = 2**16

Parcels = Sequence[tuple[int, Array]]


class Messages:
    """Carries any pattern among `ranks`. Pieces are merged in order of group_rank."""

    def __init__(self, ranks: Sequence[int], group_rank: int) -> None:
        self.ranks, self.group_rank, self.size = ranks, group_rank, len(ranks)

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        """Carry out a pattern on arrays of bytes."""
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, transfer)
        elif isinstance(pattern, Exchange):
            self._exchange(pattern, source, target, transfer)
        else:
            self._exchange(pattern.as_exchange(self.group_rank, self.size), source, target, transfer)

    def share(self, numbers: Sequence[int], transfer: Transfer) -> list[list[int]]:
        """Return every member's few numbers."""
        table = np.empty((self.size, len(numbers)), np.int64)
        pattern = Gather(even_cuts(self.size, self.size, table[0].nbytes))
        self.run(pattern, bytes_of(np.array(numbers, np.int64)), bytes_of(table), transfer)
        return table.tolist()

    def swap(self, sends: Parcels, receives: Parcels, transfer: Transfer) -> None:
        """Send and receive arrays of bytes. Those between two group_ranks pair up in order."""
        sends = [(group_rank, outgoing(data)) for group_rank, data in sends]

        def start(index: int) -> Segment:
            wanted = _segments(receives, index, SEGMENT)
            landings = [(group_rank, transfer.landing(part)) for group_rank, part in wanted]

            def finish() -> None:
                for (_, landed), (_, part) in zip(landings, wanted, strict=True):
                    deliver(landed, part)

            return self._post(_segments(sends, index, SEGMENT), landings, transfer), finish

        transfer.stream(_count([*sends, *receives], SEGMENT), start, self._confirmation(sends, receives, transfer))

    def _confirmation(self, sends: Parcels, receives: Parcels, transfer: Transfer) -> Callable[[], list[object]] | None:
        to, of = (
            [(group_rank, scratch(0)) for group_rank, data in parcels if data.size > COPIED]
            for parcels in (sends, receives)
        )
        return (lambda: self._post(to, of, transfer)) if to or of else None

    def _post(self, sends: Parcels, receives: Parcels, transfer: Transfer) -> list[object]:
        ranks = self.ranks
        return transfer.wire.start(
            [(ranks[s], x) for s, x in sends], [(ranks[s], x) for s, x in receives], transfer.tag
        )

    def _exchange(self, pattern: Exchange, source: Array, target: Array, transfer: Transfer) -> None:
        sends = {group_rank: block.within(source) for group_rank, block in pattern.sends}
        receives = {group_rank: block.within(target) for group_rank, block in pattern.receives}
        kept, home = sends.pop(self.group_rank, None), receives.pop(self.group_rank, None)
        packed = {group_rank: part if part.ndim == 1 else scratch(part.size) for group_rank, part in receives.items()}
        self.swap([(group_rank, part.ravel()) for group_rank, part in sends.items()], list(packed.items()), transfer)
        for group_rank, part in receives.items():
            deliver(packed[group_rank], part)
        if kept is not None and home is not None:
            deliver(kept, home)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        if pattern.cuts is None and (self.size == 2 or pattern.nbytes * self.size <= _ONE_ROUND):
            self._merge(pattern, [source] * self.size, target, transfer)
            return
        cuts = pattern.parts(self.size)
        mine = target if pattern.cuts else target[cuts[self.group_rank] : cuts[self.group_rank + 1]]
        self._merge(pattern, [part.within(source) for part in spans(cuts)], mine, transfer)
        if pattern.cuts is None:
            self.run(Gather(cuts), mine, target, transfer)

    def _merge(self, pattern: Reduce, parts: Sequence[Array], target: Array, transfer: Transfer) -> None:
        """Send each group_rank its part, and merge those that arrive."""
        sends = [(group_rank, outgoing(part)) for group_rank, part in enumerate(parts) if group_rank != self.group_rank]
        length = max(MERGED_SEGMENT >> (self.size - 2).bit_length(), MERGED_SEGMENT // 128)

        def start(index: int) -> Segment:
            own, out = (array[index * length :][:length] for array in (parts[self.group_rank], target))
            pieces = [own if group_rank == self.group_rank else scratch(own.size) for group_rank in range(self.size)]
            receives = [(group_rank, pieces[group_rank]) for group_rank, _ in sends if own.size]
            requests = self._post(_segments(sends, index, length), receives, transfer)
            return requests, lambda: merging.merge(pattern, out, pieces)

        confirm = self._confirmation(sends, [(group_rank, target) for group_rank, _ in sends], transfer)
        transfer.stream(_count(list(enumerate(parts)), length), start, confirm)


def _count(parcels: Parcels, length: int) -> int:
    return -(-max((array.size for _, array in parcels), default=0) // length)


def _segments(parcels: Parcels, index: int, length: int) -> Parcels:
    start = index * length
    return [(group_rank, array[start : start + length]) for group_rank, array in parcels if array.size > start]
