"""The schedule of a row program that reduces along its columns, or not at all.

A row is read once for each level of reduction, while it is in cache.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nkern.backends.cpu.emitter import LINE, Emitter, FunctionCode, Mask, Pointer
from nkern.backends.cpu.evaluator import Evaluator, Operands
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.backends.passes import SAME, STRIDED, early_stores, inputs, pass_needs, passes, steady, varying
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, Instruction, Program, Reduction
from nkern.infer.ir.scalar import cast

# The processor's own prefetching stops at each page, so a row's only pass asks for what lies so many bytes on.
AHEAD = 1024
# A row of this many bytes repays the masked vector after which its stores are aligned.
_ALIGNED_FROM = 1024
# A scatter or a gather costs as much as this many scalar lines for each of its lanes.
_LINES_PER_STRIDE = 4


@dataclass(frozen=True)
class RowKernel(FunctionCode):
    program: Program
    operands: Operands

    def write(self, e: Emitter) -> None:
        _, _, first_row, last_row, first_column, last_column, scratch = e.arguments
        lines = Evaluator.of(e, self.program, self.operands)
        with e.range(first_row, last_row) as row:
            Writer(self, lines, row, first_column, last_column).write(scratch)
        lines.fence()

    def varying(self) -> set[int]:
        """Return the lines whose values change along the columns."""
        return varying(self.program, {index for index, access in enumerate(self.operands.access) if access != SAME})

    def lanes(self, target: Target) -> int:
        """Return the lanes in which each of those, and each reduction, fits one register."""
        lines = self.varying().union(*passes(self.program)[:-1])
        if lines and target.masks_bytes and self._is_exact_map():
            return target.blocks.vector // max(self.program[index].dtype.itemsize for index in lines)
        return min((target.lanes(self.program[index].dtype) for index in lines), default=4)

    def is_scalar(self) -> bool:
        """Return whether single elements beat vectors, as they do down the boundary column of a grid."""
        access = self.operands.access
        stores = [access[line.operand] for line in self.program if line.op is STORE and line.operand is not None]
        is_short = len(self.varying()) <= _LINES_PER_STRIDE * access.count(STRIDED)
        return STRIDED in stores and is_short and self._is_exact_map()

    def _is_exact_map(self) -> bool:
        """Such a program gives the same bits at any width."""
        return all(self._is_exact(line) and not dtypes.is_half(line.dtype) for line in self.program)

    def _is_exact(self, line: Instruction) -> bool:
        if line.op is not cast:
            return line.op.is_exact
        # A float that is out of an integer's range gives whatever the instruction does.
        return line.dtype.kind in "fb" or self.program[line.arguments[0]].dtype.kind != "f"

    def passes(self) -> list[list[int]]:
        """Return the lines that each pass along a row is for."""
        *levels, stores = passes(self.program)
        early = early_stores(self.program, self.varying())
        if early:
            levels[-1] += early
        return [*levels, [index for index in stores if index not in early]]

    def stashed(self) -> list[int]:
        """Return the expensive lines that several passes over a row need, such as a softmax's exponentials."""
        moving = self.varying()
        fixed = steady(self.program, moving)
        uses = [index for lines in self.passes() for index in pass_needs(self.program, lines, fixed)]
        return sorted(index for index in moving if self.program[index].op.is_expensive and uses.count(index) > 1)

    def scratch(self, columns: int) -> int:
        """Return the bytes of scratch memory that rows of this length need."""
        return sum(dtypes.widened(self.program[index].dtype).itemsize for index in self.stashed()) * (columns + 64)


