"""What a profile prints: the top costs, where each rank's time went, and the slowest rank."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.comm.errors import ranks_text
from nkern.infer.layout.drawing import time_text
from nkern.infer.passes.table import columns, printable, share_text
from nkern.tools.profiler.timelines import Rank, Slice

# The most costs and the most ranks that are listed, and the most characters of a name.
_COSTS, _RANKS, _WIDTH = 10, 8, 44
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
    times: collections.Counter[int] = field(default_factory=collections.Counter)
    calls: int = 0
    waiting: int = 0


def horizon(ranks: Sequence[Rank]) -> int:
    """Return the time up to which every rank kept all its events."""
    return min((rank.full_at for rank in ranks if rank.dropped), default=max(rank.end for rank in ranks))


def spent(rank: Rank, until: int) -> Spent:
    """Return where a rank's time went."""
    slices = [x for _, own in rank.threads for x in own if x.category != "call"]
    layers = [
        [(x.start, x.met) for x in slices if x.category in _BLOCKED],
        [(x.start, x.end) for x in slices if x.category in _BLOCKED],
        [(x.start, x.end) for x in slices if x.category in (*_BLOCKED, "compile")],
        [(x.start, x.end) for x in slices],
        [(rank.start, rank.end)],
    ]
    totals = [0, *(_covered(layer, until) for layer in layers)]
    return Spent(*(totals[at] - totals[at - 1] for at in range(len(layers), 0, -1)))


def _covered(spans: Iterable[tuple[int, int]], until: int) -> int:
    total = reached = 0
    for start, end in sorted(spans):
        total += max(min(end, until) - max(start, reached), 0)
        reached = max(reached, end)
    return total


def text(path: str, ranks: Sequence[Rank], times: dict[int, Spent], absent: Sequence[int], limit: int) -> str:
    """Return the report."""
    until, size = horizon(ranks), len(ranks)
    order = sorted(times, key=lambda rank: -times[rank].outside)
    rows: list[tuple[str, ...]] = [("rank", "kernels", "compiling", "Python", "moving data", "waiting")]
    for rank in sorted(order if size <= _RANKS else [*order[: _RANKS - 1], order[-1]]):
        x = times[rank]
        rows.append((str(rank), *map(_time, (x.kernels, x.compiling, x.python, x.moving, x.waiting))))
    title = f"Profile of {size} rank{'s' * (size > 1)} over {_time(until)}, written to {printable(path, 4096)}"
    lines = [title, *_cost_lines(ranks, until), "", *columns(rows, ">>>>>>")]
    if size > _RANKS:
        lines.append(f"These are the {_RANKS - 1} slowest ranks and the quickest.")
    if size > 1:
        slowest, others = times[order[0]], [times[rank] for rank in order[1:]]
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
    return "\n".join(lines)


def _cost_lines(ranks: Sequence[Rank], until: int) -> list[str]:
    costs = collections.defaultdict[tuple[str, str, str], _Cost](_Cost)
    for rank in ranks:
        for x in (x for _, own in rank.threads for x in own if x.category != "call" and x.start < until):
            cost, own = (
                costs[x.category, _name(x), (x.awaited or x).line],
                max(min(x.end, until) - x.start - x.inside, 0),
            )
            cost.times[rank.rank] += own
            cost.calls += 1
            cost.waiting += min(x.met - x.start, own)
    rows = [("mean", "share", "most", "on rank", "calls", "waiting", "kind", "what", "line")]
    whole = sum(max(min(rank.end, until) - rank.start, 0) for rank in ranks) or 1
    for (category, name, line), cost in sorted(costs.items(), key=lambda item: -item[1].times.total())[:_COSTS]:
        total, ((worst, most),) = cost.times.total(), cost.times.most_common(1)
        times = (_time(total / len(ranks)), share_text(total, whole), _time(most), str(worst))
        waiting = _time(cost.waiting / len(ranks)) if category in _BLOCKED else ""
        rows.append((*times, f"{round(cost.calls / len(cost.times)):,}", waiting, category, name, line))
    return ["", *columns(rows, ">>>>>><<<")] if costs else []


def _name(x: Slice) -> str:
    ops = (x.awaited or x).details.get("ops") if x.category in _BLOCKED else ""
    return printable((x.awaited or x).name + (f", for {ops}" if ops else ""), _WIDTH)


def _time(nanoseconds: float) -> str:
    return time_text(nanoseconds / 1e9) if nanoseconds else "0"
