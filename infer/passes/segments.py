"""Cuts a loop's body into the parts that are planned apart: one, or in a pipeline, one for each pass and transfer.

Segments hand values to each other through numbered slots. The first are the body's parameters, so that a carry's next
value takes the place of its last. Then come the rows of the loop's other results, and then what one segment leaves for
a later one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nkern.infer.ir import regions
from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Region, Value
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout, traffic
from nkern.infer.passes.pipelining import FIRST, Turn, turns
from nkern.infer.primitives.loops import Loop


class Segment(NamedTuple):
    """Part of a body.

    Attributes:
        specs: the layouts in which it is given its region's parameters.
        reads, writes: the slots of those, and of its results.
        frees: the slots that no later segment reads.
    """

    turn: Turn
    region: Region
    specs: Sequence[TensorSpec]
    reads: Sequence[int]
    writes: Sequence[int]
    frees: Sequence[int] = ()


def segments(loop: Loop, body: Region, spare_slots: Iterator[int]) -> list[Segment]:
    """Return a body's segments, in order. A pipeline runs several bodies at once, so they share no spare slot."""
    specs = loop.parameter_specs(body)
    count = len(body.parameters)
    result_slots = [at if at < loop.carries else count + at - loop.carries for at in range(len(body.results))]
    if not loop.stages:
        return [Segment(FIRST, body, specs, range(count), result_slots)]

    runs = dict.fromkeys((x.phase.run for x in body.values if x.phase.run), loop.stages)
    turn_of = turns(body.values, runs)
    positions = {x: at for at, x in enumerate(body.values)}
    slots = {x: at for at, x in enumerate(body.parameters)}
    # What each turn has to give, by slot. Later turns add to it, so they are cut first.
    wanted: dict[Turn, dict[int, Value]] = {turn: {} for turn in turn_of.values()}
    for slot, x in zip(result_slots, body.results, strict=True):
        if slots.get(x) != slot:
            wanted.setdefault(turn_of.get(x, FIRST), {})[slot] = x

    def is_inside(turn: Turn, x: Value) -> bool:
        return x in positions and (turn_of[x] == turn or _is_repeated(x))

    found = []
    for turn in sorted(wanted, reverse=True):
        results = list(wanted[turn].values())
        if not results:
            continue
        inside, read = regions.enclosed(set(), results, functools.partial(is_inside, turn))
        frees = []
        for x in read:
            if x not in slots:
                slots[x] = next(spare_slots)
                wanted[turn_of[x]][slots[x]] = x
                frees.append(slots[x])
        region = Region(tuple(read), tuple(sorted(inside, key=positions.__getitem__)), tuple(results))
        given = [specs[slots[x]] if slots[x] < count else x.spec for x in read]
        found.append(Segment(turn, region, given, [slots[x] for x in read], list(wanted[turn]), frees))
    return found[::-1]


def _is_repeated(value: Value) -> bool:
    """Return whether computing a value again in a later segment is better than keeping it beside its one operand."""
    if regions.is_free(value):
        return True
    if isinstance(value.op, Box) and not value.spec.pending:
        return not traffic(value.inputs[0].spec, value.spec)
    needs = zip(value.inputs, value.signature.inputs, strict=True)
    if not value.op.is_cheap or not all(same_layout(x.spec, need) for x, need in needs):
        return False
    large = {x for x in value.inputs if x.size == value.size and x.constant is None}
    return len(large) == 1 and sum(x.nbytes for x in large) <= max(value.nbytes, 4 * value.size)
