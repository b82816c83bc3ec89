"""Which large operands a job's ops gather without having been asked to, and for how long they are kept."""

from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import LARGE, SMALL, is_gather
from nkern.infer.passes.spacing import Spacing
from nkern.infer.primitives import indexed
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.reduction import Matmul


class Gather(NamedTuple):
    """The call and line that need an operand, its layout before, and the most bytes of it that a rank then holds.

    One that `is_assigned` goes into a tensor that keeps its own layout.
    """

    op: str
    line: str
    operand: TensorSpec
    nbytes: int
    is_assigned: bool = False


def large_gathers(values: Sequence[Value]) -> tuple[Gather, ...]:
    """Return them in order. A boxing that ends a call was asked for, unless that assigns, or refreshes a view."""
    used = {x for value in values if not isinstance(value.op, Box) for x in value.inputs if x.call is value.call}
    trains = any(value.phase.is_backward for value in values)
    return tuple(
        Gather(value.label, value.line, x.spec, needed.shard_bytes, value.is_assigned)
        for value in values
        if not isinstance(value.op, Box) or value in used or _is_imposed(value, value.op)
        for x, needed in zip(value.inputs, value.signature.inputs, strict=True)
        if x.spec is not needed and is_gather(x.spec, needed) and needed.shard_bytes >= LARGE
        if not (trains and _is_sharded_weight(value, x.spec, needed))
    )


def _is_imposed(value: Value, box: Box) -> bool:
    return not box.is_stated and (value.is_assigned or value.label == "view")


def _is_sharded_weight(value: Value, have: TensorSpec, need: TensorSpec) -> bool:
    """Gathering a weight so that the batch can stay split is what fully sharded training asks for."""
    entries = zip(have.sbp, need.sbp, value.sbp, strict=False)
    kept = all(result.axis is not None for old, new, result in entries if old.axis is not None and new is B)
    return kept and isinstance(value.op, Matmul | indexed.Gather | Map)


class Visits:
    """Says when a value that was gathered is gathered again, rather than kept: for another pass, unless that is near.

    So a sharded weight is whole only while a layer's forward or backward pass uses it.
    """

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values
        self._spacing = Spacing(value.op.is_heavy for value in values)
        self._last: dict[Value, int] = {}

    def is_new(self, x: Value, at: int) -> bool:
        """Note that the op at a position reads a value, and return whether what was gathered of it has been let go."""
        before = self._last.get(x, at)
        self._last[x] = at
        is_apart = self._spacing.is_far(before, at) and self._values[before].phase != self._values[at].phase
        return is_apart and x.nbytes > SMALL
