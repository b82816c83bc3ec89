"""Takes a rank's part of an array that every rank is taken to hold."""

from typing import Any

import numpy as np

from nkern.codegen import checksums, memory
from nkern.codegen.cuda.arrays import copied
from nkern.infer.dtypes import Array
from nkern.infer.spec import TensorSpec
from nkern.runtime import fingerprints


def own_part(array: Any, spec: TensorSpec, rank: int, borrows: bool = False) -> tuple[Array | None, int]:
    """Return a rank's shard of a new tensor, and its fingerprint."""
    if (shard := spec.shard(rank)) is None:
        return None, 0
    is_compared, device = spec.placement.size > 1, spec.placement.device
    is_on_host = isinstance(array, np.ndarray) and device == "cpu"
    if is_compared and is_on_host and not borrows and not fingerprints.is_mapped(array):
        held, checksum = checksums.copy_with_checksum(array, shard.offsets, shard.shape, spec.dtype)
        return held, fingerprints.of_new(spec, (checksum,))
    part = memory.block(array, shard.offsets, shard.shape)
    held = memory.read_only(part) if borrows else copied(part, device, spec.dtype)
    return held, fingerprints.of_new(spec, fingerprints.array_word(array)) if is_compared else fingerprints.of_own()
