"""One rank's part in moving a tensor from one layout to another.

Apart from all-reduce, and a reduce-scatter into runs of memory, every boxing is an exchange of the intersections of
source and target shards, followed by a reduction if the source was pending. All-gather and all-to-all are its special
cases, and so are the edges that a stencil needs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nkern.infer import dtypes
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.layout.placement import Coordinates, ranks_of
from nkern.infer.layout.sbp import B, sbp_text
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.infer.layout.traffic import intersection, is_all_reduce, is_at_hand, is_recut, moving_axes, reduced_axes

# A peer, and the start and shape of a block.
Transfer = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Route:
    """What the members of a boxing's collective agree on. A bucket lists the layouts of its `others` too."""

    kind: str
    ranks: tuple[int, ...]
    source: TensorSpec
    target: TensorSpec
    others: tuple[TensorSpec, ...] = ()

    def __str__(self) -> str:
        text = f"{self.source.shape} {self.source.dtype} {sbp_text(self.source.sbp)} -> {sbp_text(self.target.sbp)}"
        text += f", and {len(self.others) // 2} more" if self.others else ""
        return text if self.source.placement is self.target.placement else f"{text} on {self.target.placement}"


def box_stage(graph: LocalGraph, x: Node | None, source: TensorSpec, target: TensorSpec, rank: int) -> Node | None:
    """Add one of the stages that `traffic.stages` lists. None stands for the shard of a rank that holds none."""
    if x is None and rank not in target.placement:
        return None
    graph.device = target.placement.device
    if x is not None and x.device != graph.device:
        # A kernel is passed one number by value.
        is_value = x.size == 1 and graph.device == "cuda"
        return graph.map("cast", [x], x.dtype, x.shape) if is_value else graph.add("copy", [x], x.shape, x.dtype)
    route = _route(source, target, rank)
    if x is not None and len(route.ranks) == 1:
        if rank not in target.placement:
            return None
        result = _rearrange(graph, x, source, target, rank)
    elif x is not None and route.kind == "all_reduce":
        (result,) = all_reduce(graph, [(x, source, target)], rank)
    elif x is not None and route.kind == "reduce_scatter" and (cuts := _runs(route)) and (shard := target.shard(rank)):
        result = graph.add("reduce_scatter", [x], shard.shape, x.dtype, route=route, cuts=cuts)
    elif x is not None and route.kind == "edges":
        result = _edges(graph, x, route, rank)
    else:
        result = _exchange(graph, x, route, rank)
    return graph.cast(result, target.storage_dtype) if rank in target.placement else None


def all_reduce(
    graph: LocalGraph, parts: Sequence[tuple[Node, TensorSpec, TensorSpec]], rank: int, overlaps: bool = False
) -> list[Node]:
    """Reduce shards, each from one layout to another, in one message."""
    if not parts:
        return []
    (x, source, target), *others = parts
    route = replace(_route(source, target, rank), others=tuple(spec for _, *specs in others for spec in specs))
    if not others:
        reduced = graph.add("all_reduce", [x], x.shape, x.dtype, route=route, overlaps=overlaps)
        return [graph.cast(reduced, target.storage_dtype)]
    *starts, size = (0, *itertools.accumulate(x.size for x, _, _ in parts))
    flat = [Part.at(graph.reshape(x, (x.size,)), [start]) for (x, _, _), start in zip(parts, starts, strict=True)]
    joined = graph.assemble(flat, (size,), x.dtype)
    reduced = graph.add("all_reduce", [joined], (size,), x.dtype, route=route, overlaps=overlaps)
    return [
        graph.cast(graph.reshape(graph.window(reduced, [start], (x.size,)), x.shape), target.storage_dtype)
        for (x, _, target), start in zip(parts, starts, strict=True)
    ]


