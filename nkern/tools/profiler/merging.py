"""Merges the ranks' timelines: one clock, the members of each collective matched, and slices that nest."""

import collections
import heapq
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from nkern.comm.timeline import Exported
from nkern.infer.layout.environment import Machines
from nkern.infer.passes.table import printable

# Clocks on different machines may run apart by this fraction.
_DRIFT = 1e-4
_LONGEST_TEXT = 200

# A start and an end, in nanoseconds.
Interval = tuple[int, int]


class Recorded(TypedDict):
    """What one rank hands in.

    Attributes:
        error: the class of the exception by which it left the block, if it did.
        barriers: when it entered and left each of those by which clocks are compared.
    """

    timeline: Exported
    error: str
    barriers: Sequence[Interval]


class Clock(NamedTuple):
    """The nanoseconds to add to a machine's clock to get rank 0's, and the most by which that may be wrong."""

    offset: int = 0
    error: int = 0


class LastArrival(NamedTuple):
    """When the last member came to a collective, and which that was."""

    time: int
    rank: int


@dataclass(slots=True, eq=False)
class Slice:
    """An event, in nanoseconds since the first rank entered the block.

    Attributes:
        key: a collective's.
        arrival: a collective's, if every member's event was found.
        awaited: for a wait, the async collective.
        inside: the time of the slices directly within it.
    """

    category: str
    name: str
    details: Mapping[str, object]
    line: str
    start: int
    end: int
    key: str = ""
    arrival: LastArrival | None = None
    awaited: "Slice | None" = None
    inside: int = 0

    @property
    def subject(self) -> "Slice":
        """The collective that it waits for, or else itself."""
        return self.awaited or self

    @property
    def waited_until(self) -> int:
        """When it stopped waiting for other ranks."""
        arrival = self.subject.arrival
        return min(max(arrival.time, self.start), self.end) if arrival else self.start


@dataclass
class Rank:
    """One rank's events.

    Attributes:
        threads: each thread's name and slices, of which a parent comes before its children.
        async_tracks: the collectives that no thread stood waiting for. Those of one track do not overlap.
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
    threads: list[tuple[str, list[Slice]]]
    async_tracks: list[list[Slice]]


# By a collective's ranks and key, each member's events.
_Collectives = dict[tuple[tuple[int, ...], str], dict[int, list[Slice]]]


def clocks(machines: Machines, barriers: Mapping[int, Sequence[Interval]]) -> list[Clock]:
    """Return each machine's clock, given when each rank entered and left some barriers, by its own."""
    by_machine = [_all_inside([barriers[rank] for rank in ranks if rank in barriers]) for ranks in machines]
    home = next(machine for machine, ranks in enumerate(machines) if 0 in ranks)
    return [
        _clock(by_machine[home], own) if own and machine != home else Clock() for machine, own in enumerate(by_machine)
    ]


def _all_inside(by_rank: Sequence[Sequence[Interval]]) -> list[Interval]:
    """Return, for each barrier, when the last of some ranks entered it and the first left."""
    barriers = zip(*by_rank, strict=True)
    return [(max(entered for entered, _ in times), min(left for _, left in times)) for times in barriers]


