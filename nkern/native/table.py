"""Writes programs as records that native code can find and run. `code.calls` has their format."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.backends.buffer_map import BufferMap
from nkern.backends.cpu.argument_table import NULL_ARRAY, ArgumentTable
from nkern.backends.cpu.backend import CpuBackend
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.backends.interface import Settings
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.ir.graph import Leaf
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.views import BufferKind, aligned, extent_in_bytes
from nkern.native.arithmetic import Arithmetic, NeedsPython
from nkern.native.code.calls import BUCKETS, CALL, FRAME, bucket_of
from nkern.runtime.draws import DrawnSource
from nkern.runtime.fingerprints import NumberReader
from nkern.runtime.running.program import Program
from nkern.runtime.running.timing import compiling

_ZERO, _WORKSPACE = FRAME.index("zero"), FRAME.index("workspace")
# A target has one bit for each span that it may share.
_MOST_SHARED = 63


class NativeCall(NamedTuple):
    """A program, and where a frame has its data.

    Attributes:
        leaves, places: its arrays and numbers, and the place of each. Any leaves past the places are captured
            arrays, and the caller checks that those stay where they are.
        results: the place of each result's address.
        outs: the caller's arrays for those, if it gave any.
        is_in_place: whether its one output is its first input, which the plan overwrites.
        evaluate: what runs it in place of machine code, which keeps it on the NumPy target or on a GPU.
        depth: how many frames of ours usually lie above it.
    """

    program: Program
    leaves: Sequence[Any]
    places: Sequence[int]
    results: Sequence[int]
    outs: Sequence[Array]
    is_in_place: bool = False
    evaluate: Callable[..., object] | None = None
    depth: int = 0


class Table:
    """Native calls by key. It keeps alive all that their words point to.

    Attributes:
        buckets: what native code reads.
        addresses: that of each key's record.
    """

    def __init__(self) -> None:
        self.buckets = np.zeros(BUCKETS, np.int64)
        self.addresses: dict[tuple[int, ...], int] = {}
        self._kept: list[object] = []

    def add(self, key: Sequence[int], call: NativeCall, threads: int, results: Sequence[object]) -> None:
        """Add a call, with what its kind of caller reads of the `results`. It has no batch if it needs Python."""
        self.keep(call.program, call.evaluate)
        try:
            fields = {"runner": id(call.evaluate)} if call.evaluate else _Writer(self, call).fields(threads)
        except NeedsPython:
            fields = {}
        bucket = bucket_of(key)
        fields |= self.listed("result", results)
        fields |= {"next": int(self.buckets[bucket]), "key_words": len(key), "work": call.program.plan.work}
        # Python keeps one object for each small integer.
        fields["depth"] = id(call.depth)
        address = self.words([*(fields.get(name, 0) for name in CALL), *key])
        self.buckets[bucket] = self.addresses[tuple(key)] = address

    def keep(self, *objects: object) -> None:
        """Keep some objects for as long as the table lives."""
        self._kept += objects

    def words(self, words: Sequence[object]) -> int:
        """Keep some integers, or records of them, and return their address."""
        array = np.array(words, np.int64)
        self.keep(array)
        return memory.address(array)

    def listed(self, name: str, items: Sequence[object]) -> dict[str, int]:
        """Return the two fields of one of a call's lists."""
        return {f"{name}s": self.words(items), f"{name}_count": len(items)}


