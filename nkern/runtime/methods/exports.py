"""Hands a tensor's values to other libraries."""

from typing import Any

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import HOST, CupyArray, DeviceArray
from nkern.infer.dtypes import Array, DTypeLike
from nkern.infer.errors import ArgumentError
from nkern.infer.layout.sbp import sbp_text
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime.tensor_data import Tensor


class _ExportError(ArgumentError, BufferError):
    """DLPack asks for a BufferError."""


def as_array(x: Tensor, dtype: DTypeLike | None, copy: bool | None) -> Array:
    """Return what `np.asarray` and `np.array` give."""
    if copy is not False:
        array = np.asarray(x.numpy(), dtype)
        # NumPy's would be the tensor itself, so a write to it must not be lost.
        array.flags.writeable = bool(copy) or array.dtype != x.spec.dtype or x._is_scalar
        return array
    if not _is_whole(x.spec) or x.spec.placement.device != HOST:
        raise ArgumentError(
            "only a broadcast tensor on the CPU can be viewed without a copy.", "Use x.numpy() or x.local()."
        )
    return np.asarray(x.local(), dtype, copy=False)


def as_capsule(x: Tensor, **options: Any) -> object:
    """Return a DLPack capsule."""
    if not _is_whole(x.spec):
        raise _ExportError(
            f"a tensor that is {sbp_text(x.spec.sbp)} cannot be exported, since its shard would pass for the whole.",
            "Export x.local() for the shard, or x.to(sbp=nk.B) for the whole.",
        )
    must_share = options.get("copy") is False
    shard = x.local()
    # PyTorch aborts the process on a negative stride.
    runs_forwards = min(shard.strides, default=0) >= 0
    if must_share and not runs_forwards:
        raise _ExportError("this tensor runs backwards through its memory, so exporting it needs a copy.")

    if isinstance(x._shard, DeviceArray):
        # CuPy cannot say that memory is read-only.
        exported: CupyArray = shard if must_share else memory.copy(x._shard).exported()
        # It makes a copy of its own only for the host, and refuses to be asked for any other.
        wanted = options.get("dl_device")
        if options.get("copy") and not (wanted and wanted[0] == foreign.DLPACK_HOST):
            options["copy"] = None
        return exported.__dlpack__(**options)

    # Nor can a consumer of the old protocol be told so, and it gets a copy too.
    is_versioned = (options.get("max_version") or (0, 0)) >= (1, 0)
    shares = runs_forwards and (is_versioned or must_share)
    return foreign.exported(shard if shares else x.numpy(), **options)


def _is_whole(spec: TensorSpec) -> bool:
    return spec.is_broadcast and spec.storage_dtype == spec.dtype
