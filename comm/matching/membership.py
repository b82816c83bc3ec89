"""Who is in each group. One that has only a key and a size finds its members by their claims.

A claim goes to every rank, and each claimant reads the same claims by the same rule. So no rank acts for the others,
and a group forms whatever its non-members are doing.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nkern.comm.endpoint import Endpoint
from nkern.comm.errors import CollectiveArgumentError, Failure, MismatchError, View, disagreement, ranks_text
from nkern.comm.matching.messages import Claim, Messenger

KEY_IS_BOUND = "A group's key stays bound to its first members. Give each group a key of its own."


@dataclass(eq=False)
class Membership:
    """The members of a group.

    Attributes:
        ranks: None until the group has formed.
        attempt: how many claims to this key have failed on this rank before, or None if the ranks were listed.
        has_met: whether a collective has shown that all the members found the same ranks. Then no claim matters.
    """

    name: str
    size: int
    ranks: tuple[int, ...] | None
    line: str = ""
    attempt: int | None = None
    has_claimed: bool = False
    has_met: bool = False
    failure: Failure | None = None

    def __str__(self) -> str:
        return f"size {self.size}, {ranks_text(self.ranks)}" if self.ranks else f"size {self.size}"


class Registry:
    """The groups that this rank has named, and the claims that it has heard. `on_failure` hears of a failed group."""

    def __init__(self, endpoint: Endpoint, messenger: Messenger, on_failure: Callable[[Membership], None]) -> None:
        self.bound: dict[str, Membership] = {}
        self._rank = endpoint.rank
        self._world_size = endpoint.size
        self._messenger = messenger
        self._on_failure = on_failure
        # By a group's name and attempt, each rank's claim.
        self._claims: dict[tuple[str, int | None], dict[int, Claim]] = collections.defaultdict(dict)
        self._attempts = collections.Counter[str]()
        messenger.subscribe(Claim, self._on_claim)

    def bind(self, name: str, size: int, ranks: tuple[int, ...] | None, line: str) -> Membership:
        """Return the group of this name, which must be as it was before unless it has failed."""
        wanted = Membership(name, size, ranks, line)
        known = self.bound.get(name)
        if known and not known.failure:
            if known.size == size and ranks in (None, known.ranks):
                return known
            views = [(self._rank, str(members), members.line) for members in (known, wanted)]
            raise disagreement(name, "its size or ranks", views, KEY_IS_BOUND).error()
        if ranks is None:
            wanted.attempt = self._attempts[name]
        self.bound[name] = wanted
        if size > self._world_size:
            cause = f"{name} at {line}: its size is {size}, but the job has {self._world_size} rank(s)."
            wanted.failure = Failure.of(CollectiveArgumentError, cause, f"Launch with mpiexec -n {size}.")
            # The others may have named a size that is possible, and should not wait for this rank.
            self.claim(wanted)
            raise wanted.failure.error()
        return wanted

    def claimants(self, members: Membership) -> list[int]:
        """Return the ranks that have claimed a place in a group."""
        return sorted(self._claims[members.name, members.attempt])

    def claim(self, members: Membership) -> None:
        """Join a group that was given no ranks. The messages that have arrived must have been read."""
        members.has_claimed = True
        others = self._claims[members.name, members.attempt]
        is_full = bool(others) and all(claim.size == len(others) for claim in others.values())
        if is_full:
            views = [*_views(others), (self._rank, f"size {members.size}, after it was full", members.line)]
            members.failure = members.failure or disagreement(members.name, "who is in it", views, KEY_IS_BOUND)
            return
        self._attempts[members.name] += 1
        self._messenger.send(range(self._world_size), Claim(members.name, members.attempt, members.size, members.line))

    def _on_claim(self, sender: int, claim: Claim) -> None:
        """Take in a claim, and form or fail this rank's group if it settles that."""
        name = claim.group
        claims = self._claims[name, claim.attempt]
        claims[sender] = claim
        members = self.bound.get(name)
        if not members or members.attempt != claim.attempt or members.failure or members.has_met:
            return
        if self._rank not in claims:
            return
        if any(other.size != members.size for other in claims.values()):
            members.failure = disagreement(name, "group size", _views(claims), "Pass the same size on every member.")
        elif len(claims) > members.size:
            cause = f"{name} at {members.line}: {ranks_text(claims)} all joined, but its size is {members.size}."
            members.failure = Failure.of(MismatchError, cause, KEY_IS_BOUND)
        elif len(claims) == members.size:
            members.ranks = tuple(sorted(claims))
        if members.failure:
            self._on_failure(members)


def _views(claims: Mapping[int, Claim]) -> list[View]:
    return [(rank, f"size {claim.size}", claim.line) for rank, claim in claims.items()]
