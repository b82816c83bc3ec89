"""A plan made ready to run: its steps bound to a target, and its buffers to slots that each call fills."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nkern.codegen.reference import NumpyKernel
from nkern.comm import faults
from nkern.infer import dtypes, errors
from nkern.infer.dtypes import Array
from nkern.infer.plan.buffers import ALIGNMENT, aligned
from nkern.infer.plan.plan import Plan
from nkern.infer.plan.steps import Collective, Kernel, Step
from nkern.infer.plan.views import Buffer, View
from nkern.runtime import memory
from nkern.runtime.collectives import Boxing
from nkern.runtime.cores import thread_count

# A job that touches fewer elements than this is over before a compiler could have been imported.
COMPILED_FROM = 2**14

_FAULTS = {"index": errors.IndexingError, "value": errors.ArgumentError}
_FIXES = {"index": "Keep every index below the extent of its axis.", "value": "Cast the base to a float."}


def compiles(plan: Plan) -> bool:
    """Return whether to compile a plan. It depends on logical shapes alone, so every rank and layout agrees."""
    forced = os.environ.get("NKERN_TARGET", "")
    if forced not in ("", "compiled", "numpy"):
        raise errors.SetupError(f"NKERN_TARGET is {forced!r}.", 'Unset it, or set it to "compiled" or "numpy".')
    return forced == "compiled" if forced else plan.work >= COMPILED_FROM


class _Bound(NamedTuple):
    """A step's callable, and the arrays and views to call it with. A stretch of machine code takes slots instead."""

    action: Any
    views: list[tuple[int, View] | None] | None
    overwrites: list[int]


