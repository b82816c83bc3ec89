"""Infers an op's signature: its result, and the layouts in which it runs.

The choice depends on nothing but the arguments, so every rank makes the same one. In order of weight:

1. A split batch axis stays split. Split weights are gathered instead, which makes them "fully sharded".
2. Least traffic. Pending to split is priced as pending to broadcast unless another operand is already so split,
   since the next op would probably gather the result again.
3. Fewest operands changed, then the order of the rules.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, PlacementError
from nkern.infer.ir.factors import Axes
from nkern.infer.ir.op import Factored, Form, Op, Rule, Stated, rules
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B
from nkern.infer.layout.spec import Cuts, TensorSpec, even_cuts
from nkern.infer.layout.traffic import LARGE, refuse_transfer, traffic

# The most combinations of the mesh axes' rules that are all priced.
_PRICED = 128


@functools.lru_cache(maxsize=4096)
def infer(op: Op, upstream: tuple[TensorSpec, ...], output: int) -> OpSignature:
    """Return the signature of one result of an op whose inputs were produced as `upstream`."""
    takes_any = op.arity is None and (upstream or not op.needs_operands)
    if len(upstream) != op.arity and not takes_any:
        raise ArgumentError(f"the op {op.name!r} cannot take {len(upstream)} operands.")
    if len({spec.mirrored for spec in upstream}) > 1:
        raise PlacementError("mirrored and global tensors cannot be mixed.", "Make every operand one or the other.")
    if isinstance(op, Stated):
        return op.signature(upstream, output)
    assert isinstance(op, Factored)
    if len({spec.placement for spec in upstream}) > 1:
        raise PlacementError("the operands are on different placements.", "Move one with .to(placement=...).")
    form = op.form(upstream, output)
    if all(spec.is_replicated_on_host for spec in upstream):
        result = _replicated(form.shape, form.dtype, upstream[0].placement, _batch_axis(form, upstream))
        return OpSignature(upstream, result)
    signature = signature_under(form, upstream, _cheapest(form, upstream))
    if signature.output.boxing_disabled:
        for have, need in zip(upstream, signature.inputs, strict=True):
            refuse_transfer(have.resolved() if form.scales else have, need)
    return signature


@functools.lru_cache(maxsize=1024)
def _replicated(shape: Shape, dtype: DType, placement: Placement, batch_axis: int | None) -> TensorSpec:
    """A loop over rows infers an op for each new position and extent, and has no layouts to choose among."""
    cuts = tuple([(0, extent) for extent in shape])
    return TensorSpec(shape, dtype, placement, (B,) * placement.ndim, cuts, batch_axis)


def _cheapest(form: Form, upstream: Sequence[TensorSpec]) -> Sequence[Rule]:
    """Choose a rule for each mesh axis. If the ways are too many to price, improve one mesh axis at a time."""
    mesh_axes = range(upstream[0].placement.ndim)
    if all(entry is B for spec in upstream for entry in spec.sbp):
        return [Rule((B,) * len(upstream), B) for _ in mesh_axes]
    valid = rules(form)
    options = [_options(form, valid, upstream, m) for m in mesh_axes]

    def best(options: Sequence[Sequence[Rule]]) -> tuple[Rule, ...]:
        candidates = [choice for choice in itertools.product(*options) if has_one_reduction(choice)]
        return _least(form, upstream, candidates) if len(candidates) > 1 else candidates[0]

    if math.prod(map(len, options)) <= _PRICED:
        return best(options)
    choice = tuple(each[0] for each in options)
    for m in [*mesh_axes] * 2:
        choice = best([each if at == m else [choice[at]] for at, each in enumerate(options)])
    return choice


def _least(form: Form, upstream: Sequence[TensorSpec], candidates: Sequence[tuple[Rule, ...]]) -> tuple[Rule, ...]:
    """Traffic is the slowest of the criteria to work out, so it is asked only of those that could still win."""
    batches = _kept_batches(form, upstream)
    moved = [sum(choice[m].factor != factor for m, factor in batches) for choice in candidates]
    fewest = min(moved)
    finalists = [choice for choice, count in zip(candidates, moved, strict=True) if count == fewest]
    finalists.sort(key=lambda choice: _changes(upstream, choice))
    if len(finalists) == 1:
        return finalists[0]
    prices = []
    for choice in finalists:
        prices.append(_traffic(form, upstream, choice))
        if not prices[-1]:
            break
    return finalists[prices.index(min(prices))]


def signature_under(form: Form, upstream: Sequence[TensorSpec], choice: Sequence[Rule]) -> OpSignature:
    """Return the signature that one rule for each mesh axis gives."""
    cuts = _factor_cuts(form, upstream, choice)
    output = TensorSpec(
        form.shape,
        form.dtype,
        upstream[0].placement,
        tuple([rule.output for rule in choice]),
        _along(form.factors.output, form.shape, cuts),
        _batch_axis(form, upstream),
        upstream[0].mirrored,
        any(spec.boxing_disabled for spec in upstream),
        any(rule.output is not B for rule in choice) and _are_automatic(upstream),
    )
    return OpSignature(_needed(form, upstream, choice, cuts), output)


def _are_automatic(upstream: Sequence[TensorSpec]) -> bool:
    """Return whether the user stated none of the operands' splits."""
    return {spec.is_automatic for spec in upstream if spec.is_split or spec.pending} == {True}


