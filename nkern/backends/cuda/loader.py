"""Finds the cubin for a kernel: in this process, on disk, or by compiling it."""

import functools
import json

from nkern.backends import cache
from nkern.backends.cuda import compiler, driver
from nkern.backends.cuda.code import Architecture, Code, Target
from nkern.backends.cuda.compiler import Compiled, Writer

_TOOLS = ("numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
# A kernel's own text is part of its key. These are what else its code depends on.
_SOURCES = (
    "backends/cuda/compiler.py",
    "backends/cuda/entry.py",
    "backends/cuda/intrinsics/*.py",
    "infer/primitives/sampling.py",
)


def compiled(code: Code, architecture: Architecture, write: Writer | None = None, is_kept: bool = True) -> Compiled:
    """Return a kernel for a compute capability. In the cache it is a line of JSON, and then the image.

    `write` compiles a user's kernel. That `is_kept` on disk only if its code's text determines it.
    """
    if not is_kept:
        with cache.lock:
            return compiler.build(code, architecture, write)

    def build() -> bytes:
        ptx, image, registers, local_bytes = compiler.build(code, architecture, write)
        return json.dumps([ptx, registers, local_bytes]).encode() + b"\n" + image

    key = f"{code!r} {architecture} {cache.toolchain(_SOURCES, _TOOLS)}"
    header, _, image = cache.built(key, build).partition(b"\n")
    ptx, registers, local_bytes = json.loads(header)
    return Compiled(ptx, image, registers, local_bytes)


def target(architecture: Architecture, is_aligned: bool = True) -> Target:
    """Return the target that compiles a kernel to learn whether it spills."""
    return Target(architecture, is_aligned, functools.partial(_spills, architecture))


def _spills(architecture: Architecture, code: Code) -> bool:
    return local_bytes(code, architecture) > 0


@functools.cache
def local_bytes(code: Code, architecture: Architecture) -> int:
    """Return the bytes of a thread's values that do not fit in its registers."""
    return compiled(code, architecture).local_bytes


@functools.cache
def load(code: Code, shared_bytes: int = 0) -> int:
    """Return a kernel's function on this process's GPU, which never changes."""
    return driver.load(compiled(code, driver.own_architecture()).image, code.entry, shared_bytes)
