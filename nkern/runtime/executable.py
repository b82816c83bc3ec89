"""A plan made ready to run: its steps bound to a target, and its buffers to slots that each call fills."""

import copy
import operator
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray, gpu
from nkern.arrays.transfers import to_device, to_host, transfer
from nkern.backends.numpy.reference import NumpyKernel
from nkern.backends.routines import Routine
from nkern.comm import timeline
from nkern.comm.timeline import timelines
from nkern.infer import dtypes, errors
from nkern.infer.dtypes import Array
from nkern.infer.ir.views import Buffer, View
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.steps import COPIES, Collective, Kernel, Step, Teamwork
from nkern.runtime import timing
from nkern.runtime.collectives import Boxing
from nkern.runtime.cores import thread_count
from nkern.runtime.ledger import Ledger
from nkern.runtime.placing import Homes, Placed, found, maker, shift
from nkern.runtime.slots import FIRST_ARRAY_SLOT, NULL_ARRAY, ZERO_SLOT
from nkern.runtime.teamwork import TeamRoutine

# An eager call that touches fewer elements than the first is over before a compiler could have been imported. Whoever
# uses `jit` or a kernel has asked for machine code.
COMPILED_FROM, ASKED_FROM = 2**14, 0

_FAULTS = {"index": errors.IndexingError, "linalg": errors.LinAlgError}
_FIXES = {"index": "Keep every index below the extent of its axis.", "value": "Cast the base to a float."}

# Workspaces up to this size wait here between calls, one for each thread that is calling at once.
_KEPT_WORKSPACE = 2**22
_workspaces: list[tuple[Array, int]] = []


def compiles(plan: Plan, is_asked: bool) -> bool:
    """Return whether to compile a plan. It depends on logical shapes alone, so every rank and layout agrees."""
    forced = os.environ.get("NKERN_TARGET", "")
    if forced not in ("", "compiled", "numpy"):
        raise errors.SetupError(f"NKERN_TARGET is {forced!r}.", 'Unset it, or set it to "compiled" or "numpy".')
    return forced == "compiled" if forced else plan.work >= (ASKED_FROM if is_asked else COMPILED_FROM)


_NOTHING = DeviceArray(None, 0, (0,), (1,), dtypes.uint8)


class _Bound(NamedTuple):
    """A step's callable, what it `takes`, the inputs that it overwrites, and the faults that it may report.

    It takes the "slots" of the native runner, the "addresses" in those slots, or the "arrays" of its `views`. A
    `collective` takes those "and a fingerprint". If that gives a handle, then the step that takes a "handle" and has
    the same list of views waits for it.
    """

    action: Any
    takes: str
    views: list[Placed]
    overwrites: list[int]
    faults: dict[Buffer, Placed]
    collective: Any


