"""What this rank does while a profile is on, kept in the form that is cheapest to add to."""

import collections
import itertools
import json
from collections.abc import Hashable
from dataclasses import dataclass
from threading import Thread, current_thread
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, TypedDict

from nkern.backends import cache
from nkern.comm.errors import ranks_text

# Every program imports this module, and most never start a collective.
if TYPE_CHECKING:
    from nkern.comm.matching.instance import Instance
    from nkern.comm.matching.membership import Membership
    from nkern.comm.operations import Operation

now = monotonic_ns


def label(category: str, name: str, **details: object) -> str:
    """Return what every repeat of an event has in common. As text, it is hashable and costs the collector nothing."""
    return json.dumps([category, name, details])


@dataclass(slots=True, eq=False)
class CollectiveEvent:
    """This rank's part in a collective. Its `end` is 0 while it runs."""

    operation: "Operation"
    members: "Membership"
    key: str
    is_async: bool
    transport: str = ""
    end: int = 0
    error: str = ""
    has_compiled: bool = False

    def label(self) -> str:
        """Return its label."""
        operation, ranks = self.operation, self.members.ranks
        array = f"{operation.source_shape} {operation.dtype}" if operation.nbytes else ""
        details = {
            "tensor": operation.terms.get("tensor", array),
            "bytes": operation.nbytes,
            "members": ranks_text(ranks) if ranks else "",
            "transport": self.transport,
            "error": self.error,
            "includes": "a compile" if self.has_compiled else "",
        }
        return label("collective", operation.name, **{name: x for name, x in details.items() if x != ""})


class Exported(TypedDict):
    """A timeline as what JSON can hold.

    Attributes:
        dropped: how many events found it full, from the time `full_at` on.
        table: each label, line, key and list of ranks, once. A row refers to them by position.
        rows: a label, a start, an end, a thread and a line. A collective's goes on with its key, its ranks and whether
            it is async, and its end is 0 if it was still running. A wait's goes on with its collective's row.
    """

    start: int
    end: int
    dropped: int
    full_at: int
    threads: list[str]
    table: list[Any]
    rows: list[list[int]]


class Timeline:
    """At most `limit` events, from any threads. Times are nanoseconds on this machine's monotonic clock.

    An event is a label or a collective, its start and end, its thread, and the user's line if the label has none. A
    wait for an async collective is that collective again.
    """

    def __init__(self, limit: int) -> None:
        self._events: list[tuple[str | CollectiveEvent, int, int, Thread, str]] = []
        self._owner = current_thread()
        self._limit = limit
        self._dropped = 0
        self._full_at = 0
        self._start = now()

    def add(self, what: str | CollectiveEvent, start: int, line: str = "") -> None:
        """Keep an event that ends now."""
        if len(self._events) < self._limit:
            self._events.append((what, start, now(), current_thread(), line))
        else:
            self._dropped += 1
            self._full_at = self._full_at or start

    def follow(self, instance: "Instance", start: int, is_async: bool = False) -> CollectiveEvent:
        """Keep a collective that has yet to end."""
        event = CollectiveEvent(instance.operation, instance.members, instance.key, is_async)

        def note(instance: "Instance") -> None:
            event.transport = instance.transports
            event.error = instance.failure.kind if instance.failure else ""
            event.has_compiled = cache.seconds_since_compiling() * 1e9 < now() - start
            event.end = now()

        instance.listeners.append(note)
        self.add(event, start, instance.line)
        return event

    def exported(self) -> Exported:
        """Return it as it is now."""
        end = now()
        # These number their keys in the order in which they are first asked for.
        table = collections.defaultdict[Hashable, int](itertools.count().__next__)
        threads = collections.defaultdict(itertools.count(1).__next__, {self._owner: 0})
        rows: list[list[int]] = []
        row_of: dict[CollectiveEvent, int] = {}
        # Making a label is slow, and most collectives repeat.
        labels: dict[Hashable, int] = {}
        for what, start, stop, thread, line in self._events[:]:
            where = [threads[thread], table[line]]
            if isinstance(what, str):
                rows.append([table[what], start, min(stop, end), *where])
                continue
            kind = (what.operation, what.members, what.transport, what.error, what.has_compiled)
            if kind not in labels:
                labels[kind] = table[what.label()]
            if what in row_of:
                rows.append([labels[kind], start, min(stop, end), *where, row_of[what]])
                continue
            row_of[what] = len(rows)
            stop = what.end if what.end <= end else 0
            rows.append([labels[kind], start, stop, *where, table[what.key], table[what.members.ranks], what.is_async])
        return Exported(
            start=self._start,
            end=end,
            dropped=self._dropped,
            full_at=self._full_at,
            threads=[thread.name for thread in threads],
            table=list(table),
            rows=rows,
        )


# At most one. It is a list so that its readers can test it without a call.
timelines: list[Timeline] = []
