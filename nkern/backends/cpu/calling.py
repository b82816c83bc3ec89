"""The native code through which a user's compiled code calls a kernel, without the GIL once its shapes are planned.

Each place that calls has a `SITE`. After `FRAME`, its frame has the key (extents, strides and static numbers), the
arrays' addresses and other numbers, and the results' extents and addresses. It calls `measure` for those extents, which
are an entry's `results`, allocates, and calls `run`. Either returns non-zero with a Python error set.
"""

from dataclasses import dataclass
from typing import Any

from nkern.backends.cpu import entries
from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.cpu.entries import ENTRY, FRAME
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes

# `plan`, `interpret` and `check` are Python's callables. Each takes a frame's address, and gives an integer.
# `check` empties the table if what its entries captured has changed. It is null if they captured no data.
SITE = ("measure", "run", "plan", "interpret", "table", "key_words", "extents_at", "check")
# From this much work, a caller that has no threads of its own gains more from ours than Python costs it.
_SHARED_FROM = 2**19


def _python(e: Emitter, function: Pointer, frame: Pointer) -> Vec:
    """Call with the GIL, and return the result, or -1 for an error."""
    state = e.external("PyGILState_Ensure", result="i")
    argument, number = e.external("PyLong_FromVoidPtr", frame, result="p"), Variable(e.int(-1))
    result = e.external("PyObject_CallOneArg", function, argument, result="p")
    with e.when(result.as_int().differs(0)):
        number.value = e.external("PyLong_AsLongLong", result, result="i")
    for reference in (argument, result):
        e.external("Py_DecRef", reference)
    e.external("PyGILState_Release", state)
    return e.int(number.value)


@dataclass(frozen=True)
class Measure:
    """Determines `measure(site, frame)`, which finds the entry and fills in the results' extents."""

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "pp>i")
        site, frame, status = Record(e.arguments[0], SITE), Record(e.arguments[1], FRAME), Variable(e.int(0))
        with e.when(site["check"].differs(0)):
            status.value = _python(e, site.follow("check"), frame.at)
        entries.find(e, site.follow("table"), frame.rest, site["key_words"], frame)
        with e.when(is_found := frame["entry"].differs(0)):
            entry = Record(frame.follow("entry"), ENTRY)
            with e.range(0, entry["result_count"]) as at:
                (frame.at + (site["extents_at"] + at) * 8).store(entry.follow("results")[at])
        with e.when(~is_found & status.value.equals(0)):
            status.value = _python(e, site.follow("plan"), frame.at)
        return e.finish(status.value)


@dataclass(frozen=True)
class Run:
    """Determines `run(site, frame)`. `data_offset` is where the runner looks in an array for its address."""

    data_offset: int

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "pp>i")
        site, frame = Record(e.arguments[0], SITE), Record(e.arguments[1], FRAME)
        is_done, status = Variable(e.constant(False, dtypes.bool_)), Variable(e.int(0))
        with e.when(frame["entry"].differs(0)):
            entry = Record(frame.follow("entry"), ENTRY)
            # A caller that has let go of the GIL has threads of its own, as in `prange`.
            has_team = (entry["work"] >= _SHARED_FROM) & (e.external("PyGILState_Check", result="i") & 1).differs(0)
            with e.when(entry["stretch"].differs(0) & ~has_team):
                is_done.value = entries.run(e, frame, self.data_offset, lambda *given: entries.started(e, *given))
        with e.when(~is_done.value):
            status.value = _python(e, site.follow("interpret"), frame.at)
        return e.finish(status.value)
