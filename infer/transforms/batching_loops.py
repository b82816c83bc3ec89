"""Runs a loop or a choice on all of `vmap`'s examples at once.

Where the examples agree on the way to go, the loop stays as it is, with a batched body. Where they may not, it goes
every way that some example takes, and each example keeps only the results of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nkern.infer.ir.graph import Region, Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.loops import Cond, Loop, Parameter, Range, While
from nkern.infer.primitives.reduction import Reduce
from nkern.infer.transforms.loops import Carry, Scanned, add_cond, add_range, add_scan, add_while, scanned
from nkern.infer.transforms.mapped_axis import Mapped, MappedAxis, lined_up, reshaped, swapped

# Adds a copy of a region on some arguments, and returns its results.
Replay = Callable[[MappedAxis, Region, Sequence[Mapped]], list[Mapped]]


def batched_loop(axis: MappedAxis, loop: Value, operands: Sequence[Mapped], replay: Replay) -> list[Mapped]:
    """Return what stands for each result of any kind of loop, given what stands for each of its operands."""
    assert isinstance(loop.op, Loop)
    batcher = _LoopBatcher(axis, loop, loop.op, operands, replay)
    match loop.op:
        case Cond():
            return batcher.selected() if operands[-1].is_batched else batcher.cond()
        case Range():
            return batcher.masked_range() if operands[-2].is_batched or operands[-1].is_batched else batcher.range()
        case While():
            return batcher.while_loop()
    return batcher.scan()


class _LoopBatcher:
    """Batches one loop."""

    def __init__(self, axis: MappedAxis, loop: Value, op: Loop, operands: Sequence[Mapped], replay: Replay) -> None:
        self._axis = axis
        self._graph = loop.graph
        self._op = op
        self._bodies = loop.regions
        self._operands = operands
        self._replay = replay

    def scan(self) -> list[Mapped]:
        op = self._op
        positions = range(op.carries, op.carries + op.sequences)
        sequences = list(map(self._sequence, positions))
        rows = [Mapped(x.parameter, self._operands[at].is_batched) for at, x in zip(positions, sequences, strict=True)]
        carries, are_batched, outputs = self._settled(rows)
        stacks = [x.value for x in outputs]
        last, stacked = add_scan(self._graph, op.count, op.reverse, carries, sequences, stacks, op.counter)
        # The steps are stacked along the first axis, where the examples belong.
        stacked = [swapped(x) if row.is_batched else x for x, row in zip(stacked, outputs, strict=True)]
        return list(map(Mapped, [*last, *stacked], [*are_batched, *(row.is_batched for row in outputs)]))

    def range(self) -> list[Mapped]:
        lower, upper = (x.value for x in self._operands[-2:])
        carries, are_batched, _ = self._settled([])
        return list(map(Mapped, add_range(self._graph, lower, upper, carries, self._op.counter), are_batched))

    def masked_range(self) -> list[Mapped]:
        """The counter goes from the least lower bound to the greatest upper one, of the examples that take a step."""
        axis, graph = self._axis, self._graph
        lower, upper = map(axis.batched, self._operands[-2:])
        upper = lined_up(upper, lower)
        has_steps = axis.among_active(lower < upper)
        limits = np.iinfo(np.int64)
        stop = _reduced("max", where(has_steps, upper, limits.min))
        start = scalar_ops.minimum(_reduced("min", where(has_steps, lower, limits.max)), stop)
        counter = graph.add(Parameter(start.spec.resolved()))
        carries, _ = self._masked(has_steps & (lower <= counter) & (counter < upper), 0)
        last = add_range(graph, start, stop, [*carries, Carry(start, counter, counter + 1)], self._op.counter)
        return [Mapped(x, True) for x in last[:-1]]

    def while_loop(self) -> list[Mapped]:
        axis, graph = self._axis, self._graph
        if axis.active is None and not self._operands[0].is_batched:
            carries, are_batched, _ = self._settled([])
            if not are_batched[0]:
                return list(map(Mapped, add_while(graph, carries), are_batched))
        at_start = axis.among_active(axis.batched(self._operands[0]))
        active = graph.add(Parameter(axis.stacked(self._op.needs[0])))
        carries, (goes_on,) = self._masked(active, 1)
        still_active = active & axis.batched(goes_on)
        any_at_start = _reduced("max", at_start)
        flag = Carry(any_at_start, graph.add(Parameter(any_at_start.spec.resolved())), _reduced("max", still_active))
        _, *last = add_while(graph, [flag, Carry(at_start, active, still_active), *carries])
        return [Mapped(x, True) for x in last]

    def cond(self) -> list[Mapped]:
        first = len(self._graph.values)
        branches = [self._replay(self._axis, body, self._operands) for body in self._bodies]
        are_batched = [a.is_batched or b.is_batched for a, b in zip(*branches, strict=True)]
        if_false, if_true = (list(map(self._as, results, are_batched)) for results in branches)
        results = add_cond(self._graph, self._operands[-1].value, first, if_false, if_true)
        return list(map(Mapped, results, are_batched))

    def selected(self) -> list[Mapped]:
        """Both branches run on all the examples, so ranks that split those need not agree on anything."""
        predicate = self._operands[-1].value
        branches = []
        for body, is_taken in zip(self._bodies, (~predicate, predicate), strict=True):
            axis = replace(self._axis, active=self._axis.among_active(is_taken))
            arguments = [Mapped(axis.guarded(x.value), True) if x.is_batched else x for x in self._operands]
            branches.append(map(axis.batched, self._replay(axis, body, arguments)))
        return [Mapped(where(lined_up(predicate, a), b, a), True) for a, b in zip(*branches, strict=True)]

    def _as(self, x: Mapped, is_batched: bool) -> Value:
        return self._axis.batched(x) if is_batched else x.value

    def _sequence(self, at: int) -> Scanned:
        x = self._operands[at]
        if x.is_batched:
            return scanned(swapped(self._graph.box(x.value, self._axis.stacked(self._op.needs[at]))))
        return Scanned(x.value, self._op.needs[at], self._graph.add(Parameter(self._bodies[0].parameters[at].spec)))

    def _settled(self, rows: Sequence[Mapped]) -> tuple[list[Carry], list[bool], list[Mapped]]:
        """Return the carries, whether each is batched, and a step's other results.

        A carry is batched if it starts so or comes back so, which may in turn make another come back so.
        """
        axis, count = self._axis, self._op.carries
        initial = self._operands[:count]
        are_batched = [x.is_batched for x in initial]
        while True:
            specs = [axis.stacked(x) if own else x for x, own in zip(self._op.needs, are_batched, strict=False)]
            parameters = [self._graph.add(Parameter(spec)) for spec in specs]
            arguments = [*map(Mapped, parameters, are_batched), *rows, *self._operands[count + len(rows) :]]
            results = self._replay(axis, self._bodies[0], arguments)
            widened = [own or x.is_batched for own, x in zip(are_batched, results, strict=False)]
            if widened == are_batched:
                break
            are_batched = widened
        first, following = (map(self._as, each, are_batched) for each in (initial, results))
        return list(map(Carry, first, parameters, following)), are_batched, results[count:]

    def _masked(self, active: Value, skipped: int) -> tuple[list[Carry], list[Mapped]]:
        """Return the carries of a step that only active examples take. Of the first `skipped`, return the results."""
        axis, count = replace(self._axis, active=active), self._op.carries
        parameters = [self._graph.add(Parameter(axis.stacked(spec.resolved()))) for spec in self._op.needs[:count]]
        arguments = [*(Mapped(x, True) for x in parameters), *self._operands[count:]]
        results = self._replay(axis, self._bodies[0], arguments)
        carries = [
            Carry(self._axis.batched(initial), x, where(axis.is_active(x), axis.batched(following), x))
            for initial, x, following in list(zip(self._operands, parameters, results, strict=False))[skipped:]
        ]
        return carries, results[:skipped]


def _reduced(kind: str, line: Value) -> Value:
    return reshaped(line.graph.add(Reduce(kind, (0,)), [line]), ())
