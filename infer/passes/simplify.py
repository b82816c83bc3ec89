"""Drops dead values, computes each common subexpression once, and works out constants.

It looks only at logical tensors, so every rank is left with the same values and the same collectives.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import Scalar
from nkern.infer.ir.graph import Value
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.passes.patterns import find_attention
from nkern.infer.passes.recutting import recut_signatures

# The ops that only rearrange one operand.
VIEWS = ("box", "reshape", "transpose", "broadcast", "slice")


def live_values(values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Return, in order, the values on which `outputs` depend."""
    live = set(outputs)
    for value in reversed(values):
        if value in live:
            live.update(value.inputs)
            if value.twin is not None:
                live.add(value.twin)
    return [value for value in values if value in live]


def simplify(values: Sequence[Value], outputs: Sequence[Value], fuses: bool) -> tuple[list[Value], list[Value]]:
    """Return the values that are left, and what stands for each output. The graph itself is not changed."""
    values = live_values(values, outputs)
    rewritten = find_attention(values, outputs) if fuses else {}
    recut = recut_signatures(values, outputs)
    stand_ins: dict[Value, Value] = {}
    known: dict[Hashable, Value] = {}

    def kept(value: Value) -> Value:
        return known.setdefault((value.config, value.signature, value.inputs, value.generation), value)

    def operand(x: Value, needed: TensorSpec) -> Value:
        x = stand_ins[x]
        is_remade = x.config.op == "constant" and not needed.pending and not same_layout(x.spec, needed)
        return kept(_constant(x, needed, x.config["value"])) if is_remade else x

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
    config = OpConfig.of("constant", spec=spec, value=number)
    return Value(origin.graph, config, (), OpSignature((), spec), spec, origin.label, origin.line)


def _unchanged_operand(value: Value) -> Value | None:
    """Return the operand that a value merely repeats."""
    function, inputs = value.config.get("function"), value.inputs
    if value.config.op == "box" and inputs[0].spec is value.spec:
        return inputs[0]
    for x, y in {"multiply": (inputs, inputs[::-1]), "divide": (inputs,)}.get(function, ()):
        if y.config.op == "constant" and y.config["value"] == 1 and x.spec is value.spec:
            return x
    return None


def _folded(value: Value) -> Value:
    if not value.inputs or value.spec.pending or any(x.config.op != "constant" for x in value.inputs):
        return value
    if value.config.op in VIEWS:
        return _constant(value, value.spec, value.inputs[0].config["value"])
    name = value.config.get("function", "")
    function: Any = np.asarray if name == "cast" else getattr(np, name, None)
    if function is None:
        return value
    with np.errstate(all="ignore"):
        result = function(*(np.array(x.config["value"], dtypes.widened(x.dtype)) for x in value.inputs))
        return _constant(value, value.spec, np.asarray(result).astype(value.dtype).item())
