"""Carries out a plan's collectives, in a key space that users' groups cannot reach."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray
from nkern.comm.errors import ranks_text
from nkern.comm.handle import Handle
from nkern.comm.keyspace import KeySpace
from nkern.comm.matching.engine import in_callback
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, MERGES, Gathered, Operation
from nkern.comm.transports.patterns import Block, Exchange, Pattern, Reduce, span
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.routes import PeerBlock
from nkern.infer.ir.views import View
from nkern.infer.layout.traffic import traffic
from nkern.infer.passes.steps import Collective
from nkern.runtime import world

_MERGES = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
# NumPy packs shorter runs than this more quickly than a transport would copy them.
_LEAST_RUN = 32


@functools.lru_cache(maxsize=256)
def _keyspace(ranks: tuple[int, ...], thread: str) -> KeySpace:
    name = f"of tensors on {ranks_text(ranks)}" + ("" if thread == "MainThread" else f" in thread {thread!r}")
    return KeySpace(Membership(name, len(ranks), ranks), name, is_numbered=False)


def keyspace_of(ranks: tuple[int, ...]) -> KeySpace:
    """Return the collectives of tensors among these sorted ranks. They meet those from threads of this name."""
    # A callback runs on whichever thread comes first.
    return _keyspace(ranks, "callbacks" if in_callback.get() else threading.current_thread().name)


class _Boxed(Operation):
    advice = (
        "Every rank must make this call, on a thread of the same name. Reducing or gathering a tensor on one rank "
        "only, as in order to print it, is a common cause."
    )

    def __init__(self, step: Collective, shape: Shape, pattern: Pattern) -> None:
        self.name, self._pattern = step.kind, pattern
        super().__init__(shape, step.views[-1].dtype, len(step.route.ranks))
        source, target = step.route.source, step.route.target
        # The hash covers what the text leaves out, such as cuts. Those of tuples of integers agree across ranks.
        layouts = hash(tuple((x.placement.id, x.cuts) for x in (source, target, *step.route.others)))
        self.terms.update(tensor=str(step.route), layouts=f"{layouts & 0xFFFFFFFFFFFF:012x}")
        self.nbytes = step.views[0].size * self.dtype.itemsize

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        return self.source_shape, self._pattern


class _Side:
    """The blocks that an exchange reads or writes: where they lie in a row-major array, or else packed end to end."""

    def __init__(self, transfers: Sequence[PeerBlock], view: View, ranks: Sequence[int], is_packed: bool) -> None:
        self._regions = list(dict.fromkeys((starts, shape) for _, starts, shape in transfers))
        found = [_block(view.shape, view.dtype, *region) for region in self._regions]
        is_packed |= view.buffer.device == "cuda" and not all(block and block.is_flat for block in found)
        self.is_packed, self.shape, size = is_packed or None in found, view.shape, view.dtype.itemsize
        self._bounds = np.cumsum([0, *(math.prod(shape) for _, shape in self._regions)]).tolist()
        if self.is_packed:
            found = [span(a * size, b * size) for a, b in zip(self._bounds, self._bounds[1:], strict=False)]
            self.shape = (self._bounds[-1],)
        blocks, group_ranks = (
            dict(zip(self._regions, found, strict=True)),
            {rank: group_rank for group_rank, rank in enumerate(ranks)},
        )
        self.blocks = [
            (group_ranks[peer], block) for peer, *region in transfers if (block := blocks[region[0], region[1]])
        ]

    def is_flat(self, group_rank: int) -> bool:
        return all(block.is_flat for other, block in self.blocks if other == group_rank)

    def pairs(self, array: Array, packed: Array) -> list[tuple[Array, Array]]:
        return [
            (memory.block(array, starts, shape), packed[at : at + math.prod(shape)].reshape(shape))
            for (starts, shape), at in zip(self._regions, self._bounds, strict=False)
        ]


def _block(whole: Shape, dtype: DType, starts: Shape, shape: Shape) -> Block | None:
    """Return a region of a row-major array as evenly spaced runs, if it is that and they are long enough."""
    stride, offset, levels = dtype.itemsize, 0, [(dtype.itemsize, 1)]
    for extent, start, count in zip(whole[::-1], starts[::-1], shape[::-1], strict=True):
        if math.prod(levels[-1]) == stride:
            levels[-1] = (levels[-1][0] * count, levels[-1][1])
        elif count > 1:
            levels.append((count, stride))
        offset, stride = offset + start * stride, stride * extent
    run = levels[0][0]
    if len(levels) == 1:
        return span(offset, offset + run)
    return Block(offset, run * levels[1][0], run, levels[1][1]) if len(levels) == 2 and run >= _LEAST_RUN else None


def _like(array: Any, shape: Shape) -> Any:
    return (DeviceArray.empty if isinstance(array, DeviceArray) else memory.empty)(shape, array.dtype)


class Boxing:
    """A collective step, called with an array for each of its views. If it is left running, it gives its handle."""

    def __init__(self, step: Collective) -> None:
        self.step = step
        route, source, target = step.route, step.views[0], step.views[-1]
        self._sent = self._received = None
        if step.kind == "all_reduce" or step.cuts:
            op, size = MERGES[_MERGES[route.source.pending or "sum"]], target.dtype.itemsize
            cuts = tuple(cut * size for cut in step.cuts) or None
            pattern: Pattern = Reduce(op, dtypes.part(target.dtype), 1, source.size * size, cuts)
        else:
            group_rank = route.ranks.index(world.rank())
            self._received = _Side(step.receives, target, route.ranks, not target.is_whole and step.fill is not None)
            self._sent = _Side(step.sends, source, route.ranks, False)
            if not self._sent.is_flat(group_rank) and not self._received.is_flat(group_rank):
                self._sent = _Side(step.sends, source, route.ranks, True)
            scale = math.prod(route.source.shape) * target.dtype.itemsize
            scale = max(traffic(route.source, route.target), 1) if step.kind == "edges" else scale
            pattern = Exchange(self._sent.blocks, self._received.blocks, scale)
        self._operation = _Boxed(step, self._received.shape if self._received else target.shape, pattern)
        # Between one machine's CPUs the cores do the moving, so nothing can overlap, and the fast path is quicker.
        is_local = step.device == "cpu" and any(set(route.ranks) <= set(ranks) for ranks in world.machines())
        self._is_async = step.overlaps and not is_local

    def _make(self, *_: object) -> Operation:
        return self._operation

    def __call__(self, arrays: Sequence[Array], fingerprint: list[int]) -> Handle[Array] | None:
        step, sent, received = self.step, self._sent, self._received
        source, target = arrays[0] if len(arrays) > 1 else EMPTY, arrays[-1]
        if self._is_async:
            return keyspace_of(step.route.ranks).start(self._make, source, (), {"out": target}, fingerprint)
        if step.fill is not None:
            target[...] = step.fill
        if sent and sent.is_packed:
            source = _like(target, sent.shape)
            for block, packed in sent.pairs(arrays[0], source):
                packed[...] = block
        is_unpacked = received is not None and received.is_packed
        out = _like(target, received.shape) if received and is_unpacked else target
        keyspace_of(step.route.ranks).call(self._make, source, (), {"out": out}, fingerprint)
        if received and is_unpacked:
            for block, packed in received.pairs(target, out):
                block[...] = packed
        return None
