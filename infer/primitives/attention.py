"""The `attention` op, a composite with its own kernel, and its gradient.

Its operands are q, k, v, a 0-d scale and perhaps a mask. `attention_gradient` takes the result's gradient after those,
and gives those of q, k and v, in float32 or wider and with the first two still to be multiplied by the scale, unless it
is `finished`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, DTypeError, ShapeError
from nkern.infer.ir import cost
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.devices import ABILITIES
from nkern.infer.ir.factors import Axes, Axis, Factors, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LocalGraph, LoweringContext, Node
from nkern.infer.ir.op import Backward, Factored, Form, Specs
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import attention_fallback, attention_flash
from nkern.infer.primitives.attention_tiles import TiledAttention
from nkern.infer.primitives.elementwise import astype, widen
from nkern.infer.primitives.scalar_ops import multiply

_LAYOUT = "Pass q as (batch, heads, length, width), and k and v as (batch, heads or a divisor of it, keys, width)."


@dataclass(frozen=True)
class Attention(Factored):
    """A query that sees no key gives zeros, or NaN if the op is `strict`."""

    name = "attention"
    arity = None
    is_heavy = True
    is_fusible = False

    causal: bool
    strict: bool = False

    def form(self, inputs: Specs, output: int) -> Form:
        _check_shapes(inputs)
        _check_dtypes(*inputs)
        q, k, v = inputs[:3]
        shape = (*q.shape[:3], v.shape[3])
        terms = ["b h q _", "b g _ _", "b g _ w", "", "b h q _"][: len(inputs)]
        factors = parse(f"{','.join(terms)} -> b h q w", [spec.shape for spec in inputs], shape)
        return Form(shape, q.dtype, _join_head_factors(factors, q.shape[1], k.shape[1]))

    def gradients(self, back: Backward[Value]) -> Sequence[Value | None]:
        if any(back.wanted[4:]):
            # The kernel gives no gradient for a mask.
            return back.differentiate(functools.partial(attention_fallback.attention, self.causal))
        q, _, v, scale, *mask = back.operands
        if _suits_flash(q.placement.device, q.dtype, q.shape[3], v.shape[3]) and not back.wanted[3]:
            finished = q.graph.add_all(AttentionGradient(self.causal, finished=True), [*back.operands, back.g])
            return [*finished, None, *[None] * len(mask)]
        for_q, for_k, for_v = q.graph.add_all(AttentionGradient(self.causal), [*back.operands, back.g])
        for_scale = (for_q * widen(q)).sum()
        parts = [astype(part, q.dtype) for part in (for_q * scale, for_k * scale, for_v)]
        return [*parts, for_scale, *[None] * len(mask)]

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return _cost(2, self.causal, signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        graph = context.graph
        shape = context.shard.shape
        q, k, v, _, *mask = context.inputs
        if k.shape[2] == 0 or 0 in shape:
            return graph.constant(0, context.dtype, shape)
        reach = _reach(self.causal, context)
        is_fused = _suits_flash(graph.device, q.dtype, q.shape[3], v.shape[3]) or _has_few_queries(q, v, graph.device)
        if is_fused and not self.strict:
            return attention_flash.forward(graph, context.inputs, reach)[0]
        operands = _split_heads(graph, context.inputs)
        if ABILITIES[graph.device].has_attention_kernel:
            result = graph.attention(operands, context.dtype, reach, self.strict)
        else:
            result = TiledAttention(graph, operands, reach, mask, self.strict).forward()
        return graph.reshape(result, shape)


@dataclass(frozen=True)
class AttentionGradient(Factored):
    """The gradients of q, k and v. If they are `finished`, they are scaled and rounded, as a flash kernel can do."""

    name = "attention_gradient"
    arity = None
    is_heavy = True
    is_fusible = False
    output_attribute = "operand"

    causal: bool
    finished: bool = False

    @property
    def result_count(self) -> int:
        return 3

    def form(self, inputs: Specs, output: int) -> Form:
        *operands, g = inputs
        forward = Attention(self.causal).form(operands, 0)
        if (g.shape, g.dtype) != (forward.shape, forward.dtype):
            raise ArgumentError("it needs a gradient like attention's result.")
        # The weights' gradient sums over the values' width, so that is whole.
        axes = list(forward.factors.inputs)
        axes[2] = (*axes[2][:3], None)
        axes.append((*forward.factors.output[:3], None))
        factors = replace(forward.factors, inputs=tuple(axes), output=axes[output])
        return Form(inputs[output].shape, g.dtype if self.finished else dtypes.widened(g.dtype), factors)

    def gradients(self, back: Backward[Value]) -> Sequence[Value | None]:
        gradient = attention_fallback.finished_gradient if self.finished else attention_fallback.gradient
        return back.differentiate(functools.partial(gradient, self.causal, back.output))

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        # Each of the three results bears a third of the five matmuls that give them all.
        return _cost(5 / 3, self.causal, signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        """One step gives all three gradients."""
        graph = context.graph
        shape = context.shard.shape
        _, k, *_, g = context.inputs
        if k.shape[2] == 0 or 0 in shape or not g.size:
            return graph.constant(0, context.dtype, shape)
        key = (self, *context.inputs)
        if key not in graph.shared:
            graph.shared[key] = self._lower_all(context)
        gradient = graph.shared[key][context.output]
        if context.output > 0:
            # Any query heads that share a key head are added up, and the batch if k and v were broadcast along it.
            members = [2] if len(gradient.shape) == 5 else []
            gradient = graph.reduce("sum", gradient, [0, *members] if shape[0] == 1 else members, context.dtype)
        return graph.reshape(graph.cast(gradient, context.dtype), shape)

    def _lower_all(self, context: LoweringContext) -> list[Node]:
        graph = context.graph
        *inputs, g = context.inputs
        q, _, v, scale, *_ = inputs
        reach = _reach(self.causal, context)
        if _suits_flash(graph.device, q.dtype, q.shape[3], v.shape[3]):
            return attention_flash.backward(graph, inputs, g, reach, self.finished, self._flash_types(context))
        operands = _split_heads(graph, inputs)
        g = graph.reshape(g, operands[0].shape[:3] + g.shape[2:])
        if ABILITIES[graph.device].has_attention_kernel:
            gradients = graph.attention_gradient([*operands[:4], g, *operands[4:]], scale.dtype, reach)
        else:
            gradients = TiledAttention(graph, operands, reach, inputs[4:], is_strict=False).backward(g)
        if self.finished:
            gradients[:2] = (graph.map(multiply, [x, scale], x.dtype, x.shape) for x in gradients[:2])
        return gradients

    def _flash_types(self, context: LoweringContext) -> list[DType]:
        """Return the dtypes in which the kernels write. A gradient is rounded only once its sum is complete."""
        q, k, *_ = context.input_specs
        if not self.finished:
            return [dtypes.float32] * 3
        is_partial = any(
            for_q.axis is not None and for_k.axis is None for for_q, for_k in zip(q.sbp, k.sbp, strict=True)
        )
        for_keys = dtypes.float32 if is_partial or k.shape[0] != q.shape[0] else q.dtype
        return [q.dtype, for_keys, for_keys]


def _has_few_queries(q: Node, v: Node, device: str) -> bool:
    """Return whether it suits the kernel for decoding in float32, which gives each query a block of its own."""
    fits = all(0 < width <= ABILITIES[device].flash_width and width % 4 == 0 for width in (q.shape[3], v.shape[3]))
    return fits and q.dtype == dtypes.float32 and q.shape[2] <= 4


def _suits_flash(device: str, dtype: DType, *widths: int) -> bool:
    is_half = dtypes.widened(dtype) != dtype
    return is_half and all(0 < width <= ABILITIES[device].flash_width for width in widths)


def _check_shapes(inputs: Specs) -> None:
    if len(inputs) not in (4, 5) or any(spec.ndim != 4 for spec in inputs[:3]):
        raise ShapeError("q, k and v must each have four axes.", _LAYOUT)
    q, k, v, scale, *masks = inputs
    if scale.ndim:
        raise ShapeError(f"the scale has shape {scale.shape}.", "Pass one number.")
    batch, heads, length, width = q.shape
    groups, keys = k.shape[1:3]
    if k.shape[:3] != v.shape[:3] or k.shape[0] not in (1, batch) or k.shape[3] != width:
        raise ShapeError(f"q {q.shape}, k {k.shape} and v {v.shape} do not fit together.", _LAYOUT)
    if groups != heads and (not groups or not heads or heads % groups):
        raise ShapeError(f"{heads} query heads cannot share {groups} key heads evenly.", _LAYOUT)
    scores = (batch, heads, length, keys)
    for mask in masks:
        if mask.ndim != 4 or any(extent not in (1, full) for extent, full in zip(mask.shape, scores, strict=True)):
            raise ShapeError(f"the mask {mask.shape} does not broadcast to the scores {scores}.", "Reshape the mask.")


def _check_dtypes(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, scale: TensorSpec, mask: TensorSpec | None = None
) -> None:
    wide = dtypes.widened(q.dtype)
    if not dtypes.is_float(q.dtype) or (k.dtype, v.dtype, scale.dtype) != (q.dtype, q.dtype, wide):
        raise DTypeError("q, k and v must share one floating-point dtype.", "Cast them with astype.")
    if mask is not None and mask.dtype not in (dtypes.bool_, wide):
        raise DTypeError(f"a mask must be bool or floating-point, not {mask.dtype}.", "Cast it with astype.")


def _join_head_factors(factors: Factors, heads: int, groups: int) -> Factors:
    """Make one factor of the query heads "h" and the key heads "g", so that queries stay with their key head."""
    extents = {name: extent for name, extent in factors.extents.items() if name != "g"}
    renamed: dict[str, Axis | None]
    if groups == 1 and heads != 1:
        # A single key head is simply broadcast.
        renamed = {"h": Axis("h"), "g": None}
        extents["h"] = heads
    else:
        renamed = {"h": Axis("h", heads // groups if groups else 1), "g": Axis("h")}
        extents["h"] = groups

    def rename(axes: Axes) -> Axes:
        return tuple(axis and renamed.get(axis.factor, axis) for axis in axes)

    return Factors(tuple(map(rename, factors.inputs)), rename(factors.output), extents)


def _cost(matmuls: float, causal: bool, signature: OpSignature, profile: DeviceProfile) -> Cost:
    q, k = signature.inputs[:2]
    *lead, width = q.shard_shape
    scores = math.prod(lead) * k.shape[2] // (2 if causal else 1)
    seconds = matmuls * cost.scores_seconds(scores, width, k.shard_size, q.dtype, profile)
    return Cost(seconds, Cost.of_memory(signature).nbytes, scores * width)


def _split_heads(graph: LocalGraph, inputs: Sequence[Node]) -> list[Node]:
    """Make the heads two axes, the key heads and the queries for each, so that sharing a key head is broadcasting."""
    q, k, v, scale, *masks = inputs
    batch, heads, length, _ = q.shape
    groups, keys = k.shape[1:3]
    lead = (batch, groups, heads // groups)
    skipping_queries = [(axis, 0, 1) for axis in (0, 1, 3, 4)]
    operands = [
        graph.reshape(q, lead + q.shape[2:]),
        graph.reindex(k, skipping_queries, lead + k.shape[2:]),
        graph.reindex(v, skipping_queries, lead + v.shape[2:]),
        graph.broadcast(scale, (*lead, 1, 1)),
    ]
    for mask in masks:
        mask_heads = lead[1:] if mask.shape[1] == heads else (1, 1)
        split = graph.reshape(mask, (mask.shape[0], *mask_heads, *mask.shape[2:]))
        operands.append(graph.broadcast(split, (*lead, length, keys)))
    return operands


def _reach(causal: bool, context: LoweringContext) -> int:
    """Return how many keys this rank's first query sees. Each later query sees one more."""
    keys = context.inputs[1].shape[2]
    if not causal:
        return keys
    # Causal attention aligns the last query with the last key.
    later_queries = context.input_specs[0].shape[2] - context.input_shards[0].offsets[2] - 1
    return keys - later_queries