@functools.lru_cache(maxsize=1024)
def _route(source: TensorSpec, target: TensorSpec, rank: int) -> Route:
    if source.placement is not target.placement:
        ranks = (rank,) if is_at_hand(source, target) else ranks_of([source.placement, target.placement])
        return Route("transfer", ranks, source, target)
    moving = moving_axes(source, target)
    if is_all_reduce(source, target):
        kind = "all_reduce"
    elif is_recut(source, target):
        kind = "edges"
    elif reduced_axes(source, target):
        kind = "reduce_scatter"
    else:
        kind = "all_gather" if all(target.sbp[m] is B for m in moving) else "all_to_all"
    return Route(kind, source.placement.neighbours(rank, moving), source, target)


@functools.lru_cache(maxsize=1024)
def _runs(route: Route) -> tuple[int, ...]:
    """Return the bounds of the members' shards in their flattened addends, if those lie end to end there."""
    source, target = route.source, route.target
    positions = [source.placement.coordinates(rank) or () for rank in route.ranks]
    addend, shards = source.region(positions[0]), [target.region(at) for at in positions]
    extents = [stop - start for start, stop in addend]
    axis = next((axis for axis, extent in enumerate(extents) if extent > 1), None)
    changes = [(old, new) for old, new in zip(source.sbp, target.sbp, strict=True) if old is not new]
    is_plain = all(old.pending and new.axis == axis for old, new in changes)
    if (
        axis is None
        or 0 in extents
        or not is_plain
        or not all(source.sbp[m].pending for m in moving_axes(source, target))
    ):
        return ()
    bounds = [addend[axis][0], *(shard[axis][1] for shard in shards)]
    runs = [(*addend[:axis], pair, *addend[axis + 1 :]) for pair in itertools.pairwise(bounds)]
    if runs != shards or bounds[-1] != addend[axis][1]:
        return ()
    return tuple((bound - bounds[0]) * math.prod(extents[axis + 1 :]) for bound in bounds)


def _piece(source: TensorSpec, target: TensorSpec, sender: int, receiver: int) -> Region | None:
    """Return the part of the tensor that goes from one member of a route to another, if any does."""
    here, there = source.placement.coordinates(sender), target.placement.coordinates(receiver)
    if here is None or there is None:
        return None
    elsewhere = source.placement is not target.placement
    # Of the ranks that could each take a whole addend, the first does.
    if any(at and target.sbp[m].pending and (elsewhere or source.sbp[m] is B) for m, at in enumerate(there)):
        return None
    if elsewhere and not _is_chosen_copy(source, here, receiver):
        return None
    return intersection(source.region(here), target.region(there))


def _is_chosen_copy(source: TensorSpec, sender: Coordinates, receiver: int) -> bool:
    """A receiver reads its own copy if it has one. The others spread themselves over the copies."""
    placement = source.placement
    chosen = placement.coordinates(receiver) or placement.coordinates(placement.ranks[receiver % placement.size])
    return all(a == b for a, b, entry in zip(sender, chosen or (), source.sbp, strict=True) if entry is B)


