"""A checksum of an array's elements, by which ranks find out that they were given different ones."""

from collections.abc import Iterator

import numpy as np
import xxhash

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray
from nkern.arrays.transfers import to_host
from nkern.infer.dtypes import Array, DType

# A block of this many bytes stays in the cache from its copy to its checksum.
_BLOCK = 2**20


def checksum(array: AnyArray) -> int:
    """Return 63 bits that depend on the elements in row-major order, and not on where or how they lie in memory."""
    array = array if isinstance(array, np.ndarray) else to_host(array)
    if array.flags.c_contiguous and array.dtype.kind != "V":
        return xxhash.xxh3_64_intdigest(array.data) >> 1
    state = xxhash.xxh3_64()
    for block in _blocks(array):
        state.update(_bytes_of(block))
    return state.intdigest() >> 1


def copy_with_checksum(
    array: Array, starts: tuple[int, ...], shape: tuple[int, ...], dtype: DType
) -> tuple[Array, int]:
    """Return a copy of one block of an array, and the checksum of the whole, having read it from memory once."""
    part = memory.block(array, starts, shape)
    if array.nbytes <= _BLOCK or not array.flags.c_contiguous or array[0].nbytes > _BLOCK:
        return memory.copy(part, dtype), checksum(array)
    result = memory.empty(shape, dtype)
    state = xxhash.xxh3_64()
    whole = _bytes_of(array)
    row_bytes = array[0].nbytes
    rows = _BLOCK // row_bytes
    with np.errstate(all="ignore"):
        for first in range(0, len(array), rows):
            own = slice(max(first - starts[0], 0), max(first + rows - starts[0], 0))
            np.copyto(result[own], part[own], "unsafe")
            state.update(whole[first * row_bytes : (first + rows) * row_bytes])
    return result, state.intdigest() >> 1


def _blocks(array: Array) -> Iterator[Array]:
    """Yield parts of an array in row-major order, each small enough to be copied."""
    if array.nbytes <= _BLOCK:
        yield array
    elif array[0].nbytes > _BLOCK:
        for row in array:
            yield from _blocks(row)
    else:
        rows = _BLOCK // array[0].nbytes
        for first in range(0, len(array), rows):
            yield array[first : first + rows]


def _bytes_of(array: Array) -> memoryview:
    """The buffer protocol has no format for bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
