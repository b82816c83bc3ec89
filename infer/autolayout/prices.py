"""The cost model for ops and boxings that have not been fused yet: the seconds that their busiest rank takes."""

import functools
import itertools
import math

from nkern.infer.ir.builtin import Source
from nkern.infer.ir.op import Op
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.placement import Placement, ranks_of
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import is_all_reduce, moving_axes, stage_bytes, stages
from nkern.infer.passes import cost
from nkern.infer.primitives.attention import Attention, AttentionGradient
from nkern.infer.primitives.calls import Call, CallEach
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.indexed import Gather
from nkern.infer.primitives.reduction import Matmul, Reduce

# Most elementwise ops are fused, and then neither store their result nor load their operands.
_STORED = 0.5


def op_seconds(op: Op, signature: OpSignature, speeds: Speeds) -> float:
    """Return the time of an op."""
    if op.is_view or isinstance(op, Source):
        return 0
    inputs, output = signature.inputs, signature.output
    profile, size = speeds.on(output.placement.device), max(x.shard_size for x in (*inputs, output))
    nbytes, work = sum(x.shard_bytes for x in (*inputs, output)), size
    if isinstance(op, Matmul):
        (rows, depth), b = inputs[0].shard_shape[-2:], inputs[1]
        work = output.shard_size * depth
        seconds = cost.product_seconds(work, b.shard_size * (rows > 16), b.dtype, profile)
    elif isinstance(op, Attention | AttentionGradient):
        (*lead, width), keys = inputs[0].shard_shape, inputs[1].shape[2]
        scores = math.prod(lead) * keys // (1 + op.causal)
        # Each of the three gradients bears a third of the five products that give them all.
        products, work = 2 if isinstance(op, Attention) else 5 / 3, scores * width
        seconds = products * cost.scores_seconds(scores, width, inputs[1].shard_size, inputs[0].dtype, profile)
    elif isinstance(op, Map | Reduce):
        seconds = (
            size * cost.weight(op.function if isinstance(op, Map) else op.kind, inputs[-1].dtype) / profile.arithmetic
        )
        nbytes = int(_STORED * (output if isinstance(op, Map) else inputs[0]).shard_bytes)
    elif isinstance(op, Gather):
        seconds, nbytes, work = 0, 2 * output.shard_bytes, output.shard_size
    else:
        seconds = size * 8 * size.bit_length() / profile.arithmetic if isinstance(op, Call | CallEach) else 0
    return cost.alone(cost.Demand(seconds, nbytes, max(work // cost.LEAST_WORK, 1)), profile)


def boxing_price(source: TensorSpec, target: TensorSpec, speeds: Speeds) -> tuple[float, int]:
    """Return the time of a boxing, and the bytes that its result takes beside its source."""
    seconds, held = 0.0, 0
    for a, b in itertools.pairwise((source, *stages(source, target))):
        sent, device = stage_bytes(a, b), b.placement.device
        is_padded = any(new.pending and new is not old for old, new in zip(a.sbp, b.sbp, strict=False))
        if sent:
            axes = moving_axes(a, b) if a.placement is b.placement else None
            seconds += speeds.sending(
                sent / b.placement.size * max(_skew(a), _skew(b)), _ranks(a.placement, b.placement, axes), device
            )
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