def _within(region: Region, spec: TensorSpec, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the start of a region in a rank's shard, and its shape."""
    shard = spec.shard(rank)
    assert shard is not None
    starts = tuple(start - offset for (start, _), offset in zip(region, shard.offsets, strict=True))
    return starts, tuple(stop - start for start, stop in region)


def _rearrange(graph: LocalGraph, x: Node, source: TensorSpec, target: TensorSpec, rank: int) -> Node:
    """Take what the rank keeps of its shard, and pad it with the identity if it becomes an addend."""
    shard, region = target.shard(rank), _piece(source, target, rank, rank)
    assert shard is not None
    parts = []
    if region is not None:
        kept = graph.window(x, *_within(region, source, rank))
        if kept.shape == shard.shape:
            return kept
        parts.append(Part.at(kept, _within(region, target, rank)[0]))
    padding = graph.constant(dtypes.identity(target.pending or "sum", x.dtype), x.dtype, shard.shape)
    return graph.assemble([Part.at(padding), *parts], shard.shape, x.dtype) if parts else padding


def _edges(graph: LocalGraph, x: Node, route: Route, rank: int) -> Node:
    """Only the cuts change. What the rank keeps stays where it is."""
    source, target = route.source, route.target
    leaving, arriving = [], []
    for peer in route.ranks:
        if peer != rank and (region := _piece(source, target, rank, peer)) is not None:
            leaving.append((peer, *_within(region, source, rank)))
        if peer != rank and (region := _piece(source, target, peer, rank)) is not None:
            arriving.append((peer, *_within(region, target, rank)))
    parts = exchange_edges(graph, x, route, leaving, arriving)
    if (region := _piece(source, target, rank, rank)) is not None:
        parts.insert(0, Part.at(graph.window(x, *_within(region, source, rank)), _within(region, target, rank)[0]))
    shard = target.shard(rank)
    assert shard is not None
    return graph.patchwork(parts, shard.shape, x.dtype)


def exchange_edges(
    graph: LocalGraph, x: Node, route: Route, leaving: Sequence[Transfer], arriving: Sequence[Transfer]
) -> list[Part]:
    """Send blocks of `x`, packed end to end, and return those that arrive, each with its place."""
    (sends, sent), (receives, received) = _end_to_end(leaving), _end_to_end(arriving)
    packed = [
        Part.at(graph.reshape(graph.window(x, starts, shape), size), at)
        for (_, starts, shape), (_, at, size) in zip(leaving, sends, strict=True)
    ]
    message = [graph.patchwork(packed, (sent,), x.dtype)] if packed else []
    edges = graph.add("exchange", message, (received,), x.dtype, route=route, sends=sends, receives=receives)
    return [
        Part.at(graph.reshape(graph.window(edges, at, size), shape), starts)
        for (_, starts, shape), (_, at, size) in zip(arriving, receives, strict=True)
    ]


def _end_to_end(blocks: Sequence[Transfer]) -> tuple[list[Transfer], int]:
    """Return where each block lies in one flat message, and the length of that."""
    runs, length = list[Transfer](), 0
    for peer, _, shape in blocks:
        runs.append((peer, (length,), (math.prod(shape),)))
        length += math.prod(shape)
    return runs, length


@functools.lru_cache(maxsize=1024)
def _blocks(route: Route, rank: int) -> tuple[tuple[Transfer, ...], tuple[Transfer, ...]]:
    """Return what a rank sends from its shard, and what it receives into a stack that has a layer for each addend."""
    source, target = route.source, route.target
    reduced, mesh = reduced_axes(source, target), source.placement.shape
    sends, receives = [], []
    for peer in route.ranks:
        if (region := _piece(source, target, rank, peer)) is not None:
            sends.append((peer, *_within(region, source, rank)))
        if (region := _piece(source, target, peer, rank)) is not None:
            position, layer = source.placement.coordinates(peer) or (), 0
            for m in reduced:
                layer = layer * mesh[m] + position[m]
            starts, shape = _within(region, target, rank)
            receives.append((peer, (layer, *starts), (1, *shape)))
    return tuple(sends), tuple(receives)


def _exchange(graph: LocalGraph, x: Node | None, route: Route, rank: int) -> Node:
    """Receive each addend's pieces into its own layer of a stack, then reduce over the layers."""
    source, target, (sends, receives) = route.source, route.target, _blocks(route, rank)
    reduced, mesh, dtype = reduced_axes(source, target), source.placement.shape, source.storage_dtype
    shard = target.shard(rank)
    shape = shard.shape if shard else (0,)
    layers = math.prod(mesh[m] for m in reduced) if receives else 1
    covered = sum(math.prod(extents) for *_, extents in receives) == layers * math.prod(shape)
    stack = graph.add(
        "exchange",
        [x] if x else [],
        (layers, *shape),
        dtype,
        route=route,
        sends=sends,
        receives=receives,
        fill=None if covered else dtypes.identity(target.pending or "sum", dtype),
    )
    return graph.reshape(graph.reduce(source.pending or "sum", stack, [0], dtype), shape)
