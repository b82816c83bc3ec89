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
    """Return the values to put in place of each matmul that ends an attention. The last of them is its result."""
    matmuls = [x for x in values if isinstance(x.op, Matmul) and x.inputs[0].softmax_of]
    if not matmuls:
        return {}
    readers = collections.Counter([*outputs, *(x for value in values for x in value.inputs)])
    found = {matmul: _rewritten(matmul) for matmul in matmuls if readers[matmul.inputs[0]] == 1}
    return {matmul: new for matmul, new in found.items() if new}


def _rewritten(matmul: Value) -> list[Value]:
    weights, v = matmul.inputs
    assert weights.softmax_of
    scores, mask = _unmasked(weights.softmax_of)
    scores, function, factor = _unscaled(scores)
    if not isinstance(scores.op, Matmul) or scores.shape != weights.shape or matmul.ndim > 4 or not weights.size:
        return []
    graph = Graph()
    graph.begin("attention", matmul.line)

    def padded(x: Value) -> Value:
        return graph.add(Reshape((1,) * (4 - x.ndim) + x.shape), [x])

    scale = graph.scalar(1, matmul.dtype, matmul.placement)
    q = padded(scores.inputs[0])
    k = graph.add(Transpose((0, 1, 3, 2)), [padded(scores.inputs[1])])
    operands = [q, k, padded(v), graph.add(Map(function), [scale, factor]) if factor else scale]
    try:
        result = graph.add(Attention(causal=False, strict=True), [*operands, *map(padded, mask)])
        result = graph.add(Reshape(matmul.shape), [result])
    except Error:
        # The operands broadcast in a way that the kernel does not take.
        return []
    needs = [pair for x in graph.values for pair in zip(x.inputs, x.signature.inputs, strict=True)]
    stays = all(same_layout(x.spec, needed) or x.spec.is_broadcast for x, needed in needs)
    return graph.values if stays and result.spec is matmul.spec else []


def _unmasked(x: Value) -> tuple[Value, list[Value]]:
    function = scalar_op(x.op)
    if function is where and x.inputs[2].constant == -math.inf:
        return x.inputs[1], [x.inputs[0]]
    if function is add:
        a, b = x.inputs
        unscaled, _, _ = _unscaled(a)
        return (a, [b]) if isinstance(unscaled.op, Matmul) else (b, [a])
    return x, []


def _unscaled(x: Value) -> tuple[Value, ScalarOp, Value | None]:
    function = scalar_op(x.op)
    if function and function in (multiply, divide) and dtypes.is_float(x.dtype):
        orders = [x.inputs, x.inputs[::-1]] if function is multiply else [x.inputs]
        for scores, factor in orders:
            # A divisor is used by its reciprocal, which must not overflow.
            is_safe = function is multiply or 1e-30 < abs(factor.constant or 0) < 1e30
            if is_safe and not factor.ndim and not factor.spec.pending:
                return scores, function, factor
    return x, multiply, None
