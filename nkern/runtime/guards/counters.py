"""Finds the captured counters that a loop's function advances, and that the traced function also reads.

A loop's function is traced a few times, so such a counter never has the values of the later steps. Comparing those
traces cannot show that, if only a later step would take a branch such as `if count > 100`.
"""

import contextlib
from collections.abc import Iterator

from nkern.infer.errors import user_line
from nkern.runtime.guards.effects import Journal
from nkern.runtime.guards.refusals import Refusals
from nkern.runtime.guards.sources import Source

_FIX = "Count outside the loop's function. In a scan, put the count in the carry and choose with nk.where."


class LoopCounters:
    """The numbers and the containers' lengths that change from one trace of a loop's function to the next."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._loop_lines: dict[Source, str] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what changes while a loop's function is traced again. By then it has filled its caches."""
        before = self._journal.counts()
        yield
        for source, count in self._journal.counts().items():
            if before.get(source, count) != count:
                self._loop_lines.setdefault(source, user_line())

    def check(self, refusals: Refusals) -> None:
        """Refuse the function if it read any of those, inside its loop or outside. Only counting is no fault."""
        for source, line in self._loop_lines.items():
            is_container = source.before is not None
            is_read = source.is_looked_into if is_container else source.is_used
            if is_read:
                cause = (
                    f"it reads {source.name}, which a loop's function changes at each of its calls. That function is "
                    "traced and not called at each step, so the later steps' values would never be seen."
                )
                raise refusals.refuse_because(cause, _FIX, line)
