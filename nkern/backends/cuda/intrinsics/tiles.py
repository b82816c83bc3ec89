"""Matrices for the tensor cores: tiles of a half type in shared memory, and float32 sums in a warp's registers.

A warp holds a float32 matrix as a local array of two axes in each lane. Element `[i, j]` of that array is at row
`row_of(i)` and column `column_of(j)` of the matrix, which is how `mma` leaves it. So four adjacent lanes share a row.

An array in global memory has the axes (position, member, column), and its rows are numbered with the `group` members of
one position together. That puts the query heads that share a key head in one matrix.
"""

from typing import Any, NamedTuple

from numba import boolean, cuda, float32, int32, int64, uint32

from nkern.backends.cuda.intrinsics.instructions import copy_async, instruction, shared_address
from nkern.backends.cuda.intrinsics.loops import unravel, unrolled
from nkern.backends.cuda.intrinsics.scalar_ops import device
from nkern.backends.cuda.intrinsics.vectors import address_of, store

# `store_rows` passes 8 rows of 32 columns at a time through each warp's own shared memory.
_STAGE_PITCH = 4 * 36
_STAGE_BYTES = 8 * _STAGE_PITCH

store_shared_pair = instruction("st.shared.v2.f32 [$0], {$1,$2};", [], [uint32, float32, float32])
load_shared_four = instruction("ld.shared.v4.f32 {$0,$1,$2,$3}, [$4];", [float32] * 4, [uint32])


class Tile(NamedTuple):
    """Some rows in shared memory, which a block of so many `threads` fills together.

    A row holds `width` elements, and then zeros up to a multiple of 32. All but the address should be constants.

    The eight rows that the tensor cores read together must share no bank. So they are 16 bytes further apart than they
    need be, or else the tile `is_swizzled`, as `wgmma` wants. It is then in panels of 64 columns, one after another,
    each at a multiple of 1,024 bytes. In a panel, piece `i` of a row's eight lies in place `i ^ (row % 8)`.
    """

    address: int
    rows: int
    width: int
    threads: int
    is_swizzled: bool


@device
def tile_at(address: int, rows: int, width: int, threads: int, is_swizzled: bool) -> Tile:
    return Tile(uint32(address), int64(rows), int64(width), int64(threads), boolean(is_swizzled))


@device
def first_tile(rows: int, width: int, threads: int, is_swizzled: bool) -> Tile:
    """Return the tile at the start of the block's dynamic shared memory."""
    return tile_at(_dynamic_shared(), rows, width, threads, is_swizzled)


@device
def tile_after(before: Tile, rows: int, width: int) -> Tile:
    return tile_at(tile_end(before), rows, width, before.threads, before.is_swizzled)


@device
def tile_end(tile: Tile) -> Any:
    return uint32(tile.address + tile.rows * _row_bytes(tile))


@device
def _dynamic_shared() -> Any:
    return shared_address(cuda.shared.array(0, uint32, alignment=1024))


@device
def _padded(tile: Tile) -> int:
    return (tile.width + 31) & -32


@device
def _row_bytes(tile: Tile) -> int:
    return 2 * _padded(tile) + (0 if tile.is_swizzled else 16)


@device
def offset_of(tile: Tile, row: int, column: int) -> Any:
    """Return how many bytes into a tile an element lies, whose column is a multiple of 8."""
    if not tile.is_swizzled:
        return uint32(row * _row_bytes(tile) + 2 * column)
    panel = column >> 6
    piece = ((column >> 3) ^ row) & 7
    return uint32((panel * tile.rows + row) * 128 + 16 * piece)


@device
def row_of(i: int) -> Any:
    return int32(8 * i + ((cuda.threadIdx.x & 31) >> 2))


@device
def column_of(j: int) -> Any:
    return int32(8 * (j >> 1) + (j & 1) + 2 * (cuda.threadIdx.x & 3))


@device
def fill(matrix: Any, value: float) -> None:
    for i in unrolled(matrix.shape[0]):
        for j in unrolled(matrix.shape[1]):
            matrix[i, j] = value


@device
def copy_rows(tile: Tile, source: Any, group: int, first: int, whole: int, stop: int, wanted: Any) -> None:
    """Start to copy an array's rows into a tile, from row `first`. They must be dense, and aligned to 16 bytes.

    Those before `whole` are copied unchecked. Zeros take the place of those from `stop` on, and of any that are not
    `wanted`, which is None or has a bool for each row.
    """
    if int32(first + tile.rows) <= whole:
        _copy_rows(tile, source, group, first, None, None)
    else:
        _copy_rows(tile, source, group, first, stop, wanted)


@device
def _copy_rows(tile: Tile, source: Any, group: int, first: int, stop: Any, wanted: Any) -> None:
    # Adjacent lanes copy adjacent pieces of a row, of 8 elements each.
    lanes = 8 if _padded(tile) % 64 == 0 else 4
    rows_at_once = tile.threads // lanes
    own_row, own_piece = unravel(uint32(cuda.threadIdx.x), uint32(lanes))
    if rows_at_once > tile.rows and own_row >= tile.rows:
        return
    position, own_member = unravel(uint32(first + own_row), uint32(group))
    address = address_of(source, (position, own_member, 8 * own_piece))
    member = int64(own_member)
    start = tile.address + offset_of(tile, own_row, 8 * own_piece)
    position_stride, member_stride, _ = source.strides
    for i in unrolled((tile.rows + rows_at_once - 1) // rows_at_once):
        row = own_row + i * rows_at_once
        is_read = True
        if stop is not None:
            is_read = int32(first + row) < stop
        if wanted is not None:
            is_read = is_read and wanted[uint32(first + row)]
        for j in unrolled(_padded(tile) // (8 * lanes)):
            column = 8 * (own_piece + j * lanes)
            nbytes = 16
            if 8 * (j + 1) * lanes > tile.width:
                nbytes = 2 * min(max(tile.width - column, 0), 8)
            target = start + offset_of(tile, i * rows_at_once, 8 * j * lanes)
            copy_async(target, address + 16 * j * lanes, nbytes if is_read else 0)

        # Stepping to the lane's next row takes fewer instructions than finding it afresh.
        address += rows_at_once // group * position_stride + rows_at_once % group * member_stride
        member += rows_at_once % group
        if member >= group:
            address += position_stride - group * member_stride
            member -= group


@device
def store_rows(target: Any, group: int, first: int, matrix: Any) -> None:
    """Store this warp's matrix in an array from row `first`, as far as the array goes.

    The lanes trade elements so that each stores 8 adjacent ones. For that they use the start of the dynamic shared
    memory, so the block must first have finished with its tiles.
    """
    own_warp = _dynamic_shared() + (cuda.threadIdx.x >> 5) * _STAGE_BYTES
    own_row = own_warp + row_of(0) * _STAGE_PITCH
    own_column = 8 * (cuda.threadIdx.x & 3)
    values = cuda.local.array(8, float32)
    for i in unrolled(matrix.shape[0]):
        position, member = unravel(uint32(first + row_of(i)), uint32(group))
        for block in unrolled(matrix.shape[1] // 8):
            for pair in unrolled(4):
                j = 8 * block + 2 * pair
                store_shared_pair(own_row + 4 * column_of(2 * pair), matrix[i, j], matrix[i, j + 1])
            cuda.syncwarp()
            values[0], values[1], values[2], values[3] = load_shared_four(own_row + 4 * own_column)
            values[4], values[5], values[6], values[7] = load_shared_four(own_row + 4 * own_column + 16)
            cuda.syncwarp()
            if position < target.shape[0]:
                store(target, (position, member, 32 * block + own_column), 8, values)
