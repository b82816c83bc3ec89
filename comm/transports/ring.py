"""Transfers around rings, in which each member talks to one neighbour at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nkern.arrays import memory
from nkern.comm.transports import merging
from nkern.comm.transports.messages import Messages
from nkern.comm.transports.patterns import (
    Broadcast,
    Exchange,
    Gather,
    Pattern,
    Reduce,
    bytes_of,
    cuts_of,
    even_cuts,
    spans,
)
from nkern.comm.transports.trip import Trip, deliver, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

# The seats in order around a ring, and the part of the data that belongs to each position.
_Circuit = tuple[list[int], list[Array]]


class Ring:
    """Carries any pattern. An all-reduce is shared out among one ring for each of `offsets`.

    The ring for offset k starts at seat k and counts up. For -k it starts at seat `size - k` and counts down.
    """

    def __init__(self, messages: Messages, offsets: Sequence[int]) -> None:
        self._messages, self.seat, self.size = messages, messages.seat, messages.size
        self._offsets = offsets or (0, -1)

    def run(self, pattern: Pattern, source: Array, target: Array, trip: Trip) -> None:
        """Carry out a pattern on arrays of bytes."""
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, trip)
        elif isinstance(pattern, Exchange):
            for distance in range(self.size):
                ahead, behind = (self.seat + distance) % self.size, (self.seat - distance) % self.size
                sends = [send for send in pattern.sends if send[0] == ahead]
                receives = [receive for receive in pattern.receives if receive[0] == behind]
                self._messages.run(Exchange(sends, receives, pattern.scale), source, target, trip)
        else:
            if isinstance(pattern, Broadcast):
                pattern = Gather(cuts_of(pattern.nbytes * (seat == pattern.root) for seat in range(self.size)))
            parts = [block.within(target) for block in spans(pattern.cuts)]
            deliver(source[: parts[self.seat].size], parts[self.seat])
            self._pass_around([(list(range(self.size)), parts)], None, trip)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, trip: Trip) -> None:
        wide, private = dtypes.widened(pattern.dtype), replace(trip, is_borrowed=False)
        total = memory.copy(source.view(pattern.dtype), wide)
        if pattern.cuts:
            bounds = [cut // pattern.dtype.itemsize for cut in pattern.cuts[1:-1]]
            circuits = [(list(range(self.size)), np.split(total, bounds))]
        else:
            shares = [block.within(total) for block in spans(even_cuts(total.size, len(self._offsets), 1))]
            seats = [[(k + (at if k >= 0 else -at)) % self.size for at in range(self.size)] for k in self._offsets]
            circuits = [(order, np.array_split(share, self.size)) for order, share in zip(seats, shares, strict=True)]
        circuits = [(order, list(map(bytes_of, parts))) for order, parts in circuits]
        self._pass_around(circuits, pattern._replace(dtype=wide, divisor=1), private)
        if pattern.cuts:
            total = circuits[0][1][self.seat].view(wide)
        else:
            self._pass_around(circuits, None, private)
        merging.merge(pattern._replace(dtype=wide), total, [total])
        with np.errstate(all="ignore"):
            target.view(pattern.dtype)[...] = total

    def _pass_around(self, circuits: Sequence[_Circuit], merge: Reduce | None, trip: Trip) -> None:
        """Either merge each part on its way to its owner, or take each from its owner to everyone."""
        for step in range(self.size - 1):
            sends, receives, homes = [], [], []
            for order, parts in circuits:
                at = order.index(self.seat)
                leaving = at - step - (merge is not None)
                homes.append(parts[(leaving - 1) % self.size])
                sends.append((order[(at + 1) % self.size], parts[leaving % self.size]))
                receives.append((order[at - 1], scratch(homes[-1].size) if merge else homes[-1]))
            self._messages.swap(sends, receives, trip)
            if merge:
                for home, (_, arrived) in zip(homes, receives, strict=True):
                    merging.merge(merge, home, [arrived, home])
