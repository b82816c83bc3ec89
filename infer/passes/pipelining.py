"""Orders the micro-batches' ops so that each stage, once the pipeline is full, alternates forward and backward passes.

Every rank follows this one order, so the blocking transfers between stages cannot deadlock. Each transfer comes at the
start of the pass that needs it, which is when the sender is between two passes too. With one stage, this is gradient
accumulation.
"""

import functools
import math
from collections.abc import Sequence

from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.ir.phases import MicroBatches

# The run that an op is in or after, its time in that run, and whether it is anything but a transfer.
_Turn = tuple[int, float, bool]


def start_time(stages: int, stage: int, part: int, is_backward: bool) -> int:
    """Return when a pass starts, if a forward one takes 1 and a backward one 2. Stage s holds `stages - s` at most."""
    if is_backward:
        return 3 * stages - 2 * stage - 2 + 3 * part
    return stage + (part if part < stages - stage else 3 * part)


def interleave(values: Sequence[Value]) -> list[Value]:
    """Return the values in their new order."""
    runs = {run: at for at, run in enumerate(dict.fromkeys(x.phase.run for x in values if x.phase.run))}
    if not runs:
        return list(values)
    stages_of = functools.cache(lambda run: {place: at for at, place in enumerate(run.stages)})
    turns: dict[Value, _Turn] = {}
    latest: MicroBatches | None = None
    for value in values:
        run, part, is_backward = value.phase
        latest = run if run and (latest is None or runs[run] > runs[latest]) else latest
        if latest is None or not value.inputs:
            turns[value] = (-1, 0, True)
            continue
        stages, time = stages_of(run) if run else {}, math.inf
        is_staged = value.placement in stages or not stages
        if run and (_is_transfer(value) or not is_staged) and _are_ready(value.inputs, turns, runs[run]):
            # Handing out the batch involves every stage, so it cannot wait until they are busy.
            time = -1
        elif run and is_staged:
            time = start_time(len(stages) or 1, stages.get(value.placement, 0), part, is_backward)
        turns[value] = (runs[run or latest], time, not _is_transfer(value))
    # Whatever an op reads comes no later than it does, so the order is valid for any graph.
    for value in reversed(values):
        for x in value.inputs:
            turns[x] = min(turns[x], (*turns[value][:2], turns[value][2] and not _is_transfer(x)))
    return sorted(values, key=turns.__getitem__)


def _is_transfer(value: Value) -> bool:
    return isinstance(value.op, Box) and value.placement is not value.inputs[0].placement


def _are_ready(inputs: Sequence[Value], turns: dict[Value, _Turn], run: int) -> bool:
    return all(turns[x][:2] <= (run, -1) for x in inputs)
