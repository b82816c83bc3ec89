"""The native code through which a user's compiled code calls a kernel, without the GIL once its shapes are planned.

Each place that calls has a `SITE`, and fills a frame of int64: `FRAME`, then the key (extents, strides and static
numbers), the arrays' addresses and other numbers, and the results' extents and addresses. It calls `measure` for those
extents, allocates, and calls `run`. Either returns non-zero with a Python error set.

A site's table leads from a key to an `ENTRY`, and only grows. Python fills it, and makes any call that an entry cannot.
Each list of an entry is an address and then a count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu.emitter import LINE, Emitter, Pointer, Record
from nkern.codegen.cpu.target import Target
from nkern.codegen.ir.flow import Int, Variable
from nkern.codegen.ir.vectors import Vec, select
from nkern.infer import dtypes

# `plan` and `interpret` are Python's callables. Each takes a frame's address, and gives an integer.
SITE = ("measure", "run", "plan", "interpret", "runner", "table", "key_words", "extents_at", "extent_words")
FRAME = ("zero", "workspace", "entry")
TABLE_SLOTS = 8192
# An entry's key and its results' extents follow these. A workspace begins with a cell for each number, then the faults.
ENTRY: tuple[str, ...] = ("is_native", "has_threads", "bytes", "scratch", "stretch", "null", "faults", "fault_count")
ENTRY += ("steps", "step_count", "cells", "cell_count", "targets", "target_count", "spans", "span_count")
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


def home_slot(key: Sequence[int]) -> int:
    """Return the slot of a table at which the search for a key begins."""
    mixed = 0
    for word in key:
        mixed = (mixed + word) * _MIXER % 2**64
    return (mixed >> _SHIFT) % TABLE_SLOTS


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
        site, frame = Record(e.arguments[0], SITE), Record(e.arguments[1], FRAME)
        key, mixed, status = frame.rest, Variable(e.int(0)), Variable(e.int(0))
        with e.range(0, site["key_words"]) as at:
            mixed.value = (mixed.value + key[at]) * _MIXER
        slot, is_found = Variable(mixed.value >> _SHIFT), Variable(e.constant(False, dtypes.bool_))

        def place() -> Pointer:
            return site.follow("table") + (slot.value & TABLE_SLOTS - 1) * 8

        frame["zero"] = frame["entry"] = 0
        with e.repeat(lambda: ~is_found.value & place().acquire().differs(0)):
            kept, differences = Record(place().follow(0), ENTRY), Variable(e.int(0))
            with e.range(0, site["key_words"]) as at:
                differences.value |= kept.rest[at] ^ key[at]
            slot.value, is_found.value = slot.value + 1, differences.value.equals(0)
            with e.when(is_found.value):
                frame["entry"] = kept.at.as_int()
                with e.range(0, site["extent_words"]) as at:
                    (frame.at + (site["extents_at"] + at) * 8).store(kept.rest[site["key_words"] + at])
        with e.when(~is_found.value):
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
            has_team = entry["has_threads"].differs(0) & (e.external("PyGILState_Check", result="i") & 1).differs(0)
            with e.when(entry["is_native"].differs(0) & ~has_team):
                is_small, block = entry["bytes"] <= _ON_STACK, Variable(e.int(0))
                with e.when(~is_small):
                    block.value = e.external("malloc", entry["bytes"] + LINE, result="i")
                start = select(is_small, e.stack(_ON_STACK + LINE).as_int(), block.value)
                with e.when(start.differs(0)):
                    frame["workspace"] = start + (LINE - 1) & -LINE
                    self._natively(e, site, entry, frame, is_done)
                e.external("free", block.value)
        with e.when(~is_done.value):
            status.value = _python(e, site.follow("interpret"), frame.at)
        return e.finish(status.value)

    def _natively(self, e: Emitter, site: Record, entry: Record, frame: Record, is_done: Variable) -> None:
        """Whatever is amiss is left to Python, which explains it. No argument has been written to by then."""
        count, workspace = entry["cell_count"], frame.follow("workspace")
        cells, slots = e.stack(count * 8), e.stack((count + 3) * 8)
        is_done.value = _computed(e, entry, frame)
        for slot, word in enumerate([workspace.as_int() + entry["scratch"], e.int(0), entry["null"]]):
            (slots + slot * 8).store(word)
        with e.range(0, count) as at:
            cell = _item(entry, "cells", CELL, at)
            (cells + at * 8).store(frame.at[cell["base"]] + cell["offset"])
            (slots + (at + 3) * 8).store((cells + at * 8).as_int() - self.data_offset)
        with e.range(0, entry["target_count"]) as at:
            target = _item(entry, "targets", TARGET, at)
            start, overlaps, waits = frame.at[target["base"]], Variable(e.int(0)), Variable(target["waits"].differs(0))
            with e.range(0, entry["span_count"]) as index:
                span = _item(entry, "spans", SPAN, index)
                base = frame.at[span["base"]]
                with e.when((base + span["low"] < start + target["bytes"]) & (start < base + span["high"])):
                    overlaps.value += 1
                    waits.value |= base.differs(start) | (target["shares"] >> index.at_most(63) & 1).equals(0)
            is_done.value &= overlaps.value <= target["owns"]
            with e.when(waits.value):
                (cells + target["cell"] * 8).store(workspace.as_int() + target["stage"])
        _each_fault(e, entry, workspace, lambda fault: fault.store(e.int(0)))
        with e.when(is_done.value):
            e.call_at(site.follow("runner"), "ipp", [0, entry.follow("stretch"), slots])

            def check(fault: Pointer) -> None:
                is_done.value &= fault[0].equals(0)

            _each_fault(e, entry, workspace, check)
        with e.when(is_done.value), e.range(0, entry["target_count"]) as at:
            target = _item(entry, "targets", TARGET, at)
            with e.when(cells[target["cell"]].differs(frame.at[target["base"]])):
                e.external(
                    "memcpy", frame.at.follow(target["base"]), cells.follow(target["cell"]), target["bytes"], result="p"
                )


def _item(entry: Record, name: str, fields: tuple[str, ...], index: Int) -> Record:
    return Record(entry.follow(name) + index * (8 * len(fields)), fields)


def _each_fault(e: Emitter, entry: Record, workspace: Pointer, action: Callable[[Pointer], None]) -> None:
    with e.range(0, entry["fault_count"]) as at:
        action(workspace + entry.follow("faults")[at])


def _computed(e: Emitter, entry: Record, frame: Record) -> Vec:
    """Work out the numbers. Return whether each is within the limit below which Python would get the same."""
    values, is_exact = e.stack(entry["step_count"] * 8), Variable(e.constant(True, dtypes.bool_))
    with e.range(0, entry["step_count"]) as at:
        step, value = _item(entry, "steps", STEP, at), Variable(e.constant(0, dtypes.float64))

        def operand(name: str, step: Record = step) -> Vec:
            return values[step[name]].viewed(dtypes.float64)

        makers: dict[str, Callable[[Record], Vec]] = {
            "constant": lambda step: step["a"].viewed(dtypes.float64),
            "float": lambda step: frame.at[step["a"]].viewed(dtypes.float64),
            "int": lambda step: frame.at[step["a"]].to(dtypes.float64),
            "add": lambda _: operand("a") + operand("b"),
            "sub": lambda _: operand("a") - operand("b"),
            "mul": lambda _: operand("a") * operand("b"),
            "truediv": lambda _: operand("a") / operand("b"),
            "pow": lambda _: e.builder.mathematics("pow", operand("a"), operand("b")),
            "neg": lambda _: -operand("a"),
        }
        for code, name in enumerate(STEPS):
            with e.when(step["op"].equals(code)):
                value.value = makers[name](step)
        (values + at * 8).store(value.value)
        is_exact.value &= ~(abs(value.value) > step["limit"].viewed(dtypes.float64)) & value.value.equals(value.value)
        for code, dtype in enumerate(STORES):
            if dtype is not None:
                with e.when(step["store"].equals(code)):
                    (frame.follow("workspace") + step["at"]).store(value.value.to(dtype))
    return is_exact.value
