"""Gives a plan's buffers their memory: in place where a source dies, and otherwise in one arena, by liveness."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from nkern.infer.ir.views import Buffer, View
from nkern.infer.passes.steps import Kernel, Step

# A cache line, and what cuBLAS likes best.
ALIGNMENTS = {"cpu": 64, "cuda": 256}


def aligned(nbytes: int, device: str = "cpu") -> int:
    """Round up to a device's alignment."""
    return nbytes + -nbytes % ALIGNMENTS[device]


def work_in_place(
    steps: Sequence[Step], outputs: Sequence[View | None], donated: Collection[int]
) -> tuple[list[Step], list[View | None]]:
    """Let a step write over an operand that it reads last, at the same positions. Drop copies so made idle.

    A result that cannot do that takes the memory of a donated input of its size that is no longer needed.
    """
    last_use = last_read = _last_uses(enumerate(steps))
    if any(step.kind == "wait" for step in steps):
        last_read = _last_uses((index, step) for index, step in enumerate(steps) if step.kind != "wait")
    lasting = {view.buffer for view in outputs if view}
    merged: dict[Buffer, Buffer] = {}
    written: set[Buffer] = set()
    spare: dict[tuple[int, str], list[Buffer]] = defaultdict(list)

    def renamed(view: View) -> View:
        home = merged.get(view.buffer)
        return View(home, view.dtype, view.shape, view.strides, view.offset, view.shifts) if home else view

    def is_donated(buffer: Buffer) -> bool:
        home = merged.get(buffer, buffer)
        return home.kind == "input" and home.index in donated

    kept: list[Step] = []
    for index, step in enumerate(steps):
        # An all-reduce that is left running keeps its source until its wait, but may itself write over it.
        last = last_read if step.kind == "all_reduce" else last_use
        dying = {view.buffer: None for view in step.views if last[view.buffer] == index}
        dying = {b: None for b in dying if b not in lasting and (is_donated(b) or b.kind == "temporary")}
        is_idle = False
        for result in [view for view in step.results if view.buffer not in written]:
            # A result that outlives the plan would rather have an input's memory than keep a temporary's.
            free = sorted((b for b in overwritable(step, result) if b in dying), key=lambda b: not is_donated(b))
            if free:
                del dying[free[0]]
                merged[result.buffer] = merged.get(free[0], free[0])
                is_idle = isinstance(step, Kernel) and [line.op for line in step.program] == ["load", "store"]
            elif result.buffer in lasting and result.is_whole and (fitting := spare[result.buffer.nbytes, step.device]):
                merged[result.buffer] = fitting.pop()
        written.update(view.buffer for view in step.results)
        for buffer in filter(is_donated, dying):
            spare[buffer.nbytes, buffer.device].append(merged.get(buffer, buffer))
        if not is_idle:
            is_renamed = any(view.buffer in merged for view in step.views)
            kept.append(replace(step, views=tuple(map(renamed, step.views))) if is_renamed else step)
    results = [renamed(view) if view else None for view in outputs]
    for view in results:
        if view and view.buffer.kind == "temporary":
            view.buffer.kind = "output"
    return kept, results


def _last_uses(steps: Iterable[tuple[int, Step]]) -> dict[Buffer, int]:
    return {view.buffer: index for index, step in steps for view in step.views}


def overwritable(step: Step, result: View) -> list[Buffer]:
    """Return the buffers that a step reads only at the position that it is about to write in `result`."""
    if step.kind == "all_reduce" and step.device == "cpu":
        source = step.views[0]
        is_own = source.buffer.kind == "temporary" and source.is_whole and source.strides == result.strides
        return [source.buffer] if is_own else []
    if not isinstance(step, Kernel) or not step.program or not result.is_whole:
        return []
    loaded = {line.operand for line in step.program if line.op == "load"}
    safe: dict[Buffer, bool] = {}
    for index, view in enumerate(step.views):
        same = index in loaded and view.strides == result.strides and view.buffer.nbytes == result.buffer.nbytes
        safe[view.buffer] = safe.get(view.buffer, True) and same and view.is_whole
    return [buffer for buffer, is_safe in safe.items() if is_safe and buffer.device == step.device]


def allocate(steps: Sequence[Step], device: str) -> int:
    """Place a device's temporaries in an arena, and return its size."""
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, index in _last_uses(enumerate(steps)).items():
        dying[index].append(buffer)
    placed: set[Buffer] = set()
    holes = [(0, 2**127)]
    size = 0
    for index, step in enumerate(steps):
        for buffer in (view.buffer for view in step.views):
            if (buffer.kind, buffer.device) == ("temporary", device) and buffer.nbytes and buffer not in placed:
                placed.add(buffer)
                needed = aligned(buffer.nbytes, device)
                at = next(at for at, (start, stop) in enumerate(holes) if stop - start >= needed)
                buffer.index, stop = holes[at]
                holes[at : at + 1] = [(buffer.index + needed, stop)] if buffer.index + needed < stop else []
                size = max(size, buffer.index + needed)
        for buffer in dying[index]:
            if buffer in placed:
                _release(holes, buffer.index, buffer.index + aligned(buffer.nbytes, device))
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
