"""Transfers as MPI messages straight between members."""

from collections.abc import Callable, Sequence

import numpy as np

from nkern.comm.transports import merging
from nkern.comm.transports.patterns import Exchange, Gather, Pattern, Reduce, bytes_of, even_cuts, spans
from nkern.comm.transports.trip import COPIED, Segment, Trip, deliver, outgoing, scratch
from nkern.infer.dtypes import Array

# MPI counts in 32 bits. Shorter messages would be slower: over TCP each one's handshake queues behind the others' data.
SEGMENT = 2**30
# Pieces that wait to be merged take about this much memory in all.
MERGED_SEGMENT = 2**23
# Up to this many bytes in all, every member merges the whole, which saves a round.
_ONE_ROUND = 2**16

Parcels = Sequence[tuple[int, Array]]


class Messages:
    """Carries any pattern among `ranks`. Pieces are merged in order of seat."""

    def __init__(self, ranks: Sequence[int], seat: int) -> None:
        self.ranks, self.seat, self.size = ranks, seat, len(ranks)

    def run(self, pattern: Pattern, source: Array, target: Array, trip: Trip) -> None:
        """Carry out a pattern on arrays of bytes."""
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, trip)
        elif isinstance(pattern, Exchange):
            self._exchange(pattern, source, target, trip)
        else:
            self._exchange(pattern.as_exchange(self.seat, self.size), source, target, trip)

    def share(self, numbers: Sequence[int], trip: Trip) -> list[list[int]]:
        """Return every member's few numbers."""
        table = np.empty((self.size, len(numbers)), np.int64)
        pattern = Gather(even_cuts(self.size, self.size, table[0].nbytes))
        self.run(pattern, bytes_of(np.array(numbers, np.int64)), bytes_of(table), trip)
        return table.tolist()

    def swap(self, sends: Parcels, receives: Parcels, trip: Trip) -> None:
        """Send and receive arrays of bytes. Those between two seats pair up in order."""
        sends = [(seat, outgoing(data)) for seat, data in sends]

        def start(index: int) -> Segment:
            wanted = _segments(receives, index, SEGMENT)
            landings = [(seat, trip.landing(part)) for seat, part in wanted]

            def finish() -> None:
                for (_, landed), (_, part) in zip(landings, wanted, strict=True):
                    deliver(landed, part)

            return self._post(_segments(sends, index, SEGMENT), landings, trip), finish

        trip.stream(_count([*sends, *receives], SEGMENT), start, self._confirmation(sends, receives, trip))

    def _confirmation(self, sends: Parcels, receives: Parcels, trip: Trip) -> Callable[[], list[object]] | None:
        to, of = ([(seat, scratch(0)) for seat, data in parcels if data.size > COPIED] for parcels in (sends, receives))
        return (lambda: self._post(to, of, trip)) if to or of else None

    def _post(self, sends: Parcels, receives: Parcels, trip: Trip) -> list[object]:
        ranks = self.ranks
        return trip.wire.start([(ranks[s], x) for s, x in sends], [(ranks[s], x) for s, x in receives], trip.tag)

    def _exchange(self, pattern: Exchange, source: Array, target: Array, trip: Trip) -> None:
        sends = {seat: block.within(source) for seat, block in pattern.sends}
        receives = {seat: block.within(target) for seat, block in pattern.receives}
        kept, home = sends.pop(self.seat, None), receives.pop(self.seat, None)
        packed = {seat: part if part.ndim == 1 else scratch(part.size) for seat, part in receives.items()}
        self.swap([(seat, part.ravel()) for seat, part in sends.items()], list(packed.items()), trip)
        for seat, part in receives.items():
            deliver(packed[seat], part)
        if kept is not None and home is not None:
            deliver(kept, home)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, trip: Trip) -> None:
        if pattern.cuts is None and (self.size == 2 or pattern.nbytes * self.size <= _ONE_ROUND):
            self._merge(pattern, [source] * self.size, target, trip)
            return
        cuts = pattern.parts(self.size)
        mine = target if pattern.cuts else target[cuts[self.seat] : cuts[self.seat + 1]]
        self._merge(pattern, [part.within(source) for part in spans(cuts)], mine, trip)
        if pattern.cuts is None:
            self.run(Gather(cuts), mine, target, trip)

    def _merge(self, pattern: Reduce, parts: Sequence[Array], target: Array, trip: Trip) -> None:
        """Send each seat its part, and merge those that arrive."""
        sends = [(seat, outgoing(part)) for seat, part in enumerate(parts) if seat != self.seat]
        length = max(MERGED_SEGMENT >> (self.size - 2).bit_length(), MERGED_SEGMENT // 128)

        def start(index: int) -> Segment:
            own, out = (array[index * length :][:length] for array in (parts[self.seat], target))
            pieces = [own if seat == self.seat else scratch(own.size) for seat in range(self.size)]
            receives = [(seat, pieces[seat]) for seat, _ in sends if own.size]
            requests = self._post(_segments(sends, index, length), receives, trip)
            return requests, lambda: merging.merge(pattern, out, pieces)

        confirm = self._confirmation(sends, [(seat, target) for seat, _ in sends], trip)
        trip.stream(_count(list(enumerate(parts)), length), start, confirm)


def _count(parcels: Parcels, length: int) -> int:
    return -(-max((array.size for _, array in parcels), default=0) // length)


def _segments(parcels: Parcels, index: int, length: int) -> Parcels:
    start = index * length
    return [(seat, array[start : start + length]) for seat, array in parcels if array.size > start]
