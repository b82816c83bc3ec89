"""Transfers around rings, in which each member talks to one neighbour at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from nkern.arrays import memory
from nkern.comm.transports import merging
from nkern.comm.transports.mpi_messages import MpiMessages
from nkern.comm.transports.patterns import Broadcast, Exchange, Gather, Pattern, Reduce, bytes_of, cuts_of, spans
from nkern.comm.transports.transfer import Transfer, Transport, deliver, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

# One ring each way.
_DEFAULT_OFFSETS = (0, -1)

# The group ranks in order around one ring, and the bytes that belong to each position.
_Circuit = tuple[list[int], list[Array]]


class Ring(Transport[Array]):
    """Carries any pattern. An all-reduce is shared out among one ring for each of `offsets`.

    The ring for offset k starts at member k and counts up. For -k it starts at member `size - k` and counts down.
    """

    def __init__(self, messages: MpiMessages, offsets: Sequence[int]) -> None:
        self._messages = messages
        self._group_rank = messages.group_rank
        self._size = messages.size
        self._offsets = offsets or _DEFAULT_OFFSETS

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        match pattern:
            case Reduce():
                self._reduce(pattern, source, target, transfer)
            case Exchange():
                self._exchange(pattern, source, target, transfer)
            case Gather():
                self._gather(pattern, source, target, transfer)
            case Broadcast():
                sizes = [pattern.nbytes if member == pattern.root else 0 for member in range(self._size)]
                self._gather(Gather(cuts_of(sizes)), source, target, transfer)

    def _circuit(self, offset: int, parts: Iterable[Array]) -> _Circuit:
        direction = 1 if offset >= 0 else -1
        members = [(offset + direction * position) % self._size for position in range(self._size)]
        return members, [bytes_of(part) for part in parts]

    def _exchange(self, pattern: Exchange, source: Array, target: Array, transfer: Transfer) -> None:
        for distance in range(self._size):
            ahead = (self._group_rank + distance) % self._size
            behind = (self._group_rank - distance) % self._size
            sends = [(peer, block) for peer, block in pattern.sends if peer == ahead]
            receives = [(peer, block) for peer, block in pattern.receives if peer == behind]
            self._messages.run(Exchange(sends, receives, pattern.scale), source, target, transfer)

    def _gather(self, pattern: Gather, source: Array, target: Array, transfer: Transfer) -> None:
        parts = [block.within(target) for block in spans(pattern.cuts)]
        own = parts[self._group_rank]
        deliver(source[: own.size], own)
        self._pass_around([self._circuit(0, parts)], None, transfer)

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        # The members work on a copy, which is wide so that half types are rounded only once.
        wide = dtypes.widened(pattern.dtype)
        total = memory.copy(source.view(pattern.dtype), wide)
        transfer = replace(transfer, is_borrowed=False)
        undivided = pattern._replace(dtype=wide, divisor=1)
        if pattern.cuts:
            parts = np.split(total, [cut // pattern.dtype.itemsize for cut in pattern.cuts[1:-1]])
            self._pass_around([self._circuit(0, parts)], undivided, transfer)
            total = parts[self._group_rank]
        else:
            shares = np.array_split(total, len(self._offsets))
            circuits = [
                self._circuit(offset, np.array_split(share, self._size))
                for offset, share in zip(self._offsets, shares, strict=True)
            ]
            self._pass_around(circuits, undivided, transfer)
            self._pass_around(circuits, None, transfer)
        # A merge of one piece only divides it.
        merging.merge(pattern._replace(dtype=wide), total, [total])
        with np.errstate(all="ignore"):
            target.view(pattern.dtype)[...] = total

    def _pass_around(self, circuits: Sequence[_Circuit], merge: Reduce | None, transfer: Transfer) -> None:
        """Either merge each part on its way to its owner, or take each from its owner to everyone."""
        # A part that is being merged starts just past its owner, so that it ends there.
        lag = 0 if merge is None else 1
        for step in range(self._size - 1):
            sends, receives, arriving_parts = [], [], []
            for members, parts in circuits:
                position = members.index(self._group_rank)
                leaving = parts[(position - step - lag) % self._size]
                arriving = parts[(position - step - lag - 1) % self._size]
                sends.append((members[(position + 1) % self._size], leaving))
                receives.append((members[position - 1], scratch(arriving.size) if merge else arriving))
                arriving_parts.append(arriving)
            self._messages.send_receive(sends, receives, transfer)
            if merge:
                for part, (_, received) in zip(arriving_parts, receives, strict=True):
                    merging.merge(merge, part, [received, part])
