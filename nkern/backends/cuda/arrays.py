"""Arrays in a GPU's memory, with as much of a NumPy array's interface as the runtime uses."""

import math
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.cuda import driver
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import ArgumentError, PlacementError
from nkern.infer.ir.views import extent_in_bytes, is_row_major, row_major


class DeviceArray:
    """A strided view of device memory.

    Attributes:
        base: what keeps the memory alive. Every view and export refers to it, so its count of references says
            whether anything else can see the memory.
    """

    __slots__ = ("address", "base", "c_contiguous", "dtype", "shape", "strides", "writeable")

    def __init__(
        self, base: Any, address: int, shape: Shape, strides: Shape, dtype: DType, writeable: bool = True
    ) -> None:
        self.base, self.address, self.shape, self.strides, self.dtype = base, address, shape, strides, dtype
        self.writeable, self.c_contiguous = writeable, is_row_major(shape, strides, dtype)

    @classmethod
    def empty(cls, shape: Shape, dtype: DType) -> "DeviceArray":
        """Return an uninitialised row-major array."""
        return cls(*driver.allocate(math.prod(shape) * dtype.itemsize), shape, row_major(shape, dtype), dtype)

    @classmethod
    def of(cls, x: Any) -> "DeviceArray":
        """Return a view of a CuPy array, which is then its `base`."""
        (address, device), dtype = driver.described(x), dtypes.as_dtype(x.dtype)
        if device != (own := driver.activate(device)) and x.size:
            fix = "Copy it there with cupy.asarray, or make its own GPU current before nkern first uses one."
            raise PlacementError(f"the array is on GPU {device}, but this process is using GPU {own}.", fix)
        if any(number % dtype.itemsize for number in (address, *x.strides)):
            raise ArgumentError("a GPU cannot read elements that are not aligned.", "Pass a copy of the array.")
        return cls(x, address, x.shape, x.strides, dtype)

    @property
    def flags(self) -> "DeviceArray":
        """What has `writeable` and `c_contiguous`."""
        return self

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the elements."""
        return self.size * self.dtype.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        """The addresses between which it lies."""
        return extent_in_bytes(self.address, self.shape, self.strides, self.dtype)

    def at(self, offset: int, shape: Shape, strides: Shape, dtype: DType) -> "DeviceArray":
        """Return another view of the memory."""
        return DeviceArray(self.base, self.address + offset, shape, strides, dtype, self.writeable)

    def view(self) -> "DeviceArray":
        """Return the same view again."""
        return self.at(0, self.shape, self.strides, self.dtype)

    def reshape(self, shape: Shape) -> "DeviceArray":
        """Return a row-major array in another shape."""
        return self.at(0, shape, row_major(shape, self.dtype), self.dtype)

    def __getitem__(self, key: Any) -> "DeviceArray":
        """Return the block that slices with no step select. Any ellipsis comes last."""
        slices = [x for x in (key if isinstance(key, tuple) else (key,)) if x is not Ellipsis]
        ranges = [range(extent)[x] for extent, x in zip(self.shape, slices, strict=False)]
        offset = sum(x.start * stride for x, stride in zip(ranges, self.strides, strict=False))
        return self.at(offset, (*map(len, ranges), *self.shape[len(ranges) :]), self.strides, self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Copy in an array of the block's shape, which must not overlap it, or one number."""
        from nkern.backends.cuda import direct

        target = self[key]
        if not target.size:
            return
        if type(value) is int and not value and target.c_contiguous:
            driver.clear(target.address, target.nbytes)
        elif not isinstance(value, DeviceArray):
            direct.assign(target, to_device(value) if np.ndim(value) else dtypes.scalar_array(value, self.dtype))
        elif target.c_contiguous and value.c_contiguous and target.dtype == value.dtype:
            driver.copy(target.address, value.address, target.nbytes)
        else:
            direct.assign(target, value)

    def copy(self, dtype: DType | None = None) -> "DeviceArray":
        """Return a row-major copy, perhaps converted."""
        result = DeviceArray.empty(self.shape, dtype or self.dtype)
        result[...] = self
        return result

    def overlaps(self, other: Any) -> bool:
        """Return whether the two may share memory."""
        return isinstance(other, DeviceArray) and max(self.bounds[0], other.bounds[0]) < min(
            self.bounds[1], other.bounds[1]
        )

    def exported(self) -> Any:
        """Return it as a CuPy array, without a copy."""
        return driver.wrapped(self.base, self.address, self.bounds, self.shape, self.strides, self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """A row-major array's bytes, as mpi4py takes them. The stream has been synchronised by then."""
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 2}

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("an array on a GPU is not copied to the host unless that is asked for.")


def transfer(target: Any, source: Any) -> None:
    """Copy a row-major array between the host and the GPU, and wait: the host's may be changed or read at once."""
    to, of = (x.address if isinstance(x, DeviceArray) else memory.address(x) for x in (target, source))
    if target.nbytes:
        driver.copy(to, of, target.nbytes)
        driver.synchronise()


def to_device(array: Any, dtype: DType | None = None) -> DeviceArray:
    """Return a row-major copy of any array, on the GPU."""
    if isinstance(array, DeviceArray):
        return array.copy(dtype)
    source = array if array.flags.c_contiguous and (dtype or array.dtype) == array.dtype else memory.copy(array, dtype)
    transfer(result := DeviceArray.empty(source.shape, source.dtype), source)
    return result


def to_host(array: Any, dtype: DType | None = None) -> Array:
    """Return a row-major copy of any array, on the host."""
    if not isinstance(array, DeviceArray):
        return memory.copy(array, dtype)
    source = array if array.c_contiguous and (dtype or array.dtype) == array.dtype else array.copy(dtype)
    transfer(result := memory.empty(source.shape, source.dtype), source)
    return result


def copied(array: Any, device: str, dtype: DType | None = None) -> Any:
    """Return a row-major copy of any array, on "cpu" or "cuda"."""
    return (to_host if device == "cpu" else to_device)(array, dtype)


def device_of(array: Any) -> str:
    """Return "cpu" or "cuda"."""
    return "cuda" if isinstance(array, DeviceArray) else "cpu"


def public(array: Any) -> Any:
    """Return an array as users get it: NumPy's, or CuPy's."""
    return array.exported() if type(array) is DeviceArray else array
