"""The `map` primitive: a scalar op over operands that broadcast."""

import functools
from dataclasses import dataclass

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, broadcast_shapes
from nkern.infer.errors import ArgumentError, DTypeError
from nkern.infer.ir.factors import Factors, parse
from nkern.infer.ir.local import Node, Site
from nkern.infer.ir.op import Factored, Form, Op, Specs
from nkern.infer.primitives.scalar import CONDITIONAL, SCALAR_OPS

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

    function: str
    dtype: dtypes.DType | None = None
    rounds_late: bool = False
    fault: tuple[str, str] | None = None

    def form(self, inputs: Specs, output: int) -> Form:
        name = self.function
        op = SCALAR_OPS.get(name)
        if op is None or op.arity != len(inputs):
            raise ArgumentError(f"there is no scalar op {name!r} of {len(inputs)} operands.")
        dtype = inputs[-1].dtype
        expected = [dtypes.bool_ if name in CONDITIONAL else dtype, *[dtype] * (len(inputs) - 1)]
        if [spec.dtype for spec in inputs] != expected:
            raise DTypeError(f"{name} needs operands of {', '.join(map(str, expected))}.", "Cast them with astype.")
        if dtypes.kind(dtype) not in op.kinds:
            kinds = " or ".join(text for kind, text in _KIND_NAMES.items() if kind in op.kinds)
            raise DTypeError(
                f"{name} is not defined for {dtype}.", f"Cast the operands to a {kinds} dtype with astype."
            )
        shape, factors = _broadcast(*[spec.shape for spec in inputs])
        is_linear = op.linear or self.rounds_late
        return Form(
            shape,
            dtypes.bool_ if op.predicate else self._result_type(dtype),
            factors,
            linear=tuple(range(len(inputs))) if is_linear else (),
            scales=name in ("multiply", "divide") and any(not spec.ndim and spec.is_broadcast for spec in inputs),
        )

    def _result_type(self, dtype: dtypes.DType) -> dtypes.DType:
        name = self.function
        if name == "complex" and dtypes.is_half(dtype):
            raise DTypeError(f"no complex dtype has parts of {dtype}.", "Cast them with astype.")
        if name in ("real", "imag", "complex"):
            return dtypes.promote(dtype, complex) if name == "complex" else dtypes.part(dtype)
        return dtypes.as_dtype(self.dtype) if name == "cast" else dtype

    def lower(self, site: Site) -> Node:
        name, inputs = self.function, site.inputs
        if self.rounds_late:
            return site.graph.cast(inputs[0], site.dtype)
        if name != "check":
            return site.graph.map(name, inputs, site.dtype, site.shard.shape)
        common = all(spec.is_broadcast for spec in site.input_specs)
        # Ranks can count on each other to make a check only if none drops it, or part of it, with what it feeds.
        required = common and site.input_specs[0].placement.size > 1
        return site.graph.map(
            name, inputs, site.dtype, site.shard.shape, fault=self.fault, common=common, required=required
        )


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Shape) -> tuple[Shape, Factors]:
    shape = broadcast_shapes(*shapes)
    return shape, parse(f"{','.join(['...'] * len(shapes))} -> ...", shapes, shape)


def scalar_op(op: Op) -> str | None:
    """Return the scalar op that a primitive applies, if it is a `Map`."""
    return op.function if isinstance(op, Map) else None
