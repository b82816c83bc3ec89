"""Reductions across the threads of a warp, a block or a cluster, in a fixed order. Every thread gets the result."""

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, float32, int32, int64, uint32

from nkern.backends.cuda.intrinsics.instructions import (
    bits_of,
    from_bits,
    in_block,
    load_remote,
    shared_address,
    size_of,
    sync_cluster,
)
from nkern.backends.cuda.intrinsics.loops import unrolled
from nkern.backends.cuda.intrinsics.scalar_ops import device, exp_for_sum, max_float32

_ALL_LANES = -1


@device
def _butterfly(x: Any, combine: Any, count: int, members: Any) -> Any:
    for step in unrolled(5):
        if 1 << step < count:
            bits = bits_of(x)
            other = int64(uint32(cuda.shfl_xor_sync(members, int32(bits), 1 << step)))
            if size_of(x) == 8:
                other |= cuda.shfl_xor_sync(members, int32(bits >> 32), 1 << step) << 32
            x = combine(x, from_bits(other, x))
    return x


@device
def reduce_lanes(x: Any, combine: Any, count: int) -> Any:
    """Reduce over each `count` adjacent lanes of a warp, which is a power of two. The other lanes need not call."""
    members = _ALL_LANES if count == 32 else ((1 << count) - 1) << (cuda.laneid & -count)
    return _butterfly(x, combine, count, int32(members))


@device
def reduce_block(x: Any, combine: Any, warps: int) -> Any:
    """Reduce over a block of so many warps."""
    slots = cuda.shared.array(32, int64)
    x = _butterfly(x, combine, 32, int32(_ALL_LANES))
    if cuda.laneid == 0:
        slots[cuda.threadIdx.x >> 5] = bits_of(x)
    cuda.syncthreads()
    x = from_bits(slots[cuda.laneid & (warps - 1)], x)
    cuda.syncthreads()
    return _butterfly(x, combine, warps, int32(_ALL_LANES))


def in_clusters_of(blocks: int) -> Callable[[Any], Any]:
    """Declare that a kernel's blocks run in clusters of so many, as `reduce_cluster` needs, when nkern launches it."""

    def declare(kernel: Any) -> Any:
        kernel.py_func.cluster = blocks
        return kernel

    return declare


@device
def reduce_cluster(x: Any, combine: Any, warps: int, blocks: int) -> Any:
    """Reduce over a cluster of so many blocks, each of which reads the others' results from their shared memory."""
    slot = cuda.shared.array(1, int64)
    x = reduce_block(x, combine, warps)
    if cuda.threadIdx.x == 0:
        slot[0] = bits_of(x)
    sync_cluster()
    x = from_bits(load_remote(in_block(shared_address(slot), cuda.laneid & (blocks - 1))), x)
    # No block may write its slot again, or exit, while another reads it.
    sync_cluster()
    return _butterfly(x, combine, blocks, int32(_ALL_LANES))


@device
def reduce_warps(x: Any, combine: Any) -> Any:
    """Reduce over the same lane of a block's eight warps."""
    slots = cuda.shared.array((8, 32), int64)
    slots[cuda.threadIdx.x >> 5 & 7, cuda.laneid & 31] = bits_of(x)
    cuda.syncthreads()
    x = from_bits(slots[0, cuda.laneid & 31], x)
    for warp in unrolled(7):
        x = combine(x, from_bits(slots[warp + 1, cuda.laneid & 31], x))
    cuda.syncthreads()
    return x


@device
def add_exactly(total: Any, lost: Any, x: Any) -> Any:
    """Return `total + x`, and `lost` plus what that addition rounded away (Knuth's two-sum)."""
    after = total + x
    taken = after - total
    return after, lost + ((total - (after - taken)) + (x - taken))


@device
def corrected(total: Any, lost: Any) -> Any:
    """Return a sum with what it lost, which is NaN if the sum is not finite."""
    return total + lost if total - total == 0 else total


@device
def add_exponentials(largest: Any, total: Any, lost: Any, values: Any) -> Any:
    """Bring a matrix of float32 into a running `max(x)`, and into `sum(exp(x - max(x)))` with what that has lost."""
    top = largest
    for i in unrolled(values.shape[0]):
        for j in unrolled(values.shape[1]):
            top = max_float32(top, values[i, j])
    # Values of minus infinity add nothing, even if they come first.
    base = float32(0) if top == float32(-math.inf) else top
    added = float32(0)
    for i in unrolled(values.shape[0]):
        part = exp_for_sum(values[i, 0] - base)
        for j in unrolled(values.shape[1] - 1):
            part += exp_for_sum(values[i, j + 1] - base)
        added += part
    shrink = exp_for_sum(largest - base)
    total, lost = add_exactly(total * shrink, lost * shrink, added)
    return top, total, lost
