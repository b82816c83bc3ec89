"""The steps that the runtime runs itself, because they need the ledger: collectives, and reporting kernels' faults."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nkern.arrays.devices import HOST
from nkern.arrays.transfers import to_host
from nkern.backends.buffer_map import BufferMap, find_arrays
from nkern.backends.interface import Frame
from nkern.infer import dtypes, errors
from nkern.infer.dtypes import Array
from nkern.infer.ir.steps import Collective, DistributedRoutineStep
from nkern.infer.ir.views import Buffer, View
from nkern.runtime.running.ledger import Ledger

if TYPE_CHECKING:
    from nkern.comm.handle import Handle

_WORDS = struct.Struct("2q")
_ERRORS = {"index": errors.IndexingError, "linalg": errors.LinAlgError}
_FIXES = {"index": "Keep every index below the extent of its axis.", "value": "Cast the base to a float."}


class RunFrame(Frame):
    """A frame, with what only the runtime's steps use.

    Attributes:
        ledger: None if this rank is alone.
        handles: those of the collectives that have been left running. Only a frame with a ledger has them.
    """

    __slots__ = ("handles", "ledger")

    ledger: Ledger | None
    handles: "dict[BoundCollective, Handle[Array]]"


class BoundCollective:
    """A collective. It runs even after a fault, which the ledger then passes on to the other members."""

    def __init__(self, step: Collective, buffers: BufferMap) -> None:
        # A rank that is alone never needs these, nor most of `comm`.
        from nkern.runtime.running.collectives import Boxing
        from nkern.runtime.running.distributed_routines import BoundRoutine

        self._step = step
        self._communicate = BoundRoutine(step) if isinstance(step, DistributedRoutineStep) else Boxing(step)
        self._refs = buffers.refs(step.views)

    def run(self, frame: RunFrame) -> None:
        """Make the collective, or start it if it overlaps later steps."""
        assert frame.ledger is not None
        arrays = find_arrays(self._refs, frame.arrays, frame.numbers)
        handle = frame.ledger.communicate(self._step, self._communicate, arrays)
        if handle is not None:
            frame.handles[self] = handle

    def wait(self, frame: RunFrame) -> None:
        """Wait for it, if it was left running."""
        assert frame.ledger is not None
        handle = frame.handles.pop(self, None)
        if handle is not None:
            frame.ledger.wait(self._step, handle)


class Faults:
    """Some buffers, in each of which a kernel says whether a check failed, and on what value.

    `has_one_placement` says whether all of the plan's tensors are on the same ranks.
    """

    def __init__(self, faults: Sequence[Buffer], buffers: BufferMap, has_one_placement: bool) -> None:
        views = {buffer: View(buffer, dtypes.int64, (2,), (8,)) for buffer in faults}
        # Making an array of two words would cost more than a small kernel, so the host's are read in place.
        self._on_host = [(x, *buffers.place(views[x])) for x in faults if x.device == HOST]
        self._on_gpu = [(x, buffers.refs([views[x]])) for x in faults if x.device != HOST]
        self._has_one_placement = has_one_placement

    def clear(self, frame: Frame) -> None:
        """Say that none has failed."""
        arrays: Sequence[Any] = frame.arrays
        for _, index, offset in self._on_host:
            _WORDS.pack_into(arrays[index], offset, 0, 0)
        for _, refs in self._on_gpu:
            find_arrays(refs, arrays, ())[0][...] = 0

    def report(self, frame: RunFrame) -> None:
        """Raise the error of a check that failed, or give it to the ledger."""
        arrays: Sequence[Any] = frame.arrays
        for buffer, index, offset in self._on_host:
            has_failed, value = _WORDS.unpack_from(arrays[index], offset)
            if has_failed:
                self._fail(buffer, value, frame.ledger)
        for buffer, refs in self._on_gpu:
            has_failed, value = to_host(find_arrays(refs, arrays, ())[0])
            if has_failed:
                self._fail(buffer, int(value), frame.ledger)

    def _fail(self, buffer: Buffer, value: int, ledger: Ledger | None) -> None:
        if buffer.fault is None:
            return
        kind, message, call, is_common = buffer.fault
        error = _ERRORS.get(kind, errors.ArgumentError)(message.format(value), _FIXES.get(kind, ""))
        error.locate(call)
        # It can be raised at once if no rank that takes part will go on without this one.
        if ledger is None or (is_common and self._has_one_placement):
            raise error
        ledger.hold(error)
