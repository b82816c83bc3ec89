"""What all the collectives of one list of ranks have in common: a leader, and their transports."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nkern.comm.errors import Failure
from nkern.comm.matching.keys import digest
from nkern.comm.transports.selection import Transports

if TYPE_CHECKING:
    from nkern.comm.transports.shared_memory import ShmChannel


class Channel:
    """Some ranks, this one among them. The first is the leader, which hears arrivals and orders the transfers.

    A transfer that is given up leaves its transports in an unknown state. So it ends their epoch: the transfers
    that were ordered in that epoch fail, and the next ones set up new transports.

    Attributes:
        failure: what ended the last epoch.
        moved_at: when a transfer last advanced.
        shm_channel: the members' shared memory, while calls may take the fast path through it.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, machine_of: Sequence[int]) -> None:
        self.ranks = ranks
        self.leader = ranks[0]
        self.group_rank = ranks.index(rank)
        self.id = digest(str(ranks))
        self.epoch = 0
        self.failure: Failure | None = None
        self.moved_at = time.monotonic()
        self.transports = Transports(ranks, self.group_rank, machine_of)
        self.shm_channel: ShmChannel | None = None
        self._machine_of = machine_of
        self._pending: dict[int, int] = {}

    def count_pending(self, key_id: int, change: int) -> None:
        """Count an unsettled instance in or out. While one is in, no member takes the fast path for its key."""
        count = self._pending.pop(key_id, 0) + change
        if count:
            self._pending[key_id] = count
        if shm_channel := self.shm_channel:
            shm_channel.count_pending(key_id, change)

    def open_fast_path(self) -> None:
        """Let calls go straight to the members' shared memory, if they have some."""
        if self.shm_channel:
            return
        if shm_channel := self.transports.shm_channel:
            for key_id, count in self._pending.items():
                shm_channel.count_pending(key_id, count)
            self.shm_channel = shm_channel

    def close_fast_path(self) -> None:
        """Make the shared memory decline every call, even one that already holds its program."""
        self.shm_channel = None
        if shm_channel := self.transports.shm_channel:
            shm_channel.close()

    def end_epoch(self, epoch: int, failure: Failure) -> None:
        """Retire the transports of an epoch, unless that has been done."""
        if epoch >= self.epoch:
            self.close_fast_path()
            # A thread that is moving data reads these without the lock, so their order matters.
            self.failure = failure
            self.epoch = epoch + 1
            self.transports = Transports(self.ranks, self.group_rank, self._machine_of)
