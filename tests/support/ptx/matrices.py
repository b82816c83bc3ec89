"""The tensor cores' instructions, whose matrices are spread over the 32 lanes of a warp.

All of them are built from tiles of 8 x 8 elements. Lane `l` holds two neighbours in row `l // 4` of a tile, from
column `2 * (l % 4)`. So the lanes' pairs, laid end to end, are the tile in row-major order.
"""

import numpy as np

from . import memory
from .floats import canonical
from .memory import Access
from .operations import TYPES


def stacked(registers, count, dtype):
    result = np.empty((len(registers), count), dtype)
    for row, values in zip(result, registers, strict=True):
        row[:] = values
    return result


def _tiles(registers, count, kind):
    """The tile that each register holds in each warp."""
    halves = stacked(registers, count, np.uint32).view(TYPES[kind])
    return halves.astype(np.float32).reshape(len(registers), -1, 8, 8)


def left_operand(registers, count, kind):
    """Each warp's A, whose registers go down and then across."""
    across = len(registers) // 2
    return (
        _tiles(registers, count, kind).reshape(across, 2, -1, 8, 8).transpose(2, 1, 3, 0, 4).reshape(-1, 16, 8 * across)
    )


def multiply(group, kind, a, b, c):
    """`mma.m16n8k16` and `m16n8k8`: return the four registers of A B + C."""
    count, depth = group.ids.size, 8 * len(b)
    left = left_operand(a, count, kind)
    # B's registers go along k, and each holds its tile transposed.
    right = _tiles(b, count, kind).transpose(1, 0, 3, 2).reshape(-1, depth, 8)
    product = left.astype(np.float64) @ right.astype(np.float64)
    # The accumulators are a pair in the upper tile, and then a pair in the lower one.
    fragments = product.reshape(-1, 2, 32, 2).transpose(1, 3, 0, 2).reshape(4, count)
    return canonical((fragments + stacked(c, count, np.float32)).astype(np.float32))


def load(group, addresses, tiles, transposes):
    """`ldmatrix`: lanes 8 i to 8 i + 7 give the addresses of the rows of tile i, which goes to register i."""
    count = group.ids.size
    givers = np.arange(count).reshape(-1, 32)[:, : 8 * tiles].ravel()
    addresses = np.broadcast_to(addresses, count)[givers]
    rows = np.empty((givers.size, 8), np.uint16)
    with memory.among(givers):
        memory.check_alignment(addresses, 16)
        found = memory.regions(group.batch, group.ids[givers], "shared", addresses, 16, Access.WARP_READ)
        for which, data, places in found:
            rows[which] = data.view(np.uint16).reshape(-1, 8).take(places // 16, axis=0)
    by_tile = rows.reshape(-1, tiles, 8, 8).swapaxes(0, 1)
    if transposes:
        by_tile = by_tile.swapaxes(2, 3)
    return np.ascontiguousarray(by_tile).view(np.uint32).reshape(tiles, count)
