"""What a primitive states about itself, and the layout rules that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from typing import Any, ClassVar, Generic, TypeVar

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.factors import Axes, Factors
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import REDUCTIONS, SBP, B, P, S
from nkern.infer.layout.spec import TensorSpec

Specs = Sequence[TensorSpec]
# A graph's `Value`, which is defined in terms of ops.
_Value = TypeVar("_Value")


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
class Backward(Generic[_Value]):
    """What a gradient rule is given. Rules use whole-tensor ops, so they need no layout rules of their own.

    Attributes:
        g: the gradient of `result`, which is the op's result at position `output`.
        wanted: whether each operand's gradient is needed.
        signature: the layouts in which the op ran.
        differentiate: returns the operands' gradients as if `result` were a given function of them.
    """

    g: _Value
    result: _Value
    operands: Sequence[_Value]
    wanted: Sequence[bool]
    output: int
    signature: OpSignature
    differentiate: Callable[[Callable[..., _Value]], Sequence[_Value | None]]


def no_gradient(subject: str) -> UnsupportedError:
    """Return the error for differentiating something that has no rule."""
    fix = "Give the function that uses it a gradient with nk.custom_gradient, or wrap it in nk.stop_gradient."
    return UnsupportedError(f"{subject} has no rule for its gradient.", fix)


@dataclass(frozen=True)
class Op:
    """A primitive. A subclass's fields are its attributes, and its methods are all that the passes ask of it.

    Attributes:
        name: what configurations and stored jobs call it.
        arity: the number of operands, if it is fixed.
        needs_operands: if it is not, whether there must be at least one.
        is_view: whether it only rearranges one operand.
        is_heavy: whether it takes as long as a matrix multiplication does.
        is_fusible: whether it is normally part of another op's kernel, so that its result need not be stored.
        is_stored: whether a job may hold it. One that only planning adds is not among the `OPS`.
        output_attribute: if it has several results, the attribute by which a configuration picks one.
    """

    name: ClassVar[str]
    arity: ClassVar[int | None] = 1
    needs_operands: ClassVar[bool] = True
    is_view: ClassVar[bool] = False
    is_heavy: ClassVar[bool] = False
    is_fusible: ClassVar[bool] = True
    is_stored: ClassVar[bool] = True
    output_attribute: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and cls.is_stored:
            OPS[cls.name] = cls

    @property
    def result_count(self) -> int:
        return 1

    @property
    def is_cheap(self) -> bool:
        """Whether it is elementwise, and better computed again than kept."""
        return False

    @property
    def numbers(self) -> Sequence[int]:
        """The indices of the run-time numbers that it reads."""
        return ()

    def gradient(self, back: Backward[Any], index: int) -> Any:
        """Return the gradient of the operand at `index`, or None if the op is constant in it."""
        raise no_gradient(f"the primitive {self.name!r}")

    def gradients(self, back: Backward[Any]) -> Sequence[Any]:
        """Return a gradient or None for each operand. An op whose gradients share their work overrides this."""
        return [self.gradient(back, index) if is_wanted else None for index, is_wanted in enumerate(back.wanted)]

    def work(self, signature: OpSignature) -> int:
        """Return the elements that it touches on all ranks together."""
        return signature._largest

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost | None:
        """Return what it asks of its busiest rank before fusion, or None if it runs no kernel."""
        return None if self.is_view else Cost.of_memory(signature)

    def lower(self, context: LoweringContext) -> Node:
        """Write one rank's part of the result that `context` names."""
        raise NotImplementedError

    def config(self, output: int = 0) -> OpConfig:
        """Return the public and stored form of one of its results. Attributes that have their default are left out."""
        attributes: dict[str, object] = {} if self.output_attribute is None else {self.output_attribute: output}
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not type(field.default) or value != field.default:
                attributes[stored_name(field)] = value.name if isinstance(value, ScalarOp) else value
        return OpConfig.of(self.name, **attributes)


def stored_name(field: Field[Any]) -> str:
    """Return what configurations call an op's attribute. One that is renamed keeps its old name there."""
    return str(field.metadata.get("stored_as", field.name))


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
