"""A reduction's running state. Its order depends on the length and the vector width alone, never on threads."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nkern.backends.cpu.emitter import Emitter, Mask, kept
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

_PLAIN: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": Vec.at_least,
    "min": Vec.at_most,
}


@dataclass(frozen=True)
class Reducer:
    """One reduction of one dtype.

    A float32 sum is carried in float64, and a float64 sum with the error of each addition beside it, so neither
    drifts at any length. A maximum is NaN if any element is.
    """

    kind: str
    dtype: DType

    def start(self, emitter: Emitter, lanes: int) -> list[Vec]:
        """Return the state of an empty reduction."""
        first = emitter.constant(0 if self.kind == "sum" else dtypes.identity(self.kind, self.dtype), self.dtype, lanes)
        if self.dtype.kind != "f" or self.kind != "sum":
            return [first]
        return [first.to(dtypes.float64)] * (1 if self.dtype == dtypes.float32 else 2)

    def fold(self, state: Sequence[Vec], x: Vec, mask: Mask) -> list[Vec]:
        """Return the state once it has taken in `x`, which may be several times as wide."""
        part = self.folded(kept(mask, x, dtypes.identity(self.kind, self.dtype)), state[0].lanes).to(state[0].dtype)
        total = self.combine(state[0], part)
        if len(state) == 1:
            return [total]
        # Knuth's two-sum: what `total` lost of each addend, exactly.
        taken = total - state[0]
        return [total, state[1] + ((state[0] - (total - taken)) + (part - taken))]

    def finish(self, state: Sequence[Vec], lanes: int) -> Vec:
        """Return the result, combining lanes until `lanes` are left."""
        result = state[0]
        if len(state) > 1:
            result = select(abs(result) < math.inf, result + state[1], result)
        return self.folded(result, lanes).to(self.dtype)

    def combine(self, a: Vec, b: Vec) -> Vec:
        result = _PLAIN[self.kind](a, b)
        return select(b.differs(b), b, result) if self._skips_nan else result

    def folded(self, x: Vec, lanes: int) -> Vec:
        """Reduce a vector to fewer lanes."""
        result = x.folded(_PLAIN[self.kind], lanes)
        if x.lanes == lanes or not self._skips_nan:
            return result
        # One comparison finds NaN in either of two vectors.
        return select(x.differs(x).folded(operator.or_, lanes), math.nan, result)

    @property
    def _skips_nan(self) -> bool:
        """The processor's maximum is one instruction, but ignores NaN in its second operand."""
        return self.dtype.kind == "f" and self.kind in ("max", "min")
