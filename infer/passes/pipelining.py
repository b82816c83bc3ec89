"""Orders a pipeline's passes so that each stage, once the pipeline is full, alternates forward and backward ones.

Every rank follows this one order, so the blocking transfers between stages cannot deadlock. Each transfer comes at the
start of the pass that needs it, which is when the sender is between two passes too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.ir.phases import MicroBatches
from nkern.infer.layout.placement import Placement
from nkern.infer.primitives.loops import Result


class Turn(NamedTuple):
    """When an op runs for the first micro-batch. A forward pass takes 1 and a backward pass 2.

    Attributes:
        run: the call of `micro_batched` that it is in, or comes after.
        computes: False for a transfer, which comes before the rest of its pass.
    """

    run: int
    time: float
    computes: bool

    def of_part(self, part: int, stages: int) -> "Turn":
        """Return the turn of the same op for another micro-batch. Stage s holds `stages - s` parts at most."""
        if self.time < 0:
            return self
        is_filling = self.time + part < stages
        return self._replace(time=self.time + (part if is_filling else 3 * part))


FIRST = Turn(-1, 0, True)


def interleave(values: Sequence[Value]) -> list[Value]:
    """Order by their stages the ops of functions that run on one micro-batch, and so are in no loop."""
    runs = [run for run in dict.fromkeys(x.phase.run for x in values) if run and run.count == 1]
    if not runs or len({x.placement for x in values}) == 1:
        return list(values)
    return sorted(values, key=turns(values, {run: run.stages for run in runs}).__getitem__)


def turns(values: Sequence[Value], runs: Mapping[MicroBatches[Value], Sequence[Placement]]) -> dict[Value, Turn]:
    """Return each value's turn, given the stages of some runs. It is no earlier than those of its operands."""
    numbers = {run: at for at, run in enumerate(runs)}
    found: dict[Value, Turn] = {}
    latest = -1
    for value in values:
        run = value.phase.run
        if run in numbers:
            assert run is not None
            latest = max(latest, numbers[run])
        if not value.inputs or latest < 0:
            found[value] = FIRST
        elif run is None or run not in numbers:
            found[value] = Turn(latest, math.inf, not _is_transfer(value))
        else:
            is_ready = all(found.get(x, FIRST)[:2] <= (numbers[run], -1) for x in value.inputs)
            found[value] = Turn(numbers[run], _time(value, runs[run], is_ready), not _is_transfer(value))
    for value in reversed(values):
        turn = found[value]
        for x in value.inputs:
            if x in found:
                found[x] = min(found[x], turn._replace(computes=False) if _is_transfer(x) else turn)
    # A loop is no tensor, so it cannot be kept for a later turn to pick a result from.
    return {x: found[x.inputs[0] if isinstance(x.op, Result) else x] for x in found}


def _time(value: Value, stages: Sequence[Placement], is_ready: bool) -> float:
    is_staged = value.placement in stages or not stages
    if is_ready and (_is_transfer(value) or not is_staged):
        # Handing out the batch involves every stage, so it cannot wait until they are busy.
        return -1
    if not is_staged:
        return math.inf
    stage = stages.index(value.placement) if stages else 0
    return 3 * max(len(stages), 1) - 2 * stage - 2 if value.phase.is_backward else stage


def _is_transfer(value: Value) -> bool:
    return isinstance(value.op, Box) and value.placement is not value.inputs[0].placement
