"""Buffers, and strided views of them. Offsets and strides are in bytes."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType, Scalar, scalar_array

# Position `start + step * i` of an operand's axis is read at position `i` of axis `axis` of the reader.
# With `axis` -1, position `start` is read everywhere.
Index = tuple[int, int, int]
IndexMap = tuple[Index, ...]
FIRST: Index = (-1, 0, 0)

Shifts = tuple[tuple[int, int], ...]

# A cache line, and what cuBLAS likes best.
ALIGNMENTS = {"cpu": 64, "cuda": 256}
# cuBLAS's fast kernels need each row of a matrix to begin at a multiple of this.
PITCH = 16


class Fault(NamedTuple):
    """The error that a kernel reports if a check fails, and the `label` of the public call that it belongs to."""

    kind: str
    message: str
    label: str
    # Whether every rank of the placement makes the same check.
    is_common: bool


class BufferKind(enum.StrEnum):
    """What a buffer holds. The buffer pass turns some temporaries into outputs."""

    INPUT = "input"
    CONSTANT = "constant"
    TEMPORARY = "temporary"
    OUTPUT = "output"
    # Two int64: whether a check failed, and on what.
    FAULT = "fault"
    # It has no memory: a load gives the offset itself.
    COUNTER = "counter"
    # A back end's own. It lasts for one step, and all threads see it.
    SCRATCH = "scratch"


@dataclass(eq=False)
class Buffer:
    """A block of memory that a plan uses.

    Attributes:
        index: an input's position; a temporary's offset in the plan's arena.
        data: a constant's contents.
        device: "cpu" or "cuda". A GPU's kernel may also read one element of the host's, which it gets by value.
        shape: that of the array that a temporary was made for.
    """

    kind: BufferKind
    nbytes: int = 0
    index: int = 0
    data: Array | None = None
    fault: Fault | None = None
    device: str = "cpu"
    shape: Shape | None = None

    @classmethod
    def for_fault(cls, fault: Fault, device: str) -> "Buffer":
        return cls(BufferKind.FAULT, 16, fault=fault, device=device)


@dataclass(frozen=True)
class View:
    """An array within a buffer. `shifts` pairs a run-time number with the bytes that each unit of it adds."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    shifts: Shifts = ()

    @classmethod
    def fresh(cls, shape: Shape, dtype: DType, device: str) -> "View":
        """Return the whole of a new, row-major temporary."""
        buffer = Buffer(BufferKind.TEMPORARY, math.prod(shape) * dtype.itemsize, device=device, shape=shape)
        return cls(buffer, dtype, shape, row_major(shape, dtype))

    @classmethod
    def padded(cls, shape: Shape, dtype: DType, device: str) -> "View":
        """Return a new, row-major temporary whose rows begin at multiples of `PITCH`."""
        whole = cls.fresh(_padded_shape(shape, dtype), dtype, device)
        return whole.strided(shape, whole.strides)

    @classmethod
    def constant(cls, value: Scalar, dtype: DType, shape: Shape, device: str = "cpu") -> "View":
        """Return one value everywhere. It is data rather than code, so that a new value compiles nothing."""
        buffer = Buffer(BufferKind.CONSTANT, dtype.itemsize, data=scalar_array(value, dtype), device=device)
        return cls(buffer, dtype, shape, (0,) * len(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether the view covers its buffer exactly, in row-major order."""
        if self.offset or self.shifts or math.prod(self.shape) * self.dtype.itemsize != self.buffer.nbytes:
            return False
        return is_row_major(self.shape, self.strides, self.dtype)

    @property
    def is_padded(self) -> bool:
        """Whether the view would be whole, on a GPU, if its rows ran on to the next multiple of `PITCH`."""
        if self.buffer.device != "cuda" or len(self.shape) < 2:
            return False
        return self.strided(_padded_shape(self.shape, self.dtype), self.strides).is_whole

    @property
    def bounds(self) -> tuple[int, int]:
        """The bytes of its buffer among which it lies, wherever run-time numbers move it."""
        if self.shifts:
            return 0, self.buffer.nbytes
        return extent_in_bytes(self.offset, self.shape, self.strides, self.dtype)

    def may_overlap(self, other: "View") -> bool:
        """Return whether the bounds of two views of one buffer meet."""
        low, high = self.bounds
        start, stop = other.bounds
        return low < stop and start < high

    def is_apart_from(self, other: "View") -> bool:
        """Return whether two views of one buffer are known to share no byte. They may interleave, as columns do."""
        if self.shifts != other.shifts:
            return False
        low, high = extent_in_bytes(self.offset, self.shape, self.strides, self.dtype)
        start, stop = extent_in_bytes(other.offset, other.shape, other.strides, other.dtype)
        if high <= start or stop <= low:
            return True
        # Every element of either lies a whole number of these from its first.
        pitch = math.gcd(
            *(stride for x in (self, other) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1)
        )
        return pitch > 0 and self.dtype.itemsize <= (other.offset - self.offset) % pitch <= pitch - other.dtype.itemsize

    def reindexed(self, index: IndexMap, shape: Shape) -> "View":
        """Return the view as a reader of this shape sees it through `index`."""
        strides = [0] * len(shape)
        offset = self.offset
        for stride, (axis, start, step) in zip(self.strides, index, strict=True):
            offset += start * stride
            if axis >= 0:
                strides[axis] += step * stride
        return View(self.buffer, self.dtype, shape, tuple(strides), offset, self.shifts)

    def along(self, axes: Sequence[int], shape: Shape) -> "View":
        """Return the view of this shape that steps as this one does along some of its axes."""
        strides = tuple([self.strides[axis] for axis in axes])
        return View(self.buffer, self.dtype, shape, strides, self.offset, self.shifts)

    def window(self, starts: Sequence[int], shape: Shape, steps: Sequence[int]) -> "View":
        """Return the block of this shape that begins at `starts` and goes by `steps`."""
        return self.reindexed(tuple(zip(range(len(shape)), starts, steps, strict=True)), shape)

    def strided(self, shape: Shape, strides: tuple[int, ...]) -> "View":
        """Return the view that begins where this one does, and has this shape and these strides."""
        return View(self.buffer, self.dtype, shape, strides, self.offset, self.shifts)

    def shifted(self, shifts: Sequence[tuple[int, int]]) -> "View":
        """Return the view moved along each of some axes by a run-time number."""
        return replace(self, shifts=self.shifts + tuple((number, self.strides[axis]) for axis, number in shifts))

    def reshaped(self, shape: Shape) -> "View | None":
        """Return the same elements in `shape`, or None if that needs a copy."""
        extents, (run_strides,) = collapse(self.shape, [self.strides])
        runs = list(zip(extents, run_strides, strict=True))
        # What is left of the run that the next axis comes from, and its stride there.
        left = 1
        stride = self.dtype.itemsize
        strides = []
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left //= extent
            stride *= extent
        return self.strided(shape, tuple(reversed(strides)))


@functools.lru_cache(maxsize=1024)
def identity_map(shape: Shape) -> IndexMap:
    """Return the index map that reads each element of an array at its own position."""
    return tuple(FIRST if extent == 1 else (axis, 0, 1) for axis, extent in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape, dtype: DType) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


def _padded_shape(shape: Shape, dtype: DType) -> Shape:
    *leading, length = shape
    return (*leading, length + -length % (PITCH // dtype.itemsize))


def is_row_major(shape: Shape, strides: Sequence[int], dtype: DType) -> bool:
    dense = dtype.itemsize
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        if extent != 1 and stride != dense:
            return 0 in shape
        dense *= extent
    return True


def extent_in_bytes(start: int, shape: Shape, strides: Sequence[int], dtype: DType) -> tuple[int, int]:
    """Return the bounds of the bytes among which an array lies, given where its first element is."""
    if 0 in shape:
        return start, start
    low = high = start
    for extent, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high + dtype.itemsize


def aligned(nbytes: int, device: str = "cpu") -> int:
    """Round up to a device's alignment."""
    return nbytes + -nbytes % ALIGNMENTS[device]


def merged_views(views: Sequence[View], axes: Iterable[int]) -> list[View]:
    """Return views of one shape over `axes` alone, with as few axes as they allow."""
    shape, kept = merged_axes(views[0].shape, [view.strides for view in views], axes)
    return [view.along(kept, shape) for view in views]


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[tuple[int, ...]]]:
    """Drop axes of extent 1, and merge neighbours that every one of several arrays steps through evenly."""
    extents, axes = merged_axes(shape, strides, range(len(shape)))
    return extents, [tuple([given[axis] for axis in axes]) for given in strides]


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Iterable[int]) -> tuple[Shape, list[int]]:
    """Return the extents that `collapse` would leave of some axes, and for each the axis whose stride it has."""
    extents: list[int] = []
    kept: list[int] = []
    for axis in axes:
        extent = shape[axis]
        if extent == 1:
            continue
        if kept and all(given[kept[-1]] == given[axis] * extent for given in strides):
            extent *= extents.pop()
            kept.pop()
        extents.append(extent)
        kept.append(axis)
    return tuple(extents), kept
