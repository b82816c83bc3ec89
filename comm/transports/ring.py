"""Transfers around rings, in which each member talks to one neighbour at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nkern.arrays import memory
from nkern.comm.transports import merging
from nkern.comm.transports.mpi_messages import Messages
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
from nkern.comm.transports.transfer import Transfer, deliver, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

# The group_ranks in order around a ring, and the part of the data that belongs to each position.
_Circuit = tuple[list[int], list[Array]]


class Ring:
    """Carries any pattern. An all-reduce is shared out among one ring for each of `offsets`.

    The ring for offset k starts at member k and counts up. For -k it starts at member `size - k` and counts down.
    """

    def __init__(self, messages: Messages, offsets: Sequence[int]) -> None:
        self._messages, self.group_rank, self.size = messages, messages.group_rank, messages.size
        self._offsets = offsets or (0, -1)

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        """Carry out a pattern on arrays of bytes."""
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, transfer)
        elif isinstance(pattern, Exchange):
            for distance in range(self.size):
                ahead, behind = (self.group_rank + distance) % self.size, (self.group_rank - distance) % self.size
                sends = [send for send in pattern.sends if send[0] == ahead]
                receives = [receive for receive in pattern.receives if receive[0] == behind]
                self._messages.run(Exchange(sends, receives, pattern.scale), source, target, transfer)
        else:
            if isinstance(pattern, Broadcast):
                pattern = Gather(
                    cuts_of(pattern.nbytes * (group_rank == pattern.root) for group_rank in range(self.size))
                )
            parts = [block.within(target) for block in spans(pattern.cuts)]
            deliver(source[: parts[self.group_rank].size], parts[self.group_rank])
            self._pass_around([(list(range(self.size)), parts)], None, transfer)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        wide, private = dtypes.widened(pattern.dtype), replace(transfer, is_borrowed=False)
        total = memory.copy(source.view(pattern.dtype), wide)
        if pattern.cuts:
            bounds = [cut // pattern.dtype.itemsize for cut in pattern.cuts[1:-1]]
            circuits = [(list(range(self.size)), np.split(total, bounds))]
        else:
            shares = [block.within(total) for block in spans(even_cuts(total.size, len(self._offsets), 1))]
            group_ranks = [
                [(k + (at if k >= 0 else -at)) % self.size for at in range(self.size)] for k in self._offsets
            ]
            circuits = [
                (order, np.array_split(share, self.size)) for order, share in zip(group_ranks, shares, strict=True)
            ]
        circuits = [(order, list(map(bytes_of, parts))) for order, parts in circuits]
        self._pass_around(circuits, pattern._replace(dtype=wide, divisor=1), private)
        if pattern.cuts:
            total = circuits[0][1][self.group_rank].view(wide)
        else:
            self._pass_around(circuits, None, private)
        merging.merge(pattern._replace(dtype=wide), total, [total])
        with np.errstate(all="ignore"):
            target.view(pattern.dtype)[...] = total

    def _pass_around(self, circuits: Sequence[_Circuit], merge: Reduce | None, transfer: Transfer) -> None:
        """Either merge each part on its way to its owner, or take each from its owner to everyone."""
        for step in range(self.size - 1):
            sends, receives, homes = [], [], []
            for order, parts in circuits:
                at = order.index(self.group_rank)
                leaving = at - step - (merge is not None)
                homes.append(parts[(leaving - 1) % self.size])
                sends.append((order[(at + 1) % self.size], parts[leaving % self.size]))
                receives.append((order[at - 1], scratch(homes[-1].size) if merge else homes[-1]))
            self._messages.swap(sends, receives, transfer)
            if merge:
                for home, (_, arrived) in zip(homes, receives, strict=True):
                    merging.merge(merge, home, [arrived, home])
