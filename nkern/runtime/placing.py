"""Finds a plan's buffers among the arrays of one call.

Those are the inputs, the outputs, and for each device its constants and its workspace. A workspace holds the arena,
then the faults, then the kernels' scratch memory.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.views import View, extent_in_bytes
from nkern.infer.passes.buffers import aligned
from nkern.infer.passes.plan import Plan
from nkern.runtime.slots import FIRST_ARRAY_SLOT, ZERO_SLOT

# The index of an array, and perhaps a shape to give it, or else a view that counts from its first element.
Placed = tuple[int, Shape, View | None]


class Homes:
    """Each buffer's array and offset.

    Attributes:
        fresh: the shape, dtype and device of each output's array.
        gives_fresh: whether the outputs are exactly those arrays.
        outputs: where each is, or None.
        constants, workspaces, scratch: for each device, its constants' bytes, its workspace's index, and where in that
            the scratch memory begins.
        shifts: the slot of each run-time shift that has been asked for.
    """

    def __init__(self, plan: Plan) -> None:
        views = [view for step in plan.steps for view in step.views] + [view for view in plan.outputs if view]
        buffers = list(dict.fromkeys(view.buffer for view in views))
        fresh = list(dict.fromkeys(view.buffer for view in plan.outputs if view and view.buffer.kind == "output"))
        wholes = {view.buffer: view for view in plan.outputs if view and view.is_whole}
        kinds = [(wholes[b].shape, wholes[b].dtype) if b in wholes else ((b.nbytes,), dtypes.uint8) for b in fresh]
        self.fresh = [(*kind, buffer.device) for kind, buffer in zip(kinds, fresh, strict=True)]
        self.gives_fresh = list(plan.outputs) == [wholes.get(buffer, False) for buffer in fresh]
        self._homes = {buffer: (buffer.index, 0) for buffer in buffers if buffer.kind == "input"}
        self._homes.update({buffer: (index, 0) for index, buffer in enumerate(fresh, len(plan.inputs))})
        self.count, self.shifts = len(plan.inputs) + len(fresh), dict[tuple[tuple[int, int], ...], int]()
        self.constants, self.workspaces, self.scratch = dict[str, Array](), dict[str, int](), dict[str, int]()
        for device in sorted({"cpu", *(buffer.device for buffer in buffers)}):
            own, arena = [buffer for buffer in buffers if buffer.device == device], plan.arenas.get(device, 0)
            cells = {buffer: buffer.data.tobytes().ljust(16, b"\0") for buffer in own if buffer.data is not None}
            faults, workspace = [buffer for buffer in own if buffer.kind == "fault"], self.count + 1
            self._homes.update({buffer: (self.count, 16 * index) for index, buffer in enumerate(cells)})
            self._homes.update({buffer: (workspace, arena + 16 * index) for index, buffer in enumerate(faults)})
            self._homes.update({buffer: (workspace, buffer.index) for buffer in own if buffer.kind == "temporary"})
            self.constants[device] = np.frombuffer(b"".join(cells.values()), np.uint8)
            self.workspaces[device], self.scratch[device] = workspace, aligned(arena + 16 * len(faults), device)
            self.count += 2
        self._row_major = dict(enumerate([*plan.inputs, *kinds]))
        self.outputs = [self.placed(view) if view else None for view in plan.outputs]

    def placed(self, view: View | None) -> Placed:
        """Return where a view is. None stands for an operand that is not read, so any array will do."""
        if view is None:
            return 0, (), None
        array, offset = self._homes[view.buffer]
        shape, dtype = self._row_major.get(array) or ((), None)
        # The stride of a lone element tells NumPy whether it is broadcast, and so which of its loops to use.
        is_all = dtype is not None and dtype == view.dtype and view.is_whole and math.prod(shape) == view.size != 1
        if is_all and shape == view.shape:
            return array, (), None
        if is_all and view.buffer.device == "cpu":
            return array, view.shape, None
        return array, (), replace(view, offset=view.offset + offset)

    def slots(self, view: View) -> tuple[int, int, int]:
        """Return the slots of a view's array and of its shift, and its offset."""
        (array, offset), free = self._homes[view.buffer], FIRST_ARRAY_SLOT + self.count + len(self.shifts)
        shift = self.shifts.setdefault(view.shifts, free) if view.shifts else ZERO_SLOT
        return FIRST_ARRAY_SLOT + array, shift, view.offset + offset


def maker(shape: Shape, dtype: DType, device: str = "cpu") -> functools.partial[Any]:
    """Return what allocates an array. A small one takes no Python."""
    empty: Any = np.empty if math.prod(shape) * dtype.itemsize < memory.ALIGNED_FROM else memory.empty
    return functools.partial(empty if device == "cpu" else DeviceArray.empty, shape, dtype)


def found(views: Sequence[Placed], arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """Return an array for each of some views, among those of a call."""
    each = []
    for at, shape, view in views:
        each.append(_viewed(arrays[at], view, numbers) if view else arrays[at].reshape(shape) if shape else arrays[at])
    return each


def shift(shifts: Sequence[tuple[int, int]], numbers: Sequence[Any]) -> int:
    """Return the bytes by which a call's numbers move a view."""
    return sum(numbers[number] * stride for number, stride in shifts)


def _viewed(array: Any, view: View, numbers: Sequence[Any]) -> Any:
    """Return a view of an array's memory, counting from its first element. NumPy checks that it lies inside."""
    offset = view.offset + shift(view.shifts, numbers) if view.shifts else view.offset
    if not offset and array.shape == view.shape and array.strides == view.strides and array.dtype == view.dtype:
        return array
    if not isinstance(array, np.ndarray):
        return array.at(offset, view.shape, view.strides, view.dtype)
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
    low, high = extent_in_bytes(start := memory.address(array), array.shape, array.strides, array.dtype)
    return np.asarray(_Span(array, low, high - low)), start - low
