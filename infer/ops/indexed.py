"""The `gather` primitive: `np.take_along_axis`, with zero for a position that is out of range.

That zero is what lets the gathered axis be split: each rank supplies the positions that it holds, and the
result is a pending sum.
"""

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, broadcast_shapes
from nkern.infer.errors import DTypeError, ShapeError
from nkern.infer.ops.factors import numbered, parse
from nkern.infer.ops.local import Node, Site
from nkern.infer.ops.record import Form, Op, Specs, register
from nkern.infer.signature import OpConfig


def _form(config: OpConfig, inputs: Specs) -> Form:
    data, index = inputs
    axis = as_axis(config["axis"], data.ndim)
    if index.dtype != dtypes.int64:
        raise DTypeError(f"positions must be int64, not {index.dtype}.", "Cast them with astype.")
    if index.ndim != data.ndim:
        raise ShapeError(
            f"the indices have {index.ndim} axes and the data {data.ndim}.", "Give both the same number of axes."
        )
    shape = broadcast_shapes((*data.shape[:axis], 1, *data.shape[axis + 1 :]), index.shape)
    plain = numbered(data.ndim)
    factors = parse(f"{numbered(data.ndim, source=[axis])}, {plain} -> {plain}", [data.shape, index.shape], shape)
    return Form(shape, data.dtype, factors, linear=(0,))


def _lower(config: OpConfig, site: Site) -> Node:
    graph, shape = site.graph, site.shard.shape
    data, index = site.inputs
    axis = config["axis"] % len(shape)
    if data.shape[axis] == 0:
        return graph.constant(dtypes.identity("sum", site.dtype), site.dtype, shape)
    if site.input_shards[0].offsets[axis]:
        first = graph.constant(site.input_shards[0].offsets[axis], dtypes.int64)
        index = graph.map("subtract", [index, first], dtypes.int64, index.shape)
    data = graph.broadcast(data, (*shape[:axis], data.shape[axis], *shape[axis + 1 :]))
    return graph.cast(
        graph.add("gather", [graph.broadcast(index, shape), data], shape, data.dtype, axis=axis), site.dtype
    )


register(Op("gather", _form, _lower, arity=2))
