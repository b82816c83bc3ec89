"""The table that a plan prints as."""

import collections
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.drawing import bytes_text, for_terminal
from nkern.infer.layout.profile import H100
from nkern.infer.passes.steps import COPIES, Collective, Kernel, Parallel

if TYPE_CHECKING:
    from nkern.infer.passes.plan import Plan

# The most characters of a cell, and the most kinds of kernel that are listed under a shared launch.
_WIDTH, _MEMBERS = 72, 8
# A plan of more steps than the first of these shows only so many from its start, from its end, and by their time.
_LONG, _FIRST, _LAST, _DEAREST = 100, 15, 5, 12
# The marks for computing and for communicating, and how many make the longest bar and the strip.
_MARKS, _BAR, _STRIP = "█░", 10, 40


class Row(NamedTuple):
    """A line of a plan's table, its predicted time, and whether it communicates."""

    cells: tuple[str, ...]
    seconds: float = 0
    sends: bool = False


_HEAD = Row(("", "step", "what", "local result", "sends", "time", "line"))


def text(plan: "Plan", with_steps: bool = True, is_whole: bool = False) -> str:
    """Return a heading, a row for each step, and the memory, traffic and time in all."""
    memory = ", ".join(f"{bytes_text(nbytes)} of {name}" for name, nbytes in plan.memory.items())
    cores = _counted(range(plan.profile.on("cpu").cores), "core")
    if "cuda" in plan.arenas:
        memory += f"; {bytes_text(sum(plan.memory_on('cuda').values()))} on the GPU"
        cores += " and an H100, by its data sheet" if plan.profile.on("cuda") == H100 else " and the described GPU"
    counts = f"{_counted(plan.kernels, 'kernel')}, {_counted(plan.collectives, 'collective')}"
    lines = [
        f"Plan for rank {plan.rank}: {counts}",
        *(_step_lines(plan, is_whole) if with_steps else ()),
        f"Peak memory on this rank: {bytes_text(plan.peak_memory)} ({memory})",
    ]
    if plan.collectives:
        lines.append(f"Sent by this rank: {bytes_text(plan.traffic)}, in a predicted {time_text(_sending(plan))}")
    lines.append(f"Predicted time on {cores}: {time_text(plan.seconds)}")
    if isinstance(plan.profile, Cluster):
        width = plan.profile.ranks_per_machine
        machines = _counted(list({rank // width for x in plan.placements for rank in x.ranks}), "machine")
        lines.append(f"This is a prediction for {machines} of {width} ranks as described, not a measurement.")
    return for_terminal("\n".join(lines))


def sections(plan: "Plan", is_whole: bool) -> list[tuple[str, list[Row]]]:
    """Return the tables of a plan, each with its title and its row of headings. A long plan's middle is left out."""
    count, starts = len(plan.steps), dict[object, int]()
    rows = [_row(plan, number, starts) for number in range(count)]
    is_whole = is_whole or count <= _LONG
    listed = [_HEAD]
    for number, (step, row) in enumerate(zip(plan.steps, rows, strict=True)):
        if is_whole or not _FIRST <= number < count - _LAST:
            listed += [row, *map(Row, _member_rows(step) if isinstance(step, Parallel) else ())]
        elif number == _FIRST:
            listed.append(Row(("…", "", f"{count - _FIRST - _LAST:,} more steps, which table() lists", *[""] * 4)))
    found = [("", listed)] if is_whole else [("", listed), ("The steps that take most time:", _dearest(plan, rows))]
    return [(name, [x._replace(cells=tuple(map(printable, x.cells))) for x in own]) for name, own in found if count]


def _row(plan: "Plan", number: int, starts: dict[object, int]) -> Row:
    step, seconds = plan.steps[number], plan.step_seconds[number]
    if isinstance(step, Collective):
        cells = (f"{step.route}, for {step.ops[0]}", "", bytes_text(step.nbytes), time_text(seconds))
        starts[step.views[-1].buffer] = number
    elif isinstance(step, Parallel):
        blocks, gain = sum(step.estimate.blocks), time_text(step.estimate.gain)
        cells = (f"{len(step.kernels)} kernels in {blocks} blocks, saving {gain}", "", "", time_text(seconds))
    elif isinstance(step, Kernel):
        cells = (", ".join(step.ops), _result_text(step), "", time_text(seconds))
    elif step.kind in COPIES:
        size = f"{step.views[0].shape} {step.views[0].dtype}"
        cells = (f"{bytes_text(step.views[-1].buffer.nbytes)}, for {step.ops[0]}", size, "", time_text(seconds))
    else:
        cells = (f"for step {starts[step.views[-1].buffer]}", "", "", "")
    is_marked = isinstance(step, Kernel) and step.device == "cuda"
    return Row((str(number), "cuda " * is_marked + step.kind, *cells, step.line), seconds, isinstance(step, Collective))


def _dearest(plan: "Plan", rows: Sequence[Row]) -> list[Row]:
    """Return a row for each of the dearest sets of steps that are alike, as those of repeated layers are."""
    alike = collections.defaultdict(list)
    for step, row in zip(plan.steps, rows, strict=True):
        alike[*row.cells[1:4], step.line].append((row.seconds, step.nbytes if isinstance(step, Collective) else None))
    found = []
    for (*cells, line), members in alike.items():
        seconds, sent = sum(x for x, _ in members), [x for _, x in members if x is not None]
        totals = (bytes_text(sum(sent)) if sent else "", time_text(seconds))
        found.append(Row((f"{len(members):,} x", *cells, *totals, line), seconds, bool(sent)))
    found.sort(key=lambda row: -row.seconds)
    return [_HEAD, *found[:_DEAREST]]


def strip(plan: "Plan", parts: int) -> list[tuple[bool, int]]:
    """Cut the predicted time into equal parts, and return their runs: whether each communicates, and its length.

    A part that holds both kinds of step goes to the kind that is owed more, so the shares come out right.
    """
    ends = np.cumsum([0, *plan.step_seconds])
    sent = np.cumsum([0, *(x * isinstance(y, Collective) for x, y in zip(plan.step_seconds, plan.steps, strict=True))])
    owed = np.floor(np.interp(np.linspace(0, ends[-1], parts + 1), ends, sent) / ends[-1] * parts + 0.5)
    return [(sends, len(list(run))) for sends, run in itertools.groupby((np.diff(owed) > 0).tolist())]


def shares(plan: "Plan") -> tuple[str, str]:
    """Return the shares of the steps' time that go to computing and to communicating."""
    sending, total = _sending(plan), sum(plan.step_seconds)
    return f"computing {share_text(total - sending, total)}", f"communicating {share_text(sending, total)}"


def share_text(part: float, whole: float) -> str:
    """Return a share such as "12%"."""
    return "<1%" if 0 < part < whole / 200 else f"{part / (whole or 1):.0%}"


def _sending(plan: "Plan") -> float:
    return sum(x for step, x in zip(plan.steps, plan.step_seconds, strict=True) if isinstance(step, Collective))


def _step_lines(plan: "Plan", is_whole: bool) -> list[str]:
    lines, total = [], sum(plan.step_seconds)
    for name, (head, *rows) in sections(plan, is_whole):
        most = max(row.seconds for row in rows) or 1
        cells = [(*head.cells[:-1], "share", head.cells[-1])]
        for row in rows:
            bar = _MARKS[row.sends] * max(round(_BAR * row.seconds / most), row.sends)
            share = f"{share_text(row.seconds, total):>4} {bar}"
            cells.append((*row.cells[:-1], share if row.seconds or row.sends else "", row.cells[-1]))
        lines += [name] * bool(name) + columns(cells, "<" * len(cells[0]))
    if plan.collectives and total:
        key = ", ".join(f"{mark} {share}" for mark, share in zip(_MARKS, shares(plan), strict=True))
        lines.append(f"In order: {''.join(_MARKS[sends] * length for sends, length in strip(plan, _STRIP))}  {key}")
    return lines


def _member_rows(step: Parallel) -> list[tuple[str, ...]]:
    alike = collections.defaultdict(list)
    for kernel in step.kernels:
        alike[kernel.kind, ", ".join(kernel.ops), kernel.line].append(_result_text(kernel))
    rows: list[tuple[str, ...]] = [
        ("", f"  {kind}", ops, results[0] if len(results) == 1 else f"{len(results)} such", "", "", line)
        for (kind, ops, line), results in alike.items()
    ]
    return (
        rows if len(rows) <= _MEMBERS else [*rows[:_MEMBERS], ("", "", f"and {len(rows) - _MEMBERS} more", *("",) * 4)]
    )


def _result_text(step: Kernel) -> str:
    result = step.views[-1]
    shape = result.shape if step.shape is None else step.shape
    return f"{shape} {result.dtype}" + (f" and {len(step.results) - 1} more" if len(step.results) > 1 else "")


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Return the lines of a table. Each column keeps to the left, "<", or to the right, ">"."""
    formats = [f"{side}{max(map(len, cells))}" for side, cells in zip(sides, zip(*rows, strict=True), strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def printable(cell: str, width: int = _WIDTH) -> str:
    """Return text with its control characters escaped, cut to a width."""
    cell = cell if cell.isprintable() else repr(cell)[1:-1]
    return cell if len(cell) <= width else f"{cell[: width - 3]}..."


def _counted(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def time_text(seconds: float) -> str:
    """Return a time such as "3.0 ms"."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"
