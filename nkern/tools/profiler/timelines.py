"""Joins the ranks' timelines: one clock, the members of each collective matched, and slices that nest."""

import collections
import heapq
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nkern.infer.passes.table import printable

# Clocks on different machines may run apart by this fraction.
_DRIFT = 1e-4
_LONGEST_TEXT = 200


class Clock(NamedTuple):
    """The nanoseconds to add to a machine's clock to get rank 0's, and the most by which that may be wrong."""

    offset: int = 0
    error: int = 0


@dataclass(slots=True, eq=False)
class Slice:
    """An event, in nanoseconds since the first rank entered the block.

    Attributes:
        key: a collective's.
        arrival: when a collective's last member came, and its rank, if every member's event was found.
        awaited: for a wait, the async collective.
        inside: the time of the slices directly within it.
    """

    category: str
    name: str
    details: Mapping[str, Any]
    line: str
    start: int
    end: int
    key: str = ""
    arrival: tuple[int, int] | None = None
    awaited: "Slice | None" = None
    inside: int = 0

    @property
    def met(self) -> int:
        """When it stopped waiting for other ranks."""
        arrival = (self.awaited or self).arrival
        return min(max(arrival[0], self.start), self.end) if arrival else self.start


@dataclass
class Rank:
    """One rank's events.

    Attributes:
        threads: each thread's name and slices, of which a parent comes before its children.
        lanes: the collectives that no thread stood waiting for, dealt so that those of a lane do not overlap.
        full_at: when it had no room for more, if it `dropped` any.
        error: the class of the exception by which it left the block, if it did.
    """

    rank: int
    machine: int
    start: int
    end: int
    dropped: int
    full_at: int
    error: str
    threads: list[tuple[str, list[Slice]]] = field(default_factory=list)
    lanes: list[list[Slice]] = field(default_factory=list)


# By a collective's ranks and key, each member's events.
_Meetings = dict[tuple[tuple[int, ...], str], dict[int, list[Slice]]]


def clocks(machines: Sequence[Sequence[int]], rounds: Mapping[int, Sequence[Sequence[int]]]) -> list[Clock]:
    """Return each machine's clock, given when each rank entered and left some barriers, by its own.

    No rank leaves a barrier before another has entered it, which bounds the offset from both sides.
    """
    spans = []
    for ranks in machines:
        barriers = zip(*(rounds[rank] for rank in ranks if rank in rounds), strict=True)
        spans.append([(max(x for x, _ in each), min(x for _, x in each)) for each in barriers])
    home, found = next(x for x, ranks in zip(spans, machines, strict=True) if 0 in ranks), []
    for own in spans:
        pairs = list(zip(home, own, strict=True)) if own and own is not home else []
        low = max((entered - left for (entered, _), (_, left) in pairs), default=0)
        high = min((left - entered for (_, left), (entered, _) in pairs), default=0)
        found.append(Clock((low + high) // 2, abs(high - low) // 2))
    return found


def joined(parts: Mapping[int, Any], machines: Sequence[Sequence[int]], found: Sequence[Clock]) -> list[Rank]:
    """Return the ranks whose exported timelines these are."""
    homes = {rank: machine for machine, ranks in enumerate(machines) for rank in ranks}
    origin = min(part["start"] + found[homes[rank]].offset for rank, part in parts.items())
    meetings: _Meetings = collections.defaultdict(dict)
    ranks = [_rank(x, homes[x], parts[x], found[homes[x]].offset - origin, meetings) for x in sorted(parts)]
    for (members, _), queues in meetings.items():
        if len(queues) == len(members) > 1:
            is_apart = len({homes[rank] for rank in members}) > 1
            _match(queues, 2 * max(x.error for x in found) * is_apart, _DRIFT * is_apart)
    return ranks


def plain(text: Any) -> Any:
    """Return a user's text in a form that any terminal and any reader of JSON takes."""
    return printable(text, _LONGEST_TEXT) if isinstance(text, str) else text


def _rank(number: int, machine: int, part: Any, shift: int, meetings: _Meetings) -> Rank:
    start, end, full_at = (part[name] + shift for name in ("start", "end", "full_at"))
    rank, table = Rank(number, machine, start, end, part["dropped"], full_at, plain(part["error"])), part["table"]
    labels = {at: _label(table[at]) for at in {row[0] for row in part["rows"]}}
    lines = {at: plain(table[at]) for at in {row[4] for row in part["rows"]}}
    slices: list[Slice] = []
    threads: list[list[Slice]] = [[] for _ in part["threads"]]
    loose: set[Slice] = set()
    for label, began, ended, thread, line, *more in part["rows"]:
        category, name, details, own_line = labels[label]
        x = Slice(category, name, details, own_line or lines[line], max(began + shift, start), ended + shift)
        if len(more) == 1:
            x.category, x.name, x.awaited = "wait", f"wait for {name}", slices[more[0]]
        elif more:
            key, members, is_async = table[more[0]], table[more[1]], more[2]
            x.key = plain(key)
            meetings[tuple(members or ()), key].setdefault(number, []).append(x)
            if not ended:
                x.end, x.details = end, {**details, "unfinished": True}
            if is_async or not ended:
                loose.add(x)
        x.end = max(x.start, x.end)
        slices.append(x)
        threads[thread].append(x)
    rank.threads = [(plain(name), _nested(own, loose)) for name, own in zip(part["threads"], threads, strict=True)]
    rank.lanes = _dealt(loose)
    return rank


def _label(text: str) -> tuple[str, str, dict[str, Any], str]:
    category, name, details = json.loads(text)
    line = plain(details.pop("line", ""))
    return category, plain(name), {key: plain(x) for key, x in details.items() if x != ""}, line


def _nested(slices: list[Slice], loose: set[Slice]) -> list[Slice]:
    """Return one thread's slices that are not `loose`, in order. Each learns what its parent knows of its origin."""
    slices.sort(key=lambda x: (x.start, -x.end))
    stack: list[Slice] = []
    for x in slices:
        while stack and stack[-1].end <= x.start:
            stack.pop()
        parent = stack[-1] if stack else None
        if parent and x.key and parent.category in ("boxing", "routine"):
            x.line, x.details = parent.line, {**x.details, "ops": parent.details.get("ops", "")}
        elif parent and not x.line:
            x.line = parent.line
        if x.awaited:
            x.key = x.awaited.key
        if x not in loose:
            if parent:
                # Another thread may have been the one to see a collective end, and a callback may run within it.
                x.end = min(x.end, parent.end)
                parent.inside += x.end - x.start
            stack.append(x)
    return [x for x in slices if x not in loose]


def _dealt(slices: Iterable[Slice]) -> list[list[Slice]]:
    lanes: list[list[Slice]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for x in sorted(slices, key=lambda x: x.start):
        while busy and busy[0][0] <= x.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lanes[lane := heapq.heappop(free)].append(x)
        heapq.heappush(busy, (x.end, lane))
    return lanes


def _match(members: Mapping[int, list[Slice]], error: int, drift: float) -> None:
    """Repeats of a key meet first in, first out. One that ended before another began met a call that was not kept."""
    queues = {rank: collections.deque(sorted(own, key=lambda x: x.start)) for rank, own in members.items()}
    while all(queues.values()):
        arrival = max((queue[0].start, rank) for rank, queue in queues.items())
        early = [queue for queue in queues.values() if queue[0].end + error + drift * arrival[0] < arrival[0]]
        for queue in early or queues.values():
            queue.popleft().arrival = None if early else arrival
