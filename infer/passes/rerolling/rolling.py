"""Writes a graph again, with a loop in place of each stretch that repeats."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from nkern.infer.ir import numbers
from nkern.infer.ir.builtin import Constant
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.numbers import Number, Tape
from nkern.infer.ir.op import Op
from nkern.infer.ir.regions import live_values
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import is_recut, traffic
from nkern.infer.passes.rerolling.extents import Extents
from nkern.infer.passes.rerolling.joins import joins_as_updates
from nkern.infer.passes.rerolling.listing import Listing
from nkern.infer.passes.rerolling.repeats import FEWEST_ITERATIONS
from nkern.infer.passes.rerolling.stretches import Stretch, find_stretches, hides_its_start, takes_long
from nkern.infer.primitives import loops
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Update, Window

# What one op, or one of its operands, is in each iteration.
_Column = Sequence[Value]


def reroll(
    values: list[Value], outputs: list[Value], tape: Tape, strided: Collection[int], is_body: bool
) -> tuple[list[Value], list[Value]]:
    """Return the values and the outputs with their repeats rolled. `strided` are the inputs that are not row-major."""
    if not _can_roll(values):
        return values, outputs
    has_loop = is_body
    if _may_have_varying_extents(values):
        joined, results = joins_as_updates(values, outputs)
        listing = Listing(joined, results, ignores_extents=True)
        # Each row of a triangular nest would be a loop of its own, so short ones would add up.
        stretches = [x for x in find_stretches(listing, strided) if is_body or hides_its_start(listing, x)]
        if rolled := _rolled(listing, stretches, results, tape):
            values, outputs = rolled
            has_loop = True
    joined, results = joins_as_updates(values, outputs)
    listing = Listing(joined, results)
    stretches = find_stretches(listing, strided) if has_loop or takes_long(listing) else []
    return _rolled(listing, stretches, results, tape) or (values, outputs)


def _may_have_varying_extents(values: Sequence[Value]) -> bool:
    """Return whether some line reads or writes unsplit windows of many shapes."""
    windows = {(x.line, x.spec) for x in values if type(x.op) is Slice}
    windows |= {(x.line, x.inputs[1].spec) for x in values if type(x.op) is Update}
    counts = Counter(line for line, spec in windows if spec.is_replicated_on_host)
    return max(counts.values(), default=0) >= FEWEST_ITERATIONS


def _rolled(
    listing: Listing, stretches: Sequence[Stretch], results: Sequence[Value], tape: Tape
) -> tuple[list[Value], list[Value]] | None:
    """Return the new values and outputs, unless none of the stretches can be rolled."""
    outer = _Outer(listing, tape)
    body = _VaryingBody if listing.ignores_extents else _Body
    done = 0
    has_rolled = False
    with tape.reopened():
        for stretch in stretches:
            outer.keep(listing.ops[done : stretch.start])
            try:
                body(outer, stretch).add_loop()
                done = stretch.stop
                has_rolled = True
            except _IrregularError:
                done = stretch.start
    if not has_rolled:
        return None
    outer.keep(listing.ops[done:])
    outputs = list(map(outer.value, results))
    return live_values(outer.graph.values, outputs), outputs


def _can_roll(values: Sequence[Value]) -> bool:
    """A GPU replays unrolled steps as one graph. Several placements, as in a pipeline, rely on the order of the ops."""
    placement, *others = {x.spec.placement for x in values}
    return not others and placement.device == "cpu"


def _add(graph: Graph, like: Value, op: Op, inputs: Sequence[Value], signature: OpSignature) -> Value:
    """Add an op whose layouts are already chosen, with another value's label and line."""
    value = like.rewired(tuple(inputs), signature)
    value.op = op
    value.graph = graph
    graph.values.append(value)
    return value


