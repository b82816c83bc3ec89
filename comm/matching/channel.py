"""What all the collectives of one list of ranks have in common: their order, and their transports."""

import collections
import threading
import time
from typing import TYPE_CHECKING

from nkern.comm.errors import Failure
from nkern.comm.matching.keys import digest
from nkern.comm.transports.selection import Route

if TYPE_CHECKING:
    from nkern.comm.matching.instance import Instance
    from nkern.comm.transports.shared_memory import ShmChannel


class Channel:
    """Some ranks, this one among them. The first is the leader, which hears arrivals and orders the transfers.

    A transfer that is given up leaves its transports in an unknown state. So it ends their epoch: the transfers
    that were ordered in that epoch fail, and the next ones set up new transports.

    Attributes:
        announced: for each key, the instances that await the leader's verdict, oldest first.
        queue: the agreed instances, in the order in which every member moves them.
        mover: held by the one thread that is working through the queue.
        failure: what ended the last epoch.
        moved_at: when a transfer last advanced.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, machine_of: list[int]) -> None:
        self.ranks, self.group_rank, self.id = ranks, ranks.index(rank), digest(str(ranks))
        self.announced: dict[str, collections.deque[Instance]] = {}
        self.queue: collections.deque[Instance] = collections.deque()
        self.mover, self.has_worker = threading.Lock(), False
        self.epoch, self.moved_at = 0, time.monotonic()
        self.failure: Failure | None = None
        self._machine_of, self._marks = machine_of, dict[int, int]()
        self.route = Route(ranks, self.group_rank, machine_of)
        self.express_lane: ShmChannel | None = None

    def mark(self, word: int, change: int) -> None:
        """Count an unsettled instance in or out. While one is in, no member sends its key by the express."""
        if count := self._marks.pop(word, 0) + change:
            self._marks[word] = count
        if lane := self.express_lane:
            lane.marks[word % len(lane.marks)] += change

    def open_express(self) -> None:
        """Let calls go straight to the route's lane, if it has one."""
        if not self.express_lane and (lane := self.route.lane):
            for word, count in self._marks.items():
                lane.marks[word % len(lane.marks)] += count
            self.express_lane = lane

    def end_epoch(self, epoch: int, failure: Failure) -> None:
        """Retire the transports of an epoch, unless that has been done."""
        if epoch >= self.epoch:
            self.close_express()
            self.failure, self.epoch = failure, epoch + 1
            self.route = Route(self.ranks, self.group_rank, self._machine_of)

    def close_express(self) -> None:
        """Make every program of the lane decline."""
        self.express_lane = None
        if lane := self.route.lane:
            lane.close()
