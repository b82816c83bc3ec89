"""Transfers in two levels: within each machine, and between machines. The first member on a machine is its leader."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nkern.arrays import memory
from nkern.comm.transports.patterns import Broadcast, Exchange, Gather, Pattern, Reduce, bytes_of, cuts_of, spans
from nkern.comm.transports.transfer import Transfer, Transport, deliver, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array


class Hierarchical(Transport[Array]):
    """Carries any pattern by three other transports.

    Args:
        machines: the group ranks on each machine.
        within: among the members on this machine.
        between: among the machines' leaders.
        direct: among all the members.
    """

    def __init__(
        self,
        machines: Sequence[Sequence[int]],
        group_rank: int,
        within: Transport[Array],
        between: Transport[Array],
        direct: Transport[Array],
    ) -> None:
        self._machines = machines
        self._group_rank = group_rank
        self._within = within
        self._between = between
        self._direct = direct
        self._machine = self._machine_of(group_rank)
        self._neighbours = machines[self._machine]
        self._is_leader = self._neighbours[0] == group_rank

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        match pattern:
            case Reduce():
                self._reduce(pattern, source, target, transfer)
            case Gather():
                self._gather(pattern, source, target, transfer)
            case Broadcast():
                self._broadcast(pattern, source, target, transfer)
            case Exchange():
                self._exchange(pattern, source, target, transfer)

    def _machine_of(self, member: int) -> int:
        return next(machine for machine, members in enumerate(self._machines) if member in members)

    def _spread(self, data: Array, transfer: Transfer) -> None:
        """Give the leader's bytes to the rest of its machine."""
        self._within.run(Broadcast(data.size, 0), data, data, transfer)

    def _broadcast(self, pattern: Broadcast, source: Array, target: Array, transfer: Transfer) -> None:
        assert pattern.root is not None
        origin = self._machine_of(pattern.root)
        if origin == self._machine:
            local_root = self._neighbours.index(pattern.root)
            self._within.run(Broadcast(pattern.nbytes, local_root), source, target, transfer)
        if self._is_leader:
            self._between.run(Broadcast(pattern.nbytes, origin), target, target, transfer)
        if origin != self._machine:
            self._spread(target, transfer)

    def _gather(self, pattern: Gather, source: Array, target: Array, transfer: Transfer) -> None:
        parts = spans(pattern.cuts)

        def sizes(members: Sequence[int]) -> list[int]:
            return [parts[member].nbytes for member in members]

        # The parts arrive machine by machine, which need not be the order of group rank.
        order = [member for members in self._machines for member in members]
        joined = target if order == sorted(order) else scratch(target.size)
        machine_cuts = cuts_of(sum(sizes(members)) for members in self._machines)
        ours = spans(machine_cuts)[self._machine].within(joined)
        self._within.run(Gather(cuts_of(sizes(self._neighbours))), source, ours, transfer)
        if self._is_leader:
            self._between.run(Gather(machine_cuts), ours, joined, transfer)
        self._spread(joined, transfer)
        for member, block in zip(order, spans(cuts_of(sizes(order))), strict=True):
            deliver(block.within(joined), parts[member].within(target))

    def _reduce(self, pattern: Reduce, source: Array, target: Array, transfer: Transfer) -> None:
        # Half types are widened, so that they are rounded only once, at the end.
        wide = dtypes.widened(pattern.dtype)
        growth = wide.itemsize // pattern.dtype.itemsize
        if growth > 1:
            source = bytes_of(memory.copy(source.view(pattern.dtype), wide))
        cuts = tuple(cut * growth for cut in pattern.cuts or ())
        stage = pattern._replace(dtype=wide, nbytes=source.size, cuts=None)

        subtotal = source if len(self._neighbours) == 1 else scratch(source.size)
        self._within.run(stage._replace(divisor=1), source, subtotal, transfer)

        # If each machine's members are consecutive, its leader needs only their range of the result.
        start, stop = 0, source.size
        if cuts and all(members[-1] - members[0] < len(members) for members in self._machines):
            stage = stage._replace(cuts=(0, *(cuts[members[-1] + 1] for members in self._machines)))
            start, stop = cuts[self._neighbours[0]], cuts[self._neighbours[-1] + 1]
        total = scratch(stop - start) if cuts or growth > 1 else target
        if self._is_leader:
            own_transfer = transfer if total is target else replace(transfer, is_borrowed=False)
            self._between.run(stage, subtotal, total, own_transfer)
        self._spread(total, transfer)

        if total is target:
            return
        if cuts:
            total = total[cuts[self._group_rank] - start : cuts[self._group_rank + 1] - start]
        with np.errstate(all="ignore"):
            target.view(pattern.dtype)[...] = total.view(wide)

    def _exchange(self, pattern: Exchange, source: Array, target: Array, transfer: Transfer) -> None:
        """Each byte has to cross to its machine once anyway, so it goes straight there."""
        local_ranks = {member: local_rank for local_rank, member in enumerate(self._neighbours)}
        near = pattern._replace(
            sends=[(local_ranks[peer], block) for peer, block in pattern.sends if peer in local_ranks],
            receives=[(local_ranks[peer], block) for peer, block in pattern.receives if peer in local_ranks],
        )
        far = Exchange(
            sends=[(peer, block) for peer, block in pattern.sends if peer not in local_ranks],
            receives=[(peer, block) for peer, block in pattern.receives if peer not in local_ranks],
            scale=pattern.scale,
        )
        self._within.run(near, source, target, transfer)
        self._direct.run(far, source, target, transfer)
