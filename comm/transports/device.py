"""Transfers of arrays that are on GPUs: straight through a CUDA-aware MPI, or else staged through the host."""

import ctypes
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from nkern.arrays.devices import DeviceArray, gpu
from nkern.comm.endpoint import Request
from nkern.comm.transports.mpi_messages import MpiMessages, longest_count, segments
from nkern.comm.transports.patterns import Block, Broadcast, Exchange, Gather, Pattern, Reduce, cuts_of, span, spans
from nkern.comm.transports.transfer import Segment, Transfer, Transport, scratch, segment_count
from nkern.infer import dtypes
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import SetupError

# The bytes of a block in one chunk, unless that would make too many chunks.
CHUNK = 2**22
_MOST_CHUNKS = 64
# Blocks are cut at multiples of the largest element's size.
_ALIGNMENT = 16
# The most bytes in one message, since MPI counts in 32 bits.
MESSAGE = 2**30


class DeviceMemory(NamedTuple):
    """Says that a collective's arrays are on a GPU. Its text is one of the terms that the members compare."""

    is_readable_by_mpi: bool

    def __str__(self) -> str:
        return "cuda, with a CUDA-aware MPI" if self.is_readable_by_mpi else "cuda"


def is_aware(mpi: ModuleType | None) -> bool:
    """Return whether MPI reads a GPU's memory: as `NKERN_CUDA_AWARE_MPI` says, or else as the library does."""
    forced = os.environ.get("NKERN_CUDA_AWARE_MPI", "")
    if forced not in ("", "0", "1"):
        raise SetupError(f"NKERN_CUDA_AWARE_MPI is {forced!r}.", "Unset it, or set it to 0 or 1.")
    if mpi is None:
        return False
    return forced == "1" if forced else _supports_cuda(mpi.__file__)


