"""The `map` primitive, which applies a scalar op to operands that broadcast, and the form of such an op's declaration.

The ops that promotion and the other gradients are written with are here too: `where`, and the parts of complex numbers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeGuard

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, broadcast_shapes
from nkern.infer.dtypes import Array, DType, Scalar
from nkern.infer.errors import ArgumentError, DTypeError
from nkern.infer.ir import cost
from nkern.infer.ir.builtin import summed_to
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.factors import Factors, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.op import Backward, Factored, Form, Op, Specs, no_gradient
from nkern.infer.ir.scalar import ScalarOp, cast, check
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.primitives.movement import broadcast_to, zeros

Operand = Value | Number | Scalar
GradientRule = Callable[..., Value]

SCALARS = (int, float, complex, Number)

_KIND_NAMES = {"b": "bool", "i": "integer", "f": "real floating-point", "c": "complex"}


@dataclass(frozen=True)
class Map(Factored):
    """A scalar op.

    Attributes:
        dtype: what a cast gives.
        rounds_late: whether a cast may leave its rounding until a pending sum is made.
        fault: the kind and the message of the error that a check reports.
    """

    name = "map"
    arity = None

    function: ScalarOp
    dtype: DType | None = None
    rounds_late: bool = False
    fault: tuple[str, str] | None = None

    @property
    def is_cheap(self) -> bool:
        return not self.function.is_expensive and self.function is not check

    def form(self, inputs: Specs, output: int) -> Form:
        function = self.function
        if function is cast and self.dtype is None:
            raise ArgumentError("a cast needs the attribute 'dtype'.")
        if function is check and self.fault is None:
            raise ArgumentError("a check needs the attribute 'fault'.")
        if self.rounds_late and function is not cast:
            raise ArgumentError(f"only a cast can have the attribute 'rounds_late', and {function} cannot.")
        dtype = inputs[-1].dtype
        _check_operands(function, [spec.dtype for spec in inputs])
        shape, factors = _broadcast(*[spec.shape for spec in inputs])
        is_linear = function.is_linear or self.rounds_late
        has_number = any(not spec.ndim and spec.is_broadcast for spec in inputs)
        return Form(
            shape,
            dtypes.as_dtype(self.dtype) if function is cast else function.result_type(dtype),
            factors,
            linear=tuple(range(len(inputs))) if is_linear else (),
            scales=function.is_scaling and has_number,
        )

    def gradient(self, back: Backward[Value], index: int) -> Value | None:
        if self.function is cast:
            return _cast_gradient(back.g, back.operands[0].dtype)
        rule = gradient_rule(self.function, index)
        if rule is None:
            return None
        return for_operand(rule(back.g, back.result, *back.operands), back, index)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        work = Cost.of_memory(signature).work
        seconds = cost.elementwise_seconds(work, self.function.cost, signature.inputs[-1].dtype, profile)
        return Cost(seconds, int(cost.UNFUSED_SHARE * signature.output.shard_bytes), work)

    def lower(self, context: LoweringContext) -> Node:
        if self.rounds_late:
            return context.graph.cast(context.inputs[0], context.dtype)
        if self.function is not check:
            return context.graph.map(self.function, context.inputs, context.dtype, context.shard.shape)
        assert self.fault is not None
        is_common = all(spec.is_broadcast for spec in context.input_specs)
        # Ranks can count on each other to make a check only if none drops it, or part of it, with what it feeds.
        is_required = is_common and context.input_specs[0].placement.size > 1
        return context.graph.check(context.inputs, context.shard.shape, self.fault, is_common, is_required)


def scalar_op(op: Op) -> ScalarOp | None:
    """Return the scalar op that a primitive applies, if it is a `Map`."""
    return op.function if isinstance(op, Map) else None


def _check_operands(function: ScalarOp, given: list[DType]) -> None:
    if len(given) != function.arity:
        raise ArgumentError(f"there is no scalar op {function.name!r} of {len(given)} operands.")
    dtype = given[-1]
    expected = [dtype] * function.arity
    if function.has_condition:
        expected[0] = dtypes.bool_
    if given != expected:
        raise DTypeError(f"{function} needs operands of {', '.join(map(str, expected))}.", "Cast them with astype.")
    if dtypes.kind(dtype) not in function.kinds:
        kinds = " or ".join(text for kind, text in _KIND_NAMES.items() if kind in function.kinds)
        fix = f"Cast the operands to a {kinds} dtype with astype."
        raise DTypeError(f"{function} is not defined for {dtype}.", fix)


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Shape) -> tuple[Shape, Factors]:
    shape = broadcast_shapes(*shapes)
    return shape, parse(f"{','.join(['...'] * len(shapes))} -> ...", shapes, shape)


def _cast_gradient(g: Value, dtype: DType) -> Value:
    if dtypes.widened(g.dtype) == dtypes.widened(dtype) == dtypes.float32:
        # The addends are float32 either way, so a master weight's gradient is reduced once, after any accumulation.
        return g.graph.add(Map(cast, dtype, rounds_late=True), [g])
    return astype(g if dtypes.is_complex(dtype) else real(g), dtype)


def gradient_rule(function: ScalarOp, index: int) -> GradientRule | None:
    """Return the rule for one operand, or None if the op is constant in it."""
    if not isinstance(function, ScalarFunction) or not function.gradients:
        raise no_gradient(f"the scalar op {function.name!r}")
    return function.gradients[index]


def for_operand(g: Value, back: Backward[Value], index: int) -> Value:
    """Sum what a rule gave for each element of the result over the axes along which the operand is broadcast."""
    return summed_to(broadcast_to(g, back.result.shape), back.operands[index].shape)


@dataclass(frozen=True, eq=False, repr=False)
class ScalarFunction(ScalarOp):
    """A scalar op that is also a function of values. Calling it promotes the operands and adds it to their graph.

    Attributes:
        summary: what its public function returns, as a phrase. An op without one has no public function of its own.
        promotion: takes the op and a call's operands, and gives the result. By default the operands are not converted.
        gradients: for each operand, `rule(g, y, *operands)`, where `g` is the gradient of the result `y`. None says
            that the op is constant in that operand, wherever it has a derivative.
        aliases: its public function's other names.
        complex_form: takes the op and complex values, if the op does not act on their two parts separately.
    """

    summary: str = ""
    promotion: Callable[..., Value] | None = None
    gradients: Sequence[GradientRule | None] = ()
    _: KW_ONLY
    aliases: Sequence[str] = ()
    complex_form: Callable[..., Value] | None = None

    @property
    def scalar_positions(self) -> range:
        """The operands that may be Python's weak scalars."""
        return range(self.has_condition, self.arity) if self.arity > 1 else range(0)

    def __call__(self, *operands: Operand) -> Value:
        if self.promotion is None:
            return self.apply(first_value(*operands).dtype, *operands)
        return self.promotion(self, *operands)

    def apply(self, dtype: DType, *operands: Operand) -> Value:
        """Return the op of operands converted to `dtype`."""
        values = as_values(dtype, *operands)
        if self.complex_form is not None and dtypes.is_complex(dtype):
            return self.complex_form(self, *values)
        return values[0].graph.add(Map(self), values)


