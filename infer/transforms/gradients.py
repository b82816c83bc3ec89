"""Adds a backward pass to a job."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from nkern.infer import dtypes
from nkern.infer.ir import regions, replays
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Call, Graph, Region, Value
from nkern.infer.ir.op import Backward
from nkern.infer.ir.phases import Parts
from nkern.infer.layout.sbp import B
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives import calls
from nkern.infer.primitives.batches import TakePart, parts_left, summed, varying
from nkern.infer.primitives.loops import Result
from nkern.infer.primitives.movement import accumulated
from nkern.infer.transforms.backward import Parents, ancestry, backward
from nkern.infer.transforms.loops import loop_gradients

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
_Pull = TypeVar("_Pull", bound=Callable[..., Sequence[Value | None]])


class _OfResults(dict[int, Value]):
    """The gradient of a loop: those of its results, by position."""


class _OfParts(dict[Parts | None, "_Gradient"]):
    """A gradient with a term in each of some micro-batches, and under None any other term."""


_Gradient = Value | _OfResults | _OfParts


def parents(value: Value) -> list[Value | None]:
    """Return the values to which a gradient passes from this one, with None for operands that have none."""
    inputs = value.derivative.inputs if value.derivative else value.inputs
    return [x if dtypes.is_inexact(x.spec.dtype) else None for x in inputs]


def gradients(result: Value, seed: Value, targets: Sequence[Value]) -> list[Value | None]:
    """Return the gradient of `sum(result * seed)` for each target, or None where it does not depend on one."""
    return joint_gradients(result.graph, {result: seed}, targets)


def joint_gradients(graph: Graph, seeds: Mapping[Value, Value], targets: Sequence[Value]) -> list[Value | None]:
    """Return `gradients` of several results together."""
    return _Pass(graph).run(seeds, targets, parents)


def by_node(nodes: Iterable[_Key | None], seeds: Iterable[Any]) -> dict[_Key, Any]:
    """Return the seeds by their results. One that is listed twice gets their sum, and None stands for a constant."""
    summed: dict[_Key, Any] = {}
    for node, seed in zip(nodes, seeds, strict=True):
        if node is not None:
            summed[node] = summed[node] + seed if node in summed else seed
    return summed


def takes_stacks(pull: _Pull) -> _Pull:
    """Mark a gradient that serves unchanged when all its operands have more leading axes, as under `vmap`."""
    pull.__dict__["takes_stacks"] = True
    return pull


def as_if(result: Value, function: Callable[..., Value], *inputs: Value) -> Value:
    """Return `result` with the gradient of `function(*inputs)`, which equals it but for rounding and special values."""
    return calls.derived(result, lambda g, _, *inputs: differentiated(g, inputs, function), inputs)


def differentiated(g: Value, inputs: Sequence[Value], function: Callable[..., Value]) -> list[Value | None]:
    """Return the gradients of some inputs, given that of a function of them."""
    aliases = [g.graph.alias(x) for x in inputs]
    return gradients(function(*aliases), g, aliases)


def recompute(graph: Graph, first: int, results: Sequence[Value]) -> None:
    """Have backward passes compute again the values from number `first` on that lead to `results`."""
    made, _ = ancestry(results, first, regions.operands_and_saved)
    kept = set(results)
    values = [x for x in made if not isinstance(x.op, Input) and x.phase == graph.phase and x not in kept]
    read = {x for value in values for x in value.inputs}.difference(values)
    region = Region(tuple(read), tuple(values), ())
    for value in values:
        value.recomputed = region


class _Pass:
    """One backward pass."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._copies: dict[Value, Value] = {}
        self._call: Call | None = None
        self._replays: dict[Hashable, replays.Replay] = {}

    def run(
        self, seeds: Mapping[Value, Value], targets: Sequence[Value], parents: Parents[Value]
    ) -> list[Value | None]:
        """Return the targets' gradients, given those of some results."""
        graph = self._graph
        call, phase = graph.call, graph.phase
        try:
            found = backward(dict[Value, _Gradient](seeds), targets, parents, self._pull, _added)
            graph.phase = phase._replace(is_backward=True)
            return [None if g is None else _whole(g) for g in found]
        finally:
            graph.call, graph.phase = call, phase

    def _pull(self, value: Value, g: _Gradient, wanted: list[bool]) -> Sequence[_Gradient | None]:
        self._graph.phase = value.phase._replace(is_backward=True)
        if not isinstance(g, _OfParts):
            return self._pull_whole(value, g, wanted)
        if value.phase.run is None and value not in self._varying:
            return self._pull_whole(value, _whole(g), wanted)
        totals: list[_Gradient | None] = [None] * len(wanted)
        for parts, own in g.items():
            for at, found in enumerate(self._pull_whole(value, own, wanted)):
                if found is None:
                    continue
                if parts is not None and not isinstance(value.op, TakePart):
                    found = _OfParts({parts: found})
                total = totals[at]
                totals[at] = found if total is None else _added(total, found)
        return totals

    @functools.cached_property
    def _varying(self) -> set[Value]:
        """A stored job has no phases to say which values belong to micro-batches."""
        return varying(self._graph.values)

    def _pull_whole(self, value: Value, g: _Gradient, wanted: list[bool]) -> Sequence[_Gradient | None]:
        if isinstance(value.op, Result):
            return [_OfResults({value.op.index: _whole(g)})]
        inputs = value.derivative.inputs if value.derivative else value.inputs
        saved = value.derivative.saved if value.derivative else ()
        y, *operands = map(self._at_hand, (value, *inputs, *saved))
        if not self._graph.call.label.startswith("grad of") or value.call is not self._call:
            self._graph.begin(f"grad of {value.label.removeprefix('grad of ')}", value.line)
        self._call = value.call
        if isinstance(g, _OfResults):
            split = _split_as_each(loop_gradients(y, g, wanted, parents, self.run), inputs, wanted)
        else:
            split = self._replayed(value, [_whole(g), y, *operands], inputs, wanted)
        left = parts_left(value)
        if not left:
            return split
        return [None if part is None else _OfParts({parts: part}) for part, parts in zip(split, left, strict=True)]

    def _replayed(
        self, value: Value, arguments: Sequence[Value], inputs: Sequence[Value], wanted: list[bool]
    ) -> list[Value | None]:
        """Return what `_by_rule` gives, without running a rule that has been given such values before."""
        graph = self._graph
        pull = value.derivative and value.derivative.pull
        can_replay = len(graph.values) >= replays.REPLAYED_FROM and graph.phase.run is None
        layouts = replays.operands_key(arguments) if can_replay else None
        if layouts is None or isinstance(value.op, calls.Call):
            return _by_rule(value, arguments, inputs, wanted)
        key = (pull, value.op, value.output, value.signature, graph.phase, layouts, *wanted)
        if key in self._replays:
            return self._replays[key].add_to(graph, arguments)
        first = len(graph.values)
        found = _by_rule(value, arguments, inputs, wanted)
        if pull is None or replays.is_self_contained(pull):
            replay = replays.recorded(graph, first, arguments, found)
            if replay is not None:
                self._replays[key] = replay
        return found

    def _at_hand(self, value: Value) -> Value:
        """Return a value, or its second computation. Of that, only what the gradients read is ever run."""
        graph, copies = self._graph, self._copies
        if value.recomputed is not None and value not in copies:
            generation = len(graph.values)
            for old in value.recomputed.values:
                if old.call is not self._call:
                    graph.begin(f"{old.label} again", old.line)
                self._call = old.call
                graph.again(old, copies).generation = generation
        return copies.get(value, value)


