"""Transfers of arrays that are on GPUs: straight through a CUDA-aware MPI, or else staged through the host.

Staging cuts every block into the same number of chunks. While the host's transports carry one, the next is copied from
the GPU and the last is copied to it.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from nkern.arrays.devices import DeviceArray, gpu
from nkern.comm.transports.patterns import Block, Broadcast, Exchange, Gather, Pattern, Reduce, cuts_of, span, spans
from nkern.comm.transports.transfer import Segment, Transfer, scratch
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import SetupError

# The bytes of a block in one chunk, unless that would make too many; and of one message, since MPI counts in 32 bits.
CHUNK, MESSAGE = 2**22, 2**30
_MOST_CHUNKS = 64


def is_aware(mpi: Any) -> bool:
    """Return whether MPI reads a GPU's memory: as `NKERN_CUDA_AWARE_MPI` says, or else as the library does."""
    forced = os.environ.get("NKERN_CUDA_AWARE_MPI", "")
    if forced not in ("", "0", "1"):
        raise SetupError(f"NKERN_CUDA_AWARE_MPI is {forced!r}.", "Unset it, or set it to 0 or 1.")
    return mpi is not None and (forced == "1" if forced else _says_so(mpi.__file__))


@functools.cache
def _says_so(library: str) -> bool:
    query = getattr(ctypes.CDLL(library), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def _blocks(pattern: Pattern, group_rank: int) -> tuple[list[Block], list[Block]]:
    """Return the blocks, all flat, that a pattern reads and writes on this member."""
    if isinstance(pattern, Exchange):
        return list(dict.fromkeys(x for _, x in pattern.sends)), [x for _, x in pattern.receives]
    if isinstance(pattern, Broadcast):
        return [span(0, pattern.nbytes)] * (pattern.root == group_rank), [span(0, pattern.nbytes)]
    parts = spans(pattern.cuts) if pattern.cuts else [span(0, pattern.nbytes)]
    mine = [span(0, parts[group_rank if pattern.cuts else 0].nbytes)]
    return (mine, parts) if isinstance(pattern, Gather) else (parts, mine)


def _chunk(pattern: Pattern, group_rank: int, index: int, count: int) -> tuple[Pattern, list[Block], list[Block]]:
    """Return one chunk as a pattern of its own, whose arrays hold these pieces of the blocks end to end."""

    def piece(block: Block) -> Block:
        step = -(-block.nbytes // (16 * count)) * 16
        return span(*(block.offset + min(at * step, block.nbytes) for at in (index, index + 1)))

    whole_reads, whole_writes = _blocks(pattern, group_rank)
    reads, writes = list(map(piece, whole_reads)), list(map(piece, whole_writes))
    read_cuts, write_cuts = (cuts_of(x.nbytes for x in blocks) for blocks in (reads, writes))
    if isinstance(pattern, Exchange):
        homes = dict(zip(whole_reads, spans(read_cuts), strict=True))
        receives = list(zip((peer for peer, _ in pattern.receives), spans(write_cuts), strict=True))
        pattern = Exchange(
            [(peer, homes[x]) for peer, x in pattern.sends], receives, pattern.scale // count, pattern.is_plain
        )
    elif isinstance(pattern, Reduce):
        pattern = pattern._replace(nbytes=read_cuts[-1], cuts=pattern.cuts and read_cuts)
    else:
        pattern = Gather(write_cuts) if isinstance(pattern, Gather) else pattern._replace(nbytes=write_cuts[-1])
    return pattern, reads, writes


def run_staged(
    pattern: Pattern,
    group_rank: int,
    source: DeviceArray,
    target: DeviceArray,
    carry: Callable[[Pattern, Array, Array], None],
) -> None:
    """Carry out a pattern by `carry`, which takes bytes on the host. The current stream is for the copies alone."""
    scale = pattern.scale if isinstance(pattern, Exchange) else pattern.nbytes
    count = min(max(-(-scale // CHUNK), 1), _MOST_CHUNKS)

    def fetch(index: int) -> tuple[Pattern, Array, Callable[[], None], list[Block]]:
        chunk, reads, writes = _chunk(pattern, group_rank, index, count)
        cuts = cuts_of(x.nbytes for x in reads)
        given = gpu().pinned(cuts[-1])
        for block, at in zip(reads, cuts, strict=False):
            gpu().copy(given.ctypes.data + at, source.address + block.offset, block.nbytes)
        return chunk, given, gpu().mark(), writes

    # The pool would hand out a buffer again while a copy still used it, so these are kept until theirs is done.
    upcoming, leaving = fetch(0), list[Array]()
    try:
        for index in range(count):
            (chunk, given, wait, writes), leaving = upcoming, leaving[-2:]
            upcoming = fetch(index + 1) if index + 1 < count else upcoming
            wait()
            cuts = cuts_of(x.nbytes for x in writes)
            leaving.append(landed := gpu().pinned(cuts[-1]))
            carry(chunk, given, landed)
            for block, at in zip(writes, cuts, strict=False):
                gpu().copy(target.address + block.offset, landed.ctypes.data + at, block.nbytes)
    finally:
        gpu().synchronise()


def run_direct(
    pattern: Pattern,
    group_rank: int,
    ranks: Sequence[int],
    source: DeviceArray,
    target: DeviceArray,
    transfer: Transfer,
) -> None:
    """Carry out a pattern by messages between GPUs. The target is not the caller's. Pieces merge in rank order."""
    if isinstance(pattern, Reduce):
        cuts = pattern.parts(len(ranks))
        nbytes = cuts[group_rank + 1] - cuts[group_rank]
        layers, places = DeviceArray.empty((len(ranks) * nbytes,), dtypes.uint8), spans(cuts_of([nbytes] * len(ranks)))
        run_direct(
            Exchange(list(enumerate(spans(cuts))), list(enumerate(places)), nbytes),
            group_rank,
            ranks,
            source,
            layers,
            transfer,
        )
        mine = _within(target, span(0, nbytes) if pattern.cuts else spans(cuts)[group_rank], pattern.dtype)
        gpu().merge(pattern.op, mine, [_within(layers, block, pattern.dtype) for block in places], pattern.divisor)
        gpu().synchronise()
        if not pattern.cuts:
            run_direct(Gather(cuts), group_rank, ranks, mine, target, transfer)
        return
    if not isinstance(pattern, Exchange):
        pattern = pattern.as_exchange(group_rank, len(ranks))
    sends, receives = (
        {peer: _within(array, x) for peer, x in blocks}
        for array, blocks in [(source, pattern.sends), (target, pattern.receives)]
    )
    kept, home = sends.pop(group_rank, None), receives.pop(group_rank, None)
    if kept is not None and home is not None and kept.address != home.address:
        home[...] = kept

    def post(start: int, stop: int) -> list[Any]:
        parcels: Any = (
            [(ranks[peer], x[start:stop]) for peer, x in side.items() if x.size > start] for side in (sends, receives)
        )
        return transfer.wire.start(next(parcels), next(parcels), transfer.tag)

    def begin(index: int) -> Segment:
        return post(index * MESSAGE, (index + 1) * MESSAGE), lambda: None

    def confirm() -> list[Any]:
        parcels = ([(ranks[peer], scratch(0)) for peer, x in side.items() if x.size] for side in (sends, receives))
        return transfer.wire.start(next(parcels), next(parcels), transfer.tag)

    transfer.stream(
        -(-max((x.size for x in (*sends.values(), *receives.values())), default=0) // MESSAGE), begin, confirm
    )
    gpu().synchronise()


def _within(array: DeviceArray, block: Block, dtype: dtypes.DType = dtypes.uint8) -> DeviceArray:
    return array.at(block.offset, (block.nbytes // dtype.itemsize,), (dtype.itemsize,), dtype)
