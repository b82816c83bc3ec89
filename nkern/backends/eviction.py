"""Keeps the disk cache within its bound, by removing the kernels that have gone unused for longest.

A write does not list the folder. It appends one byte for each block to a tally, whose length gives every process the
cache's size. A sweep lists the folder and sets the tally right. No lock is taken, since cluster file systems may have
none: a race only miscounts until the next sweep, or removes a kernel early, which is then compiled again.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from nkern.infer.errors import SetupError

# In MiB.
DEFAULT_BOUND = 128

_BLOCK = 4096
_TALLY = "tally-1"
# A sweep comes with each such part of the bound that is written, and leaves at least one part free.
_PARTS = 8
# No write takes this many seconds, so its process has died.
_ABANDONED = 3600

_KINDS = {
    "kernel": re.compile(r"[0-9a-f]{40}\.bin"),
    "partial": re.compile(r"tmp[a-z0-9_]{8}\.partial"),
    "profile": re.compile(r"profile-[0-9a-f]{12}\.json"),
}


class File(NamedTuple):
    """A file that nkern wrote: when it was last used, its bytes in whole blocks, and which of `_KINDS` it is."""

    used: float
    nbytes: int
    kind: str
    path: str


def bound() -> int:
    """Return the most bytes that the cache's kernels may take."""
    text = os.environ.get("NKERN_CACHE_SIZE") or str(DEFAULT_BOUND)
    if not text.isdecimal() or len(text) > 12:
        raise SetupError(f"NKERN_CACHE_SIZE is {text!r}.", "Set it to a whole number of MiB, or to 0 to store nothing.")
    return int(text) << 20


def files(folder: Path) -> list[File]:
    """Return the files that nkern wrote, least recently used first."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            kind = next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(entry.name)), None)
            # Another rank may have just removed it.
            with contextlib.suppress(OSError):
                if kind and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    found.append(File(status.st_mtime, _blocks(status.st_size) * _BLOCK, kind, entry.path))
    return sorted(found)


def count(folder: Path, nbytes: int, limit: int) -> None:
    """Note that a kernel has been written, and sweep if that is due."""
    with contextlib.suppress(OSError):
        is_new = not (folder / _TALLY).exists()
        with open(folder / _TALLY, "ab", buffering=0, opener=_private) as tally:
            tally.write(bytes(_blocks(nbytes)))
            after = tally.tell() * _BLOCK
            before = after - _blocks(nbytes) * _BLOCK
            part = limit // _PARTS
            if is_new or after > limit or before // part != after // part:
                # Emptied first, so that what others write during the sweep is not lost.
                tally.truncate(0)
                tally.write(bytes(_sweep(folder, limit - part) // _BLOCK))


def clear(folder: Path) -> list[File]:
    """Remove every kernel and unfinished file, and return the kernels. Device profiles stay."""
    found = [file for file in files(folder) if file.kind != "profile"]
    for path in [*(Path(file.path) for file in found), folder / _TALLY]:
        path.unlink(missing_ok=True)
    return [file for file in found if file.kind == "kernel"]


def _sweep(folder: Path, target: int) -> int:
    """Remove abandoned files, and kernels until they take `target` bytes at most. Return what they take."""
    found = files(folder)
    total = sum(file.nbytes for file in found if file.kind == "kernel")
    for file in found:
        is_evicted = file.kind == "kernel" and total > target
        if is_evicted or (file.kind == "partial" and time.time() - file.used > _ABANDONED):
            with contextlib.suppress(OSError):
                os.unlink(file.path)
        if is_evicted:
            total -= file.nbytes
    return total


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
