"""The cost model for ops and boxings that have not been fused yet: the seconds that their busiest rank takes."""

import functools
import itertools
import math

from nkern.infer.ir.launch_cost import LEAST_WORK, Demand, alone
from nkern.infer.ir.op import Op
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.placement import Placement, ranks_of
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import is_all_reduce, moving_axes, stage_bytes, stages


def op_seconds(op: Op, signature: OpSignature, speeds: Speeds) -> float:
    profile = speeds.on(signature.output.placement.device)
    asked = op.cost(signature, profile)
    if asked is None:
        return 0
    return alone(Demand(asked.seconds, asked.nbytes, max(asked.work // LEAST_WORK, 1)), profile)


def boxing_price(source: TensorSpec, target: TensorSpec, speeds: Speeds) -> tuple[float, int]:
    """Return the time of a boxing, and the bytes that its result takes beside its source."""
    seconds = 0.0
    held = 0
    for a, b in itertools.pairwise((source, *stages(source, target))):
        sent = stage_bytes(a, b)
        device = b.placement.device
        is_padded = any(new.pending and new is not old for old, new in zip(a.sbp, b.sbp, strict=False))
        if sent:
            axes = moving_axes(a, b) if a.placement is b.placement else None
            busiest = sent / b.placement.size * max(_skew(a), _skew(b))
            seconds += speeds.sending(busiest, _ranks(a.placement, b.placement, axes), device)
        if sent or is_padded:
            held = b.shard_bytes
            # An exchange also copies what the rank keeps.
            kept = 0 if is_all_reduce(a, b) else 2 * (held if is_padded else min(held, a.shard_bytes))
            if a.pending and not b.pending and any(entry.axis for entry in b.sbp):
                # Addends that are cut across their rows are stacked before they are added.
                kept += 2 * a.shard_bytes
            seconds += kept / speeds.on(device).speed(kept, speeds.on(device).cores)
    return seconds, held


def _skew(spec: TensorSpec) -> float:
    """Return the largest shard's size over the mean."""
    return spec.shard_size * math.prod(len(cuts) - 1 for cuts in spec.cuts) / max(spec.size, 1)


@functools.lru_cache(maxsize=256)
def _ranks(source: Placement, target: Placement, axes: tuple[int, ...] | None) -> tuple[int, ...]:
    return ranks_of([source, target]) if axes is None else source.neighbours(source.ranks[0], axes)
