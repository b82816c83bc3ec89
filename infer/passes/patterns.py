"""Finds attention that was spelled out, as `softmax(q @ k.mT * scale + mask) @ v`, and gives it the fused kernel."""

import collections
import math
from collections.abc import Sequence

from nkern.infer import dtypes
from nkern.infer.errors import Error
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives.attention import Attention
from nkern.infer.primitives.elementwise import Map, scalar_op, where
from nkern.infer.primitives.movement import Reshape, Transpose
from nkern.infer.primitives.reduction import Matmul
from nkern.infer.primitives.scalar_ops import add, divide, multiply


def find_attention(values: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, list[Value]]:
    """Return the values to put in place of each product that ends an attention. The last of them is its result."""
    products = [x for x in values if isinstance(x.op, Matmul) and x.inputs[0].softmax_of]
    readers = collections.Counter([*outputs, *(x for value in values for x in value.inputs)] if products else ())
    found = {product: _rewritten(product) for product in products if readers[product.inputs[0]] == 1}
    return {product: new for product, new in found.items() if new}


def _rewritten(product: Value) -> list[Value]:
    weights, v = product.inputs
    assert weights.softmax_of
    scores, mask = _unmasked(weights.softmax_of)
    scores, function, factor = _unscaled(scores)
    if not isinstance(scores.op, Matmul) or scores.shape != weights.shape or product.ndim > 4 or not weights.size:
        return []
    graph = Graph()
    graph.begin("attention", product.line)

    def padded(x: Value) -> Value:
        return graph.add(Reshape((1,) * (4 - x.ndim) + x.shape), [x])

    scale = graph.scalar(1, product.dtype, product.placement)
    q, k = padded(scores.inputs[0]), graph.add(Transpose((0, 1, 3, 2)), [padded(scores.inputs[1])])
    operands = [q, k, padded(v), graph.add(Map(function), [scale, factor]) if factor else scale]
    try:
        result = graph.add(Attention(causal=False, strict=True), [*operands, *map(padded, mask)])
        result = graph.add(Reshape(product.shape), [result])
    except Error:
        # The operands broadcast in a way that the kernel does not take.
        return []
    needs = [pair for x in graph.values for pair in zip(x.inputs, x.signature.inputs, strict=True)]
    stays = all(same_layout(x.spec, needed) or x.spec.is_broadcast for x, needed in needs)
    return graph.values if stays and result.spec is product.spec else []


def _is_product(x: Value) -> bool:
    return isinstance(_unscaled(x)[0].op, Matmul)


def _unmasked(x: Value) -> tuple[Value, list[Value]]:
    function = scalar_op(x.op)
    if function is where and x.inputs[2].constant == -math.inf:
        return x.inputs[1], [x.inputs[0]]
    if function is add:
        scores, mask = x.inputs if _is_product(x.inputs[0]) else x.inputs[::-1]
        return scores, [mask]
    return x, []


def _unscaled(x: Value) -> tuple[Value, ScalarOp, Value | None]:
    function = scalar_op(x.op)
    if function and function in (multiply, divide) and dtypes.is_float(x.dtype):
        for scores, factor in [x.inputs, x.inputs[::-1]][: 1 + (function is multiply)]:
            # A divisor is used by its reciprocal, which must not overflow.
            is_safe = function is multiply or 1e-30 < abs(factor.constant or 0) < 1e30
            if is_safe and not factor.ndim and not factor.spec.pending:
                return scores, function, factor
    return x, multiply, None
