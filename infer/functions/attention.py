"""Attention as a composite of primitives, which serves for the gradients that its kernels do not give."""

import math

from nkern.infer import dtypes
from nkern.infer.functions.arithmetic import UNARY, astype, where, widen
from nkern.infer.functions.nn import softmax_gradient
from nkern.infer.functions.reductions import reduce, summed_to
from nkern.infer.functions.shapes import broadcast_to, expand_dims, reshape
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.attention import Attention, AttentionGradient


def spelled_out(op: Attention | AttentionGradient, index: int, *operands: Value) -> Value:
    """Return an op's result at position `index`, holding all the scores."""
    q, k, v, scale, *rest = operands
    g, heads = rest.pop() if isinstance(op, AttentionGradient) else None, q.shape[1]
    wide_k, wide_v = (_for_each_head(widen(x), heads) for x in (k, v))
    weights = _weights(widen(q) @ wide_k.mT * scale, rest, op.causal)
    if g is None:
        return astype(weights @ wide_v, q.dtype)
    slopes = softmax_gradient(widen(g) @ wide_v.mT, weights, -1)
    if index == 0:
        return slopes @ wide_k
    (batch, _, *rest_of), groups = (x := operands[index]).shape, k.shape[1]
    apart = slopes.mT @ widen(q) if index == 1 else weights.mT @ widen(g)
    apart = reshape(apart, (q.shape[0], groups, heads // max(groups, 1), *rest_of))
    return reshape(summed_to(apart, (batch, groups, 1, *rest_of)), x.shape)


def fused_gradients(op: Attention, g: Value, *operands: Value) -> list[Value | None]:
    """Return the gradients of all of attention's operands but a mask."""
    q, _, _, scale, *mask = operands
    for_q, for_k, for_v = g.graph.add_all(AttentionGradient(op.causal), [*operands, g])
    for_scale = reduce(for_q * widen(q), "sum", None, False)
    parts = [astype(part, q.dtype) for part in (for_q * scale, for_k * scale, for_v)]
    return [*parts, for_scale, *[None] * len(mask)]


def _weights(scores: Value, mask: list[Value], causal: bool) -> Value:
    graph, (length, keys) = scores.graph, scores.shape[2:]
    if mask:
        scores = where(mask[0], scores, -math.inf) if mask[0].dtype == dtypes.bool_ else scores + mask[0]
    if causal:
        rows, columns = graph.iota((length, 1), 0, scores.placement), graph.iota((1, keys), 1, scores.placement)
        scores = where(columns <= rows + (keys - length), scores, -math.inf)
    # A row that is wholly masked gives zeros.
    top = graph.stopped(reduce(scores, "max", -1))
    exponentials = UNARY["exp"](scores - where(top == -math.inf, 0, top))
    total = reduce(exponentials, "sum", -1)
    weights = exponentials * (1 / where(total == 0, 1, total))
    return graph.derive(weights, lambda g, y, _: [softmax_gradient(g, y, -1)], [scores])


def _for_each_head(x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    if groups in (1, heads):
        return x
    return reshape(broadcast_to(expand_dims(x, 2), (batch, groups, heads // groups, *rest)), (batch, heads, *rest))
