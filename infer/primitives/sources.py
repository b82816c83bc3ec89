"""Ops whose configuration states their result: inputs, constants, counters and boxing."""

from nkern.infer import dtypes
from nkern.infer.ir.local import Node, Site
from nkern.infer.ir.op import Op, register
from nkern.infer.ir.signature import OpConfig


def _lower_input(config: OpConfig, site: Site) -> Node:
    return site.graph.add("input", (), site.shard.shape, site.dtype, index=config["index"])


def _lower_constant(config: OpConfig, site: Site) -> Node:
    return site.graph.constant(config["value"], site.dtype, site.shard.shape)


def _lower_iota(config: OpConfig, site: Site) -> Node:
    axis, shape = config["axis"], site.shard.shape
    line = site.graph.add("iota", (), (shape[axis],), dtypes.int64, start=site.shard.offsets[axis])
    return site.graph.cast(site.graph.reindex(line, [(axis, 0, 1)], shape), site.dtype)


def _lower_box(config: OpConfig, site: Site) -> Node:
    # The signature asks for the operand in the result's layout, so the planner has already moved it.
    return site.inputs[0]


register(Op("input", None, _lower_input, arity=0))
register(Op("constant", None, _lower_constant, arity=0))
register(Op("iota", None, _lower_iota, arity=0))
register(Op("box", None, _lower_box))
