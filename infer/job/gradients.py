"""Adds a backward pass to a job."""

from collections.abc import Sequence

from nkern.infer import dtypes
from nkern.infer.job import attention
from nkern.infer.job.backward import backward
from nkern.infer.job.derivatives import RULES, mirrored_layout
from nkern.infer.job.graph import Graph, Value


def parents(value: Value) -> list[Value | None]:
    """Return the values to which a gradient passes from this one, with None for operands that have none."""
    inputs = value.derivative.inputs if value.derivative else value.inputs
    return [x if dtypes.is_float(x.dtype) else None for x in inputs]


def gradients(result: Value, seed: Value, targets: Sequence[Value]) -> list[Value | None]:
    """Return the gradient of `sum(result * seed)` for each target, or None where it does not depend on one."""
    graph = result.graph
    label, line = graph.label, graph.line
    try:
        return backward(result, seed, targets, parents, _Pass(graph).pull)
    finally:
        graph.label, graph.line = label, line


def recompute(graph: Graph, first: int, kept: Sequence[Value]) -> None:
    """Have backward passes compute again the values from number `first` on, all but inputs and those `kept`."""
    values = tuple(x for x in graph.values[first:] if x.config.op != "input" and not any(x is y for y in kept))
    for value in values:
        value.recomputed = values


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._copies = graph, dict[Value, Value]()

    def pull(self, value: Value, g: Value, wanted: list[bool]) -> list[Value | None]:
        inputs = value.derivative.inputs if value.derivative else value.inputs
        saved = value.derivative.saved if value.derivative else ()
        y, *operands = map(self._at_hand, (value, *inputs, *saved))
        self._graph.label = value.label if value.label.startswith("grad of") else f"grad of {value.label}"
        self._graph.line = value.line
        if value.derivative:
            parts = value.derivative.pull(g, y, *operands)
        elif value.config.op == "attention":
            operands = list(map(self._graph.alias, operands))
            parts = gradients(attention.spelled_out(*operands, causal=value.config["causal"]), g, operands)
        else:
            rule = RULES[value.config.op]
            parts = [
                rule(value, index, g, y, *operands) if is_wanted else None for index, is_wanted in enumerate(wanted)
            ]
        return [
            mirrored_layout(part, x) if part is not None and is_wanted else None
            for part, x, is_wanted in zip(parts, inputs, wanted, strict=True)
        ]

    def _at_hand(self, value: Value) -> Value:
        """Return a value, or its second computation. Of that, only what the gradients read is ever run."""
        graph, copies = self._graph, self._copies
        for old in () if value in copies else value.recomputed:
            graph.label, graph.line = old.label, old.line
            new = copies[old] = graph.add(
                old.config.op, [copies.get(x, x) for x in old.inputs], **dict(old.config.attributes)
            )
            if old.derivative:
                pull, inputs, saved = old.derivative
                graph.derive(new, pull, [copies.get(x, x) for x in inputs], *(copies.get(x, x) for x in saved))
        return copies.get(value, value)
