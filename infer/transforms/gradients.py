"""Adds a backward pass to a job."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.functions.relayout import disable_boxing
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Call, Graph, Value
from nkern.infer.ir.op import Backward
from nkern.infer.layout.sbp import B
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives import calls
from nkern.infer.primitives.movement import Slice, Update
from nkern.infer.transforms.backward import backward


def parents(value: Value) -> list[Value | None]:
    """Return the values to which a gradient passes from this one, with None for operands that have none."""
    inputs = value.derivative.inputs if value.derivative else value.inputs
    return [x if dtypes.is_inexact(x.dtype) else None for x in inputs]


def gradients(result: Value, seed: Value, targets: Sequence[Value]) -> list[Value | None]:
    """Return the gradient of `sum(result * seed)` for each target, or None where it does not depend on one."""
    graph = result.graph
    call, phase = graph.call, graph.phase
    try:
        return backward(result, seed, targets, parents, _Pass(graph).pull, accumulated)
    finally:
        graph.call, graph.phase = call, phase


def as_if(result: Value, function: Callable[..., Value], *inputs: Value) -> Value:
    """Return `result` with the gradient of `function(*inputs)`, which equals it but for rounding and special values."""
    return calls.derived(result, lambda g, _, *inputs: _differentiate(g, inputs, function), inputs)


def _differentiate(g: Value, inputs: Sequence[Value], function: Callable[..., Value]) -> list[Value | None]:
    aliases = [g.graph.alias(x) for x in inputs]
    return gradients(function(*aliases), g, aliases)


def recompute(graph: Graph, first: int, kept: Sequence[Value]) -> None:
    """Have backward passes compute again the values from number `first` on, all but inputs and those `kept`."""
    made = [x for x in graph.values[first:] if not isinstance(x.op, Input) and x.phase == graph.phase]
    values = tuple(x for x in made if not any(x is y for y in kept))
    for value in values:
        value.recomputed = values


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._copies = graph, dict[Value, Value]()
        self._call: Call | None = None

    def pull(self, value: Value, g: Value, wanted: list[bool]) -> list[Value | None]:
        inputs = value.derivative.inputs if value.derivative else value.inputs
        saved = value.derivative.saved if value.derivative else ()
        self._graph.phase = value.phase._replace(is_backward=True)
        y, *operands = map(self._at_hand, (value, *inputs, *saved))
        if not self._graph.call.label.startswith("grad of") or value.call is not self._call:
            self._graph.begin(f"grad of {value.label.removeprefix('grad of ')}", value.line)
        self._call = value.call
        if value.derivative:
            parts = value.derivative.pull(g, y, *operands)
        else:
            differentiate = functools.partial(_differentiate, g, operands)
            parts = value.op.gradients(Backward(g, y, operands, wanted, value.output, value.signature, differentiate))
        return [
            split_as(part, x) if part is not None and is_wanted else None
            for part, x, is_wanted in zip(parts, inputs, wanted, strict=True)
        ]

    def _at_hand(self, value: Value) -> Value:
        """Return a value, or its second computation. Of that, only what the gradients read is ever run."""
        graph, copies = self._graph, self._copies
        generation = len(graph.values)
        for old in () if value in copies else value.recomputed:
            if old.call is not self._call:
                graph.begin(f"{old.label} again", old.line)
            self._call = old.call
            graph.again(old, copies).generation = generation
        return copies.get(value, value)


def accumulated(total: Value, part: Value) -> Value:
    """Return the sum of two gradients. That of a slice is added only where it lies, or many slices would be slow."""
    if not isinstance(part.op, Update) or part.inputs[0].constant != 0 or not same_layout(total.spec, part.spec):
        return total + part
    graph, window = total.graph, part.op.window
    return graph.add(Update(window), [total, graph.add(Slice(window), [total]) + part.inputs[1]])


def split_as(g: Value, x: Value) -> Value:
    """Split a gradient as its value is split. Where the value is whole, a pending or split gradient is left so.

    Its boxing is disabled only if the value's is, or a weight's gradient could not be reduced.
    """
    if g.spec.boxing_disabled and not x.spec.boxing_disabled:
        g = disable_boxing(g, False)
    if g.placement is not x.placement:
        return g.graph.box(g, x.spec.resolved())
    if all(entry.axis is None for entry in x.sbp):
        return g
    sbp = tuple(a if a.axis is not None else b if b.pending else B for a, b in zip(x.sbp, g.sbp, strict=True))
    return g if same_layout(g.spec, spec := replace(x.spec, sbp=sbp)) else g.graph.box(g, spec)
