"""One rank's part in moving a tensor from one layout to another.

Apart from all-reduce, and a reduce-scatter into runs of memory, every boxing is an exchange of the intersections of
source and target shards, followed by a reduction if the source was pending. All-gather and all-to-all are its special
cases, and so are the edges that a stencil needs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.ir.local_ops import AllReduce, DeviceCopy, Exchange, ReduceScatter
from nkern.infer.ir.routes import PeerBlock, Route, RouteKind
from nkern.infer.layout.placement import Coordinates, ranks_of
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import Region, Shard, TensorSpec
from nkern.infer.layout.traffic import intersection, is_all_reduce, is_at_hand, is_recut, moving_axes, reduced_axes


def box_stage(graph: LocalGraph, x: Node | None, source: TensorSpec, target: TensorSpec, rank: int) -> Node | None:
    """Add one of the stages that `traffic.stages` lists. None stands for the shard of a rank that holds none."""
    if x is None and rank not in target.placement:
        return None
    graph.device = target.placement.device
    if x is not None and x.device != graph.device:
        if x.size == 1 and graph.device == "cuda":
            # A kernel is passed one number by value.
            return graph.copy(x)
        return graph.add(DeviceCopy(), [x], x.shape, x.dtype)
    route = _route(source, target, rank)
    if x is None:
        result = _exchange(graph, None, route, rank)
    elif len(route.ranks) == 1:
        if rank not in target.placement:
            return None
        result = _rearrange(graph, x, source, target, rank)
    elif route.kind is RouteKind.ALL_REDUCE:
        (result,) = all_reduce(graph, [(x, source, target)], rank)
    elif route.kind is RouteKind.REDUCE_SCATTER and _runs(route):
        result = graph.add(ReduceScatter(route, _runs(route)), [x], _shard(target, rank).shape, x.dtype)
    elif route.kind is RouteKind.EDGES:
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
    (first, source, target), *others = parts
    route = replace(_route(source, target, rank), others=tuple(spec for _, *specs in others for spec in specs))
    op = AllReduce(route, overlaps)
    if not others:
        return [graph.cast(graph.add(op, [first], first.shape, first.dtype), target.storage_dtype)]
    *starts, size = itertools.accumulate([x.size for x, _, _ in parts], initial=0)
    flat = [Part.at(graph.reshape(x, (x.size,)), [start]) for (x, _, _), start in zip(parts, starts, strict=True)]
    reduced = graph.add(op, [graph.assemble(flat, (size,), first.dtype)], (size,), first.dtype)
    results = graph.unpack(reduced, [x.shape for x, _, _ in parts])
    return [graph.cast(result, target.storage_dtype) for result, (_, _, target) in zip(results, parts, strict=True)]


@functools.lru_cache(maxsize=1024)
def _route(source: TensorSpec, target: TensorSpec, rank: int) -> Route:
    if source.placement is not target.placement:
        ranks = (rank,) if is_at_hand(source, target) else ranks_of([source.placement, target.placement])
        return Route(RouteKind.TRANSFER, ranks, source, target)
    moving = moving_axes(source, target)
    if is_all_reduce(source, target):
        kind = RouteKind.ALL_REDUCE
    elif is_recut(source, target):
        kind = RouteKind.EDGES
    elif reduced_axes(source, target):
        kind = RouteKind.REDUCE_SCATTER
    else:
        kind = RouteKind.ALL_GATHER if all(target.sbp[m] is B for m in moving) else RouteKind.ALL_TO_ALL
    return Route(kind, source.placement.neighbours(rank, moving), source, target)


@functools.lru_cache(maxsize=1024)
def _runs(route: Route) -> tuple[int, ...]:
    """Return the bounds of the members' shards in their flattened addends, if those lie end to end there."""
    source, target = route.source, route.target
    positions = [source.placement.coordinates(rank) or () for rank in route.ranks]
    addend = source.region(positions[0])
    shards = [target.region(at) for at in positions]
    extents = [stop - start for start, stop in addend]
    axis = next((axis for axis, extent in enumerate(extents) if extent > 1), None)
    if axis is None or 0 in extents:
        return ()
    changes = [(old, new) for old, new in zip(source.sbp, target.sbp, strict=True) if old is not new]
    is_scatter = all(old.pending and new.axis == axis for old, new in changes)
    if not is_scatter or not all(source.sbp[m].pending for m in moving_axes(source, target)):
        return ()
    bounds = [addend[axis][0], *(shard[axis][1] for shard in shards)]
    runs = [(*addend[:axis], pair, *addend[axis + 1 :]) for pair in itertools.pairwise(bounds)]
    if runs != shards or bounds[-1] != addend[axis][1]:
        return ()
    return tuple((bound - bounds[0]) * math.prod(extents[axis + 1 :]) for bound in bounds)


