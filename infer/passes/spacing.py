"""How far apart two of a job's ops are. Matmuls take most of the time, so they are the measure."""

import itertools
from collections.abc import Iterable

# Across this many matmuls it is cheaper to keep a value than to save its memory.
_NEAR = 2


class Spacing:
    """The distances among ops, given whether each is heavy, in the order in which they run."""

    def __init__(self, are_heavy: Iterable[bool]) -> None:
        self._matmuls = list(itertools.accumulate(are_heavy))

    def is_far(self, earlier: int, later: int) -> bool:
        """Return whether it matters what memory is held from one position to another."""
        return self._matmuls[later] - self._matmuls[earlier] > _NEAR
