"""Writes one run of a loop's body: its numbers, and then each of its tasks.

The address of each of the body's arrays is in a register. The kernels' argument table is in registers too, and points
at those, so giving a body another array is one move.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST, AnyArray
from nkern.backends.cpu.interpreter import SKIPPING, Opcode
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import Error
from nkern.infer.ir.views import BufferKind, Shifts, View
from nkern.runtime.running.bound_steps import RunFrame, Task
from nkern.runtime.running.checks import Report
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loop_segments import Segment, Segments
from nkern.runtime.running.native.arithmetic import Arithmetic, GivenNumbers, NeedsPython
from nkern.runtime.running.native.assembler import Assembler, Label, Register, Run

# Room for a number of any dtype, or for a fault.
_CELL = 16


class Body:
    """A segment's registers and memory in a program.

    Attributes:
        arrays: the register of each of its arrays, as its `BufferMap` numbers them.
        outputs: for each new output's register, one that keeps the address of its own memory.
        counters: the register of the counter of each loop that it is in, by the counter's index.
    """

    def __init__(
        self,
        assembler: Assembler,
        loop: Segments,
        segment: Segment,
        inputs: Sequence[Register],
        arena: Register,
        counters: Mapping[int, Register],
        given: GivenNumbers,
    ) -> None:
        self.assembler = assembler
        self.segment = segment
        self.counters = counters
        self._loop = loop
        self._given = given
        self._tape = loop.loop.tape
        self._buffers = buffers = segment.executable.buffers
        self._numbers: dict[int, Register] = {}
        self._table: Register | None = None

        # Each takes two registers, of which only a complex128 needs the second.
        self._cells = [assembler.zeros(2) for _ in segment.planned.numbers]
        self.arrays = [*inputs, *map(assembler.address_of, self._cells), arena]
        host = buffers.devices[HOST]
        self.outputs: dict[Register, Register] = {}
        for index in range(len(self.arrays), host.workspace - 1):
            shape, dtype = self._type_of(index)
            offset = assembler.reserve(math.prod(shape) * dtype.itemsize)
            self.arrays.append(assembler.memory_address(offset))
            self.outputs[self.arrays[-1]] = assembler.memory_address(offset)
        self._workspace = assembler.reserve(segment.executable.workspace_bytes)
        self.arrays += [assembler.constant(memory.address(host.constants)), assembler.memory_address(self._workspace)]

    def _type_of(self, index: int) -> tuple[Shape, DType]:
        """Return the shape and the dtype that one of its arrays has when Python runs it."""
        host = self._buffers.devices[HOST]
        # The constants come just before the workspace.
        sizes = {
            len(self.segment.plan.inputs) - 1: self.segment.plan.arenas[HOST],
            host.workspace - 1: len(host.constants),
            host.workspace: self.segment.executable.workspace_bytes,
        }
        return self._buffers.array_type(index) or ((sizes.get(index, 0),), dtypes.uint8)

    def clear_faults(self) -> None:
        """Write what says that no check has failed."""
        assembler = self.assembler
        reports = [task.owner for task in self.segment.executable.tasks if isinstance(task.owner, Report)]
        for index, offset in (place for report in reports for place in report.on_host):
            zeros = assembler.address_of(assembler.zeros(2))
            assembler.copy(self.assembler.offset(self.arrays[index], offset), zeros, _CELL)

    def write_numbers(self) -> None:
        """Write what works out the local numbers, and puts those that are inputs in their cells."""
        assembler, tape, planned = self.assembler, self._tape, self.segment.planned
        steps = [index for index in planned.local_steps if index in tape.varying and not tape.is_counter(index)]
        cells = [(op, cell) for op, cell in zip(planned.numbers, self._cells, strict=True) if op.number in tape.varying]
        if any(index not in tape.varying for index in planned.local_steps):
            assembler.starters.append(self._fill_constant_cells)
        failure, done = Label(), Label()
        arithmetic = Arithmetic(assembler, tape, self._given, self.counters, failure)
        start = len(assembler.instructions)
        try:
            for index in steps:
                arithmetic.add(index)
            for op, cell in cells:
                assembler.write(Opcode.MOVE, cell, arithmetic.converted(op.number, op.spec.dtype))
            assembler.jump(done)
        except NeedsPython:
            del assembler.instructions[start:]
        assembler.place(failure)
        assembler.exit(self._work_out_in_python)
        assembler.place(done)
        self._numbers = {index: arithmetic.registers.get(index) or assembler.register() for index in steps}

    def _fill_constant_cells(self, run: Run) -> bool:
        """A number that has failed is an error only if its body runs, which Python is left to find out."""
        planned, varying = self.segment.planned, self._tape.varying
        if any(run.numbers[index] is None for index in planned.local_steps if index not in varying):
            return False
        for op, read, cell in zip(planned.numbers, self.segment.readers, self._cells, strict=True):
            if op.number not in varying:
                try:
                    _fill(run, cell, read(None, run.numbers))
                except Error:
                    return False
        return True

    def _worked_out(self, run: Run) -> list[Array]:
        for index, register in self.counters.items():
            run.numbers[index] = run.registers.item(register)
        return self.segment.work_out(run.numbers)

    def _work_out_in_python(self, run: Run) -> None:
        for cell, array in zip(self._cells, self._worked_out(run), strict=True):
            _fill(run, cell, array)
        for index in self._positions:
            run.registers[self._numbers[index]] = run.numbers[index]

    @functools.cached_property
    def _positions(self) -> list[int]:
        """The local numbers that move its views."""
        plan = self.segment.plan
        views = [*(view for step in plan.steps for view in step.views), *filter(None, plan.outputs)]
        return list({index for view in views for index, _ in view.shifts if index in self._numbers})

    def _shift(self, shifts: Shifts, result: Register) -> None:
        """Write what puts the bytes by which numbers move a view in a register."""
        assembler = self.assembler
        for at, (index, stride) in enumerate(shifts):
            number = self._numbers.get(index) or self.counters.get(index) or self._given.register(index)
            term = assembler.register() if at else result
            assembler.write(Opcode.MULTIPLY, term, number, assembler.constant(stride))
            if at:
                assembler.write(Opcode.ADD, result, result, term)

    def address(self, view: View) -> Register:
        """Return a register with the address of a view. It must not be written to."""
        index, offset = self._buffers.place(view)
        address = self.assembler.offset(self.arrays[index], offset)
        if not view.shifts:
            return address
        shift = self.assembler.register()
        self._shift(view.shifts, shift)
        return self.assembler.computed(Opcode.ADD, address, shift)

    def array_of(self, view: View) -> Register | None:
        """Return the register of the new output that a view is all of, if there is one."""
        is_new = view.is_whole and view.buffer.kind is BufferKind.OUTPUT
        return self.arrays[self._buffers.place(view)[0]] if is_new else None

    def write_kernels(self, batches: Sequence[KernelBatch], counter: Register, pool_state: int) -> None:
        """Write the call of the runner, on one batch or on each iteration's own. The first also fills in the table."""
        assembler = self.assembler
        if self._table is None:
            scratch = self._workspace + self._buffers.devices[HOST].scratch_start
            self._table = assembler.table(scratch, self.arrays)
            slots = {shifts: assembler.register() for shifts in batches[0].table.shifts}
            for shifts, slot in slots.items():
                self._shift(shifts, slot)
        assembler.launch(batches, pool_state, self._table, counter)

    def write_report(self, task: Task, report: Report) -> None:
        """Write what leaves the report to Python if a check has failed."""
        assembler = self.assembler
        failed, done = Label(), Label()
        for index, offset in report.on_host:
            assembler.jump_if(
                assembler.computed(Opcode.LOAD, self.assembler.offset(self.arrays[index], offset)), failed
            )
        assembler.jump(done)
        assembler.place(failed)
        self.write_exit(task)
        assembler.place(done)

    def write_exit(self, task: Task) -> None:
        """Leave a task to Python."""
        self.assembler.exit(functools.partial(self.run_in_python, task.run, task.is_unconditional))

    def ledger(self, run: Run) -> Ledger | None:
        """Return its ledger, with any fault that the run has met."""
        if run.ledger is None:
            return None
        ledger = run.fingerprints[self._loop.recipes].ledger(self.segment.recipes, run.numbers)
        ledger.fault = run.ledger.fault
        return ledger

    def run_in_python(self, action: Callable[[RunFrame], None], is_unconditional: bool, run: Run) -> None:
        """Do one of its tasks, on the arrays that the registers point at."""
        ledger = self.ledger(run)
        if ledger is not None and ledger.fault and not is_unconditional:
            return
        self._worked_out(run)
        frame = RunFrame()
        frame.arrays = cast(list[AnyArray], _Arrays(run, self.arrays, self._types))
        frame.numbers = run.numbers
        frame.ledger = ledger
        frame.written = []
        frame.log = None
        frame.handles = run.notes.setdefault(self, {})
        action(frame)
        if ledger is not None and run.ledger is not None and ledger.fault:
            run.ledger.fault = ledger.fault
            run.registers[SKIPPING] = 1

    @functools.cached_property
    def _types(self) -> list[tuple[Shape, DType]]:
        return [self._type_of(index) for index in range(len(self.arrays))]


def _fill(run: Run, cell: Register, number: Array) -> None:
    run.registers[cell : cell + 2] = np.frombuffer(number.tobytes().ljust(_CELL, b"\0"), np.int64)


class _Arrays:
    """A frame's arrays, of which only those that a task asks for are made."""

    def __init__(self, run: Run, registers: Sequence[Register], types: Sequence[tuple[Shape, DType]]) -> None:
        self._run = run
        self._registers = registers
        self._types = types

    def __getitem__(self, index: int) -> Array:
        return array_at(self._run, self._registers[index], *self._types[index])


def array_at(run: Run, address: Register, shape: Shape, dtype: DType) -> Array:
    """Return the row-major array whose address is in a register."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    window: Any = (ctypes.c_char * nbytes).from_address(run.registers.item(address))
    # A transfer that was given up may hold the array, and write to it, after the run has ended.
    window.owner = run.memory
    return np.ndarray(shape, dtype, window)
