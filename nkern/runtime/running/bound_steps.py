"""A run's frame and tasks, and the collectives, which the runtime runs itself because they need the ledger."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nkern.backends.buffer_map import BufferMap, find_arrays
from nkern.backends.interface import Backend, BoundStep, Frame
from nkern.infer.dtypes import Array
from nkern.infer.ir.steps import Collective, DistributedRoutineStep, Step
from nkern.runtime.running.fault_log import FaultLog
from nkern.runtime.running.ledger import Ledger

if TYPE_CHECKING:
    from nkern.comm.handle import Handle


class RunFrame(Frame):
    """A frame, with what only the runtime's steps use.

    Attributes:
        ledger: None if this rank is alone.
        handles: those of the collectives that have been left running. Only a frame with a ledger has them.
        written: the inputs that the run may have begun to overwrite.
        log: in the body of a loop that reads the GPU's faults only at its end, where those go.
    """

    __slots__ = ("handles", "ledger", "log", "written")

    ledger: Ledger | None
    written: list[int]
    log: FaultLog | None
    handles: "dict[BoundCollective, Handle[Array]]"


class Task(NamedTuple):
    """One thing that a run does.

    Attributes:
        steps: those of the plan's that it carries out. A profile times it only if it has any.
        is_unconditional: whether it runs even once the ledger holds a fault.
        backend, bound: the back end that it is from, if any, and what that gave.
        owner: the loop, the collective or the report that it belongs to, if any.
    """

    run: Callable[[RunFrame], None]
    steps: Sequence[Step] = ()
    is_unconditional: bool = False
    backend: Backend | None = None
    bound: BoundStep | None = None
    owner: object = None


class BoundCollective:
    """A collective. It runs even after a fault, which the ledger then passes on to the other members."""

    def __init__(self, step: Collective, buffers: BufferMap) -> None:
        # A rank that is alone never needs these, nor most of `comm`.
        from nkern.runtime.running.collectives import Boxing
        from nkern.runtime.running.distributed_routines import BoundRoutine

        self.step = step
        self.communicate = BoundRoutine(step) if isinstance(step, DistributedRoutineStep) else Boxing(step)
        self._refs = buffers.refs(step.views)

    def run(self, frame: RunFrame) -> None:
        """Make the collective, or start it if it overlaps later steps."""
        assert frame.ledger is not None
        arrays = find_arrays(self._refs, frame.arrays, frame.numbers)
        handle = frame.ledger.communicate(self.step, self.communicate, arrays)
        if handle is not None:
            frame.handles[self] = handle

    def wait(self, frame: RunFrame) -> None:
        """Wait for it, if it was left running."""
        assert frame.ledger is not None
        handle = frame.handles.pop(self, None)
        if handle is not None:
            frame.ledger.wait(self.step, handle)