def _row(graph: Graph, like: Value, stack: Value, start: int, number: int | None) -> Value:
    """Add the row of a stack that stands for the value `like`."""
    window = ((start, 1, 1, number), *((0, 1, extent, None) for extent in like.shape))
    thin = loops.stack_spec(like.spec, 1)
    row = _add(graph, like, Slice(window), [stack], OpSignature((stack.spec,), thin))
    row.output = 0
    return _add(graph, row, Reshape(like.shape), [row], OpSignature((thin,), like.spec))


class _Outer:
    """The new graph, outside its loops.

    Attributes:
        copies: what stands for each value that has been written.
        rows: for each value that a loop stacks, the stack and its row there.
    """

    def __init__(self, listing: Listing, tape: Tape) -> None:
        self.listing = listing
        self.graph = Graph(tape)
        self.graph.values += listing.inputs
        self.copies = {x: x for x in listing.inputs}
        self.rows: dict[Value, tuple[Value, int]] = {}

    def keep(self, ops: Sequence[Value]) -> None:
        """Write some ops that are in no loop."""
        for x in ops:
            self.value(x)

    def value(self, x: Value) -> Value:
        """Return what stands for a value, having written it and its views if need be."""
        if x in self.copies:
            return self.copies[x]
        if x in self.rows:
            copy = _row(self.graph, x, *self.rows[x], None)
        else:
            copy = _add(self.graph, x, x.op, list(map(self.value, x.inputs)), x.signature)
        self.copies[x] = copy
        return copy

    def stacked(self, column: _Column) -> Value:
        """Return one tensor that holds some scalars."""
        spec = column[0].spec
        thin = loops.stack_spec(spec, 1)
        widening = OpSignature((spec,), thin)
        parts = [_add(self.graph, x, Reshape((1,)), [self.value(x)], widening) for x in column]
        for part in parts:
            part.output = 0
        signature = OpSignature((thin,) * len(parts), loops.stack_spec(spec, len(parts)))
        return _add(self.graph, parts[0], Concat(0), parts, signature)


