"""A plan made ready to run: each step is bound, by a back end or by the runtime, to a function of a run's frame."""

import copy
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nkern.arrays import memory, workspaces
from nkern.arrays.devices import HOST, AnyArray
from nkern.backends.buffer_map import BufferMap, Numbers, find_arrays
from nkern.backends.interface import ArrayStep, Backend, Settings
from nkern.backends.registry import backends_for
from nkern.comm import timeline
from nkern.comm.timeline import timelines
from nkern.infer import errors
from nkern.infer.ir.steps import Collective, Kernel, ParallelStep, RoutineStep, Step, WaitStep
from nkern.infer.ir.sweeps import StencilLoopStep
from nkern.infer.ir.views import Buffer
from nkern.infer.passes.loops import LoopStep
from nkern.infer.passes.plan import Plan
from nkern.runtime.cores import thread_count
from nkern.runtime.running import timing
from nkern.runtime.running.bound_steps import BoundCollective, RunFrame, Task
from nkern.runtime.running.checks import Checks, Report, overwritten_by
from nkern.runtime.running.fault_log import FaultLog
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loops import BoundLoop
from nkern.runtime.running.resized_steps import BoundResized
from nkern.runtime.running.stencils import BoundStencilLoop

# An eager call that touches fewer elements than this is over before a compiler could have been imported.
COMPILED_FROM = 2**14
# Whoever uses `jit` or a kernel has asked for machine code.
ASKED_FROM = 0

# A rank that holds none of a tensor has None for its shard. No step reads those, and testing would slow each call.
Shard = AnyArray | Any


def compiles(plan: Plan, is_asked: bool) -> bool:
    """Return whether to compile a plan. It depends on logical shapes alone, so every rank and layout agrees."""
    forced = os.environ.get("NKERN_TARGET", "")
    if forced not in ("", "compiled", "numpy"):
        raise errors.SetupError(f"NKERN_TARGET is {forced!r}.", 'Unset it, or set it to "compiled" or "numpy".')
    if forced:
        return forced == "compiled"
    return plan.work >= (ASKED_FROM if is_asked else COMPILED_FROM)


class Caller(NamedTuple):
    """Whom a plan is run for.

    Attributes:
        name: what a profile calls its runs.
        wants_code: whether it is compiled however small it is.
        is_eager: whether it serves every line that makes its call, and not only those that were traced.
        threads: if given, it is compiled for so many, whatever its size and `NKERN_TARGET`.
    """

    name: str = "job"
    wants_code: bool = False
    is_eager: bool = False
    threads: int | None = None