class Executable:
    """Runs one plan, from any number of threads at once. With `threads`, it is compiled for so many whatever its size.

    Attributes:
        overwritten: the inputs that it writes to.
        is_compiled: whether its kernels are machine code, where they have that form.
        can_fault: whether it checks indices as it runs.
        is_small: whether it is one kernel that NumPy evaluates into new arrays, which needs no workspace.
    """

    def __init__(self, plan: Plan, threads: int | None = None, is_asked: bool = False) -> None:
        self.is_compiled = threads is not None or compiles(plan, is_asked)
        self._homes = homes = Homes(plan)
        self._one_placement, self._threads = len({frozenset(x.ranks) for x in plan.placements}) == 1, threads
        self._sizes, self._on_gpu = dict(homes.scratch), "cuda" in homes.scratch
        self._gpu_constants = to_device(homes.constants["cuda"]) if self._on_gpu else None
        self._constants, self._started = homes.constants["cpu"], dict[Buffer, list[Placed]]()
        self._stretches: list[Any] = []
        # For a profile: the plan's steps in each bound one, and a twin that times them, with the label of its calls.
        self._origins: list[list[Step]] = []
        self._timed: tuple[Executable, str] | None = None
        self._is_twin = False
        self._steps = self._bind(plan)
        is_native = any(step.takes == "slots" for step in self._steps)
        self._pack = struct.Struct(f"{FIRST_ARRAY_SLOT + homes.count + len(homes.shifts)}q").pack if is_native else None
        self._faults = [fault for step in self._steps for fault in step.faults.values()]
        self.can_fault, self.overwritten = bool(self._faults), _overwritten(plan.steps)
        self._makers = [maker(*kind) for kind in homes.fresh]
        is_plain = homes.gives_fresh and not (self._on_gpu or self._sizes["cpu"] or self.overwritten or is_native)
        self.is_small = (
            is_plain and len(self._steps) == 1 and isinstance(only := plan.steps[0], Kernel) and not only.call
        )
        self._scratch, self._size = homes.scratch["cpu"], self._sizes["cpu"]

    def _bind(self, plan: Plan) -> list[_Bound]:
        compiled = self.is_compiled
        stretches: list[tuple[bool, list[Step]]] = []
        for step in (part for whole in plan.steps for part in _parts(whole, compiled)):
            native = compiled and has_code(step)
            # A stretch ends at a check, so that a fault is seen before any input is overwritten.
            if not (native and stretches and stretches[-1][0] and not _checks(stretches[-1][1][-1])):
                stretches.append((native, []))
            stretches[-1][1].append(step)
        bound = []
        for native, steps in stretches:
            action, takes, views = self._native(steps) if native else self._single(steps[0])
            checks = {x: self._homes.placed(View(x, dtypes.int64, (2,), (8,))) for x in _checks(steps[-1])}
            bound.append(_Bound(action, takes, views, _overwritten(steps), checks, steps[0]))
            self._origins.append(steps)
        return bound

    def _native(self, steps: Sequence[Any]) -> tuple[Any, str, list[Placed]]:
        from nkern.runtime.native import Stretch

        stretch = Stretch(steps, self._homes.slots, self._threads or thread_count())
        self._sizes["cpu"] = max(self._sizes["cpu"], self._homes.scratch["cpu"] + stretch.scratch)
        self._stretches.append(stretch)
        return stretch.run, "slots", []

    def _single(self, step: Any) -> tuple[Any, str, list[Placed]]:
        homes = self._homes
        if step.kind == "wait":
            return None, "handle", self._started.pop(step.views[-1].buffer)
        if step.kind in COPIES:
            return _transfer, "arrays", list(map(homes.placed, step.views))
        if isinstance(step, Teamwork):
            return TeamRoutine(step), "and a fingerprint", list(map(homes.placed, step.views))
        if step.kind == "call":
            return Routine(step), "arrays", list(map(homes.placed, step.views))
        if isinstance(step, Kernel) and step.device == "cuda":
            from nkern.backends.cuda.launch import Queued

            scratch_at = (FIRST_ARRAY_SLOT + homes.workspaces["cuda"], ZERO_SLOT, homes.scratch["cuda"])
            with timing.compiling(step):
                queued = Queued(step, homes.slots, scratch_at)
            self._sizes["cuda"] = max(self._sizes["cuda"], homes.scratch["cuda"] + queued.scratch)
            return queued, "addresses", []
        if not isinstance(step, Collective):
            kernel = NumpyKernel(step)
            return kernel.run, "arrays", list(map(homes.placed, kernel.views))
        views = list(map(homes.placed, step.views))
        if step.overlaps:
            self._started[step.views[-1].buffer] = views
        return Boxing(step), "and a fingerprint", views

    def own(self, inputs: list[Any]) -> None:
        """Copy each input that a run overwrites, if more than the list and one other holder can see it."""
        for index in memory.seen_elsewhere(inputs, self.overwritten, 2):
            inputs[index] = memory.copy(inputs[index])

    def run(
        self,
        inputs: list[Any],
        numbers: Sequence[Any],
        written: list[int],
        out: Any = None,
        ledger: Ledger | None = None,
    ) -> list[Any]:
        """Return each output's shard, adding to `written` each input that it has begun to overwrite.

        `out` has, for each output, None or a row-major array that it goes to if it can. The plan must allow that.
        There is a `ledger` unless this rank is alone.
        """
        if timelines and not self._is_twin:
            return self._run_timed(inputs, numbers, written, out, ledger)
        homes, on_gpu = self._homes, self._on_gpu
        if on_gpu:
            gpu().activate()
        if out is not None and homes.gives_fresh:
            fresh = [make() if x is None else x for x, make in zip(out, self._makers, strict=True)]
        else:
            fresh = [*map(operator.call, self._makers)]
        if self.is_small:
            action, _, views, _, _, _ = self._steps[0]
            action(found(views, [*inputs, *fresh, self._constants], numbers))
            return fresh
        workspace, start = _borrow_workspace(self._size)
        arrays = [*inputs, *fresh, self._constants, workspace]
        shifts = [shift(shifts, numbers) for shifts in homes.shifts] if homes.shifts else ()
        if on_gpu:
            size = self._sizes["cuda"]
            arrays += self._gpu_constants, DeviceArray.empty((size,), dtypes.uint8) if size else _NOTHING
            addresses = [*[0] * FIRST_ARRAY_SLOT, *map(_address, arrays), *shifts]
        for words in found(self._faults, arrays, ()):
            words[...] = 0
        if self._pack is not None:
            slots = self._pack(start + self._scratch, 0, NULL_ARRAY, *map(id, arrays), *shifts)
        running: dict[int, Any] = {}
        for action, takes, views, overwrites, checks, collective in self._steps:
            if ledger is not None:
                if takes == "and a fingerprint":
                    if overwrites and not ledger.fault:
                        written += overwrites
                    if handle := ledger.communicate(collective, action, found(views, arrays, numbers)):
                        running[id(views)] = (collective, handle)
                    continue
                if takes == "handle":
                    if started := running.pop(id(views), None):
                        ledger.wait(*started)
                    continue
                if ledger.fault:
                    continue
            if overwrites:
                written += overwrites
            if takes == "slots":
                action(slots)
            elif takes == "addresses":
                action(addresses)
            else:
                action(found(views, arrays, numbers))
            for buffer, place in checks.items():
                self._report(buffer, found([place], arrays, ())[0], ledger)
        # After a failure it is not kept, since a transfer that was given up may still write to it.
        _give_back((workspace, start))
        return fresh if homes.gives_fresh else [x and found([x], arrays, numbers)[0] for x in homes.outputs]

    def _run_timed(
        self, inputs: list[Any], numbers: Sequence[Any], written: list[int], out: Any, ledger: Ledger | None
    ) -> list[Any]:
        twin, label = self._timed = self._timed or self._twin()
        line = errors.user_line()
        if self._on_gpu:
            # What the caller has queued is no part of the first kernel.
            gpu().synchronise()
        start = timeline.now()
        try:
            return twin.run(inputs, numbers, written, out, ledger)
        finally:
            for events in timelines:
                events.add(label, start, line)

    def _twin(self) -> tuple["Executable", str]:
        """Return a copy whose actions are events, so that `run` itself has nothing to time."""
        (name, is_eager), twin, stretches = timing.caller(), copy.copy(self), iter(self._stretches)
        twin._is_twin, twin._steps = True, []
        for bound, steps in zip(self._steps, self._origins, strict=True):
            is_queued = any(view.buffer.device == "cuda" for view in steps[0].views)
            if bound.takes == "slots":
                actions, target = next(stretches).each(), "compiled"
            elif is_queued and not isinstance(steps[0], Collective):
                actions, target = [timing.synchronised(bound.action)], "cuda"
            else:
                actions, target = [bound.action], "numpy"
            # A handle times its own wait.
            if bound.takes != "handle":
                labels = [timing.step_label(step, target, is_eager) for step in steps]
                bound = bound._replace(action=timing.timed(actions, labels))
            twin._steps.append(bound)
        return twin, timeline.label("call", name)

    def _report(self, buffer: Buffer, words: Any, ledger: Ledger | None) -> None:
        has_failed, value = words if buffer.device == "cpu" else to_host(words)
        if has_failed and buffer.fault:
            kind, message, call, is_common = buffer.fault
            error = _FAULTS.get(kind, errors.ArgumentError)(message.format(value), _FIXES.get(kind, ""))
            error.locate(call)
            # It can be raised at once if no rank that takes part will go on without this one.
            if ledger is None or (is_common and self._one_placement):
                raise error
            ledger.hold(error)