class _Body:
    """The body of one loop. It is a copy of the first iteration, in which what varies is made from the counter."""

    def __init__(self, outer: _Outer, stretch: Stretch) -> None:
        self._outer = outer
        self._listing = outer.listing
        self._stretch = stretch
        self._graph = Graph(outer.graph.tape)
        self._parameters = Graph(outer.graph.tape)
        self._counter = outer.graph.tape.counter()
        self._copies: dict[Value, Value] = {}
        self._views: dict[tuple[int, ...], Value] = {}
        self._numbers: dict[tuple[int, ...], Number] = {}
        # Each carry's parameter, by the position of its first value.
        self._carries: dict[int, Value] = {}
        # The dictionary serves as an ordered set.
        self._captured: dict[Value, None] = {}

    def add_loop(self) -> None:
        """Add the loop to the outer graph, where its results stand for the values that are read later."""
        outer, ops = self._outer, self._listing.ops
        start, period, trips, stacked = self._stretch
        stop = self._stretch.stop
        outer.graph.begin("loop", ops[start].line)
        for slot in range(period):
            self._add_op(ops[start + slot : stop : period])

        carried = [ops[at + period] for at in self._carries]
        rows = [ops[start + slot] for slot in stacked]
        results = tuple(self._copies[x] for x in (*carried, *rows))
        extents = self._varying_extents(results)
        body = Region((*self._carries.values(), *self._captured), tuple(self._graph.values), results)
        initial = [outer.value(ops[at]) for at in self._carries]
        stacks = [loops.stack_spec(x.spec, trips) for x in rows]
        counter = self._counter.index
        loop = loops.add_loop(outer.graph, [body], trips, initial, [], stacks, ranges=[(0, trips)], counter=counter)
        loop.op = replace(cast(loops.Loop, loop.op), extents=extents)
        loop.phase = ops[start].phase

        for index, at in enumerate(self._carries):
            outer.copies[ops[at + trips * period]] = loops.result(loop, index)
        for index, slot in enumerate(stacked, len(carried)):
            stack = loops.result(loop, index)
            outer.rows.update({x: (stack, row) for row, x in enumerate(ops[start + slot : stop : period])})

    def _add_op(self, column: _Column) -> None:
        first = column[0]
        self._graph.begin(first.label, first.line)
        inputs = []
        for index, needed in enumerate(first.signature.inputs):
            operands = [x.inputs[index] for x in column]
            hoisted = self._hoisted(first, operands, needed)
            inputs.append(self._operand(operands) if hoisted is None else hoisted)
        self._copies[first] = self._written(column, self._op(column), inputs)

    def _written(self, column: _Column, op: Op, inputs: Sequence[Value]) -> Value:
        """Add the op that stands for a column."""
        return _add(self._graph, column[0], op, inputs, column[0].signature)

    def _varying_extents(self, results: Sequence[Value]) -> loops.VaryingExtents:
        """Return those of the finished body."""
        return ()

    def _hoisted(self, reader: Value, column: _Column, needed: TensorSpec) -> Value | None:
        """Return an operand that is the same at each iteration, laid out before the loop, if it has to be moved."""
        x = column[0]
        if needed is x.spec or is_recut(x.spec, needed) or not traffic(x.spec, needed) or not _is_invariant(column):
            return None
        moved = self._outer.graph.box(self._outer.value(x), needed)
        moved.label, moved.line, moved.phase = reader.label, reader.line, reader.phase
        return self._capture(moved)

    def _operand(self, column: _Column, is_shifted: bool = False) -> Value:
        """Return what gives each iteration its own of some values. A shifted one has to lie in memory."""
        first = column[0]
        if first not in self._listing.bases:
            return self._listed(column)
        if is_shifted and not first.op.is_view and _is_invariant(column):
            return self._capture(self._outer.value(first))
        key = tuple(map(id, column))
        if key not in self._views:
            self._views[key] = self._view(column, is_shifted)
        return self._views[key]

    def _view(self, column: _Column, is_shifted: bool) -> Value:
        first = column[0]
        if isinstance(first.op, Constant) and not _is_invariant(column):
            return self._graph.full(first.spec, self._looked_up(tuple(x.constant for x in column)))
        op = self._op(column)
        is_shifted = is_shifted or op is not first.op
        inputs = [self._operand([x.inputs[0] for x in column], is_shifted)] if first.inputs else []
        return self._written(column, op, inputs)

    def _listed(self, column: _Column) -> Value:
        """Return an op of this iteration, a carry, something captured, or a row of that."""
        first = column[0]
        if _is_invariant(column):
            return self._capture(self._outer.value(first))
        if first in self._copies:
            return self._copies[first]
        positions = self._listing.positions
        if positions[column[1]] >= self._stretch.start:
            if positions[first] not in self._carries:
                self._carries[positions[first]] = self._parameters.add(loops.Parameter(first.spec))
            return self._carries[positions[first]]
        key = tuple(map(id, column))
        if key not in self._views:
            self._views[key] = self._picked(column)
        return self._views[key]

    def _picked(self, column: _Column) -> Value:
        """Return each iteration's own of some values from before the loop."""
        places = [self._outer.rows[x] for x in column if x in self._outer.rows]
        if len(places) == len(column) and len({stack for stack, _ in places}) == 1:
            stack = places[0][0]
            start, number = self._position([row for _, row in places], None)
        else:
            stack = self._outer.stacked(column)
            start, number = 0, self._counter.index
        return _row(self._graph, column[0], self._capture(stack), start, number)

    def _capture(self, x: Value) -> Value:
        self._captured[x] = None
        return x

    def _op(self, column: _Column) -> Op:
        """Return the op of a column, with a run-time number for each position that varies."""
        op = column[0].op
        if not isinstance(op, Slice | Update):
            return op
        windows: list[Window] = [x.op.window for x in column]  # type: ignore[attr-defined]
        if windows.count(op.window) == len(windows):
            return op
        window = []
        for axis, (_, step, extent, shift) in enumerate(op.window):
            start, number = self._position([each[axis][0] for each in windows], shift)
            window.append((start, step, extent, number))
        return replace(op, window=tuple(window), keeps_cuts=True)

    def _position(self, starts: Sequence[int], shift: int | None) -> tuple[int, int | None]:
        """Return a start, and the number to add to it at each iteration. That includes any `shift` that all have."""
        least = min(starts)
        offsets = tuple(start - least for start in starts)
        if not any(offsets):
            return least, shift
        if offsets not in self._numbers:
            self._numbers[offsets] = self._offset(offsets)
        number = self._numbers[offsets]
        if shift is not None:
            number = number.tape.apply(operator.add, number, Number(number.tape, shift, 0))
        return least, number.index

    def _offset(self, offsets: tuple[int, ...]) -> Number:
        first, stride = offsets[0], offsets[1] - offsets[0]
        if not stride or offsets != tuple(range(first, first + stride * len(offsets), stride)):
            return self._looked_up(offsets)
        scaled = self._counter if stride == 1 else self._counter * stride
        return scaled + first if first else scaled

    def _looked_up(self, table: tuple[object, ...]) -> Number:
        return self._counter.tape.apply(numbers.looked_up, table, self._counter)


