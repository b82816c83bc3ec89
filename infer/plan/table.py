"""The table that a plan prints as."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nkern.infer.cluster import Cluster
from nkern.infer.plan.steps import COPIES, Collective, Kernel, Parallel
from nkern.infer.profile import H100

if TYPE_CHECKING:
    from nkern.infer.plan.plan import Plan

# The most characters of a cell, and the most kinds of kernel that are listed under a shared launch.
_WIDTH, _MEMBERS = 72, 8


def text(plan: "Plan", with_steps: bool = True) -> str:
    """Return a heading, a row for each step, and the memory, traffic and time in all."""
    memory = ", ".join(f"{bytes_text(nbytes)} of {name}" for name, nbytes in plan.memory.items())
    cores = _counted(range(plan.profile.on("cpu").cores), "core")
    if "cuda" in plan.arenas:
        memory += f"; {bytes_text(sum(plan.memory_on('cuda').values()))} on the GPU"
        cores += " and an H100, by its data sheet" if plan.profile.on("cuda") == H100 else " and the described GPU"
    counts = f"{_counted(plan.kernels, 'kernel')}, {_counted(plan.collectives, 'collective')}"
    lines = [
        f"Plan for rank {plan.rank}: {counts}",
        *(_step_lines(plan) if with_steps else ()),
        f"Peak memory on this rank: {bytes_text(plan.peak_memory)} ({memory})",
    ]
    if plan.collectives:
        seconds = sum(x for step, x in zip(plan.steps, plan.step_seconds, strict=True) if isinstance(step, Collective))
        lines.append(f"Sent by this rank: {bytes_text(plan.traffic)}, in a predicted {time_text(seconds)}")
    lines.append(f"Predicted time on {cores}: {time_text(plan.seconds)}")
    if isinstance(plan.profile, Cluster):
        width = plan.profile.ranks_per_machine
        machines = _counted(list({rank // width for x in plan.placements for rank in x.ranks}), "machine")
        lines.append(f"This is a prediction for {machines} of {width} ranks as described, not a measurement.")
    return "\n".join(lines)


def _step_lines(plan: "Plan") -> list[str]:
    rows: list[tuple[str, ...]] = [("", "step", "what", "local result", "sends", "time", "line")]
    starts: dict[object, int] = {}
    for number, (step, seconds) in enumerate(zip(plan.steps, plan.step_seconds, strict=True)):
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
        rows.append((str(number), "cuda " * is_marked + step.kind, *cells, step.line))
        rows += _member_rows(step) if isinstance(step, Parallel) else []
    return columns([tuple(map(printable, row)) for row in rows], "<" * len(rows[0]))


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


def bytes_text(nbytes: int) -> str:
    """Return a size such as "3.0 KiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
