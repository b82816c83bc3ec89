"""The loop that merges several arrays into one, element by element and in the order given."""

from dataclasses import dataclass
from typing import Any

from nkern.codegen.cpu import scalar_ops
from nkern.codegen.cpu.emitter import Emitter, Variable
from nkern.codegen.cpu.target import Target
from nkern.codegen.cpu.vectors import Vec
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

SIGNATURE = "ppiii"


@dataclass(frozen=True)
class Merge:
    """Determines `merge(out, sources, count, nbytes, divisor)`, where `sources` holds `count` addresses.

    `out` may be one of them. Half types are merged in float32 and rounded once. Integers wrap, and their quotient is
    truncated.
    """

    op: str
    dtype: DType
    divides: bool

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        out, sources, count, nbytes, divisor = e.arguments
        dtype = self.dtype

        def merge(at: Vec, lanes: int, mask: Vec | None) -> None:
            offset = at * dtype.itemsize
            total = Variable((sources.follow(0) + offset).load(dtype, lanes, mask))
            with e.range(1, count) as index:
                piece = (sources.follow(index) + offset).load(dtype, lanes, mask)
                total.value = scalar_ops.apply(e, self.op, [total.value, piece])
            (out + offset).store(_divided(total.value, divisor) if self.divides else total.value, dtype, mask)

        e.sweep(0, nbytes // dtype.itemsize, e.lanes(dtype), 4, merge)
        return e.finish()


def _divided(total: Vec, divisor: Vec) -> Vec:
    if total.dtype.kind == "f":
        return total / divisor.to(total.dtype)
    # The divisor need not fit a narrow type. float64 divides those exactly enough to truncate, and has vectors.
    wide = total.dtype if total.dtype.itemsize == 8 else dtypes.float64
    a, b = total.to(wide), divisor.to(wide)
    return (a / b if wide.kind == "f" else a // b).to(total.dtype)
