"""Chooses the transport for each transfer. A new transport is added here, and nowhere else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nkern.arrays.devices import DeviceArray
from nkern.comm.transports.device import CudaAware, DeviceMemory, Staged
from nkern.comm.transports.hierarchical import Hierarchical
from nkern.comm.transports.mpi_collectives import MpiCollectives
from nkern.comm.transports.mpi_messages import MpiMessages
from nkern.comm.transports.patterns import Exchange, Pattern
from nkern.comm.transports.ring import Ring
from nkern.comm.transports.transfer import Transfer, Transport, deliver
from nkern.infer.dtypes import Array

if TYPE_CHECKING:
    from nkern.comm.transports.shared_memory import ShmChannel

# "nccl" asks for the vendor's collectives, which for host memory are MPI's.
HINTS = ("auto", "direct", "ring", "mpi", "nccl")


class Algorithm(NamedTuple):
    """All that the choice of a transport depends on, besides the members.

    Attributes:
        hint: one of `HINTS`.
        offsets: where the rings start, for the hint "ring".
        device: None if the arrays are on the host.
    """

    hint: str = "auto"
    offsets: tuple[int, ...] = ()
    device: DeviceMemory | None = None

    def terms(self) -> dict[str, str]:
        """Return how it differs from the default. The members compare that, so that all choose alike."""
        terms = {}
        if self.device is not None:
            terms["memory"] = str(self.device)
        if self.hint != "auto":
            terms["hint"] = self.hint
        if self.offsets:
            terms["subdiv_offsets"] = str(list(self.offsets))
        return terms


DEFAULT_ALGORITHM = Algorithm()


class Transports:
    """The transports of some members. Each is set up by the first transfer that needs it."""

    def __init__(self, ranks: Sequence[int], group_rank: int, machine_of: Mapping[int, int]) -> None:
        self._messages = MpiMessages(ranks, group_rank)
        self._collectives = MpiCollectives(ranks, group_rank)
        by_machine: dict[int, list[int]] = {}
        for member, rank in enumerate(ranks):
            by_machine.setdefault(machine_of[rank], []).append(member)
        neighbours = by_machine[machine_of[ranks[group_rank]]]
        self._default = self._default_for(list(by_machine.values()), neighbours)

    @property
    def shm_channel(self) -> "ShmChannel | None":
        """The shared memory of all the members, once they have some."""
        return self._default.shm_channel if type(self._default) is _SharedMemoryIfPossible else None

    def for_host(self, algorithm: Algorithm) -> Transport[Array]:
        """Return the transport for bytes in the host's memory."""
        if algorithm.hint == "auto" or self._messages.size == 1:
            return self._default
        if algorithm.hint == "direct":
            return self._messages
        if algorithm.hint == "ring":
            return Ring(self._messages, algorithm.offsets)
        return self._collectives

    def for_device(self, algorithm: Algorithm) -> Transport[DeviceArray]:
        """Return the transport for arrays on GPUs."""
        messages = self._messages
        is_readable = algorithm.device is not None and algorithm.device.is_readable_by_mpi
        if is_readable and algorithm.hint != "ring" and messages.size > 1:
            return CudaAware(messages)
        return Staged(self.for_host(algorithm), messages.group_rank)

    def _default_for(self, machines: list[list[int]], neighbours: list[int]) -> Transport[Array]:
        """`machines` has the group ranks on each machine, and `neighbours` is this member's entry."""
        ranks, group_rank = self._messages.ranks, self._messages.group_rank
        within: Transport[Array] = Local()
        if len(neighbours) > 1:
            neighbour_ranks = [ranks[member] for member in neighbours]
            within = _SharedMemoryIfPossible(MpiMessages(neighbour_ranks, neighbours.index(group_rank)))
        if len(machines) == 1:
            return within
        # Between two machines, the library has no algorithm that beats a message each way.
        is_pair = len(machines) == 2
        if len(machines) == len(ranks):
            return self._messages if is_pair else self._collectives
        leaders = [ranks[members[0]] for members in machines]
        machine = machines.index(neighbours)
        between = MpiMessages(leaders, machine) if is_pair else MpiCollectives(leaders, machine)
        return Hierarchical(machines, group_rank, within, between, self._messages)


class Local(Transport[Array]):
    """That of a group that has one member. It copies the source to the target."""

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        if not isinstance(pattern, Exchange):
            deliver(source, target)
            return
        for (_, sent), (_, received) in zip(pattern.sends, pattern.receives, strict=True):
            deliver(sent.within(source), received.within(target))


class _SharedMemoryIfPossible(Transport[Array]):
    """Opens shared memory among one machine's members at its first transfer, and uses messages if there is none."""

    def __init__(self, messages: MpiMessages) -> None:
        self.shm_channel: ShmChannel | None = None
        self._messages = messages
        self._chosen: Transport[Array] | None = None

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        if self._chosen is None:
            # This import loads the compiler.
            from nkern.comm.transports.shared_memory import ShmChannel

            # The messages that set it up do not count as the transfer's.
            self.shm_channel = ShmChannel.open(self._messages, replace(transfer, transports=set()))
            self._chosen = self.shm_channel or self._messages
        self._chosen.run(pattern, source, target, transfer)