class Executable:
    """Runs one plan, from any number of threads at once.

    Attributes:
        overwritten: the inputs that it writes to.
        is_compiled: whether its kernels are machine code, where they have that form.
        can_fault: whether it checks indices as it runs.
        is_small: whether it is one kernel that NumPy evaluates into new arrays, which needs no workspace.
        buffers, tasks, workspace_bytes: what a native loop makes its code from, if this is a body.
    """

    def __init__(self, plan: Plan, caller: Caller) -> None:
        self._plan = plan
        self._caller = caller
        self.is_compiled = caller.threads is not None or compiles(plan, caller.wants_code)
        self.overwritten = overwritten_by(plan.steps)
        self.buffers = buffers = BufferMap(plan)
        # The collectives that a later step waits for, by the buffer of their result.
        self._started: dict[Buffer, BoundCollective] = {}

        self._threads = caller.threads or (thread_count() if self.is_compiled else 1)
        self._checks = Checks(plan, buffers)
        self.can_fault = bool(self._checks.faults)
        self._backends = backends_for(buffers, Settings(self._threads, timing.compiling), self.is_compiled)
        tasks = list(self._bind(plan.steps))
        self._use([*self._prologues(), *tasks, *self._epilogues()])

        host = buffers.devices[HOST]
        scratch = max(backend.scratch for backend in self._backends if backend.device == HOST)
        self._constants = host.constants
        self.workspace_bytes = host.scratch_start + scratch
        self._give_back = workspaces.returner(self.workspace_bytes)
        # Where each output is, if this rank holds some of them all.
        self._held_outputs = [ref for ref in buffers.outputs if ref] if all(buffers.outputs) else None
        self._small = self._lone_kernel()
        self.is_small = self._small is not None
        self._is_timed_copy = False

    def _bind(self, steps: Sequence[Step]) -> Iterator[Task]:
        for backend, batch in self._batches(steps):
            if isinstance(batch, Report):
                yield Task(batch.run, owner=batch)
            elif backend is None:
                yield self._bind_own(batch[0])
            else:
                resized = self._plan.resized
                bound = backend.bind(batch) if resized is None else BoundResized(batch, resized, backend)
                yield Task(bound.run, batch, backend=backend, bound=bound)

    def _bind_own(self, step: Step) -> Task:
        """Bind a step that no back end takes."""
        if isinstance(step, LoopStep):
            loop = BoundLoop(step, self.buffers, self._plan, self._bind_body)
            self.can_fault |= loop.can_fault
            return Task(loop.run, [step], is_unconditional=True, owner=loop)
        if isinstance(step, StencilLoopStep):
            stencils = BoundStencilLoop(step, self.buffers, self._plan, self._bind_body)
            return Task(stencils.run, [step], is_unconditional=True)
        result = step.views[-1].buffer
        if isinstance(step, Collective):
            collective = BoundCollective(step, self.buffers)
            if step.overlaps:
                self._started[result] = collective
            return Task(collective.run, [step], is_unconditional=True, owner=collective)
        assert isinstance(step, WaitStep)
        # A handle times its own wait.
        started = self._started.pop(result)
        return Task(started.wait, is_unconditional=True, owner=started)

    def _bind_body(self, plan: Plan) -> "Executable":
        return Executable(plan, self._caller._replace(threads=self._threads if self.is_compiled else None))

    def _batches(self, steps: Sequence[Step]) -> list[tuple[Backend | None, list[Step] | Report]]:
        """Give each step to a back end, along with its neighbours if that can take them, and report the checks."""
        batches: list[tuple[Backend | None, list[Step] | Report]] = []
        batch: list[Step] = []
        # The back end whose batch the next step could join.
        open_for = None
        for backend, step in self._checks.with_reports(self._assigned(steps)):
            if isinstance(step, Report):
                batches.append((None, step))
                open_for = None
                continue
            can_batch = backend is not None and backend.can_batch(step)
            if not can_batch or backend is not open_for:
                batch = []
                batches.append((backend, batch))
            batch.append(step)
            open_for = backend if can_batch else None
        return batches

    def _assigned(self, steps: Sequence[Step]) -> Iterator[tuple[Backend | None, Step]]:
        for step in steps:
            backend = next((backend for backend in self._backends if backend.takes(step)), None)
            if backend is None and isinstance(step, ParallelStep):
                yield from self._assigned(step.members)
            else:
                yield backend, step

    def _prologues(self) -> Iterator[Task]:
        for backend in self._backends:
            prologue = backend.prologue()
            if prologue is not None:
                yield Task(prologue, is_unconditional=True)
        if self._checks.faults:
            yield Task(self._checks.clear)

    def _epilogues(self) -> Iterator[Task]:
        for backend in self._backends:
            epilogue = backend.epilogue()
            if epilogue is not None:
                yield Task(epilogue, is_unconditional=True)

    def _use(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        # Plain tuples are the quickest to unpack.
        self._loop = [(task.run, overwritten_by(task.steps), task.is_unconditional) for task in tasks]

    def _lone_kernel(self) -> ArrayStep | None:
        """Return the plan's only task, if it is a kernel that can run with no frame."""
        if len(self.tasks) != 1 or not self.buffers.gives_fresh or self.workspace_bytes or self.overwritten:
            return None
        (task,) = self.tasks
        is_kernel = all(isinstance(step, Kernel) and not isinstance(step, RoutineStep) for step in task.steps)
        return task.bound if is_kernel and isinstance(task.bound, ArrayStep) else None

    def without_frame(self) -> Callable[..., AnyArray] | None:
        """Return a function of the inputs that gives the one output, if one batch on a GPU is all that a run does."""
        working = [task for task in self.tasks if task.steps]
        has_one_output = self.buffers.gives_fresh and len(self._plan.outputs) == 1
        if len(working) != 1 or not has_one_output or self.workspace_bytes or self.overwritten or self.can_fault:
            return None
        (task,) = working
        return task.backend.without_frame(task.bound) if task.backend and task.bound else None

    def own(self, inputs: list[Shard]) -> None:
        """Copy each input that a run overwrites, if more than the list and one other holder can see it."""
        for index in memory.seen_elsewhere(inputs, self.overwritten, 2):
            inputs[index] = memory.copy(inputs[index])

    def run(
        self,
        inputs: Sequence[Shard],
        numbers: Numbers,
        written: list[int],
        out: Sequence[AnyArray | None] | None = None,
        ledger: Ledger | None = None,
        log: FaultLog | None = None,
    ) -> list[Shard]:
        """Return each output's shard, adding to `written` each input that it has begun to overwrite.

        `out` has, for each output, None or a row-major array that it goes to if it can. The plan must allow that.
        There is a `ledger` unless this rank is alone. With a `log`, the GPU's faults go there and are not read.
        """
        if timelines and not self._is_timed_copy:
            return self._run_timed(inputs, numbers, written, out, ledger, log)
        buffers = self.buffers
        if out is not None and buffers.gives_fresh:
            pairs = zip(out, buffers.allocators, strict=True)
            fresh = [allocate() if given is None else given for given, allocate in pairs]
        else:
            fresh = [*map(operator.call, buffers.allocators)]
        small = self._small
        if small is not None:
            small.function(find_arrays(small.refs, [*inputs, *fresh, self._constants], numbers))
            return fresh

        workspace = workspaces.borrow(self.workspace_bytes)
        # It is filled in here, since a constructor would cost more than all of these lines.
        frame = RunFrame()
        frame.arrays = [*inputs, *fresh, self._constants, workspace[0]]
        frame.numbers = numbers
        frame.workspace_address = workspace[1]
        frame.ledger = ledger
        frame.written = written
        frame.log = log
        if ledger is not None:
            frame.handles = {}
        for run, overwrites, is_unconditional in self._loop:
            if ledger is None or not ledger.fault:
                if overwrites:
                    written += overwrites
                run(frame)
            elif is_unconditional:
                run(frame)
        # After a failure it is not kept, since a transfer that was given up may still write to it.
        self._give_back(workspace)
        if buffers.gives_fresh:
            return fresh
        if self._held_outputs is not None:
            return find_arrays(self._held_outputs, frame.arrays, numbers)
        return [ref and find_arrays([ref], frame.arrays, numbers)[0] for ref in buffers.outputs]

    def _run_timed(self, *arguments: Any) -> list[Shard]:
        timed, label = self._timed
        if self._plan.arena_inputs:
            # The body of a loop is part of the call that runs it.
            return timed.run(*arguments)
        line = errors.user_line()
        # What the caller has queued is no part of the first kernel.
        for backend in self._backends:
            backend.synchronise()
        start = timeline.now()
        try:
            return timed.run(*arguments)
        finally:
            for events in timelines:
                events.add(label, start, line)

    @functools.cached_property
    def _timed(self) -> tuple["Executable", str]:
        """Return a copy whose steps are events, so that `run` itself has nothing to time, and the label of its runs."""
        timed = copy.copy(self)
        timed._is_timed_copy = True
        timed._small = None
        timed._use([_timed_task(task, self._caller.is_eager) for task in self.tasks])
        return timed, timeline.label("call", self._caller.name)


def _timed_task(task: Task, is_eager: bool) -> Task:
    if not task.steps or isinstance(task.steps[0], LoopStep | StencilLoopStep):
        return task
    backend = task.backend
    actions = task.bound.parts() if task.bound else [task.run]
    labels = [timing.step_label(step, backend.name if backend else "", is_eager) for step in task.steps]
    return task._replace(run=timing.timed(actions, labels, backend))
