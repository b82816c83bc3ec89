"""The header of a safetensors file.

The safetensors library cannot serve here: it does not say where a tensor lies, it reads through a mapping, and it
writes only whole files from one process.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import DTypeError, FormatError
from nkern.io.errors import about
from nkern.io.reading import InputFile, StoredArray

METADATA = "__metadata__"
# The format's own limit. It serves for a checkpoint's files, whose headers are parsed only if their checksums fit.
FORMAT_BYTES = 100_000_000
# Room for about 100,000 tensors. Parsing takes 15 times a header's size in memory, on every rank.
_MAX_BYTES = 2**24
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}

# A tensor's shape and dtype.
ArrayType = tuple[Shape, DType]

# The header's length comes first, in so many bytes.
_LENGTH_BYTES = 8


class _Entry(TypedDict):
    dtype: str
    shape: Sequence[int]
    data_offsets: list[int]


@dataclass(frozen=True)
class Header:
    """A file's header: its bytes, and what they say."""

    file: InputFile
    data: bytes
    entries: dict[str, _Entry]
    metadata: Any

    def stored(self, name: str) -> StoredArray:
        """Return where a tensor lies. Only those that are asked for need be of a dtype that nkern has."""
        entry = self.entries[name]
        subject = f"{self.file.path}: {name!r}"
        if entry["dtype"] not in _DTYPES:
            fix = "Leave it out of names=."
            raise DTypeError(f"{subject} has dtype {entry['dtype']}, which is not supported.", fix)
        with about(subject):
            shape = as_shape(entry["shape"])
            dtype = dtypes.as_dtype(_DTYPES[entry["dtype"]])
        start, stop = entry["data_offsets"]
        stored = StoredArray(self.file, len(self.data) + start, shape, dtype, name)
        if stored.nbytes != stop - start:
            raise FormatError(f"{subject} has {stop - start} bytes, but {shape} {dtype} takes {stored.nbytes}.")
        return stored


def header_bytes(file: InputFile, limit: int = _MAX_BYTES) -> bytes:
    """Return all that comes before the tensors."""
    start = file.read(0, _LENGTH_BYTES + 1)
    size = int.from_bytes(start[:_LENGTH_BYTES], "little")
    first_character = start[_LENGTH_BYTES:]
    if first_character and (size > FORMAT_BYTES or first_character not in b"{ \t\r\n"):
        raise file.wrong_kind("a safetensors file")
    file.require(_LENGTH_BYTES + (size if first_character else len("{}")))
    if size > limit:
        raise FormatError(f"{file.path} has a header of {_excess(size, limit)}.", "Split it into several files.")
    return file.read(0, _LENGTH_BYTES + size)


def _excess(size: int, limit: int) -> str:
    return f"{size} bytes, and the limit is {limit} ({limit / 2**20:.0f} MiB)"


def parsed(file: InputFile, data: bytes) -> Header:
    """Return a header, having checked that its tensors fill the rest of the file."""
    try:
        entries = json.loads(data[_LENGTH_BYTES:].decode(), object_pairs_hook=_without_repeats)
        metadata = entries.pop(METADATA, None)
        for name, entry in entries.items():
            if not _is_entry(entry):
                raise ValueError(f"{name!r} does not have a dtype, a shape and two offsets")
        end = 0
        for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in entries.items()):
            if start != end or stop < start:
                raise ValueError(f"{name!r} does not lie next to the tensor before it")
            end = stop
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"{file.path} has a header that cannot be read: {error}.") from None
    file.require(len(data) + end)
    if extra := file.size - len(data) - end:
        raise FormatError(f"{file.path} has {extra} bytes more than its header describes.", "Copy or save it again.")
    return Header(file, data, entries, metadata)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("a name is repeated")
    return found


def _is_entry(entry: object) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        return False
    lists = entry.get("shape"), entry.get("data_offsets")
    is_plain = all(isinstance(each, list) and all(type(x) is int and x >= 0 for x in each) for each in lists)
    return is_plain and len(entry["data_offsets"]) == 2


def in_file_order(types: Mapping[str, ArrayType]) -> Sequence[str]:
    """Return the names with the widest dtypes first, which leaves every tensor aligned."""
    return sorted(types, key=lambda name: -types[name][1].itemsize)


def encoded(types: Mapping[str, ArrayType], metadata: Mapping[str, str], limit: int = _MAX_BYTES) -> bytes:
    """Return the header for tensors of these shapes and dtypes, which are to follow it `in_file_order`."""
    entries: dict[str, object] = {METADATA: dict(metadata), **dict.fromkeys(types)}
    end = 0
    for name in in_file_order(types):
        shape, dtype = types[name]
        if dtype.name not in _CODES:
            raise DTypeError(f"{name!r} is {dtype}, which safetensors does not have.", "Use nk.save or nk.save_npy.")
        start = end
        end += math.prod(shape) * dtype.itemsize
        entries[name] = _Entry(dtype=_CODES[dtype.name], shape=shape, data_offsets=[start, end])
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limit:
        raise FormatError(f"the header would have {_excess(len(text), limit)}.")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
