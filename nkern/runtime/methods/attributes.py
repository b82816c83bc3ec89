"""The attributes and methods of NumPy's arrays that describe memory, or that `nkern.numpy` computes."""

import functools
import importlib
from typing import Any, NoReturn

import numpy as np

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentTypeError, Error, UnsupportedError, located
from nkern.infer.tracebacks import trim
from nkern.runtime import views
from nkern.runtime.methods import resizing
from nkern.runtime.methods.flags import Flags
from nkern.runtime.namespace_methods import numpy_namespace
from nkern.runtime.tensor_data import Tensor


class _NoMemoryError(UnsupportedError, AttributeError):
    """A library that looks for the attribute should go on without it."""


def _by_numpy(x: Tensor, name: str, *args: object) -> Any:
    """Return what a method of NumPy's gives for the whole of a tensor."""
    fallback = importlib.import_module("nkern.numpy._fallback")
    return fallback.call(f"numpy.ndarray.{name}", lambda array: getattr(array, name)(*args), (x,), {})


@functools.cache
def _protocols() -> Any:
    return importlib.import_module("nkern.numpy._protocols")


class Attributes(Tensor):
    """Part of `Tensor`."""

    __slots__ = ()

    @property
    def base(self) -> Tensor | None:
        """The tensor that it is a view of, or None."""
        return None if self._base is self else self._base

    @property
    def flags(self) -> Flags:
        """The flags that NumPy's array would have, such as `c_contiguous`. `writeable` can be set."""
        return Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        """Allow or forbid writes to it, and to the views that are then taken of it."""
        if write is not None:
            self.flags.writeable = write

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in bytes, that NumPy's array would have. They do not describe its shards."""
        chain = views.own(self)._chain
        unit = self.itemsize * (2 if chain.is_part else 1)
        return tuple(stride * unit for stride in chain.strides)

    @property
    def data(self) -> memoryview:
        """The memory of a broadcast tensor on the CPU, read-only."""
        try:
            return self.__array__(copy=False).data
        except Error as error:
            raise _NoMemoryError(error.cause, error.fix) from None

    @property
    def ctypes(self) -> NoReturn:
        """It raises, since nkern would not know of a write through the address. Use `x.numpy().ctypes`."""
        raise _NoMemoryError("a tensor gives no address to write to.", "Use x.numpy().ctypes, and assign the result.")

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        """Return a view of the whole. With another dtype, it is a read-only copy of the same bytes."""
        if dtype == numpy_namespace().ndarray:
            dtype, type = None, dtype
        if type is not None and type != numpy_namespace().ndarray:
            raise ArgumentTypeError(f"a tensor cannot be viewed as {type}.", "Use x.numpy().view(...).")
        if dtype is None or dtype == self.dtype:
            return self if self._is_scalar else self[...]
        if self.ndim and dtypes.is_complex(self.dtype) and dtype == dtypes.part(self.dtype):
            parts = numpy_namespace().stack([self.real, self.imag], -1).reshape(*self.shape[:-1], 2 * self.shape[-1])
            parts = parts.copy()
            parts.flags.writeable = False
            return parts
        return _by_numpy(self, "view", dtype)

    def _converted(self, dtype: Any, copy: bool, order: str = "K", casting: Any = "unsafe", subok: bool = True) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise ArgumentTypeError(f"{self.dtype} does not fit {np.dtype(dtype)} under the rule {casting!r}.")
        return numpy_namespace().array(self, dtype, copy=copy or None, order=order)

    def getfield(self, dtype: Any, offset: int = 0) -> Any:
        """Return some bytes of each element as another dtype, in a read-only copy."""
        return _by_numpy(self, "getfield", dtype, offset)

    def setfield(self, val: Any, /, dtype: Any, offset: int = 0) -> None:
        """Set some bytes of each element, as another dtype."""
        array = np.array(self)
        array.setfield(val, dtype, offset)
        self[...] = array

    def byteswap(self, inplace: bool = False) -> Any:
        """Return the elements with their bytes reversed."""
        swapped = _by_numpy(self, "byteswap")
        if not inplace:
            return swapped
        self[...] = swapped
        return self

    def tobytes(self, order: Any = "C") -> bytes:
        """Return the bytes of `numpy()`."""
        return self.numpy().tobytes("F" if order == "A" and self.flags.fnc else order)

    def dumps(self) -> bytes:
        """Return what NumPy's `dumps` gives for `numpy()`."""
        return self.numpy().dumps()

    def dump(self, file: Any) -> None:
        """Write `dumps()` to a file. Every rank calls it, and one writes."""
        files = importlib.import_module("nkern.numpy._files")
        files.written_once("dump", file, lambda to, array: array.dump(to), [self])

    def tofile(self, fid: Any, /, sep: str = "", format: str = "%s") -> None:
        """Write the elements to a file, as bytes or with `sep` as text. Every rank calls it, and one writes."""
        files = importlib.import_module("nkern.numpy._files")
        files.written_once("tofile", fid, lambda to, array: array.tofile(to, sep, format), [self])

    def choose(self, choices: Any, out: Any = None, mode: str = "raise") -> Any:
        """See `np.choose`."""
        return numpy_namespace().choose(self, choices, out, mode)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """See `np.compress`."""
        return numpy_namespace().compress(condition, self, axis, out)

    def put(self, indices: Any, values: Any, /, mode: str = "raise") -> None:
        """See `np.put`."""
        numpy_namespace().put(self, indices, values, mode)

    def argpartition(self, kth: Any, /, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Any:
        """See `np.argpartition`."""
        return numpy_namespace().argpartition(self, kth, axis, kind, order)

    def partition(self, kth: Any, /, axis: int = -1, kind: str = "introselect", order: Any = None) -> None:
        """Make this tensor what `np.partition` returns."""
        self[...] = numpy_namespace().partition(self, kth, axis, kind, order)

    @located
    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        """Change the shape and the size in place. New elements are zero, and a tensor that has views is refused."""
        resizing.resize(self, new_shape[0] if len(new_shape) == 1 else new_shape)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise ArgumentTypeError("a tensor is unhashable, unless it is a scalar.", "Use tuple(x.tolist()).")
        return hash(self.item())

    def is_integer(self) -> bool:
        """Return whether a scalar is a whole number."""
        return self.dtype in dtypes.INTEGERS or float(self).is_integer()

    def __trunc__(self) -> int:
        return int(self)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *operands: Any, **options: Any) -> Any:  # type: ignore[override]
        try:
            return _protocols().ufunc(ufunc, method, operands, options)
        except Error as error:
            trim(error)
            raise

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any, /) -> Any:
        try:
            return _protocols().function(function, args, kwargs)
        except Error as error:
            trim(error)
            raise
