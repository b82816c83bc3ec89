"""Writes the three schedules of a row program for a GPU. A line's value is one element, or one for each lane."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from nkern.backends.cuda.bodies import VALUE, WARP, Rows
from nkern.backends.cuda.intrinsics import Emitter
from nkern.backends.llvm import scalar_ops
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.backends.passes import SAME, UNIT, inputs, needs, passes, steady, varying
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import COUNTER, GATHER, LOAD, STORE, SUM, Instruction, Reduction
from nkern.infer.ir.scalar import ScalarOp, check

Values = dict[int, list[Vec]]
_T = TypeVar("_T")

_COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": scalar_ops.maximum,
    "min": scalar_ops.minimum,
}


class _Place(NamedTuple):
    """Each operand's address. A thread that is not `active` has a valid place too, so that it needs no branch."""

    addresses: list[Vec]
    lanes: int
    active: Vec


class Writer:
    """Writes a body that `blocks` blocks of `threads` run, of which this is number `block`."""

    def __init__(
        self, e: Emitter, body: Rows, parameters: Iterator[Vec], block: Vec, blocks: Vec, threads: int
    ) -> None:
        self.e = e
        self.body = body
        self.program = body.program
        self.block = block
        self.blocks = blocks
        self.threads = threads
        self.extents = [next(parameters) for _ in range(body.axes)]
        self.origins: list[Vec] = []
        self.strides: list[list[Int]] = []
        # The axis of the lanes.
        self.along = body.axes - 2 if body.schedule == "column" else body.axes - 1
        sizes = {line.operand: line.dtype.itemsize for line in self.program}
        for index, access in enumerate(body.access):
            self.origins.append(next(parameters))
            self.strides.append([0 if access == VALUE else next(parameters) for _ in range(body.axes)])
            if access in (UNIT, SAME):
                self.strides[-1][self.along] = sizes[index] if access == UNIT else 0

    def write(self) -> None:
        {"flat": self._flat, "row": self._rows, "column": self._columns}[self.body.schedule]()

    def _count(self) -> Vec:
        return math.prod(self.extents[: self.along], start=self.e.int(1))

    def _row(self, item: Vec) -> list[Vec]:
        """Return the addresses at a position among the axes before the lanes'."""
        addresses = self.origins
        for axis in reversed(range(self.along)):
            rest = _quotient(item, self.extents[axis]) if axis else self.e.int(0)
            addresses = self._moved(addresses, axis, item - rest * self.extents[axis])
            item = rest
        return addresses

    def _moved(self, addresses: Sequence[Vec], axis: int, position: Vec) -> list[Vec]:
        return [x + position * strides[axis] for x, strides in zip(addresses, self.strides, strict=True)]

    def _pieces(self, first: Vec, step: Vec, width: int) -> Iterator[tuple[list[Vec], Vec]]:
        """Loop over pieces of the lanes' axis, in every row. Give the row's addresses, and where the piece begins."""
        across = _quotient(self.extents[self.along] + (width - 1), self.e.int(width))
        with self.e.range(first, self._count() * across, step) as item:
            row = _quotient(item, across) if self.along else self.e.int(0)
            yield self._row(row), (item - row * across) * width

    def _flat(self) -> None:
        e, lanes = self.e, self.body.lanes
        stores = passes(self.program)[-1]
        true = e.constant(True, dtypes.bool_)
        for row, start in self._pieces(self.block * self.threads + e.thread, self.blocks * self.threads, lanes):
            is_whole = start + lanes <= self.extents[-1]
            with e.when(is_whole):
                self._evaluate(stores, {}, _Place(self._moved(row, self.along, start), lanes, true))
            if lanes > 1:
                with e.when(~is_whole), e.range(start, self.extents[-1]) as column:
                    self._evaluate(stores, {}, _Place(self._moved(row, self.along, column), 1, true))

    def _rows(self) -> None:
        e, group = self.e, self.body.group
        groups = self.threads // group
        member = e.thread & (group - 1)
        first = self.block * groups + (e.thread >> (group.bit_length() - 1) if groups > 1 else 0)
        with e.range(first, self._count(), self.blocks * groups) as row:
            place = _Place(self._row(row), self.body.lanes, e.constant(True, dtypes.bool_))
            self._reduce(place, member, self.body.lanes)

    def _columns(self) -> None:
        e, lanes = self.e, self.body.lanes
        for row, start in self._pieces(self.block, self.blocks, WARP * lanes):
            column = start + (e.thread & (WARP - 1)) * lanes
            active = column < self.extents[self.along]
            place = _Place(self._moved(row, self.along, select(active, column, 0)), lanes, active)
            self._reduce(place, e.thread >> 5, 1)

    def _reduce(self, row: _Place, member: Vec, span: int) -> None:
        """Make the passes of one `member` of a group, which takes `span` positions of the last axis at a time."""
        e, body, program = self.e, self.body, self.program
        length = self.extents[-1]
        fixed = steady(program, varying(program, body.moving))
        # The values that are the same all along the row, and those that stay in registers from pass to pass.
        uniform = Values()
        resident = [Values() for _ in range(body.depth)]

        def sweep(wanted: list[int], start: Int) -> list[tuple[Values, Vec]]:
            """Evaluate lines at the member's next positions. Return their values, and whether each is in the row."""
            found = []
            for at, known in enumerate(resident):
                position = (member + at * body.group) * span + start
                inside = e.constant(True, dtypes.bool_) if at < body.full else position < length
                values = known if body.is_resident else Values()
                values.update(uniform)
                addresses = self._moved(row.addresses, body.axes - 1, select(inside, position, 0))
                found.append((values, inside, _Place(addresses, row.lanes, row.active & inside)))
            # Every load comes before any store, so that they can be in flight together, unless registers are short.
            stages = [wanted] if body.depth * span > WARP else [self._before_stores(wanted), wanted]
            for lines in stages:
                for values, _, place in found:
                    self._evaluate(lines, values, place)
            return [(values, inside) for values, inside, _ in found]

        for lines in passes(program):
            wanted = inputs(program, lines)
            once = [index for index in needs(program, wanted, fixed) if index in fixed]
            self._evaluate(once, uniform, row._replace(active=row.active & member.equals(0)))
            reductions = [index for index in lines if isinstance(program[index].op, Reduction)]
            states = {index: _Running(e, program[index], row.lanes // span) for index in reductions}
            if not states and fixed.issuperset(lines):
                return
            for start in [0] if body.is_resident else _looped(e, length, body.group * body.depth * span):
                found = sweep(wanted, start)
                for index, running in states.items():
                    (argument,) = program[index].arguments
                    pieces = [(_widened(values[argument], row.lanes), inside) for values, inside in found]
                    running.take(pieces, not body.is_resident)
            for index, running in states.items():
                uniform[index] = [self._pooled(x, running) for x in running.results()]

    def _before_stores(self, lines: Sequence[int]) -> list[int]:
        """Return the lines, with what a store writes in place of that store."""
        return [self.program[index].arguments[0] if self.program[index].op is STORE else index for index in lines]

    def _pooled(self, x: Vec, running: "_Running") -> Vec:
        """Combine the members' results, and give every member the same."""
        e = self.e
        warps = self.threads // WARP
        lane = e.thread & (WARP - 1)
        if self.body.schedule == "column":
            e.share(e.thread, x, self.threads)
            e.barrier()
            x = _tree(running.combine, [e.shared(lane + warp * WARP, x.dtype, self.threads) for warp in range(warps)])
            e.barrier()
            return x
        x = self._butterfly(x, running, WARP)
        if self.body.group > WARP:
            with e.when(lane.equals(0)):
                e.share(e.thread >> 5, x, WARP)
            e.barrier()
            x = self._butterfly(e.shared(lane & (warps - 1), x.dtype, WARP), running, warps)
            e.barrier()
        return x

    def _butterfly(self, x: Vec, running: "_Running", count: int) -> Vec:
        for power in range(count.bit_length() - 1):
            x = running.combine(x, self.e.swapped(x, 1 << power))
        return x

    def _evaluate(self, lines: Iterable[int], values: Values, place: _Place) -> None:
        for index in needs(self.program, lines, values):
            if index in values:
                continue
            line = self.program[index]
            arguments = [values[argument] for argument in line.arguments]
            if isinstance(line.op, ScalarOp) and line.operand is None:
                results = (scalar_ops.apply(self.e, line.op, list(each)) for each in _by_lane(arguments))
                values[index] = [self.e.rounded(x, line.dtype) for x in results]
            else:
                values[index] = self._access(line, arguments, place)

    def _access(self, line: Instruction, arguments: Sequence[list[Vec]], place: _Place) -> list[Vec]:
        """Write a line that has an operand."""
        assert line.operand is not None
        e = self.e
        access = self.body.access[line.operand]
        address = place.addresses[line.operand]
        if access == VALUE:
            return [e.decoded(address, line.dtype)]
        stride = self.strides[line.operand][self.along]
        addresses = [address + stride * lane for lane in range(1 if access == SAME else place.lanes)]

        def load(offsets: list[Int]) -> list[Vec]:
            if access == UNIT and len(offsets) == 1:
                return e.load(address + offsets[0], line.dtype, place.lanes)
            lanes = max(len(addresses), len(offsets))
            pairs = zip(_widened(addresses, lanes), _widened(offsets, lanes), strict=True)
            return [e.load(at + offset, line.dtype)[0] for at, offset in pairs]

        if line.op is COUNTER:
            return addresses
        if line.op is LOAD:
            return load([0])
        if line.op is GATHER:
            positions, (extent,), (step,) = arguments
            inside = [(x >= 0) & (x < extent) for x in positions]
            found = load([select(is_inside, x, 0) * step for x, is_inside in zip(positions, inside, strict=True)])
            blank = dtypes.identity("sum", line.dtype)
            return [select(is_inside, x, blank) for is_inside, x in _by_lane([inside, found])]
        if line.op is check:
            for valid, x in _by_lane(arguments):
                with e.when(place.active & ~valid):
                    e.store(address, [e.int(1)], dtypes.int64)
                    e.store(address + 8, [x.to(dtypes.int64)], dtypes.int64)
            return arguments[1]
        values = _widened(arguments[0], place.lanes)
        with e.when(place.active):
            if access == UNIT:
                e.store(address, values, line.dtype)
            else:
                for at, x in zip(addresses, values, strict=False):
                    e.store(at, [x], line.dtype)
        return values


class _Running:
    """One thread's part of a reduction, in `count` lanes. A long float sum keeps what each addition lost."""

    def __init__(self, e: Emitter, line: Instruction, count: int) -> None:
        self.combine = _COMBINE[line.op.name]
        self._is_float_sum = line.op is SUM and line.dtype.kind == "f"
        self._empty = e.constant(0 if line.op is SUM else dtypes.identity(line.op.name, line.dtype), line.dtype)
        self._totals = [Variable(self._empty) for _ in range(count)]
        self._lost = [Variable(self._empty) for _ in range(count)]

    def take(self, pieces: Sequence[tuple[list[Vec], Vec]], is_long: bool) -> None:
        """Take in some lanes of values, each with whether it lies inside the row."""
        count = len(self._totals)
        for lane, (total, lost) in enumerate(zip(self._totals, self._lost, strict=True)):
            own = [select(inside, _tree(self.combine, x[lane::count]), self._empty) for x, inside in pieces]
            before = total.value
            part = _tree(self.combine, own)
            after = self.combine(before, part)
            total.value = after
            if is_long and self._is_float_sum:
                taken = after - before
                lost.value += (before - (after - taken)) + (part - taken)

    def results(self) -> list[Vec]:
        pairs = [(total.value, lost.value) for total, lost in zip(self._totals, self._lost, strict=True)]
        return [select(abs(x) < math.inf, x + lost, x) if self._is_float_sum else x for x, lost in pairs]


def _looped(e: Emitter, stop: Vec, step: int) -> Iterator[Vec]:
    with e.range(0, stop, step) as start:
        yield start


def _quotient(a: Vec, b: Vec) -> Vec:
    return (a.viewed(dtypes.uint64) // b.viewed(dtypes.uint64)).viewed(dtypes.int64)


def _widened(values: list[_T], lanes: int) -> list[_T]:
    return values * (lanes // len(values))


def _by_lane(arguments: Sequence[list[Vec]]) -> Iterator[tuple[Vec, ...]]:
    lanes = max(map(len, arguments))
    return zip(*(_widened(values, lanes) for values in arguments), strict=True)


def _tree(combine: Callable[[Vec, Vec], Vec], values: Sequence[Vec]) -> Vec:
    half = len(values) // 2
    return combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]
