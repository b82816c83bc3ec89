"""The files of a checkpoint: each is one rank's pieces of the tensors, with their checksums."""

import collections
import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nkern.arrays import memory
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import FormatError
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.io import safetensors_header
from nkern.io.checkpoint_index import Index, Piece, TensorEntry, file_name
from nkern.io.files import NEW_FILE, opened, write_at
from nkern.io.reading import CHECKED_BYTES, CHECKSUM_DIGITS, InputFile, StoredArray, checksum, damaged
from nkern.io.safetensors_header import FORMAT_BYTES, ArrayType, Header
from nkern.io.writing import shard_bytes
from nkern.runtime.tensor import Tensor

# For each tensor, the part that each of its writers writes.
Writers = dict[str, dict[int, Region]]


def share_out(tensors: Mapping[str, Tensor]) -> Writers:
    """Give each distinct shard to the one of its holders that has least to write so far."""
    loads = collections.Counter[int]()
    holders_of = functools.cache(_holders)
    writers: Writers = {name: {} for name in tensors}
    for name, x in tensors.items():
        for region, holders in holders_of(x.spec).items():
            if size := math.prod(_extents(region)):
                rank = min(holders, key=loads.__getitem__)
                writers[name][rank] = region
                loads[rank] += size * x.dtype.itemsize
    return writers


def _holders(spec: TensorSpec) -> dict[Region, list[int]]:
    holders = collections.defaultdict(list)
    for rank, position in zip(spec.placement.ranks, np.ndindex(*spec.placement.shape), strict=True):
        holders[spec.region(position)].append(rank)
    return holders


def tensor_entry(x: Tensor, regions: Mapping[int, Region], token: str) -> TensorEntry:
    """Return what the index says of a tensor."""
    pieces = [Piece(file=file_name(token, rank), region=region) for rank, region in regions.items()]
    return TensorEntry(shape=x.shape, dtype=x.dtype.name, pieces=pieces)


def write_shards(path: str, tensors: Mapping[str, Tensor], regions: Mapping[str, Region]) -> str:
    """Write this rank's shards of the tensors that `regions` names. Return the checksum of the file's header."""
    types = {name: _as_real(_extents(region), tensors[name].dtype) for name, region in regions.items()}
    # The header holds the checksums, so it is written last. Placeholders of their length give its own.
    checksums = {name: "0" * CHECKSUM_DIGITS * len(_block_starts(*types[name])) for name in types}
    offset = len(safetensors_header.encoded(types, checksums, FORMAT_BYTES))
    with opened(path, NEW_FILE) as descriptor:
        for name in safetensors_header.in_file_order(types):
            data = shard_bytes(tensors[name])
            checksums[name] = "".join(checksum(data[at : at + CHECKED_BYTES]) for at in _block_starts(*types[name]))
            write_at(descriptor, offset, data)
            offset += len(data)
            # It may be a copy, which should be gone before the next is made.
            del data
        header = safetensors_header.encoded(types, checksums, FORMAT_BYTES)
        write_at(descriptor, 0, header)
        os.fsync(descriptor)
    return checksum(header)


def _block_starts(shape: Shape, dtype: DType) -> range:
    return range(0, math.prod(shape) * dtype.itemsize, CHECKED_BYTES)


def _extents(region: Sequence[tuple[int, int]]) -> Shape:
    return tuple(stop - start for start, stop in region)


def _as_real(shape: Shape, dtype: DType) -> ArrayType:
    """Safetensors has no complex128, so a complex number is stored as a last axis of two."""
    return ((*shape, 2), dtypes.part(dtype)) if dtypes.is_complex(dtype) else (shape, dtype)


class ShardReader:
    """Reads blocks of a checkpoint's tensors, from only the files that have some of them."""

    def __init__(self, folder: str, index: Index) -> None:
        self._folder = folder
        self._index = index
        self._headers: dict[str, Header] = {}

    def type_of(self, name: str) -> ArrayType:
        """Return a tensor's shape and dtype."""
        entry = self._index["tensors"][name]
        return tuple(entry["shape"]), dtypes.as_dtype(entry["dtype"])

    def origin(self, name: str) -> str:
        """Return what tells a tensor from those of any other checkpoint."""
        return f"{self._index['checksum']} {name}"

    def read(self, name: str, starts: Shape, shape: Shape) -> Array:
        """Return a block of a tensor."""
        _, dtype = self.type_of(name)
        out = memory.empty(shape, dtype)
        filled = 0
        for piece in self._index["tensors"][name]["pieces"]:
            bounds = zip(piece["region"], starts, shape, strict=True)
            overlap = [(max(low, start), min(high, start + extent)) for (low, high), start, extent in bounds]
            if any(low >= high for low, high in overlap):
                continue
            in_out = [low - start for (low, _), start in zip(overlap, starts, strict=True)]
            in_piece = [low - start for (low, _), (start, _) in zip(overlap, piece["region"], strict=True)]
            part = memory.block(out, in_out, _extents(overlap))
            self._stored(name, piece, dtype).read(in_piece, part)
            filled += part.size
        if filled != out.size:
            raise FormatError(f"{self._folder}: the pieces of {name!r} do not make up the whole.")
        return out

    def _stored(self, name: str, piece: Piece, dtype: DType) -> StoredArray:
        header = self._header(piece["file"])
        stored = header.stored(name)
        shape = _extents(piece["region"])
        if (stored.shape, stored.dtype) != _as_real(shape, dtype):
            raise FormatError(f"{header.file.path} has {name!r} in another shape or dtype than the index says.")
        return replace(stored, shape=shape, dtype=dtype, checksums=header.metadata[name])

    def _header(self, name: str) -> Header:
        if name not in self._headers:
            expected = self._index["files"][name]
            file = InputFile(os.path.join(self._folder, name))
            data = safetensors_header.header_bytes(file, FORMAT_BYTES)
            if checksum(data) != expected:
                raise damaged(file.path, "its header")
            self._headers[name] = safetensors_header.parsed(file, data)
        return self._headers[name]
