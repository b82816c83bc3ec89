"""Memory for shards: aligned, reused from a bounded pool, and written in place only when nothing else sees it.

Fresh pages cost more than most kernels do, so large blocks are kept. NumPy's own references track who sees a
block: every view of it holds its root array, and the block returns to the pool when that root dies.
"""

import collections
import contextlib
import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import OutOfMemoryError

POOLED_FROM = 2**16
# The most that the pool keeps idle, and what it first shrinks to when it has to ask for fresh memory.
IDLE_BYTES, IDLE_BLOCKS, IDLE_WHILE_GROWING = 2**30, 64, 2**28
_ALIGNMENT = 64

# Only single deque operations touch it, so that no lock is needed in a finaliser, a thread or a forked child.
_idle: collections.deque["_Block"] = collections.deque(maxlen=IDLE_BLOCKS)
_leases: dict[int, tuple[Any, "_Block"]] = {}


class _Block:
    __slots__ = ("memory", "nbytes")

    def __init__(self, nbytes: int) -> None:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -address(raw) % _ALIGNMENT
        self.nbytes, self.memory = nbytes, raw[start : start + nbytes].data


def address(array: Array) -> int:
    """Return the address of an array's first element, as `PyArray_DATA` does. `array.ctypes` takes far longer."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def empty(shape: Shape, dtype: DType) -> Array:
    """Return an uninitialised row-major array."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < POOLED_FROM:
        return np.empty(shape, dtype)
    # Sixteen sizes for each power of two let similar shapes share blocks, and waste at most a sixteenth.
    unit = 1 << nbytes.bit_length() - 5
    block = _take(-(-nbytes // unit) * unit)
    root = np.frombuffer(block.memory, np.uint8)
    lease = weakref.ref(root, _give_back)
    _leases[id(lease)] = (lease, block)
    return np.ndarray(shape, dtype, root)


def copy(array: Array, dtype: DType | None = None) -> Array:
    """Return a row-major copy, perhaps converted."""
    result = empty(array.shape, dtype or array.dtype)
    with np.errstate(all="ignore"):
        np.copyto(result, array, "unsafe")
    return result


def block(array: Array, starts: Sequence[int], shape: Sequence[int]) -> Array:
    """Return the view of this shape that begins at `starts`."""
    index: Any = (*(slice(start, start + extent) for start, extent in zip(starts, shape, strict=True)), ...)
    return np.asarray(array[index])


def read_only(array: Array) -> Array:
    """Return a view that cannot be written through. While it lives, the memory is not overwritten either."""
    view = array.view()
    view.flags.writeable = False
    return view


def is_exclusive(holder: list[Array], index: int, holders: int) -> bool:
    """Return whether only `holders` references, the list's among them, can see an array's memory."""
    if sys.getrefcount(holder[index]) != holders + 1 or not holder[index].flags.writeable:
        return False
    return holder[index].base is None or sys.getrefcount(holder[index].base) == 2


def idle_bytes() -> int:
    """Return the bytes that the pool holds for reuse."""
    return sum(block.nbytes for block in tuple(_idle))


def _take(nbytes: int) -> _Block:
    for block in reversed(tuple(_idle)):
        if block.nbytes == nbytes:
            try:
                _idle.remove(block)
            except (ValueError, IndexError):
                continue
            return block
    _shrink(IDLE_WHILE_GROWING)
    try:
        return _Block(nbytes)
    except MemoryError:
        _idle.clear()
        raise OutOfMemoryError(
            f"this rank could not allocate {nbytes / 2**30:.1f} GiB.",
            "Split the tensor over more ranks with sbp=nk.S(axis).",
        ) from None


def _shrink(limit: int) -> None:
    excess = idle_bytes() - limit
    with contextlib.suppress(IndexError):
        while excess > 0:
            excess -= _idle.popleft().nbytes


def _give_back(lease: Any, is_finalizing: Any = sys.is_finalizing) -> None:
    if not is_finalizing():
        _idle.append(_leases.pop(id(lease))[1])
        _shrink(IDLE_BYTES)
