"""Writes a collective of a loop's body as an attempt on the shared-memory fast path.

If a member is late, or the call is the first of its kind, Python makes it instead. So the engine and the watchdog see
every wait that is longer than the fast path allows.
"""

import functools
from collections.abc import Iterator

from nkern.arrays import memory
from nkern.arrays.devices import HOST
from nkern.backends.cpu import lockstep
from nkern.backends.cpu.interpreter import Opcode
from nkern.comm.operations import EMPTY
from nkern.infer.ir.steps import AllReduceStep
from nkern.infer.ir.views import View, is_row_major
from nkern.runtime.running.bound_steps import BoundCollective, RunFrame, Task
from nkern.runtime.running.collectives import Boxing, Side
from nkern.runtime.running.native.assembler import Label, Register, Run
from nkern.runtime.running.native.bodies import Body, array_at
from nkern.runtime.running.native.copies import write_copy

# The register with an array's address, and a view with its shape and strides.
_Array = tuple[Register, View]

# The statuses of an attempt that the other members have seen, and that has yet to be finished.
_BEGUN = (lockstep.PAUSED, lockstep.UNREADABLE)


def write_collective(body: Body, task: Task, collective: BoundCollective) -> None:
    """Write a collective, or the wait for one."""
    boxing = collective.communicate
    if not isinstance(boxing, Boxing) or not boxing.is_local or not _has_plain_arrays(collective):
        body.write_exit(task)
    elif task.steps:
        _Transfer(body, collective, boxing).write()


def _has_plain_arrays(collective: BoundCollective) -> bool:
    """The fast path takes arrays that lie apart, unless an all-reduce works in place, and a row-major target."""
    views = collective.step.views
    source, target = views[0], views[-1]
    if not _is_dense(target):
        return False
    is_apart = len(views) == 1 or source.buffer is not target.buffer
    return is_apart or (isinstance(collective.step, AllReduceStep) and source == target)


def _is_dense(view: View) -> bool:
    return is_row_major(view.shape, view.strides, view.dtype)


class _Transfer:
    """One collective. Its registers are an `ATTEMPT`, and a run's notes keep the fast path that those point at."""

    def __init__(self, body: Body, collective: BoundCollective, boxing: Boxing) -> None:
        self._body = body
        self._collective = collective
        self._boxing = boxing
        self._registers = {name: body.assembler.register() for name in lockstep.ATTEMPT}
        # The shapes and dtypes of the arrays that the transport is handed.
        views = collective.step.views
        source = boxing.packed_source or (views[0] if len(views) > 1 else EMPTY)
        self._source = View.fresh(source.shape, views[0].dtype if len(views) > 1 else EMPTY.dtype, HOST)
        self._target = View.fresh((boxing.packed_target or views[-1]).shape, views[-1].dtype, HOST)

    def write(self) -> None:
        """Write the attempt, with any packing before it and unpacking after."""
        assembler, boxing, step = self._body.assembler, self._boxing, self._collective.step
        target = step.views[-1]
        address = self._body.address(target)
        if boxing.fill is not None:
            filling = View.constant(boxing.fill, target.dtype, target.shape)
            assert filling.buffer.data is not None
            assembler.kept.append(filling)
            write_copy(
                assembler, (address, target), (assembler.constant(memory.address(filling.buffer.data)), filling), step
            )
        received = self._new_array(self._target) if boxing.packed_target else address
        self._write_attempt(self._write_source(), received)
        if boxing.packed_target:
            for block, packed in self._blocks(boxing.packed_target, target, address, received):
                write_copy(assembler, block, packed, step)

    def _write_source(self) -> Register:
        """Return the register with the address of what is sent, as one row-major array."""
        assembler, side, step = self._body.assembler, self._boxing.packed_source, self._collective.step
        source = step.views[0]
        address = self._body.address(source)
        if side is None and _is_dense(source):
            return address
        sent = self._new_array(self._source)
        if side is None:
            write_copy(assembler, (sent, self._source), (address, source), step)
            return sent
        for block, packed in self._blocks(side, source, address, sent):
            write_copy(assembler, packed, block, step)
        return sent

    def _new_array(self, like: View) -> Register:
        assembler = self._body.assembler
        return assembler.memory_address(assembler.reserve(like.buffer.nbytes))

    def _blocks(self, side: Side, view: View, address: Register, packed: Register) -> Iterator[tuple[_Array, _Array]]:
        """Give each block of a side, and its place in the packed array."""
        assembler = self._body.assembler
        for (starts, shape), (first, _) in zip(side.regions, side.bounds, strict=True):
            block = view.window(starts, shape, (1,) * len(shape))
            in_view = assembler.offset(address, block.offset - view.offset)
            in_packed = assembler.offset(packed, first * view.dtype.itemsize)
            yield (in_view, block), (in_packed, View.fresh(shape, view.dtype, HOST))

    def _write_attempt(self, source: Register, target: Register) -> None:
        assembler, registers = self._body.assembler, self._registers
        assembler.write(Opcode.MOVE, registers["source"], source)
        assembler.write(Opcode.MOVE, registers["target"], target)
        assembler.write(Opcode.MOVE, registers["status"], assembler.constant(lockstep.DECLINED))
        call = assembler.register(lockstep.attempt().address)
        assembler.address_of(registers["program"])
        assembler.zeros(2)
        assembler.write(Opcode.CALL, a=call)
        done = Label()
        assembler.jump_if(
            assembler.computed(Opcode.EQUAL, registers["status"], assembler.constant(lockstep.DONE)), done
        )
        assembler.exit(self._make_in_python)
        assembler.place(done)
        assembler.starters.append(self._start)
        assembler.cleaners.append(self._give_up)

    def _start(self, run: Run) -> bool:
        ledger, recipe = self._body.ledger(run), self._collective.step.subject.recipe
        assert ledger is not None
        run.registers[self._registers["fingerprint"]] = ledger.fingerprint(recipe) if recipe else 0
        self._find_fast_path(run)
        return True

    def _find_fast_path(self, run: Run) -> None:
        fast, key = self._boxing.fast_path(self._source.shape, self._source.dtype) or (None, 0)
        run.notes[self] = fast
        run.registers[self._registers["program"]] = 0 if fast is None else memory.address(fast.program)
        run.registers[self._registers["key"]] = key

    def _make_in_python(self, run: Run) -> None:
        self._body.run_in_python(functools.partial(self._communicate, run), True, run)
        run.registers[self._registers["status"]] = lockstep.DONE
        self._find_fast_path(run)

    def _communicate(self, run: Run, frame: RunFrame) -> None:
        assert frame.ledger is not None
        sides = {"source": self._source, "target": self._target}
        arrays = [array_at(run, self._registers[name], x.shape, x.dtype) for name, x in sides.items()]
        status = run.registers.item(self._registers["status"])
        resume = functools.partial(self._boxing.resume, run.notes[self], status)
        frame.ledger.communicate(self._collective.step, resume if status in _BEGUN else self._boxing.transfer, arrays)

    def _give_up(self, run: Run, error: BaseException) -> None:
        """A signal may be handled between the interpreter's return and the end of a transfer that it has begun."""
        status = run.registers.item(self._registers["status"])
        if status in _BEGUN:
            self._boxing.give_up(run.notes[self], status, error)
