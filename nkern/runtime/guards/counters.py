"""Finds the captured counters that a loop's function advances, and that the traced function also reads.

A loop's function is traced a few times, so such a counter never has the values of the later steps. Comparing those
traces cannot show that, if only a later step would take a branch such as `if count > 100`.

A branch is traced whether or not it runs, so what it stores would be stored by every call. That is found here too.
"""

import contextlib
from collections.abc import Iterator

from nkern.infer.errors import user_line
from nkern.runtime.guards.effects import Journal, Write
from nkern.runtime.guards.objects import MISSING
from nkern.runtime.guards.refusals import Refusals
from nkern.runtime.guards.sources import Source, place

_FIX = "Count outside the loop's function. In a scan, put the count in the carry and choose with nk.where."


class LoopCounters:
    """The numbers and the containers' lengths that change from one trace of a loop's function to the next."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._loop_lines: dict[Source, str] = {}
        # What functions that may not run have stored into, and those of their counters that matter only if read.
        self._stored: dict[Source, str] = {}
        self._counted: dict[Source, str] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what changes while a loop's function is traced again. By then it has filled its caches."""
        before = self._journal.counts()
        yield
        for source, count in self._journal.counts().items():
            if before.get(source, count) != count:
                self._loop_lines.setdefault(source, user_line())

    @contextlib.contextmanager
    def watching_stores(self) -> Iterator[None]:
        """Note the stores of a function that may not run. Logging, and adding plain values to a cache, do no harm."""
        journal = self._journal
        start = len(journal.log)
        yield
        for holder, change in journal.log[start:]:
            if not isinstance(change, Write):
                is_harmless = not journal.holds_traced(list(change))
            elif change.only_counts and (counter := holder.children.get(place(change.access, change.key))):
                self._counted.setdefault(counter, user_line())
                is_harmless = not journal.holds_traced(journal.stored(change))
            else:
                is_harmless = change.old is MISSING and not journal.holds_traced(journal.stored(change))
            if not is_harmless:
                self._stored.setdefault(holder, user_line())

    def check(self, refusals: Refusals) -> None:
        """Refuse the function if it read any of those, inside its loop or outside. Only counting is no fault."""
        counters = {source: line for source, line in self._counted.items() if source.is_used}
        for source, line in (self._stored | counters).items():
            cause = (
                f"a branch, or the body of a loop that may be skipped, changes {source.name}. That function is traced "
                "whether or not it runs, so every call would make the change."
            )
            raise refusals.refuse_because(cause, "Return the new value, and store it outside.", line)
        for source, line in self._loop_lines.items():
            is_container = source.before is not None
            is_read = source.is_looked_into if is_container else source.is_used
            if is_read:
                cause = (
                    f"it reads {source.name}, which a loop's function changes at each of its calls. That function is "
                    "traced and not called at each step, so the later steps' values would never be seen."
                )
                raise refusals.refuse_because(cause, _FIX, line)
