"""Remembers the ops that some code added to a graph, so that it need not run again on values that are alike.

A Python loop makes the same few calls at every step, and its backward pass applies the same few rules. Promotion,
indexing and inference would be most of their time.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Derivative, Graph, Value
from nkern.infer.ir.numbers import Number

# A graph with fewer values, such as an eager call's, would gain nothing.
REPLAYED_FROM = 32


class _Added(NamedTuple):
    """A value's fields, and the numbers of its operands and of those of its gradient."""

    fields: dict[str, Any]
    reads: tuple[int, ...]
    derivative_inputs: tuple[int, ...]
    derivative_saved: tuple[int, ...]


class Replay(NamedTuple):
    """Some ops. Their values are numbered: the operands, the inputs that hold run-time numbers, and then their own."""

    numbers: tuple[Value, ...]
    added: tuple[_Added, ...]
    results: tuple[int | None, ...]

    def add_to(self, graph: Graph, operands: Sequence[Value]) -> list[Any]:
        """Add the ops to the graph's current call, on other operands. Return the results."""
        values = [*operands, *self.numbers]
        find = values.__getitem__
        call = graph.call
        for fields, reads, derivative_inputs, derivative_saved in self.added:
            value = object.__new__(Value)
            value.__dict__ = fields.copy()
            value.inputs = tuple(map(find, reads))
            value.label = call.label
            value.line = call.line
            value.call = call
            value.number = len(graph.values)
            graph.values.append(value)
            values.append(value)
            if value.derivative is not None:
                inputs, saved = tuple(map(find, derivative_inputs)), tuple(map(find, derivative_saved))
                value.derivative = Derivative(value.derivative.pull, inputs, saved)
        return [None if at is None else values[at] for at in self.results]


def operands_key(operands: Sequence[Value]) -> Hashable:
    """Return all that a composite or a gradient rule may ask of some values, or None if one is pending.

    The first op that reduces a pending value settles its layout for the later ones, which a replay would not.
    """
    parts: list[object] = []
    places: dict[Value, int] = {}
    for at, x in enumerate(operands):
        if x.spec.pending:
            return None
        parts += (x.spec, type(x.op), places.setdefault(x, at))
    return tuple(parts)


def recorded(graph: Graph, first: int, operands: Sequence[Value], results: Sequence[Value | None]) -> Replay | None:
    """Return the replay of the current call's values from number `first` on, unless they are more than plain ops."""
    added = graph.values[first:]
    if not graph.call.line or not all(map(_is_plain, added)):
        return None
    known = {*operands, *added}
    numbers = tuple(dict.fromkeys(x for value in added for x in value.inputs if x not in known))
    if not all(type(x.op) is Input and type(graph.sources[x.input_index]) is Number for x in numbers):
        return None
    places = {x: at for at, x in enumerate([*operands, *numbers, *added])}

    def numbered(values: Sequence[Value]) -> tuple[int, ...]:
        return tuple([places[x] for x in values])

    try:
        entries = []
        for value in added:
            _, inputs, saved = value.derivative or (None, (), ())
            entries.append(_Added(dict(vars(value)), numbered(value.inputs), numbered(inputs), numbered(saved)))
        return Replay(numbers, tuple(entries), tuple([None if x is None else places[x] for x in results]))
    except KeyError:
        # A result or a gradient has a value from elsewhere.
        return None


def is_self_contained(function: object) -> bool:
    """Return whether a gradient is one of our own that depends on nothing but its arguments."""
    is_ours = str(getattr(function, "__module__", "")).startswith("nkern.infer.")
    return is_ours and getattr(function, "__closure__", ()) is None and not getattr(function, "__defaults__", None)


def _is_plain(value: Value) -> bool:
    """Return whether a value could be copied to any place in its graph."""
    graph = value.graph
    if value.recomputed or value.softmax_of or value.regions or value.resolved or value.call is not graph.call:
        return False
    if type(value.op) is Input or not graph.tape.local.isdisjoint(value.op.numbers):
        return False
    return value.derivative is None or is_self_contained(value.derivative.pull)
