"""Writes programs as entries that native code can find and run. `codegen.cpu.entries` has the format."""

import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.backends.buffer_map import BufferMap
from nkern.backends.cpu.argument_table import NULL_ARRAY, ArgumentTable
from nkern.backends.cpu.backend import CpuBackend
from nkern.backends.cpu.entries import BUCKETS, ENTRY, FRAME, STEPS, STORES, bucket_of
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.backends.interface import Settings
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.functions.optimizers import check_step
from nkern.infer.ir.graph import Leaf
from nkern.infer.ir.numbers import Number, Tape
from nkern.infer.ir.views import aligned, extent_in_bytes
from nkern.runtime.fingerprints import NumberReader
from nkern.runtime.program import Program
from nkern.runtime.timing import compiling

_ZERO, _WORKSPACE = FRAME.index("zero"), FRAME.index("workspace")


class Call(NamedTuple):
    """A program, and where a frame has its data.

    Attributes:
        leaves, places: its arrays and numbers, and the place of each. Any leaves past the places are captured
            arrays, and the caller checks that those stay where they are.
        results: the place of each result's address.
        outs: the caller's arrays for those, if it gave any.
        is_in_place: whether its one output is its first input, which the plan overwrites.
    """

    program: Program
    leaves: Sequence[Any]
    places: Sequence[int]
    results: Sequence[int]
    outs: Sequence[Array]
    is_in_place: bool = False


class _NeedsPython(Exception):
    pass


class Table:
    """Entries by key. It keeps alive all that their words point to.

    Attributes:
        buckets: what native code reads.
        addresses: each key's entry.
    """

    def __init__(self) -> None:
        self.buckets, self.addresses = np.zeros(BUCKETS, np.int64), dict[tuple[int, ...], int]()
        self.kept: list[Any] = []

    def add(
        self,
        key: Sequence[int],
        call: Call,
        threads: int,
        evaluate: Any = None,
        depth: int = 0,
        **others: Sequence[Any],
    ) -> None:
        """Add an entry, with the lists that its kind of caller reads. It has no stretch if the call needs Python.

        Its runner is then `evaluate`, if that is given, which keeps the call on the NumPy target. `depth` is how
        many frames of ours usually lie above the call.
        """
        try:
            lists, fields = ({}, {"runner": id(evaluate)}) if evaluate else self._native(call, threads)
        except _NeedsPython:
            lists, fields = {}, {}
        for name, items in (lists | others).items():
            fields |= {name: self.words(items), f"{name[:-1]}_count": len(items)}
        fields |= {"next": int(self.buckets[bucket_of(key)]), "key_words": len(key), "work": call.program.plan.work}
        fields["depth"] = id(depth)
        address = self.words([*(fields.get(name, 0) for name in ENTRY), *key])
        self.buckets[bucket_of(key)] = self.addresses[tuple(key)] = address

    def words(self, words: Sequence[Any]) -> int:
        """Keep some integers, and return their address."""
        self.kept.append(array := np.array(words, np.int64))
        return memory.address(array)

    def _fixed(self, array: Array) -> tuple[int, int]:
        """Keep an array, and return the place and the offset that lead to it from any frame."""
        self.kept.append(array)
        return _ZERO, memory.address(array)

    def _native(self, call: Call, threads: int) -> tuple[dict[str, Sequence[Any]], dict[str, int]]:
        program, leaves, places, results, outs, is_in_place = call
        plan, buffers = program.plan, BufferMap(program.plan)
        assigned = [leaves[leaf] for leaf, _ in program.effects.assigned if not is_in_place]
        is_plain = is_in_place or (buffers.gives_fresh and len(plan.outputs) == len(results) + len(assigned))
        can_write = all(x.flags.c_contiguous and x.flags.writeable for x in (*assigned, *outs))
        if not (is_plain and can_write and plan.steps and all(map(CpuBackend.takes, plan.steps))):
            raise _NeedsPython
        arguments = ArgumentTable(buffers)
        batch = KernelBatch(plan.steps, arguments, Settings(threads, compiling))  # type: ignore[arg-type]
        if arguments.shifts:
            raise _NeedsPython
        numbers, end = (
            _Numbers(program.inputs.tape, leaves, places),
            aligned(buffers.devices["cpu"].scratch_start + batch.scratch),
        )
        cells, spans = [], {}
        for index, (source, dtype) in enumerate(program.inputs.sources):
            if isinstance(source, Number):
                numbers.store(source, dtype, end)
                cells.append((_WORKSPACE, end))
                end += 8
            elif isinstance(source, Leaf):
                x = leaves[source.position]
                place, start = (places[source.position], 0) if source.position < len(places) else self._fixed(x)
                cells.append((place, start))
                spans[index] = (place, *extent_in_bytes(start, x.shape, x.strides, x.dtype))
            else:
                cells.append((_ZERO, 0 if source is None else memory.any_address(source)))
        stamped = []
        for reader in program.recipes.readers if program.recipes else ():
            if isinstance(reader, NumberReader):
                numbers.store(Number(program.inputs.tape, reader.index, None), dtypes.float64, end)
                stamped.append(end)
                end += 8
        faults = {buffers.place(x)[1] for step in plan.steps for x in step.views if x.buffer.kind == "fault"}
        if outs[1:]:
            # Each of these may overlap nothing but itself.
            spans |= {-1 - at: (base, 0, x.nbytes) for at, (base, x) in enumerate(zip(results, outs, strict=True))}
        bases, targets = [*results, *(places[leaf] for leaf, _ in program.effects.assigned)], []
        for at, (base, view) in enumerate([] if is_in_place else zip(bases, plan.outputs, strict=True)):
            if view and (outs or at >= len(results)):
                bits = sum(
                    1 << bit for bit, index in enumerate([*spans][:63]) if index in {-1 - at, *program.shareable[at]}
                )
                owns = 1 if at >= len(results) or outs[1:] else len(spans) * (not assigned)
                targets.append((len(cells), base, view.buffer.nbytes, end := aligned(end), bool(faults), owns, bits))
                end += view.buffer.nbytes
            cells.append((base, 0))
        cells += [(_ZERO, memory.address(buffers.devices["cpu"].constants)), (_WORKSPACE, 0)]
        self.kept += program, buffers, batch, (wake := batch.pool.wake)
        lists: dict[str, Sequence[Any]] = {
            "faults": [*faults],
            "steps": numbers.steps,
            "cells": cells,
            "numbers": stamped,
            "targets": targets,
        }
        return {**lists, "spans": [*spans.values()]}, {
            "stretch": batch.address,
            "runner": batch.pool.address,
            "team": batch.pool.state * (batch.pool.size > 1),
            "alarms": id(batch.pool.alarms),
            "wake": id(wake),
            "bytes": end,
            "scratch": buffers.devices["cpu"].scratch_start,
            "null": NULL_ARRAY,
        }


