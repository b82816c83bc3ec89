"""Takes a rank's part of an array that every rank is taken to hold."""

import numpy as np

from nkern.arrays import checksums, memory
from nkern.arrays.devices import HOST, AnyArray
from nkern.arrays.transfers import copied
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import fingerprints


def own_part(array: AnyArray, spec: TensorSpec, rank: int, borrows: bool = False) -> tuple[AnyArray | None, int]:
    """Return a rank's shard of a new tensor, and its fingerprint. If it `borrows`, the shard is a read-only view."""
    shard = spec.shard(rank)
    if shard is None:
        return None, 0
    device = spec.placement.device
    word = None
    if spec.placement.size > 1:
        if not spec.is_broadcast:
            word = fingerprints.sampled_word(array)
        if word is None and isinstance(array, np.ndarray) and array.ndim and device == HOST and not borrows:
            copy, checksum = checksums.copy_with_checksum(array, shard.offsets, shard.shape, spec.dtype)
            return copy, fingerprints.of_new(spec, (checksum,))
        word = word or fingerprints.array_word(array)
    part = memory.block(array, shard.offsets, shard.shape)
    held = memory.read_only(part) if borrows else copied(part, device, spec.dtype)
    return held, fingerprints.of_own() if word is None else fingerprints.of_new(spec, word)
