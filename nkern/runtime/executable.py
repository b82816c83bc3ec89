"""A plan made ready to run: its steps bound to a target, and its buffers to slots that each call fills."""

import os
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from nkern.codegen import memory
from nkern.codegen.reference import NumpyKernel
from nkern.comm import faults
from nkern.infer import dtypes, errors
from nkern.infer.dtypes import Array
from nkern.infer.plan.buffers import aligned
from nkern.infer.plan.plan import Plan
from nkern.infer.plan.steps import Collective, Kernel, Step
from nkern.infer.plan.views import Buffer, View
from nkern.runtime.collectives import Boxing
from nkern.runtime.cores import thread_count
from nkern.runtime.slots import FIRST_ARRAY_SLOT, NULL_ARRAY, ZERO_SLOT

# A job that touches fewer elements than this is over before a compiler could have been imported.
COMPILED_FROM = 2**14

_FAULTS = {"index": errors.IndexingError, "value": errors.ArgumentError}
_FIXES = {"index": "Keep every index below the extent of its axis.", "value": "Cast the base to a float."}

# Workspaces up to this size wait here between calls, one for each thread that is calling at once.
_KEPT_WORKSPACE = 2**22
_workspaces: list[tuple[Array, int]] = []


def compiles(plan: Plan) -> bool:
    """Return whether to compile a plan. It depends on logical shapes alone, so every rank and layout agrees."""
    forced = os.environ.get("NKERN_TARGET", "")
    if forced not in ("", "compiled", "numpy"):
        raise errors.SetupError(f"NKERN_TARGET is {forced!r}.", 'Unset it, or set it to "compiled" or "numpy".')
    return forced == "compiled" if forced else plan.work >= COMPILED_FROM


class _Bound(NamedTuple):
    """A step's callable, and the arrays and views to call it with. A stretch of machine code takes slots instead.

    With no callable, it waits for the collective that was started with the same list of views.
    """

    action: Any
    views: list[tuple[int, View] | None] | None
    overwrites: list[int]


