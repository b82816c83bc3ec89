"""One call of a collective on this rank, from its start until every member is done with it."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nkern.comm.errors import Failure
from nkern.comm.matching.channel import Channel
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, Gathered, Operation
from nkern.infer.dtypes import Array

# The fingerprint of a call on plain arrays. It stays 0, since no member has another.
NO_FINGERPRINT = [0]


class Stage(enum.Enum):
    """How far an instance has come. One that has failed still goes through the first two, to keep its turn."""

    HELD = enum.auto()
    ANNOUNCED = enum.auto()
    AGREED = enum.auto()


class Gate(NamedTuple):
    """Something that an instance waits for before it is announced, and the ranks that it depends on."""

    is_open: Callable[["Instance"], bool]
    text: str
    ranks: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Instance:
    """A running collective.

    Attributes:
        key: its whole name, such as `"grads" in group 7`. Instances of one key match first in, first out.
        word: the number by which the express knows that key.
        out: the caller's array for the result.
        stream: for arrays on a GPU, the caller's stream.
        fingerprint: holds that of the tensor that it moves, or 0 for none, and then the one that the members have.
        is_patient: whether its timeout is the default.
        is_local: whether it only waits for its group to form.
        is_seen: whether the user has had its outcome.
        since: when its timeout began to count.
        missing: the members that had not arrived when the watchdog last `looked`.
        quitting: why, and since when, this rank has been asking the leader to fail it.
    """

    members: Membership
    key: str
    word: int
    operation: Operation
    source: Array
    out: Array | None
    line: str
    timeout: float
    is_patient: bool
    gates: list[Gate] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    stream: Any = None
    fingerprint: list[int] = field(default_factory=lambda: [0])
    ticket: int = -1
    stage: Stage = Stage.HELD
    channel: Channel | None = None
    gathered: Gathered | None = None
    epoch: int = 0
    order: int = 0
    is_done: bool = False
    is_seen: bool = False
    is_local: bool = False
    failure: Failure | None = None
    result: Any = None
    transports: str = ""
    listeners: list[Callable[["Instance"], None]] = field(default_factory=list)
    since: float = 0.0
    looked: float = -math.inf
    warnings: int = 0
    missing: list[int] = field(default_factory=list)
    quitting: tuple[Failure, float] | None = None

    @property
    def name(self) -> str:
        """The operation and the key."""
        return f"{self.operation.name} {self.key}"

    @property
    def located(self) -> str:
        """The name and the user's line."""
        return f"{self.name} at {self.line}"

    def read(self) -> Array:
        """Return the source, contiguous and in this machine's byte order. Until its gates open it may yet change."""
        if self.stream is not None:
            return self.source
        dtype = self.source.dtype
        self.source = np.asarray(self.source, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
        return self.source

    def finish(self, result: Any = None, failure: Failure | None = None) -> None:
        """Settle the outcome. From now on nothing of ours writes to the caller's arrays."""
        if self.is_done:
            return
        self.result, self.failure = result, failure
        while self.listeners:
            self.listeners.pop(0)(self)
        self.source, self.out, self.gates, self.is_done = EMPTY, None, [], True

    def outcome(self) -> Any:
        """Return the result, or raise the error."""
        self.is_seen = True
        if self.failure:
            raise self.failure.error()
        return self.result
