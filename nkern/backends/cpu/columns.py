"""The schedule of a row program that reduces along its rows, with a running state for each column in scratch memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.backends.cpu.emitter import Emitter, FunctionCode, Mask, Pointer
from nkern.backends.cpu.evaluator import Evaluator, Operands, Values
from nkern.backends.cpu.reducers import Reducer
from nkern.backends.llvm.vectors import Vec, concatenated
from nkern.backends.passes import SAME, inputs, pass_needs, passes, steady, varying
from nkern.infer.ir.row_programs import LOAD, STORE, Program, reductions_in

# The most columns in one block, and the scratch bytes that each value kept for them takes.
COLUMNS = 4096
COLUMN_PITCH = COLUMNS * 8 + 64
# A reducing pass of up to so many lines takes so many rows at a time.
_SHORT_PASS = 12
_ROWS_AT_ONCE = 4


@dataclass(frozen=True)
class ColumnKernel(FunctionCode):
    """The `fixed` operands are the same in every row."""

    program: Program
    operands: Operands
    fixed: tuple[int, ...]

    @property
    def scratch(self) -> int:
        """The bytes that it needs."""
        return COLUMN_PITCH * (len(self.program) + 2 * len(reductions_in(self.program)))

    def write(self, e: Emitter) -> None:
        _Writer(e, self).write()


class _Writer:
    """What is the same in every row is worked out between passes, and `kept`."""

    def __init__(self, e: Emitter, kernel: ColumnKernel) -> None:
        self.emitter = e
        self.program = kernel.program
        self.lines = Evaluator.of(e, kernel.program, kernel.operands)
        bounds: list[Vec] = e.arguments[2:6]
        self.top, self.bottom, self.start, self.stop = bounds
        self.scratch: Pointer = e.arguments[6]
        self.lanes = min(self.emitter.lanes(line.dtype) for line in self.program)
        self.varying = varying(self.program, set(range(len(kernel.operands.access))) - set(kernel.fixed))
        self.reductions = reductions_in(self.program)
        self.kept: Values = {}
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
        self.lines.fence()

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
                own: list[Values] = [{} for _ in range(count)]
                for offset, values in enumerate(own):
                    self.lines.evaluate(of_rows, values, row + offset, self.start)
                body = functools.partial(self._take, lines, upcoming, row, own)
                self.emitter.sweep(self.start, self.stop, self.lanes, 4 // count, body)

    def _take(
        self, lines: list[int], upcoming: list[int], row: Vec, own: list[Values], column: Vec, lanes: int, mask: Mask
    ) -> None:
        rows = [self._recalled(column, lanes) | values for values in own]
        for offset, values in enumerate(rows):
            # The processor's own prefetching starts afresh at each row of a block.
            self.lines.prefetch(upcoming, row + (offset + len(rows)), column, lanes)
            self.lines.evaluate(inputs(self.program, lines), values, row + offset, column, lanes, mask)
        for index, reducer in self.lines.reducers(lines).items():
            x = concatenated([values[self.program[index].arguments[0]].splat(lanes) for values in rows])
            # Lanes past the last column have states of their own, which nothing reads.
            self._set_state(index, reducer.fold(self._state(index, reducer, column, lanes), x, None), column)

    def _place(self, slot: int, column: Vec, like: Vec) -> Pointer:
        return self.scratch + slot * COLUMN_PITCH + (column - self.start) * like.dtype.itemsize

    def _recalled(self, column: Vec, lanes: int) -> Values:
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
