"""Gives a plan's buffers their memory: in place where a source dies, and otherwise in one arena, by liveness."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from nkern.infer.plan.steps import Kernel, Step
from nkern.infer.plan.views import Buffer, View

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    """Round up to a whole number of cache lines."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def work_in_place(
    steps: Sequence[Step], outputs: Sequence[View | None], donated: Collection[int]
) -> tuple[list[Step], list[View | None]]:
    """Let a row kernel write over an operand that it reads last, at the same positions. Drop copies so made idle."""
    last_use = {view.buffer: index for index, step in enumerate(steps) for view in step.views}
    last_use.update({view.buffer: len(steps) for view in outputs if view})
    merged: dict[Buffer, Buffer] = {}
    written: set[Buffer] = set()

    def renamed(view: View) -> View:
        return replace(view, buffer=merged[view.buffer]) if view.buffer in merged else view

    kept: list[Step] = []
    for index, step in enumerate(steps):
        result = step.views[-1]
        is_new = result.buffer not in written
        written.add(result.buffer)
        if isinstance(step, Kernel) and step.kind == "rows" and is_new and result.is_whole:
            for buffer in _overwritable(step):
                home = merged.get(buffer, buffer)
                owned = home.kind == "temporary" or (home.kind == "input" and home.index in donated)
                if owned and last_use[buffer] == index:
                    merged[result.buffer] = home
                    break
            if result.buffer in merged and [line.op for line in step.program] == ["load", "store"]:
                continue
        kept.append(replace(step, views=tuple(map(renamed, step.views))))
    return kept, [renamed(view) if view else None for view in outputs]


def _overwritable(kernel: Kernel) -> list[Buffer]:
    """Return the buffers that a kernel reads only at the position that it is about to write."""
    result = kernel.views[-1]
    safe: dict[Buffer, bool] = {}
    for line in kernel.program[:-1]:
        if line.operand is not None:
            view = kernel.views[line.operand]
            same = view.is_whole and view.strides == result.strides and view.buffer.nbytes == result.buffer.nbytes
            safe[view.buffer] = safe.get(view.buffer, True) and same and line.op == "load"
    return [buffer for buffer, is_safe in safe.items() if is_safe]


def allocate(steps: Sequence[Step], outputs: Sequence[View | None]) -> int:
    """Mark the buffers that outlive the plan, place the other temporaries in an arena, and return its size."""
    for view in outputs:
        if view and view.buffer.kind == "temporary":
            view.buffer.kind = "output"
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, index in {view.buffer: index for index, step in enumerate(steps) for view in step.views}.items():
        dying[index].append(buffer)
    placed: set[Buffer] = set()
    holes = [(0, 2**62)]
    size = 0
    for index, step in enumerate(steps):
        for buffer in (view.buffer for view in step.views):
            if buffer.kind == "temporary" and buffer.nbytes and buffer not in placed:
                placed.add(buffer)
                needed = aligned(buffer.nbytes)
                at = next(at for at, (start, stop) in enumerate(holes) if stop - start >= needed)
                buffer.index, stop = holes[at]
                holes[at : at + 1] = [(buffer.index + needed, stop)] if buffer.index + needed < stop else []
                size = max(size, buffer.index + needed)
        for buffer in dying[index]:
            if buffer in placed:
                _release(holes, buffer.index, buffer.index + aligned(buffer.nbytes))
    return size


def _release(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    first = last = bisect.bisect(holes, (start, stop))
    if first and holes[first - 1][1] == start:
        first -= 1
        start = holes[first][0]
    if last < len(holes) and holes[last][0] == stop:
        stop = holes[last][1]
        last += 1
    holes[first:last] = [(start, stop)]
