"""Widens a shard by the elements that lie beside it, however many ranks hold those."""

import itertools

from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.boxing import Route, exchange_edges

# The positions that are needed before a piece, and after it.
Halo = tuple[int, int]


def widened(start: int, stop: int, halo: Halo, extent: int) -> tuple[int, int]:
    """Return the bounds of a piece with its halo, which ends where the tensor does. An empty piece needs none."""
    return (max(start - halo[0], 0), min(stop + halo[1], extent)) if start < stop else (start, stop)


def with_halo(graph: LocalGraph, x: Node, spec: TensorSpec, rank: int, axis: int, halo: Halo) -> Node:
    """Return a shard widened along one axis. Along the others it may be so already, which brings the corners."""
    ranks, extent = spec.placement._line(rank, spec.splitters(axis)), spec.shape[axis]
    pieces = dict(zip(ranks, itertools.pairwise(spec.cuts[axis]), strict=True))
    if len(ranks) == 1 or not any(halo):
        return x
    (start, stop), (low, high) = pieces[rank], widened(*pieces[rank], halo, extent)

    def along(position: int, others: tuple[int, ...] = (0,) * len(x.shape)) -> tuple[int, ...]:
        return (*others[:axis], position, *others[axis + 1 :])

    leaving, arriving = [], []
    for peer in sorted(set(ranks) - {rank}):
        wanted = widened(*pieces[peer], halo, extent)
        first, last = max(start, wanted[0]), min(stop, wanted[1])
        if first < last and x.size:
            leaving.append((peer, along(first - start), along(last - first, x.shape)))
        first, last = max(low, pieces[peer][0]), min(high, pieces[peer][1])
        if first < last and x.size:
            arriving.append((peer, along(first - low), along(last - first, x.shape)))
    # The members compare routes, and size the transfer by one. A shift of the cuts moves as much as the halos do.
    shifted = (0, *(min(cut + sum(halo), extent) for cut in spec.cuts[axis][1:]))
    route = Route(
        "edges", tuple(sorted(ranks)), spec, spec.cut_at([*spec.cuts[:axis], shifted, *spec.cuts[axis + 1 :]])
    )
    parts = exchange_edges(graph, x, route, leaving, arriving)
    return graph.patchwork([Part.at(x, along(start - low)), *parts], along(high - low, x.shape), x.dtype)
