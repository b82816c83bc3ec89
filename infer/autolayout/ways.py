"""The ways in which one op could run: a signature for each choice of a rule on each mesh axis."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from nkern.infer.ir.inference import has_one_reduction, signature_under
from nkern.infer.ir.op import Form, Rule, rules
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.sbp import SBP, B, S
from nkern.infer.layout.spec import TensorSpec

# For each mesh axis, what is split or pending along it. None is neither.
Choice = tuple[Hashable, ...]


@dataclass(eq=False)
class Ways:
    """The signatures that an op can have.

    Attributes:
        axes: for each mesh axis, what a choice can be there.
        may_be_pending: whether its result can be a pending sum.
        allows: says whether the mesh axes' choices go together.
    """

    axes: Sequence[Sequence[Hashable]]
    signature: Callable[[Choice], OpSignature]
    may_be_pending: bool = False
    allows: Callable[[Choice], bool] = lambda choice: True


def one_way(signature: OpSignature) -> Ways:
    """Return only the signature that an op was traced with."""
    return Ways([[None]] * signature.output.placement.ndim, lambda choice: signature, bool(signature.output.pending))


def any_layout(spec: TensorSpec, operands: int) -> Ways:
    """Return any layout that is not pending, for an input or for a boxing, which needs its operand so."""

    @functools.cache
    def signature(choice: Choice) -> OpSignature:
        moved = spec.moved(sbp=[entry if isinstance(entry, SBP) else B for entry in choice])
        return OpSignature((moved,) * operands, moved)

    splits = [S(axis) for axis, extent in enumerate(spec.shape) if extent > 1]
    return Ways([[None, *splits] if ranks > 1 else [None] for ranks in spec.placement.shape], signature)


def any_rule(form: Form, upstream: Sequence[TensorSpec], has_pending_operand: bool) -> Ways:
    """Return an op's rules, with even cuts. A rule is known by its factor, or by what it leaves pending."""
    known: dict[Hashable, Rule] = {}
    for rule in rules(form):
        if rule.factor:
            if form.factors.extents[rule.factor] > 1:
                known[rule.factor] = rule
        elif rule.output is B:
            known[None] = rule
        elif has_pending_operand and rule.output.pending == "sum":
            known[rule.output] = rule
    return Ways(
        [list(known) if ranks > 1 else [None] for ranks in upstream[0].placement.shape],
        functools.cache(lambda choice: signature_under(form, upstream, [known[key] for key in choice])),
        any(rule.output.pending == "sum" for rule in known.values()),
        lambda choice: has_one_reduction([known[key] for key in choice]),
    )
