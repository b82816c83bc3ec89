"""Adds a backward pass to a job."""

from collections.abc import Callable, Sequence

from nkern.infer import dtypes
from nkern.infer.functions import attention, calls
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Call, Graph, Value
from nkern.infer.primitives.attention import Attention, AttentionGradient
from nkern.infer.transforms.backward import backward
from nkern.infer.transforms.derivatives import accumulated, rule_of, split_as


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

    def pull(g: Value, _: Value, *inputs: Value) -> list[Value | None]:
        aliases = list(map(g.graph.alias, inputs))
        return gradients(function(*aliases), g, aliases)

    return calls.derived(result, pull, inputs)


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
        elif isinstance(value.op, Attention) and not any(wanted[4:]):
            parts = attention.fused_gradients(value.op, g, *operands)
        elif isinstance(value.op, Attention | AttentionGradient):
            operands = list(map(self._graph.alias, operands))
            parts = gradients(attention.spelled_out(value.op, value.output, *operands), g, operands)
        else:
            rule = rule_of(value.op.name)
            parts = [
                rule(value, index, g, y, *operands) if is_wanted else None for index, is_wanted in enumerate(wanted)
            ]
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
