"""What a profile prints: the top costs, where each rank's time went, and the slowest rank."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.comm.errors import ranks_text
from nkern.infer.layout.columns import WIDTH, columns, unbroken, wrapped
from nkern.infer.layout.drawing import time_text
from nkern.infer.passes.table import counted, printable, share_text
from nkern.tools.profiler.merging import Interval, Rank, Slice

# The most costs and the most ranks that are listed, and the most characters of a name.
_COSTS = 10
_RANKS = 8
_WIDTH = 44
# The categories of the events in which a thread is blocked.
_BLOCKED = ("collective", "wait")


class Spent(NamedTuple):
    """The nanoseconds of a rank's time. If its threads did several at once, it counts as the last of those."""

    python: int
    kernels: int
    compiling: int
    moving: int
    waiting: int

    @property
    def outside(self) -> int:
        """The time outside collectives."""
        return self.python + self.kernels + self.compiling


@dataclass
class _Cost:
    """The events of one kind, name and line. `times` has each rank's total."""

    times: collections.Counter[int] = field(default_factory=collections.Counter)
    calls: int = 0
    waiting: int = 0


def horizon(ranks: Sequence[Rank]) -> int:
    """Return the time up to which every rank kept all its events."""
    return min((rank.full_at for rank in ranks if rank.dropped), default=max(rank.end for rank in ranks))


def spent(rank: Rank, until: int) -> Spent:
    """Return where a rank's time went."""
    slices = _work(rank)
    blocked = [x for x in slices if x.category in _BLOCKED]
    compiles = [x for x in slices if x.category == "compile"]
    # Each of these times includes the one before it.
    waiting = _covered([(x.start, x.waited_until) for x in blocked], until)
    in_collectives = _covered([(x.start, x.end) for x in blocked], until)
    with_compiles = _covered([(x.start, x.end) for x in (*blocked, *compiles)], until)
    with_kernels = _covered([(x.start, x.end) for x in slices], until)
    whole = _covered([(rank.start, rank.end)], until)
    return Spent(
        python=whole - with_kernels,
        kernels=with_kernels - with_compiles,
        compiling=with_compiles - in_collectives,
        moving=in_collectives - waiting,
        waiting=waiting,
    )


def _work(rank: Rank) -> list[Slice]:
    """Return the slices of a rank's threads, less the calls, which only enclose others."""
    return [x for _, own in rank.threads for x in own if x.category != "call"]


def _covered(spans: Iterable[Interval], until: int) -> int:
    """Return the time before `until` that lies in any of the spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(min(end, until) - max(start, reached), 0)
        reached = max(reached, end)
    return total


def text(path: str, ranks: Sequence[Rank], times: dict[int, Spent], absent: Sequence[int], limit: int) -> str:
    """Return the report."""
    until = horizon(ranks)
    size = len(ranks)
    order = sorted(times, key=lambda rank: -times[rank].outside)
    rows: list[tuple[str, ...]] = [("rank", "kernels", "compiling", "Python", "moving data", "waiting")]
    listed = order if size <= _RANKS else [*order[: _RANKS - 1], order[-1]]
    for rank in sorted(listed):
        x = times[rank]
        rows.append((str(rank), *map(_time, (x.kernels, x.compiling, x.python, x.moving, x.waiting))))
    # The path is never cut, so that it can be copied.
    heading = [f"Profile of {counted(size, 'rank')} over {_time(until)}, written to", printable(path, 4096)]
    if len(title := " ".join(heading)) <= WIDTH:
        heading = [title]
    tables = [*_cost_lines(ranks, until), "", *columns(rows, ">>>>>>")]
    lines = []
    if size > _RANKS:
        lines.append(f"These are the {_RANKS - 1} slowest ranks and the quickest.")
    if size > 1:
        slowest, *others = (times[rank] for rank in order)
        lines.append(
            f"Slowest: rank {order[0]}, with {_time(slowest.outside)} outside collectives. The others averaged "
            f"{_time(sum(x.outside for x in others) / len(others))}, "
            f"and waited {_time(sum(x.waiting for x in others) / len(others))}."
        )
    if full := [rank for rank in ranks if rank.dropped]:
        lines.append(
            f"{sum(rank.dropped for rank in full):,} events were dropped on {ranks_text([x.rank for x in full])}, "
            f"past the limit of {limit:,} for a rank. These figures cover the first {_time(until)} of "
            f"{_time(max(rank.end for rank in ranks))}. Profile fewer steps, or raise max_events."
        )
    for error in dict.fromkeys(rank.error for rank in ranks if rank.error):
        lines.append(f"{error} ended the block on {ranks_text([x.rank for x in ranks if x.error == error])}.")
    if absent:
        lines.append(f"Nothing is shown of {ranks_text(absent)}, which had not left the block.")
    notes = [part for line in lines for part in wrapped(line, indent="  ")]
    return "\n".join([*heading, *tables, *notes])


def _cost_lines(ranks: Sequence[Rank], until: int) -> list[str]:
    costs = collections.defaultdict[tuple[str, str, str], _Cost](_Cost)
    for rank in ranks:
        for x in _work(rank):
            if x.start >= until:
                continue
            own_time = max(min(x.end, until) - x.start - x.inside, 0)
            cost = costs[x.category, _name(x), x.subject.line]
            cost.times[rank.rank] += own_time
            cost.calls += 1
            cost.waiting += min(x.waited_until - x.start, own_time)
    if not costs:
        return []
    rows = [("mean", "share", "most", "rank", "calls", "waiting", "what")]
    whole = sum(max(min(rank.end, until) - rank.start, 0) for rank in ranks) or 1
    largest_first = sorted(costs.items(), key=lambda item: -item[1].times.total())
    for (category, name, line), cost in largest_first[:_COSTS]:
        total = cost.times.total()
        worst_rank, most = cost.times.most_common(1)[0]
        mean = _time(total / len(ranks))
        calls = f"{round(cost.calls / len(cost.times)):,}"
        waiting = _time(cost.waiting / len(ranks)) if category in _BLOCKED else ""
        share = share_text(total, whole)
        what = f"{category}: {name} {unbroken(f'at {line}')}" if line else f"{category}: {name}"
        rows.append((mean, share, _time(most), str(worst_rank), calls, waiting, what))
    return ["", *columns(rows, ">>>>>>~")]


def _name(x: Slice) -> str:
    ops = x.subject.details.get("ops") if x.category in _BLOCKED else ""
    return printable(f"{x.subject.name}, for {ops}" if ops else x.subject.name, _WIDTH)


def _time(nanoseconds: float) -> str:
    return time_text(nanoseconds / 1e9) if nanoseconds else "0"
