"""The leader's part in a collective: it hears each member arrive, compares their terms, and gives one verdict to all.

Since one rank decides, a timeout or a cancellation either comes before the verdict and fails every member, or comes
after it and fails none.
"""

import collections
import itertools
import operator
from collections.abc import Mapping, Sequence

from nkern.comm.endpoint import Endpoint
from nkern.comm.errors import Failure, FingerprintError, disagreement
from nkern.comm.matching.instance import Channel
from nkern.comm.matching.messages import Arrival, Failed, Messenger, Verdict, Withdrawal

_SAME_CALL = "Make the same call on every member. Collectives that name no instance match in order."
_COMPARED = operator.attrgetter("terms", "detail", "line", "fingerprint")


class _Round:
    """One instance of a key. `arrivals` has each member's world rank and arrival so far, by group rank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrivals: dict[int, tuple[int, Arrival]] = {}
        self.failure: Failure | None = None


class Leader:
    """The open rounds of the channels whose first member is this rank.

    A round that has failed stays open until its last member arrives. Otherwise that member's call would be matched
    with the others' next one.
    """

    def __init__(self, endpoint: Endpoint, messenger: Messenger, channels: Mapping[int, Channel]) -> None:
        self._messenger = messenger
        self._channels = channels
        self._by_key: dict[tuple[int, str], collections.deque[_Round]] = {}
        self._by_ticket: dict[tuple[int, int], _Round] = {}
        # No two leaders give the same number.
        self._orders = itertools.count(endpoint.rank, endpoint.size)
        messenger.subscribe(Arrival, self._on_arrival)
        messenger.subscribe(Withdrawal, self._on_withdrawal)

    def absent(self, rank: int, ticket: int) -> list[int]:
        """Return the group ranks that a member's round is waiting for."""
        current = self._by_ticket.get((rank, ticket))
        return [member for member in range(current.size) if member not in current.arrivals] if current else []

    def _on_arrival(self, sender: int, arrival: Arrival) -> None:
        """Put a member in the oldest round of its key that lacks it."""
        place = (arrival.channel, arrival.key)
        rounds = self._by_key.setdefault(place, collections.deque())
        for current in rounds:
            if arrival.group_rank not in current.arrivals:
                break
        else:
            current = _Round(arrival.size)
            rounds.append(current)
        current.arrivals[arrival.group_rank] = (sender, arrival)
        self._by_ticket[sender, arrival.ticket] = current
        if current.failure:
            self._messenger.send([sender], Failed(arrival.ticket, current.failure))
        elif arrival.failure:
            self._fail(current, arrival.failure)
        if len(current.arrivals) == arrival.size:
            rounds.popleft()
            if not rounds:
                del self._by_key[place]
            self._decide(*place, current)

    def _on_withdrawal(self, sender: int, withdrawal: Withdrawal) -> None:
        current = self._by_ticket.get((sender, withdrawal.ticket))
        if current and not current.failure:
            self._fail(current, withdrawal.failure)

    def _fail(self, current: _Round, failure: Failure) -> None:
        current.failure = failure
        for rank, arrival in current.arrivals.values():
            self._messenger.send([rank], Failed(arrival.ticket, failure))

    def _decide(self, channel: int, key: str, current: _Round) -> None:
        ranks, arrivals = zip(*[current.arrivals[member] for member in range(current.size)], strict=True)
        terms, details, lines, fingerprints = zip(*map(_COMPARED, arrivals), strict=True)
        known = set(fingerprints) - {0}
        failure = current.failure
        if not failure and terms.count(terms[0]) < len(terms):
            failure = _mismatch(key, ranks, arrivals)
            # Only members that all have fingerprints can trace where they diverged.
            if len(known) > 1 and all(fingerprints):
                failure = Failure.of(FingerprintError, failure.cause)
        elif not failure and len(known) > 1:
            failure = Failure.of(FingerprintError, "")
        if details.count(None) == len(details):
            details = lines = ()
        epoch = self._channels[channel].epoch
        verdict = Verdict(channel, key, epoch, next(self._orders), details, lines, min(known, default=0), failure)
        self._messenger.send(ranks, verdict)
        for rank, arrival in current.arrivals.values():
            del self._by_ticket[rank, arrival.ticket]


def _mismatch(key: str, ranks: Sequence[int], arrivals: Sequence[Arrival]) -> Failure:
    first = arrivals[0].terms
    labels = dict.fromkeys(label for arrival in arrivals for label in arrival.terms)
    differing = [label for label in labels if any(x.terms.get(label) != first.get(label) for x in arrivals)]
    views = [(rank, _terms_text(x.terms), x.line) for rank, x in zip(ranks, arrivals, strict=True)]
    if "operation" in differing:
        return disagreement(f"the collective {key}", "operation", views, _SAME_CALL)
    return disagreement(f"{first['operation']} {key}", " and ".join(differing), views, _SAME_CALL)


def _terms_text(terms: Mapping[str, str]) -> str:
    """Return text such as "all_reduce shape=(3,) dtype=float32"."""
    return " ".join(value if label == "operation" else f"{label}={value}" for label, value in terms.items())