class Executable:
    """Runs one plan, from any number of threads at once.

    A call's memory is a list of arrays: the inputs, the outputs, the constants and the workspace. Each view is
    rebased onto one of them. With `threads`, it is compiled for that many whatever its size.

    Attributes:
        overwritten: the inputs that it writes to.
        can_fault: whether it checks indices as it runs.
    """

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        inputs = len(plan.inputs)
        self._one_placement, self._threads = len(plan.placements) == 1, threads
        views = [view for step in plan.steps for view in step.views] + [view for view in plan.outputs if view]
        buffers = list(dict.fromkeys(view.buffer for view in views))
        fresh = [buffer for buffer in buffers if buffer.kind == "output"]
        wholes = {view.buffer: view for view in plan.outputs if view and view.is_whole}
        self._fresh = [
            (wholes[b].shape, wholes[b].dtype) if b in wholes else ((b.nbytes,), dtypes.uint8) for b in fresh
        ]
        self._homes = {buffer: (inputs + index, 0) for index, buffer in enumerate(fresh)}
        self._constants_at, self._arena_at = inputs + len(fresh), inputs + len(fresh) + 1
        self._faults = [buffer for buffer in buffers if buffer.kind == "fault"]
        self._constants = self._place(buffers, plan.arena)
        # The workspace holds the arena, then the faults, then the kernels' scratch memory.
        self._workspace = self._scratch_at = aligned(plan.arena + 16 * len(self._faults))
        self._shifts: dict[tuple[tuple[int, int], ...], int] = {}
        self._started: dict[Buffer, list[tuple[int, View] | None]] = {}
        self._steps = self._bind(plan)
        is_native = any(step.views is None for step in self._steps)
        self._pack = (
            struct.Struct(f"{FIRST_ARRAY_SLOT + self._arena_at + 1 + len(self._shifts)}q").pack if is_native else None
        )
        kinds = dict(enumerate([*plan.inputs, *self._fresh]))
        # Each output is None, the index of an array that it is the whole of, or a view.
        self._outputs: list[Any] = [self._rebased(view) if view else None for view in plan.outputs]
        for at, view in enumerate(plan.outputs):
            if view and view.is_whole and kinds.get(index := self._outputs[at][0]) == (view.shape, view.dtype):
                self._outputs[at] = index
        self._gives_fresh = list(plan.outputs) == [wholes.get(buffer, False) for buffer in fresh]
        self.can_fault, self.overwritten = bool(self._faults), _overwritten(plan.steps)

    def _place(self, buffers: Sequence[Buffer], arena: int) -> Array:
        """Find each buffer's array and offset, and return the array of constants."""
        constants = [buffer for buffer in buffers if buffer.data is not None]
        self._homes.update({buffer: (self._constants_at, 8 * index) for index, buffer in enumerate(constants)})
        self._homes.update({buffer: (self._arena_at, arena + 16 * index) for index, buffer in enumerate(self._faults)})
        self._homes.update({buffer: (buffer.index, 0) for buffer in buffers if buffer.kind == "input"})
        self._homes.update({buffer: (self._arena_at, buffer.index) for buffer in buffers if buffer.kind == "temporary"})
        cells = [buffer.data.tobytes().ljust(8, b"\0") for buffer in constants if buffer.data is not None]
        return np.frombuffer(b"".join(cells), np.uint8)

    def _rebased(self, view: View) -> tuple[int, View]:
        array, offset = self._homes[view.buffer]
        return array, replace(view, offset=view.offset + offset)

    def _slots(self, view: View) -> tuple[int, int, int]:
        """Return the slots of a view's array and of its shift, and its offset."""
        array, offset = self._homes[view.buffer]
        first_shift = FIRST_ARRAY_SLOT + self._arena_at + 1
        shift = self._shifts.setdefault(view.shifts, first_shift + len(self._shifts)) if view.shifts else ZERO_SLOT
        return FIRST_ARRAY_SLOT + array, shift, view.offset + offset

    def _bind(self, plan: Plan) -> list[_Bound]:
        compiled = self._threads is not None or compiles(plan)
        stretches: list[tuple[bool, list[Step]]] = []
        for step in (part for whole in plan.steps for part in _parts(whole, compiled)):
            native = compiled and _has_code(step)
            # A stretch ends at a check, so that a fault is seen before any input is overwritten.
            if not (native and stretches and stretches[-1][0] and not _checks(stretches[-1][1][-1])):
                stretches.append((native, []))
            stretches[-1][1].append(step)
        return [self._native(steps) if native else self._interpreted(steps[0]) for native, steps in stretches]

    def _native(self, steps: Sequence[Any]) -> _Bound:
        from nkern.runtime.native import Stretch

        stretch = Stretch(steps, self._slots, self._threads or thread_count())
        self._workspace = max(self._workspace, self._scratch_at + stretch.scratch)
        return _Bound(stretch.run, None, _overwritten(steps))

    def _interpreted(self, step: Any) -> _Bound:
        if step.kind == "wait":
            return _Bound(None, self._started.pop(step.views[-1].buffer), [])
        action = Boxing(step) if isinstance(step, Collective) else NumpyKernel(step)
        views = [self._rebased(view) if view else None for view in action.views]
        if isinstance(step, Collective) and step.overlaps:
            self._started[step.views[-1].buffer] = views
        return _Bound(action, views, _overwritten([step]))

    def own(self, inputs: list[Any]) -> None:
        """Copy each input that a run overwrites, if more than the list and one other holder can see it."""
        for index in memory.seen_elsewhere(inputs, self.overwritten, 2):
            inputs[index] = memory.copy(inputs[index])

    def run(
        self, inputs: list[Any], numbers: Sequence[Any], written: list[int], out: Array | None = None
    ) -> list[Array | None]:
        """Return each output's shard, adding to `written` each input that it has begun to overwrite.

        A sole output goes to `out` if it can, which must be row-major and apart from the inputs.
        """
        if out is not None and self._gives_fresh and len(self._fresh) == 1:
            fresh: list[Any] = [out]
        else:
            fresh = [*starmap(memory.empty, self._fresh)]
        workspace, start = _borrow_workspace(self._workspace)
        arrays = [*inputs, *fresh, self._constants, workspace]
        for fault in self._faults:
            workspace[self._homes[fault][1]] = 0
        if self._pack is not None:
            shifts = [_shift(shifts, numbers) for shifts in self._shifts] if self._shifts else ()
            slots = self._pack(start + self._scratch_at, 0, NULL_ARRAY, *map(id, arrays), *shifts)
        running: dict[int, Any] = {}
        for action, views, overwrites in self._steps:
            if overwrites:
                written += overwrites
            if views is None:
                action(slots)
            elif action is None:
                if handle := running.pop(id(views), None):
                    handle.wait()
            elif handle := action([None if x is None else _array(arrays[x[0]], x[1], numbers) for x in views]):
                running[id(views)] = handle
            if self._faults:
                self._report_faults(workspace)
        # After a failure it is not kept, since a transfer that was given up may still write to it.
        if len(workspace) <= _KEPT_WORKSPACE:
            _workspaces.append((workspace, start))
        if self._gives_fresh:
            return fresh
        return [arrays[x] if type(x) is int else x and _array(arrays[x[0]], x[1], numbers) for x in self._outputs]

    def _report_faults(self, arena: Array) -> None:
        for buffer in self._faults:
            offset = self._homes[buffer][1]
            if arena[offset] and buffer.fault:
                kind, message, call, is_common = buffer.fault
                arena[offset] = 0
                error = _FAULTS[kind](message.format(arena[offset + 8 : offset + 16].view(np.int64)[0]), _FIXES[kind])
                error.locate(call)
                # It can be raised at once if no rank that takes part will go on without this one.
                if is_common and self._one_placement:
                    raise error
                faults.hold(error)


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


