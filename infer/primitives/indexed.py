"""The `gather` primitive, which is `np.take_along_axis` with zero for a position out of range, and its transpose.

That zero is what lets the gathered axis be split: each rank supplies the positions that it holds, and the
result is a pending sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, broadcast_shapes
from nkern.infer.errors import DTypeError, ShapeError
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.factors import numbered, parse
from nkern.infer.ir.local import LocalGraph, LoweringContext, Node
from nkern.infer.ir.op import Backward, Factored, Form, Specs
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import imag, joined, real, where
from nkern.infer.primitives.movement import broadcast_to, zeros

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value

_RUN = 4096


@dataclass(frozen=True)
class Gather(Factored):
    """The elements of the first operand at the positions along `axis` that the second gives."""

    name = "gather"
    arity = 2

    axis: int

    def form(self, inputs: Specs, output: int) -> Form:
        data, index = inputs
        axis = as_axis(self.axis, data.ndim)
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

    def gradient(self, back: Backward[Value], index: int) -> Value:
        g = back.g
        data, positions = back.operands
        axis = self.axis % g.ndim
        if g.shape == (*data.shape[:axis], 1, *data.shape[axis + 1 :]):
            return where(g.graph.iota(data.shape, axis, g.placement) == positions, g, 0)
        # The first operand only says how the result is split: as the data was when it was read.
        layout = zeros(replace(back.signature.inputs[0], batch_axis=None, dtype=dtypes.part(g.dtype)), g)

        def scattered(values: Value) -> Value:
            return g.graph.add(ScatterAdd(axis), [layout, positions, values])

        return joined(scattered(real(g)), scattered(imag(g))) if dtypes.is_complex(g.dtype) else scattered(g)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return Cost(0, 2 * signature.output.shard_bytes, signature.output.shard_size)

    def lower(self, context: LoweringContext) -> Node:
        graph, shape = context.graph, context.shard.shape
        data, index = context.inputs
        axis = self.axis % len(shape)
        if data.shape[axis] == 0:
            return graph.constant(dtypes.identity("sum", context.dtype), context.dtype, shape)
        index = _in_shard(context, index, axis)
        data = graph.broadcast(data, (*shape[:axis], data.shape[axis], *shape[axis + 1 :]))
        return graph.cast(graph.gather(graph.broadcast(index, shape), data, axis), context.dtype)


def _in_shard(context: LoweringContext, index: Node, axis: int) -> Node:
    offset, graph = context.input_shards[0].offsets[axis], context.graph
    return (
        graph.map(scalar_ops.subtract, [index, graph.constant(offset, dtypes.int64)], dtypes.int64, index.shape)
        if offset
        else index
    )


@dataclass(frozen=True)
class ScatterAdd(Factored):
    """Adds each value to zeros, at the place that `Gather` would read it from.

    Its operands are a tensor that gives only the result's shape and layout, the positions and the values.
    """

    name = "scatter_add"
    arity = 3

    axis: int

    def form(self, inputs: Specs, output: int) -> Form:
        layout, index, values = inputs
        gathered = Gather(self.axis).form([layout, index], 0)
        if (values.shape, values.dtype) != (gathered.shape, gathered.dtype):
            raise ShapeError(f"the values must be {gathered.shape} {gathered.dtype}, as if they had been gathered.")
        if not dtypes.is_float(layout.dtype) and layout.dtype not in (dtypes.int64, dtypes.uint64):
            raise DTypeError(
                f"only floats and 64-bit integers can be scattered, not {layout.dtype}.", "Cast them with astype."
            )
        whole = numbered(layout.ndim, source=[as_axis(self.axis, layout.ndim)])
        plain = numbered(layout.ndim)
        factors = parse(f"{whole}, {plain}, {plain} -> {whole}", [spec.shape for spec in inputs], layout.shape)
        return Form(layout.shape, layout.dtype, factors, linear=(2,))

    def gradient(self, back: Backward[Value], index: int) -> Value | None:
        if index != 2:
            return None
        _, positions, values = back.operands
        return broadcast_to(values.graph.add(Gather(self.axis), [back.g, positions]), values.shape)

    def lower(self, context: LoweringContext) -> Node:
        graph, shape, (_, index, values) = context.graph, context.shard.shape, context.inputs
        axis = self.axis % len(shape)
        if not values.size or 0 in shape:
            return graph.constant(0, context.dtype, shape)
        # Along the kernel's first axis each item has positions of its own. The second collides, and the third shares.
        colliding = [a for a, extent in enumerate(shape) if a == axis or extent != values.shape[a]]
        own, sharing = (
            [a for a in range(len(shape)) if a not in colliding and (index.shape[a] == 1) == s] for s in (0, 1)
        )
        batch, count, width = (math.prod(values.shape[a] for a in axes) for axes in (own, colliding, sharing))
        order = [*own, *colliding, *sharing]
        spread = tuple(1 if a in sharing else extent for a, extent in enumerate(values.shape))
        operands = [
            graph.reshape(graph.transpose(x, order), (batch, count, columns))
            for x, columns in [(graph.broadcast(_in_shard(context, index, axis), spread), 1), (values, width)]
        ]
        sums = graph.reshape(_scattered(graph, operands, shape[axis]), tuple(shape[a] for a in order))
        return graph.cast(graph.transpose(sums, [order.index(a) for a in range(len(shape))]), context.dtype)


def _scattered(graph: LocalGraph, operands: Sequence[Node], rows: int) -> Node:
    """Many items for few rows are added in runs, which threads can share, and in which a float32 sum cannot stall."""
    batch, count, _ = operands[1].shape
    dtype = dtypes.widened(operands[1].dtype)
    runs = count // (run := max(_RUN, 8 * rows))
    if runs < 2 or batch > 1:
        return graph.scatter_add(operands[0], operands[1], rows)
    stacks = [
        graph.reshape(graph.window(x, (0, 0, 0), (1, runs * run, x.shape[2])), (runs, run, x.shape[2]))
        for x in operands
    ]
    sums = graph.reduce("sum", graph.scatter_add(stacks[0], stacks[1], rows), [0], dtype)
    rest = [graph.window(x, (0, runs * run, 0), (1, count % run, x.shape[2])) for x in operands]
    return graph.map(scalar_ops.add, [sums, _scattered(graph, rest, rows)], dtype, sums.shape) if count % run else sums
