"""The ways in which a collective fails."""

from collections.abc import Iterable
from typing import NamedTuple

from nkern.infer.errors import ArgumentError, Error, IndexingError, LinAlgError


class CollectiveError(Error, RuntimeError):
    """A collective failed."""

    kind = "collective_failed"


class CollectiveArgumentError(CollectiveError, ValueError, TypeError):
    """A member passed something that the collective cannot use."""

    kind = "bad_argument"


class MismatchError(CollectiveError, ValueError):
    """The members disagree on what the collective is."""

    kind = "mismatch"


class FingerprintError(MismatchError):
    """The members' fingerprints differ. Its cause says what else differs, if anything does.

    nkern catches it, finds out why, and raises a `DivergenceError`.
    """


class DivergenceError(MismatchError):
    """The ranks ran different programs, or the same one on different data."""

    kind = "diverged"


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """Some members did not arrive in time."""

    kind = "timeout"


class DeadlockError(CollectiveTimeoutError):
    """Some ranks are waiting for each other, so none can ever arrive."""

    kind = "deadlock"


class CancelledError(CollectiveError):
    """A member cancelled the collective, or was interrupted."""

    kind = "cancelled"


class RankLeftError(CollectiveError):
    """A member's program ended without taking part."""

    kind = "rank_left"


# The errors that can be sent to other ranks: those above, and the faults that kernels find.
_SENT: list[type[Error]] = [CollectiveError, *CollectiveError.__subclasses__()]
_SENT += [DeadlockError, FingerprintError, DivergenceError, ArgumentError, IndexingError, LinAlgError]
_KINDS = {kind.__name__: kind for kind in _SENT}

# A rank, what it says about some subject, and the line at which it does.
View = tuple[int, str, str]


class Failure(NamedTuple):
    """An error as plain text, which can be sent to the other members."""

    kind: str
    cause: str
    fix: str = ""

    @classmethod
    def of(cls, kind: type[Error], cause: str, fix: str = "") -> "Failure":
        """Describe an error of a class."""
        return cls(kind.__name__, cause, fix)

    def error(self) -> Error:
        """Return a new exception."""
        return _KINDS[self.kind](self.cause, self.fix)


def disagreement(name: str, subject: str, views: Iterable[View], fix: str) -> Failure:
    """Describe members that disagree on a subject."""
    ranks_by_view: dict[tuple[str, str], list[int]] = {}
    for rank, view, line in sorted(views):
        ranks_by_view.setdefault((view, line), []).append(rank)
    lines = [f"  {ranks_text(ranks)}: {view}   {line}" for (view, line), ranks in ranks_by_view.items()]
    return Failure.of(MismatchError, "\n".join([f"{name}: the members disagree on {subject}.", *lines]), fix)


def ranks_text(ranks: Iterable[int]) -> str:
    """Return text such as "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {listed}" if sum(map(len, runs)) == 1 else f"ranks {listed}"
