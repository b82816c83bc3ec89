"""The schedule of a row program that reduces along its rows, with a running state for each column in scratch memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import SIGNATURE, Emitter, Pointer
from nkern.backends.cpu.evaluator import Evaluator, Operands
from nkern.backends.cpu.reducers import Reducer
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.vectors import Vec
from nkern.backends.passes import SAME, inputs, pass_needs, passes, steady, varying
from nkern.infer.ir.row_programs import LOAD, STORE, Program, reductions_in

# The most columns in one block, and the scratch bytes that each value kept for them takes.
COLUMNS = 4096
COLUMN_PITCH = COLUMNS * 8 + 64
# A reducing pass of up to so many lines takes so many rows at a time.
_SHORT_PASS = 12
_ROWS_AT_ONCE = 4


@dataclass(frozen=True)
class ColumnKernel:
    """Determines the code. The `fixed` operands are the same in every row."""

    program: Program
    operands: Operands
    fixed: tuple[int, ...]

    @property
    def scratch(self) -> int:
        """The bytes that it needs."""
        return COLUMN_PITCH * (len(self.program) + 2 * len(reductions_in(self.program)))

    def emit(self, target: Target) -> Module:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, *bounds = e.arguments
        lines = Evaluator.of(e, self.program, self.operands, addresses, parameters)
        _Writer(self, lines, *bounds).write()
        lines.fence()
        return e.finish()


class _Writer:
    """What is the same in every row is worked out between passes, and `kept`."""

    def __init__(
        self, kernel: ColumnKernel, lines: Evaluator, top: Vec, bottom: Vec, start: Vec, stop: Vec, scratch: Pointer
    ) -> None:
        self.lines = lines
        self.program = kernel.program
        self.emitter = lines.emitter
        self.top, self.bottom = top, bottom
        self.start, self.stop = start, stop
        self.scratch = scratch
        self.lanes = min(self.emitter.lanes(line.dtype) for line in self.program)
        self.varying = varying(self.program, set(range(len(kernel.operands.access))) - set(kernel.fixed))
        self.reductions = reductions_in(self.program)
        self.kept: dict[int, Vec] = {}
        across = set(self.reductions)
        for index, line in enumerate(self.program):
            is_moving = line.operand is not None and kernel.operands.access[line.operand] != SAME
            if is_moving or not across.isdisjoint(line.arguments):
                across.add(index)
        # What is the same all along a row, such as a norm's factor, is worked out once for it.
        self.of_rows = self.varying - across

    def write(self) -> None:
        finished: dict[int, Reducer] = {}
        for lines in passes(self.program):
            reducers = self.lines.reducers(lines)
            self._between(finished, lines)
            if reducers or not self.varying.isdisjoint(lines):
                self._pass(lines)
            finished = reducers

    def _between(self, finished: dict[int, Reducer], lines: list[int]) -> None:
        """Finish the last pass's reductions, keep what the next needs, and start its own."""
        e, lanes = self.emitter, self.lanes
        fixed = steady(self.program, self.varying)
        wanted = [index for index in pass_needs(self.program, lines, fixed) if index in fixed]
        with e.range(self.start, self.stop, lanes) as column:
            values = self._recalled(column, lanes)
            for index, reducer in finished.items():
                values[index] = reducer.finish(self._state(index, reducer, column, lanes), lanes)
            self.lines.evaluate(wanted, values, self.top, column, lanes, e.first(self.stop - column, lanes))
            for index in sorted({*wanted, *finished} - set(self.kept)):
                self.kept[index] = values[index].splat(lanes)
                self._place(index, column, self.kept[index]).store(self.kept[index])
            for index, reducer in self.lines.reducers(lines).items():
                self._set_state(index, reducer.start(e, lanes), column)

    def _pass(self, lines: list[int]) -> None:
        needed = pass_needs(self.program, lines, self.kept)
        of_rows = [index for index in needed if index in self.of_rows]
        work = len(pass_needs(self.program, lines, self.of_rows.union(self.kept))) - len(of_rows)
        # Loading and storing the state would cost more than a short pass's work, so that takes several rows.
        height = _ROWS_AT_ONCE if self.lines.reducers(lines) and work <= _SHORT_PASS else 1
        middle = self.bottom - ((self.bottom - self.top) & (height - 1))
        loops = [(self.top, middle, height)]
        if height > 1:
            loops.append((middle, self.bottom, 1))
        upcoming = self.lines.dense((index for index in needed if index not in self.kept), LOAD, STORE)
        for first, last, count in loops:
            with self.emitter.range(first, last, count) as row:
                own: list[dict[int, Vec]] = [{} for _ in range(count)]
                for offset, values in enumerate(own):
                    self.lines.evaluate(of_rows, values, row + offset, self.start)
                body = functools.partial(self._take, lines, upcoming, row, own)
                self.emitter.sweep(self.start, self.stop, self.lanes, 4 // count, body)

    def _take(
        self,
        lines: list[int],
        upcoming: list[int],
        row: Vec,
        own: list[dict[int, Vec]],
        column: Vec,
        lanes: int,
        mask: Vec | None,
    ) -> None:
        rows = [self._recalled(column, lanes) | values for values in own]
        for offset, values in enumerate(rows):
            # The processor's own prefetching starts afresh at each row of a block.
            self.lines.prefetch(upcoming, row + (offset + len(rows)), column, lanes)
            self.lines.evaluate(inputs(self.program, lines), values, row + offset, column, lanes, mask)
        for index, reducer in self.lines.reducers(lines).items():
            xs = [values[self.program[index].arguments[0]].splat(lanes) for values in rows]
            while len(xs) > 1:
                xs = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(xs[::2], xs[1::2], strict=True)]
            # Lanes past the last column have states of their own, which nothing reads.
            self._set_state(index, reducer.fold(self._state(index, reducer, column, lanes), xs[0], None), column)

    def _place(self, slot: int, column: Vec, like: Vec) -> Pointer:
        return self.scratch + slot * COLUMN_PITCH + (column - self.start) * like.dtype.itemsize

    def _recalled(self, column: Vec, lanes: int) -> dict[int, Vec]:
        return {index: self._place(index, column, x).load(x.dtype, lanes) for index, x in self.kept.items()}

    def _state_places(self, index: int, state: Sequence[Vec], column: Vec) -> list[tuple[Pointer, Vec]]:
        first = len(self.program) + 2 * self.reductions.index(index)
        return [(self._place(first + part, column, x), x) for part, x in enumerate(state)]

    def _state(self, index: int, reducer: Reducer, column: Vec, lanes: int) -> list[Vec]:
        places = self._state_places(index, reducer.start(self.emitter, lanes), column)
        return [at.load(x.dtype, lanes) for at, x in places]

    def _set_state(self, index: int, state: Sequence[Vec], column: Vec) -> None:
        for at, x in self._state_places(index, state, column):
            at.store(x)