def is_scalar(x: object) -> TypeGuard[Number | Scalar]:
    return isinstance(x, SCALARS)


def type_of(x: Operand) -> DType | type:
    """Return an operand's part in promotion: its dtype, or the type of a weak scalar."""
    if isinstance(x, Number):
        return x.type
    return type(x) if isinstance(x, int | float | complex) else x.dtype


def first_value(*operands: Operand) -> Value:
    return next(x for x in operands if not isinstance(x, SCALARS))


def as_value(x: Operand, dtype: DType, beside: Value) -> Value:
    """Return `x` as a value of `dtype`. A scalar goes on the placement of `beside`."""
    if isinstance(x, int | float | complex | Number):
        return beside.graph.scalar(x, dtype, beside.placement)
    return astype(x, dtype)


def as_values(dtype: DType, *operands: Operand) -> list[Value]:
    """Return operands, of which at least one is a value, as values of `dtype`."""
    beside = first_value(*operands)
    return [as_value(x, dtype, beside) for x in operands]


def astype(x: Value, dtype: object) -> Value:
    target = dtypes.as_dtype(dtype)
    if dtypes.is_complex(x.dtype) and target == dtypes.bool_:
        return x != 0
    if dtypes.is_complex(x.dtype) and not dtypes.is_complex(target):
        fix = "Take nk.real or abs first."
        raise DTypeError(f"converting {x.dtype} to {target} would lose the imaginary part.", fix)
    return x if x.dtype == target else x.graph.add(Map(cast, target), [x])