class _Writer:
    """Finds the fields of a call that runs as machine code. Its workspace grows by what they need."""

    def __init__(self, table: Table, call: NativeCall) -> None:
        self._table = table
        self._call = call
        self._program = call.program
        self._assigned = [] if call.is_in_place else [at for at, _ in call.program.effects.assigned]
        self._bytes = 0
        self._cells: list[tuple[int, int]] = []
        # The memory of each input, by its index, and of each of several `outs`, by its position counted down from -1.
        self._spans: dict[int, tuple[int, int, int]] = {}

    def fields(self, threads: int) -> dict[str, int]:
        """Return them, or raise `NeedsPython`."""
        table, call, plan = self._table, self._call, self._program.plan
        buffers = BufferMap(plan)
        self._check_runnable(buffers)
        arguments = ArgumentTable(buffers)
        batch = KernelBatch(plan.steps, arguments, Settings(threads, compiling))  # type: ignore[arg-type]
        if arguments.shifts:
            raise NeedsPython
        host = buffers.devices["cpu"]
        pool = batch.pool
        self._bytes = aligned(host.scratch_start + batch.scratch)
        arithmetic = Arithmetic(self._program.inputs.tape, call.leaves, call.places)
        self._add_inputs(arithmetic)
        numbers = self._numbers_to_stamp(arithmetic)
        faults = {buffers.place(x)[1] for step in plan.steps for x in step.views if x.buffer.kind is BufferKind.FAULT}
        targets = [] if call.is_in_place else self._add_outputs(can_fault=bool(faults))
        self._cells += [(_ZERO, memory.address(host.constants)), (_WORKSPACE, 0)]
        # Each look-up of a method makes a new object.
        wake = pool.wake
        table.keep(buffers, batch, wake)
        return {
            "batch": batch.address,
            "runner": pool.address,
            "pool": pool.state if pool.size > 1 else 0,
            "alarms": id(pool.alarms),
            "wake": id(wake),
            "bytes": self._bytes,
            "scratch": host.scratch_start,
            "null": NULL_ARRAY,
            **table.listed("fault", list(faults)),
            **table.listed("step", arithmetic.steps),
            **table.listed("cell", self._cells),
            **table.listed("number", numbers),
            **table.listed("target", targets),
            **table.listed("span", list(self._spans.values())),
        }

    def _check_runnable(self, buffers: BufferMap) -> None:
        call, plan = self._call, self._program.plan
        gives_arrays = buffers.gives_fresh and len(plan.outputs) == len(call.results) + len(self._assigned)
        written = [*call.outs, *(call.leaves[at] for at in self._assigned)]
        can_write = all(x.flags.c_contiguous and x.flags.writeable for x in written)
        has_code = plan.steps and all(map(CpuBackend.takes, plan.steps))
        if not ((call.is_in_place or gives_arrays) and can_write and has_code):
            raise NeedsPython

    def _reserve(self, nbytes: int) -> int:
        self._bytes += nbytes
        return self._bytes - nbytes

    def _add_inputs(self, arithmetic: Arithmetic) -> None:
        for index, (source, dtype) in enumerate(self._program.inputs.sources):
            if isinstance(source, Number):
                offset = self._reserve(8)
                arithmetic.store(source.index, dtype, offset)
                self._cells.append((_WORKSPACE, offset))
            elif isinstance(source, Leaf):
                self._add_leaf(index, source.position)
            else:
                # A program that draws never gets a shortcut.
                assert not isinstance(source, DrawnSource)
                self._cells.append((_ZERO, 0 if source is None else memory.any_address(source)))

    def _add_leaf(self, index: int, position: int) -> None:
        x = self._call.leaves[position]
        places = self._call.places
        if position < len(places):
            place = places[position]
            start = 0
        else:
            self._table.keep(x)
            place = _ZERO
            start = memory.address(x)
        self._cells.append((place, start))
        self._spans[index] = (place, *extent_in_bytes(start, x.shape, x.strides, x.dtype))

    def _numbers_to_stamp(self, arithmetic: Arithmetic) -> list[int]:
        """Return where in the workspace each number that a fingerprint needs is, as float64."""
        recipes = self._program.recipes
        offsets = []
        for reader in recipes.readers if recipes else ():
            if isinstance(reader, NumberReader):
                offsets.append(self._reserve(8))
                arithmetic.store(reader.number, dtypes.float64, offsets[-1])
        return offsets

    def _add_outputs(self, can_fault: bool) -> list[tuple[int, ...]]:
        """Return a `TARGET` for each output that goes to one of the caller's arrays."""
        call = self._call
        if len(call.outs) > 1:
            for at, (place, x) in enumerate(zip(call.results, call.outs, strict=True)):
                self._spans[-1 - at] = (place, 0, x.nbytes)
        places = [*call.results, *(call.places[at] for at in self._assigned)]
        targets: list[tuple[int, ...]] = []
        for at, (place, view) in enumerate(zip(places, self._program.plan.outputs, strict=True)):
            is_assigned = at >= len(call.results)
            if view and (call.outs or is_assigned):
                nbytes = view.buffer.nbytes
                self._bytes = aligned(self._bytes)
                stage = self._reserve(nbytes)
                overlaps = self._most_overlaps(is_assigned)
                targets.append((len(self._cells), place, nbytes, stage, can_fault, overlaps, self._shared_bits(at)))
            self._cells.append((place, 0))
        return targets

    def _most_overlaps(self, is_assigned: bool) -> int:
        """Return how many spans a target may overlap. One that is itself among them may overlap no other."""
        if is_assigned or len(self._call.outs) > 1:
            return 1
        return 0 if self._assigned else len(self._spans)

    def _shared_bits(self, output: int) -> int:
        shareable = {-1 - output, *self._program.shareable[output]}
        return sum(1 << bit for bit, index in enumerate(list(self._spans)[:_MOST_SHARED]) if index in shareable)
