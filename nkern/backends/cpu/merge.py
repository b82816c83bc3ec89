"""The loop that merges several arrays into one, element by element and in the order given."""

from dataclasses import dataclass
from typing import Any

from nkern.backends.cpu.emitter import LINE, Emitter, Pointer
from nkern.backends.cpu.target import Target
from nkern.backends.llvm import scalar_ops
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.scalar import SCALAR_OPS

SIGNATURE = "ppiiii"

# Pieces come from another core or from memory, and the processor's own prefetching stops at each page.
_AHEAD = 1024


@dataclass(frozen=True)
class Merge:
    """Determines `merge(out, sources, count, nbytes, divisor, streams)`, where `sources` holds `count` addresses.

    `out` may be one of them. Half types are merged in float32 and rounded once. Integers wrap, and their quotient is
    truncated. If `streams`, the result bypasses the caches.
    """

    op: str
    dtype: DType
    divides: bool

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        out, sources, count, nbytes, divisor, streams = e.arguments
        dtype, size = self.dtype, self.dtype.itemsize

        def merged(at: Vec, lanes: int, mask: Vec | None) -> Vec:
            def piece(index: Vec | int) -> Vec:
                start: Pointer = sources.follow(index) + at * size
                if mask is None:
                    for line in range(0, lanes * size, LINE):
                        (start + _AHEAD + line).prefetch()
                return start.load(dtype, lanes, mask)

            total = Variable(piece(0))
            with e.range(1, count) as index:
                total.value = scalar_ops.apply(e, SCALAR_OPS[self.op], [total.value, piece(index)])
            return _divided(total.value, divisor) if self.divides else total.value

        # Whole lines of the result come between two short ends.
        lanes = e.lanes(dtype)
        wide = 2 * LINE // size
        length = nbytes // size
        head = ((-out.as_int() & (LINE - 1)) // size).at_most(length)
        tail = length - ((length - head) & (wide - 1))
        can_stream = streams.differs(0) & (out.as_int() & (size - 1)).equals(0)
        with e.range(head, tail, wide) as at:
            total = merged(at, wide, None)
            with e.when(can_stream):
                (out + at * size).stream(total, dtype)
            with e.when(~can_stream):
                (out + at * size).store(total, dtype)
        with e.range(0, 2) as end:
            first = select(end.equals(0), 0, tail)
            last = select(end.equals(0), head, length)
            with e.range(first, last, lanes) as at:
                mask = e.first(last - at, lanes)
                (out + at * size).store(merged(at, lanes, mask), dtype, mask)
        return e.finish()


def _divided(total: Vec, divisor: Vec) -> Vec:
    if total.dtype.kind == "f":
        return total / divisor.to(total.dtype)
    # The divisor need not fit a narrow type. float64 divides those exactly enough to truncate, and has vectors.
    wide = total.dtype if total.dtype.itemsize == 8 else dtypes.float64
    a, b = total.to(wide), divisor.to(wide)
    return (a / b if wide.kind == "f" else a // b).to(total.dtype)
