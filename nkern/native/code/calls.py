"""Native code that finds a call by its key and runs it, with no Python. `table` writes the records.

A table is `BUCKETS` addresses, each the first of a chain of calls, and only grows. A call has a frame of int64:
`FRAME`, and then its arrays' addresses and its numbers. Each list of a call is an address and a count.
"""

import operator
from collections.abc import Callable, Sequence

from nkern.backends.cpu.emitter import LINE, Emitter, Pointer, Record
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes

BUCKETS = 512
FRAME = ("zero", "workspace", "call")
# A native call. Its key follows these fields.
CALL = (
    "next",
    "key_words",
    # The kernels, and what runs them. With no `batch` the call needs Python.
    "batch",
    "runner",
    # The thread pool, if it uses one, with its list of `alarms` and Python's `wake`.
    "pool",
    "alarms",
    "wake",
    "work",
    # The size of the workspace, and where in it the scratch memory begins.
    "bytes",
    "scratch",
    "null",
    *("faults", "fault_count"),
    *("steps", "step_count"),
    *("cells", "cell_count"),
    *("targets", "target_count"),
    *("spans", "span_count"),
    *("results", "result_count"),
    # For fingerprints: where in the workspace each number is as float64, how far up the stack the user's frame is,
    # and the address of the globals that were last found to be a user's.
    *("numbers", "number_count"),
    "depth",
    "caller",
)
# Arithmetic on numbers, in float64. A step's operands are earlier steps, a place in the frame, or a constant's bits.
STEP = ("op", "a", "b", "limit", "store", "at")
STEPS = ("constant", "float", "int", "add", "sub", "mul", "truediv", "pow", "neg")
STORES = (None, dtypes.float32, dtypes.float64, dtypes.int64)
# Each of a plan's arrays lies at an offset from an address in the frame.
CELL = ("base", "offset")
# A result that goes to an argument. If more than `owns` arguments overlap it, Python decides. It is made in the
# workspace, at `stage`, if it `waits`, or if any overlaps it but one that starts there and has its bit in `shares`.
TARGET = ("cell", "base", "bytes", "stage", "waits", "owns", "shares")
SPAN = ("base", "low", "high")

_MIXER, _SHIFT = 0x2545F4914F6CDD1D, 40
_ON_STACK = 2**14


def bucket_of(key: Sequence[int]) -> int:
    """Return the chain that a key is in."""
    mixed = 0
    for word in key:
        mixed = (mixed + word) * _MIXER % 2**64
    return (mixed >> _SHIFT) % BUCKETS


def find(e: Emitter, table: Pointer, key: Pointer, words: Vec, frame: Record) -> None:
    """Start a frame, with the address of the key's call or with zero."""
    mixed = Variable(e.int(0))
    differences = Variable(e.int(1))
    with e.range(0, words) as at:
        mixed.value = (mixed.value + key[at]) * _MIXER
    frame["zero"] = 0
    frame["call"] = (table + (mixed.value >> _SHIFT & BUCKETS - 1) * 8).acquire()
    with e.repeat(lambda: frame["call"].differs(0) & differences.value.differs(0)):
        call = Record(frame.follow("call"), CALL)
        differences.value = call["key_words"] ^ words
        with e.when(differences.value.equals(0)), e.range(0, words) as at:
            differences.value |= call.rest[at] ^ key[at]
        frame["call"] = select(differences.value.equals(0), frame["call"], call["next"])


