"""Chooses the transports for a transfer: one stage inside each machine, and one between machines."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.comm.transports.mpi_collectives import Library
from nkern.comm.transports.mpi_messages import Messages
from nkern.comm.transports.patterns import Broadcast, Exchange, Gather, Pattern, Reduce, bytes_of, cuts_of, spans
from nkern.comm.transports.ring import Ring
from nkern.comm.transports.transfer import Transfer, deliver, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

if TYPE_CHECKING:
    from nkern.comm.transports.shared_memory import ShmChannel

# "nccl" asks for the vendor's collectives, which for host memory are MPI's.
HINTS = ("auto", "direct", "ring", "mpi", "nccl")


class Algorithm(NamedTuple):
    """One of `HINTS`, and the offsets of a ring."""

    hint: str = "auto"
    offsets: tuple[int, ...] = ()


class Route:
    """The transports of some members. Each is set up by the first transfer that needs it.

    The first member on each machine is its head, and speaks for it.

    Attributes:
        lane: the shared memory of all the members, once they have some.
    """

    def __init__(self, ranks: Sequence[int], group_rank: int, machine_of: Sequence[int]) -> None:
        machines: dict[int, list[int]] = {}
        for other, rank in enumerate(ranks):
            machines.setdefault(machine_of[rank], []).append(other)
        self._machines, self._neighbours = list(machines.values()), machines[machine_of[ranks[group_rank]]]
        self._seat, self._machine = group_rank, self._machines.index(self._neighbours)
        self._messages, self._library = Messages(ranks, group_rank), Library(ranks, group_rank)
        self._near = Messages([ranks[other] for other in self._neighbours], self._neighbours.index(group_rank))
        self._is_flat = len(self._machines) == len(ranks)
        heads = [ranks[group_ranks[0]] for group_ranks in self._machines]
        # Between two, the library has no algorithm to offer that beats a message each way.
        between = Messages if len(heads) == 2 else Library
        self._heads = self._library if self._is_flat and between is Library else between(heads, self._machine)
        self._inside: ShmChannel | Messages | None = None
        self.lane: ShmChannel | None = None

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer, algorithm: Algorithm) -> None:
        """Carry out a pattern on arrays of bytes."""
        if self._messages.size == 1:
            _run_alone(pattern, source, target)
        elif algorithm.hint == "direct":
            self._messages.run(pattern, source, target, transfer)
        elif algorithm.hint == "ring":
            Ring(self._messages, algorithm.offsets).run(pattern, source, target, transfer)
        elif algorithm.hint != "auto":
            self._library.run(pattern, source, target, transfer)
        elif self._is_flat:
            self._heads.run(pattern, source, target, transfer)
        elif len(self._machines) == 1:
            self._within(pattern, source, target, transfer)
        elif isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, transfer)
        elif isinstance(pattern, Gather):
            self._gather(pattern, source, target, transfer)
        elif isinstance(pattern, Broadcast):
            self._broadcast(pattern, source, target, transfer)
        else:
            self._exchange(pattern, source, target, transfer)

    def _within(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        if self._near.size == 1:
            _run_alone(pattern, source, target)
            return
        if self._inside is None:
            from nkern.comm.transports.shared_memory import ShmChannel

            lane = ShmChannel.open(self._near, replace(transfer, transports=set()))
            self._inside, self.lane = lane or self._near, lane if len(self._machines) == 1 else None
        self._inside.run(pattern, source, target, transfer)

    def _spread(self, data: Array, transfer: Transfer) -> None:
        """Give the head's bytes to the rest of its machine."""
        self._within(Broadcast(data.size, 0), data, data, transfer)

    def _broadcast(self, pattern: Broadcast, source: Array, target: Array, transfer: Transfer) -> None:
        origin = next(machine for machine, group_ranks in enumerate(self._machines) if pattern.root in group_ranks)
        if origin == self._machine:
            self._within(Broadcast(pattern.nbytes, self._neighbours.index(pattern.root or 0)), source, target, transfer)
        if self._near.group_rank == 0:
            self._heads.run(Broadcast(pattern.nbytes, origin), target, target, transfer)
        if origin != self._machine:
            self._spread(target, transfer)

    def _gather(self, pattern: Gather, source: Array, target: Array, transfer: Transfer) -> None:
        parts, order = spans(pattern.cuts), [group_rank for group_ranks in self._machines for group_rank in group_ranks]
        joined = target if order == sorted(order) else scratch(target.size)
        totals = cuts_of(sum(parts[group_rank].nbytes for group_rank in group_ranks) for group_ranks in self._machines)
        ours = spans(totals)[self._machine].within(joined)
        self._within(
            Gather(cuts_of(parts[group_rank].nbytes for group_rank in self._neighbours)), source, ours, transfer
        )
        if self._near.group_rank == 0:
            self._heads.run(Gather(totals), ours, joined, transfer)
        self._spread(joined, transfer)
        for group_rank, block in zip(
            order, spans(cuts_of(parts[group_rank].nbytes for group_rank in order)), strict=True
        ):
            deliver(block.within(joined), parts[group_rank].within(target))

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        # Half types are rounded only once, at the end.
        wide = dtypes.widened(pattern.dtype)
        growth = wide.itemsize // pattern.dtype.itemsize
        source = bytes_of(memory.copy(source.view(pattern.dtype), wide)) if growth > 1 else source
        stage = pattern._replace(dtype=wide, nbytes=source.size, cuts=None)
        subtotal = source if self._near.size == 1 else scratch(source.size)
        self._within(stage._replace(divisor=1), source, subtotal, transfer)
        # The heads share out the result if each machine's parts lie together.
        start, stop, cuts = 0, source.size, tuple(cut * growth for cut in pattern.cuts or ())
        if cuts and all(group_ranks[-1] - group_ranks[0] < len(group_ranks) for group_ranks in self._machines):
            stage = stage._replace(cuts=(0, *(cuts[group_ranks[-1] + 1] for group_ranks in self._machines)))
            start, stop = cuts[self._neighbours[0]], cuts[self._neighbours[-1] + 1]
        total = scratch(stop - start) if cuts or growth > 1 else target
        if self._near.group_rank == 0:
            self._heads.run(
                stage, subtotal, total, transfer if total is target else replace(transfer, is_borrowed=False)
            )
        self._spread(total, transfer)
        if total is not target:
            mine = total[cuts[self._seat] - start : cuts[self._seat + 1] - start] if cuts else total
            with np.errstate(all="ignore"):
                target.view(pattern.dtype)[...] = mine.view(wide)

    def _exchange(self, pattern: Exchange, source: Array, target: Array, transfer: Transfer) -> None:
        """Each byte has to cross to its machine once anyway, so it goes straight there."""
        near = {group_rank: position for position, group_rank in enumerate(self._neighbours)}
        sends, receives = (
            [(near[group_rank], x) for group_rank, x in blocks if group_rank in near] for blocks in pattern[:2]
        )
        self._within(pattern._replace(sends=sends, receives=receives), source, target, transfer)
        sends, receives = (
            [(group_rank, x) for group_rank, x in blocks if group_rank not in near] for blocks in pattern[:2]
        )
        self._messages.run(Exchange(sends, receives, pattern.scale), source, target, transfer)


def _run_alone(pattern: Pattern, source: Array, target: Array) -> None:
    """Carry out a pattern that has one member."""
    if not isinstance(pattern, Exchange):
        deliver(source, target)
        return
    for (_, sent), (_, received) in zip(pattern.sends, pattern.receives, strict=True):
        deliver(sent.within(source), received.within(target))
