"""The ways in which one op could run: a signature for each choice of a rule on each mesh axis."""

from collections.abc import Hashable, Sequence

from nkern.infer.ir.inference import has_one_reduction, signature_under
from nkern.infer.ir.op import Form, Rule, rules
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.sbp import SBP, B, S
from nkern.infer.layout.spec import TensorSpec

# For each mesh axis, what is split or pending along it. None is neither.
Choice = tuple[Hashable, ...]


class Ways:
    """The signatures that an op can have.

    Attributes:
        axes: for each mesh axis, what a choice can be there.
        may_be_pending: whether its result can be a pending sum.
    """

    def __init__(self, axes: Sequence[Sequence[Hashable]], may_be_pending: bool) -> None:
        self.axes = axes
        self.may_be_pending = may_be_pending
        self._known: dict[Choice, OpSignature] = {}

    def __getitem__(self, choice: Choice) -> OpSignature:
        if choice not in self._known:
            self._known[choice] = self._signature(choice)
        return self._known[choice]

    def allows(self, choice: Choice) -> bool:
        """Return whether the mesh axes' choices go together."""
        return True

    def _signature(self, choice: Choice) -> OpSignature:
        raise NotImplementedError


class OneWay(Ways):
    """Only the signature that an op was traced with."""

    def __init__(self, signature: OpSignature) -> None:
        super().__init__([[None]] * signature.output.placement.ndim, bool(signature.output.pending))
        self._only = signature

    def _signature(self, choice: Choice) -> OpSignature:
        return self._only


class AnyLayout(Ways):
    """Any layout that is not pending, for an input or for a boxing, which needs its operand so."""

    def __init__(self, spec: TensorSpec, operands: int) -> None:
        splits = [S(axis) for axis, extent in enumerate(spec.shape) if extent > 1]
        super().__init__([[None, *splits] if ranks > 1 else [None] for ranks in spec.placement.shape], False)
        self._spec = spec
        self._operands = operands

    def _signature(self, choice: Choice) -> OpSignature:
        spec = self._spec.moved(sbp=[entry if isinstance(entry, SBP) else B for entry in choice])
        return OpSignature((spec,) * self._operands, spec)


class AnyRule(Ways):
    """The product of an op's rules, with even cuts. A rule is known by its factor, or by what it leaves pending."""

    def __init__(self, form: Form, upstream: Sequence[TensorSpec], has_pending_operand: bool) -> None:
        self._form = form
        self._upstream = upstream
        self._rules: dict[Hashable, Rule] = {}
        for rule in rules(form):
            if rule.factor:
                if form.factors.extents[rule.factor] > 1:
                    self._rules[rule.factor] = rule
            elif rule.output is B:
                self._rules[None] = rule
            elif has_pending_operand and rule.output.pending == "sum":
                self._rules[rule.output] = rule
        axes = [list(self._rules) if ranks > 1 else [None] for ranks in upstream[0].placement.shape]
        super().__init__(axes, any(rule.output.pending == "sum" for rule in self._rules.values()))

    def allows(self, choice: Choice) -> bool:
        return has_one_reduction([self._rules[key] for key in choice])

    def _signature(self, choice: Choice) -> OpSignature:
        return signature_under(self._form, self._upstream, [self._rules[key] for key in choice])
