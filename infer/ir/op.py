"""What a primitive states about itself, and the layout rules that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir.factors import Axes, Factors
from nkern.infer.ir.local import Node, Site
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.sbp import REDUCTIONS, SBP, B, P, S
from nkern.infer.layout.spec import TensorSpec

Specs = Sequence[TensorSpec]


@dataclass(frozen=True)
class Form:
    """What an op makes of its operands, whatever their layouts.

    Attributes:
        linear: the operands that may together be pending sums, leaving the output one.
        moves: whether the op only moves its `linear` operands, so that any pending reduction passes through.
        scales: whether the op multiplies or divides by one number. Pieces would round and overflow where their sum
            does not, so a pending sum is reduced first, even where boxing is disabled.
    """

    shape: Shape
    dtype: DType
    factors: Factors
    linear: tuple[int, ...] = ()
    moves: bool = False
    scales: bool = False


@dataclass(frozen=True)
class Rule:
    """A way to run an op along one mesh axis, such that running it shard by shard is right."""

    inputs: tuple[SBP, ...]
    output: SBP
    factor: str | None = None

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.inputs))} -> {self.output}"


@dataclass(frozen=True)
class Op:
    """A primitive. A subclass's fields are its attributes, and its methods are all that the passes ask of it.

    Attributes:
        name: what configurations and stored jobs call it.
        arity: the number of operands, if it is fixed.
        is_view: whether it only rearranges one operand.
        is_heavy: whether it takes as long as a matrix multiplication does.
        output_attribute: if it has several results, the attribute by which a configuration picks one.
    """

    name: ClassVar[str]
    arity: ClassVar[int | None] = 1
    is_view: ClassVar[bool] = False
    is_heavy: ClassVar[bool] = False
    output_attribute: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls

    @property
    def result_count(self) -> int:
        """The number of its results."""
        return 1

    def lower(self, site: Site) -> Node:
        """Write one rank's part of the result that `site` names."""
        raise NotImplementedError

    def config(self, output: int = 0) -> OpConfig:
        """Return the public and stored form of one of its results. Attributes that have their default are left out."""
        attributes = {} if self.output_attribute is None else {self.output_attribute: output}
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not type(field.default) or value != field.default:
                attributes[field.name] = value
        return OpConfig.of(self.name, **attributes)


class Factored(Op):
    """An op whose layout rules follow from its factors."""

    def form(self, inputs: Specs, output: int) -> Form:
        """Check the operands, and return the shape, dtype and factors of one result."""
        raise NotImplementedError


class Stated(Op):
    """An op that has no choice of layouts."""

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        """Check the operands, and return the layouts of those and of one result."""
        raise NotImplementedError


OPS: dict[str, type[Op]] = {}


def rules(form: Form) -> list[Rule]:
    """Return the rules for one mesh axis: all broadcast, then each factor split, then pending."""
    factors = form.factors
    count = len(factors.inputs)
    found = [Rule((B,) * count, B)]
    for factor in factors.extents:
        inputs = tuple(_split(axes, factor) or B for axes in factors.inputs)
        if any(entry is not B for entry in inputs):
            found.append(Rule(inputs, _split(factors.output, factor) or P(factors.reduction), factor))
    if form.linear:
        for pending in map(P, REDUCTIONS if form.moves else ["sum"]):
            found.append(Rule(tuple(pending if index in form.linear else B for index in range(count)), pending))
    return found


def _split(axes: Axes, factor: str) -> SBP | None:
    return next((S(index) for index, axis in enumerate(axes) if axis and axis.factor == factor), None)