class Executable:
    """Runs one plan, from any number of threads at once.

    A call's memory is a list of arrays: the inputs, the outputs, the constants and the arena. Each view is
    rebased onto one of them. `alone` says that no other rank takes part, so that a fault can be raised at once.

    Attributes:
        overwritten: the inputs that it writes to.
        can_fault: whether it checks indices as it runs.
    """

    def __init__(self, plan: Plan, inputs: int, alone: bool) -> None:
        self._alone = alone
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
        self.can_fault = bool(self._faults)
        self._constants = self._place(buffers, plan.arena)
        self._scratch_at = aligned(plan.arena + 16 * len(self._faults))
        self._shifted: dict[tuple[int, tuple[tuple[int, int], ...]], int] = {}
        self._scratch = 0
        self._slots: Any = None
        self._steps = self._bind(plan)
        self._outputs = [self._rebased(view) if view else None for view in plan.outputs]
        self.overwritten = _overwritten(plan.steps)
        first = plan.outputs[0] if len(plan.outputs) == 1 else None
        self._takes_out = first is not None and first.is_whole and fresh == [first.buffer]

    def _place(self, buffers: Sequence[Buffer], arena: int) -> Array:
        """Find each buffer's array and offset, and return the array of constants."""
        constants = [buffer for buffer in buffers if buffer.data is not None]
        self._homes.update({buffer: (self._constants_at, 8 * index) for index, buffer in enumerate(constants)})
        self._homes.update({buffer: (self._arena_at, arena + 16 * index) for index, buffer in enumerate(self._faults)})
        self._homes.update({buffer: (buffer.index, 0) for buffer in buffers if buffer.kind == "input"})
        self._homes.update({buffer: (self._arena_at, buffer.index) for buffer in buffers if buffer.kind == "temporary"})
        # A counter's loads give their own address, so its slot, which follows the arrays', holds zero.
        self._homes.update({buffer: (self._arena_at + 1, 0) for buffer in buffers if buffer.kind == "counter"})
        cells = [buffer.data.tobytes().ljust(8, b"\0") for buffer in constants if buffer.data is not None]
        return np.frombuffer(b"".join(cells), np.uint8)

    def _rebased(self, view: View) -> tuple[int, View]:
        array, offset = self._homes[view.buffer]
        return array, replace(view, offset=view.offset + offset)

    def _slot(self, view: View) -> int:
        array = self._homes[view.buffer][0]
        return (
            self._shifted.setdefault((array, view.shifts), self._arena_at + 2 + len(self._shifted))
            if view.shifts
            else array
        )

    def _bind(self, plan: Plan) -> list[_Bound]:
        compiled = compiles(plan)
        stretches: list[tuple[bool, list[Step]]] = []
        for step in plan.steps:
            # Products of integers are left to NumPy.
            integer_product = step.kind == "matmul" and not dtypes.is_float(step.views[0].dtype)
            native = compiled and isinstance(step, Kernel) and not integer_product
            # A stretch ends at a check, so that a fault is seen before any input is overwritten.
            if not (native and stretches and stretches[-1][0] and not _checks(stretches[-1][1][-1])):
                stretches.append((native, []))
            stretches[-1][1].append(step)
        return [self._native(steps) if native else self._interpreted(steps[0]) for native, steps in stretches]

    def _native(self, steps: Sequence[Any]) -> _Bound:
        from nkern.runtime.native import Stretch

        kernels = [replace(step, views=tuple(self._rebased(view)[1] for view in step.views)) for step in steps]
        stretch = Stretch(kernels, self._slot, thread_count())
        self._scratch = max(self._scratch, stretch.scratch)
        self._slots = ctypes.c_int64 * (self._arena_at + 2 + len(self._shifted))
        return _Bound(stretch, None, _overwritten(steps))

    def _interpreted(self, step: Any) -> _Bound:
        action = Boxing(step) if isinstance(step, Collective) else NumpyKernel(step)
        return _Bound(action, [self._rebased(view) if view else None for view in action.views], _overwritten([step]))

    def __call__(
        self, inputs: list[Any], numbers: Sequence[Any], written: list[int], out: Array | None = None
    ) -> list[Array | None]:
        """Return each output's shard, adding to `written` each input that it has begun to overwrite.

        A sole output goes to `out` if it can, which must be row-major and apart from the inputs.
        """
        fresh = [out] if out is not None and self._takes_out else [memory.empty(*form) for form in self._fresh]
        arrays = [*inputs, *fresh, self._constants, self._constants]
        scratch = 0
        if size := self._scratch_at + self._scratch:
            arena = memory.empty((size + ALIGNMENT,), dtypes.uint8)
            start = memory.address(arena)
            arrays[-1] = arena = arena[-start % ALIGNMENT :]
            scratch = aligned(start) + self._scratch_at
            for fault in self._faults:
                arena[self._homes[fault][1]] = 0
        if self._slots is not None:
            starts = [0 if array is None else memory.address(array) for array in arrays]
            shifted = [starts[array] + _shift(shifts, numbers) for array, shifts in self._shifted]
            slots = self._slots(*starts, 0, *shifted)
        for action, views, overwrites in self._steps:
            written += overwrites
            if views is None:
                action(slots, scratch)
            else:
                action([None if view is None else _array(arrays[view[0]], view[1], numbers) for view in views])
            if self._faults:
                self._report_faults(arrays[-1])
        return [None if view is None else _array(arrays[view[0]], view[1], numbers) for view in self._outputs]

    def _report_faults(self, arena: Array) -> None:
        for buffer in self._faults:
            offset = self._homes[buffer][1]
            if arena[offset] and buffer.fault:
                kind, message, call = buffer.fault
                arena[offset] = 0
                error = _FAULTS[kind](message.format(arena[offset + 8 : offset + 16].view(np.int64)[0]), _FIXES[kind])
                error.locate(call)
                if self._alone:
                    raise error
                faults.hold(error)


def _overwritten(steps: Sequence[Step]) -> list[int]:
    return sorted({step.views[-1].buffer.index for step in steps if step.views[-1].buffer.kind == "input"})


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
