"""The three schedules of a row program. Each covers a block of rows and columns, with vectors along the columns.

- flat: no reduction.
- row: reduces along the columns. A row is read once for each level of reduction, while it is in cache.
- column: reduces along the rows, keeping a running state for each column in scratch memory.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu import halves
from nkern.codegen.cpu.access import PAIRS, REVERSED, SECOND, backwards, paired
from nkern.codegen.cpu.emitter import LINE, Emitter, Pointer, kept
from nkern.codegen.cpu.reducers import KINDS, Reducer
from nkern.codegen.cpu.target import Target
from nkern.codegen.ir import scalar_ops
from nkern.codegen.ir.flow import Int, Variable
from nkern.codegen.ir.vectors import Vec, select
from nkern.codegen.passes import SAME, UNIT, early_stores, inputs, needs, passes, varying
from nkern.infer import dtypes
from nkern.infer.ops.scalar import SCALAR_OPS
from nkern.infer.plan.steps import Program

# A kernel takes its operands' addresses, its parameters, the bounds of its rows and columns, and scratch memory.
SIGNATURE = "ppiiiip"
# The most columns in one block of the column schedule, and the scratch bytes that each value kept for them takes.
COLUMNS = 1024
COLUMN_PITCH = COLUMNS * 8 + 64
_ROWS_AT_ONCE, _SHORT_PASS = 4, 12
# The processor's own prefetching falls behind on short rows, so these ask for what lies so many bytes on.
AHEAD = 2048


@dataclass(frozen=True)
class RowKernel:
    """Determines the code of a row program. Its parameters are each operand's row and column strides, and
    then a bit for each that is stored past the caches.

    Attributes:
        access: how each operand runs along the columns.
        fixed: for the column schedule, the operands that are the same in every row.
    """

    program: Program
    schedule: str
    access: tuple[str, ...]
    fixed: tuple[int, ...] = ()

    def emit(self, target: Target) -> Any:
        """Return the module."""
        emitter = Emitter(target, SIGNATURE)
        addresses, parameters, first_row, last_row, first_column, last_column, scratch = emitter.arguments
        writer = Writer(emitter, self, addresses, parameters, streamed := parameters[2 * len(self.access)])
        if self.schedule == "column":
            writer.columns(first_row, last_row, first_column, last_column, scratch)
        else:
            with emitter.range(first_row, last_row) as row:
                writer.row(row, first_column, last_column, scratch)
        with emitter.when(streamed.differs(0)):
            emitter.fence()
        return emitter.finish()

    def varying(self) -> set[int]:
        """Return the lines whose values change along the axis that is reduced, or else along the columns."""
        if self.schedule == "column":
            operands = set(range(len(self.access))) - set(self.fixed)
        else:
            operands = {index for index, access in enumerate(self.access) if access != SAME}
        return varying(self.program, operands)

    def passes(self) -> list[list[int]]:
        """Return the lines that each pass along a row is for."""
        *levels, stores = passes(self.program)
        early = early_stores(self.program, self.varying())
        return [*levels[:-1], *(level + early for level in levels[-1:]), [x for x in stores if x not in early]]

    def stashed(self) -> list[int]:
        """Return the dear lines that several passes over a row need, such as a softmax's exponentials."""
        moving = self.varying()
        uses = [
            line
            for lines in self.passes()
            for line in needs(self.program, inputs(self.program, lines), lambda i: i not in moving)
        ]
        dear = {index for index in moving if (op := SCALAR_OPS.get(self.program[index].op)) and op.dear}
        return sorted(index for index in dear if uses.count(index) > 1)

    def scratch(self, columns: int) -> int:
        """Return the bytes of scratch memory that rows of this length need."""
        if self.schedule == "column":
            return COLUMN_PITCH * (len(self.program) + 2 * sum(line.op in KINDS for line in self.program))
        return sum(dtypes.widened(self.program[index].dtype).itemsize for index in self.stashed()) * (columns + 64)


