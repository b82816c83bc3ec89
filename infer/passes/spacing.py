"""How far apart two of a job's ops are. Products take most of the time, so they are the measure."""

import itertools
from collections.abc import Iterable

HEAVY = ("matmul", "attention", "attention_gradient")
# Across this many products it is cheaper to keep a value than to save its memory.
_NEAR = 2


class Spacing:
    """The distances among ops, which are given by name in the order in which they run."""

    def __init__(self, ops: Iterable[str]) -> None:
        self._products = list(itertools.accumulate(op in HEAVY for op in ops))

    def is_far(self, earlier: int, later: int) -> bool:
        """Return whether it matters what memory is held from one position to another."""
        return self._products[later] - self._products[earlier] > _NEAR
