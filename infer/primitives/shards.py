"""Primitives that take each shard as it lies, and helpers that describe the layouts they state.

What such an op gives depends on the cuts. It is a step of a composite, such as a scan, whose result does not, and which
brings the gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nkern.infer.dtypes import DType, Scalar
from nkern.infer.errors import ArgumentError, BoxingError, PlacementError
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.local_ops import RoutineCall
from nkern.infer.ir.op import Specs, Stated
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import refuse_transfer
from nkern.infer.primitives.calls import Options, routine_cost

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


@dataclass(frozen=True)
class OnEachShard(Stated):
    """An op that takes each shard as it lies, so it states its operands' layouts (`needs`) and its results'."""

    arity = None
    output_attribute = "output"

    needs: tuple[TensorSpec, ...]
    specs: tuple[TensorSpec, ...]

    @property
    def result_count(self) -> int:
        return len(self.specs)

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        needs = self.needs
        if [(x.shape, x.dtype) for x in upstream] != [(x.shape, x.dtype) for x in needs]:
            raise PlacementError(
                f"{list(upstream)} cannot be boxed to {list(needs)}.", "Boxing changes only the layout."
            )
        if len({x.placement for x in (*upstream, *needs)}) > 1:
            raise PlacementError("the operands are on different placements.", "Move one with .to(placement=...).")
        for have, need in zip(upstream, needs, strict=True):
            if have.boxing_disabled:
                refuse_transfer(have, need)
        return OpSignature(needs, self.specs[output])


@dataclass(frozen=True)
class CallEach(OnEachShard):
    """Runs a `routine` on each shard. With `team`, the ranks along those mesh axes run it together."""

    name = "call_each"

    routine: str
    options: Options = ()
    team: tuple[int, ...] = ()

    @functools.cached_property
    def _spelled(self) -> OpConfig:
        return self.config()

    def __eq__(self, other: object) -> bool:
        return type(other) is CallEach and other._spelled is self._spelled

    def __hash__(self) -> int:
        return hash(self._spelled)

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return routine_cost(signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        rank = context.shard.rank
        results = [(shard.shape, spec.dtype) for spec in self.specs if (shard := spec.shard(rank))]
        team = context.input_specs[0].placement._line(rank, self.team) if self.team else ()
        origins = tuple(shard.offsets for shard in context.input_shards)
        call = RoutineCall(self.routine, self.options, origins, tuple(team))
        return context.graph.call(call, context.inputs, context.input_specs, results)[context.output]


@dataclass(frozen=True)
class Each(OnEachShard):
    """Applies to each shard an `action` that can fuse."""

    name = "each"

    action: str
    axis: int = 0

    def lower(self, context: LoweringContext) -> Node:
        graph, action, shape, (x, *others) = context.graph, self.action, context.shard.shape, context.inputs
        if action == "matmul" and x.shape[-1] >= (depth := others[0].shape[-2]) >= (x.size > 0):
            # The left operand has columns to spare where the right has fewer rows.
            x = graph.window(x, (0,) * len(shape), (*x.shape[:-1], depth))
            result = graph.matmul(x, others[0], context.dtype)
        elif action == "reverse":
            index = [(a, n - 1, -1) if a == self.axis else (a, 0, 1) for a, n in enumerate(x.shape)]
            result = graph.reindex(x, index, x.shape)
        elif action in ("first", "last"):
            starts = [n - m if action == "last" else 0 for n, m in zip(x.shape, shape, strict=True)]
            result = graph.window(x, starts, shape)
        elif action == "repeat":
            result = graph.broadcast(x, shape)
        else:
            result = graph.reduce(action, x, [self.axis], context.dtype)
        if result.shape != shape:
            raise ArgumentError(f"{action!r} of a shard of shape {x.shape} does not give one of shape {shape}.")
        return result


def call_each(
    routine: str,
    inputs: Sequence[Value],
    needs: Sequence[TensorSpec],
    specs: Sequence[TensorSpec],
    team: Sequence[int] = (),
    **options: object,
) -> list[Value]:
    """Return the results of a routine on each shard. A `team`, the ranks along some mesh axes, works on the host."""
    graph, placement = inputs[0].graph, specs[0].placement
    if team and any(x.spec.boxing_disabled for x in inputs):
        raise BoxingError("boxing is disabled, but this has to move elements between ranks.", "Enable it again.")
    if team and placement.device != "cpu":
        hosted = [[replace(spec, placement=placement.on("cpu")) for spec in each] for each in (needs, specs)]
        inputs = [graph.box(x, x.spec.moved(x.placement.on("cpu"))) for x in inputs]
        return list(map(graph.box, call_each(routine, inputs, hosted[0], hosted[1], team, **options), specs))
    return graph.add_all(CallEach(tuple(needs), tuple(specs), routine, tuple(options.items()), tuple(team)), inputs)


def each(action: str, inputs: Sequence[Value], needs: Sequence[TensorSpec], spec: TensorSpec, axis: int = 0) -> Value:
    """Return the shards' "matmul", or what an action makes of each shard along an axis.

    That is a reduction, its "reverse", its "first" or "last" slice, or a "repeat" of its one slice.
    """
    return inputs[0].graph.add(Each(tuple(needs), (spec,), action, axis), inputs)


def settled(x: Value) -> TensorSpec:
    """Return the layout of `x` once nothing is pending."""
    return x.resolved or x.spec.resolved()


def boxed(x: Value, spec: TensorSpec) -> Value:
    """Return `x` laid out as `spec`, unless its boxing is disabled and that would move data."""
    if x.spec.boxing_disabled:
        refuse_transfer(x.spec, spec)
    return x.graph.box(x, spec)


def pieces(spec: TensorSpec, axis: int) -> list[int]:
    """Return the extent of each piece of an axis."""
    return [stop - start for start, stop in itertools.pairwise(spec.cuts[axis])]


def is_split(spec: TensorSpec, axis: int) -> bool:
    """Return whether an axis is in several pieces."""
    return len(spec.cuts[axis]) > 2


def with_pieces(spec: TensorSpec, axis: int, extents: Iterable[int]) -> TensorSpec:
    """Describe the tensor that is `spec` but for the extents of one axis's pieces."""
    cuts = (0, *itertools.accumulate(extents))
    return spec.cut_at([cuts if a == axis else None for a in range(spec.ndim)])


def whole_along(spec: TensorSpec, axis: int) -> TensorSpec:
    """Describe the tensor with one axis gathered."""
    cuts = tuple((0, bounds[-1]) if a == axis else bounds for a, bounds in enumerate(spec.cuts))
    return replace(spec, sbp=tuple(B if entry.axis == axis else entry for entry in spec.sbp), cuts=cuts)


def line_of(spec: TensorSpec, axis: int, dtype: DType) -> TensorSpec:
    """Describe a vector that is split as one axis is."""
    sbp = tuple(S(0) if entry.axis == axis else B for entry in spec.sbp)
    return replace(spec, shape=(spec.shape[axis],), dtype=dtype, sbp=sbp, cuts=(spec.cuts[axis],), batch_axis=None)


def filled(x: Value, axis: int, extent: int, value: Scalar) -> Value:
    """Return a constant like `x`, but for the extent of one axis, along which it is whole."""
    return x.graph.full(with_pieces(whole_along(settled(x), axis), axis, [extent]), value)
