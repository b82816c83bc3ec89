"""Writes the ranks' timelines in the JSON of Chrome's Trace Event Format, which Perfetto opens."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TextIO

from nkern.tools.profiler.merging import Rank, Slice

FORMAT = "nkern-trace/1"

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def write(file: TextIO, ranks: Sequence[Rank], about: Mapping[str, object]) -> None:
    """Write a process for each rank, and a track for each of its threads and async tracks."""
    other = _encode({"format": FORMAT, **about})
    file.write(f'{{"otherData":{other},\n"displayTimeUnit":"ns",\n"traceEvents":[')
    for index, event in enumerate(_events(ranks)):
        separator = ",\n" if index else "\n"
        file.write(separator + _encode(event))
    file.write("\n]}\n")


def _events(ranks: Sequence[Rank]) -> Iterator[dict[str, object]]:
    # Perfetto shows a process's number beside its name, where a small one would pass for a rank.
    first = 10 ** max(len(str(ranks[-1].rank)), 3)
    thread_ids = itertools.count(2 * first + 1)
    is_spread = len({rank.machine for rank in ranks}) > 1
    for rank in ranks:
        process = first + rank.rank
        title = f"rank {rank.rank} on machine {rank.machine}" if is_spread else f"rank {rank.rank}"
        yield from _named("process", title, rank.rank, {"pid": process})
        block = {"error": rank.error, "dropped events": rank.dropped}
        whole = Slice("profile", "profile", {name: x for name, x in block.items() if x}, "", rank.start, rank.end)
        in_flight = [("in flight", slices) for slices in rank.async_tracks]
        for order, (name, slices) in enumerate([*rank.threads, *in_flight]):
            track = {"pid": process, "tid": next(thread_ids)}
            yield from _named("thread", name, order, track)
            if order == 0:
                yield from _slices(whole, track)
            for x in slices:
                yield from _slices(x, track)


def _named(kind: str, name: str, order: int, track: Mapping[str, int]) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": f"{kind}_name", **track, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **track, "args": {"sort_index": order}}


def _slices(x: Slice, track: Mapping[str, int]) -> Iterator[dict[str, object]]:
    def event(category: str, name: str, start: int, end: int, details: Mapping[str, object]) -> dict[str, object]:
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        return {"ph": "X", "cat": category, "name": name, **track, **times, "args": details}

    known = {name: text for name, text in (("line", x.line), ("key", x.key)) if text}
    yield event(x.category, x.name, x.start, x.end, {**x.details, **known})
    arrival = x.subject.arrival
    if arrival and not x.inside:
        if x.waited_until > x.start:
            yield event("waiting", f"waiting for rank {arrival.rank}", x.start, x.waited_until, {"rank": arrival.rank})
        if x.end > x.waited_until:
            yield event("moving", "moving data", x.waited_until, x.end, {})