def _overwritten(steps: Sequence[Step]) -> list[int]:
    return sorted({view.buffer.index for step in steps for view in step.results if view.buffer.kind == "input"})


def _has_code(step: Step) -> bool:
    """Products of integers are left to NumPy."""
    return isinstance(step, Kernel) and all(
        x.kind != "matmul" or dtypes.is_float(x.views[0].dtype) for x in step.members
    )


def _parts(step: Step, compiled: bool) -> Sequence[Step]:
    return step.members if isinstance(step, Kernel) and not (compiled and _has_code(step)) else [step]


def _checks(step: Step) -> bool:
    return any(view.buffer.kind == "fault" for view in step.views)


def _shift(shifts: Sequence[tuple[int, int]], numbers: Sequence[Any]) -> int:
    return sum(numbers[number] * stride for number, stride in shifts)


def _array(array: Array, view: View, numbers: Sequence[Any]) -> Array:
    """Return a view of an array's memory, counting from its first element. NumPy checks that it lies inside."""
    offset = view.offset + _shift(view.shifts, numbers) if view.shifts else view.offset
    if not offset and array.shape == view.shape and array.strides == view.strides and array.dtype == view.dtype:
        return array
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    if not array.flags.c_contiguous:
        array, lead = _span(array)
        offset += lead
    return np.ndarray(view.shape, view.dtype, array, offset, view.strides)


class _Span:
    def __init__(self, owner: Array, start: int, nbytes: int) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (start, True), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def _span(array: Array) -> tuple[Array, int]:
    """Return the bytes that a strided array lies among, read-only, and the offset of its first element."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    lead = -sum(reach for reach in reaches if reach < 0)
    nbytes = sum(map(abs, reaches)) + array.itemsize
    return np.asarray(_Span(array, memory.address(array) - lead, nbytes)), lead
