"""Calls the compiled merge loop. Every transport uses it, so the same order of pieces gives the same bits."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from nkern.arrays import memory
from nkern.comm.transports.patterns import Reduce
from nkern.infer.dtypes import Array, DType

_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int64] * 4)


@functools.cache
def _loop(op: str, dtype: DType, divides: bool) -> tuple[Callable[..., None], int, object]:
    """Return a loop, its address, and the code that must be kept for it to stay loaded."""
    # These imports load the compiler.
    from nkern.backends.cpu import loader, merge, target

    code = loader.load(merge.Merge(op, dtype, divides), target.host_target())
    return _PROTOTYPE(code.address), code.address, code


def address(pattern: Reduce) -> int:
    """Return the address of the loop for a reduction."""
    return _loop(pattern.op, pattern.dtype, pattern.divisor > 1)[1]


def merge(pattern: Reduce, out: Array, pieces: Sequence[Array]) -> None:
    """Merge contiguous pieces into `out`, which may be one of them, and divide."""
    sources = struct.pack(f"{len(pieces)}q", *map(memory.address, pieces))
    loop, _, _ = _loop(pattern.op, pattern.dtype, pattern.divisor > 1)
    loop(memory.address(out), sources, len(pieces), out.nbytes, pattern.divisor, False)
