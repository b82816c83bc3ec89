"""The files of a checkpoint: each is one rank's pieces of the tensors, with their checksums."""

import collections
import functools
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import FormatError
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.io import headers
from nkern.io.index import Index, file_name
from nkern.io.reading import CHECKED_BYTES, Source, checksum, damaged
from nkern.io.writing import opened, put, shard_bytes
from nkern.runtime.tensor import Tensor

# For each tensor, the part that each of its writers writes.
Writers = dict[str, dict[int, Region]]


def share_out(tensors: Mapping[str, Tensor]) -> Writers:
    """Give each distinct shard to the one of its holders that has least to write so far."""
    loads, holders_of = collections.Counter[int](), functools.cache(_holders)
    writers: Writers = {name: {} for name in tensors}
    for name, x in tensors.items():
        for region, holders in holders_of(x.spec).items():
            if size := math.prod(stop - start for start, stop in region):
                rank = min(holders, key=loads.__getitem__)
                writers[name][rank] = region
                loads[rank] += size * x.dtype.itemsize
    return writers


def _holders(spec: TensorSpec) -> dict[Region, list[int]]:
    holders = collections.defaultdict(list)
    for rank, position in zip(spec.placement.ranks, np.ndindex(*spec.placement.shape), strict=True):
        holders[spec.region(position)].append(rank)
    return holders


def entry(x: Tensor, regions: Mapping[int, Region], token: str) -> dict[str, Any]:
    """Return what the index says of a tensor."""
    pieces = [{"file": file_name(token, rank), "region": region} for rank, region in regions.items()]
    return {"shape": x.shape, "dtype": x.dtype.name, "pieces": pieces}


def write_pieces(path: str, tensors: Mapping[str, Tensor], regions: Mapping[str, Region]) -> str:
    """Write this rank's shards of the tensors that `regions` names. Return the checksum of the file's header."""
    kinds = {name: _as_real(_extents(region), tensors[name].dtype) for name, region in regions.items()}
    blocks = {name: -(-math.prod(shape) * dtype.itemsize // CHECKED_BYTES) for name, (shape, dtype) in kinds.items()}
    # The header holds the checksums, so it is written last, but its length is known.
    sums = {name: "0" * 8 * count for name, count in blocks.items()}
    offset = len(headers.encoded(kinds, sums, headers.FORMAT_BYTES))
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        for name in headers.in_file_order(kinds):
            data = shard_bytes(tensors[name])
            sums[name] = "".join(checksum(data[at : at + CHECKED_BYTES]) for at in range(0, len(data), CHECKED_BYTES))
            put(descriptor, offset, data)
            offset += len(data)
            del data
        put(descriptor, 0, header := headers.encoded(kinds, sums, headers.FORMAT_BYTES))
        os.fsync(descriptor)
    return checksum(header)


def _extents(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)


def _as_real(shape: Shape, dtype: DType) -> tuple[Shape, DType]:
    """Safetensors has no complex128, so a complex number is stored as a last axis of two."""
    return ((*shape, 2), dtypes.part(dtype)) if dtypes.is_complex(dtype) else (shape, dtype)


class Pieces:
    """Reads blocks of a checkpoint's tensors, from only the files that have some of them."""

    def __init__(self, folder: str, index: Index) -> None:
        self._folder, self._index = folder, index
        self._headers: dict[str, headers.Header] = {}

    def kind(self, name: str) -> tuple[Shape, DType]:
        """Return a tensor's shape and dtype."""
        described = self._index["tensors"][name]
        return tuple(described["shape"]), dtypes.as_dtype(described["dtype"])

    def origin(self, name: str) -> str:
        """Return what tells a tensor from those of any other checkpoint."""
        return f"{self._index['checksum']} {name}"

    def read(self, name: str, starts: Shape, shape: Shape) -> Array:
        """Return a block of a tensor."""
        out, filled = memory.empty(shape, self.kind(name)[1]), 0
        for piece in self._index["tensors"][name]["pieces"]:
            region = piece["region"]
            bounds = zip(region, starts, shape, strict=True)
            common = tuple((max(low, start), min(high, start + extent)) for (low, high), start, extent in bounds)
            if any(low >= high for low, high in common):
                continue
            header = self._header(piece["file"])
            stored = header.stored(name)
            if (stored.shape, stored.dtype) != _as_real(_extents(region), out.dtype):
                raise FormatError(f"{header.source.path} has {name!r} in another shape or dtype than the index says.")
            stored = replace(stored, shape=_extents(region), dtype=out.dtype, checksums=header.metadata[name])
            inside = [low - start for (low, _), start in zip(common, starts, strict=True)]
            part = memory.block(out, inside, _extents(common))
            stored.read([low - start for (low, _), (start, _) in zip(common, region, strict=True)], part)
            filled += part.size
        if filled != out.size:
            raise FormatError(f"{self._folder}: the pieces of {name!r} do not make up the whole.")
        return out

    def _header(self, file: str) -> headers.Header:
        if file not in self._headers:
            expected, source = self._index["files"][file], Source(os.path.join(self._folder, file))
            if checksum(data := headers.header_bytes(source, headers.FORMAT_BYTES)) != expected:
                raise damaged(source.path, "its header")
            self._headers[file] = headers.parsed(source, data)
        return self._headers[file]
