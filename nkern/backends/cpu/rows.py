"""The schedule of a row program that reduces along its columns, or not at all.

A row is read once for each level of reduction, while it is in cache.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import LINE, SIGNATURE, Emitter, Pointer
from nkern.backends.cpu.evaluator import Evaluator, Operands
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.backends.passes import SAME, early_stores, inputs, needs, passes, varying
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, Program, Reduction

# The processor's own prefetching stops at each page, so a row's only pass asks for what lies so many bytes on.
AHEAD = 1024


@dataclass(frozen=True)
class RowKernel:
    """Determines the code."""

    program: Program
    operands: Operands

    def emit(self, target: Target) -> Module:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, first_row, last_row, first_column, last_column, scratch = e.arguments
        writer = Writer(self, Evaluator.of(e, self.program, self.operands, addresses, parameters))
        with e.range(first_row, last_row) as row:
            writer.row(row, first_column, last_column, scratch)
        writer.lines.fence()
        return e.finish()

    def varying(self) -> set[int]:
        """Return the lines whose values change along the columns."""
        return varying(self.program, {index for index, access in enumerate(self.operands.access) if access != SAME})

    def lanes(self, target: Target) -> int:
        """Return the lanes in which each of those, and each reduction, fits one register."""
        lines = self.varying().union(*passes(self.program)[:-1])
        return min((target.lanes(self.program[index].dtype) for index in lines), default=4)

    def passes(self) -> list[list[int]]:
        """Return the lines that each pass along a row is for."""
        *levels, stores = passes(self.program)
        early = early_stores(self.program, self.varying())
        return [*levels[:-1], *(level + early for level in levels[-1:]), [x for x in stores if x not in early]]

    def stashed(self) -> list[int]:
        """Return the expensive lines that several passes over a row need, such as a softmax's exponentials."""
        moving = self.varying()
        uses = [
            line
            for lines in self.passes()
            for line in needs(self.program, inputs(self.program, lines), lambda i: i not in moving)
        ]
        expensive = {index for index in moving if self.program[index].op.is_expensive}
        return sorted(index for index in expensive if uses.count(index) > 1)

    def scratch(self, columns: int) -> int:
        """Return the bytes of scratch memory that rows of this length need."""
        return sum(dtypes.widened(self.program[index].dtype).itemsize for index in self.stashed()) * (columns + 64)


class Writer:
    """Writes a row's loops into a function."""

    def __init__(self, kernel: RowKernel, lines: Evaluator) -> None:
        self.kernel, self.lines, self.program, self.emitter = kernel, lines, kernel.program, lines.emitter
        self.varying = kernel.varying()
        self.lanes = kernel.lanes(self.emitter.target)

    def row(self, row: Vec, start: Vec, stop: Vec, scratch: Pointer, product: Pointer | None = None) -> None:
        """Write the passes of one row. `product` is where a matrix product's row begins."""
        uniform: dict[int, Vec] = {}
        stashes: dict[int, Pointer] = {}
        for index in self.kernel.stashed():
            stashes[index] = scratch
            scratch += (stop + 63 & -64) * dtypes.widened(self.program[index].dtype).itemsize
        saved = {i: product for i, line in enumerate(self.program) if product and line.op is MATMUL}
        for lines in self.kernel.passes():
            needed = needs(self.program, inputs(self.program, lines), lambda i: i not in self.varying or i in saved)
            self.lines.evaluate([index for index in needed if index not in self.varying], uniform, row, start)
            if not self.varying.isdisjoint(lines) or isinstance(self.program[lines[0]].op, Reduction):
                fresh = {index: stashes[index] for index in needed if index in stashes and index not in saved}
                reused = {index: saved[index] for index in needed if index in saved}
                uniform.update(self._pass(lines, uniform, reused, fresh, row, start, stop))
                saved.update(fresh)

    def _pass(
        self,
        lines: Sequence[int],
        uniform: Mapping[int, Vec],
        reused: Mapping[int, Pointer],
        fresh: Mapping[int, Pointer],
        row: Vec,
        start: Vec,
        stop: Vec,
    ) -> dict[int, Vec]:
        """Sweep a row once, reading `reused` lines from scratch and writing `fresh` ones. Return the reductions."""
        reducers, every = self.lines.reducers(lines), self.kernel.passes()
        # The second pass finds its row in cache, so it fetches what the next row's first pass and store will touch.
        touched = [*needs(self.program, inputs(self.program, every[0]), lambda _: False), *every[-1]]
        # An epilogue fetches what the next strip's will touch, which then arrives while that strip is multiplied.
        is_epilogue = any(line.op is MATMUL for line in self.program)
        ahead = self.emitter.target.blocks.rows if is_epilogue else 1
        upcoming = self.lines.dense(dict.fromkeys(touched), LOAD, STORE) if is_epilogue or every[1:2] == [lines] else []
        sweeps = [x for x in every if not self.varying.isdisjoint(inputs(self.program, x))]
        streams = self.lines.dense(touched, LOAD, STORE) if sweeps == [lines] and not is_epilogue else []
        states = {i: [Variable(x) for x in reducer.start(self.emitter, self.lanes)] for i, reducer in reducers.items()}

        def body(column: Vec, lanes: int, mask: Vec | None) -> None:
            self.lines.prefetch(upcoming, row + ahead, column, lanes)
            self.lines.prefetch(streams, row, column, lanes, AHEAD)
            values = dict(uniform)
            for index, place in reused.items():
                dtype = dtypes.widened(self.program[index].dtype)
                values[index] = (place + column * dtype.itemsize).load(dtype, lanes)
            self.lines.evaluate(inputs(self.program, lines), values, row, column, lanes, mask)
            for index, place in fresh.items():
                (place + column * values[index].dtype.itemsize).store(values[index])
            for index, reducer in reducers.items():
                x = values[self.program[index].arguments[0]].splat(lanes)
                for variable, new in zip(
                    states[index], reducer.fold([v.value for v in states[index]], x, mask), strict=True
                ):
                    variable.value = new

        head = None if reducers else self._head(lines, row, start, stop)
        self.emitter.sweep(start, stop, self.lanes, self._unroll(lines, uniform), body, head)
        return {index: reducer.finish([v.value for v in states[index]], 1) for index, reducer in reducers.items()}

    def _head(self, lines: Sequence[int], row: Vec, start: Vec, stop: Vec) -> Vec | None:
        """Return the elements before the result's first whole cache line, since only those can be streamed."""
        for index in filter(self.lines.is_streamed, self.lines.dense(lines, STORE)):
            gap = (-self.lines.address(index, row, start).as_int() & LINE - 1) // self.program[index].dtype.itemsize
            return gap.at_most(stop - start)
        return None

    def _unroll(self, lines: Sequence[int], known: Mapping[int, Vec]) -> int:
        """A short reduction spreads the cost of its state over more vectors. A long pass would run out of registers."""
        work = [
            self.program[i]
            for i in needs(self.program, inputs(self.program, lines), known.__contains__)
            if i not in known
        ]
        is_short = len(work) <= 3 and not any(line.op.is_expensive for line in work)
        return 8 if is_short and isinstance(self.program[lines[0]].op, Reduction) else 4 if len(work) <= 24 else 2
