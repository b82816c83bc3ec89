"""Finds the machine code for a description: in this process, on disk, or by compiling it."""

import functools
import hashlib
import importlib.metadata
import itertools
import logging
import math
import os
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from nkern.codegen import cache
from nkern.codegen.cpu.target import Target
from nkern.infer.ops.scalar import SCALAR_OPS

ENTRY = "entry"

_log = logging.getLogger("nkern")
_names = itertools.count()
_lock = threading.RLock()
_compiled_at = -math.inf
# A fork waits for a compile to finish, so that the child inherits no lock of LLVM's or Numba's.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Description(Protocol):
    """A frozen dataclass that determines one function. Its `repr` is its key in the cache."""

    def emit(self, target: Target) -> Any:
        """Return an `llvmlite.ir.Module` that defines `ENTRY`."""

    def __hash__(self) -> int: ...


class Code:
    """A loaded function. Its memory is freed with this object."""

    def __init__(self, image: bytes) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(ENTRY)
        self._library = builder.link(_linker(), f"nkern{next(_names)}")
        self.address: int = self._library[ENTRY]


@functools.lru_cache(maxsize=2048)
def load(description: Description, target: Target) -> Code:
    """Return the function that `description` determines."""
    global _compiled_at
    key = hashlib.sha256(f"{description!r} {target!r} {_versions()}".encode()).hexdigest()[:40]
    with _lock:
        image = cache.read(key)
        if image is None:
            start, _compiled_at = time.monotonic(), math.inf
            try:
                from nkern.codegen.cpu.compiler import compile_module

                image = compile_module(description.emit(target), target)
            finally:
                _compiled_at = time.monotonic()
            _log.debug("Compiled %s in %.2f s", type(description).__name__, _compiled_at - start)
            cache.write(key, image)
        return Code(image)


def seconds_since_compiling() -> float:
    """Return how long ago this process last compiled, which is zero while it does."""
    return max(time.monotonic() - _compiled_at, 0)


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@functools.cache
def _versions() -> str:
    """Name everything that can change the code: the compilers, and the generator's own source."""
    digest = hashlib.sha256(repr(SCALAR_OPS).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return f"{importlib.metadata.version('numba')} {llvmlite.__version__} {digest.hexdigest()}"
