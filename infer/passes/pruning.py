"""Drops a loop's results that nothing reads, and the carries, operands and ops that only those need."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from nkern.infer.ir.graph import Region, Value
from nkern.infer.ir.regions import live_values
from nkern.infer.ir.signature import OpSignature
from nkern.infer.primitives.loops import Loop, Result, While


def pruned_loops(values: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, list[Value]]:
    """Return the value to put in place of each loop, and of each of its results."""
    if not any(value.regions for value in values):
        return {}
    live = set(outputs)
    read: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
    rewritten: dict[Value, list[Value]] = {}
    for value in reversed(values):
        if value not in live:
            continue
        if isinstance(value.op, Result):
            read[value.inputs[0]].append((value.op.index, value))
        elif isinstance(value.op, Loop):
            kept = _needed_results(value, value.op, {index for index, _ in read[value]})
            for index, result in read[value]:
                renumbered = result.rewired(result.inputs, result.signature)
                renumbered.op = Result(kept.index(index), result.spec)
                rewritten[result] = [renumbered]
            rewritten[value] = [_with_results(value, value.op, kept)]
        live.update(rewritten.get(value, [value])[0].inputs)
    return rewritten


def _needed_results(loop: Value, op: Loop, read: set[int]) -> list[int]:
    """Return the results that are read, and the carries that they come to depend on."""
    if isinstance(op, While):
        read = read | {0}
    while True:
        carries = {at for at in _needed_parameters(loop, read) if at < op.carries}
        if carries <= read:
            return sorted(read)
        read = read | carries


def _needed_parameters(loop: Value, results: Collection[int]) -> set[int]:
    needed = set()
    for body in loop.regions:
        live = set(live_values([*body.parameters, *body.values], [body.results[at] for at in results]))
        needed |= {at for at, x in enumerate(body.parameters) if x in live}
    return needed


def _with_results(loop: Value, op: Loop, results: Sequence[int]) -> Value:
    carries = [at for at in results if at < op.carries]
    controls = range(len(op.needs) - op.controls, len(op.needs))
    operands = sorted({*carries, *_needed_parameters(loop, results), *controls})
    pruned = replace(
        op,
        carries=len(carries),
        sequences=sum(op.carries <= at < op.carries + op.sequences for at in operands),
        needs=tuple(op.needs[at] for at in operands),
        results=tuple(op.results[at] for at in results),
    )
    bodies = []
    for body in loop.regions:
        kept = tuple(body.results[at] for at in results)
        parameters = tuple(body.parameters[at] for at in operands)
        bodies.append(Region(parameters, tuple(live_values(body.values, kept)), kept))
    value = loop.rewired(tuple(loop.inputs[at] for at in operands), OpSignature(pruned.needs, loop.spec))
    value.op = pruned
    value.regions = tuple(bodies)
    return value
