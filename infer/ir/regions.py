"""Makes regions of a graph's values, and graphs of regions.

While a function is traced, a region's values are in its graph like any others, and read the values around them
directly. So a gradient can be added to a region without copying it. Planning makes each region a graph of its own.
"""

from collections.abc import Callable, Iterable, Sequence, Set

from nkern.infer.ir.builtin import Box, Constant, Iota
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.numbers import Tape
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout

Reads = Callable[[Value], Sequence[Value]]


def operands(value: Value) -> Sequence[Value]:
    """Return what a value's op reads."""
    return value.inputs


def operands_and_saved(value: Value) -> Sequence[Value]:
    """Return what a value's op reads, and what its own gradient would."""
    if value.derivative is None:
        return value.inputs
    return (*value.inputs, *value.derivative.inputs, *value.derivative.saved)


def numbers_read(value: Value) -> set[int]:
    """Return the indices of the run-time numbers that a value's op reads, and the ops in its regions."""
    inner = (numbers_read(x) for region in value.regions for x in region.values)
    return set(value.op.numbers).union(*inner)


def live_values(values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Return, in order, the values on which `outputs` depend."""
    live = set(outputs)
    for value in reversed(values):
        if value in live:
            live.update(value.inputs)
            if value.reduced is not None:
                live.add(value.reduced)
    return [value for value in values if value in live]


def dependents(values: Iterable[Value], sources: Iterable[Value], reads: Reads = operands) -> set[Value]:
    """Return `sources`, and those of `values` that derive from one. The values are in order."""
    found = set(sources)
    for value in values:
        if not found.isdisjoint(reads(value)):
            found.add(value)
    return found


def is_free(value: Value) -> bool:
    """Return whether a region had better make a value again than be handed it: a view, or one made from nothing."""
    op = value.op
    if isinstance(op, Constant | Iota):
        return True
    if value.derivative or (isinstance(op, Box) and value.spec is value.inputs[0].spec):
        # A gradient may have to stop at it.
        return False
    if not all(map(same_layout, [x.spec for x in value.inputs], value.signature.inputs)):
        return isinstance(op, Box) and _is_generated(value.inputs[0])
    return op.is_view or _is_generated(value)


def _is_generated(value: Value, depth: int = 4) -> bool:
    """Return whether a few cheap ops make a value from constants and counters, as they do a causal mask."""
    if isinstance(value.op, Constant | Iota):
        return True
    if not depth or not (value.op.is_view or value.op.is_cheap):
        return False
    return all(x.placement is value.placement and _is_generated(x, depth - 1) for x in value.inputs)


def enclosed(
    parameters: Set[Value], results: Sequence[Value], is_inside: Callable[[Value], bool], reads: Reads = operands
) -> tuple[set[Value], list[Value]]:
    """Return the values inside that lead to `results`, and what those read from outside besides `parameters`."""
    inside: set[Value] = set()
    captured: dict[Value, None] = {}
    waiting = list(reversed(results))
    while waiting:
        value = waiting.pop()
        if value in inside or value in parameters or value in captured:
            continue
        if is_inside(value):
            inside.add(value)
            waiting += reads(value)
        else:
            captured[value] = None
    return inside, list(captured)


def as_graph(region: Region, specs: Sequence[TensorSpec], tape: Tape) -> tuple[Graph, list[Value]]:
    """Return a copy of a region, with an input of each spec for its parameters, and the copies of its results."""
    graph = Graph(tape)
    graph.begin("input", "?")
    copies = {x: graph.input(spec, None) for x, spec in zip(region.parameters, specs, strict=True)}
    for value in region.values:
        copy = value.rewired(tuple([copies[x] for x in value.inputs]), value.signature)
        copy.softmax_of = value.softmax_of and copies.get(value.softmax_of)
        copies[value] = copy
        graph.values.append(copy)
    return graph, [copies[x] for x in region.results]