def _borrow_workspace(nbytes: int) -> tuple[Array, int]:
    """Return aligned bytes, and their address."""
    try:
        kept = _workspaces.pop()
        if len(kept[0]) >= nbytes:
            return kept
    except IndexError:
        pass
    workspace = memory.empty((max(nbytes, memory.ALIGNED_FROM),), dtypes.uint8)
    return workspace, memory.address(workspace)


def _give_back(kept: tuple[Array, int]) -> None:
    if len(kept[0]) <= _KEPT_WORKSPACE:
        _workspaces.append(kept)
    elif len(kept[0]) > memory.IDLE_WHILE_GROWING:
        memory.pool.workspace_bytes = len(kept[0]) * 17 // 16


def _overwritten(steps: Sequence[Step]) -> list[int]:
    return sorted({view.buffer.index for step in steps for view in step.results if view.buffer.kind == "input"})


def has_code(step: Step) -> bool:
    """Return whether the native runner takes a step. Products of integers, and most routines, are left to NumPy."""
    return (
        isinstance(step, Kernel)
        and step.device == "cpu"
        and (step.call is None or (step.call.routine == "scan" and not dtypes.is_complex(step.views[0].dtype)))
        and all(x.kind != "matmul" or dtypes.is_float(x.views[0].dtype) for x in step.members)
    )


def _parts(step: Step, compiled: bool) -> Sequence[Step]:
    is_whole = step.device == "cuda" or (compiled and has_code(step))
    return step.members if isinstance(step, Kernel) and not is_whole else [step]


def _checks(step: Step) -> list[Buffer]:
    return [view.buffer for view in step.views if view.buffer.kind == "fault"]


def _address(array: Any) -> int:
    return array.address if type(array) is DeviceArray else 0 if array is None else memory.address(array)


def _transfer(arrays: Sequence[Any]) -> None:
    transfer(arrays[1], arrays[0])
