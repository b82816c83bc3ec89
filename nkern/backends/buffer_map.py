"""Finds a plan's buffers among the arrays of one run.

Those are the inputs, the new outputs, and then for each device, the host first, its constants and its workspace.
A workspace holds the arena, unless a loop lends one, then the faults, then the kernels' scratch memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST, AnyArray, DeviceArray
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.views import Buffer, BufferKind, Shifts, View, aligned
from nkern.infer.passes.plan import Plan

# The index of an array, and perhaps a shape to give it, or else a view that counts from its first element.
ArrayRef = tuple[int, Shape, View | None]
# Where compiled code finds a view: the positions in its table of an array and of a shift, and an offset in bytes.
Location = tuple[int, int, int]
# A run's numbers. Those that shift a view are integers.
Numbers = Sequence[object]

# Room for one constant of any dtype, or for a fault's two words.
_CELL = 16


class DeviceMemory(NamedTuple):
    """A device's constants as bytes on the host, its workspace's index in a run, and where scratch begins in that."""

    constants: Array
    workspace: int
    scratch_start: int


class BufferMap:
    """The array that holds each of a plan's buffers, and the buffer's offset in it.

    Attributes:
        allocators: for each output that needs memory of its own, what makes its array.
        gives_fresh: whether the outputs are exactly those arrays.
        outputs: where each output is, or None if this rank holds none of it.
        devices: the memory on the host, and on any other device that the plan uses.
        count: the number of a run's arrays.
    """

    def __init__(self, plan: Plan) -> None:
        outputs = [view for view in plan.outputs if view]
        views = [view for step in plan.steps for view in step.views]
        buffers = list(dict.fromkeys(view.buffer for view in views + outputs))
        self._places = {buffer: (buffer.index, 0) for buffer in buffers if buffer.kind is BufferKind.INPUT}
        self._row_major = dict(enumerate(plan.inputs))
        self.count = len(plan.inputs)

        fresh = dict.fromkeys(view.buffer for view in outputs if view.buffer.kind is BufferKind.OUTPUT)
        wholes = {view.buffer: view for view in outputs if view.is_whole}
        self.allocators = [self._add_output(buffer, wholes.get(buffer)) for buffer in fresh]
        self.gives_fresh = list(plan.outputs) == [wholes.get(buffer, False) for buffer in fresh]

        self.devices: dict[str, DeviceMemory] = {}
        for device in dict.fromkeys([HOST, *(buffer.device for buffer in buffers)]):
            own = [buffer for buffer in buffers if buffer.device == device]
            self.devices[device] = self._add_device(device, own, plan)
        self.outputs = [self.ref(view) if view else None for view in plan.outputs]

    def _add_output(self, buffer: Buffer, whole: View | None) -> Callable[[], AnyArray]:
        shape, dtype = (whole.shape, whole.dtype) if whole else ((buffer.nbytes,), dtypes.uint8)
        self._places[buffer] = (self.count, 0)
        self._row_major[self.count] = (shape, dtype)
        self.count += 1
        return allocator(shape, dtype) if buffer.device == HOST else DeviceArray.allocator(shape, dtype)

    def _add_device(self, device: str, buffers: Sequence[Buffer], plan: Plan) -> DeviceMemory:
        constants, workspace = self.count, self.count + 1
        self.count += 2
        cells: list[bytes] = []
        arena = plan.arena_inputs.get(device, workspace)
        end = plan.arenas.get(device, 0) if arena == workspace else 0
        for buffer in buffers:
            if buffer.data is not None:
                self._places[buffer] = (constants, _CELL * len(cells))
                cells.append(buffer.data.tobytes().ljust(_CELL, b"\0"))
            elif buffer.kind is BufferKind.FAULT:
                self._places[buffer] = (workspace, end)
                end += _CELL
            elif buffer.kind is BufferKind.TEMPORARY:
                self._places[buffer] = (arena, buffer.index)
        return DeviceMemory(np.frombuffer(b"".join(cells), np.uint8), workspace, aligned(end, device))

    def place(self, view: View) -> tuple[int, int]:
        """Return the index of a view's array, and the view's offset in that before any shift."""
        array, offset = self._places[view.buffer]
        return array, offset + view.offset

    def array_type(self, index: int) -> tuple[Shape, DType] | None:
        """Return the shape and dtype of one of a run's arrays, if it is a row-major input or a new output."""
        return self._row_major.get(index)

    def ref(self, view: View | None) -> ArrayRef:
        """Return what `find_arrays` needs. None stands for an operand that is not read, so any array will do."""
        if view is None:
            return 0, (), None
        array, offset = self.place(view)
        row_major = self._row_major.get(array)
        # The stride of a lone element tells NumPy whether it is broadcast, and so which of its loops to use.
        if row_major and view.is_whole and view.size != 1:
            shape, dtype = row_major
            is_all = dtype == view.dtype and math.prod(shape) == view.size
            if is_all and shape == view.shape:
                return array, (), None
            if is_all and view.buffer.device == HOST:
                return array, view.shape, None
        return array, (), replace(view, offset=offset)

    def refs(self, views: Sequence[View | None]) -> list[ArrayRef]:
        return [self.ref(view) for view in views]


def allocator(shape: Shape, dtype: DType) -> functools.partial[Any]:
    """Return a function that allocates an array on the host. For a small one, it runs no Python."""
    is_small = math.prod(shape) * dtype.itemsize < memory.ALIGNED_FROM
    return functools.partial(np.empty if is_small else memory.empty, shape, dtype)


def find_arrays(refs: Sequence[ArrayRef], arrays: Sequence[AnyArray], numbers: Numbers) -> list[AnyArray]:
    """Return an array for each of some views, given a run's arrays and numbers."""
    found = []
    for index, shape, view in refs:
        if view:
            found.append(_viewed(arrays[index], view, numbers))
        elif shape:
            found.append(arrays[index].reshape(shape))
        else:
            found.append(arrays[index])
    return found


def shifted_by(shifts: Shifts, numbers: Numbers) -> int:
    """Return the bytes by which a run's numbers move a view."""
    return sum(numbers[index] * stride for index, stride in shifts)  # type: ignore[operator,misc]


def _viewed(array: AnyArray, view: View, numbers: Numbers) -> AnyArray:
    """Return a view of an array's memory, counting from its first element. NumPy checks that it lies inside."""
    offset = view.offset + shifted_by(view.shifts, numbers) if view.shifts else view.offset
    if not offset and array.shape == view.shape and array.strides == view.strides and array.dtype == view.dtype:
        return array
    if not isinstance(array, np.ndarray):
        return array.at(offset, view.shape, view.strides, view.dtype)
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    if not array.flags.c_contiguous:
        array, first = memory.span(array)
        offset += first
    return np.ndarray(view.shape, view.dtype, array, offset, view.strides)
