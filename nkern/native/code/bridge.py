"""The native code through which a user's compiled code calls a kernel, without the GIL once its shapes are planned.

Each place that calls has a `BRIDGE`. After `FRAME`, its frame has the key (extents, strides and static numbers), the
arrays' addresses and other numbers, and the results' extents and addresses. It calls `measure` for those extents, which
are a call's `results`, allocates, and calls `run`. Either returns non-zero with a Python error set.
"""

from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes
from nkern.native.code import calls
from nkern.native.code.calls import CALL, FRAME
from nkern.native.code.description import NativeCode

# `plan`, `interpret` and `check` are Python's callables. Each takes a frame's address, and gives an integer.
# `check` empties the table if what its calls captured has changed. It is null if they captured no data.
# Code in Numba's cache knows where `measure` and `run` are, and the layout of its frame, so those may not change.
BRIDGE = ("measure", "run", "plan", "interpret", "table", "key_words", "extents_at", "check")
# From this much work, a caller that has no threads of its own gains more from ours than Python costs it.
_SHARED_FROM = 2**19


def _python(e: Emitter, function: Pointer, frame: Pointer) -> Vec:
    """Call with the GIL, and return the result, or -1 for an error."""
    state = e.external("PyGILState_Ensure", result="i")
    argument = e.external("PyLong_FromVoidPtr", frame, result="p")
    number = Variable(e.int(-1))
    result = e.external("PyObject_CallOneArg", function, argument, result="p")
    with e.when(result.as_int().differs(0)):
        number.value = e.external("PyLong_AsLongLong", result, result="i")
    for reference in (argument, result):
        e.external("Py_DecRef", reference)
    e.external("PyGILState_Release", state)
    return e.int(number.value)


@dataclass(frozen=True)
class Measure(NativeCode):
    """Determines `measure(bridge, frame)`, which finds the call and fills in the results' extents."""

    def emit(self, target: Target) -> Module:
        e = Emitter(target, "pp>i")
        bridge = Record(e.arguments[0], BRIDGE)
        frame = Record(e.arguments[1], FRAME)
        status = Variable(e.int(0))
        with e.when(bridge["check"].differs(0)):
            status.value = _python(e, bridge.follow("check"), frame.at)
        calls.find(e, bridge.follow("table"), frame.rest, bridge["key_words"], frame)
        is_found = frame["call"].differs(0)
        with e.when(is_found):
            call = Record(frame.follow("call"), CALL)
            with e.range(0, call["result_count"]) as at:
                (frame.at + (bridge["extents_at"] + at) * 8).store(call.follow("results")[at])
        with e.when(~is_found & status.value.equals(0)):
            status.value = _python(e, bridge.follow("plan"), frame.at)
        return e.finish(status.value)


@dataclass(frozen=True)
class Run(NativeCode):
    """Determines `run(bridge, frame)`. `data_offset` is where the runner looks in an array for its address."""

    data_offset: int

    def emit(self, target: Target) -> Module:
        e = Emitter(target, "pp>i")
        bridge = Record(e.arguments[0], BRIDGE)
        frame = Record(e.arguments[1], FRAME)
        is_done = Variable(e.constant(False, dtypes.bool_))
        status = Variable(e.int(0))
        with e.when(frame["call"].differs(0)):
            call = Record(frame.follow("call"), CALL)
            # A caller that has let go of the GIL has threads of its own, as in `prange`.
            has_pool = (call["work"] >= _SHARED_FROM) & (e.external("PyGILState_Check", result="i") & 1).differs(0)
            with e.when(call["batch"].differs(0) & ~has_pool):
                is_done.value = calls.run(e, frame, self.data_offset, lambda *given: calls.started(e, *given))
        with e.when(~is_done.value):
            status.value = _python(e, bridge.follow("interpret"), frame.at)
        return e.finish(status.value)
