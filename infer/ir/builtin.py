"""The ops that a graph itself adds: inputs, constants, counters, boxing and broadcasting."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from nkern.infer.arguments import Shape, as_shape, broadcast_shapes
from nkern.infer.dtypes import Scalar
from nkern.infer.errors import PlacementError, ShapeError, TracingError
from nkern.infer.ir.factors import parse
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.op import Backward, Factored, Form, Specs, Stated
from nkern.infer.ir.operators import Operators
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.spec import TensorSpec

# A graph's `Value`, which is defined in terms of these ops.
_Value = TypeVar("_Value", bound=Operators)


@dataclass(frozen=True)
class Source(Stated):
    """An op with no operands, whose result is `spec`."""

    arity = 0

    spec: TensorSpec

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        return OpSignature((), self.spec)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> None:
        return None


@dataclass(frozen=True)
class Input(Source):
    """The tensor that is supplied at position `index` of a run's inputs."""

    name = "input"

    index: int = 0

    def work(self, signature: OpSignature) -> int:
        return 0

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.input(self.index, context.shard.shape, context.dtype)


@dataclass(frozen=True, eq=False)
class Constant(Source):
    """A tensor that has one value everywhere."""

    name = "constant"

    value: Scalar

    def __eq__(self, other: object) -> bool:
        # Python calls 0.0 and -0.0 equal, and NaN unequal to itself.
        return type(other) is Constant and other.spec is self.spec and repr(other.value) == repr(self.value)

    def __hash__(self) -> int:
        return hash((self.spec, repr(self.value)))

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.constant(self.value, context.dtype, context.shard.shape)


@dataclass(frozen=True)
class Iota(Source):
    """The tensor whose every element is its own position along `axis`."""

    name = "iota"

    axis: int

    def lower(self, context: LoweringContext) -> Node:
        counter = context.graph.iota(context.shard.offsets[self.axis], self.axis, context.shard.shape)
        return context.graph.cast(counter, context.dtype)


@dataclass(frozen=True)
class FromNumber(Source):
    """The 0-d tensor on the host that holds a local run-time number. Planning makes it an input of its region."""

    name = "from_number"

    number: int

    @property
    def numbers(self) -> list[int]:
        return [self.number]

    def lower(self, context: LoweringContext) -> Node:
        raise TracingError("a number that belongs to a loop or a branch is used outside it.", "Return it from there.")


@dataclass(frozen=True)
class Box(Stated):
    """Its operand, laid out as `spec`. One that `is_stated` was asked for by the user, so `auto` keeps it."""

    name = "box"
    is_view = True

    spec: TensorSpec
    is_stated: bool = False

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        (x,) = upstream
        if x.shape != self.spec.shape or x.dtype != self.spec.dtype or x.mirrored:
            raise PlacementError(f"{x} cannot be boxed to {self.spec}.", "Boxing changes only the layout.")
        return OpSignature((self.spec,), self.spec)

    def gradient(self, back: Backward[_Value], index: int) -> _Value:
        return back.g

    def work(self, signature: OpSignature) -> int:
        return 0

    def lower(self, context: LoweringContext) -> Node:
        # The signature asks for the operand in the result's layout, so the planner has already moved it.
        return context.inputs[0]


@dataclass(frozen=True)
class Broadcast(Factored):
    """Its operand, broadcast to `shape` as NumPy would."""

    name = "broadcast"
    is_view = True

    shape: Shape

    def form(self, inputs: Specs, output: int) -> Form:
        (x,) = inputs
        shape = as_shape(self.shape)
        if broadcast_shapes(x.shape, shape) != shape:
            fix = "Only axes of extent 1 can grow, and none can be lost."
            raise ShapeError(f"cannot broadcast {x.shape} to {shape}.", fix)
        form = Form(shape, x.dtype, parse("... -> ...", [x.shape], shape), linear=(0,), moves=True)
        # A pending operand is reduced while it is still small.
        return replace(form, linear=()) if math.prod(shape) > x.size else form

    def gradient(self, back: Backward[_Value], index: int) -> _Value:
        return summed_to(back.g, back.operands[0].shape)

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.broadcast(context.inputs[0], context.shard.shape)


def summed_to(g: _Value, shape: Shape) -> _Value:
    """Undo a broadcast from `shape`, by summing."""
    if g.shape == shape:
        return g
    padded = (1,) * (len(g.shape) - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent != g.shape[axis])
    return g.sum(axes, g.dtype, keepdims=True).reshape(shape)
