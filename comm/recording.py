"""`record`, which lists the collectives that this rank makes, and `timed`, which puts them on a timeline."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from nkern.comm import timeline
from nkern.comm.handle import Handle
from nkern.comm.matching.instance import Instance
from nkern.comm.timeline import Timeline, timelines
from nkern.infer.errors import user_line


@dataclass(frozen=True)
class Call:
    """One collective on this rank.

    Attributes:
        op: the operation, such as "all_reduce".
        key: its instance and group, as errors name them.
        nbytes: the size of the array that this rank passed, or for a receiver, got.
        seconds: from the call to its end, waiting included.
        transport: "shared memory", "mpi", both, or nothing if no data left this rank. A GPU's arrays add "staging" or
            "cuda-aware".
        line: the user's `file:line`.
        error: the class of its error, if it failed.
    """

    op: str
    key: str
    nbytes: int
    seconds: float
    transport: str
    line: str
    error: str | None


class Record(list[Call]):
    """Calls in the order in which they ended. It prints as a table."""

    @property
    def nbytes(self) -> int:
        """The calls' total."""
        return sum(call.nbytes for call in self)

    @property
    def seconds(self) -> float:
        """The calls' total. Async calls may overlap."""
        return sum(call.seconds for call in self)

    def __str__(self) -> str:
        rows = [("op", "key", "bytes", "ms", "transport", "line", "")]
        for call in self:
            sizes = (f"{call.nbytes:,}", f"{call.seconds * 1e3:.3f}")
            rows.append((call.op, call.key, *sizes, call.transport, call.line, call.error or ""))
        rows.append(("total", f"{len(self)} call(s)", f"{self.nbytes:,}", f"{self.seconds * 1e3:.3f}", "", "", ""))
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        formats = [f"{alignment}{width}" for alignment, width in zip("<<>><<<", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


# A timeline is here too, so that a call has one list to test.
active: list[Record | Timeline] = []


@contextlib.contextmanager
def record() -> Iterator[Record]:
    """List the collectives that any thread of this rank starts inside the block, those of tensors too.

    >>> with nk.comm.record() as calls:
    ...     total = nk.comm.world().all_reduce(np.ones(4))
    >>> [(call.op, call.nbytes) for call in calls]
    [('all_reduce', 32)]
    """
    calls = Record()
    active.append(calls)
    try:
        yield calls
    finally:
        active[:] = [other for other in active if other is not calls]


@contextlib.contextmanager
def timed(limit: int) -> Iterator[Timeline]:
    """Keep up to `limit` events of any thread of this rank inside the block."""
    events = Timeline(limit)
    timelines.append(events)
    active.append(events)
    try:
        yield events
    finally:
        active[:] = [other for other in active if other is not events]
        timelines.clear()


class _TimedHandle(Handle[object]):
    """The handle of a collective that is on a timeline, where the waits for it go too."""

    def __init__(self, instance: Instance, events: Timeline) -> None:
        super().__init__(instance)
        self._event = events.follow(instance, timeline.now(), is_async=True)
        self._timeline = weakref.ref(events)

    def wait(self, timeout: float | None = None) -> object:
        start = timeline.now()
        try:
            return super().wait(timeout)
        finally:
            if events := self._timeline():
                events.add(self._event, start, user_line())


def handle_of(instance: Instance) -> Handle[object]:
    """Return the handle of an instance that is about to start."""
    for events in timelines:
        return _TimedHandle(instance, events)
    return Handle(instance)


def watch(instance: Instance) -> None:
    """Have the active records list an instance when it ends."""
    records = [calls for calls in active if isinstance(calls, Record)]

    def note(instance: Instance) -> None:
        operation = instance.operation
        seconds = time.monotonic() - instance.started
        error = instance.failure.kind if instance.failure else None
        call = Call(operation.name, instance.key, operation.nbytes, seconds, instance.transports, instance.line, error)
        for calls in records:
            calls.append(call)

    if records:
        instance.listeners.append(note)