def _piece(source: TensorSpec, target: TensorSpec, sender: int, receiver: int) -> Region | None:
    """Return the part of the tensor that goes from one member of a route to another, if any does."""
    here = source.placement.coordinates(sender)
    there = target.placement.coordinates(receiver)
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


def _shard(spec: TensorSpec, rank: int) -> Shard:
    shard = spec.shard(rank)
    assert shard is not None
    return shard


def _within(region: Region, spec: TensorSpec, rank: int) -> tuple[tuple[int, ...], Shape]:
    """Return the start of a region in a rank's shard, and its shape."""
    starts = tuple(start - offset for (start, _), offset in zip(region, _shard(spec, rank).offsets, strict=True))
    return starts, tuple(stop - start for start, stop in region)


def _kept(graph: LocalGraph, x: Node, source: TensorSpec, target: TensorSpec, rank: int) -> Part | None:
    """Return what a rank keeps of its shard, and where that lies in its new one."""
    region = _piece(source, target, rank, rank)
    if region is None:
        return None
    starts, _ = _within(region, target, rank)
    return Part.at(graph.window(x, *_within(region, source, rank)), starts)


def _rearrange(graph: LocalGraph, x: Node, source: TensorSpec, target: TensorSpec, rank: int) -> Node:
    """Take what the rank keeps of its shard, and pad it with the identity if it becomes an addend."""
    shape = _shard(target, rank).shape
    kept = _kept(graph, x, source, target, rank)
    if kept and kept.value.shape == shape:
        return kept.value
    padding = graph.constant(dtypes.identity(target.pending or "sum", x.dtype), x.dtype, shape)
    return graph.assemble([Part.at(padding), kept], shape, x.dtype) if kept else padding


def _edges(graph: LocalGraph, x: Node, route: Route, rank: int) -> Node:
    """Only the cuts change. What the rank keeps stays where it is."""
    sends, receives = _blocks(route, rank)
    leaving = [block for block in sends if block.peer != rank]
    # Nothing is reduced, so the stack has one layer.
    arriving = [PeerBlock(peer, starts[1:], shape[1:]) for peer, starts, shape in receives if peer != rank]
    parts = graph.exchange_edges(x, route, leaving, arriving)
    if kept := _kept(graph, x, route.source, route.target, rank):
        parts.insert(0, kept)
    return graph.piecewise(parts, _shard(route.target, rank).shape, x.dtype)


@functools.lru_cache(maxsize=1024)
def _blocks(route: Route, rank: int) -> tuple[tuple[PeerBlock, ...], tuple[PeerBlock, ...]]:
    """Return what a rank sends from its shard, and what it receives into a stack that has a layer for each addend."""
    source, target = route.source, route.target
    reduced = reduced_axes(source, target)
    sends, receives = [], []
    for peer in route.ranks:
        leaving = _piece(source, target, rank, peer)
        if leaving is not None:
            sends.append(PeerBlock(peer, *_within(leaving, source, rank)))
        arriving = _piece(source, target, peer, rank)
        if arriving is not None:
            position = source.placement.coordinates(peer) or ()
            layer = 0
            for m in reduced:
                layer = layer * source.placement.shape[m] + position[m]
            starts, shape = _within(arriving, target, rank)
            receives.append(PeerBlock(peer, (layer, *starts), (1, *shape)))
    return tuple(sends), tuple(receives)


def _exchange(graph: LocalGraph, x: Node | None, route: Route, rank: int) -> Node:
    """Receive each addend's pieces into its own layer of a stack, then reduce over the layers."""
    source, target = route.source, route.target
    sends, receives = _blocks(route, rank)
    dtype = source.storage_dtype
    shard = target.shard(rank)
    shape = shard.shape if shard else (0,)
    layers = math.prod(source.placement.shape[m] for m in reduced_axes(source, target)) if receives else 1
    is_covered = sum(math.prod(block.shape) for block in receives) == layers * math.prod(shape)
    fill = None if is_covered else dtypes.identity(target.pending or "sum", dtype)
    stack = graph.add(Exchange(route, sends, receives, fill), [x] if x else [], (layers, *shape), dtype)
    return graph.reshape(graph.reduce(source.pending or "sum", stack, [0], dtype), shape)