class _IrregularError(Exception):
    """One plan could not serve all the iterations of a stretch, which stays unrolled."""


class _VaryingBody(_Body):
    """A body whose extents may vary too, except in what it is handed and what it hands on."""

    def __init__(self, outer: _Outer, stretch: Stretch) -> None:
        super().__init__(outer, stretch)
        self._extents = Extents(outer.listing, outer.listing.ops[stretch.start : stretch.start + stretch.period])

    def _written(self, column: _Column, op: Op, inputs: Sequence[Value]) -> Value:
        written = self._extents.written(column, op, inputs)
        if written is None:
            raise _IrregularError
        op, signature = written
        return _add(self._graph, column[0], op, inputs, signature)

    def _varying_extents(self, results: Sequence[Value]) -> loops.VaryingExtents:
        # A loop with none is left to the search for exact repeats, which takes any op and any layout.
        if not self._extents.varying or any(map(self._extents.varies, results)):
            raise _IrregularError
        return self._extents.varying

    def _view(self, column: _Column, is_shifted: bool) -> Value:
        first = column[0]
        if not isinstance(first.op, Constant):
            return super()._view(column, is_shifted)
        table = tuple(x.constant for x in column)
        # The text tells 0.0 from -0.0.
        if len(set(map(repr, table))) == 1:
            return self._written(column, first.op, [])
        return self._graph.full(self._extents.spec(column), self._looked_up(table))

    def _listed(self, column: _Column) -> Value:
        x = super()._listed(column)
        if x.shape != self._extents.spec(column).shape:
            raise _IrregularError
        return x

    def _picked(self, column: _Column) -> Value:
        # The loop that was to stack these may have stayed unrolled.
        if column[0].shape and not all(x in self._outer.rows for x in column):
            raise _IrregularError
        return super()._picked(column)

    def _op(self, column: _Column) -> Op:
        op = super()._op(column)
        if not isinstance(op, Slice | Update):
            return op
        windows: list[Window] = [x.op.window for x in column]  # type: ignore[attr-defined]
        window = []
        for axis, (start, step, extent, number) in enumerate(op.window):
            stand_in = self._extents.stand_in(tuple([each[axis][2] for each in windows]))
            if stand_in != extent and number is None:
                # The prime may reach past the axis, which only a window at a run-time position is allowed to.
                number = self._zero.index
            window.append((start, step, stand_in, number))
        return op if tuple(window) == op.window else replace(op, window=tuple(window), keeps_cuts=True)

    @functools.cached_property
    def _zero(self) -> Number:
        return self._counter.tape.apply(operator.mul, self._counter, 0)


def _is_invariant(column: _Column) -> bool:
    first = column[0]
    return column[1] is first and all(x is first for x in column)
