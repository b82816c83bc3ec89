"""Memory for results: aligned, reused from a bounded pool, and written in place only when nothing else sees it.

Fresh pages cost more than most kernels do, so large blocks are kept. NumPy's own references track who sees a
block: every view of it holds its root array, and the block returns to the pool when that root dies.
"""

import contextlib
import ctypes
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nkern.arrays.devices import AnyArray, ArrayT, Block, DeviceArray
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import OutOfMemoryError
from nkern.infer.ir.views import extent_in_bytes

# Where an array object keeps the address of its data. `PyArray_DATA` reads it there, so NumPy's ABI fixes it.
DATA_OFFSET = object.__basicsize__
ALIGNMENT = 64

# Below this size, alignment is not worth its cost.
ALIGNED_FROM = 2**15
# Below this size, the C allocator reuses memory itself.
POOLED_FROM = 2**18
# The most that the pool keeps idle.
IDLE_BYTES = 2**30
# What it first shrinks to when it has to ask for fresh memory.
IDLE_WHILE_GROWING = 2**28


class _Pool:
    """Idle blocks by size. It takes no lock, since a finaliser may interrupt it: each change is one list operation."""

    def __init__(self) -> None:
        self.idle: dict[int, list[memoryview]] = {}
        self.idle_bytes = 0
        # The size of the latest large workspace. It may wait on top of the rest, or each step would get fresh pages.
        self.workspace_bytes = 0
        self._leases: dict[int, tuple[weakref.ref[Array], memoryview]] = {}

    def lease(self, nbytes: int) -> Array:
        """Return a root array, whose block comes back when it dies."""
        # Sixteen sizes for each power of two let similar shapes share blocks, and waste at most a sixteenth.
        nbytes += -nbytes % (1 << (nbytes.bit_length() - 5))
        try:
            block = self.idle[nbytes].pop()
            self.idle_bytes -= nbytes
        except LookupError:
            block = self._fresh(nbytes)
        root = np.frombuffer(block, np.uint8)
        watch = weakref.ref(root, self._give_back)
        self._leases[id(watch)] = (watch, block)
        return root

    def shrink(self, limit: int) -> None:
        """Free blocks, of the sizes that have been in the pool longest, until at most `limit` bytes are idle."""
        for nbytes, blocks in list(self.idle.items()):
            with contextlib.suppress(IndexError):
                while self.idle_bytes > limit:
                    blocks.pop()
                    self.idle_bytes -= nbytes

    def reclaim(self) -> None:
        """Take back the blocks whose return was cut short by an interrupt, and count the idle bytes afresh."""
        for watch, _ in list(self._leases.values()):
            if watch() is None:
                self._give_back(watch)
        self.idle_bytes = sum(nbytes * len(blocks) for nbytes, blocks in list(self.idle.items()))

    def free_idle(self) -> bool:
        """Free every idle block, and return whether there were any."""
        self.reclaim()
        had_some = self.idle_bytes > 0
        self.shrink(0)
        return had_some

    def allocate(self, nbytes: int) -> Array:
        """Return fresh bytes. If there is no room for them, free every idle block and try again."""
        try:
            return np.empty(nbytes, _BYTE)
        except (MemoryError, ValueError):
            self.free_idle()
        try:
            return np.empty(nbytes, _BYTE)
        except (MemoryError, ValueError):
            fix = "Split the tensor over more ranks with sbp=nk.S(axis)."
            raise OutOfMemoryError(f"this rank could not allocate {nbytes / 2**30:.1f} GiB.", fix) from None

    def _fresh(self, nbytes: int) -> memoryview:
        self.shrink(IDLE_WHILE_GROWING)
        raw = self.allocate(nbytes + ALIGNMENT)
        start = -address(raw) % ALIGNMENT
        return raw[start : start + nbytes].data

    def _give_back(self, watch: weakref.ref[Array], is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The function is a default because the module's globals may be gone while the interpreter shuts down.
        _, block = self._leases.pop(id(watch), (None, None))
        if block is None:
            return
        self.idle.setdefault(len(block), []).append(block)
        self.idle_bytes += len(block)
        if not is_finalizing() and self.idle_bytes > IDLE_BYTES + self.workspace_bytes:
            self.shrink(IDLE_BYTES + self.workspace_bytes)


pool = _Pool()
_BYTE = np.dtype(np.uint8)
_word_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """Return the address of an array's first element. `array.ctypes` takes several times as long."""
    return _word_at(id(array) + DATA_OFFSET).value


def any_address(array: AnyArray) -> int:
    """Return the address of an array's first element, on its own device."""
    return array.address if isinstance(array, DeviceArray) else address(array)


def empty(shape: Shape, dtype: DType) -> Array:
    """Return an uninitialised row-major array."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < ALIGNED_FROM:
        return np.empty(shape, dtype)
    if nbytes >= POOLED_FROM:
        return np.ndarray(shape, dtype, pool.lease(nbytes))
    root = pool.allocate(nbytes + ALIGNMENT)
    return np.ndarray(shape, dtype, root, -_word_at(id(root) + DATA_OFFSET).value % ALIGNMENT)


def empty_like(array: ArrayT, shape: Shape) -> ArrayT:
    """Return an uninitialised row-major array of this shape, with another's dtype and device."""
    allocate = DeviceArray.empty if isinstance(array, DeviceArray) else empty
    return allocate(shape, array.dtype)  # type: ignore[return-value]


def copy(array: ArrayT, dtype: DType | None = None) -> ArrayT:
    """Return a row-major copy, perhaps converted, on the array's own device."""
    if not isinstance(array, np.ndarray | np.generic):
        return array.copy(dtype)  # type: ignore[return-value]
    result = empty(array.shape, dtype or array.dtype)
    if result.dtype is array.dtype:
        result[...] = array
    else:
        with np.errstate(all="ignore"):
            np.copyto(result, array, "unsafe")
    return result  # type: ignore[return-value]


def block(array: ArrayT, starts: Sequence[int], shape: Sequence[int]) -> ArrayT:
    """Return the view of this shape that begins at `starts`."""
    slices = (slice(start, start + extent) for start, extent in zip(starts, shape, strict=True))
    index: Block = (*slices, ...)
    return array[index]  # type: ignore[return-value]


def read_only(array: ArrayT) -> ArrayT:
    """Return a view that cannot be written through. While it lives, the memory is not overwritten either."""
    view = array.view()
    view.flags.writeable = False
    return view  # type: ignore[return-value]


class _Span:
    def __init__(self, owner: Array, start: int, nbytes: int) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (start, True), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def span(array: Array) -> tuple[Array, int]:
    """Return the bytes that a strided array lies among, read-only, and the offset of its first element."""
    start = address(array)
    low, high = extent_in_bytes(start, array.shape, array.strides, array.dtype)
    return np.asarray(_Span(array, low, high - low)), start - low


def seen_elsewhere(holder: Sequence[AnyArray], indices: Iterable[int], holders: int) -> list[int]:
    """Return the indices of the arrays whose memory more than `holders` references, the list's among them, can see."""
    # Each count includes the reference that is passed to `getrefcount`.
    count = sys.getrefcount
    return [
        at
        for at in indices
        if count(holder[at]) != holders + 1
        or not holder[at].flags.writeable
        or (holder[at].base is not None and count(holder[at].base) != 2)
    ]
