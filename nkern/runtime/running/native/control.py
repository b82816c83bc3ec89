"""Writes a loop as instructions: what steers it, and how its carries, rows and stacks reach its bodies.

A carry that a body does not update in place has a second buffer, and the two change roles at each iteration. Only
when the loop ends is a carry copied, if it is then not where the outer plan expects it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from nkern.backends.cpu.interpreter import SKIPPING, Opcode
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.backends.cpu.thread_pool import ThreadPool
from nkern.infer.ir.steps import RoutineStep
from nkern.infer.primitives.loops import Cond, Range, While
from nkern.runtime.running.bound_steps import BoundCollective, Task
from nkern.runtime.running.checks import Report
from nkern.runtime.running.loop_segments import Segment, Segments
from nkern.runtime.running.native.arithmetic import GivenNumbers
from nkern.runtime.running.native.assembler import Assembler, Label, Register, Run
from nkern.runtime.running.native.bodies import Body
from nkern.runtime.running.native.copies import is_small_put, write_put
from nkern.runtime.running.resized_steps import BoundResized


def widest_pool(loop: Segments) -> ThreadPool | None:
    """Return the threads among which any of a loop's kernels is shared, or None if the caller runs them all."""
    pools = [batch.pool for task in _tasks(loop) for batch in _batches(task)]
    return next((pool for pool in pools if pool.size > 1), None)


def _batches(task: Task) -> list[KernelBatch]:
    """Return a task's compiled kernels: one batch, one for each iteration if their extents vary, or none."""
    bound = task.bound
    if not isinstance(bound, BoundResized):
        return [bound] if isinstance(bound, KernelBatch) else []
    forms = [bound.forms[at] for at in bound.choices]
    return [form for form in forms if isinstance(form, KernelBatch)]


def _tasks(loop: Segments) -> Iterator[Task]:
    for segment in loop.segments:
        yield from segment.executable.tasks
        for inner in segment.loops:
            yield from _tasks(inner)