class Writer:
    """Writes a row program's loops into a function."""

    def __init__(
        self, emitter: Emitter, kernel: RowKernel, addresses: Pointer, parameters: Pointer, streamed: Int = 0
    ) -> None:
        self.emitter, self.kernel, self.program = emitter, kernel, kernel.program
        self.streamed = emitter.int(streamed)
        count = len(kernel.access)
        self.origins = [addresses.follow(index) for index in range(count)]
        self.strides = [(parameters[2 * index], parameters[2 * index + 1]) for index in range(count)]
        self.varying = kernel.varying()
        vectors = range(len(self.program)) if kernel.schedule == "column" else self.varying
        self.lanes = min((emitter.lanes(self.program[index].dtype) for index in vectors), default=4)

    def row(self, row: Vec, start: Vec, stop: Vec, scratch: Pointer, product: Pointer | None = None) -> None:
        """Write the flat or row schedule of one row. `product` is where a matrix product's row begins."""
        kernel = self.kernel
        uniform: dict[int, Vec] = {}
        stashes: dict[int, Pointer] = {}
        for index in kernel.stashed():
            stashes[index] = scratch
            scratch += (stop + 63 & -64) * dtypes.widened(self.program[index].dtype).itemsize
        saved = {i: product for i, line in enumerate(self.program) if product and line.op == "product"}
        for lines in kernel.passes():
            needed = needs(self.program, inputs(self.program, lines), lambda i: i not in self.varying or i in saved)
            self.evaluate([index for index in needed if index not in self.varying], uniform, row, start)
            if not self.varying.isdisjoint(lines) or self.program[lines[0]].op in KINDS:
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
        reducers, every = self._reducers(lines), self.kernel.passes()
        # The second pass finds its row in cache, so it fetches what the next row's first pass and store will touch.
        touched = [*needs(self.program, inputs(self.program, every[0]), lambda _: False), *every[-1]]
        # An epilogue fetches what the next strip's will touch, which then arrives while that strip is multiplied.
        is_epilogue = any(line.op == "product" for line in self.program)
        ahead = self.emitter.target.blocks.rows if is_epilogue else 1
        upcoming = {
            line.operand: line.dtype.itemsize
            for line in (self.program[index] for index in touched if is_epilogue or every[1:2] == [lines])
            if line.op in ("load", "store") and line.operand is not None and self.kernel.access[line.operand] == UNIT
        }
        streams = {
            line.operand: line.dtype.itemsize
            for line in (self.program[index] for index in touched if reducers and every[0] == lines and not is_epilogue)
            if line.op == "load" and line.operand is not None and self.kernel.access[line.operand] == UNIT
        }
        states = {i: [Variable(x) for x in reducer.start(self.emitter, self.lanes)] for i, reducer in reducers.items()}

        def body(column: Vec, lanes: int, mask: Vec | None) -> None:
            for operand, size in upcoming.items():
                at = self.origins[operand] + (row + ahead) * self.strides[operand][0] + column * size
                with self.emitter.when(~self._is_streamed(operand)):
                    for offset in range(0, lanes * size, LINE):
                        (at + offset).prefetch(2)
            for operand, size in streams.items() if mask is not None else ():
                (self.origins[operand] + row * self.strides[operand][0] + (column * size + AHEAD)).prefetch()
            values = dict(uniform)
            for index, place in reused.items():
                dtype = dtypes.widened(self.program[index].dtype)
                values[index] = (place + column * dtype.itemsize).load(dtype, lanes)
            self.evaluate(inputs(self.program, lines), values, row, column, lanes, mask)
            for index, place in fresh.items():
                (place + column * values[index].dtype.itemsize).store(values[index])
            for index, reducer in reducers.items():
                x = values[self.program[index].arguments[0]].splat(lanes)
                for variable, new in zip(
                    states[index], reducer.fold([v.value for v in states[index]], x, mask), strict=True
                ):
                    variable.value = new

        self.emitter.sweep(start, stop, self.lanes, self._unroll(lines, uniform), body)
        return {index: reducer.finish([v.value for v in states[index]], 1) for index, reducer in reducers.items()}

    def columns(self, first_row: Vec, last_row: Vec, start: Vec, stop: Vec, scratch: Pointer) -> None:
        """Write the column schedule. What is the same in every row is worked out between passes, and kept."""
        emitter = self.emitter
        kept_lines: dict[int, Vec] = {}
        reductions = [index for index, line in enumerate(self.program) if line.op in KINDS]

        def place(slot: int, column: Vec, like: Vec) -> Pointer:
            return scratch + slot * COLUMN_PITCH + (column - start) * like.dtype.itemsize

        def state_places(index: int, state: Sequence[Vec], column: Vec) -> list[Pointer]:
            first = len(self.program) + 2 * reductions.index(index)
            return [place(first + part, column, x) for part, x in enumerate(state)]

        def read_state(index: int, reducer: Reducer, column: Vec, lanes: int) -> list[Vec]:
            empty = reducer.start(emitter, lanes)
            return [at.load(x.dtype, lanes) for at, x in zip(state_places(index, empty, column), empty, strict=True)]

        def write_state(index: int, state: Sequence[Vec], column: Vec) -> None:
            for at, x in zip(state_places(index, state, column), state, strict=True):
                at.store(x)

        def recalled(column: Vec, lanes: int) -> dict[int, Vec]:
            return {index: place(index, column, x).load(x.dtype, lanes) for index, x in kept_lines.items()}

        def take(
            lines: list[int], row: Vec, own: list[dict[int, Vec]], column: Vec, lanes: int, mask: Vec | None
        ) -> None:
            rows = [recalled(column, lanes) | values for values in own]
            for offset, values in enumerate(rows):
                self.evaluate(inputs(self.program, lines), values, row + offset, column, lanes, mask)
            for index, reducer in self._reducers(lines).items():
                xs = [values[self.program[index].arguments[0]].splat(lanes) for values in rows]
                while len(xs) > 1:
                    xs = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(xs[::2], xs[1::2], strict=True)]
                # Lanes past the last column have states of their own, which nothing reads.
                write_state(index, reducer.fold(read_state(index, reducer, column, lanes), xs[0], None), column)

        finished: dict[int, Reducer] = {}
        across = {at for at, line in enumerate(self.program) if line.op in KINDS}
        for at, line in enumerate(self.program):
            is_moving = line.operand is not None and self.kernel.access[line.operand] != SAME
            across |= {at} if is_moving or across & {*line.arguments} else set()
        level = self.varying - across
        for lines in passes(self.program):
            reducers, wanted = self._reducers(lines), inputs(self.program, lines)
            steady = [i for i in needs(self.program, wanted, lambda i: i not in self.varying) if i not in self.varying]
            with emitter.range(start, stop, self.lanes) as column:
                values = recalled(column, self.lanes)
                for index, reducer in finished.items():
                    values[index] = reducer.finish(read_state(index, reducer, column, self.lanes), self.lanes)
                self.evaluate(steady, values, first_row, column, self.lanes, emitter.first(stop - column, self.lanes))
                for index in sorted({*steady, *finished} - set(kept_lines)):
                    kept_lines[index] = values[index].splat(self.lanes)
                    place(index, column, kept_lines[index]).store(kept_lines[index])
                for index, reducer in reducers.items():
                    write_state(index, reducer.start(emitter, self.lanes), column)
            finished = reducers
            if not reducers and self.varying.isdisjoint(lines):
                return
            # Loading and storing the state would cost more than a short pass's work, so that takes several rows.
            of_rows = [i for i in needs(self.program, wanted, kept_lines.__contains__) if i in level]
            work = len(needs(self.program, wanted, lambda i: i in kept_lines or i in level)) - len(of_rows)
            height = _ROWS_AT_ONCE if reducers and work <= _SHORT_PASS else 1
            middle = last_row - (last_row - first_row & height - 1)
            for first, last, count in [(first_row, middle, height), (middle, last_row, 1)][: 1 + (height > 1)]:
                with emitter.range(first, last, count) as row:
                    # What is the same all along a row, such as a norm's factor, is worked out once for it.
                    own: list[dict[int, Vec]] = [{} for _ in range(count)]
                    for offset, values in enumerate(own):
                        self.evaluate(of_rows, values, row + offset, start)
                    emitter.sweep(start, stop, self.lanes, 4 // count, functools.partial(take, lines, row, own))

    def evaluate(
        self,
        lines: Iterable[int],
        values: dict[int, Vec],
        row: Vec,
        column: Vec,
        lanes: int = 1,
        mask: Vec | None = None,
    ) -> None:
        """Add `lines`, and what they need, to `values`."""
        for index in needs(self.program, lines, values.__contains__):
            if index in values:
                continue
            line = self.program[index]
            if line.operand is None:
                result = scalar_ops.apply(self.emitter, line.op, [values[argument] for argument in line.arguments])
                values[index] = halves.rounded(result, line.dtype, self.emitter.target)
            else:
                values[index] = self._access(index, line.operand, values, row, column, lanes, mask)

    def _access(
        self, index: int, operand: int, values: Mapping[int, Vec], row: Vec, column: Vec, lanes: int, mask: Vec | None
    ) -> Vec:
        line, emitter, access = self.program[index], self.emitter, self.kernel.access[operand]
        arguments = [values[argument] for argument in line.arguments]
        if line.op == "check":
            return self._check(self.origins[operand], arguments[0], arguments[1], mask)
        row_stride, column_stride = self.strides[operand]
        stride = line.dtype.itemsize * (1 + (access in PAIRS)) if access in (UNIT, *PAIRS) else column_stride
        at = self.origins[operand] + row * row_stride
        at = at if access == SAME else at + column * stride
        width = 1 if access == SAME else lanes
        scattered = line.op == "counter" or (line.op == "gather" and any(x.lanes > 1 for x in arguments))
        if width > 1 and access in PAIRS and line.op in ("load", "store"):
            if access == SECOND:
                at = self.origins[operand - 1] + row * self.strides[operand - 1][0] + column * stride
            pair = self.program[index - (access == SECOND) : index + 1]
            return paired(at, access, line, [values[x.arguments[0]] for x in pair if x.op == "store"], lanes, mask)
        if width > 1 and access == REVERSED and line.op == "load":
            return backwards(at, line.dtype, lanes, mask)
        if width > 1 and (access != UNIT or scattered):
            at += emitter.counting(lanes) * stride
        if line.op == "counter":
            return at.as_int()
        if line.op == "load":
            return at.load(line.dtype, width, mask)
        if line.op == "store":
            x = arguments[0]
            x = x.shuffle([0]) if x.lanes > width else x.splat(width)
            is_past = emitter.constant(False, dtypes.bool_)
            if access == UNIT and mask is None and width * line.dtype.itemsize >= LINE:
                with emitter.when(is_past := self._is_streamed(operand) & (at.as_int() & LINE - 1).equals(0)):
                    at.stream(x, line.dtype)
            with emitter.when(~is_past):
                at.store(x, line.dtype, mask)
            return arguments[0]
        position, extent, step = arguments
        inside = (position >= 0) & (position < extent)
        found = (at + select(inside, position, 0) * step).load(line.dtype, width, mask)
        return select(inside, found, dtypes.identity("sum", line.dtype))

    def _is_streamed(self, operand: int) -> Vec:
        return (self.streamed >> min(operand, 63) & 1).differs(0)

    def _check(self, fault: Pointer, valid: Vec, x: Vec, mask: Vec | None) -> Vec:
        failed = ~valid if valid.lanes == 1 else kept(mask, ~valid, False)
        with self.emitter.when(failed.folded(operator.or_)):
            fault.store(self.emitter.int(1))
            (fault + 8).store(select(failed, x.to(dtypes.int64), -(2**63)).folded(Vec.at_least))
        return x

    def _reducers(self, lines: Sequence[int]) -> dict[int, Reducer]:
        return {i: Reducer(self.program[i].op, self.program[i].dtype) for i in lines if self.program[i].op in KINDS}

    def _unroll(self, lines: Sequence[int], known: Mapping[int, Vec]) -> int:
        """A short reduction spreads the cost of its state over more vectors. A long pass would run out of registers."""
        work = [
            self.program[i]
            for i in needs(self.program, inputs(self.program, lines), known.__contains__)
            if i not in known
        ]
        is_short = len(work) <= 3 and not any(line.op in SCALAR_OPS and SCALAR_OPS[line.op].dear for line in work)
        return 8 if is_short and self.program[lines[0]].op in KINDS else 4 if len(work) <= 24 else 2
