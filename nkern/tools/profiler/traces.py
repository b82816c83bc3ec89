"""Writes the ranks' timelines in the JSON of Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from nkern.tools.profiler.timelines import Rank, Slice

FORMAT = "nkern-trace/1"

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def write(file: TextIO, ranks: Sequence[Rank], about: Mapping[str, Any]) -> None:
    """Write a process for each rank, and a track for each of its threads and lanes."""
    other = _encode({"format": FORMAT, **about})
    file.write(f'{{"otherData":{other},\n"displayTimeUnit":"ns",\n"traceEvents":[')
    for index, event in enumerate(_events(ranks)):
        file.write(f"{',' if index else ''}\n{_encode(event)}")
    file.write("\n]}\n")


def _events(ranks: Sequence[Rank]) -> Iterator[dict[str, Any]]:
    # Perfetto shows a process's number beside its name, where a small one would pass for a rank.
    first = 10 ** max(len(str(ranks[-1].rank)), 3)
    thread = 2 * first
    is_spread = len({rank.machine for rank in ranks}) > 1
    for rank in ranks:
        process = first + rank.rank
        title = f"rank {rank.rank}" + f" on machine {rank.machine}" * is_spread
        yield from _named("process", title, rank.rank, {"pid": process})
        block = {"error": rank.error, "dropped events": rank.dropped}
        whole = Slice("profile", "profile", {name: x for name, x in block.items() if x}, "", rank.start, rank.end)
        lanes = [("in flight", lane) for lane in rank.lanes]
        for order, (name, slices) in enumerate([*rank.threads, *lanes]):
            track = {"pid": process, "tid": (thread := thread + 1)}
            yield from _named("thread", name, order, track)
            for x in slices if order else [whole, *slices]:
                yield from _slices(x, track)


def _named(kind: str, name: str, order: int, track: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{kind}_name", **track, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **track, "args": {"sort_index": order}}


def _slices(x: Slice, track: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    def event(category: str, name: str, start: int, end: int, details: Mapping[str, Any]) -> dict[str, Any]:
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        return {"ph": "X", "cat": category, "name": name, **track, **times, "args": details}

    known = {name: text for name, text in (("line", x.line), ("key", x.key)) if text}
    yield event(x.category, x.name, x.start, x.end, {**x.details, **known})
    if (arrival := (x.awaited or x).arrival) and not x.inside:
        if x.met > x.start:
            yield event("waiting", f"waiting for rank {arrival[1]}", x.start, x.met, {"rank": arrival[1]})
        if x.end > x.met:
            yield event("moving", "moving data", x.met, x.end, {})
