"""The `call` primitive, which hands shards to a routine of NumPy's, CuPy's or a user's.

`nkern.backends.routines.table` has our own routines.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from nkern.infer.arguments import Shape, as_shape, broadcast_shapes
from nkern.infer.dtypes import DType
from nkern.infer.ir import cost
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.factors import Axes, Axis, Factors, numbered, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.local_ops import RoutineCall
from nkern.infer.ir.op import Backward, Factored, Form, Op, Specs, no_gradient
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.ir.scalar import ScalarOp, find_scalar_op
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.spec import Shard
from nkern.infer.primitives.elementwise import conj, for_operand, gradient_rule
from nkern.infer.primitives.halos import Halo, widened, with_halo

Options = tuple[tuple[str, object], ...]

# A configuration holds only names. A plan holds the routine itself, and so keeps it alive.
USERS_ROUTINES: weakref.WeakValueDictionary[str, Callable[..., object]] = weakref.WeakValueDictionary()


class ComparedByConfig(Op):
    """An op with options that Python may call equal though they differ, as 0, 0.0 and -0.0 do."""

    @functools.cached_property
    def _config(self) -> OpConfig:
        return self.config()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComparedByConfig) and other._config is self._config

    def __hash__(self) -> int:
        return hash(self._config)


@dataclass(frozen=True, eq=False)
class Call(ComparedByConfig, Factored):
    """Runs a `routine` that is split as its `notation` says.

    Attributes:
        results: the shape and dtype of each.
        failure: what to report if LAPACK refuses the operands.
        updates: whether the result starts as a copy of the first operand.
        reduction, halos, hosted: what a user's op states: how pieces are combined, how far it reads along some
            factors, and which operands it reads on the host.
        stacked: the operands of a user's op that may have more leading axes than the notation spells out.
        mapped: for each leading axis that the routine does not know of, whether each operand has it. The routine is
            called for each position along those.
    """

    name = "call"
    arity = None
    is_fusible = False
    output_attribute = "output"

    routine: str
    notation: str
    results: tuple[tuple[Shape, DType], ...]
    options: Options = ()
    failure: str = ""
    updates: bool = False
    reduction: str = "sum"
    halos: tuple[tuple[str, Halo], ...] = ()
    hosted: tuple[int, ...] = ()
    stacked: tuple[int, ...] = ()
    mapped: tuple[tuple[bool, ...], ...] = ()

    @property
    def result_count(self) -> int:
        return len(self.results)

    def _factors(self, inputs: Specs, output: int) -> Factors:
        operands, results = self.notation.split("->")
        notation = f"{operands}->{results.split(',')[output]}"
        shape = as_shape(self.results[output][0])
        return parse(notation, [spec.shape for spec in inputs], shape, self.reduction)

    def form(self, inputs: Specs, output: int) -> Form:
        shape, dtype = self.results[output]
        return Form(shape, dtype, self._factors(inputs, output))

    def gradient(self, back: Backward[Value], index: int) -> Value | None:
        """A holomorphic function's gradient is conjugate to its derivative. Any other routine's is its composite's."""
        if self.routine != SpecialRoutine.MAP:
            raise no_gradient(f"the routine {self.routine!r}")
        rule = gradient_rule(find_scalar_op(dict(self.options)["function"]), index)
        if rule is None:
            return None
        return for_operand(conj(rule(conj(back.g), back.result, *back.operands)), back, index)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return routine_cost(signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        """With halos, the routine runs on wider blocks, and the result is the part of its own that is this rank's."""
        graph = context.graph
        factors = [self._factors(context.input_specs, output) for output in range(self.result_count)]
        operand_axes = factors[0].inputs
        blocks, origins = zip(*(self._block(context, at, axes) for at, axes in enumerate(operand_axes)), strict=True)
        extents = {
            axis.factor: extent
            for axes, block in zip(operand_axes, blocks, strict=True)
            for axis, extent in zip(axes, block.shape, strict=True)
            if axis
        }
        results = [
            (_block_shape(each.output, shape, extents), dtype)
            for each, (shape, dtype) in zip(factors, self.results, strict=True)
        ]
        function = USERS_ROUTINES.get(self.routine)
        call = RoutineCall(self.routine, self.options, origins, (), self.failure, self.updates, function, self.mapped)
        result = graph.call(call, blocks, context.input_specs, results)[context.output]
        starts = self._starts_in_block(factors[context.output].output, context.shard)
        return graph.cast(graph.window(result, starts, context.shard.shape), context.dtype)

    def _halo(self, axis: Axis | None) -> Halo | None:
        return dict(self.halos).get(axis.factor) if axis else None

    def _block(self, context: LoweringContext, operand: int, axes: Axes) -> tuple[Node, Shape]:
        """Return what the routine takes of an operand, and where that begins in the tensor."""
        graph = context.graph
        x = context.inputs[operand]
        spec = context.input_specs[operand]
        shard = context.input_shards[operand]
        origin = list(shard.offsets)
        for index, axis in enumerate(axes):
            halo = self._halo(axis)
            if halo is None:
                continue
            key = (x, spec, index, halo)
            if key not in graph.shared:
                graph.shared[key] = [with_halo(graph, x, spec, shard.rank, index, halo)]
            (x,) = graph.shared[key]
            start = shard.offsets[index]
            origin[index], _ = widened(start, start + shard.shape[index], halo, spec.shape[index])
        return graph.on_host(x) if operand in self.hosted else x, tuple(origin)

    def _starts_in_block(self, axes: Axes, shard: Shard) -> list[int]:
        """Return where this rank's shard of a result begins in what the routine gives."""
        starts = []
        for axis, offset, extent in zip(axes, shard.offsets, shard.shape, strict=True):
            halo = self._halo(axis)
            starts.append(min(halo[0], offset) if halo and extent else 0)
        return starts


def _block_shape(axes: Axes, shape: Shape, extents: Mapping[str, int]) -> Shape:
    """Return a result's shape, given the extents that the operands' blocks have along each factor."""
    return tuple(extents.get(axis.factor, whole) if axis else whole for axis, whole in zip(axes, shape, strict=True))


def routine_cost(signature: OpSignature, profile: DeviceProfile) -> Cost:
    """Return the cost of a routine, which is taken to be that of a sort."""
    memory = Cost.of_memory(signature)
    return memory._replace(seconds=cost.routine_seconds(memory.work, profile))


class UserAttributes(TypedDict, total=False):
    """The attributes of a `Call` that only a user's op states."""

    reduction: str
    halos: tuple[tuple[str, Halo], ...]
    hosted: tuple[int, ...]
    stacked: tuple[int, ...]


def call(
    routine: str,
    notation: str,
    inputs: Sequence[Value],
    results: Sequence[tuple[Shape, DType]],
    failure: str = "",
    updates: bool = False,
    attributes: UserAttributes | None = None,
    **options: object,
) -> list[Value]:
    """Return the results of a routine. `failure` is what to say if LAPACK refuses the operands.

    One that `updates` its first operand finds a copy of that in its result.
    """
    op = Call(routine, notation, tuple(results), tuple(options.items()), failure, updates, **(attributes or {}))
    return [split_alike(inputs[0].graph.add(op, inputs, output), inputs[0]) for output in range(len(results))]


def call_along(
    routine: str, inputs: Sequence[Value], results: Sequence[tuple[Shape, DType]], axis: int, **options: Any
) -> list[Value]:
    """Return the results of a routine that takes whole lines along an axis."""
    term = numbered(inputs[0].ndim, _=[axis])
    notation = f"{','.join([term] * len(inputs))} -> {','.join([term] * len(results))}"
    return call(routine, notation, inputs, results, axis=axis, **options)


def split_alike(result: Value, x: Value) -> Value:
    """On one rank a split costs nothing, so a result keeps its operand's, as it would on several."""
    axes = [entry.axis for entry in x.sbp if entry.axis is not None]
    if x.placement.size > 1 or result.ndim != x.ndim or not axes or any(result.shape[a] != x.shape[a] for a in axes):
        return result
    return x.graph.box(result, result.spec.moved(sbp=x.spec.resolved().sbp))


def holomorphic(function: ScalarOp, *operands: Value) -> Value:
    """Return a scalar op of complex values, by a routine that has the right branch cuts and special values."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    notation = f"{','.join(['...'] * len(operands))} -> ..."
    return call(SpecialRoutine.MAP, notation, operands, [(shape, operands[0].dtype)], function=function.name)[0]


def derived(
    result: Value, pull: Callable[..., Sequence[Value | None]], inputs: Sequence[Value], *saved: Value
) -> Value:
    """Return `result`, with this gradient in place of that of the steps that led to it."""
    return result.graph.derive(result.graph.alias(result), pull, inputs, *saved)
