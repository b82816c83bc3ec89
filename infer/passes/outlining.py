"""Makes loops of the ops that lie between a micro-batch's entry and its exits.

Exits that do not depend on each other share a loop, so one loop gives a loss and its gradient. One that a later exit
needs, such as a count that the loss is divided by, gets an earlier loop, which computes only what leads to it.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence

from nkern.infer.errors import TracingError
from nkern.infer.ir import regions
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.phases import Parts
from nkern.infer.ir.regions import live_values
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, same_layout
from nkern.infer.primitives import loops
from nkern.infer.primitives.batches import JoinParts, SumParts, TakePart, parts_left, varying
from nkern.infer.primitives.loops import Parameter
from nkern.infer.primitives.movement import Slice, accumulated


def outline(values: list[Value], outputs: list[Value]) -> tuple[list[Value], list[Value]]:
    """Return the values with loops in place of micro-batches, and what stands for each output."""
    marked = [x for x in values if isinstance(x.op, (Parameter, TakePart, SumParts, JoinParts))]
    if not marked:
        return values, outputs
    escaped = regions.dependents(values, [x for x in marked if isinstance(x.op, Parameter)]) | varying(values)
    _refuse_escapes(outputs, escaped)
    for loop in dict.fromkeys(parts.loop for x in marked for parts in parts_left(x)):
        while exits := _earliest_exits(values, loop):
            values, outputs = _Outliner(values, exits).applied(outputs)
    return values, outputs


def _refuse_escapes(read: Sequence[Value], inside: set[Value]) -> None:
    for value in read:
        if value in inside:
            raise TracingError(
                f"{value.label} at {value.line} gives a tensor that belongs to one step of a loop, one example of "
                "nk.vmap or one micro-batch, and that is used outside it.",
                "Return it from the function that makes it.",
            )


def _earliest_exits(values: Sequence[Value], loop: int) -> list[Value]:
    """Return the exits of a loop that the longest chain of its other exits waits for."""
    exits = {x: None for x in values if any(parts.loop == loop for parts in parts_left(x))}
    waiting = dict.fromkeys(values, 0)
    for value in reversed(values if exits else ()):
        depth = waiting[value] + (value in exits)
        for x in value.inputs:
            waiting[x] = max(waiting[x], depth)
    longest = max(map(waiting.__getitem__, exits), default=0)
    return [x for x in exits if waiting[x] == longest]


class _Outliner:
    """Makes one loop that gives some exits. Their sums are its carries."""

    def __init__(self, values: Sequence[Value], exits: Sequence[Value]) -> None:
        self._values = values
        self._positions: dict[Value, tuple[int, ...]] = {x: (at,) for at, x in enumerate(values)}
        self._graph = Graph()
        self._sums = [x for x in exits if isinstance(x.op, SumParts)]
        self._joins = [x for x in exits if isinstance(x.op, JoinParts)]
        # For each kind of part, the operand that it gives each exit.
        self._terms: dict[Parts, dict[Value, Value]] = {}
        for value in exits:
            for parts, x in zip(parts_left(value), value.inputs, strict=True):
                self._terms.setdefault(parts, {})[value] = x
        self._kinds = sorted(self._terms, key=lambda parts: parts.start)
        self._varying = {parts: varying(values, parts) for parts in self._kinds}
        self._stages = _stages(self._varying[self._kinds[0]])
        self._peels = self._should_peel()

    def _should_peel(self) -> bool:
        """Return whether to leave the last part after the loop, so that it overlaps the all-reduces of the sums."""
        last = self._kinds[-1]
        others = [x for x in self._values if any(parts.loop == last.loop for parts in parts_left(x))]
        is_last_loop = len(others) == len(self._sums)
        is_pending = any(x.spec.pending and x.placement.size > 1 and x.nbytes > SMALL for x in self._sums)
        return is_last_loop and is_pending and not self._stages and last.stop - self._kinds[0].start > 1

    def applied(self, outputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Return the graph's new values and outputs."""
        made, results = self._loop()
        stand_ins = dict(zip([*self._sums, *self._joins], results, strict=True))
        end = max(self._positions[x][0] for x in stand_ins) + 1
        peeled = self._varying[self._kinds[-1]] if self._peels else set()
        later = regions.dependents(self._values[:end], [*stand_ins, *peeled])
        ordered = [x for x in self._values[:end] if x not in later]
        ordered += made
        added = self._last_part(stand_ins, peeled) if self._peels else {}
        for value in self._values[:end]:
            if value in later:
                ordered += [value, *added.get(value, ())]
        ordered += self._values[end:]
        values = _rewired(ordered, stand_ins)
        outputs = [stand_ins.get(x, x) for x in outputs]
        return live_values(values, outputs), outputs

    def _last_part(self, stand_ins: dict[Value, Value], peeled: set[Value]) -> dict[Value, list[Value]]:
        """Make the ops that were traced those of the last part. Return the values to add after each of them."""
        parts = self._kinds[-1]
        added: dict[Value, list[Value]] = defaultdict(list)
        for value in peeled:
            if isinstance(value.op, TakePart):
                rows = value.rewired(value.inputs, value.signature)
                rows.op = Slice(value.op.window(value.inputs[0].spec, parts.stop - 1))
                stand_ins[value] = rows
                added[value].append(rows)
        for total, term in self._terms[parts].items():
            start = len(self._graph.values)
            stand_ins[total] = self._with_term(stand_ins[total], term)
            added[term if term in peeled else total] += self._graph.values[start:]
        return added

    def _loop(self) -> tuple[list[Value], list[Value]]:
        """Return the values that make up the loop, and its results."""
        graph, first = self._graph, self._kinds[0]
        insides = {parts: self._inside(parts) for parts in self._kinds}
        taken = {x: None for inside, _ in insides.values() for x in self._ordered(inside) if isinstance(x.op, TakePart)}
        sequences = list(dict.fromkeys((x.inputs[0], x.signature.inputs[0]) for x in taken))
        captured = list(dict.fromkeys(x for _, outer in insides.values() for x in outer))
        _refuse_escapes(captured, set[Value]().union(*self._varying.values()))
        bodies = [self._body(parts, insides[parts][0], sequences, captured) for parts in self._kinds]
        ranges = [range(parts.start, parts.stop) for parts in self._kinds]
        if self._peels:
            ranges[-1] = ranges[-1][:-1]
        start = len(graph.values)
        graph.begin("micro_batched", next(iter(taken), self._values[-1]).line)
        initial = [graph.full(x.spec.resolved(), 0) for x in self._sums]
        loop = loops.add_loop(
            graph,
            [body for body, iterations in zip(bodies, ranges, strict=True) if iterations],
            first.count,
            initial,
            sequences,
            [x.spec for x in self._joins],
            ranges=[(iterations.start, iterations.stop) for iterations in ranges if iterations],
            stages=self._stages,
        )
        results = [loops.result(loop, at) for at in range(len(self._sums) + len(self._joins))]
        return graph.values[start:], results

    def _inside(self, parts: Parts) -> tuple[set[Value], list[Value]]:
        """Return the values of a body, with the parts that it takes, and what else it reads."""
        own = self._varying[parts]
        return regions.enclosed(
            set(),
            list(self._terms[parts].values()),
            lambda x: x in own or regions.is_free(x),
            lambda x: () if isinstance(x.op, TakePart) else x.inputs,
        )

    def _body(
        self, parts: Parts, inside: set[Value], sequences: Sequence[tuple[Value, TensorSpec]], captured: Sequence[Value]
    ) -> Region:
        graph, terms = self._graph, self._terms[parts]
        taken = {(x.inputs[0], x.signature.inputs[0]): x for x in inside if isinstance(x.op, TakePart)}
        rows = [taken.get(pair) or graph.add(Parameter(_part_spec(parts, pair[1]))) for pair in sequences]
        totals = [graph.add(Parameter(x.spec)) for x in self._sums]
        start = len(graph.values)
        results = [self._with_term(total, terms.get(x)) for x, total in zip(self._sums, totals, strict=True)]
        results += [self._rows_of(x, parts) for x in self._joins]
        values = self._ordered({*inside.difference(rows), *graph.values[start:]})
        return Region((*totals, *rows, *captured), tuple(values), tuple(results))

    def _with_term(self, total: Value, term: Value | None) -> Value:
        """Add a term to a total as soon as it is made, so that it need not be kept."""
        if term is None:
            return total
        start = self._begin_after(term)
        laid_out = term if same_layout(term.spec, total.spec) else self._graph.box(term, total.spec)
        result = self._graph.box(accumulated(total, laid_out), total.spec)
        self._place_after(term, start)
        return result

    def _rows_of(self, join: Value, parts: Parts) -> Value:
        term = self._terms[parts].get(join)
        if term is None:
            start = self._begin_after(join)
            zeros = self._graph.full(_part_spec(parts, join.spec), 0)
            self._place_after(join, start)
            return zeros
        start = self._begin_after(term)
        result = self._graph.box(term, join.signature.inputs[0])
        self._place_after(term, start)
        return result

    def _begin_after(self, value: Value) -> int:
        self._graph.begin(value.label, value.line)
        return len(self._graph.values)

    def _place_after(self, value: Value, start: int) -> None:
        for at, new in enumerate(self._graph.values[start:], start):
            new.phase = value.phase
            self._positions[new] = (*self._positions[value], at)

    def _ordered(self, values: set[Value]) -> list[Value]:
        return sorted(values, key=self._positions.__getitem__)


def _stages(values: set[Value]) -> Sequence[Placement]:
    """Return the stages that a micro-batch passes through, if they are several."""
    runs = {x.phase.run for x in values}
    stages = max((run.stages for run in runs if run), key=len, default=[])
    return stages if len(stages) > 1 else ()


def _part_spec(parts: Parts, whole: TensorSpec) -> TensorSpec:
    return whole.cut_at([tuple(map(parts.rows, whole.cuts[0])), *[None] * (whole.ndim - 1)])


def _rewired(values: Sequence[Value], stand_ins: dict[Value, Value]) -> list[Value]:
    """Return the values that have no stand-in, made to read those of their operands. Each that changes then has one."""
    replaced = dict(stand_ins)
    copies: dict[Value, Value] = {}
    kept = []
    for value in values:
        if value in replaced:
            continue
        operands = [replaced.get(x, x) for x in value.inputs]
        inputs = tuple([copies.get(x, x) for x in operands])
        if any(map(operator.is_not, inputs, value.inputs)):
            copies[value] = value.rewired(inputs, value.signature)
        kept.append(copies.get(value, value))
    stand_ins.update(copies)
    stand_ins.update({old: copies.get(new, new) for old, new in replaced.items()})
    return kept
