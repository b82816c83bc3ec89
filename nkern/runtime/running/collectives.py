"""Carries out a plan's collectives, in a key space that users' groups cannot reach."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nkern.arrays import memory
from nkern.arrays.devices import HOST, AnyArray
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
from nkern.infer.ir.routes import PeerBlock, RouteKind
from nkern.infer.ir.steps import Collective, ExchangeStep, ReduceScatterStep
from nkern.infer.ir.views import View
from nkern.infer.layout.traffic import traffic
from nkern.runtime import world

if TYPE_CHECKING:
    from nkern.comm.fast_path import FastPath

_MERGES = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
# NumPy packs shorter runs than this more quickly than a transport would copy them.
_LEAST_RUN = 32


@functools.lru_cache(maxsize=256)
def _keyspace(ranks: tuple[int, ...], thread: str) -> KeySpace:
    name = f"of tensors on {ranks_text(ranks)}"
    if thread != "MainThread":
        name += f" in thread {thread!r}"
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
        route = step.route
        self.name = step.kind
        self._pattern = pattern
        super().__init__(shape, step.views[-1].dtype, len(route.ranks))
        # The hash covers what the text leaves out, such as cuts. Those of tuples of integers agree across ranks.
        layouts = hash(tuple((spec.placement.id, spec.cuts) for spec in (route.source, route.target, *route.others)))
        self.terms.update(tensor=str(route), layouts=f"{layouts & 0xFFFFFFFFFFFF:012x}")
        self.nbytes = step.views[0].size * self.dtype.itemsize

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        return self.source_shape, self._pattern


class Side:
    """The blocks that an exchange reads or writes: where they lie in a row-major array, or else packed end to end.

    Attributes:
        shape: that of the array that is handed to the transport.
        regions, bounds: the start and the shape of each block, and its elements' range in the packed array.
        blocks: each peer's group rank, and its block of that array.
    """

    def __init__(self, transfers: Sequence[PeerBlock], view: View, ranks: Sequence[int], must_pack: bool) -> None:
        # A region that goes to several peers is packed once.
        self.regions = list(dict.fromkeys((starts, shape) for _, starts, shape in transfers))
        sizes = (math.prod(shape) for _, shape in self.regions)
        self.bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))

        in_place = [_block(view.shape, view.dtype, starts, shape) for starts, shape in self.regions]
        # A GPU's transports take only single runs.
        blocks = [block for block in in_place if block is not None and (block.is_flat or view.buffer.device == HOST)]
        self.is_packed = must_pack or len(blocks) < len(in_place)
        self.shape = view.shape
        if self.is_packed:
            itemsize = view.dtype.itemsize
            blocks = [span(start * itemsize, stop * itemsize) for start, stop in self.bounds]
            self.shape = (self.bounds[-1][1] if self.bounds else 0,)

        by_region = dict(zip(self.regions, blocks, strict=True))
        group_ranks = {rank: group_rank for group_rank, rank in enumerate(ranks)}
        self.blocks = [(group_ranks[peer], by_region[starts, shape]) for peer, starts, shape in transfers]

    def is_flat(self, group_rank: int) -> bool:
        """Return whether a peer's blocks are single runs."""
        return all(block.is_flat for other, block in self.blocks if other == group_rank)

    def pairs(self, array: AnyArray, packed: AnyArray) -> list[tuple[AnyArray, AnyArray]]:
        """Return each region of an array, and its place in the packed one, which is on the same device."""
        return [
            (memory.block(array, starts, shape), packed[start:stop].reshape(shape))
            for (starts, shape), (start, stop) in zip(self.regions, self.bounds, strict=True)
        ]


def _block(whole: Shape, dtype: DType, starts: Shape, shape: Shape) -> Block | None:
    """Return a region of a row-major array as evenly spaced runs, if it is that and they are long enough."""
    # From the innermost, the count and the stride of each level of the region. Axes that adjoin are one level.
    levels = [(dtype.itemsize, 1)]
    stride = dtype.itemsize
    offset = 0
    for extent, start, count in zip(whole[::-1], starts[::-1], shape[::-1], strict=True):
        inner_count, inner_stride = levels[-1]
        if inner_count * inner_stride == stride:
            levels[-1] = (inner_count * count, inner_stride)
        elif count > 1:
            levels.append((count, stride))
        offset += start * stride
        stride *= extent
    run, _ = levels[0]
    if len(levels) == 1:
        return span(offset, offset + run)
    if len(levels) > 2 or run < _LEAST_RUN:
        return None
    runs, pitch = levels[1]
    return Block(offset, run * runs, run, pitch)


