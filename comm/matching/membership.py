"""Who is in each group. One that has only a key and a size finds its members by their claims.

A claim goes to every rank, and each claimant reads the same claims by the same rule. So no rank acts for the others,
and a group forms whatever its non-members are doing.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nkern.comm.endpoint import Wire
from nkern.comm.errors import CollectiveArgumentError, Failure, MismatchError, disagreement, ranks_text

BOUND = "A group's key stays bound to its first members. Give each group a key of its own."


@dataclass(eq=False)
class Membership:
    """The members of a group.

    Attributes:
        ranks: None until the group has formed.
        attempt: how many claims to this key have failed on this rank before, or None if the ranks were listed.
        has_met: whether a collective has shown that all the members found the same ranks. Then no claim matters.
        keyspace: the key spaces of its collectives.
    """

    name: str
    size: int
    ranks: tuple[int, ...] | None
    line: str = ""
    attempt: int | None = None
    has_claimed: bool = False
    has_met: bool = False
    failure: Failure | None = None
    keyspace: dict[Any, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"size {self.size}" + (f", {ranks_text(self.ranks)}" if self.ranks else "")


class Registry:
    """The groups that this rank has named, and the claims that it has heard. `on_failure` hears of a failed group."""

    def __init__(self, wire: Wire, on_failure: Callable[[Membership], None]) -> None:
        self.bound: dict[str, Membership] = {}
        self._wire, self._on_failure = wire, on_failure
        self._claims: dict[tuple[str, int | None], dict[int, tuple[int, str]]] = collections.defaultdict(dict)
        self._attempts = collections.Counter[str]()

    def bind(self, name: str, size: int, ranks: tuple[int, ...] | None, line: str) -> Membership:
        """Return the group of this name, which must be as it was before unless it has failed."""
        wanted, known = Membership(name, size, ranks, line), self.bound.get(name)
        if known and not known.failure:
            if known.size == size and ranks in (None, known.ranks):
                return known
            views = [(self._wire.rank, str(members), members.line) for members in (known, wanted)]
            raise disagreement(name, "its size or ranks", views, BOUND).error()
        if ranks is None:
            wanted.attempt = self._attempts[name]
        self.bound[name] = wanted
        if size > self._wire.size:
            # The others may have named a size that is possible, and should not wait for this rank.
            cause = f"{name} at {line}: its size is {size}, but the job has {self._wire.size} rank(s)."
            wanted.failure = Failure.of(CollectiveArgumentError, cause, f"Launch with mpiexec -n {size}.")
            self.claim(wanted)
            raise wanted.failure.error()
        return wanted

    def claimants(self, members: Membership) -> list[int]:
        """Return the ranks that have claimed a place in a group."""
        return sorted(self._claims[members.name, members.attempt])

    def claim(self, members: Membership) -> None:
        """Join a group that was given no ranks. The notes that have arrived must have been read."""
        members.has_claimed = True
        others = self._claims[members.name, members.attempt]
        if others and all(size == len(others) for size, _ in others.values()):
            late = (self._wire.rank, f"size {members.size}, after it was full", members.line)
            views = [*((rank, f"size {size}", line) for rank, (size, line) in others.items()), late]
            members.failure = members.failure or disagreement(members.name, "who is in it", views, BOUND)
            return
        note = ["claim", members.name, members.attempt, members.size, members.line]
        self._attempts[members.name] += 1
        self._wire.post(range(self._wire.size), note)

    def hear_claim(self, rank: int, name: str, attempt: int, size: int, line: str) -> None:
        """Take in a claim, and form or fail this rank's group if it settles that."""
        claims, members = self._claims[name, attempt], self.bound.get(name)
        claims[rank] = (size, line)
        if not members or members.attempt != attempt or members.failure or members.has_met:
            return
        if self._wire.rank not in claims:
            return
        views = [(rank, f"size {size}", line) for rank, (size, line) in claims.items()]
        if any(size != members.size for size, _ in claims.values()):
            members.failure = disagreement(name, "group size", views, "Pass the same size on every member.")
        elif len(claims) > size:
            cause = f"{name} at {members.line}: {ranks_text(claims)} all joined, but its size is {size}."
            members.failure = Failure.of(MismatchError, cause, BOUND)
        elif len(claims) == size:
            members.ranks = tuple(sorted(claims))
        if members.failure:
            self._on_failure(members)
