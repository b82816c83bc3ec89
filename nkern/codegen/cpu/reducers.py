"""A reduction's running state. Its order depends on the length and the vector width alone, never on threads."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nkern.codegen.cpu.emitter import Emitter, kept
from nkern.codegen.ir.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

KINDS = ("sum", "prod", "max", "min")


@dataclass(frozen=True)
class Reducer:
    """One reduction of one dtype.

    A float32 sum is carried in float64, and a float64 sum with the error of each addition beside it, so neither
    drifts at any length. A float maximum ignores NaN, which makes it one instruction, and notes NaN separately.
    """

    kind: str
    dtype: DType

    def start(self, emitter: Emitter, lanes: int) -> list[Vec]:
        """Return the state of an empty reduction."""
        first = emitter.constant(0 if self.kind == "sum" else dtypes.identity(self.kind, self.dtype), self.dtype, lanes)
        if self.dtype.kind != "f" or self.kind == "prod":
            return [first]
        if self.kind != "sum":
            return [first, first.bits.constant(0)]
        return [first.to(dtypes.float64)] * (1 if self.dtype == dtypes.float32 else 2)

    def fold(self, state: Sequence[Vec], x: Vec, mask: Vec | None) -> list[Vec]:
        """Return the state once it has taken in `x`, which may be several times as wide."""
        lanes, combine = state[0].lanes, self._combine()
        x = kept(mask, x, dtypes.identity(self.kind, self.dtype))
        part = x.folded(combine, lanes).to(state[0].dtype)
        total = combine(state[0], part)
        if len(state) == 1:
            return [total]
        if self.kind != "sum":
            is_nan = -x.differs(x).to(np.dtype(f"i{x.dtype.itemsize}"))
            return [total, state[1] | is_nan.folded(operator.or_, lanes)]
        # Knuth's two-sum: what `total` lost of each addend, exactly.
        taken = total - state[0]
        return [total, state[1] + ((state[0] - (total - taken)) + (part - taken))]

    def finish(self, state: Sequence[Vec], lanes: int) -> Vec:
        """Return the result, combining lanes until `lanes` are left."""
        result = state[0]
        if len(state) > 1 and self.kind == "sum":
            result = select(abs(result) < math.inf, result + state[1], result)
        result = result.folded(self._combine(), lanes).to(self.dtype)
        if len(state) > 1 and self.kind != "sum":
            return select(state[1].differs(0).folded(operator.or_, lanes), math.nan, result)
        return result

    def _combine(self) -> Callable[[Vec, Vec], Vec]:
        plain: dict[str, Callable[[Vec, Vec], Vec]] = {"sum": operator.add, "prod": operator.mul}
        return plain.get(self.kind) or (Vec.at_least if self.kind == "max" else Vec.at_most)