def widen(x: Value) -> Value:
    """Return a half type as float32, and anything else as it is."""
    return astype(x, dtypes.widened(x.dtype))


def checked(x: Value, valid: Value, kind: str, message: str) -> Value:
    """Return the integers `x`, reporting at run time one that is not `valid`. It replaces `{}` in `message`."""
    return x.graph.add(Map(check, fault=(kind, message)), [valid, x])


def _select(op: ScalarFunction, condition: Operand, a: Operand, b: Operand) -> Value:
    dtype = dtypes.promote(type_of(a), type_of(b))
    beside = first_value(condition, a, b)
    operands = [as_value(condition, dtypes.bool_, beside), as_value(a, dtype, beside), as_value(b, dtype, beside)]
    return beside.graph.add(Map(op), operands)


_THROUGH_WHERE = (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g))
where: ScalarFunction = ScalarFunction(
    "where", 3, "biufc", np.where, promotion=_select, gradients=_THROUGH_WHERE, has_condition=True, is_exact=True
)


def _complex_type(part: DType) -> DType:
    if dtypes.is_half(part):
        raise DTypeError(f"no complex dtype has parts of {part}.", "Cast them with astype.")
    return dtypes.promote(part, complex)


def _join_parts(x: Array, y: Array) -> Array:
    """Computing `x + 1j * y` would make NaN of an infinite part."""
    return np.stack(np.broadcast_arrays(x, y), -1).view(_complex_type(x.dtype))[..., 0]


def _part(name: str, of_real: Callable[[Value], Value], gradient: GradientRule) -> ScalarFunction:
    def promotion(op: ScalarFunction, z: Value) -> Value:
        return op.apply(z.dtype, z) if dtypes.is_complex(z.dtype) else of_real(z)

    return ScalarFunction(
        name, 1, "c", getattr(np, name), "", promotion, [gradient], result_type=dtypes.part, is_linear=True
    )


# A complex value's gradient is that of its real part, plus i times that of its imaginary part.
real = _part("real", lambda x: x, lambda g, y, z: astype(g, z.dtype))
imag: ScalarFunction = _part("imag", lambda x: zeros(x.spec, x), lambda g, y, z: joined(zeros(g.spec, g), g))
joined: ScalarFunction = ScalarFunction(
    "complex",
    2,
    "f",
    _join_parts,
    promotion=lambda op, x, y: x.graph.add(Map(op), [x, y]),
    gradients=[lambda g, *_: real(g), lambda g, *_: imag(g)],
    result_type=_complex_type,
    is_linear=True,
)


def conj(z: Value) -> Value:
    return joined(real(z), -imag(z)) if dtypes.is_complex(z.dtype) else z


def divide_or_zero(x: Value, divisor: Value) -> Value:
    """Return the quotient, or 0 where the divisor is 0. There its derivatives are 0 too."""
    is_zero = divisor == 0
    return where(is_zero, 0, x / where(is_zero, 1, divisor))


def multiply_or_zero(a: Value, b: Value) -> Value:
    """Return the product, or 0 where one factor is 0 and the other has overflowed."""
    product = a * b
    return where((product != product) & ((a == 0) | (b == 0)), 0, product)