def _factor_cuts(form: Form, upstream: Sequence[TensorSpec], choice: Sequence[Rule]) -> dict[str, Cuts]:
    return {factor: _cuts(form, upstream, choice, factor) for factor in {rule.factor for rule in choice} if factor}


def _along(axes: Axes, shape: Sequence[int], cuts: Mapping[str, Cuts]) -> tuple[Cuts, ...]:
    return tuple(
        axis.cuts(cuts[axis.factor], extent) if axis and axis.factor in cuts else (0, extent)
        for axis, extent in zip(axes, shape, strict=True)
    )


def _needed(
    form: Form, upstream: Sequence[TensorSpec], choice: Sequence[Rule], cuts: Mapping[str, Cuts]
) -> tuple[TensorSpec, ...]:
    sbps = zip(*[rule.inputs for rule in choice], strict=True)
    return tuple(
        _laid_out(spec, sbp, _along(axes, spec.shape, cuts))
        for spec, sbp, axes in zip(upstream, sbps, form.factors.inputs, strict=True)
    )


def _laid_out(spec: TensorSpec, sbp: tuple[SBP, ...], cuts: tuple[Cuts, ...]) -> TensorSpec:
    if sbp == spec.sbp and cuts == spec.cuts:
        return spec
    flags = spec.mirrored, spec.boxing_disabled
    return TensorSpec(spec.shape, spec.dtype, spec.placement, sbp, cuts, spec.batch_axis, *flags)


def _options(form: Form, valid: Sequence[Rule], upstream: Sequence[TensorSpec], m: int) -> list[Rule]:
    """Return the rules worth pricing on mesh axis `m`."""
    given = [spec.sbp[m] for spec in upstream]
    # Rather than gather a large operand whose split no rule can keep, leave some ranks idle.
    is_stuck = any(
        entry.axis is not None and axes[entry.axis] is None and spec.size * spec.dtype.itemsize >= LARGE
        for entry, spec, axes in zip(given, upstream, form.factors.inputs, strict=True)
    )
    ranks = upstream[0].placement.shape[m]
    least = min(ranks, 2) if is_stuck else ranks

    def sensible(rule: Rule) -> bool:
        if rule.factor is None:
            return all(have is need for have, need in zip(given, rule.inputs, strict=True) if need.pending)
        # A new split must be called for by some operand, and must leave no rank idle.
        return _already_split(given, rule) or (set(given) != {B} and form.factors.extents[rule.factor] >= least)

    return [rule for rule in valid if sensible(rule)]


