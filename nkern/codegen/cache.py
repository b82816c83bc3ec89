"""The disk cache of machine code.

An entry is a format line, a SHA-256 of the key and the code, and the code. It is written to a temporary name and
renamed, so ranks that race each leave a whole file. Anything else is a miss, and is rebuilt. Since the cache
holds code that will be run, it is used only in a folder that no other user can write to.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

_FORMAT = b"nkern-kernel/1\n"
_MAX_ENTRY = 2**26

_log = logging.getLogger("nkern")
_warned: set[Path] = set()


def folder() -> Path | None:
    """Return this user's cache folder, or None if there is none that can be trusted."""
    root = os.environ.get("NKERN_CACHE_DIR") or platformdirs.user_cache_dir("nkern")
    path = Path(os.path.expanduser(root)) / f"kernels-{os.getuid()}"
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700)
        status = path.stat()
    except OSError:
        return None
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        return path
    if path not in _warned:
        _warned.add(path)
        _log.warning("Other users can write to %s, so kernels are not cached. Remove it or set NKERN_CACHE_DIR.", path)
    return None


def read(key: str) -> bytes | None:
    """Return the code stored under `key`, or None if it is missing or damaged."""
    entry = load(f"{key}.bin") or b""
    code = entry[len(_FORMAT) + hashlib.sha256().digest_size :]
    return code if entry == _entry(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store `code`, if the cache can be written."""
    save(f"{key}.bin", _entry(key, code))


def load(name: str) -> bytes | None:
    """Return the contents of a file in the cache, or None if it cannot be read."""
    path = folder()
    if path is None:
        return None
    try:
        with open(path / name, "rb") as file:
            return file.read(_MAX_ENTRY)
    except OSError:
        return None


def save(name: str, contents: bytes) -> bool:
    """Put a whole file in the cache, and return whether that could be done."""
    path = folder()
    if path is None:
        return False
    try:
        descriptor, partial = tempfile.mkstemp(".partial", dir=path)
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
            os.replace(partial, path / name)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError as error:
        _log.debug("Could not write %s in %s: %s", name, path, error)
        return False
    return True


def _entry(key: str, code: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + code).digest() + code
