"""Primitives that sum over a factor: `reduce` and `matmul`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_axes, broadcast_shapes
from nkern.infer.errors import ArgumentError, DTypeError, ShapeError
from nkern.infer.ir import cost
from nkern.infer.ir.builtin import summed_to
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.devices import ABILITIES
from nkern.infer.ir.factors import numbered, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LocalGraph, LoweringContext, Node
from nkern.infer.ir.op import Backward, Factored, Form, Specs
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import REDUCTIONS
from nkern.infer.primitives import scalar_ops, scans
from nkern.infer.primitives.elementwise import astype, where, widen
from nkern.infer.primitives.movement import Transpose, broadcast_to
from nkern.infer.primitives.pairwise import is_pairwise, written_out
from nkern.infer.primitives.scalar_ops import multiply


@dataclass(frozen=True)
class Reduce(Factored):
    """The "sum", "prod", "max" or "min" over `axes`, which stay, with extent 1."""

    name = "reduce"

    kind: str
    axes: tuple[int, ...]

    def form(self, inputs: Specs, output: int) -> Form:
        (x,) = inputs
        kind = self.kind
        axes = as_axes(self.axes, x.ndim)
        if kind not in REDUCTIONS:
            raise ArgumentError(f"there is no reduction {kind!r}.", f"The reductions are {', '.join(REDUCTIONS)}.")
        if kind != "sum":
            dtypes.check_ordered(x.dtype)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        factors = parse(f"{numbered(x.ndim)} -> {numbered(x.ndim, _=axes)}", [x.shape], shape, kind)
        return Form(shape, x.dtype, factors, linear=(0,) if kind == "sum" else ())

    def gradient(self, back: Backward[Value], index: int) -> Value:
        g = back.g
        (x,) = back.operands
        if self.kind == "sum":
            return broadcast_to(g, x.shape)
        if self.kind == "prod":
            return astype(g * _product_of_others(x, self.axes), x.dtype)
        # Ties share it evenly. If there are NaNs, they are what the result came from.
        hits = (x == back.result) | (x != x)
        count = astype(hits, dtypes.widened(x.dtype)).sum(self.axes, keepdims=True)
        return astype(where(hits, widen(g) / count, 0), x.dtype)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        (x,) = signature.inputs
        work = Cost.of_memory(signature).work
        seconds = cost.elementwise_seconds(work, cost.REDUCTION_COSTS[self.kind], x.dtype, profile)
        return Cost(seconds, int(cost.UNFUSED_SHARE * x.shard_bytes), work)

    def lower(self, context: LoweringContext) -> Node:
        (x,) = context.inputs
        axes = as_axes(self.axes, len(x.shape))
        if self.kind == "sum" and len(axes) == 1 and is_pairwise(x, axes[0]):
            return context.graph.cast(written_out(context.graph, x, axes[0]), context.dtype)
        return context.graph.reduce(self.kind, x, axes, context.dtype)


def _product_of_others(x: Value, axes: Sequence[int]) -> Value:
    """Return, for each element, the product of the others along some axes, in 64 bits.

    Dividing the whole product by the element would fail at 0, and wherever that product overflows or underflows.
    """
    x = astype(x, scans.running_type(x.dtype))
    others = _products_around(x, axes)
    is_zero = astype(x == 0, dtypes.int64)
    has_zero = x.graph.add(Reduce("sum", tuple(axes)), [is_zero]) > is_zero
    # A zero among the others makes their product 0, even if the rest of it has overflowed.
    return where(has_zero & (others != others), 0, others)


def _products_around(x: Value, axes: Sequence[int]) -> Value:
    *outer, axis = axes
    others = scans.product_before(x, axis, False) * scans.product_before(x, axis, True)
    if not outer:
        return others
    return others * _products_around(x.graph.add(Reduce("prod", (axis,)), [x]), outer)


@dataclass(frozen=True)
class Matmul(Factored):
    """The matrix multiplication of two stacks of matrices."""

    name = "matmul"
    arity = 2
    is_heavy = True
    is_fusible = False

    def form(self, inputs: Specs, output: int) -> Form:
        a, b = inputs
        if a.dtype != b.dtype or dtypes.is_complex(a.dtype):
            raise DTypeError("the operands must share one real dtype.", "Cast them with astype.")
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            fix = "The first operand's columns must be as many as the second's rows: transpose or reshape one."
            raise ShapeError(f"shapes {a.shape} and {b.shape} cannot be multiplied.", fix)
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return Form(shape, a.dtype, parse("... m k, ... k n -> ... m n", [a.shape, b.shape], shape))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        g = back.g
        a, b = back.operands
        if index == 0:
            return summed_to(g @ b.mT, a.shape)
        can_join_rows = all(entry.axis in (None, 0, x.ndim - 1) for x in (a, g) for entry in x.sbp)
        if math.prod(b.shape[:-2]) != 1 or not can_join_rows:
            return summed_to(a.mT @ g, b.shape)
        # A weight's gradient is one matmul over all the rows, where joining them moves no data.
        a, g = (x.reshape((math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, g))
        # A transposed weight's gradient is made transposed, so that the weight's own is row-major.
        product = (g.mT @ a).mT if isinstance(b.op, Transpose) else a.mT @ g
        return product.reshape(b.shape)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        a, b = signature.inputs
        rows, depth = a.shard_shape[-2:]
        work = signature.output.shard_size * depth
        # The kernel for a few rows packs nothing.
        packed = b.shard_size if rows > 16 else 0
        return Cost(cost.matmul_seconds(work, packed, b.dtype, profile), Cost.of_memory(signature).nbytes, work)

    def lower(self, context: LoweringContext) -> Node:
        graph = context.graph
        shape = context.shard.shape
        if context.inputs[0].shape[-1] == 0:
            return graph.constant(0, context.dtype, shape)
        a, b = (graph.broadcast(x, shape[:-2] + x.shape[-2:]) for x in context.inputs)
        if not (dtypes.is_float(a.dtype) or ABILITIES[graph.device].has_integer_matmul):
            return _sum_of_products(graph, a, b, shape)
        if _is_dot(a, b):
            terms = graph.map(multiply, [a, graph.transpose(b, (1, 0))], a.dtype, a.shape)
            return graph.reduce("sum", terms, [1], context.dtype)
        return graph.cast(graph.matmul(a, b, dtypes.widened(a.dtype)), context.dtype)


def _sum_of_products(graph: LocalGraph, a: Node, b: Node, shape: Shape) -> Node:
    """Return a matmul as a reduction over one more axis."""
    *lead, m, n, k = ((axis, 0, 1) for axis in range(len(shape) + 1))
    domain = (*shape, a.shape[-1])
    factors = [graph.reindex(a, [*lead, m, k], domain), graph.reindex(b, [*lead, k, n], domain)]
    products = graph.map(scalar_ops.multiply, factors, a.dtype, domain)
    return graph.reshape(graph.reduce("sum", products, [len(shape)], a.dtype), shape)


def _is_dot(a: Node, b: Node) -> bool:
    """Return whether a matmul is one sum of products. As a reduction, that starts sooner, and fuses."""
    is_dot = len(a.shape) == 2 and a.shape[0] == b.shape[-1] == 1
    return is_dot and a.device == "cpu" and a.dtype == b.dtype and a.dtype in (dtypes.float32, dtypes.float64)
