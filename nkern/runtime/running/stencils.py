"""Runs a stencil loop: sweep after sweep, each once its halos are filled. A sweep takes far longer than Python."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from nkern.arrays import memory
from nkern.backends.buffer_map import BufferMap, find_arrays
from nkern.infer.dtypes import Array
from nkern.infer.ir.steps import Step
from nkern.infer.ir.sweeps import StencilLoopStep
from nkern.infer.passes.plan import Plan
from nkern.runtime.running.bound_steps import RunFrame
from nkern.runtime.running.loop_segments import Binder, BoundPlan


class BoundStencilLoop:
    """A stencil loop. It runs even after a fault, which its exchanges then pass on."""

    def __init__(self, step: StencilLoopStep, buffers: BufferMap, outer: Plan, bind: Binder) -> None:
        self._schedule = schedule = step.schedule
        self._refs = buffers.refs(step.views)
        self._operands = len(step.operands)
        self._bind = bind
        # Its steps have no temporaries, so any input serves as their arena.
        inputs = (None,) * len(schedule.slots)
        self._plan = replace(outer, steps=(), inputs=inputs, outputs=(), arenas={}, arena_inputs={"cpu": 0})
        self._start = self._bound(schedule.start)
        self._finish = self._bound(schedule.finish)
        # By the iterations that they make. Most loops end with a shorter one.
        self._sweeps: dict[int, BoundPlan] = {}
        depth = schedule.sweep.iterations
        self._sweep(depth)
        if schedule.count is not None and schedule.count % depth:
            self._sweep(schedule.count % depth)

    def _bound(self, steps: Sequence[Step]) -> BoundPlan:
        return self._bind(replace(self._plan, steps=tuple(steps)))

    def _sweep(self, iterations: int) -> BoundPlan:
        if iterations not in self._sweeps:
            sweep = self._schedule.sweep.shortened(iterations)
            # NumPy would spend longer on calling a tile's kernels than the cache could save.
            kernels: Sequence[Step] = [sweep] if self._start.is_compiled else sweep.untiled()
            self._sweeps[iterations] = self._bound([*self._schedule.exchange, *kernels])
        return self._sweeps[iterations]

    def run(self, frame: RunFrame) -> None:
        """Run every iteration."""
        schedule = self._schedule
        views = find_arrays(self._refs, frame.arrays, frame.numbers)
        arrays = [views[view] for view in schedule.slots]
        ledger = frame.ledger
        self._start.run(arrays, (), [], None, ledger, None)
        count = schedule.count
        if count is None and ledger is not None and ledger.fault:
            # The bounds may not have been computed. One sweep's exchanges pass the fault on.
            count = 1
        elif count is None:
            lower, upper = cast(list[Array], views[self._operands - 2 : self._operands])
            count = upper.item() - lower.item()
        for done in range(0, count, schedule.sweep.iterations):
            iterations = min(schedule.sweep.iterations, count - done)
            row = count - 1 - done if schedule.reverse else done
            self._sweep(iterations).run(arrays, (row,), [], None, ledger, None)
            for _ in range(iterations):
                arrays = [arrays[slot] for slot in schedule.successors]
            if schedule.count is None and ledger is not None and ledger.fault:
                # The rank that the fault came from has stopped too.
                break
        if all(arrays[working] is arrays[result] for working, result in schedule.carries):
            return
        for working, result in schedule.carries:
            if any(arrays[working] is arrays[other] for _, other in schedule.carries if other != result):
                # Carries that have swapped would overwrite each other.
                arrays[working] = memory.copy(arrays[working])
        self._finish.run(arrays, (), [], None, ledger, None)
