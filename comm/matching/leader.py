"""The leader's part in a collective: it hears each member arrive, compares their terms, and gives one verdict to all.

Since one rank decides, a timeout or a cancellation either comes before the verdict and fails every member, or comes
after it and fails none.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nkern.comm.endpoint import Wire
from nkern.comm.errors import Failure, FingerprintError, disagreement

_SAME_CALL = "Make the same call on every member. Collectives that name no instance match in order."


class _Arrival(NamedTuple):
    rank: int
    ticket: int
    terms: dict[str, str]
    detail: Any
    line: str
    fingerprint: int


@dataclass
class _Round:
    size: int
    arrivals: dict[int, _Arrival] = field(default_factory=dict)
    failure: Failure | None = None


class Arbiter:
    """The open rounds of the channels that this rank leads. `epoch_of` gives a channel's epoch by its id.

    A round that has failed stays open until its last member arrives. Otherwise that member's call would be matched
    with the others' next one.
    """

    def __init__(self, wire: Wire, epoch_of: Callable[[int], int]) -> None:
        self._wire, self._epoch_of = wire, epoch_of
        self._rounds: dict[tuple[int, str], collections.deque[_Round]] = {}
        self._tickets: dict[int, dict[int, _Round]] = collections.defaultdict(dict)
        # No two leaders give the same number.
        self._orders = itertools.count(wire.rank, wire.size)

    def hear_arrival(
        self, rank: int, channel: int, key: str, group_rank: int, size: int, failure: Any, *fields: Any
    ) -> None:
        """Put a member in the oldest round of a key that lacks it."""
        rounds = self._rounds.setdefault((channel, key), collections.deque())
        current = next((found for found in rounds if group_rank not in found.arrivals), None)
        if current is None:
            rounds.append(current := _Round(size))
        arrival = current.arrivals[group_rank] = _Arrival(rank, *fields)
        self._tickets[rank][arrival.ticket] = current
        if current.failure:
            self._wire.post([rank], ["failed", arrival.ticket, current.failure])
        elif failure:
            self.hear_quit(rank, arrival.ticket, failure)
        if len(current.arrivals) == size:
            rounds.popleft()
            if not rounds:
                del self._rounds[channel, key]
            self._close(channel, key, current)

    def hear_quit(self, rank: int, ticket: int, failure: Any) -> None:
        """Fail a member's round, unless it has had its verdict."""
        current = self._tickets[rank].get(ticket)
        if current and not current.failure:
            current.failure = Failure(*failure)
            for arrival in current.arrivals.values():
                self._wire.post([arrival.rank], ["failed", arrival.ticket, failure])

    def absent(self, rank: int, ticket: int) -> list[int]:
        """Return the group_ranks that a member's round is waiting for."""
        current = self._tickets[rank].get(ticket)
        return (
            [group_rank for group_rank in range(current.size) if group_rank not in current.arrivals] if current else []
        )

    def _close(self, channel: int, key: str, current: _Round) -> None:
        arrivals = [current.arrivals[group_rank] for group_rank in range(current.size)]
        ranks, tickets, terms, details, lines, fingerprints = zip(*arrivals, strict=True)
        failure, known = current.failure, set(fingerprints) - {0}
        if not failure and terms.count(terms[0]) < len(terms):
            failure = _mismatch(key, arrivals)
            if len(known) > 1 and 0 not in fingerprints:
                failure = Failure.of(FingerprintError, failure.cause)
        elif not failure and len(known) > 1:
            failure = Failure.of(FingerprintError, "")
        gathered = [details, lines] if details.count(None) < len(details) else None
        agreed = [self._epoch_of(channel), next(self._orders), gathered, min(known, default=0)]
        self._wire.post(ranks, ["verdict", channel, key, failure, *agreed])
        for rank, ticket in zip(ranks, tickets, strict=True):
            del self._tickets[rank][ticket]


def _mismatch(key: str, arrivals: list[_Arrival]) -> Failure:
    first = arrivals[0].terms
    labels = dict.fromkeys(label for arrival in arrivals for label in arrival.terms)
    subjects = [label for label in labels if any(x.terms.get(label) != first.get(label) for x in arrivals)]
    name, subjects = (key, ["operation"]) if "operation" in subjects else (f"{first['operation']} {key}", subjects)
    views = [(x.rank, " ".join(f"{k}={v}" for k, v in x.terms.items()).partition("=")[2], x.line) for x in arrivals]
    return disagreement(name, " and ".join(subjects), views, _SAME_CALL)
