"""Gives a plan's buffers their memory: in place where a source dies, and otherwise in one arena, by liveness."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from nkern.infer.ir.steps import AllReduceStep, RowStep, Step, WaitStep
from nkern.infer.ir.views import Buffer, BufferKind, View, aligned


def work_in_place(
    steps: Sequence[Step], outputs: Sequence[View | None], donated: Collection[int], loops: bool = False
) -> tuple[list[Step], list[View | None]]:
    """Let a step write over an operand that it reads last, at the same positions. Drop copies so made idle.

    A result that cannot do that takes the memory of a donated input of its size that is no longer needed. If
    the plan `loops`, or is a loop's body, so may a temporary: a carry then costs no more than it would unrolled.
    """
    reuse = _Reuse(steps, outputs, donated, loops)
    kept: list[Step] = []
    for index, step in enumerate(steps):
        overwrites = reuse.visit(step, index)
        if overwrites and isinstance(step, RowStep) and step.is_copy:
            continue
        is_renamed = not reuse.owners.keys().isdisjoint([view.buffer for view in step.views])
        kept.append(replace(step, views=tuple(map(reuse.renamed, step.views))) if is_renamed else step)
    results = [reuse.renamed(view) if view else None for view in outputs]
    for view in results:
        if view and view.buffer.kind is BufferKind.TEMPORARY:
            view.buffer.kind = BufferKind.OUTPUT
    return kept, results


class _Reuse:
    """Finds memory for each step's results, in order."""

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[View | None], donated: Collection[int], loops: bool
    ) -> None:
        # For a buffer that needs no memory of its own, the one whose memory it takes.
        self.owners: dict[Buffer, Buffer] = {}
        self._donated = donated
        self._lasting = {view.buffer for view in outputs if view}
        self._loops = loops
        # The outputs that are all of their buffers, each with the step that first writes it.
        whole = {view.buffer for view in outputs if view and view.is_whole}
        written = ((view.buffer, index) for index, step in enumerate(steps) for view in step.results)
        self._first_writes = dict(reversed([pair for pair in written if pair[0] in whole])) if loops else {}
        self._last_uses = _last_uses(steps)
        self._last_reads = {
            view.buffer: index for index, step in enumerate(steps) if type(step) is not WaitStep for view in step.views
        }
        self._written: set[Buffer] = set()
        # The donated inputs that are no longer needed, by size and device.
        self._spare: dict[tuple[int, str], list[Buffer]] = defaultdict(list)

    def visit(self, step: Step, index: int) -> bool:
        """Place a step's results, and return whether it writes over an operand."""
        # An all-reduce that is left running keeps its source until its wait, but may itself write over it.
        last = self._last_reads if type(step) is AllReduceStep else self._last_uses
        ending = dict.fromkeys([view.buffer for view in step.views if last[view.buffer] == index])
        unwanted = [x for x in ending if x not in self._lasting]
        dying = [x for x in unwanted if x.kind is BufferKind.TEMPORARY or self._is_donated(x)]
        overwrites = False
        results = step.results
        for result in results:
            buffer = result.buffer
            if buffer in self._written:
                continue
            free = [x for x in step.overwritable(result) if x in dying] if dying and dying != [buffer] else []
            if free:
                # A result that outlives the plan would rather have an input's memory than keep a temporary's.
                source = next(filter(self._is_donated, free), free[0])
                dying.remove(source)
                self.owners[buffer] = self.owners.get(source, source)
                overwrites = True
            elif self._spare[buffer.nbytes, buffer.device] and self._may_take_spare(result, index):
                self.owners[buffer] = self._spare[buffer.nbytes, buffer.device].pop()
        self._written.update([view.buffer for view in results])
        for buffer in dying:
            if self._donated and self._is_donated(buffer):
                self._spare[buffer.nbytes, buffer.device].append(self.owners.get(buffer, buffer))
        return overwrites

    def _may_take_spare(self, result: View, index: int) -> bool:
        """A temporary may only if it leaves enough for the outputs that are written while it lives."""
        buffer = result.buffer
        if buffer in self._lasting:
            return result.is_whole or buffer in self._first_writes
        if not self._loops or buffer.kind is not BufferKind.TEMPORARY or not buffer.nbytes or buffer.device != "cpu":
            return False
        end = self._last_uses[buffer]
        rivals = sum(x.nbytes == buffer.nbytes and index <= at <= end for x, at in self._first_writes.items())
        return rivals < len(self._spare[buffer.nbytes, buffer.device])

    def renamed(self, view: View) -> View:
        if view.buffer not in self.owners:
            return view
        return View(self.owners[view.buffer], view.dtype, view.shape, view.strides, view.offset, view.shifts)

    def _is_donated(self, buffer: Buffer) -> bool:
        owner = self.owners.get(buffer, buffer)
        return owner.kind is BufferKind.INPUT and owner.index in self._donated


def _last_uses(steps: Sequence[Step]) -> dict[Buffer, int]:
    return {view.buffer: index for index, step in enumerate(steps) for view in step.views}


def allocate(steps: Sequence[Step], device: str) -> int:
    """Place a device's temporaries in an arena, and return its size."""
    last_uses = _last_uses(steps)
    dying: dict[int, list[Buffer]] = defaultdict(list)
    unplaced = {x for x in last_uses if x.kind is BufferKind.TEMPORARY and x.device == device and x.nbytes}
    arena = _Arena()
    for index, step in enumerate(steps):
        for view in step.views:
            buffer = view.buffer
            if buffer in unplaced:
                unplaced.remove(buffer)
                dying[last_uses[buffer]].append(buffer)
                buffer.index = arena.take(aligned(buffer.nbytes, device))
        for buffer in dying[index]:
            arena.release(buffer.index, buffer.index + aligned(buffer.nbytes, device))
    return arena.size


class _Arena:
    """Gives out the first free range that is large enough."""

    def __init__(self) -> None:
        self.size = 0
        # The free ranges, in order. None of them touches the next.
        self._holes = [(0, 2**127)]

    def take(self, nbytes: int) -> int:
        at = next(at for at, (start, stop) in enumerate(self._holes) if stop - start >= nbytes)
        start, stop = self._holes[at]
        if start + nbytes < stop:
            self._holes[at] = (start + nbytes, stop)
        else:
            del self._holes[at]
        self.size = max(self.size, start + nbytes)
        return start

    def release(self, start: int, stop: int) -> None:
        holes = self._holes
        first = last = bisect.bisect(holes, (start, stop))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == stop:
            stop = holes[last][1]
            last += 1
        holes[first:last] = [(start, stop)]


def shareable_inputs(steps: Sequence[Step], outputs: Sequence[View | None]) -> list[set[int]]:
    """Return, for each output, the inputs whose very memory it could be given in place of its own."""
    first_writes: dict[Buffer, int] = {}
    last_reads: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        for view in step.views:
            if view.buffer.kind is BufferKind.OUTPUT:
                first_writes.setdefault(view.buffer, at)
            elif view.buffer.kind is BufferKind.INPUT:
                last_reads[view.buffer] = at

    def shareable(output: View | None) -> set[int]:
        if output is None or output.buffer not in first_writes:
            return set()
        at = first_writes[output.buffer]
        written = [view for view in steps[at].results if view.buffer is output.buffer]
        safe = steps[at].overwritable(written[0]) if len(written) == 1 else []
        return {buffer.index for buffer, read in last_reads.items() if read < at or (read == at and buffer in safe)}

    return [shareable(output) for output in outputs]