def _already_split(given: Sequence[SBP], rule: Rule) -> bool:
    return any(have is need and need.axis is not None for have, need in zip(given, rule.inputs, strict=True))


def has_one_reduction(choice: Sequence[Rule]) -> bool:
    """Return whether the mesh axes' rules leave at most one kind of reduction pending."""
    return len({rule.output.pending for rule in choice} - {None}) <= 1


def _cuts(form: Form, upstream: Sequence[TensorSpec], choice: Sequence[Rule], factor: str) -> Cuts:
    """Cut a factor where the largest operand that is already so split is cut, or else evenly."""
    splitters = tuple(m for m, rule in enumerate(choice) if rule.factor == factor)
    extent = form.factors.extents[factor]
    for spec, axes in sorted(zip(upstream, form.factors.inputs, strict=True), key=lambda pair: -pair[0].size):
        for index, axis in enumerate(axes):
            if axis and axis.factor == factor and spec.splitters(index) == splitters:
                if 4 * spec.shape[index] * axis.step < 3 * extent * axis.scale:
                    # Its cuts would leave the rest of the factor to one rank.
                    continue
                cuts = axis.factor_cuts(spec.cuts[index], extent)
                if cuts is not None:
                    return cuts
    return even_cuts(extent, [upstream[0].placement.shape[m] for m in splitters])


def _batch_factors(form: Form, upstream: Sequence[TensorSpec]) -> list[str | None]:
    pairs = zip(upstream, form.factors.inputs, strict=True)
    batches = [None if spec.batch_axis is None else axes[spec.batch_axis] for spec, axes in pairs]
    return [axis.factor if axis else None for axis in batches]


def _batch_axis(form: Form, upstream: Sequence[TensorSpec]) -> int | None:
    """The output's batch axis is the first that it inherits. An op that keeps the shape keeps the axis."""
    inherited = _batch_factors(form, upstream)
    for index, axis in enumerate(form.factors.output):
        in_place = axis is None and len(form.shape) == upstream[0].ndim and index == upstream[0].batch_axis
        if in_place or (axis and axis.factor in inherited):
            return index
    return None


def _kept_batches(form: Form, upstream: Sequence[TensorSpec]) -> list[tuple[int, str]]:
    """Return a mesh axis, and the factor that it should go on splitting, for each split of an operand's batch."""
    batch_axis = _batch_axis(form, upstream)
    batch = None if batch_axis is None else form.factors.output[batch_axis]
    return [
        (m, batch.factor)
        for spec, factor in zip(upstream, _batch_factors(form, upstream), strict=True)
        if batch and factor == batch.factor and form.factors.extents[factor] > 1
        for m, entry in enumerate(spec.sbp)
        if entry.axis == spec.batch_axis
    ]


def _unprompted(upstream: Sequence[TensorSpec], choice: Sequence[Rule]) -> list[int]:
    """Return the mesh axes on which a factor is split although no operand was."""
    splits = [m for m, rule in enumerate(choice) if rule.factor]
    return [m for m in splits if not _already_split([spec.sbp[m] for spec in upstream], choice[m])]


def _changes(upstream: Sequence[TensorSpec], choice: Sequence[Rule]) -> int:
    changed = [spec.sbp[m] is not rule.inputs[at] for m, rule in enumerate(choice) for at, spec in enumerate(upstream)]
    return sum(changed) + len(_unprompted(upstream, choice))


def _traffic(form: Form, upstream: Sequence[TensorSpec], choice: Sequence[Rule]) -> int:
    unprompted = _unprompted(upstream, choice)
    needs = _needed(form, upstream, choice, _factor_cuts(form, upstream, choice))
    moved = 0
    for have, need in zip(upstream, needs, strict=True):
        if have is not need:
            gathered = have.resolved([m for m in unprompted if need.sbp[m].axis is not None]) if have.pending else have
            moved += traffic(have, gathered) + traffic(gathered, need)
    return moved
