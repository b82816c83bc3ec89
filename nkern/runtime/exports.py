"""Hands a tensor's values to other libraries."""

from typing import Any, cast

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import public
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError
from nkern.infer.layout.sbp import sbp_text
from nkern.runtime.tensor import Tensor


class _ExportError(ArgumentError, BufferError):
    """DLPack asks for a BufferError."""


def as_array(x: Tensor, dtype: Any, copy: bool | None) -> Array:
    """Return what `np.asarray` and `np.array` give."""
    if copy is not False:
        array = np.asarray(x.numpy(), dtype)
        # NumPy's would be the tensor itself, so a write to it must not be lost.
        array.flags.writeable = bool(copy) or array.dtype != x.dtype or x._is_scalar
        return array
    if not x.spec.is_broadcast or x.spec.storage_dtype != x.dtype or x._is_on_gpu:
        raise ArgumentError(
            "only a broadcast tensor on the CPU can be viewed without a copy.", "Use x.numpy() or x.local()."
        )
    return np.asarray(x.local(), dtype, copy=False)


def as_capsule(x: Tensor, **options: Any) -> Any:
    """Return a DLPack capsule."""
    if not x.spec.is_broadcast or x.spec.storage_dtype != x.dtype:
        raise _ExportError(
            f"a tensor that is {sbp_text(x.sbp)} cannot be exported, since its shard would pass for the whole.",
            "Export x.local() for the shard, or x.to(sbp=nk.B) for the whole.",
        )
    # A consumer of the old protocol cannot be told that memory is read-only, so it gets a copy.
    versioned = (options.get("max_version") or (0, 0)) >= (1, 0) or options.get("copy") is False
    shard = x.local()
    # PyTorch aborts the process on a negative stride.
    shares = versioned and min(shard.strides, default=0) >= 0
    if not shares and options.get("copy") is False:
        raise _ExportError("this tensor runs backwards through its memory, so exporting it needs a copy.")
    if x._is_on_gpu:
        # CuPy cannot say that memory is read-only either.
        shard = shard if options.get("copy") is False else public(memory.copy(cast(Array, x._shard)))
        # It makes a copy of its own only for the host, and refuses to be asked for any other.
        if options.get("copy") and (options.get("dl_device") or (2,))[0] != 1:
            options["copy"] = None
        return shard.__dlpack__(**options)
    return foreign.exported(shard if shares else x.numpy(), **options)