class _Numbers:
    """A tape's arithmetic as steps, where float64 gives what Python does: on floats, and integers that it holds."""

    def __init__(self, tape: Tape, leaves: Sequence[Any], places: Sequence[int]) -> None:
        self.steps: list[list[int]] = []
        self._values, self._varying = tape.replay(leaves), dict[int, int]()
        for index, ((function, operands), value) in enumerate(zip(tape.entries, self._values, strict=True)):
            if function is None:
                self._varying[index] = self._add(
                    "int" if isinstance(value, int | np.integer) else "float", places[operands[0]], 0, value
                )
            elif function is check_step:
                # The root of what is below its least is no number.
                for x, least in zip(operands, (0, 1), strict=True):
                    above = self._add("sub", self._step_of(x), self._step_of(least), 0.0)
                    self._add("pow", above, self._step_of(0.5), 0.0)
            elif any(type(x) is Number and x.index in self._varying for x in operands):
                name = function.__name__ if function.__module__ == "_operator" else ""
                plain = [self._values[x.index] if type(x) is Number else x for x in operands]
                is_whole_power = name == "pow" and type(plain[0]) is int
                if name not in STEPS or is_whole_power or not {*map(type, [*plain, value])} <= {int, float}:
                    raise _NeedsPython
                a, b, *_ = (*map(self._step_of, operands), 0)
                step = self._add(name, a, b, value)
                # An integer's zero has no sign.
                self._varying[index] = self._add("add", step, self._step_of(0), value) if type(value) is int else step

    def store(self, number: Number, dtype: Any, at: int) -> None:
        """Have a number put in the workspace."""
        if dtype not in STORES[1:] or (dtype == STORES[3] and type(self._values[number.index]) is not int):
            raise _NeedsPython
        # Times one, since a step stores once.
        self._add("mul", self._step_of(number), self._step_of(1), self._values[number.index])
        self.steps[-1][-2:] = STORES.index(dtype, 1), at

    def _step_of(self, x: Any) -> int:
        if type(x) is Number and x.index in self._varying:
            return self._varying[x.index]
        value = self._values[x.index] if type(x) is Number else x
        if not isinstance(value, int | float | np.floating) or (isinstance(value, int) and abs(value) >= 2**53):
            raise _NeedsPython
        return self._add("constant", _bits(value), 0, value)

    def _add(self, op: str, a: int, b: int, example: Any) -> int:
        limit = 2**53 - 1 if type(example) is int else sys.float_info.max if op in ("truediv", "pow") else np.inf
        self.steps.append([STEPS.index(op), a, b, _bits(limit), 0, 0])
        return len(self.steps) - 1


def _bits(number: Any) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]  # type: ignore[no-any-return]