def _clock(home: Sequence[Interval], own: Sequence[Interval]) -> Clock:
    """No rank leaves a barrier before another has entered it, which bounds the offset from both sides."""
    pairs = list(zip(home, own, strict=True))
    least = max(home_entered - left for (home_entered, _), (_, left) in pairs)
    most = min(home_left - entered for (_, home_left), (entered, _) in pairs)
    return Clock((least + most) // 2, abs(most - least) // 2)


def merged(by_rank: Mapping[int, Recorded], machines: Machines, clocks: Sequence[Clock]) -> list[Rank]:
    """Return the ranks' events, on one clock and with each collective's last arrival."""
    machine_of = {rank: machine for machine, ranks in enumerate(machines) for rank in ranks}
    offsets = {rank: clocks[machine_of[rank]].offset for rank in by_rank}
    origin = min(recorded["timeline"]["start"] + offsets[rank] for rank, recorded in by_rank.items())
    collectives: _Collectives = collections.defaultdict(dict)
    ranks = [_rank(x, machine_of[x], by_rank[x], offsets[x] - origin, collectives) for x in sorted(by_rank)]
    clock_error = 2 * max(clock.error for clock in clocks)
    for (members, _), events in collectives.items():
        if len(members) == 1 or len(events) != len(members):
            continue
        if len({machine_of[rank] for rank in members}) > 1:
            _match(events, clock_error, _DRIFT)
        else:
            _match(events, 0, 0)
    return ranks


def _plain(text: str) -> str:
    """Return a user's text in a form that any terminal and any reader of JSON takes."""
    return printable(text, _LONGEST_TEXT)


def _rank(number: int, machine: int, recorded: Recorded, shift: int, collectives: _Collectives) -> Rank:
    """Return one rank's events, with `shift` added to their times, and add its collectives to `collectives`."""
    timeline = recorded["timeline"]
    table, rows = timeline["table"], timeline["rows"]
    start, end = timeline["start"] + shift, timeline["end"] + shift
    labels = {at: _label(table[at]) for at in {row[0] for row in rows}}
    lines = {at: _plain(table[at]) for at in {row[4] for row in rows}}
    slices: list[Slice] = []
    by_thread: list[list[Slice]] = [[] for _ in timeline["threads"]]
    unawaited: set[Slice] = set()
    for label, began, ended, thread, line, *rest in rows:
        category, name, details, own_line = labels[label]
        x = Slice(category, name, details, own_line or lines[line], max(began + shift, start), ended + shift)
        match rest:
            case [awaited]:
                x.category = "wait"
                x.name = f"wait for {name}"
                x.awaited = slices[awaited]
            case [key, members, is_async]:
                x.key = _plain(table[key])
                collectives[tuple(table[members] or ()), table[key]].setdefault(number, []).append(x)
                if not ended:
                    x.end = end
                    x.details = {**details, "unfinished": True}
                if is_async or not ended:
                    unawaited.add(x)
        x.end = max(x.start, x.end)
        slices.append(x)
        by_thread[thread].append(x)
    names = map(_plain, timeline["threads"])
    threads = [(name, _nested(own, unawaited)) for name, own in zip(names, by_thread, strict=True)]
    full_at = timeline["full_at"] + shift
    error = _plain(recorded["error"])
    return Rank(number, machine, start, end, timeline["dropped"], full_at, error, threads, _tracks(unawaited))


def _label(text: str) -> tuple[str, str, dict[str, object], str]:
    """Return a category, a name, details and a line."""
    category, name, details = json.loads(text)
    line = _plain(details.pop("line", ""))
    shown = {key: _plain(x) if isinstance(x, str) else x for key, x in details.items() if x != ""}
    return category, _plain(name), shown, line


def _nested(slices: list[Slice], unawaited: set[Slice]) -> list[Slice]:
    """Return one thread's slices in order, less the `unawaited`. Each learns its line and ops from its parent."""
    slices.sort(key=lambda x: (x.start, -x.end))
    stack: list[Slice] = []
    for x in slices:
        while stack and stack[-1].end <= x.start:
            stack.pop()
        parent = stack[-1] if stack else None
        if parent and x.key and parent.category in ("boxing", "routine"):
            x.line = parent.line
            x.details = {**x.details, "ops": parent.details.get("ops", "")}
        elif parent and not x.line:
            x.line = parent.line
        if x.awaited:
            x.key = x.awaited.key
        if x not in unawaited:
            if parent:
                # Another thread may have been the one to see a collective end, and a callback may run within it.
                x.end = min(x.end, parent.end)
                parent.inside += x.end - x.start
            stack.append(x)
    return [x for x in slices if x not in unawaited]


def _tracks(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Put each slice on the first track that is free when it starts."""
    tracks: list[list[Slice]] = []
    # Two heaps: each busy track after the time at which it comes free, and the free tracks.
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for x in sorted(slices, key=lambda x: x.start):
        while busy and busy[0][0] <= x.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append(x)
        heapq.heappush(busy, (x.end, track))
    return tracks


def _match(by_rank: Mapping[int, list[Slice]], clock_error: int, drift: float) -> None:
    """Give each event of one key its last arrival. Repeats of a key match first in, first out."""
    queues = {rank: collections.deque(sorted(own, key=lambda x: x.start)) for rank, own in by_rank.items()}
    while all(queues.values()):
        last = max(LastArrival(queue[0].start, rank) for rank, queue in queues.items())
        # An event that ended before another began was matched with a call that the profile did not keep.
        margin = clock_error + drift * last.time
        unmatched = [queue for queue in queues.values() if queue[0].end + margin < last.time]
        for queue in unmatched or queues.values():
            queue.popleft().arrival = None if unmatched else last
