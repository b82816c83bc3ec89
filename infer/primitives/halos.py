"""Widens a shard by the elements that lie beside it, however many ranks hold those."""

import itertools

from nkern.infer.arguments import with_extent
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.ir.routes import PeerBlock, Route, RouteKind
from nkern.infer.layout.spec import TensorSpec

# The positions that are needed before a piece, and after it.
Halo = tuple[int, int]
_Interval = tuple[int, int]


def widened(start: int, stop: int, halo: Halo, extent: int) -> _Interval:
    """Return the bounds of a piece with its halo, which ends where the tensor does. An empty piece needs none."""
    return (max(start - halo[0], 0), min(stop + halo[1], extent)) if start < stop else (start, stop)


def with_halo(graph: LocalGraph, x: Node, spec: TensorSpec, rank: int, axis: int, halo: Halo) -> Node:
    """Return a shard widened along one axis. Along the others it may be so already, which brings the corners."""
    ranks = spec.placement._line(rank, spec.splitters(axis))
    if len(ranks) == 1 or not any(halo):
        return x
    held = dict(zip(ranks, itertools.pairwise(spec.cuts[axis]), strict=True))
    wanted = {peer: widened(*piece, halo, spec.shape[axis]) for peer, piece in held.items()}
    start, _ = held[rank]
    low, high = wanted[rank]
    origin = (0,) * len(x.shape)

    def overlap(peer: int, own: _Interval, other: _Interval) -> list[PeerBlock]:
        first = max(own[0], other[0])
        length = min(own[1], other[1]) - first
        if length <= 0 or not x.size:
            return []
        return [PeerBlock(peer, with_extent(origin, axis, first - own[0]), with_extent(x.shape, axis, length))]

    leaving: list[PeerBlock] = []
    arriving: list[PeerBlock] = []
    for peer in sorted(set(ranks) - {rank}):
        leaving += overlap(peer, held[rank], wanted[peer])
        arriving += overlap(peer, wanted[rank], held[peer])
    edges = graph.exchange_edges(x, halo_route(spec, tuple(sorted(ranks)), axis, halo), leaving, arriving)
    own = Part.at(x, with_extent(origin, axis, start - low))
    return graph.piecewise([own, *edges], with_extent(x.shape, axis, high - low), x.dtype)


def halo_route(spec: TensorSpec, ranks: tuple[int, ...], axis: int, halo: Halo) -> Route:
    """The ranks compare routes, and size the transfer by one. A shift of the cuts moves as much as the halos do."""
    cuts = list(spec.cuts)
    cuts[axis] = (0, *(min(cut + sum(halo), spec.shape[axis]) for cut in cuts[axis][1:]))
    return Route(RouteKind.EDGES, ranks, spec, spec.cut_at(cuts))
