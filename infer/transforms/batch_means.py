"""Makes the mean of a function over micro-batches the whole batch's value, where it divides by a count of its own.

Micro-batch i has the share s of the rows, and returns `total[i] / count[i]`. With `s * sum(count)` for its divisor, the
mean weighted by s is `sum(total) / sum(count)`. That holds for any linear function of such quotients, and each backward
pass still needs only its own forward pass.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.functions.shapes import reshape
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.primitives.elementwise import astype, scalar_op, widen
from nkern.infer.primitives.movement import Slice
from nkern.infer.primitives.scalar_ops import divide
from nkern.infer.transforms import gradients
from nkern.infer.transforms.backward import ancestry
from nkern.infer.transforms.row_sums import DIVISORS, Kind, RowSums

_FIX = (
    "Return the sums or their quotient, and compute the rest outside micro_batched. "
    "For a mean of the parts' own results, pass weight=."
)


class Part(NamedTuple):
    """A micro-batch that has been traced: its slices of the batch, its results, and its number of rows."""

    cuts: Sequence[Value]
    results: Sequence[Value]
    rows: int


def share_counts(graph: Graph, first: int, parts: Sequence[Part]) -> bool:
    """Give each part, traced from number `first` on, its share of the whole batch's counts. Return if there are any."""
    analyses = [_analysed(part, first) for part in parts]
    if not any(analysis.uses for analysis in analyses):
        return False
    sums = [[x for x in _steps(analysis, first) if x in analysis.sums] for analysis in analyses]
    if len({tuple((x.size, x.dtype, x.placement) for x in each) for each in sums}) > 1:
        raise UnsupportedError("the micro-batches do not divide by the same counts.", _FIX)
    call, phase, rows = graph.call, graph.phase, sum(part.rows for part in parts)
    try:
        terms = [[_apart(x, first) for x in each] for each in sums]
        graph.phase = phase
        graph.begin("micro_batched")
        totals = [_total(each) for each in zip(*terms, strict=True)]
        operands = []
        for part, analysis, own in zip(parts, analyses, sums, strict=True):
            whole = {x: reshape(total, x.shape) for x, total in zip(own, totals, strict=True)}
            operands += _replace_counts(analysis, first, whole, part.rows / rows)
    finally:
        graph.call, graph.phase = call, phase
    _bring_forward(graph, first, operands)
    return True


def _analysed(part: Part, first: int) -> RowSums:
    values, _ = ancestry(part.results, first, _inputs)
    # An array is sliced again on each placement that it meets.
    slices = {(x.op, x.inputs[0].shape) for x in ancestry(part.cuts, first, _inputs)[0] if isinstance(x.op, Slice)}
    cuts = {x for x in values if x.inputs and (x.op, x.inputs[0].shape) in slices}
    analysis = RowSums(values, cuts, part.rows)
    if any(analysis.kind(x) in (Kind.LOST, Kind.SHARE) for x in part.results):
        culprit = next((x for x in values if analysis.kind(x) is Kind.LOST), None) or analysis.uses[0][0]
        raise UnsupportedError(
            f"{culprit.label} at {culprit.line} depends on a division by a sum over the batch, in such a way that "
            "no mean over micro-batches is the whole batch's result.",
            _FIX,
        )
    return analysis


def _inputs(value: Value) -> Sequence[Value]:
    return value.inputs


def _steps(analysis: RowSums, first: int) -> list[Value]:
    """Return in order the sums that the counts are made from, the counts, and the values between."""
    counts = [value.inputs[index] for value, index in analysis.uses]
    values, _ = ancestry(counts, first, _inputs, analysis.sums)
    return [x for x in values if analysis.kind(x) in DIVISORS]


def _apart(total: Value, first: int) -> Value:
    """Return a sum that can be made ahead of the forward pass, if it has no gradient.

    A count of what is not NaN may depend on every activation. Those are then computed twice, rather than kept.
    """
    graph, copies = total.graph, dict[Value, Value]()
    inside, older = ancestry([total], first, gradients.parents)
    if older or any(isinstance(x.op, Input) for x in inside):
        return total
    generation = len(graph.values)
    for old in ancestry([total], first, _inputs)[0]:
        if old.inputs and old.phase == total.phase:
            graph.phase = old.phase
            graph.begin(old.label, old.line)
            # Integers are cheap to keep, so a copy of them may be taken for the original.
            graph.again(old, copies).generation = generation if dtypes.is_inexact(old.dtype) else 0
    return copies.get(total, total)


def _total(terms: Sequence[Value]) -> Value:
    """A part of one row may hold its sum with other axes of extent 1."""
    alike = [reshape(widen(x), terms[0].shape) for x in terms]
    return astype(functools.reduce(operator.add, alike), terms[0].dtype)


def _replace_counts(analysis: RowSums, first: int, whole: dict[Value, Value], share: float) -> list[Value]:
    """Make a part's counts again from the `whole` batch's sums, put them in place, and return them."""
    graph, operands = analysis.uses[0][0].graph, []
    for old in _steps(analysis, first):
        if old not in whole:
            graph.begin(old.label, old.line)
            graph.again(old, whole)
    for value, index in analysis.uses:
        graph.begin(value.label, value.line)
        count = whole[value.inputs[index]]
        # The other use of a count is as the condition that guards a quotient.
        if scalar_op(value.op) is divide:
            count = astype(widen(count) * share, count.dtype)
        operands.append(graph.box(count, value.signature.inputs[index]))
        value.inputs = (*value.inputs[:index], operands[-1], *value.inputs[index + 1 :])
    return operands


def _bring_forward(graph: Graph, first: int, operands: Sequence[Value]) -> None:
    """Put the new operands, and all that they are made from, before the ops that now read them."""

    def needs(value: Value) -> list[Value | None]:
        for_gradient = (*value.derivative.inputs, *value.derivative.saved) if value.derivative else ()
        return [*value.inputs, value.reduced, *for_gradient]

    early = set(ancestry(operands, first, needs)[0])
    graph.values[first:] = sorted(graph.values[first:], key=lambda value: value not in early)
    for number, value in enumerate(graph.values[first:], first):
        value.number = number
