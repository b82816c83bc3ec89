"""What this rank does while a profile is on, kept in the form that is cheapest to add to."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from threading import Thread, current_thread
from time import monotonic_ns
from typing import Any

from nkern.backends import cache
from nkern.comm.errors import ranks_text
from nkern.comm.matching.instance import Instance
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import Operation

now = monotonic_ns


def label(category: str, name: str, **details: Any) -> str:
    """Return all that repeats of an event share. As text, it is hashable and costs the collector nothing."""
    return json.dumps([category, name, details])


@dataclass(slots=True, eq=False)
class Meeting:
    """This rank's part in a collective. Its `end` is 0 while it runs, and so is its row's."""

    operation: Operation
    members: Membership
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
            "members": ranks and ranks_text(ranks),
            "transport": self.transport,
            "error": self.error,
            "includes": "a compile" * self.has_compiled,
        }
        return label("collective", operation.name, **{name: x for name, x in details.items() if x or x == 0})


class Timeline:
    """At most `limit` events, from any threads. Times are nanoseconds on this machine's monotonic clock.

    An event is a label or a meeting, its start and end, its thread, and the user's line if the label has none. A wait
    for an async collective is that meeting again.
    """

    def __init__(self, limit: int) -> None:
        self._events: list[tuple[str | Meeting, int, int, Thread, str]] = []
        self._owner = current_thread()
        self._limit, self._dropped, self._full_at, self._start = limit, 0, 0, now()

    def add(self, what: str | Meeting, start: int, line: str = "") -> None:
        """Keep an event that ends now."""
        if len(self._events) < self._limit:
            self._events.append((what, start, now(), current_thread(), line))
        else:
            self._dropped, self._full_at = self._dropped + 1, self._full_at or start

    def follow(self, instance: Instance, start: int, is_async: bool = False) -> Meeting:
        """Keep a collective that has yet to end."""
        meeting = Meeting(instance.operation, instance.members, instance.key, is_async)

        def note(instance: Instance) -> None:
            meeting.transport, meeting.error = instance.transports, instance.failure.kind if instance.failure else ""
            meeting.has_compiled, meeting.end = cache.seconds_since_compiling() * 1e9 < now() - start, now()

        instance.listeners.append(note)
        self.add(meeting, start, instance.line)
        return meeting

    def exported(self) -> dict[str, Any]:
        """Return it as what JSON can hold. Each label, line, key and list of ranks is a position in "table".

        A row is a label, a start, an end, a thread and a line. A meeting's also has its key, its ranks and whether it
        is async. A wait's has the position of its meeting's row.
        """
        end, table, threads = now(), _Numbers(), _Numbers({self._owner: 0})
        rows: list[list[int]] = []
        places: dict[Meeting, int] = {}
        labels: dict[Hashable, int] = {}
        for what, start, stop, thread, line in self._events[:]:
            where = [threads[thread], table[line]]
            if isinstance(what, str):
                rows.append([table[what], start, min(stop, end), *where])
                continue
            if (kind := (what.operation, what.members, what.transport, what.error, what.has_compiled)) not in labels:
                labels[kind] = table[what.label()]
            if what in places:
                rows.append([labels[kind], start, min(stop, end), *where, places[what]])
            else:
                places[what], stop = len(rows), what.end if what.end <= end else 0
                rows.append(
                    [labels[kind], start, stop, *where, table[what.key], table[what.members.ranks], what.is_async]
                )
        return {
            "start": self._start,
            "end": end,
            "dropped": self._dropped,
            "full_at": self._full_at,
            "threads": [thread.name for thread in threads],
            "table": list(table),
            "rows": rows,
        }


class _Numbers(dict[Any, int]):
    """Numbers its keys in the order in which they are first asked for."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


# At most one. It is a list so that its readers can test it without a call.
timelines: list[Timeline] = []
