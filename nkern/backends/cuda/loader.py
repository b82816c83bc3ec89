"""Finds the cubin for a description: in this process, on disk, or by compiling it."""

import functools
import json
from typing import NamedTuple

from nkern.backends import cache
from nkern.backends.cuda import driver
from nkern.backends.cuda.bodies import ENTRY, Code

_TOOLS = ("numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")


class Compiled(NamedTuple):
    """A kernel's PTX, its cubin, and the bytes of registers that it spills."""

    ptx: str
    cubin: bytes
    spills: int


def compiled(code: Code, architecture: tuple[int, int]) -> Compiled:
    """Return a kernel for a compute capability. In the cache it is a line of JSON, and then the cubin."""

    def build() -> bytes:
        from nkern.backends.cuda import compiler

        ptx, cubin, spills = compiler.build(code, architecture)
        return json.dumps([ptx, spills]).encode() + b"\n" + cubin

    key = f"{code!r} {architecture} {cache.toolchain('cuda', _TOOLS)}"
    header, _, cubin = cache.built(key, build).partition(b"\n")
    ptx, spills = json.loads(header)
    return Compiled(ptx, cubin, spills)


@functools.cache
def spills(code: Code, architecture: tuple[int, int]) -> bool:
    """Return whether a kernel has too few registers."""
    return compiled(code, architecture).spills > 0


@functools.cache
def load(code: Code) -> int:
    """Return a kernel's function on this process's GPU, which never changes."""
    return driver.load(compiled(code, driver.own_architecture()).cubin, ENTRY)
