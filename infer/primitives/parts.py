"""Between a global tensor and its ranks' shards, each taken as a tensor of that rank alone. Nothing is sent.

`part` gives the shard of its `rank`. `join` makes the tensor that its `spec` describes, with zeros for any rank that
has no operand.
"""

from dataclasses import replace

from nkern.infer.errors import PlacementError
from nkern.infer.ir.local import Node, Site
from nkern.infer.ir.op import Op, Specs, register
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec


def part_spec(whole: TensorSpec, rank: int) -> TensorSpec:
    """Describe a rank's shard as a tensor."""
    shard = whole.shard(rank)
    if shard is None:
        raise PlacementError(f"rank {rank} holds no part of {whole}.")
    own = TensorSpec.create(shard.shape, whole.dtype, Placement(whole.placement.device, [rank]), B)
    return replace(own, batch_axis=whole.batch_axis, boxing_disabled=whole.boxing_disabled)


def _part(config: OpConfig, upstream: Specs) -> OpSignature:
    return OpSignature((whole := upstream[0].resolved(),), part_spec(whole, config["rank"]))


def _join(config: OpConfig, upstream: Specs) -> OpSignature:
    needs = tuple(part_spec(config["spec"], spec.placement.ranks[0]) for spec in upstream)
    if any(
        (a.shape, a.dtype, a.placement) != (b.shape, b.dtype, b.placement) for a, b in zip(upstream, needs, strict=True)
    ):
        raise PlacementError(f"the parts {list(upstream)} are not shards of {config['spec']}.")
    return OpSignature(needs, config["spec"])


def _lower(config: OpConfig, site: Site) -> Node:
    graph = site.graph
    return graph.cast(site.inputs[0], site.dtype) if site.inputs else graph.constant(0, site.dtype, site.shard.shape)


register(Op("part", None, _lower, stated=_part))
register(Op("join", None, _lower, arity=None, stated=_join))
