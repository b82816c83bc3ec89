"""Between a global tensor and its ranks' shards, each taken as a tensor of that rank alone. Nothing is sent."""

from dataclasses import dataclass, replace

from nkern.infer.errors import PlacementError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.op import Backward, Specs, Stated
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, P
from nkern.infer.layout.spec import TensorSpec


def part_spec(whole: TensorSpec, rank: int) -> TensorSpec:
    """Describe a rank's shard as a tensor."""
    shard = whole.shard(rank)
    if shard is None:
        raise PlacementError(f"rank {rank} holds no part of {whole}.")
    own = TensorSpec.create(shard.shape, whole.dtype, Placement(whole.placement.device, [rank]), B)
    return replace(own, batch_axis=whole.batch_axis, boxing_disabled=whole.boxing_disabled)


@dataclass(frozen=True)
class Part(Stated):
    """The shard of one `rank`."""

    name = "part"

    rank: int

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        whole = upstream[0].resolved()
        return OpSignature((whole,), part_spec(whole, self.rank))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        """Each rank that holds a copy adds its own gradient."""
        (whole,) = back.signature.inputs
        sbp = tuple(P if entry is B else entry for entry in whole.sbp)
        return back.g.graph.add(Join(replace(whole, sbp=sbp)), [back.g])

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.cast(context.inputs[0], context.dtype)


@dataclass(frozen=True)
class Join(Stated):
    """The tensor that `spec` describes, from its ranks' shards, with zeros for any rank that has no operand."""

    name = "join"
    arity = None

    spec: TensorSpec

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        needs = tuple(part_spec(self.spec, spec.placement.ranks[0]) for spec in upstream)
        for have, need in zip(upstream, needs, strict=True):
            if (have.shape, have.dtype, have.placement) != (need.shape, need.dtype, need.placement):
                raise PlacementError(f"the parts {list(upstream)} are not shards of {self.spec}.")
        return OpSignature(needs, self.spec)

    def gradient(self, back: Backward[Value], index: int) -> Value:
        graph = back.g.graph
        whole = graph.box(back.g, self.spec.resolved())
        return graph.add(Part(back.operands[index].placement.ranks[0]), [whole])

    def lower(self, context: LoweringContext) -> Node:
        if not context.inputs:
            return context.graph.constant(0, context.dtype, context.shard.shape)
        return context.graph.cast(context.inputs[0], context.dtype)
