"""Reads the faults in which a plan's kernels say whether a check failed, and on what value.

The host's are read at once. Reading a GPU's is a wait, so it is put off for as long as the steps that follow can do no
harm: kernels never reach outside an array, whatever their positions are, and those that write inputs test the faults.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST, gpu
from nkern.backends.buffer_map import BufferMap
from nkern.backends.interface import Backend
from nkern.infer import dtypes, errors
from nkern.infer.ir.steps import CopyStep, Kernel, RoutineStep, Step
from nkern.infer.ir.views import Buffer, BufferKind, View
from nkern.infer.passes.loops import LoopStep
from nkern.infer.passes.plan import Plan
from nkern.runtime.running.bound_steps import RunFrame
from nkern.runtime.running.host_indices import HostIndices, host_indices
from nkern.runtime.running.ledger import Ledger

_WORDS = struct.Struct("2q")
_ERRORS = {"index": errors.IndexingError, "linalg": errors.LinAlgError}
_FIXES = {"index": "Keep every index below the extent of its axis.", "value": "Cast the base to a float."}


class _Checked(NamedTuple):
    """A step that has checks.

    Attributes:
        faults: each with the index of its array, and its offset in that.
        overwritten: the inputs that this step or an earlier one writes to.
    """

    step: Step
    faults: list[tuple[Buffer, int, int]]
    overwritten: frozenset[int]


class Checks:
    """The `faults` of one plan. A GPU's lie one after another in its workspace, in the order of their steps."""

    def __init__(self, plan: Plan, buffers: BufferMap) -> None:
        self._plan = plan
        self._buffers = buffers
        self.faults = _faults_of(plan.steps)
        self._on_host = [self._place(x) for x in self.faults if x.device == HOST]
        self._on_gpu = [self._place(x) for x in self.faults if x.device != HOST]
        self._has_one_placement = len({frozenset(placement.ranks) for placement in plan.placements}) == 1

    def _place(self, fault: Buffer) -> tuple[int, int]:
        return self._buffers.place(View(fault, dtypes.int64, (2,), (8,)))

    def clear(self, frame: RunFrame) -> None:
        """Say that none has failed."""
        arrays: Sequence[Any] = frame.arrays
        for index, offset in self._on_host:
            _WORDS.pack_into(arrays[index], offset, 0, 0)
        if self._on_gpu:
            index, offset = self._on_gpu[0]
            gpu().clear(arrays[index].address + offset, _WORDS.size * len(self._on_gpu))

    def with_reports(
        self, steps: Iterable[tuple[Backend | None, Step]]
    ) -> Iterator[tuple[Backend | None, "Step | Report"]]:
        """Yield the plan's steps with their back ends, and between them each report that is due."""
        if not self.faults:
            yield from steps
            return
        unread: list[_Checked] = []
        overwritten: set[int] = set()
        for backend, step in steps:
            if unread and _needs_sound_values(backend, step):
                yield None, self._report(unread)
                unread = []
            yield backend, step
            overwritten.update(overwritten_by([step]))
            faults = _faults_of([step])
            if faults:
                unread.append(_Checked(step, [(x, *self._place(x)) for x in faults], frozenset(overwritten)))
            if any(fault.device == HOST for fault in faults):
                yield None, self._report(unread)
                unread = []
        if unread:
            yield None, self._report(unread)

    def _report(self, steps: Sequence[_Checked]) -> "Report":
        on_gpu = [x.step for x in steps if any(fault.device != HOST for fault, _, _ in x.faults)]
        indices = host_indices(on_gpu, self._plan) if on_gpu else None
        return Report(steps, indices, self._has_one_placement)


def _needs_sound_values(backend: Backend | None, step: Step) -> bool:
    """Collectives and loops would pass a bad value on, a routine might trust one, and an input would be lost."""
    if backend is None or isinstance(step, RoutineStep):
        return True
    return bool(overwritten_by([step])) and not backend.spares_inputs_after_fault(step)


