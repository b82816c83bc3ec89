"""The table that tells the native runner where one run's memory is.

Its slots hold the address of the scratch memory, a shift of zero, a null array, the run's arrays, and then its shifts.
"""

import struct

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST
from nkern.backends.buffer_map import BufferMap, Location, shifted_by
from nkern.backends.interface import Action, Frame
from nkern.infer.ir.views import Shifts, View

SCRATCH_SLOT, ZERO_SLOT, NULL_SLOT, FIRST_ARRAY_SLOT = range(4)

# Something whose data is at address zero, for an operand that its shift and offset alone locate.
_ZEROS = np.zeros(memory.DATA_OFFSET + 8, np.uint8)
NULL_ARRAY = memory.address(_ZEROS)


class ArgumentTable:
    """The slots of one plan. `shifts` has that of each run-time shift that has been located."""

    def __init__(self, buffers: BufferMap) -> None:
        self._buffers = buffers
        self.shifts: dict[Shifts, int] = {}

    def __len__(self) -> int:
        return FIRST_ARRAY_SLOT + self._buffers.count + len(self.shifts)

    def locate(self, view: View) -> Location:
        """Return the slots of a view's array and of its shift, and its offset."""
        array, offset = self._buffers.place(view)
        shift = self.shifts.setdefault(view.shifts, len(self)) if view.shifts else ZERO_SLOT
        return FIRST_ARRAY_SLOT + array, shift, offset

    def filler(self) -> Action:
        """Return what fills in a frame's table, for the views that have been located."""
        pack = struct.Struct(f"{len(self)}q").pack
        scratch_start = self._buffers.devices[HOST].scratch_start
        shifts = list(self.shifts)

        def fill(frame: Frame) -> None:
            moved = [shifted_by(each, frame.numbers) for each in shifts] if shifts else ()
            scratch = frame.workspace_address + scratch_start
            frame.host_table = pack(scratch, 0, NULL_ARRAY, *map(id, frame.arrays), *moved)

        return fill
