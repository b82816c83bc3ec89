"""Forward mode through a loop or a choice: another one, which carries each tangent beside its value.

Nothing is kept from step to step, so the number of steps need not be known.
"""

from collections.abc import Callable, Mapping, Sequence

from nkern.infer import dtypes
from nkern.infer.ir import regions
from nkern.infer.ir.graph import Region, Value
from nkern.infer.primitives.loops import Cond, Loop, Parameter, Range, While
from nkern.infer.primitives.movement import zeros
from nkern.infer.transforms.backward import Parents
from nkern.infer.transforms.gradients import parents
from nkern.infer.transforms.loops import Carry, Scanned, add_cond, add_range, add_scan, add_while

# Takes some values' tangents, the results and each value's parents, and returns the results' tangents.
Push = Callable[[Mapping[Value, Value], Sequence[Value], Parents[Value]], list[Value | None]]


def loop_tangents(loop: Value, given: Sequence[Value | None], push: Push) -> list[Value | None]:
    """Return a tangent or None for each result of any kind of loop, given one for each operand."""
    op, graph = loop.op, loop.graph
    assert isinstance(op, Loop)
    if isinstance(op, Cond):
        return _cond_tangents(loop, given, push)
    (body,) = loop.regions
    varied = _varied_operands(op, body, given)
    seeds = {at: tangent for at, tangent in enumerate(given) if tangent is not None}
    # A body that may never run would take in whatever made a tangent that it captures, so that is carried too.
    handed = [at for at in varied if at < op.carries + op.sequences or not op.is_counted]
    seeds |= {at: graph.add(Parameter(op.parameter_specs(body)[at])) for at in handed}
    found = push({body.parameters[at]: seed for at, seed in seeds.items()}, body.results, _parents_in(body))

    carries = list(map(Carry, loop.inputs[: op.carries], body.parameters, body.results))
    carried = [at for at in varied if at < op.carries]
    for at in carried:
        x = body.parameters[at]
        carries.append(Carry(_or_zeros(given[at], x), seeds[at], _or_zeros(found[at], x)))
    stacked: dict[int, Value] = {}
    if op.is_counted:
        rows = range(op.carries, op.carries + op.sequences)
        sequences = [Scanned(loop.inputs[at], op.needs[at], body.parameters[at]) for at in rows]
        sequences += [Scanned(t, op.needs[at], seeds[at]) for at in rows if (t := given[at]) is not None]
        outputs = {at: t for at, t in enumerate(found) if at >= op.carries and t is not None}
        last, stacks = add_scan(graph, op.count, op.reverse, carries, sequences, [*outputs.values()], op.counter)
        stacked = dict(zip(outputs, stacks, strict=True))
    else:
        captured = [at for at in handed if at >= op.carries]
        carries += [Carry(t, seeds[at], seeds[at]) for at in captured if (t := given[at]) is not None]
        last = _add_steered(loop, carries)
    results = dict(zip(carried, last[op.carries :], strict=False)) | stacked
    return [results.get(at) for at in range(len(op.results))]


def _add_steered(loop: Value, carries: Sequence[Carry]) -> list[Value]:
    if isinstance(loop.op, Range):
        return add_range(loop.graph, loop.inputs[-2], loop.inputs[-1], carries, loop.op.counter)
    assert isinstance(loop.op, While)
    return add_while(loop.graph, carries)


def _varied_operands(op: Loop, body: Region, given: Sequence[Value | None]) -> list[int]:
    """Return the positions of the operands that have tangents, and of the carries that come to have them."""
    varied = {at for at, tangent in enumerate(given) if tangent is not None}

    def reads(value: Value) -> list[Value]:
        return [x for x in parents(value) if x is not None]

    while True:
        reached = regions.dependents(body.values, [body.parameters[at] for at in varied], reads)
        carried = {at for at in range(op.carries) if body.results[at] in reached}
        carried = {at for at in carried if dtypes.is_inexact(body.results[at].dtype)}
        if carried <= varied:
            return sorted(varied)
        varied |= carried


def _cond_tangents(loop: Value, given: Sequence[Value | None], push: Push) -> list[Value | None]:
    first = len(loop.graph.values)
    found = []
    for body in loop.regions:
        seeds = {x: tangent for x, tangent in zip(body.parameters, given, strict=True) if tangent is not None}
        found.append(push(seeds, body.results, _parents_in(body)))
    varied = [at for at, pair in enumerate(zip(*found, strict=True)) if any(tangent is not None for tangent in pair)]
    if_false, if_true = (
        [_or_zeros(own[at], body.results[at]) for at in varied] for own, body in zip(found, loop.regions, strict=True)
    )
    inside = {x for body in loop.regions for x in body.values}
    results = add_cond(loop.graph, loop.inputs[-1], first, if_false, if_true, inside) if varied else []
    by_position = dict(zip(varied, results, strict=True))
    return [by_position.get(at) for at in range(len(found[0]))]


def _parents_in(body: Region) -> Parents[Value]:
    inside = set(body.values)
    return lambda value: parents(value) if value in inside else ()


def _or_zeros(tangent: Value | None, x: Value) -> Value:
    return zeros(x.spec, x) if tangent is None else tangent