def _reduction(step: Collective) -> Reduce:
    source, target = step.views[0], step.views[-1]
    itemsize = target.dtype.itemsize
    op = MERGES[_MERGES[step.route.source.pending or "sum"]]
    cuts = tuple(cut * itemsize for cut in step.cuts) if isinstance(step, ReduceScatterStep) else None
    return Reduce(op, dtypes.part(target.dtype), 1, source.size * itemsize, cuts)


def _sides(step: ExchangeStep) -> tuple[Side, Side]:
    """Return what an exchange sends and what it receives."""
    source, target, ranks = step.views[0], step.views[-1], step.route.ranks
    received = Side(step.receives, target, ranks, not target.is_whole and step.fill is not None)
    sent = Side(step.sends, source, ranks, False)
    # What a rank copies to itself has to be a single run at one end.
    own = ranks.index(world.rank())
    if not sent.is_flat(own) and not received.is_flat(own):
        sent = Side(step.sends, source, ranks, True)
    return sent, received


def _exchanged_bytes(step: ExchangeStep) -> int:
    """Return a measure of an exchange's size on which all its members agree."""
    route = step.route
    if route.kind is RouteKind.EDGES:
        return max(traffic(route.source, route.target), 1)
    return math.prod(route.source.shape) * step.views[-1].dtype.itemsize


class Boxing:
    """A collective step, called with an array for each of its views. If it is left running, it gives its handle.

    Attributes:
        packed_source, packed_target: each side of an exchange, if it is packed.
        is_local: whether it is between the CPUs of one machine.
    """

    def __init__(self, step: Collective) -> None:
        self._step = step
        self.packed_source: Side | None = None
        self.packed_target: Side | None = None
        self.fill = step.fill if isinstance(step, ExchangeStep) else None
        if isinstance(step, ExchangeStep):
            sent, received = _sides(step)
            pattern = Exchange(sent.blocks, received.blocks, _exchanged_bytes(step))
            self._operation = _Boxed(step, received.shape, pattern)
            self.packed_source = sent if sent.is_packed else None
            self.packed_target = received if received.is_packed else None
        else:
            self._operation = _Boxed(step, step.views[-1].shape, _reduction(step))
        # Between one machine's CPUs the cores do the moving, so nothing can overlap, and a blocking call is quicker.
        members = set(step.route.ranks)
        self.is_local = step.device == HOST and any(members <= set(ranks) for ranks in world.machines())
        self._is_async = step.overlaps and not self.is_local

    def _make(self, *_: object) -> Operation:
        return self._operation

    def fast_path(self, shape: Shape, dtype: DType) -> "tuple[FastPath, int] | None":
        """Return the fast path that this thread's next call on such a source would try, if any, and its key's id."""
        return keyspace_of(self._step.route.ranks).fast_path_of(self._make, shape, dtype)

    def transfer(self, arrays: Sequence[Array], fingerprint: list[int]) -> None:
        """Make the call itself, on a source and a target that native code packs and unpacks."""
        source, out = arrays
        keyspace_of(self._step.route.ranks).call(self._make, source, (), {"out": out}, fingerprint)

    def resume(self, fast: "FastPath", status: int, arrays: Sequence[Array], fingerprint: list[int]) -> None:
        """Finish such a call that native code has begun."""
        source, out = arrays
        keyspace_of(self._step.route.ranks).resume(self._make, source, out, fingerprint, fast, status)

    def give_up(self, fast: "FastPath", status: int, error: BaseException) -> None:
        """Tell the other members that such a call will not be finished."""
        keyspace_of(self._step.route.ranks).give_up(self._make, error, fast, status)

    def __call__(self, arrays: Sequence[AnyArray], fingerprint: list[int]) -> Handle[Array] | None:
        step = self._step
        source = arrays[0] if len(arrays) > 1 else EMPTY
        target = arrays[-1]
        keyspace = keyspace_of(step.route.ranks)
        if self._is_async:
            return keyspace.start(self._make, source, (), {"out": target}, fingerprint)
        if self.fill is not None:
            target[...] = self.fill
        if self.packed_source:
            source = memory.empty_like(target, self.packed_source.shape)
            for block, packed in self.packed_source.pairs(arrays[0], source):
                packed[...] = block
        out = memory.empty_like(target, self.packed_target.shape) if self.packed_target else target
        keyspace.call(self._make, source, (), {"out": out}, fingerprint)
        if self.packed_target:
            for block, packed in self.packed_target.pairs(target, out):
                block[...] = packed
        return None
