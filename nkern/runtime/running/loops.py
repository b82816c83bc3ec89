"""Runs a loop's step: the plans of its segments, again and again, on the arrays of the run that it is part of.

Python does that here for a GPU, a pipeline, micro-batches and a profile. `native` does it for the rest.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray
from nkern.backends.buffer_map import BufferMap, find_arrays
from nkern.comm.timeline import timelines
from nkern.infer.dtypes import Array
from nkern.infer.passes.loops import LoopStep
from nkern.infer.passes.plan import Plan
from nkern.infer.primitives.loops import Cond, Range
from nkern.runtime.running.bound_steps import RunFrame
from nkern.runtime.running.checks import can_log
from nkern.runtime.running.fault_log import FaultLog
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loop_fingerprints import Fingerprints
from nkern.runtime.running.loop_segments import Binder, Segment, Segments

if TYPE_CHECKING:
    from nkern.runtime.running.native.driver import NativeLoop


class _Arrays(NamedTuple):
    """What this rank holds during one run of a loop.

    Attributes:
        lasting: by slot, the loop's operands and results. A carry moves to wherever its last iteration left it.
        in_flight: by iteration and slot, what one segment has left for a later one.
    """

    lasting: dict[int, AnyArray]
    in_flight: dict[tuple[int, int], AnyArray]


class BoundLoop(Segments):
    """A loop. It runs even after a fault, which its collectives then pass on."""

    def __init__(self, step: LoopStep, buffers: BufferMap, outer: Plan, bind: Binder) -> None:
        super().__init__(step, outer, bind)
        self._refs = buffers.refs(step.views)
        self._can_log = self.can_fault and can_log(step)

    @functools.cached_property
    def _native(self) -> "NativeLoop | None":
        """It is made when first run, which a loop inside a native one never is."""
        if not self.can_be_native:
            return None
        # This import loads the compiler.
        from nkern.runtime.running.native.driver import NativeLoop

        return NativeLoop(self)

    def run(self, frame: RunFrame) -> None:
        """Run every iteration."""
        views = find_arrays(self._refs, frame.arrays, frame.numbers)
        fingerprints = None if frame.ledger is None else Fingerprints(self.recipes, frame.ledger, frame.numbers)
        # A profile times each step, and a fault leaves only the collectives to be failed.
        native = None if timelines or (frame.ledger and frame.ledger.fault) else self._native
        if native is None or not native.run(views, frame.numbers, frame.ledger, fingerprints):
            self._run_in_python(frame, views, fingerprints)
        if fingerprints is not None:
            fingerprints.finish()

    def _run_in_python(self, frame: RunFrame, views: list[AnyArray], fingerprints: Fingerprints | None) -> None:
        destinations = dict(zip(self.slots, views, strict=False))
        arenas = views[len(destinations) :]
        for slot in self.stacks if self.has_gaps else ():
            destinations[slot][...] = 0
        arrays = _Arrays(dict(destinations), {})
        numbers = list(frame.numbers)
        # An outer loop's log serves this one too.
        own_log = FaultLog() if self._can_log and frame.ledger is None and frame.log is None else None
        log = frame.log or own_log
        for iteration, body, at in self._order(arrays, frame.ledger):
            segment = self.bodies[body][at]
            if self.counter is not None:
                numbers[self.counter] = iteration
            inputs = [*self._inputs(segment, iteration, arrays), *segment.work_out(numbers), *arenas]
            if fingerprints is None:
                outputs = segment.executable.run(inputs, numbers, [], None, None, log)
            else:
                ledger = fingerprints.ledger(segment.recipes, numbers)
                outputs = segment.executable.run(inputs, numbers, [], None, ledger, None)
                fingerprints.note(segment.recipes, ledger)
            self._store(segment, iteration, outputs, arrays)
            # What the next run would overwrite or allocate again must not be kept alive.
            del inputs, outputs
        if own_log is not None:
            own_log.read()
        self._write_back(arrays, destinations)

    def _order(self, arrays: _Arrays, ledger: Ledger | None) -> Iterator[tuple[int, int, int]]:
        """Give the iteration, the body and the segment of each run of a plan."""
        if self.loop.op.is_counted:
            yield from self.loop.order()
            return
        # After a fault the kernels are skipped, so what steers the loop is no longer computed.
        runs = self._steered(arrays)
        while not (ledger and ledger.fault):
            run = next(runs, None)
            if run is None:
                return
            yield run
        self.pass_on_fault(ledger)

    def _steered(self, arrays: _Arrays) -> Iterator[tuple[int, int, int]]:
        op = self.loop.op
        # What steers a loop is on the host.
        on_host = cast(dict[int, Array], arrays.lasting)
        controls = [on_host[slot].item() for slot in range(len(op.needs) - op.controls, len(op.needs))]
        if isinstance(op, Cond):
            yield 0, int(controls[0]), 0
        elif isinstance(op, Range):
            yield from ((iteration, 0, 0) for iteration in range(*controls))
        else:
            while on_host[0].item():
                yield 0, 0, 0

    def _inputs(self, segment: Segment, iteration: int, arrays: _Arrays) -> list[Any]:
        """A segment's input that this rank does not hold, or does not read, is None."""
        inputs: list[AnyArray | None] = []
        for slot, shape in zip(segment.planned.reads, segment.shapes, strict=True):
            if shape is None:
                inputs.append(None)
            elif slot in self.sequences:
                rows = _rows(arrays.lasting[slot], iteration - self.sequences[slot], self.loop.op.count)
                inputs.append((rows if rows.flags.c_contiguous else memory.copy(rows)).reshape(shape))
            elif slot in arrays.lasting:
                inputs.append(arrays.lasting[slot])
            else:
                inputs.append(arrays.in_flight[iteration, slot])
        return inputs

    def _store(self, segment: Segment, iteration: int, outputs: list[AnyArray], arrays: _Arrays) -> None:
        for at in segment.copies:
            outputs[at] = memory.copy(outputs[at])
        for slot, output in zip(segment.planned.writes, outputs, strict=False):
            if slot in self.stacks:
                rows = _rows(arrays.lasting[slot], iteration - self.stacks[slot], self.loop.op.count)
                # A scan's row has lost its first axis, and a GPU's arrays do not broadcast.
                target = rows if rows.ndim == output.ndim else rows.reshape(output.shape)
                target[...] = output
            elif slot in arrays.lasting:
                arrays.lasting[slot] = output
            elif output is not None:
                arrays.in_flight[iteration, slot] = output
        for slot in segment.planned.frees:
            arrays.in_flight.pop((iteration, slot), None)

    def _write_back(self, arrays: _Arrays, destinations: dict[int, AnyArray]) -> None:
        carries = range(self.loop.op.carries)
        moved = {at: arrays.lasting[at] for at in carries if arrays.lasting.get(at) is not destinations.get(at)}
        # One of these may be where another has to go.
        for slot in self.exchanged.intersection(moved):
            moved[slot] = memory.copy(moved[slot])
        for slot, array in moved.items():
            destinations[slot][...] = array


def _rows(shard: AnyArray, first: int, count: int) -> AnyArray:
    """Return every `count`-th row of a shard from a row that may lie before it."""
    return shard[(slice(first % count, None, count),)]
