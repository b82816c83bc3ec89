"""Fills the halos of a stencil loop's arrays: from the other ranks, and round a periodic axis from this one too.

The axes take turns, and each sends the halos of those before it along, which brings the corners.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.routes import PeerBlock
from nkern.infer.ir.steps import ExchangeStep, RowStep, Step
from nkern.infer.ir.views import Buffer, View, row_major
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.infer.passes.stencils.blocking import Blocking
from nkern.infer.passes.stencils.storage import IMAGES, Interval, Storage, box_in, held_by, window_of
from nkern.infer.primitives.halos import halo_route


class _Edge(NamedTuple):
    """Part of a halo: where it is along the axis in the rank that holds it, and in the one that needs it."""

    source: Interval
    target: Interval


@dataclass(frozen=True)
class Halos:
    """Writes the steps that fill halos. Messages are packed in `outbox` and arrive in `inbox`, which grow to fit."""

    blocking: Blocking
    specs: Sequence[TensorSpec]
    rank: int
    outbox: Buffer
    inbox: Buffer
    label: str
    line: str
    subject: Subject

    def steps(self, number: int, storage: Storage, buffer: Buffer) -> Iterator[Step]:
        """Yield the steps for an array that starts as a parameter."""
        spec = self._spec(number)
        filled = list(held_by(spec, self.rank))
        for at, axis in enumerate(self.blocking.axes):
            own = axis.arrays[number][0]
            ranks = tuple(sorted(spec.placement._line(self.rank, self.blocking.splitters[at])))
            leaving: dict[int, list[View]] = {}
            arriving: dict[int, list[View]] = {}
            for peer in ranks:
                sources = [_replaced(filled, own, edge.source) for edge in self._edges(number, at, self.rank, peer)]
                targets = [_replaced(filled, own, edge.target) for edge in self._edges(number, at, peer, self.rank)]
                leaving[peer] = [storage.view(buffer, spec.dtype, box) for box in sources]
                arriving[peer] = [storage.view(buffer, spec.dtype, box) for box in targets]
            yield from self._copies(leaving.pop(self.rank), arriving.pop(self.rank))
            halo = axis.halos[self.blocking.depth - 1]
            if len(ranks) > 1:
                outgoing, packed, sends = self._message(self.outbox, spec, leaving)
                incoming, unpacked, receives = self._message(self.inbox, spec, arriving)
                views = (outgoing, incoming) if sends else (incoming,)
                route = halo_route(spec, ranks, own, halo)
                yield from self._copies(_joined(leaving), packed)
                yield ExchangeStep(
                    views, (self.label,), self.line, route, self.subject, self.rank, sends, receives, None
                )
                yield from self._copies(unpacked, _joined(arriving))
            filled[own] = storage.box[own]

    def _spec(self, number: int) -> TensorSpec:
        parameter = self.blocking.body.arrays[number].parameter
        assert parameter is not None
        return self.specs[parameter]

    def _edges(self, number: int, at: int, sender: int, receiver: int) -> Iterator[_Edge]:
        """Yield what one rank holds of another's halos, along the blocked axis `at`."""
        axis = self.blocking.axes[at]
        own = axis.arrays[number][0]
        start, stop = held_by(self._spec(number), sender)[own]
        low, high = box_in(self.blocking, number, window_of(self.blocking, self.specs, receiver))[own]
        for image in IMAGES if axis.period else (0,):
            shift = image * axis.period
            first, last = max(start + shift, low), min(stop + shift, high)
            if first < last and (shift or sender != receiver):
                yield _Edge((first - shift, last - shift), (first, last))

    def _message(
        self, buffer: Buffer, spec: TensorSpec, edges: dict[int, list[View]]
    ) -> tuple[View, list[View], tuple[PeerBlock, ...]]:
        """Lay edges end to end. Return the message, each edge's place in it, and each peer's block of it."""
        dtype = spec.dtype
        places = []
        blocks = []
        length = 0
        for peer, views in edges.items():
            start = length
            for view in views:
                places.append(View(buffer, dtype, view.shape, row_major(view.shape, dtype), length * dtype.itemsize))
                length += math.prod(view.shape)
            if length > start:
                blocks.append(PeerBlock(peer, (start,), (length - start,)))
        buffer.nbytes = max(buffer.nbytes, length * dtype.itemsize)
        return View(buffer, dtype, (length,), (dtype.itemsize,)), places, tuple(blocks)

    def _copies(self, sources: Sequence[View], targets: Sequence[View]) -> Iterator[Step]:
        for source, target in zip(sources, targets, strict=True):
            if source.size:
                yield RowStep.copy(source, target, (self.label,), self.line)


def _replaced(box: Sequence[Interval], axis: int, bounds: Interval) -> Region:
    return (*box[:axis], bounds, *box[axis + 1 :])


def _joined(edges: dict[int, list[View]]) -> list[View]:
    return [view for views in edges.values() for view in views]
