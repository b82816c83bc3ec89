"""The ways in which a collective fails."""

from collections.abc import Iterable

from nkern.infer.errors import Error


class CollectiveError(Error, RuntimeError):
    """A collective failed."""


class CollectiveArgumentError(CollectiveError, ValueError, TypeError):
    """A member passed something that the collective cannot use."""


class MismatchError(CollectiveError, ValueError):
    """The members disagree on what the collective is."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """Some members did not arrive in time."""


class RankLeftError(CollectiveError):
    """A member's program ended without taking part."""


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
