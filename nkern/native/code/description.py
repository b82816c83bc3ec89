"""Ties the cached machine code of this package to the source that wrote it."""

import functools
import hashlib
from dataclasses import dataclass, field
from pathlib import Path


@functools.cache
def source_digest() -> str:
    """Return a hash of this package's source. The cache itself covers only that of the back end."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@dataclass(frozen=True)
class NativeCode:
    """The base of a description. Its `repr` is its key in the cache."""

    source: str = field(default_factory=source_digest, kw_only=True)
