"""Writes a collective of a loop's body as an attempt on the shared-memory fast path.

If a member is late, or the call is the first of its kind, Python makes it instead. So the engine and the watchdog see
every wait that is longer than the fast path allows.
"""

import functools

from nkern.arrays import memory
from nkern.backends.buffer_map import find_arrays
from nkern.backends.cpu import lockstep
from nkern.backends.cpu.interpreter import Opcode
from nkern.infer.ir.steps import AllReduceStep
from nkern.infer.ir.views import is_row_major
from nkern.runtime.running.bound_steps import BoundCollective, RunFrame, Task
from nkern.runtime.running.collectives import Boxing
from nkern.runtime.running.native.assembler import Label, Run
from nkern.runtime.running.native.bodies import Body

# The statuses of an attempt that the other members have seen, and that has yet to be finished.
_BEGUN = (lockstep.PAUSED, lockstep.UNREADABLE)


def write_collective(body: Body, task: Task, collective: BoundCollective) -> None:
    """Write a collective, or the wait for one."""
    boxing = collective.communicate
    if not isinstance(boxing, Boxing) or not boxing.is_one_call or not _has_plain_arrays(collective):
        body.write_exit(task)
    elif task.steps:
        _Transfer(body, collective, boxing).write()


def _has_plain_arrays(collective: BoundCollective) -> bool:
    """The fast path takes row-major arrays that lie apart, unless an all-reduce works in place."""
    views = collective.step.views
    if not all(is_row_major(view.shape, view.strides, view.dtype) for view in views):
        return False
    source, target = views[0], views[-1]
    is_apart = len(views) == 1 or source.buffer is not target.buffer
    return is_apart or (isinstance(collective.step, AllReduceStep) and source == target)


class _Transfer:
    """One collective. Its registers are an `ATTEMPT`, and a run's notes keep the fast path that those point at."""

    def __init__(self, body: Body, collective: BoundCollective, boxing: Boxing) -> None:
        self._body = body
        self._collective = collective
        self._boxing = boxing
        self._registers = {name: body.assembler.register() for name in lockstep.ATTEMPT}

    def write(self) -> None:
        body, assembler, registers = self._body, self._body.assembler, self._registers
        views = self._collective.step.views
        assembler.write(Opcode.MOVE, registers["source"], body.address(views[0]))
        assembler.write(Opcode.MOVE, registers["target"], body.address(views[-1]))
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
        fast, key = self._boxing.fast_path() or (None, 0)
        run.notes[self] = fast
        run.registers[self._registers["program"]] = 0 if fast is None else memory.address(fast.program)
        run.registers[self._registers["key"]] = key

    def _make_in_python(self, run: Run) -> None:
        status = run.registers.item(self._registers["status"])
        action = functools.partial(self._resume, run, status) if status in _BEGUN else self._collective.run
        self._body.run_in_python(action, True, run)
        run.registers[self._registers["status"]] = lockstep.DONE
        self._find_fast_path(run)

    def _resume(self, run: Run, status: int, frame: RunFrame) -> None:
        assert frame.ledger is not None
        arrays = find_arrays(self._collective.refs, frame.arrays, frame.numbers)
        resume = functools.partial(self._boxing.resume, run.notes[self], status)
        frame.ledger.communicate(self._collective.step, resume, arrays)

    def _give_up(self, run: Run, error: BaseException) -> None:
        """A signal may be handled between the interpreter's return and the end of a transfer that it has begun."""
        status = run.registers.item(self._registers["status"])
        if status in _BEGUN:
            self._boxing.give_up(run.notes[self], status, error)
