"""Makes a scan of a body that has been traced, and gives a scan's gradient.

A scan also stacks the carries that each iteration starts from, which planning drops unless a gradient reads them. The
gradient is a scan in the other direction, whose body computes one step again from those and then goes back through it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.ir import regions
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.scalar import cast
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import LARGE
from nkern.infer.primitives import batches, loops
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.loops import Loop, Parameter
from nkern.infer.primitives.movement import accumulated
from nkern.infer.transforms.backward import Parents, ancestry

# Takes the results' gradients, the targets and each value's parents, and returns the targets' gradients.
Differentiate = Callable[[Mapping[Value, Value], Sequence[Value], Parents[Value]], Sequence[Value | None]]


class Carry(NamedTuple):
    """What a scan hands from step to step: its first value, and what the body takes and gives."""

    initial: Value
    parameter: Value
    next: Value


class Scanned(NamedTuple):
    """A tensor that is scanned along its first axis, the layout in which it is, and what the body takes of it."""

    whole: Value
    layout: TensorSpec
    parameter: Value


def scanned(x: Value) -> Scanned:
    """Add the parameter for the rows of `x`. Every rank needs its share of each, so no split can stay on that axis."""
    spec = x.resolved or x.spec
    if spec.splitters(0):
        others = [axis for axis in range(1, x.ndim) if x.shape[axis] >= x.placement.size]
        entry = S(max(others, key=x.shape.__getitem__)) if others and x.nbytes >= LARGE else B
        spec = spec.moved(sbp=[entry if old.axis == 0 else old for old in spec.sbp])
    return Scanned(x, spec, x.graph.add(Parameter(loops.element_spec(spec))))


def add_scan(
    graph: Graph,
    length: int,
    reverse: bool,
    carries: Sequence[Carry],
    sequences: Sequence[Scanned],
    outputs: Sequence[Value],
) -> tuple[list[Value], list[Value]]:
    """Return the last carries and the stacked outputs."""
    parameters = [*(x.parameter for x in carries), *(x.parameter for x in sequences)]
    stacked = [*outputs, *(x.parameter for x in carries)]
    results = [*(graph.box(x.next, x.parameter.spec) for x in carries), *stacked]
    loop = loops.add_loop(
        graph,
        [_body(parameters, results)],
        length,
        [x.initial for x in carries],
        [(x.whole, x.layout) for x in sequences],
        [loops.stack_spec(x.spec, length) for x in stacked],
        ranges=[(0, length)],
        reverse=reverse,
    )
    found = [loops.result(loop, index) for index in range(len(carries) + len(outputs))]
    return found[: len(carries)], found[len(carries) :]


def _body(parameters: Sequence[Value], results: Sequence[Value]) -> Region:
    """What is the same at every step is left outside, unless it is free, or has a gradient of its own."""
    first = min((x.number for x in parameters), default=sys.maxsize)
    traced, _ = ancestry(results, first, regions.operands_and_saved)
    sources = [*parameters, *(x for x in traced if x.derivative)]
    varying = regions.dependents(traced, sources, regions.operands_and_saved)
    # One micro-batch's values cannot leave their loop, so they stay with any of its exits that varies.
    micro_batches = {parts for x in varying for parts in batches.parts_left(x)}
    for parts in micro_batches:
        varying |= batches.varying(traced, parts)
    inside, captured = regions.enclosed(
        set(parameters), results, lambda x: x in varying or regions.is_free(x), regions.operands_and_saved
    )
    values = sorted(inside, key=lambda x: x.number)
    return Region((*parameters, *captured), tuple(values), tuple(results))


def scan_gradients(
    loop: Value, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value], pull: Differentiate
) -> list[Value | None]:
    """Return the gradient of each operand of a scan, given those of some of its results."""
    op, graph, (body,) = loop.op, loop.graph, loop.regions
    assert isinstance(op, Loop)
    inside = set(body.values)

    def parents_inside(value: Value) -> Sequence[Value | None]:
        return parents(value) if value in inside else ()

    active = _active_parameters(op, body, seeds, wanted, parents_inside)
    carried = {at: graph.add(Parameter(op.needs[at].resolved())) for at in active if at < op.carries}
    seeded = {at: scanned(g) for at, g in seeds.items() if at >= op.carries}
    step_seeds: dict[Value, Value] = {}
    for at, seed in [*carried.items(), *((at, x.parameter) for at, x in seeded.items())]:
        result = body.results[at]
        step_seeds[result] = step_seeds[result] + seed if result in step_seeds else seed
    step_gradients = pull(step_seeds, [body.parameters[at] for at in active], parents_inside)

    carries: dict[int, Carry] = {}
    outputs: dict[int, Value] = {}
    for at, g in zip(active, step_gradients, strict=True):
        if at in carried:
            zeros = graph.full(carried[at].spec, 0)
            carries[at] = Carry(seeds.get(at, zeros), carried[at], zeros if g is None else g)
        elif g is not None and at < op.carries + op.sequences:
            outputs[at] = g
        elif g is not None:
            carries[at] = _summed(g)
    gradients: list[Value | None] = [None] * len(wanted)
    if carries or outputs:
        sequences = [*_forward_sequences(loop), *seeded.values()]
        last, stacked = add_scan(graph, op.count, not op.reverse, [*carries.values()], sequences, [*outputs.values()])
        for at, g in zip([*carries, *outputs], [*last, *stacked], strict=True):
            gradients[at] = _cast(g, op.needs[at].dtype)
    return gradients


def _active_parameters(
    op: Loop, body: Region, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value]
) -> list[int]:
    """Return the positions of the parameters that lie on a path from a wanted operand to a result that has a gradient.

    Zeros must not be passed along any other, where an infinite derivative would turn them into NaN.
    """
    positions = range(len(body.parameters))
    ahead = {at for at in positions if wanted[at]}
    while True:
        reached = regions.dependents(body.values, [body.parameters[at] for at in ahead], parents)  # type: ignore[arg-type]
        carried = {at for at in range(op.carries) if body.results[at] in reached}
        if carried <= ahead:
            break
        ahead |= carried
    seeded = set(seeds)
    while True:
        leading = set(ancestry([body.results[at] for at in seeded], 0, parents)[0])
        behind = {at for at in positions if body.parameters[at] in leading}
        carried = {at for at in behind if at < op.carries}
        if carried <= seeded:
            break
        seeded |= carried
    behind |= {at for at in seeds if at < op.carries}
    return [at for at in sorted(ahead & behind) if dtypes.is_inexact(body.parameters[at].dtype)]


def _forward_sequences(loop: Value) -> list[Scanned]:
    """Return what hands a body its parameters again: the carries that were saved, and the sequences."""
    op, (body,) = loop.op, loop.regions
    assert isinstance(op, Loop)
    saved = [loops.result(loop, at) for at in range(len(op.results) - op.carries, len(op.results))]
    sequences = [Scanned(x, x.spec, parameter) for x, parameter in zip(saved, body.parameters, strict=False)]
    for at in range(op.carries, op.carries + op.sequences):
        sequences.append(Scanned(loop.inputs[at], op.needs[at], body.parameters[at]))
    return sequences


def _summed(g: Value) -> Carry:
    """Return the carry that adds up a captured tensor's gradients. They stay pending, and half types are widened."""
    graph = g.graph
    g = _cast(g, dtypes.widened(g.dtype))
    total = graph.add(Parameter(g.spec))
    return Carry(graph.full(g.spec.resolved(), 0), total, accumulated(total, g))


def _cast(g: Value, dtype: dtypes.DType) -> Value:
    return g if g.dtype == dtype else g.graph.add(Map(cast, dtype, rounds_late=True), [g])