def run(e: Emitter, frame: Record, data_offset: int, launch: Callable[[Record, Pointer], Vec]) -> Vec:
    """Run the frame's call by `launch(call, slots)`, and return whether that was done.

    Whatever is amiss is left to Python, which explains it. No argument has been written to by then.
    """
    call = Record(frame.follow("call"), CALL)
    block = Variable(e.int(0))
    is_small = call["bytes"] <= _ON_STACK
    is_done = Variable(e.constant(False, dtypes.bool_))
    with e.when(~is_small):
        block.value = e.external("malloc", call["bytes"] + LINE, result="i")
    start = select(is_small, e.stack(_ON_STACK + LINE).as_int(), block.value)
    with e.when(start.differs(0)):
        frame["workspace"] = start + (LINE - 1) & -LINE
        count = call["cell_count"]
        workspace = frame.follow("workspace")
        cells = e.stack(count * 8)
        slots = e.stack((count + 3) * 8)
        for slot, word in enumerate([workspace.as_int() + call["scratch"], e.int(0), call["null"]]):
            (slots + slot * 8).store(word)
        with e.range(0, count) as at:
            cell = item(call, "cells", CELL, at)
            (cells + at * 8).store(frame.at[cell["base"]] + cell["offset"])
            (slots + (at + 3) * 8).store((cells + at * 8).as_int() - data_offset)
        is_done.value = _computed(e, call, frame) & _aimed(e, call, frame, cells)
        with e.range(0, call["fault_count"]) as at:
            (workspace + call.follow("faults")[at]).store(e.int(0))
        with e.when(is_done.value):
            is_done.value = launch(call, slots)
        with e.range(0, call["fault_count"]) as at:
            is_done.value &= (workspace + call.follow("faults")[at])[0].equals(0)
        with e.when(is_done.value), e.range(0, call["target_count"]) as at:
            target = item(call, "targets", TARGET, at)
            to = frame.at.follow(target["base"])
            made = cells.follow(target["cell"])
            with e.when(to.as_int().differs(made.as_int())):
                e.external("memcpy", to, made, target["bytes"], result="p")
    with e.when(~is_small):
        e.external("free", block.value)
    return is_done.value


def started(e: Emitter, call: Record, slots: Pointer) -> Vec:
    """Run a call's kernels, on its pool if it has one."""
    e.call_at(call.follow("runner"), "ipp", [call["pool"], call.follow("batch"), slots])
    return e.constant(True, dtypes.bool_)


def item(call: Record, name: str, fields: tuple[str, ...], index: Int) -> Record:
    """Return one record of one of a call's lists."""
    return Record(call.follow(name) + index * (8 * len(fields)), fields)


def _aimed(e: Emitter, call: Record, frame: Record, cells: Pointer) -> Vec:
    """Move to the workspace each result that cannot be made where it goes. Return whether the overlaps are allowed."""
    is_allowed = Variable(e.constant(True, dtypes.bool_))
    with e.range(0, call["target_count"]) as at:
        target = item(call, "targets", TARGET, at)
        start = frame.at[target["base"]]
        overlaps = Variable(e.int(0))
        waits = Variable(target["waits"].differs(0))
        with e.range(0, call["span_count"]) as index:
            span = item(call, "spans", SPAN, index)
            base = frame.at[span["base"]]
            with e.when((base + span["low"] < start + target["bytes"]) & (start < base + span["high"])):
                overlaps.value += 1
                waits.value |= base.differs(start) | (target["shares"] >> index.at_most(63) & 1).equals(0)
        is_allowed.value &= overlaps.value <= target["owns"]
        with e.when(waits.value):
            (cells + target["cell"] * 8).store(frame["workspace"] + target["stage"])
    return is_allowed.value


def _computed(e: Emitter, call: Record, frame: Record) -> Vec:
    """Work out the numbers. Return whether each is within the limit below which Python would get the same."""
    values = e.stack(call["step_count"] * 8)
    is_exact = Variable(e.constant(True, dtypes.bool_))
    with e.range(0, call["step_count"]) as at:
        step = item(call, "steps", STEP, at)
        value = Variable(e.constant(0, dtypes.float64))
        for code, name in enumerate(STEPS):
            with e.when(step["op"].equals(code)):
                value.value = _value(e, name, step, frame, values)
        (values + at * 8).store(value.value)
        is_exact.value &= ~(abs(value.value) > step["limit"].viewed(dtypes.float64)) & value.value.equals(value.value)
        for code, dtype in enumerate(STORES):
            if dtype is not None:
                with e.when(step["store"].equals(code)):
                    (frame.follow("workspace") + step["at"]).store(value.value.to(dtype))
    return is_exact.value


def _value(e: Emitter, op: str, step: Record, frame: Record, values: Pointer) -> Vec:
    if op == "constant":
        return step["a"].viewed(dtypes.float64)
    if op in ("float", "int"):
        word = frame.at[step["a"]]
        return word.viewed(dtypes.float64) if op == "float" else word.to(dtypes.float64)
    operands = [values[step[name]].viewed(dtypes.float64) for name in ("a" if op == "neg" else "ab")]
    result: Vec = e.builder.mathematics(op, *operands) if op == "pow" else getattr(operator, op)(*operands)
    return result
