"""Lays out the results of a call as those of a program that states no layouts: the large ones are split."""

from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir.graph import Value
from nkern.infer.ir.inference import signature_under
from nkern.infer.ir.op import Factored, rules
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import AUTOMATIC, SPLIT_FROM, TensorSpec


def is_large_and_unsplit(spec: TensorSpec) -> bool:
    """Return whether several ranks each hold something of the full size, from which a new array would be split."""
    return spec.size >= SPLIT_FROM and not spec.is_split and spec.placement.size > 1 and not spec.mirrored


def marked(x: Value) -> Value:
    """Return a value, with any layout that a composite has given it marked as one that nobody asked for."""
    has_layout = x.spec.is_split or x.spec.pending
    return x.graph.box(x, replace(x.spec, is_automatic=True)) if has_layout and not x.spec.is_automatic else x


def split(result: Value) -> Value:
    """Return a result of the call in progress, split as a new array of its shape would be."""
    return _computed_as(result, result.spec.moved(sbp=AUTOMATIC), {})


def _computed_as(x: Value, spec: TensorSpec, done: dict[tuple[Value, TensorSpec], Value]) -> Value:
    """Add the ops of a large value again, on parts of their operands. The first ones are left dead."""
    graph = x.graph
    if (x, spec) not in done:
        is_own = x.call is graph.call and x.derivative is None and x.size >= SPLIT_FROM
        needs = _operand_specs(x, spec) if is_own and spec.is_split else None
        again = x
        if needs is not None:
            operands = [_computed_as(operand, need, done) for operand, need in zip(x.inputs, needs, strict=True)]
            again = graph.add(x.op, operands, x.output)
        done[x, spec] = graph.box(again, spec)
    return done[x, spec]


def _operand_specs(x: Value, spec: TensorSpec) -> Sequence[TensorSpec] | None:
    """Return the layouts of the operands from which an op gives a split, if it can with no communication."""
    upstream = [operand.spec for operand in x.inputs]
    if not isinstance(x.op, Factored) or x.regions or any(set(each.sbp) != {B} for each in upstream):
        return None
    form = x.op.form(upstream, x.output)
    rule = next((rule for rule in rules(form) if rule.output is spec.sbp[0]), None)
    return None if rule is None else signature_under(form, upstream, [rule] * len(spec.sbp)).inputs
