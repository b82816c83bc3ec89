"""`wgmma`, for tiles that are swizzled over 128 bytes. Each of a warpgroup's four warps makes 16 rows of the product.

A product is complete at once, so a missing wait for one goes unseen. A missing `fence.proxy.async` does not.
"""

import numpy as np

from . import matrices, memory
from .errors import UnknownInstructionError
from .floats import canonical
from .memory import Access
from .operations import TYPES

_SWIZZLED_OVER_128 = 1


def multiply(group, kind, a, b, sums, columns, is_b_by_rows):
    """Return the registers of A B + `sums`. `a` is four registers or a descriptor, and `sums` may be empty."""
    count = group.ids.size
    if isinstance(a, list):
        left = matrices.left_operand(a, count, kind)
    else:
        own_rows = (group.batch.thread_of[group.ids[::32], None] >> 5 & 3) * 16 + np.arange(16)
        left = _by_terms(group, kind, a, own_rows)
    if is_b_by_rows:
        right = _by_rows(group, kind, b, columns)
    else:
        right = _by_terms(group, kind, b, np.arange(columns)[None]).swapaxes(1, 2)
    product = left.astype(np.float64) @ right.astype(np.float64)
    # Each eight columns have four registers, as the result of an `mma` does.
    fragments = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, count)
    if sums:
        fragments = fragments + matrices.stacked(sums, count, np.float32)
    return canonical(fragments.astype(np.float32))


def _fields(group, descriptors):
    """Each warp's start, and its offsets along the leading and the strided dimension, in bytes."""
    by_warp = np.broadcast_to(descriptors, group.ids.size).astype(np.uint64).reshape(-1, 32)
    if (by_warp != by_warp[:, :1]).any() or (by_warp >> 46 != _SWIZZLED_OVER_128 << 16).any():
        raise UnknownInstructionError("a warp must give one descriptor, with a swizzle of 128 bytes and no base offset")
    return [((by_warp[:, :1, None] >> shift & 0x3FFF) << 4).astype(np.int64) for shift in (0, 16, 32)]


def _by_terms(group, kind, descriptors, rows):
    """Some rows of a tile, in each of which the 16 terms are adjacent."""
    start, _, stride = _fields(group, descriptors)
    offsets = start + rows[..., None] // 8 * stride + rows[..., None] % 8 * 128 + np.array([0, 16])
    return _read(group, kind, offsets).reshape(len(offsets), -1, 16)


def _by_rows(group, kind, descriptors, columns):
    """A tile that has a row for each of the 16 terms, in panels of 64 columns."""
    start, leading, stride = _fields(group, descriptors)
    terms, pieces = np.arange(16)[:, None], np.arange(columns // 8)
    offsets = start + terms // 8 * stride + terms % 8 * 128 + pieces // 8 * leading + pieces % 8 * 16
    return _read(group, kind, offsets).reshape(len(offsets), 16, columns)


def _read(group, kind, offsets):
    """The eight elements at each of each warp's offsets into the dynamic shared memory, before they are swizzled."""
    swizzled = (offsets ^ (offsets >> 7 & 7) << 4).ravel()
    readers = np.arange(0, group.ids.size, 32).repeat(offsets[0].size)
    addresses = group.batch.dynamic_address() + swizzled
    with memory.among(readers):
        ((_, data, places),) = memory.regions(
            group.batch, group.ids[readers], "shared", addresses, 16, Access.ASYNC_READ
        )
    return data.view(TYPES[kind]).reshape(-1, 8).take(places // 16, axis=0).astype(np.float32)
