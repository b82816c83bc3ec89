"""Remembers the ops that a call added to a graph, so that the same call on other values need not be inferred again.

A Python loop makes the same few calls at every step, and promotion, indexing and inference would be most of its trace.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import ScalarFunction
from nkern.runtime.tensor_data import View


class Replay(NamedTuple):
    """What a call did. Its values are numbered: the operands, the run-time numbers, and then those that it added.

    Attributes:
        applied: the function and the arguments that are no tensors, as `Call` has them.
        numbers: the inputs that hold its run-time numbers.
        added: the fields of each value that it added, and the numbers of that value's operands.
        results: the number of each result, and the strides that NumPy would give it.
    """

    applied: tuple[Any, ...]
    numbers: tuple[Value, ...]
    added: tuple[tuple[dict[str, Any], tuple[int, ...]], ...]
    results: tuple[tuple[int, View | None], ...]

    def add_to(self, graph: Graph, operands: list[Value]) -> list[Value]:
        """Add the same ops on other operands, to the graph's current call. Return all of the values by number."""
        values = [*operands, *self.numbers]
        call = graph.call
        for fields, reads in self.added:
            value = object.__new__(Value)
            value.__dict__ = fields.copy()
            value.inputs = tuple([values[at] for at in reads])
            value.line = call.line
            value.call = call
            value.number = len(graph.values)
            graph.values.append(value)
            values.append(value)
        return values


def is_replayable(function: Callable[..., object]) -> bool:
    """Return whether a function is one of our composites, whose ops depend on nothing but its arguments."""
    is_declared = isinstance(function, ScalarFunction) or hasattr(function, "declaration")
    return is_declared or str(getattr(function, "__module__", "")).startswith("nkern.infer.")


def scalar_key(x: object) -> Hashable:
    """Return what tells an operand that is no tensor from others, or None if it holds data."""
    kind = type(x)
    if kind is Number:
        return kind, x.index  # type: ignore[attr-defined]
    if kind is int or kind is bool or x is None:
        return kind, x
    # Python calls 0.0 and -0.0 equal.
    return (kind, x or repr(x)) if kind is float else None


def recorded(
    graph: Graph, first: int, operands: Sequence[Value], results: Sequence[tuple[Value, View | None]]
) -> Replay | None:
    """Return the replay of the call that added the values from number `first` on, unless it did more than add ops."""
    added = graph.values[first:]
    if not all(map(_is_plain, added)):
        return None
    known = {*operands, *added}
    numbers = tuple(dict.fromkeys(x for value in added for x in value.inputs if x not in known))
    if not all(type(x.op) is Input and type(graph.sources[x.input_index]) is Number for x in numbers):
        return None
    places = {x: at for at, x in enumerate([*operands, *numbers, *added])}
    if not all(x in places for x, _ in results):
        return None
    return Replay(
        graph.call.applied,
        numbers,
        tuple((dict(vars(value)), tuple(places[x] for x in value.inputs)) for value in added),
        tuple((places[x], view) for x, view in results),
    )


def _is_plain(value: Value) -> bool:
    """Return whether a value refers to others only as operands, and has settled no pending layout."""
    refers = value.derivative or value.recomputed or value.softmax_of or value.regions
    return not refers and not value.resolved and type(value.op) is not Input and value.call is value.graph.call