class Report:
    """Reads the faults of some steps. If the host has all the `indices` that a GPU checks, it can spare the wait.

    `has_one_placement` says whether all of the plan's tensors are on the same ranks.

    Attributes:
        on_host: the index of the array of each of the host's faults, and its offset in that.
    """

    def __init__(
        self, steps: Sequence[_Checked], indices: Sequence[HostIndices] | None, has_one_placement: bool
    ) -> None:
        self._steps = steps
        self._indices = indices
        self._has_one_placement = has_one_placement
        self.on_host = [(index, offset) for x in steps for fault, index, offset in x.faults if fault.device == HOST]
        self._on_gpu = [(index, offset) for x in steps for fault, index, offset in x.faults if fault.device != HOST]

    def run(self, frame: RunFrame) -> None:
        """Raise the error of the first check that failed, or give it to the ledger."""
        arrays: Sequence[Any] = frame.arrays
        if self._on_gpu and not (self._indices and all(x.are_in_range(frame) for x in self._indices)):
            index, offset = self._on_gpu[0]
            address = arrays[index].address + offset
            nbytes = _WORDS.size * len(self._on_gpu)
            if frame.log is not None:
                frame.log.add(self._raise_first, address, nbytes)
                return
            fetched = _fetched(address, nbytes)
            if any(fetched):
                self._fail_first(frame, fetched)
                return
        # Making an array of two words would cost more than a small kernel, so the host's are read in place.
        for index, offset in self.on_host:
            if _WORDS.unpack_from(arrays[index], offset)[0]:
                self._fail_first(frame, bytes(_WORDS.size * len(self._on_gpu)))
                return

    def _raise_first(self, fetched: bytes) -> None:
        """Take a log's copy of the faults, which are all the GPU's."""
        faults = [fault for checked in self._steps for fault, _, _ in checked.faults]
        for fault, (has_failed, value) in zip(faults, _WORDS.iter_unpack(fetched), strict=True):
            if has_failed:
                self._fail(fault, value, None)

    def _fail_first(self, frame: RunFrame, fetched: bytes) -> None:
        """Later steps may have failed only because of the first that did."""
        arrays: Sequence[Any] = frame.arrays
        from_gpu = _WORDS.iter_unpack(fetched)
        for _, faults, overwritten in self._steps:
            failures = []
            for fault, index, offset in faults:
                is_on_host = fault.device == HOST
                has_failed, value = _WORDS.unpack_from(arrays[index], offset) if is_on_host else next(from_gpu)
                if has_failed:
                    failures.append((fault, value))
            if failures:
                # The later steps have left the inputs alone.
                frame.written[:] = [index for index in frame.written if index in overwritten]
                for fault, value in failures:
                    self._fail(fault, value, frame.ledger)
                return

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


def _fetched(address: int, nbytes: int) -> bytes:
    """Wait for the GPU, and return some of its bytes."""
    landed = np.empty(nbytes, np.uint8)
    gpu().copy(memory.address(landed), address, nbytes)
    gpu().synchronise()
    return landed.tobytes()


def can_log(step: Step) -> bool:
    """Return whether a loop, or a step in one, can go on after a check has failed, and has checks only on a GPU."""
    if isinstance(step, LoopStep):
        # A bad value could keep a loop that the data steers from ending.
        return step.loop.op.is_counted and all(can_log(inner) for inner, _ in step.nested())
    is_plain = isinstance(step, Kernel | CopyStep) and not isinstance(step, RoutineStep)
    return is_plain and all(fault.device != HOST for fault in _faults_of([step]))


def overwritten_by(steps: Sequence[Step]) -> list[int]:
    """Return the inputs that some steps write to."""
    return sorted({x.buffer.index for step in steps for x in step.results if x.buffer.kind is BufferKind.INPUT})


def _faults_of(steps: Sequence[Step]) -> list[Buffer]:
    return list(dict.fromkeys(x.buffer for step in steps for x in step.views if x.buffer.kind is BufferKind.FAULT))
