"""Writes the lines of a row program at one position. The schedules put the loops round them."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nkern.backends.cpu import halves
from nkern.backends.cpu.access import PAIRS, REVERSED, SECOND, backwards, paired
from nkern.backends.cpu.emitter import LINE, Emitter, Mask, Pointer, kept
from nkern.backends.cpu.reducers import Reducer
from nkern.backends.llvm import scalar_ops
from nkern.backends.llvm.flow import Int
from nkern.backends.llvm.vectors import Vec, select
from nkern.backends.passes import SAME, UNIT, needs
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import COUNTER, GATHER, LOAD, STORE, Program, Reduction, RowOp
from nkern.infer.ir.scalar import ScalarOp, check

# The value of each line that has been evaluated.
Values = dict[int, Vec]


@dataclass(frozen=True)
class Operands:
    """What the code assumes of a program's operands.

    Attributes:
        access: how each runs along the columns.
        is_far: whether they are worth prefetching.
        streamed: those that are stored past the caches.
        unfetched: those whose cache lines are prefetched as another's.
    """

    access: tuple[str, ...]
    is_far: bool = False
    streamed: tuple[int, ...] = ()
    unfetched: tuple[int, ...] = ()


@dataclass(frozen=True)
class Evaluator:
    """A program and its operands, in a function that is being written. Vectors run along the columns.

    `strides` has each operand's bytes from row to row, and from column to column.
    """

    emitter: Emitter
    program: Program
    operands: Operands
    origins: Sequence[Pointer]
    strides: Sequence[tuple[Vec, Vec]]

    @classmethod
    def of(cls, e: Emitter, program: Program, operands: Operands) -> "Evaluator":
        """Read a kernel's arguments."""
        addresses, strides, *_ = e.arguments
        every = range(len(operands.access))
        origins = [addresses.follow(x) for x in every]
        return cls(e, program, operands, origins, [(strides[2 * x], strides[2 * x + 1]) for x in every])

    def reducers(self, lines: Iterable[int]) -> dict[int, Reducer]:
        chosen = ((index, self.program[index]) for index in lines)
        return {index: Reducer(line.op.name, line.dtype) for index, line in chosen if isinstance(line.op, Reduction)}

    def dense(self, lines: Iterable[int], *ops: RowOp) -> list[int]:
        """Return those of the lines that are one of `ops` on adjacent elements."""
        chosen = ((index, self.program[index].operand) for index in lines if self.program[index].op in ops)
        return [index for index, operand in chosen if operand is not None and self.operands.access[operand] == UNIT]

    def address(self, index: int, row: Vec, column: Vec) -> Pointer:
        """Return where a dense line loads or stores."""
        line = self.program[index]
        assert line.operand is not None
        return self._row_start(line.operand, row) + column * line.dtype.itemsize

    def prefetch(self, lines: Iterable[int], row: Vec, column: Vec, lanes: int, ahead: int = 0) -> None:
        """Fetch what some dense lines will touch into L2, or what lies some bytes `ahead` of that into L1."""
        for index in lines:
            is_fetched = self.program[index].operand not in self.operands.unfetched
            if self.operands.is_far and is_fetched and not self.is_streamed(index):
                for offset in range(ahead, ahead + lanes * self.program[index].dtype.itemsize, LINE):
                    (self.address(index, row, column) + offset).prefetch(1 if ahead else 2)

    def is_streamed(self, index: int) -> bool:
        return self.program[index].operand in self.operands.streamed

    def fence(self) -> None:
        """Finish any streaming stores."""
        if self.operands.streamed:
            self.emitter.fence()

    def evaluate(
        self, lines: Iterable[int], values: Values, row: Int, column: Vec, lanes: int = 1, mask: Mask = None
    ) -> None:
        """Add `lines`, and what they need, to `values`."""
        for index in needs(self.program, lines, values):
            if index in values:
                continue
            line = self.program[index]
            if isinstance(line.op, ScalarOp) and line.operand is None:
                result = scalar_ops.apply(self.emitter, line.op, [values[argument] for argument in line.arguments])
                values[index] = halves.rounded(result, line.dtype, self.emitter.target)
            else:
                values[index] = self._access(index, values, row, column, lanes, mask)

    def _access(self, index: int, values: Values, row: Int, column: Vec, lanes: int, mask: Mask) -> Vec:
        """Write a line that has an operand."""
        line = self.program[index]
        operand = line.operand
        assert operand is not None
        arguments = [values[argument] for argument in line.arguments]
        if line.op is check:
            return self._check(self.origins[operand], arguments[0], arguments[1], mask)

        access = self.operands.access[operand]
        stride = self._column_stride(operand, line.dtype)
        at = self._row_start(operand, row)
        if access != SAME:
            at += column * stride
        width = 1 if access == SAME else lanes
        if width > 1 and access in PAIRS and line.op in (LOAD, STORE):
            pair = [line]
            if access == SECOND:
                at = self._row_start(operand - 1, row) + column * stride
                pair.insert(0, self.program[index - 1])
            return paired(at, access, line, [values[x.arguments[0]] for x in pair if x.op is STORE], lanes, mask)
        if width > 1 and access == REVERSED and line.op is LOAD:
            return backwards(at, line.dtype, lanes, mask)
        is_scattered = line.op is COUNTER or (line.op is GATHER and any(x.lanes > 1 for x in arguments))
        if width > 1 and (access != UNIT or is_scattered):
            # Each lane needs an address of its own.
            at += self.emitter.counting(lanes) * stride

        if line.op is COUNTER:
            return at.as_int()
        if line.op is LOAD:
            return at.load(line.dtype, width, mask)
        if line.op is STORE:
            (x,) = arguments
            stored = x.shuffle([0]) if x.lanes > width else x.splat(width)
            if self.is_streamed(index) and access == UNIT and width * line.dtype.itemsize >= LINE:
                self._stream(operand, at, stored, line.dtype, mask)
            else:
                at.store(stored, line.dtype, mask)
            return x
        position, extent, step = arguments
        inside = (position >= 0) & (position < extent)
        found = (at + select(inside, position, 0) * step).load(line.dtype, width, mask)
        return select(inside, found, dtypes.identity("sum", line.dtype))

    def _row_start(self, operand: int, row: Int) -> Pointer:
        return self.origins[operand] + row * self.strides[operand][0]

    def _column_stride(self, operand: int, dtype: dtypes.DType) -> Int:
        """Return it as a constant if the operand's access fixes it."""
        access = self.operands.access[operand]
        if access == UNIT:
            return dtype.itemsize
        return 2 * dtype.itemsize if access in PAIRS else self.strides[operand][1]

    def _stream(self, operand: int, at: Pointer, x: Vec, dtype: dtypes.DType, mask: Mask) -> None:
        """Store past the caches, if the vector turns out to fill whole cache lines."""
        is_whole = (at.as_int() & (LINE - 1)).equals(0) & self._is_unread(operand)
        if mask is not None:
            # A mask keeps the first few lanes, so its last says whether it keeps them all.
            is_whole &= mask.shuffle([x.lanes - 1])
        with self.emitter.when(is_whole):
            at.stream(x, dtype)
        with self.emitter.when(~is_whole):
            at.store(x, dtype, mask)

    def _is_unread(self, operand: int) -> Vec:
        """A caller may put a result where an operand is. Its lines are then in cache, and streaming loses a fifth."""
        own = self.origins[operand].as_int()
        read = [self.origins[x.operand].as_int() for x in self.program if x.op is LOAD and x.operand is not None]
        return functools.reduce(operator.and_, map(own.differs, read), own.differs(0))

    def _check(self, fault: Pointer, valid: Vec, x: Vec, mask: Mask) -> Vec:
        failed = ~valid if valid.lanes == 1 else kept(mask, ~valid, False)
        with self.emitter.when(failed.folded(operator.or_)):
            fault.store(self.emitter.int(1))
            (fault + 8).store(select(failed, x.to(dtypes.int64), -(2**63)).folded(Vec.at_least))
        return x
