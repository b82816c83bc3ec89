"""Adds calls of routines to a job, and lays out their operands. `nkern.backends.routines` has the routines."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import BoxingError
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import refuse_transfer
from nkern.infer.primitives.calls import Call, CallEach, Each

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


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


def call_each(
    routine: str,
    inputs: Sequence[Value],
    needs: Sequence[TensorSpec],
    specs: Sequence[TensorSpec],
    team: Sequence[int] = (),
    **options: Any,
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


def derived(
    result: Value, pull: Callable[..., Sequence[Value | None]], inputs: Sequence[Value], *saved: Value
) -> Value:
    """Return `result`, with this gradient in place of that of the steps that led to it."""
    return result.graph.derive(result.graph.alias(result), pull, inputs, *saved)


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
