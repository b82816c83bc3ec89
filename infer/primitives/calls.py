"""The `call` primitive, which hands shards to a routine of NumPy's, CuPy's or a user's.

`nkern.backends.routines.table` has our own routines.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nkern.infer.arguments import Shape, as_shape, broadcast_shapes
from nkern.infer.dtypes import DType
from nkern.infer.ir import cost
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.factors import Factors, parse
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.local_ops import RoutineCall
from nkern.infer.ir.op import Backward, Factored, Form, Specs, no_gradient
from nkern.infer.ir.scalar import ScalarOp, find_scalar_op
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.primitives.elementwise import conj, for_operand, gradient_rule
from nkern.infer.primitives.halos import widened, with_halo

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value

Options = tuple[tuple[str, Any], ...]

# The routine that applies a scalar op to complex numbers.
_HOLOMORPHIC = "map"

# A configuration holds only names. A plan holds the routine itself, and so keeps it alive.
USERS_ROUTINES: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Call(Factored):
    """Runs a `routine` that is split as its `notation` says.

    Attributes:
        results: the shape and dtype of each.
        failure: what to report if LAPACK refuses the operands.
        updates: whether the result starts as a copy of the first operand.
        reduction, halos, hosted: what a user's op states: how pieces are combined, how far it reads along some
            factors, and which operands it reads on the host.
    """

    name = "call"
    arity = None
    output_attribute = "output"

    routine: str
    notation: str
    results: tuple[tuple[Shape, DType], ...]
    options: Options = ()
    failure: str = ""
    updates: bool = False
    reduction: str = "sum"
    halos: tuple[tuple[str, tuple[int, int]], ...] = ()
    hosted: tuple[int, ...] = ()

    @property
    def result_count(self) -> int:
        return len(self.results)

    @functools.cached_property
    def _spelled(self) -> OpConfig:
        return self.config()

    def __eq__(self, other: object) -> bool:
        # The configuration keeps apart the options that Python calls equal, such as 0, 0.0 and -0.0.
        return type(other) is Call and other._spelled is self._spelled

    def __hash__(self) -> int:
        return hash(self._spelled)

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
        if self.routine != _HOLOMORPHIC:
            raise no_gradient(f"the routine {self.routine!r}")
        rule = gradient_rule(find_scalar_op(dict(self.options)["function"]), index)
        if rule is None:
            return None
        return for_operand(conj(rule(conj(back.g), back.result, *back.operands)), back, index)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return routine_cost(signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        """With halos, the routine runs on wider blocks, and the result is the part of its own that is this rank's."""
        graph, every = context.graph, [self._factors(context.input_specs, at) for at in range(len(self.results))]
        inputs, origins = self._blocks(context, every[0])
        pairs = zip(itertools.chain(*every[0].inputs), (n for x in inputs for n in x.shape), strict=True)
        extents = {axis.factor: extent for axis, extent in pairs if axis}
        results = [
            (
                tuple(
                    extents.get(axis.factor, n) if axis else n for axis, n in zip(factors.output, shape, strict=True)
                ),
                dtype,
            )
            for factors, (shape, dtype) in zip(every, self.results, strict=True)
        ]
        function = USERS_ROUTINES.get(self.routine)
        call = RoutineCall(self.routine, self.options, tuple(origins), (), self.failure, self.updates, function)
        result = graph.call(call, inputs, context.input_specs, results)[context.output]
        halos = dict(self.halos)
        places = zip(every[context.output].output, context.shard.offsets, context.shard.shape, strict=True)
        starts = [
            min(halos[axis.factor][0], at) if axis and axis.factor in halos and n else 0 for axis, at, n in places
        ]
        return graph.cast(graph.window(result, starts, context.shard.shape), context.dtype)

    def _blocks(self, context: LoweringContext, factors: Factors) -> tuple[list[Node], list[Shape]]:
        """Return what the routine takes of each operand, and where that begins in the tensor."""
        graph, halos, blocks, origins = context.graph, dict(self.halos), [], []
        for at, (x, spec, shard) in enumerate(
            zip(context.inputs, context.input_specs, context.input_shards, strict=True)
        ):
            origin = list(shard.offsets)
            for index, axis in enumerate(factors.inputs[at]):
                if axis and (halo := halos.get(axis.factor)):
                    if (key := (x, spec, index, halo)) not in graph.shared:
                        graph.shared[key] = [with_halo(graph, x, spec, shard.rank, index, halo)]
                    (x,), start = graph.shared[key], origin[index]
                    origin[index] = widened(start, start + shard.shape[index], halo, spec.shape[index])[0]
            blocks.append(graph.on_host(x) if at in self.hosted else x)
            origins.append(tuple(origin))
        return blocks, origins


def routine_cost(signature: OpSignature, profile: DeviceProfile) -> Cost:
    """Return the cost of a routine, which is taken to be that of a sort."""
    memory = Cost.of_memory(signature)
    return memory._replace(seconds=cost.routine_seconds(memory.work, profile))


def call(
    routine: str,
    notation: str,
    inputs: Sequence[Value],
    results: Sequence[tuple[Shape, DType]],
    failure: str = "",
    updates: bool = False,
    attributes: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Value]:
    """Return the results of a routine. `failure` is what to say if LAPACK refuses the operands.

    One that `updates` its first operand finds a copy of that in its result. `attributes` are more of the primitive's.
    """
    op = Call(routine, notation, tuple(results), tuple(options.items()), failure, updates, **(attributes or {}))
    return [split_alike(inputs[0].graph.add(op, inputs, output), inputs[0]) for output in range(len(results))]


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
    return call(_HOLOMORPHIC, notation, operands, [(shape, operands[0].dtype)], function=function.name)[0]


def derived(
    result: Value, pull: Callable[..., Sequence[Value | None]], inputs: Sequence[Value], *saved: Value
) -> Value:
    """Return `result`, with this gradient in place of that of the steps that led to it."""
    return result.graph.derive(result.graph.alias(result), pull, inputs, *saved)
