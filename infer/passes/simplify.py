"""Drops dead values, computes each common subexpression once, and works out constants.

It looks only at logical tensors, so every rank is left with the same values and the same collectives.
"""

import operator
from collections.abc import Hashable, Sequence

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import Scalar
from nkern.infer.ir.builtin import Box, Constant
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.regions import live_values
from nkern.infer.ir.signature import OpSignature
from nkern.infer.ir.verifier import verify
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.passes.patterns import find_attention
from nkern.infer.passes.pruning import pruned_loops
from nkern.infer.passes.recutting import recut_signatures
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.scalar_ops import divide, erf, multiply, ndtr


def simplify(values: Sequence[Value], outputs: Sequence[Value], fuses: bool) -> tuple[list[Value], list[Value]]:
    """Return the values that are left, and what stands for each output. The graph itself is not changed."""
    values = live_values(values, outputs)
    verify(values, outputs, "tracing")
    rewritten = find_attention(values, outputs) if fuses else {}
    rewritten |= pruned_loops(values, outputs)
    recut = recut_signatures(values, outputs)
    stand_ins: dict[Value, Value] = {}
    known: dict[Hashable, Value] = {}

    # Replayed calls share their ops, which are slow to hash. Keeping each one stops another from taking its id.
    numbers: dict[Op, int] = {}
    numbers_by_id: dict[int, tuple[int, Op]] = {}

    def kept(value: Value) -> Value:
        op = value.op
        if id(op) not in numbers_by_id:
            numbers_by_id[id(op)] = numbers.setdefault(op, len(numbers)), op
        key = (numbers_by_id[id(op)][0], value.output, value.signature, value.inputs, value.generation, value.regions)
        return known.setdefault(key, value)

    def operand(x: Value, needed: TensorSpec) -> Value:
        x = stand_ins[x]
        if isinstance(x.op, Constant) and not needed.pending and not same_layout(x.spec, needed):
            return kept(_constant(x, needed, x.op.value))
        return x

    for old in values:
        for value in rewritten.get(old, [old]):
            signature = recut.get(value, value.signature)
            inputs = tuple(map(operand, value.inputs, signature.inputs))
            is_same = all(map(operator.is_, inputs, value.inputs))
            new = value if signature is value.signature and is_same else value.rewired(inputs, signature)
            stand_ins[old] = stand_ins[value] = _unchanged_operand(new) or kept(_folded(new))
    results = [stand_ins[x] for x in outputs]
    return live_values(list(known.values()), results), results


def _constant(origin: Value, spec: TensorSpec, number: Scalar) -> Value:
    return Value(origin.graph, Constant(spec, number), (), OpSignature((), spec), spec, origin.label, origin.line)


def _unchanged_operand(value: Value) -> Value | None:
    """Return the operand that a value merely repeats."""
    op = value.op
    if isinstance(op, Box) and value.inputs[0].spec is value.spec:
        return value.inputs[0]
    if isinstance(op, Map) and op.function in (multiply, divide):
        a, b = value.inputs
        if b.constant == 1 and a.spec is value.spec:
            return a
        if op.function is multiply and a.constant == 1 and b.spec is value.spec:
            return b
    return None


def _folded(value: Value) -> Value:
    """Return a constant in place of an op of constants."""
    numbers = [x.op.value for x in value.inputs if isinstance(x.op, Constant)]
    if not numbers or len(numbers) < len(value.inputs) or value.spec.pending:
        return value
    if value.op.is_view:
        return _constant(value, value.spec, numbers[0])
    # NumPy lacks these two. Our stand-ins differ from the kernels, for `ndtr` by far more than rounding in its tail.
    if not isinstance(value.op, Map) or value.op.function in (erf, ndtr):
        return value
    function = value.op.function.reference
    if function is None:
        return value
    with np.errstate(all="ignore"):
        operands = [np.array(number, dtypes.widened(x.dtype)) for number, x in zip(numbers, value.inputs, strict=True)]
        return _constant(value, value.spec, np.asarray(function(*operands)).astype(value.dtype).item())
