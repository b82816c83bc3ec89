"""What native code knows of Python's objects: where a NumPy array keeps its parts, and how to become a built-in."""

import ctypes
import importlib
from collections.abc import Callable
from typing import Any

from nkern.arrays.foreign import capsule_address
from nkern.backends.cpu.emitter import Pointer
from nkern.backends.cpu.loader import Description, load
from nkern.backends.cpu.target import host_target
from nkern.backends.llvm.flow import Int
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes

# Where an array object keeps these, in words from its data's address, and two of its flags. NumPy's ABI fixes them.
TYPE, DATA, AXES, EXTENTS, STRIDES, BASE, DTYPE, FLAGS = -1, 0, 1, 2, 3, 4, 5, 6
CONTIGUOUS, WRITABLE = 0x1, 0x400
_FASTCALL = 0x80
# Its position in the table of NumPy's C API, which the ABI fixes too.
_NEW_FROM_DESCR = 94


def c_int(words: Pointer, index: Int) -> Vec:
    """Load a word that holds a C int."""
    return (words + index * 8).load(dtypes.int32).to(dtypes.int64)


class _Definition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def as_built_in(name: str, description: Description, bound: object = None, doc: str = "") -> Callable[..., Any]:
    """Return the function `(bound, arguments, count)` as a built-in, which is far quicker to call than ctypes."""
    code = load(description, host_target())
    definition = _Definition(name.encode(), code.address, _FASTCALL, doc.encode())
    # Another thread may be inside it while the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, definition)))
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return kind(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), bound, None)  # type: ignore[no-any-return]


def new_array_address() -> int:
    """Return the address of `PyArray_NewFromDescr`, which takes a third of the time of `np.empty`."""
    table = capsule_address(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return ctypes.c_size_t.from_address(table + 8 * _NEW_FROM_DESCR).value