class LoopWriter:
    """Writes one loop, given a register with the address of each of its step's views.

    Args:
        counters: the registers of the counters of the loops around it.
        pool_state: what every batch is run with. Workers stay awake while any caller has their pool.
    """

    def __init__(
        self,
        assembler: Assembler,
        loop: Segments,
        views: Sequence[Register],
        counters: Mapping[int, Register],
        given: GivenNumbers,
        pool_state: int,
    ) -> None:
        self._assembler = assembler
        self._loop = loop
        self._op = op = loop.loop.op
        self._given = given
        self._pool_state = pool_state
        self._wholes = dict(zip(loop.slots, views, strict=False))
        self._arena = views[-1]
        self._nbytes = {
            slot: math.prod(view.shape) * view.dtype.itemsize
            for slot, view in zip(loop.slots, loop.step.views, strict=False)
        }
        self._counter = assembler.register()
        self._counters = dict(counters)
        if loop.counter is not None:
            self._counters[loop.counter] = self._counter
        self._carries = [slot for slot in loop.slots if slot < op.carries]
        # Where each slot is at this iteration.
        self._slots = self._wholes | {x: assembler.register() for x in (*self._carries, *loop.sequences, *loop.stacks)}
        # What each of some registers has to be set to whenever the loop starts.
        self._resets = [(self._slots[slot], self._wholes[slot]) for slot in self._carries]

    def write(self) -> None:
        assembler = self._assembler
        bodies = [self._body(segment) for segment in self._loop.segments]
        # Writing a body shows which buffers it needs, so what starts the loop is written last.
        start, first, end = Label(), Label(), Label()
        assembler.jump(start)
        assembler.place(first)
        if isinstance(self._op, Cond):
            self._write_choice(bodies, end)
        else:
            self._write_repeats(bodies[0], end)
        assembler.place(start)
        assembler.move_all(self._resets)
        for body in bodies:
            body.clear_faults()
        assembler.jump(first)
        assembler.place(end)
        self._write_back()

    def _body(self, segment: Segment) -> Body:
        # No step reads the input of a slot that this rank does not hold.
        inputs = [self._slots.get(slot, self._assembler.constant(0)) for slot in segment.planned.reads]
        return Body(self._assembler, self._loop, segment, inputs, self._arena, self._counters, self._given)

    def _control(self, position: int) -> Register:
        return self._slots[len(self._op.needs) - self._op.controls + position]

    def _write_choice(self, bodies: Sequence[Body], end: Label) -> None:
        assembler = self._assembler
        if_true = Label()
        self._end_after_fault(end)
        assembler.jump_if(assembler.computed(Opcode.LOAD_BYTE, self._control(0)), if_true)
        self._write_iteration(bodies[0])
        assembler.jump(end)
        assembler.place(if_true)
        self._write_iteration(bodies[1])
        assembler.jump(end)

    def _write_repeats(self, body: Body, end: Label) -> None:
        assembler, op, counter = self._assembler, self._op, self._counter
        upper = assembler.constant(op.count)
        if isinstance(op, Range):
            assembler.write(Opcode.LOAD, counter, self._control(0))
            upper = assembler.computed(Opcode.LOAD, self._control(1))
        else:
            assembler.write(Opcode.MOVE, counter, assembler.constant(op.count - 1 if op.reverse else 0))
        test = Label()
        assembler.place(test)
        if not op.is_counted:
            self._end_after_fault(end)
        if isinstance(op, While):
            goes_on = assembler.computed(Opcode.LOAD_BYTE, self._slots[0])
        elif op.reverse:
            goes_on = assembler.computed(Opcode.LESS, assembler.constant(-1), counter)
        else:
            goes_on = assembler.computed(Opcode.LESS, counter, upper)
        assembler.jump_unless(goes_on, end)
        self._write_iteration(body)
        assembler.write(Opcode.ADD, counter, counter, assembler.constant(-1 if op.reverse else 1))
        assembler.write(Opcode.POLL)
        assembler.jump(test)

    def _end_after_fault(self, end: Label) -> None:
        """After a fault the kernels are skipped, so what steers the loop is no longer computed."""
        assembler = self._assembler
        sound = Label()
        assembler.jump_unless(SKIPPING, sound)
        assembler.exit(self._pass_on_fault)
        assembler.jump(end)
        assembler.place(sound)

    def _pass_on_fault(self, run: Run) -> None:
        assert run.ledger is not None
        self._loop.pass_on_fault(run.ledger)

    def _row_bytes(self, slot: int) -> int:
        return self._nbytes[slot] // max(self._op.count, 1)

    def _write_iteration(self, body: Body) -> None:
        assembler, loop = self._assembler, self._loop
        for slot in (*loop.sequences, *loop.stacks):
            offset = assembler.computed(Opcode.MULTIPLY, self._counter, assembler.constant(self._row_bytes(slot)))
            assembler.write(Opcode.ADD, self._slots[slot], self._wholes[slot], offset)
        outputs = {
            slot: view for slot, view in zip(body.segment.planned.writes, body.segment.outputs, strict=True) if view
        }

        # A kernel writes straight into a stack's row, unless a carry or another stack has that output.
        taken = {body.array_of(view) for slot, view in outputs.items() if slot not in loop.stacks}
        copied = []
        for slot in loop.stacks:
            array = body.array_of(outputs[slot])
            if array is None or array in taken:
                copied.append(slot)
            else:
                assembler.write(Opcode.MOVE, array, self._slots[slot])
                taken.add(array)

        body.write_numbers()
        for task in body.segment.executable.tasks:
            self._write_task(body, task)
        for slot in copied:
            assembler.copy(self._slots[slot], body.address(outputs[slot]), self._row_bytes(slot))
        self._write_swaps(body)

    def _write_task(self, body: Body, task: Task) -> None:
        owner = task.owner
        batches = _batches(task)
        if batches:
            body.write_kernels(batches, self._counter, self._pool_state)
        elif isinstance(owner, Report):
            body.write_report(task, owner)
        elif isinstance(owner, Segments) and owner.can_be_native:
            views = [body.address(view) for view in owner.step.views]
            LoopWriter(self._assembler, owner, views, self._counters, self._given, self._pool_state).write()
        elif isinstance(owner, BoundCollective):
            # A rank that is alone never needs this, nor most of `comm`.
            from nkern.runtime.running.native.transfers import write_collective

            write_collective(body, task, owner)
        elif task.steps and is_small_put(task.steps[0]):
            write_put(body, cast(RoutineStep, task.steps[0]))
        elif task.steps:
            body.write_exit(task)

    def _write_swaps(self, body: Body) -> None:
        """Point each carry at its next value, and give the buffers that no carry then has to the next outputs."""
        assembler, segment = self._assembler, body.segment
        moves: list[tuple[Register, Register]] = []
        # By slot, the register of the buffer that a carry takes from the body.
        new: dict[int, Register] = {}
        for at, (slot, view) in enumerate(zip(segment.planned.writes, segment.outputs, strict=True)):
            if view is None or slot not in self._carries:
                continue
            if slot in segment.sources:
                moves.append((self._slots[slot], self._slots[segment.sources[slot]]))
                continue
            array = None if at in segment.copies else body.array_of(view)
            if array is None:
                offset = assembler.reserve(self._nbytes[slot])
                array = assembler.register()
                self._resets.append((array, assembler.memory_address(offset)))
                assembler.copy(array, body.address(view), self._nbytes[slot])
            else:
                self._resets.append((array, body.outputs[array]))
            new[slot] = array
        free = [slot for slot in self._carries if slot not in segment.sources.values()]
        # A carry whose own buffer is free keeps to its own two.
        for slot in sorted(new, key=lambda slot: slot not in free):
            given_up = slot if slot in free else next(x for x in free if self._nbytes[x] == self._nbytes[slot])
            free.remove(given_up)
            moves += [(self._slots[slot], new[slot]), (new[slot], self._slots[given_up])]
        assembler.move_all(moves)

    def _write_back(self) -> None:
        assembler = self._assembler
        # One of these may be where another has to go, so they are first put aside.
        for slot in self._loop.exchanged:
            aside = assembler.memory_address(assembler.reserve(self._nbytes[slot]))
            self._copy_unless_home(slot, aside)
        for slot in self._carries:
            self._copy_unless_home(slot, self._wholes[slot])

    def _copy_unless_home(self, slot: int, target: Register) -> None:
        assembler, carry = self._assembler, self._slots[slot]
        done = Label()
        assembler.jump_if(assembler.computed(Opcode.EQUAL, carry, self._wholes[slot]), done)
        assembler.copy(target, carry, self._nbytes[slot])
        assembler.write(Opcode.MOVE, carry, target)
        assembler.place(done)
