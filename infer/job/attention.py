"""Attention as a composite of primitives. The op has a kernel of its own, and takes its gradient from this."""

import math

from nkern.infer import dtypes
from nkern.infer.job.arithmetic import UNARY, astype, where, widen
from nkern.infer.job.graph import Value
from nkern.infer.job.reductions import reduce
from nkern.infer.job.shapes import broadcast_to, expand_dims, reshape


def spelled_out(q: Value, k: Value, v: Value, scale: Value, *mask: Value, causal: bool) -> Value:
    """Return what the `attention` op does, holding all the scores."""
    graph, (_, heads, length, _), keys = q.graph, q.shape, k.shape[2]
    scores = widen(q) @ _for_each_head(widen(k), heads).mT * scale
    if mask:
        scores = where(mask[0], scores, -math.inf) if mask[0].dtype == dtypes.bool_ else scores + mask[0]
    if causal:
        rows, columns = graph.iota((length, 1), 0, q.placement), graph.iota((1, keys), 1, q.placement)
        scores = where(columns <= rows + (keys - length), scores, -math.inf)
    # A row that is wholly masked gives zeros.
    top = graph.stopped(reduce(scores, "max", -1))
    exponentials = UNARY["exp"](scores - where(top == -math.inf, 0, top))
    total = reduce(exponentials, "sum", -1)
    weights = exponentials * (1 / where(total == 0, 1, total))
    graph.derive(weights, lambda g, y, _: [y * (g - reduce(g * y, "sum", -1))], [scores])
    return astype(weights @ _for_each_head(widen(v), heads), q.dtype)


def _for_each_head(x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    if groups in (1, heads):
        return x
    return reshape(broadcast_to(expand_dims(x, 2), (batch, groups, heads // groups, *rest)), (batch, heads, *rest))