@functools.cache
def _supports_cuda(library: str) -> bool:
    query = getattr(ctypes.CDLL(library), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


class _Chunk(NamedTuple):
    """One piece of each block that a pattern reads and writes.

    Attributes:
        pattern: that for arrays which hold the pieces end to end.
        source: those that are read, which are on the host once `wait` has returned.
    """

    pattern: Pattern
    writes: list[Block]
    source: Array
    wait: Callable[[], None]


class Staged(Transport[DeviceArray]):
    """Carries any pattern by one of the host's transports. The current stream must be for its copies alone.

    Every block is cut into the same number of chunks. While the host carries one, the next is copied from the GPU and
    the last is copied to it.
    """

    def __init__(self, host: Transport[Array], group_rank: int) -> None:
        self._host = host
        self._group_rank = group_rank

    def run(self, pattern: Pattern, source: DeviceArray, target: DeviceArray, transfer: Transfer) -> None:
        scale = pattern.scale if isinstance(pattern, Exchange) else pattern.nbytes
        count = min(max(segment_count(scale, CHUNK), 1), _MOST_CHUNKS)
        upcoming = self._fetch(pattern, source, 0, count)
        # The pool would hand out a buffer again while a copy still read it, so the latest are kept.
        results: list[Array] = []
        try:
            for index in range(count):
                current = upcoming
                del results[:-2]
                if index + 1 < count:
                    upcoming = self._fetch(pattern, source, index + 1, count)
                current.wait()
                cuts = cuts_of(block.nbytes for block in current.writes)
                result = gpu().pinned(cuts[-1])
                results.append(result)
                self._host.run(current.pattern, current.source, result, transfer)
                for block, offset in zip(current.writes, cuts, strict=False):
                    gpu().copy(target.address + block.offset, result.ctypes.data + offset, block.nbytes)
        finally:
            gpu().synchronise()
        transfer.transports.add("staging")

    def _fetch(self, pattern: Pattern, source: DeviceArray, index: int, count: int) -> _Chunk:
        whole_reads, whole_writes = self._blocks(pattern)
        reads = [_piece(block, index, count) for block in whole_reads]
        writes = [_piece(block, index, count) for block in whole_writes]
        read_cuts = cuts_of(block.nbytes for block in reads)
        write_cuts = cuts_of(block.nbytes for block in writes)
        match pattern:
            case Exchange():
                staged = dict(zip(whole_reads, spans(read_cuts), strict=True))
                senders = [peer for peer, _ in pattern.receives]
                pattern = pattern._replace(
                    sends=[(peer, staged[block]) for peer, block in pattern.sends],
                    receives=list(zip(senders, spans(write_cuts), strict=True)),
                    scale=pattern.scale // count,
                )
            case Reduce():
                pattern = pattern._replace(nbytes=read_cuts[-1], cuts=read_cuts if pattern.cuts else None)
            case Gather():
                pattern = Gather(write_cuts)
            case Broadcast():
                pattern = pattern._replace(nbytes=write_cuts[-1])
        on_host = gpu().pinned(read_cuts[-1])
        for block, offset in zip(reads, read_cuts, strict=False):
            gpu().copy(on_host.ctypes.data + offset, source.address + block.offset, block.nbytes)
        return _Chunk(pattern, writes, on_host, gpu().mark())

    def _blocks(self, pattern: Pattern) -> tuple[list[Block], list[Block]]:
        """Return the blocks, all flat, that a pattern reads and writes on this member."""
        if isinstance(pattern, Exchange):
            distinct_sends = dict.fromkeys(block for _, block in pattern.sends)
            return list(distinct_sends), [block for _, block in pattern.receives]
        whole = [span(0, pattern.nbytes)]
        if isinstance(pattern, Broadcast):
            return (whole if pattern.root == self._group_rank else []), whole
        if not pattern.cuts:
            return whole, whole
        parts = spans(pattern.cuts)
        own = [span(0, parts[self._group_rank].nbytes)]
        return (own, parts) if isinstance(pattern, Gather) else (parts, own)


def _piece(block: Block, index: int, count: int) -> Block:
    length = segment_count(block.nbytes, _ALIGNMENT * count) * _ALIGNMENT
    start = min(index * length, block.nbytes)
    stop = min(start + length, block.nbytes)
    return span(block.offset + start, block.offset + stop)


class CudaAware(Transport[DeviceArray]):
    """Carries any pattern by MPI messages between GPUs. Pieces are merged in order of group rank."""

    needs_own_target = True

    def __init__(self, messages: MpiMessages) -> None:
        self._messages = messages
        self._group_rank = messages.group_rank

    def run(self, pattern: Pattern, source: DeviceArray, target: DeviceArray, transfer: Transfer) -> None:
        if isinstance(pattern, Reduce):
            self._reduce(pattern, source, target, transfer)
        else:
            self._exchange(pattern.as_exchange(self._group_rank, self._messages.size), source, target, transfer)
        transfer.transports.add("cuda-aware")

    def _reduce(self, pattern: Reduce, source: DeviceArray, target: DeviceArray, transfer: Transfer) -> None:
        size = self._messages.size
        cuts = pattern.parts(size)
        parts = spans(cuts)
        nbytes = parts[self._group_rank].nbytes
        received = DeviceArray.empty((size * nbytes,), dtypes.uint8)
        places = spans(cuts_of([nbytes] * size))
        self._exchange(Exchange(list(enumerate(parts)), list(enumerate(places)), nbytes), source, received, transfer)

        own = _view(target, span(0, nbytes) if pattern.cuts else parts[self._group_rank], pattern.dtype)
        pieces = [_view(received, block, pattern.dtype) for block in places]
        gpu().merge(pattern.op, own, pieces, pattern.divisor)
        gpu().synchronise()
        if not pattern.cuts:
            self._exchange(Gather(cuts).as_exchange(self._group_rank, size), own, target, transfer)

    def _exchange(self, pattern: Exchange, source: DeviceArray, target: DeviceArray, transfer: Transfer) -> None:
        sends = {peer: _view(source, block) for peer, block in pattern.sends}
        receives = {peer: _view(target, block) for peer, block in pattern.receives}
        own_source = sends.pop(self._group_rank, None)
        own_target = receives.pop(self._group_rank, None)
        if own_source is not None and own_target is not None and own_source.address != own_target.address:
            own_target[...] = own_source

        def start(index: int) -> Segment:
            outgoing, incoming = (segments(side.items(), index, MESSAGE) for side in (sends, receives))
            return Segment(self._messages.start(outgoing, incoming, transfer))

        def confirm() -> list[Request]:
            told, heard = ([(peer, scratch(0)) for peer in side if side[peer].size] for side in (sends, receives))
            return self._messages.start(told, heard, transfer)

        transfer.pipeline(longest_count([*sends.values(), *receives.values()], MESSAGE), start, confirm)
        gpu().synchronise()


def _view(array: DeviceArray, block: Block, dtype: DType = dtypes.uint8) -> DeviceArray:
    return array.at(block.offset, (block.nbytes // dtype.itemsize,), (dtype.itemsize,), dtype)
