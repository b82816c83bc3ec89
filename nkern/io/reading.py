"""Reads a block of an array that lies in a file, with little memory beside the block's own.

Nothing is mapped, since a mapped file that shrinks or fails ends the process with SIGBUS.
"""

import contextlib
import errno
import math
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nkern.comm.transports.patterns import bytes_of
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import FormatError
from nkern.infer.ir.views import row_major
from nkern.io.errors import TruncatedError, as_ours, file_error

# The bytes that one checksum covers. It is part of the checkpoint format.
CHECKED_BYTES = 2**20
CHECKSUM_DIGITS = 8
# The most that passes through a buffer at once, and the gap that is quicker to read than to skip.
_BUFFER_BYTES = 2**19
_GAP_BYTES = 2**15

# Fills an array of bytes from an offset.
Fetch = Callable[[int, Array], None]


class InputFile:
    """A regular file. It is open only while it is read, since a checkpoint can have thousands.

    Attributes:
        version: tells this file from another of the same name, and from itself once changed.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with self._naming():
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise file_error(errno.EISDIR, path)
        if not stat.S_ISREG(status.st_mode):
            raise file_error(errno.ESPIPE, path, "it is not a regular file", "Copy its contents to one.")
        self.size = status.st_size
        self.version = _version(status)

    def require(self, size: int) -> None:
        """Refuse a file that has fewer bytes than this."""
        if self.size < size:
            cause = f"{self.path} is truncated: it has {self.size} bytes, and needs at least {size}."
            raise TruncatedError(cause, "Copy or save it again.")

    def read(self, offset: int, size: int) -> bytes:
        """Return some bytes, or as many as there are."""
        data = np.empty(max(min(size, self.size - offset), 0), np.uint8)
        with self.opened() as fetch:
            fetch(offset, data)
        return data.tobytes()

    def wrong_kind(self, expected: str) -> FormatError:
        """Return the error for a file of another kind, saying which if that is plain."""
        start = self.read(0, 64)
        hints = {
            b"PK\x03\x04": "It is a zip archive, as .npz and PyTorch's files are.",
            b"\x93NUMPY": "Read it with nk.load_npy.",
            b"version https://git-lfs": "It is a pointer to the real file. Fetch that with git lfs pull.",
        }
        fix = next((hint for magic, hint in hints.items() if start.startswith(magic)), "")
        return FormatError(f"{self.path} is not {expected}: it begins with {start[:16]!r}.", fix)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Fetch]:
        """Give what reads the file. At the end, make sure that it is still as it was first found."""
        with self._naming(), open(self.path, "rb", buffering=0) as file:

            def fetch(offset: int, data: Array) -> None:
                done = 0
                while done < len(data):
                    count = os.preadv(file.fileno(), [data[done:].data], offset + done)
                    if not count:
                        raise TruncatedError(f"{self.path} was truncated while it was being read.")
                    done += count

            yield fetch
            if _version(os.fstat(file.fileno())) != self.version:
                raise file_error(errno.ESTALE, self.path, "it changed while it was being read", "Load it again.")

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise as_ours(error, self.path) from None


def _version(status: os.stat_result) -> str:
    return f"inode {status.st_ino} of {status.st_size} bytes, written at {status.st_mtime_ns}"


@dataclass(frozen=True)
class StoredArray:
    """A row-major array in a file.

    Attributes:
        dtype: as it is stored, in either byte order.
        checksums: if it has them, the CRC-32 of each `CHECKED_BYTES` of it, as eight hexadecimal digits.
    """

    file: InputFile
    offset: int
    shape: Shape
    dtype: DType
    name: str = ""
    checksums: str | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the elements."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, starts: Sequence[int], out: Array) -> None:
        """Fill `out`, of any strides and dtype, with the block that begins at `starts`."""
        if not out.size:
            return
        strides = row_major(self.shape, self.dtype)
        offset = self.offset + offset_of(starts, strides)
        with self.file.opened() as fetch, np.errstate(all="ignore"):
            checked = fetch if self.checksums is None else _checked(self, self.checksums, fetch)
            _fill(checked, offset, strides, self.dtype, out)


def offset_of(index: Sequence[int], strides: Sequence[int]) -> int:
    """Return the bytes from an array's start to an index of its leading axes."""
    return sum(at * stride for at, stride in zip(index, strides, strict=False))


def checksum(data: Array | bytes) -> str:
    """Return the CRC-32 of some bytes, as eight hexadecimal digits."""
    return f"{zlib.crc32(data if isinstance(data, bytes) else data.data):08x}"


def _fill(fetch: Fetch, offset: int, strides: Shape, dtype: DType, out: Array) -> None:
    """Read a block: straight into `out` if it lies as that does, or else in parts that fit a buffer."""
    span = offset_of([extent - 1 for extent in out.shape], strides) + dtype.itemsize
    # Kernels take a bool for 0 or 1, but a file may hold any byte there.
    dtype = dtypes.uint8 if dtype == dtypes.bool_ else dtype
    if span == out.nbytes and out.dtype == dtype and out.flags.c_contiguous:
        fetch(offset, bytes_of(out))
        return
    axis = next((axis for axis, extent in enumerate(out.shape) if extent > 1), None)
    is_sparse = axis is not None and out.shape[axis] * strides[axis] - span > _GAP_BYTES
    if axis is None or (span <= _BUFFER_BYTES and not is_sparse):
        buffer = np.empty(span, np.uint8)
        fetch(offset, buffer)
        np.copyto(out, np.ndarray(out.shape, dtype, buffer, 0, strides), "unsafe")
        return
    step = 1 if is_sparse else max(_BUFFER_BYTES // strides[axis], 1)
    leading = (slice(None),) * axis
    for at in range(0, out.shape[axis], step):
        _fill(fetch, offset + at * strides[axis], strides, dtype, out[*leading, at : at + step])


def _checked(stored: StoredArray, checksums: str, fetch: Fetch) -> Fetch:
    """Return what fetches by whole checked blocks. Reads move forwards, so keeping the last block reads each once."""
    kept: dict[int, Array] = {}

    def read_block(number: int, block: Array) -> Array:
        start = stored.offset + number * CHECKED_BYTES
        fetch(start, block)
        if checksum(block) != checksums[CHECKSUM_DIGITS * number : CHECKSUM_DIGITS * (number + 1)]:
            raise damaged(stored.file.path, f"{stored.name!r}, in bytes {start} to {start + len(block)},")
        return block

    def fetch_checked(offset: int, data: Array) -> None:
        first = offset - stored.offset
        last = first + len(data) - 1
        for number in range(first // CHECKED_BYTES, last // CHECKED_BYTES + 1):
            start = number * CHECKED_BYTES
            size = min(CHECKED_BYTES, stored.nbytes - start)
            wanted = data[max(start - first, 0) : start + size - first]
            if len(wanted) == size:
                read_block(number, wanted)
                continue
            if number not in kept:
                kept.clear()
                kept[number] = read_block(number, np.empty(size, np.uint8))
            wanted[:] = kept[number][max(first - start, 0) :][: len(wanted)]

    return fetch_checked


def damaged(path: str, part: str) -> FormatError:
    """Return the error for a part of a file that fails its checksum."""
    return FormatError(f"{path} is damaged: {part} fails its checksum.", "Restore it from a copy.", "damaged")
