"""One call of a collective on this rank, from its start until every member is done with it."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nkern.arrays.devices import AnyArray, CupyArray, DeviceArray, Stream
from nkern.comm import launcher
from nkern.comm.errors import Failure
from nkern.comm.matching.channel import Channel
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, Gathered, Operation
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line

# The fingerprint of a call on plain arrays. It stays 0, since no member has another.
NO_FINGERPRINT = [0]


class Stage(enum.Enum):
    """How far an instance has come. One that has failed still goes through the first two, to keep its turn."""

    HELD = enum.auto()
    ANNOUNCED = enum.auto()
    AGREED = enum.auto()


class Dependency(NamedTuple):
    """Something that an instance waits for before it is announced, in words too, and the other ranks that it needs."""

    is_met: Callable[["Instance"], bool]
    text: str
    ranks: tuple[int, ...] = ()


class Withdrawing(NamedTuple):
    """Why, and since when, this rank has been asking the leader to fail an instance."""

    failure: Failure
    since: float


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
    channel: Channel | None = None
    withdrawing: Withdrawing | None = None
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

    def is_ready(self) -> bool:
        """Return whether its dependencies are met. They are asked in order, and the last may act when it is."""
        return not self.dependencies or all(each.is_met(self) for each in self.dependencies)

    def host_arrays(self) -> tuple[Array, Array | None]:
        """Return the source, contiguous and in this machine's byte order, and `out`.

        Call it only once the dependencies are met, since until then the source may change.
        """
        source, out = self.source, self.out
        assert not isinstance(source, DeviceArray) and not isinstance(out, DeviceArray)
        dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
        self.source = source = np.asarray(source, dtype, order="C")
        return source, out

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
