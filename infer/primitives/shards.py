"""Primitives that take each shard as it lies, and helpers that describe the layouts they state.

What such an op gives depends on the cuts. It is a step of a composite, such as a scan, whose result does not, and which
brings the gradient.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from nkern.infer.dtypes import DType, Scalar
from nkern.infer.errors import ArgumentError, BoxingError, PlacementError
from nkern.infer.ir.cost import Cost
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.local_ops import RoutineCall
from nkern.infer.ir.op import Specs, Stated
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import REDUCTIONS, B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import refuse_transfer
from nkern.infer.primitives.calls import ComparedByConfig, Options, routine_cost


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
            fix = "Boxing changes only the layout."
            raise PlacementError(f"{list(upstream)} cannot be boxed to {list(needs)}.", fix)
        if len({x.placement for x in (*upstream, *needs)}) > 1:
            raise PlacementError("the operands are on different placements.", "Move one with .to(placement=...).")
        for have, need in zip(upstream, needs, strict=True):
            if have.boxing_disabled:
                refuse_transfer(have, need)
        return OpSignature(needs, self.specs[output])


@dataclass(frozen=True, eq=False)
class CallEach(ComparedByConfig, OnEachShard):
    """Runs a `routine` on each shard. The ranks along any `mesh_axes` run it together."""

    name = "call_each"
    is_fusible = False

    routine: str
    options: Options = ()
    mesh_axes: tuple[int, ...] = field(default=(), metadata={"stored_as": "team"})

    def cost(self, signature: OpSignature, profile: DeviceProfile) -> Cost:
        return routine_cost(signature, profile)

    def lower(self, context: LoweringContext) -> Node:
        rank = context.shard.rank
        shards = [(spec.shard(rank), spec.dtype) for spec in self.specs]
        results = [(shard.shape, dtype) for shard, dtype in shards if shard]
        ranks = context.input_specs[0].placement._line(rank, self.mesh_axes) if self.mesh_axes else ()
        origins = tuple(shard.offsets for shard in context.input_shards)
        call = RoutineCall(self.routine, self.options, origins, tuple(ranks))
        return context.graph.call(call, context.inputs, context.input_specs, results)[context.output]


@dataclass(frozen=True)
class Each(OnEachShard):
    """Applies to each shard an `action` that can fuse.

    That is the "matmul" of two operands' shards, or else something along one `axis`: a reduction, the shard's
    "reverse", its "first" or "last" slice, or a "repeat" of its one slice.
    """

    name = "each"

    action: str
    axis: int = 0

    def lower(self, context: LoweringContext) -> Node:
        result = self._lower_action(context)
        if result is None or result.shape != context.shard.shape:
            given, wanted = context.inputs[0].shape, context.shard.shape
            raise ArgumentError(f"{self.action!r} of a shard of shape {given} does not give one of shape {wanted}.")
        return result

    def _lower_action(self, context: LoweringContext) -> Node | None:
        graph = context.graph
        shape = context.shard.shape
        x = context.inputs[0]
        origin = (0,) * len(shape)
        match self.action:
            case "matmul":
                right = context.inputs[1]
                depth = right.shape[-2]
                if depth > x.shape[-1] or (x.size and not depth):
                    return None
                # The left operand has columns to spare where the right has fewer rows.
                return graph.matmul(graph.window(x, origin, (*x.shape[:-1], depth)), right, context.dtype)
            case "reverse":
                index = [(axis, n - 1, -1) if axis == self.axis else (axis, 0, 1) for axis, n in enumerate(x.shape)]
                return graph.reindex(x, index, x.shape)
            case "first":
                return graph.window(x, origin, shape)
            case "last":
                return graph.window(x, [have - kept for have, kept in zip(x.shape, shape, strict=True)], shape)
            case "repeat":
                return graph.broadcast(x, shape)
        return graph.reduce(self.action, x, [self.axis], context.dtype) if self.action in REDUCTIONS else None


def call_each(
    routine: str,
    inputs: Sequence[Value],
    needs: Sequence[TensorSpec],
    specs: Sequence[TensorSpec],
    mesh_axes: Sequence[int] = (),
    **options: object,
) -> list[Value]:
    """Return the results of a routine on each shard. The ranks along any `mesh_axes` share it, on the host."""
    graph = inputs[0].graph
    placement = specs[0].placement
    if mesh_axes and any(x.spec.boxing_disabled for x in inputs):
        raise BoxingError(
            "boxing is disabled, but this has to move elements between ranks.",
            "Allow that with nk.disable_boxing(x, False).",
        )
    if mesh_axes and placement.device != "cpu":
        host = placement.on("cpu")
        host_inputs = [graph.box(x, x.spec.moved(x.placement.on("cpu"))) for x in inputs]
        host_needs = [replace(spec, placement=host) for spec in needs]
        host_specs = [replace(spec, placement=host) for spec in specs]
        results = call_each(routine, host_inputs, host_needs, host_specs, mesh_axes, **options)
        return [graph.box(result, spec) for result, spec in zip(results, specs, strict=True)]
    op = CallEach(tuple(needs), tuple(specs), routine, tuple(options.items()), tuple(mesh_axes))
    return graph.add_all(op, inputs)


def each(action: str, inputs: Sequence[Value], needs: Sequence[TensorSpec], spec: TensorSpec, axis: int = 0) -> Value:
    """Return the result of an `Each`, which is laid out as `spec`."""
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


def at_most(spec: TensorSpec, axis: int, extent: int) -> TensorSpec:
    """Describe the tensor with each piece of an axis shortened to an extent."""
    return with_pieces(spec, axis, [min(piece, extent) for piece in pieces(spec, axis)])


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
