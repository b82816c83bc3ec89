"""Finds where a sequence of numbers is periodic."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nkern.infer.dtypes import Array

# The most periods that are tried.
_PERIODS = 48
# A loop's first and last iterations stay outside it, so a shorter repeat would leave too little.
FEWEST_ITERATIONS = 6


class Repeat(NamedTuple):
    """Each number from `start + period` to `stop` is the one that came a period before it."""

    start: int
    stop: int
    period: int

    @property
    def saving(self) -> int:
        """About how many fewer ops there would be to plan."""
        return self.stop - self.start - 3 * self.period

    def within(self, start: int, stop: int) -> "Repeat | None":
        """Return its part between two positions, unless that is too short."""
        part = Repeat(max(self.start, start), min(self.stop, stop), self.period)
        return part if part.stop - part.start >= FEWEST_ITERATIONS * self.period else None


def find_repeats(kinds: Array) -> list[Repeat]:
    """Return the longest repeats of the likeliest periods. They may overlap, as those of nested loops do."""
    found = []
    for period in _likely_periods(kinds):
        for start, stop in true_runs(kinds[period:] == kinds[:-period], (FEWEST_ITERATIONS - 1) * period):
            found.append(Repeat(start, stop + period, period))
    return found


def true_runs(flags: Array, shortest: int) -> Iterator[tuple[int, int]]:
    """Give the bounds of each run of at least so many true flags."""
    bounds = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    starts, stops = bounds[::2], bounds[1::2]
    is_long = stops - starts >= shortest
    return zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True)


def _likely_periods(kinds: Array) -> list[int]:
    """Return the commonest distances at which a pair of neighbours comes again.

    Single numbers would not show the period of a loop that holds nothing but other loops. The pair in which one inner
    loop follows another comes once in each of its iterations.
    """
    pairs = kinds[:-1] * (kinds.max(initial=0) + 1) + kinds[1:]
    order = np.argsort(pairs, kind="stable")
    is_again = pairs[order[1:]] == pairs[order[:-1]]
    distances, counts = np.unique(np.diff(order)[is_again], return_counts=True)
    is_possible = (counts >= FEWEST_ITERATIONS - 2) & (distances * FEWEST_ITERATIONS <= len(kinds))
    distances, counts = distances[is_possible], counts[is_possible]
    likeliest = np.argsort(-counts * distances, kind="stable")[:_PERIODS]
    return sorted(distances[likeliest].tolist())
