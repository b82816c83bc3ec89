"""The schedule of a row program that reduces many rows of only a few vectors each.

Folding each row's lanes, and the scalar work after that, would take most of the time. So each pass covers a group of
as many rows as there are lanes. Their vectors are folded together into one, with a lane for each row, and whatever is
the same along a row is worked out on such vectors.
"""

import functools
from dataclasses import dataclass, replace

from nkern.backends.cpu.emitter import Emitter, FunctionCode, Pointer, kept
from nkern.backends.cpu.evaluator import Evaluator, Operands
from nkern.backends.cpu.reducers import Reducer
from nkern.backends.cpu.rows import RowKernel
from nkern.backends.llvm.vectors import Vec
from nkern.backends.passes import inputs, pass_needs, steady
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import LOAD, STORE

# The most vectors in a row.
LONGEST = 8
# The most rows in a group.
GROUP = 16
# The most bytes in a vector.
_VECTOR = 64


@dataclass(frozen=True)
class ShortRows(FunctionCode):
    """`down` is how each operand runs from row to row, and so many `vectors` cover a row."""

    rows: RowKernel
    down: tuple[str, ...]
    vectors: int

    @property
    def scratch(self) -> int:
        """The bytes that it needs: for each line, a vector with a lane for each row, and any vectors of each row."""
        return len(self.rows.program) * self.pitch

    @property
    def pitch(self) -> int:
        """Those of one line."""
        return (1 + GROUP * self.vectors) * _VECTOR + _VECTOR

    def write(self, e: Emitter) -> None:
        _, _, first_row, last_row, _, length, scratch = e.arguments
        along = Evaluator.of(e, self.rows.program, self.rows.operands)
        writer = _Writer(self, along, length, scratch)
        with e.range(first_row, last_row, writer.lanes) as top:
            writer.group(top, (last_row - top).at_most(writer.lanes))
        along.fence()


class _Writer:
    def __init__(self, kernel: ShortRows, along: Evaluator, length: Vec, scratch: Pointer) -> None:
        self.kernel = kernel
        self.along = along
        self.scratch = scratch
        self.program = along.program
        self.emitter = along.emitter
        self.steady = steady(self.program, kernel.rows.varying())
        self.down = replace(along, operands=Operands(kernel.down), strides=[(b, a) for a, b in along.strides])
        self.lanes = kernel.rows.lanes(self.emitter.target)
        self.tail = self.emitter.first(length - (kernel.vectors - 1) * self.lanes, self.lanes)

    def group(self, top: Vec, count: Vec) -> None:
        e, lanes = self.emitter, self.lanes
        mask = e.first(count, lanes)
        uniform: dict[int, Vec] = {}
        saved: set[int] = set()
        for lines in self.kernel.rows.passes():
            needed = pass_needs(self.program, lines, self.steady | saved)
            fixed = [index for index in needed if index in self.steady]
            self.down.evaluate(fixed, uniform, 0, top, lanes, mask)
            reducers = self.along.reducers(lines)
            if not reducers and self.steady.issuperset(lines):
                continue
            # These differ from row to row, so each row reads its own lane back from memory.
            own = [index for index in fixed if uniform[index].lanes > 1]
            for index in own:
                self._lane(index, e.int(0)).store(uniform[index])
            with e.range(0, count) as at:
                known = uniform | {index: self._lane(index, at).load(uniform[index].dtype) for index in own}
                self._row(lines, {index: known[index] for index in fixed}, saved.intersection(needed), top, at)
            saved.update(set(needed).intersection(self.kernel.rows.stashed()))
            for index, reducer in reducers.items():
                dtype = dtypes.widened(reducer.dtype)
                uniform[index] = _totals(reducer, [self._vector(index, row).load(dtype, lanes) for row in range(lanes)])

    def _row(self, lines: list[int], known: dict[int, Vec], reused: set[int], top: Vec, at: Vec) -> None:
        """Write one row's pass, and leave a vector of it for each reduction."""
        vectors, lanes = self.kernel.vectors, self.lanes
        reducers = self.along.reducers(lines)
        parts: dict[int, list[Vec]] = {index: [] for index in reducers}
        # The next group's rows are fetched in the second pass, or in the only one.
        fetches = lines == self.kernel.rows.passes()[:2][-1]
        upcoming = self.along.dense(range(len(self.program)), LOAD, STORE) if fetches else []
        for vector in range(vectors):
            column = self.emitter.int(vector * lanes)
            mask = self.tail if vector == vectors - 1 else None
            self.along.prefetch(upcoming, top + at + lanes, column, lanes)
            values = dict(known)
            for index in sorted(reused):
                dtype = dtypes.widened(self.program[index].dtype)
                values[index] = self._vector(index, at * vectors + vector).load(dtype, lanes)
            self.along.evaluate(inputs(self.program, lines), values, top + at, column, lanes, mask)
            for index in self.kernel.rows.stashed():
                if index in values and index not in reused:
                    self._vector(index, at * vectors + vector).store(values[index])
            for index, reducer in reducers.items():
                x = values[self.program[index].arguments[0]].splat(lanes)
                parts[index].append(kept(mask, x, dtypes.identity(reducer.kind, reducer.dtype)))
        for index, reducer in reducers.items():
            self._vector(index, at).store(functools.reduce(reducer.combine, parts[index]))

    def _lane(self, index: int, at: Vec) -> Pointer:
        return self.scratch + index * self.kernel.pitch + at * dtypes.widened(self.program[index].dtype).itemsize

    def _vector(self, index: int, at: Vec | int) -> Pointer:
        return self.scratch + index * self.kernel.pitch + (at + 2) * _VECTOR


def _totals(reducer: Reducer, vectors: list[Vec]) -> Vec:
    """Return a vector with each one's reduction in a lane. Each step halves the vectors, and each one's lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        size = len(vectors) // 2
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        high = [pick + size for pick in low]
        pairs = zip(vectors[:size], vectors[size:], strict=True)
        vectors = [reducer.combine(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    # Like NumPy's, a sum starts from +0.
    return vectors[0] + 0 if reducer.kind == "sum" else vectors[0]
