"""Makes the mean of a function over micro-batches the whole batch's value, where it divides by a count of its own.

Micro-batch i has the share s of the rows, and returns `total[i] / count[i]`. With `s * sum(count)` for its divisor, the
mean weighted by s is `sum(total) / sum(count)`. That holds for any linear function of such quotients, and each backward
pass still needs only its own forward pass.
"""

from collections.abc import Mapping, Sequence

from nkern.infer.errors import UnsupportedError
from nkern.infer.ir import regions
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.phases import MicroBatches, Parts
from nkern.infer.primitives.batches import TakePart, summed
from nkern.infer.primitives.elementwise import astype, scalar_op, widen
from nkern.infer.primitives.scalar_ops import divide
from nkern.infer.transforms.backward import ancestry
from nkern.infer.transforms.row_sums import DIVISORS, Kind, RowSums

_FIX = (
    "Return the sums or their quotient, and compute the rest outside micro_batched. "
    "For a mean of the parts' own results, pass weight=."
)


def share_counts(graph: Graph, first: int, run: MicroBatches[Value], results: Mapping[Parts, Sequence[Value]]) -> None:
    """Give each part, traced from number `first` on, its share of the whole batch's counts."""
    analyses = {parts: _analysed(run, parts, own, first) for parts, own in results.items()}
    if not any(analysis.uses for analysis in analyses.values()):
        return
    sums = {parts: [x for x in _steps(each, first) if x in each.sums] for parts, each in analyses.items()}
    if len({tuple((x.size, x.dtype, x.placement) for x in each) for each in sums.values()}) > 1:
        raise UnsupportedError("the micro-batches do not divide by the same counts.", _FIX)
    call = graph.call
    try:
        graph.begin("micro_batched")
        totals = [_total(dict(zip(sums, terms, strict=True))) for terms in zip(*sums.values(), strict=True)]
        operands = []
        for parts, analysis in analyses.items():
            whole = {x: total.reshape(x.shape) for x, total in zip(sums[parts], totals, strict=True)}
            operands += _replace_counts(analysis, first, whole, parts.rows(run.rows) / run.rows)
    finally:
        graph.call = call
    _bring_forward(graph, first, operands)


def _analysed(run: MicroBatches[Value], parts: Parts, results: Sequence[Value], first: int) -> RowSums:
    values, _ = ancestry(results, first, regions.operands)
    cuts = {x for x in values if isinstance(x.op, TakePart) and x not in run.counters}
    analysis = RowSums(values, cuts, parts.rows(run.rows))
    if any(analysis.kind(x) in (Kind.LOST, Kind.SHARE) for x in results):
        culprit = next((x for x in values if analysis.kind(x) is Kind.LOST), None) or analysis.uses[0][0]
        raise UnsupportedError(
            f"{culprit.label} at {culprit.line} depends on a division by a sum over the batch, in such a way that "
            "no mean over micro-batches is the whole batch's result.",
            _FIX,
        )
    return analysis


def _steps(analysis: RowSums, first: int) -> list[Value]:
    """Return in order the sums that the counts are made from, the counts, and the values between."""
    counts = [value.inputs[index] for value, index in analysis.uses]
    values, _ = ancestry(counts, first, regions.operands, analysis.sums)
    return [x for x in values if analysis.kind(x) in DIVISORS]


def _total(terms: Mapping[Parts, Value]) -> Value:
    """A part of one row may hold its sum with other axes of extent 1."""
    first = next(iter(terms.values()))
    alike = {parts: widen(x).reshape(first.shape) for parts, x in terms.items()}
    return astype(summed(alike), first.dtype)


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
        return [*regions.operands_and_saved(value), value.reduced]

    early = set(ancestry(operands, first, needs)[0])
    graph.values[first:] = sorted(graph.values[first:], key=lambda value: value not in early)
    for number, value in enumerate(graph.values[first:], first):
        value.number = number
