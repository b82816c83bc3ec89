"""One call of a collective on this rank, and the channel in which the calls among the same ranks queue."""

import collections
import enum
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nkern.arrays.devices import AnyArray, CupyArray, Stream
from nkern.comm import launcher
from nkern.comm.errors import Failure
from nkern.comm.matching.keys import digest
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, Gathered, Operation
from nkern.comm.transports.selection import Transports
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line

if TYPE_CHECKING:
    from nkern.comm.transports.shared_memory import ShmChannel

# The fingerprint of a call on plain arrays. It stays 0, since no member has another.
NO_FINGERPRINT = [0]


class Stage(enum.Enum):
    """How far an instance has come. One that has failed still goes through the first two, to keep its turn."""

    HELD = enum.auto()
    ANNOUNCED = enum.auto()
    AGREED = enum.auto()


class Dependency(NamedTuple):
    """Something that an instance waits for before it is announced, in words too, and the other ranks that it needs.

    An instance's dependencies are asked in order, so the last may act when it is met.
    """

    is_met: Callable[["Instance"], bool]
    text: str
    ranks: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Instance:
    """A running collective.

    Attributes:
        key: its whole name, such as `"grads" in group 7`. Instances of one key match first in, first out.
        out: the caller's array for the result.
        stream: for arrays on a GPU, the caller's stream.
        fingerprint: holds a number that must be equal on the members that have one, or 0. Then it holds theirs.
        is_local: whether it only waits for its group to form.
        ticket: its number on this rank.
        withdrawal: what this rank has asked the leader to fail it with, at `withdrawn_at`.
        is_seen: whether the user has had its outcome.
        listeners: what to call, under the engine's lock, when it ends.
        since: when its timeout began to count.
        missing: the members that had not arrived when the watchdog last looked, at `looked_at`.
    """

    members: Membership
    key: str
    key_id: int
    operation: Operation
    source: AnyArray
    out: AnyArray | None
    line: str
    timeout: float
    has_default_timeout: bool
    dependencies: list[Dependency] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    stream: Stream | None = None
    fingerprint: list[int] = field(default_factory=lambda: [0])
    is_local: bool = False

    # Its matching.
    ticket: int = -1
    stage: Stage = Stage.HELD
    channel: "Channel | None" = None
    withdrawal: Failure | None = None
    withdrawn_at: float = 0.0
    gathered: Gathered | None = None
    epoch: int = 0
    order: int = 0

    # Its outcome.
    is_done: bool = False
    is_seen: bool = False
    failure: Failure | None = None
    result: Array | CupyArray = None
    transports: str = ""
    listeners: list[Callable[["Instance"], None]] = field(default_factory=list)

    # The watchdog's.
    since: float = 0.0
    looked_at: float = -math.inf
    warnings: int = 0
    missing: list[int] = field(default_factory=list)

    @classmethod
    def without_arrays(
        cls, members: Membership, key: str, key_id: int, operation: Operation, timeout: float | None = None
    ) -> "Instance":
        """Return one at the user's current line that moves no data."""
        seconds = timeout or launcher.default_timeout()
        return cls(members, key, key_id, operation, EMPTY, None, user_line(), seconds, not timeout)

    @property
    def name(self) -> str:
        """The operation and the key."""
        return f"{self.operation.name} {self.key}"

    @property
    def located(self) -> str:
        """The name and the user's line."""
        return f"{self.name} at {self.line}"

    def host_arrays(self) -> tuple[Array, Array | None]:
        """Return the source, contiguous and in this machine's byte order, and `out`.

        Call it only once the dependencies are met, since until then the source may change.
        """
        dtype = self.source.dtype
        self.source = np.asarray(self.source, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
        return self.source, self.out  # type: ignore[return-value]

    def finish(self, result: Array | CupyArray = None, failure: Failure | None = None) -> None:
        """Settle the outcome. From now on nothing of ours writes to the caller's arrays."""
        if self.is_done:
            return
        self.result = result
        self.failure = failure
        while self.listeners:
            self.listeners.pop(0)(self)
        self.source = EMPTY
        self.out = None
        self.dependencies = []
        self.is_done = True

    def outcome(self) -> Array:
        """Return the result, which is CuPy's if the source was, or raise the error."""
        self.is_seen = True
        if self.failure:
            raise self.failure.error()
        return self.result


class Channel:
    """Some ranks, this one among them. The first is the leader, which hears arrivals and orders the transfers.

    A transfer that is given up leaves its transports in an unknown state. So it ends their epoch: the transfers
    that were ordered in that epoch fail, and the next ones set up new transports.

    Attributes:
        announced: by key, the instances that await the leader's verdict, oldest first.
        agreed: the instances that have had it, in the order in which every member moves them.
        moving: held by the one thread that is working through those.
        has_worker: whether a background thread has been started for that.
        failure: what ended the last epoch.
        moved_at: when a transfer last advanced.
        shm_channel: the members' shared memory, while calls may take the fast path through it.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, machine_of: Mapping[int, int]) -> None:
        self.ranks = ranks
        self.leader = ranks[0]
        self.group_rank = ranks.index(rank)
        self.id = digest(str(ranks))
        self.announced: dict[str, collections.deque[Instance]] = {}
        self.agreed: collections.deque[Instance] = collections.deque()
        self.moving = threading.Lock()
        self.has_worker = False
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