class Writer:
    """Writes the passes over the columns from `start` to `stop` of one row."""

    def __init__(self, kernel: RowKernel, lines: Evaluator, row: Vec, start: Vec, stop: Vec) -> None:
        self.kernel = kernel
        self.lines = lines
        self.row = row
        self.start, self.stop = start, stop
        # The values that are the same all along the row.
        self.uniform: dict[int, Vec] = {}
        self.program = kernel.program
        self.emitter = lines.emitter
        self.varying = kernel.varying()
        self.steady = steady(self.program, self.varying)
        self.passes = kernel.passes()
        self.lanes = kernel.lanes(self.emitter.target)
        self.is_epilogue = any(line.op is MATMUL for line in self.program)

    def write(self, scratch: Pointer, sums: Pointer | None = None) -> None:
        """In an epilogue, `sums` is where the matmul's row begins."""
        stashes: dict[int, Pointer] = {}
        for index in self.kernel.stashed():
            stashes[index] = scratch
            scratch += ((self.stop + 63) & -64) * dtypes.widened(self.program[index].dtype).itemsize
        # The lines whose values for the whole row are in memory.
        saved = {index: sums for index, line in enumerate(self.program) if sums and line.op is MATMUL}
        for lines in self.passes:
            needed = pass_needs(self.program, lines, self.steady.union(saved))
            self.lines.evaluate([index for index in needed if index in self.steady], self.uniform, self.row, self.start)
            if self._reduces(lines) or not self.varying.isdisjoint(lines):
                fresh = {index: stashes[index] for index in needed if index in stashes and index not in saved}
                reused = {index: saved[index] for index in needed if index in saved}
                self._pass(lines, reused, fresh)
                saved.update(fresh)

    def _pass(self, lines: Sequence[int], reused: Mapping[int, Pointer], fresh: Mapping[int, Pointer]) -> None:
        """Sweep a row once, reading `reused` lines from scratch and writing `fresh` ones."""
        reducers = self.lines.reducers(lines)
        upcoming, streams = self._prefetched(lines)
        # An epilogue fetches what the next strip's will touch, which then arrives while that strip is multiplied.
        ahead = self.emitter.target.blocks.rows if self.is_epilogue else 1
        states = {i: [Variable(x) for x in reducer.start(self.emitter, self.lanes)] for i, reducer in reducers.items()}

        def body(column: Vec, lanes: int, mask: Mask) -> None:
            self.lines.prefetch(upcoming, self.row + ahead, column, lanes)
            self.lines.prefetch(streams, self.row, column, lanes, AHEAD)
            values = dict(self.uniform)
            for index, place in reused.items():
                dtype = dtypes.widened(self.program[index].dtype)
                values[index] = (place + column * dtype.itemsize).load(dtype, lanes)
            self.lines.evaluate(inputs(self.program, lines), values, self.row, column, lanes, mask)
            for index, place in fresh.items():
                (place + column * values[index].dtype.itemsize).store(values[index])
            for index, reducer in reducers.items():
                x = values[self.program[index].arguments[0]].splat(lanes)
                folded = reducer.fold([variable.value for variable in states[index]], x, mask)
                for variable, new in zip(states[index], folded, strict=True):
                    variable.value = new

        if self.kernel.is_scalar():
            with self.emitter.range(self.start, self.stop) as column:
                body(column, 1, None)
            return
        head = None if reducers else self._head(lines)
        self.emitter.sweep(self.start, self.stop, self.lanes, self._unroll(lines), body, head)
        self.uniform |= {i: reducer.finish([x.value for x in states[i]], 1) for i, reducer in reducers.items()}

    def _reduces(self, lines: Sequence[int]) -> bool:
        return isinstance(self.program[lines[0]].op, Reduction)

    def _prefetched(self, lines: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the loads and stores whose memory a pass fetches: for a later row, and further along this one."""
        touched = self.lines.dense([*pass_needs(self.program, self.passes[0]), *self.passes[-1]], LOAD, STORE)
        # The second pass finds its row in cache, so it fetches what the next row's first pass and store will touch.
        fetches_next = self.is_epilogue or self.passes[1:2] == [lines]
        sweeps = [x for x in self.passes if not self.varying.isdisjoint(inputs(self.program, x))]
        is_only = sweeps == [lines] and not self.is_epilogue
        return list(dict.fromkeys(touched)) if fetches_next else [], touched if is_only else []

    def _head(self, lines: Sequence[int]) -> Vec | None:
        """Return the elements before the result's first whole cache line.

        Only whole lines can be streamed, and any store that straddles two lines costs as much as two.
        """
        stores = self.lines.dense(lines, STORE)
        streamed = list(filter(self.lines.is_streamed, stores))
        if not streamed and (self.is_epilogue or len(self.passes) > 1 or not stores):
            return None
        index = (streamed or stores)[0]
        size = self.program[index].dtype.itemsize
        length = self.stop - self.start
        gap = -self.lines.address(index, self.row, self.start).as_int() & (LINE - 1)
        head = (gap // size).at_most(length)
        return head if streamed else select(length >= _ALIGNED_FROM // size, head, 0)

    def _unroll(self, lines: Sequence[int]) -> int:
        """A short reduction spreads the cost of its state over more vectors. A long pass would run out of registers."""
        needed = pass_needs(self.program, lines, self.uniform)
        work = [self.program[index] for index in needed if index not in self.uniform]
        if self._reduces(lines) and len(work) <= 3 and not any(line.op.is_expensive for line in work):
            return 8
        return 4 if len(work) <= 24 else 2
