"""Starts the interpreter on a loop's program, and does what that leaves to Python."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nkern.arrays import memory, workspaces
from nkern.backends.buffer_map import Numbers
from nkern.backends.cpu.interpreter import interpreter
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loop_fingerprints import Fingerprints, LoopRecipes
from nkern.runtime.running.loop_segments import Segments
from nkern.runtime.running.native.arithmetic import GivenNumbers
from nkern.runtime.running.native.assembler import Assembler, Run
from nkern.runtime.running.native.control import LoopWriter, widest_pool


class NativeLoop:
    """A loop and the loops in it, as one program. Any number of threads may run it at once."""

    def __init__(self, loop: Segments) -> None:
        self._recipes = loop.recipes
        self._assembler = assembler = Assembler()
        self._pool = widest_pool(loop)
        views = [assembler.register() for _ in loop.step.views]
        self._views = slice(views[0], views[-1] + 1)
        given = GivenNumbers(assembler, loop.loop.tape)
        LoopWriter(assembler, loop, views, {}, given, self._pool.state if self._pool else 0).write()
        self._program = assembler.program()
        self._values = np.array(assembler.values, np.int64)
        self._in_memory = np.array(assembler.in_memory, np.intp)
        self._in_registers = np.array(assembler.in_registers, np.intp)
        self._give_back = workspaces.returner(assembler.nbytes)
        self._interpret = interpreter()

    def run(
        self, views: Sequence[Any], numbers: Numbers, ledger: Ledger | None, fingerprints: Fingerprints | None
    ) -> bool:
        """Run the loop on the arrays of its step's views. If a number does not fit, do nothing and return False."""
        assembler = self._assembler
        workspace = workspaces.borrow(assembler.nbytes)
        registers = self._values.copy()
        registers[self._views] = [*map(memory.address, views)]
        registers[self._in_memory] += workspace[1]
        registers[self._in_registers] += memory.address(registers)
        found = {} if fingerprints is None else dict(_with_inner(self._recipes, fingerprints))
        run = Run(registers, list(numbers), ledger, found, (workspace, registers, views), {})
        can_run = all(start(run) for start in assembler.starters)
        if can_run:
            try:
                self._drive(run)
            except BaseException as error:
                for clean in assembler.cleaners:
                    clean(run, error)
                raise
        # After a failure it is not kept, since a transfer that was given up may still write to it.
        self._give_back(workspace)
        return can_run

    def _drive(self, run: Run) -> None:
        """Python handles signals whenever the interpreter returns, which it does every so often for that alone."""
        program, registers = memory.address(self._program), memory.address(run.registers)
        handlers, pool = self._assembler.handlers, self._pool
        last = len(self._program) - 1
        position = -1
        while position != last:
            if position in handlers:
                handlers[position](run)
            if pool is not None and pool.alarms:
                pool.wake()
            position = self._interpret(program, registers, position + 1)


def _with_inner(recipes: LoopRecipes, fingerprints: Fingerprints) -> Iterator[tuple[LoopRecipes, Fingerprints]]:
    yield recipes, fingerprints
    for inner in fingerprints.inner.items():
        yield from _with_inner(*inner)
