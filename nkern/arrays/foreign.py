"""Other libraries' arrays as NumPy's or CuPy's, without a copy, and DLPack for bfloat16, which NumPy's lacks."""

import ctypes
import sys
from typing import Any

import numpy as np

from nkern.arrays.devices import DeviceArray, gpu, is_cupy_array
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, Error

# DLPack's devices: the host, pinned host memory, a GPU, and managed memory.
_HOSTS, _GPUS = (1, 3), (2, 13)
# Its codes for two kinds of element, and where each kind of capsule keeps that code, which the bits follow.
_UNSIGNED, _BRAIN_FLOAT = 1, 4
_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_foreign(x: Any) -> bool:
    """Return whether `x` is another library's array, or a buffer. Tensors, NumPy's data and CuPy's are not."""
    if isinstance(x, np.ndarray | np.generic | DeviceArray | type | list | tuple | int | float) or is_cupy_array(x):
        return False
    if hasattr(type(x), "__dlpack__") or hasattr(type(x), "__cuda_array_interface__"):
        return not hasattr(x, "sbp")
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True


def viewed(x: Any) -> Any:
    """Return a foreign array as NumPy's or CuPy's view of its memory, and anything else as it is."""
    if not is_foreign(x):
        return x
    try:
        if not hasattr(x, "__dlpack__"):
            return gpu().adopted(x) if hasattr(x, "__cuda_array_interface__") else np.asarray(memoryview(x))
        # PyTorch leaves a lazy negation out of what it exports.
        if getattr(x, "is_neg", bool)():
            raise BufferError("it is lazily negated; use tensor.resolve_neg()")
        if (device := int(x.__dlpack_device__()[0])) in _GPUS:
            return gpu().adopted(x)
        if device not in _HOSTS:
            raise BufferError(f"it is on DLPack's device {device}, which is neither the CPU nor CUDA's")
        array = np.from_dlpack(source := _Recoded(x, _BRAIN_FLOAT, _UNSIGNED))
    except (BufferError, RuntimeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        raise ArgumentTypeError(f"this {type(x).__name__} cannot be read as an array: {error}") from None
    return array.view(dtypes.bfloat16()) if source.was_recoded else array


def mark_written(x: Any) -> None:
    """Tell PyTorch that one of its tensors is written to, so that a backward pass that has saved it raises."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        torch.autograd.graph.increment_version(x)


def exported(array: Array, **options: Any) -> Any:
    """Return the DLPack capsule of a NumPy array."""
    if not dtypes.is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    return _Recoded(array.view(np.uint16), _UNSIGNED, _BRAIN_FLOAT).__dlpack__(**options)


class _Recoded:
    """An array whose capsules call one kind of 16-bit element another."""

    def __init__(self, array: Any, old: int, new: int) -> None:
        self._array, self._old, self._new, self.was_recoded = array, old, new, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        kind = (ctypes.c_uint8 * 2).from_address(_capsule_address(capsule, name) + _CODE_AT[name])
        if kind[:] == [self._old, 16]:
            kind[0], self.was_recoded = self._new, True
        return capsule
