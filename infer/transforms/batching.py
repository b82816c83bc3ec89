"""Turns the ops that one example went through into ops on all the examples at once.

The example's values stay in the graph, where nothing reads them. A composite's or a user's gradient is still called on
those, and what it adds is batched in turn, so it need not know of `vmap`.
"""

import functools
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence

from nkern.infer.errors import UnsupportedError
from nkern.infer.ir import regions
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Derivative, Region, Value
from nkern.infer.primitives.batches import JoinParts, SumParts, TakePart
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.loops import Loop, Parameter, Result
from nkern.infer.transforms.backward import ancestry
from nkern.infer.transforms.batching_loops import batched_loop
from nkern.infer.transforms.batching_rules import batched_op, can_fail
from nkern.infer.transforms.mapped_axis import Mapped, MappedAxis

# What stands for a loop is what stands for each of its results.
_Known = ChainMap[Value, Mapped | list[Mapped]]


def batched(axis: MappedAxis, sources: Mapping[Value, Value], results: Sequence[Value]) -> list[Mapped]:
    """Return what stands for some results, given all the examples of each value that they were made from."""
    known = _Known({example: Mapped(whole, True) for example, whole in sources.items()})
    return _Batcher(axis, known, min(x.number for x in sources)).results(results)


class _Batcher:
    """Batches values as they are asked for. None before number `first` depends on an example."""

    def __init__(self, axis: MappedAxis, known: _Known, first: int) -> None:
        self._axis = axis
        self._known = known
        self._first = first

    def results(self, results: Sequence[Value]) -> list[Mapped]:
        """Return what stands for some values."""

        def unknown_reads(value: Value) -> Sequence[Value]:
            return () if value in self._known else regions.operands_and_saved(value)

        values, _ = ancestry(results, self._first, unknown_reads)
        self._add([x for x in values if x not in self._known], is_copy=False)
        return list(map(self._of, results))

    def _replayed(self, axis: MappedAxis, region: Region, arguments: Sequence[Mapped]) -> list[Mapped]:
        """Return the results of a copy of a region on some arguments."""
        known = self._known.new_child(dict(zip(region.parameters, arguments, strict=True)))
        first = min([self._first, *(x.number for x in (*region.parameters, *region.values))])
        inner = _Batcher(axis, known, first)
        inner._add(region.values, is_copy=True)
        return list(map(inner._of, region.results))

    def _of(self, value: Value) -> Mapped:
        found = self._known.get(value)
        # A loop is only ever asked whether it has changed.
        if isinstance(found, list):
            return Mapped(found[0].value, False) if found else Mapped(value, False)
        return found or Mapped(value, False)

    def _add(self, values: Sequence[Value], is_copy: bool) -> None:
        """Batch some values in order. Unless this `is_copy`, one whose operands are unchanged stands for itself."""
        if not values:
            return
        graph = values[0].graph
        call, phase = graph.call, graph.phase
        recomputed: dict[int, list[Value]] = defaultdict(list)
        last_call = None
        try:
            for old in values:
                if not is_copy and all(self._of(x).value is x for x in regions.operands_and_saved(old)):
                    self._known[old] = Mapped(old, False)
                    continue
                if old.call is not last_call:
                    graph.begin(old.label, old.line)
                    last_call = old.call
                graph.phase = phase._replace(is_backward=phase.is_backward or old.phase.is_backward)
                start = len(graph.values)
                found = self._known[old] = self._new(old)
                if old.generation:
                    for new in graph.values[start:]:
                        new.generation = old.generation
                if old.recomputed is not None:
                    ends = [x.value for x in (found if isinstance(found, list) else [found])]
                    recomputed[id(old.recomputed)] += ancestry(ends, start, regions.operands_and_saved)[0]
        finally:
            graph.call, graph.phase = call, phase
        for made in recomputed.values():
            _recompute([x for x in made if not isinstance(x.op, Input)])

    def _new(self, old: Value) -> Mapped | list[Mapped]:
        graph, axis, op = old.graph, self._axis, old.op
        operands = list(map(self._of, old.inputs))
        if isinstance(op, Loop):
            return batched_loop(axis, old, operands, self._replayed)
        results = self._known.get(old.inputs[0]) if isinstance(op, Result) else None
        if isinstance(op, Result) and isinstance(results, list):
            new = results[op.index]
        elif any(x.is_batched for x in operands) or (axis.active is not None and can_fail(op)):
            if isinstance(op, TakePart | JoinParts | SumParts):
                cause = "it cannot map over a function that is cut into micro-batches."
                raise UnsupportedError(cause, "Call nk.vmap inside the function that is given to nk.micro_batched.")
            new = Mapped(batched_op(axis, old, operands), True)
        else:
            new = Mapped(graph.add(op, [x.value for x in operands], old.output), False)
        if old.derivative:
            new = self._derived(old, old.derivative, new)
        if old.softmax_of is not None and new.is_batched:
            new.value.softmax_of = self._of(old.softmax_of).value
        return new

    def _derived(self, old: Value, derivative: Derivative, new: Mapped) -> Mapped:
        """Return a value with the gradient that a composite or a user gave its example."""
        graph = old.graph
        count = len(derivative.inputs)
        operands = list(map(self._of, (*derivative.inputs, *derivative.saved)))
        if any(x.is_batched for x in operands):
            new = Mapped(self._axis.batched(new), True)
        pull = derivative.pull
        takes_stacks = hasattr(pull, "takes_stacks") and all(x.is_batched for x in operands)
        if not takes_stacks or self._axis.active is not None:
            pull = functools.partial(self._pull, old, derivative, [x.is_batched for x in (new, *operands)])
            if hasattr(derivative.pull, "custom_name"):
                pull.__dict__["custom_name"] = derivative.pull.custom_name
        values = [x.value for x in operands]
        return Mapped(graph.derive(graph.alias(new.value), pull, values[:count], *values[count:]), new.is_batched)

    def _pull(
        self, old: Value, derivative: Derivative, are_batched: Sequence[bool], g: Value, *values: Value
    ) -> list[Value | None]:
        """Call an example's gradient, and batch it. `values` are the result and the operands, perhaps recomputed."""
        examples = (old, *derivative.inputs, *derivative.saved)
        seed = old.graph.add(Parameter(old.spec.resolved()))
        parts = derivative.pull(seed, *examples)
        known = self._known.new_child(dict(zip(examples, map(Mapped, values, are_batched), strict=True)))
        known[seed] = Mapped(g, are_batched[0])
        found = iter(_Batcher(self._axis, known, self._first).results([x for x in parts if x is not None]))
        return [
            None if part is None else self._gradient(next(found), is_batched, are_batched[0])
            for part, is_batched in zip(parts, are_batched[1:], strict=False)
        ]

    def _gradient(self, part: Mapped, for_batched: bool, of_batched: bool) -> Value:
        """Return an operand's gradient. One that the examples share gets the sum of theirs."""
        if not of_batched and part.is_batched:
            cause = "a custom gradient reads a mapped tensor that is not an argument of its function."
            raise UnsupportedError(cause, "Pass that tensor as an argument.")
        if not of_batched:
            return part.value
        each = self._axis.batched(part)
        if for_batched:
            return each
        if self._axis.active is not None:
            each = where(self._axis.is_active(each), each, 0)
        return each.sum(0, each.dtype)


def _recompute(values: Sequence[Value]) -> None:
    read = {x for value in values for x in value.inputs}.difference(values)
    region = Region(tuple(read), tuple(values), ())
    for value in values:
        value.recomputed = region
