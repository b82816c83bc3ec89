"""What a primitive states about itself, and the layout rules that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, PlacementError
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


def _as_configured(config: OpConfig, upstream: Specs) -> OpSignature:
    """The attribute `spec` is the result, and the layout in which any operand is needed."""
    stated: TensorSpec = config["spec"]
    if any((spec.shape, spec.dtype, spec.mirrored) != (stated.shape, stated.dtype, False) for spec in upstream):
        raise PlacementError(f"{upstream[0]} cannot be boxed to {stated}.", "Boxing changes only the layout.")
    return OpSignature((stated,) * len(upstream), stated)


@dataclass(frozen=True)
class Op:
    """A primitive.

    Attributes:
        form: checks the operands and gives the result's shape, dtype and factors. None for an op that has no
            choice of layouts, whose signature is `stated`.
        lower: writes one rank's part of the op.
        arity: the number of operands, if it is fixed.
    """

    name: str
    form: Callable[[OpConfig, Specs], Form] | None
    lower: Callable[[OpConfig, Site], Node]
    arity: int | None = 1
    stated: Callable[[OpConfig, Specs], OpSignature] = _as_configured


OPS: dict[str, Op] = {}


def register(op: Op) -> None:
    """Add a record to the table of primitives."""
    OPS[op.name] = op


def find_op(name: str) -> Op:
    """Return the record of a primitive."""
    if name not in OPS:
        raise ArgumentError(f"there is no op {name!r}.", f"The ops are {', '.join(sorted(OPS))}.", "op_type_not_found")
    return OPS[name]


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
