"""The system calls of a save, which writes under a hidden name and then renames, so that no file is left half made."""

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Iterator

from nkern.infer.dtypes import Array
from nkern.io.errors import file_error

# The flags that open a file which must not exist yet.
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_RESERVED_FROM = 2**24


def write_at(descriptor: int, offset: int, data: Array | bytes) -> None:
    """Write all of some bytes."""
    rest = memoryview(data) if isinstance(data, bytes) else data.data
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest = rest[count:]
        offset += count


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Give a file descriptor. Closing it can raise, as some file systems report a failed write only then."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def destination(path: str) -> str:
    """Return the absolute name that a save replaces. A link itself is replaced, as others may share what it leads to.

    As for any system call, a path that ends in a slash means the folder behind the link.
    """
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name) if os.path.islink(path) else os.path.realpath(path)


def hidden_beside(path: str, suffix: str) -> str:
    """Return the name under which `path` is written until it is whole."""
    folder, name = os.path.split(path)
    # A name has at most 255 bytes.
    start = os.fsdecode(os.fsencode(name)[:200])
    return os.path.join(folder, f".{start}{suffix}.partial")


def create_partial(path: str, partial: str, header: bytes = b"", size: int = 0) -> None:
    """Make the file that is to replace `path`. Refuse where writing to `path` would fail, though a rename would not."""
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if path.endswith(os.sep) or (mode is not None and stat.S_ISDIR(mode)):
        raise file_error(errno.EISDIR, path)
    if mode is not None and not stat.S_ISREG(mode):
        raise file_error(errno.ESPIPE, path, "it is not a regular file")
    if mode is not None and os.path.islink(path):
        # The file behind it is left alone, so it may be read-only.
        mode |= stat.S_IWUSR
    elif mode is not None and not os.access(path, os.W_OK):
        raise file_error(errno.EACCES, path)
    with opened(partial, NEW_FILE) as descriptor:
        if mode is not None:
            # Some file systems have no modes.
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(mode))
        write_at(descriptor, 0, header)
        os.ftruncate(descriptor, size)
        if size >= _RESERVED_FROM:
            _reserve(descriptor, size)


@contextlib.contextmanager
def removed_on_failure(partial: str) -> Iterator[None]:
    """Delete a file, if it is there, when the block raises."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _reserve(descriptor: int, size: int) -> None:
    """Writing is quicker once the blocks are there, and if they cannot be had it will say why.

    `os.posix_fallocate` would write to every block where the file system cannot reserve them.
    """
    if fallocate := getattr(ctypes.CDLL(None), "fallocate", None):
        fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
