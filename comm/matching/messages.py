"""The control messages by which ranks form groups, agree on collectives and ask about each other. They travel as JSON.

A ticket is the number that a rank gives to one of its own instances. A message that has a failure has it last.
"""

import collections
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np

from nkern.comm.endpoint import Endpoint, Request, pause
from nkern.comm.errors import Failure

# Transfers use the tags from 1 up.
_TAG = 0
# MPI may take several probes to show what has arrived.
THOROUGH_PROBES = 16
# After this many seconds without a probe, a rank reads thoroughly.
_AWAY = 0.25
# A rank that is busy reading lets this many of its sends go untested.
_UNTESTED_SENDS = 16

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class Claim(NamedTuple):
    """To every rank: the sender joins a group that was given no ranks."""

    group: str
    attempt: int | None
    size: int
    line: str


class Arrival(NamedTuple):
    """To the leader: a member has come to a collective, or has failed to make it.

    Attributes:
        terms: what must be the same on every member.
        detail: what the others need to know about this one, or None.
    """

    channel: int
    key: str
    group_rank: int
    size: int
    ticket: int
    terms: dict[str, str]
    detail: object
    line: str
    fingerprint: int
    failure: Failure | None


class Withdrawal(NamedTuple):
    """To the leader: a member asks for its collective to fail, unless it has had its verdict."""

    ticket: int
    failure: Failure


class Failed(NamedTuple):
    """From the leader: a collective has failed before every member arrived. Its verdict is still to come."""

    ticket: int
    failure: Failure


class FailedBeforeForming(NamedTuple):
    """To a group's claimants, while it has no leader: the sender has given up the call of a key that has this turn."""

    group: str
    key: str
    turn: int
    failure: Failure


class Verdict(NamedTuple):
    """From the leader, once every member has arrived: whether the oldest instance of a key goes ahead.

    Attributes:
        order: a number that no other transfer has.
        details, lines: each member's. Both are empty if no member has a detail.
    """

    channel: int
    key: str
    epoch: int
    order: int
    details: Sequence[object]
    lines: Sequence[str]
    fingerprint: int
    failure: Failure | None


class Abort(NamedTuple):
    """To every member: the transfers that were ordered in an epoch are given up."""

    channel: int
    epoch: int
    failure: Failure


class Deadlocked(NamedTuple):
    """To a rank whose wait is part of a cycle that the sender has found."""

    ticket: int
    failure: Failure


class Mail(NamedTuple):
    """One text for a mailbox. `number` counts the texts of that mailbox."""

    key: str
    number: int
    text: str | None


class Question(NamedTuple):
    """From a watchdog: asks for a report, which covers some of the sender's instances and groups."""

    number: int
    tickets: list[int]
    groups: list[str]


class Stuck(TypedDict):
    """The wait of a rank that can start nothing until it ends. `age` is that of the list of missing ranks."""

    ticket: int
    located: str
    missing: list[int]
    blocked_for: float
    age: float


class GroupView(TypedDict):
    """One rank's `Membership` of a group."""

    text: str
    ranks: Sequence[int]
    attempt: int | None
    line: str


class Report(TypedDict):
    """A rank's state.

    Attributes:
        is_blocked: whether some thread is waiting in a collective.
        since_compiling: the seconds since it last compiled.
        line: where its main thread is.
        waits: some of its unsettled collectives, in words.
        held: the keys of those that it has yet to announce, once it has ended.
        absent: as a leader, the group ranks that each of the asker's tickets is waiting for.
        groups: its own idea of each of the asker's groups.
    """

    has_ended: bool
    is_blocked: bool
    since_compiling: float
    line: str
    waits: list[str]
    held: list[str]
    stuck: Stuck | None
    absent: dict[str, list[int]]
    groups: dict[str, GroupView]


class Answer(NamedTuple):
    """To a watchdog: the report that its question of this number asked for."""

    number: int
    report: Report


_Message = TypeVar("_Message", bound=NamedTuple)


class Messenger:
    """Sends messages, and hands those that arrive to their handlers. Hold the endpoint's `lock` to do either.

    Messages from one rank arrive in order, and this rank's own come before any others.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._handlers: dict[type, Callable[[int, Any], None]] = {}
        self._kinds: dict[str, Any] = {}
        self._own = collections.deque[tuple[int, NamedTuple]]()
        self._sending = collections.deque[Request]()
        # Each with its sender and its buffer.
        self._receiving = collections.deque[tuple[int, Request, bytearray]]()
        self._sent_to = [0] * endpoint.size
        self._received = 0
        self._read_at = 0.0
        if endpoint.mpi:
            self._status = endpoint.mpi.Status()

    def subscribe(self, kind: type[_Message], handler: Callable[[int, _Message], None]) -> None:
        """Have each message of a kind given to `handler`, after its sender."""
        self._handlers[kind] = handler
        self._kinds[kind.__name__] = kind

    def send(self, ranks: Iterable[int], message: NamedTuple) -> None:
        """Send a message, without waiting."""
        endpoint = self._endpoint
        data = b""
        for rank in ranks:
            if rank == endpoint.rank:
                self._own.append((rank, message))
                continue
            data = data or _encode([type(message).__name__, message]).encode()
            self._sending.append(endpoint.communicator.Isend(data, rank, _TAG))
            self._sent_to[rank] += 1

    def read(self, probes: int = 1) -> None:
        """Handle the messages that have arrived."""
        # A leader that has been away must learn who has given up before it hears its own arrival.
        if time.monotonic() > self._read_at + _AWAY:
            probes = THOROUGH_PROBES
        for _ in range(probes):
            while found := self._next():
                sender, message = found
                self._handlers[type(message)](sender, message)
        self._read_at = time.monotonic()

    def close(self, serve: Callable[[], None]) -> None:
        """Call `serve` until every rank is here, and then discard the messages that are still on their way."""
        endpoint = self._endpoint
        with endpoint.mpi_lock:
            barrier = [endpoint.communicator.Ibarrier()]
        _wait(lambda: endpoint.test(barrier), serve)
        sent_to = np.array(self._sent_to, np.int64)
        expected = np.zeros(1, np.int64)
        with endpoint.mpi_lock:
            requests = [endpoint.communicator.Ireduce_scatter_block(sent_to, expected), *self._sending]
        _wait(lambda: endpoint.test(requests) and self._received == expected[0], self._next)
        endpoint.release_abandoned()

    def _next(self) -> tuple[int, NamedTuple] | None:
        """Return the next message and its sender, if one has arrived."""
        if self._own:
            return self._own.popleft()
        endpoint = self._endpoint
        if endpoint.mpi is None:
            return None
        if probed := endpoint.communicator.Improbe(endpoint.mpi.ANY_SOURCE, _TAG, self._status):
            data = bytearray(self._status.count)
            self._receiving.append((self._status.source, probed.Irecv(data), data))
        elif self._sending and self._sending[0].Test():
            self._sending.popleft()
        if not (self._receiving and self._receiving[0][1].Test()):
            return None
        sender, _, data = self._receiving.popleft()
        self._received += 1
        while len(self._sending) > _UNTESTED_SENDS and self._sending[0].Test():
            self._sending.popleft()
        (name, fields), _ = _decode(data.decode())
        kind = self._kinds[name]
        if fields[-1] and kind._fields[-1] == "failure":
            fields[-1] = Failure(*fields[-1])
        return sender, kind(*fields)


def _wait(is_done: Callable[[], bool], meanwhile: Callable[[], object]) -> None:
    start = time.monotonic()
    while not is_done():
        meanwhile()
        pause(time.monotonic() - start)