def _by_rule(
    value: Value, arguments: Sequence[Value], inputs: Sequence[Value], wanted: list[bool]
) -> list[Value | None]:
    """Return the gradients of a value's inputs. The arguments are its gradient, itself, and what its rule reads."""
    g, y, *operands = arguments
    if value.derivative:
        return _split_as_each(value.derivative.pull(g, y, *operands), inputs, wanted)
    differentiate = functools.partial(differentiated, g, operands)
    found = value.op.gradients(Backward(g, y, operands, wanted, value.output, value.signature, differentiate))
    return _split_as_each(found, inputs, wanted)


def _split_as_each(found: Sequence[Value | None], inputs: Sequence[Value], wanted: list[bool]) -> list[Value | None]:
    return [
        split_as(part, x) if part is not None and is_wanted else None
        for part, x, is_wanted in zip(found, inputs, wanted, strict=True)
    ]


def _added(total: _Gradient, part: _Gradient) -> _Gradient:
    if isinstance(total, Value) and isinstance(part, Value):
        return accumulated(total, part)
    if isinstance(total, _OfResults) and isinstance(part, _OfResults):
        return _OfResults(_merged(total, part, accumulated))
    total, part = (g if isinstance(g, _OfParts) else _OfParts({None: g}) for g in (total, part))
    return _OfParts(_merged(total, part, _added))


def _merged(
    a: Mapping[_Key, _Item], b: Mapping[_Key, _Item], add: Callable[[_Item, _Item], _Item]
) -> dict[_Key, _Item]:
    return {**a, **{key: add(a[key], item) if key in a else item for key, item in b.items()}}


def _whole(g: _Gradient) -> Value:
    """Return a tensor's gradient, adding up any that it has in micro-batches."""
    if isinstance(g, Value):
        return g
    assert isinstance(g, _OfParts)
    by_loop: dict[int, dict[Parts, Value]] = {}
    for parts, own in g.items():
        if parts is not None:
            by_loop.setdefault(parts.loop, {})[parts] = _whole(own)
    sums = [summed(terms) for terms in by_loop.values()]
    if None in g:
        sums.append(_whole(g[None]))
    return functools.reduce(accumulated, sums)


def split_as(g: Value, x: Value) -> Value:
    """Split a gradient as its value is split. Where the value is whole, a pending or split gradient is left so.

    Its boxing is disabled only if the value's is, or a weight's gradient could not be reduced.
    """
    if g.spec.boxing_disabled and not x.spec.boxing_disabled:
        g = g.graph.box(g, replace(g.spec, boxing_disabled=False))
    if g.placement is not x.placement:
        return g.graph.box(g, x.spec.resolved())
    if all(entry.axis is None for entry in x.sbp):
        return g
    sbp = tuple(a if a.axis is not None else b if b.pending else B for a, b in zip(x.sbp, g.sbp, strict=True))
    return g if same_layout(g.spec, spec := replace(x.spec, sbp=sbp)) else g.graph.box(g, spec)
