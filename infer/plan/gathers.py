"""Finds the large operands that a job's ops gather without having been asked to."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.job.graph import Value
from nkern.infer.sbp import B
from nkern.infer.spec import TensorSpec
from nkern.infer.traffic import LARGE


class Gather(NamedTuple):
    """The call and line that need an operand, its layout before, and the most bytes of it that a rank then holds."""

    op: str
    line: str
    operand: TensorSpec
    nbytes: int


def large_gathers(values: Sequence[Value]) -> tuple[Gather, ...]:
    """Return them in order. A boxing that ends a call was asked for, but not one that the call goes on to use."""
    used = {x for value in values if value.config.op != "box" for x in value.inputs if x.call is value.call}
    return tuple(
        Gather(value.label, value.line, x.spec, _held(needed))
        for value in values
        if value.config.op != "box" or value in used
        for x, needed in zip(value.inputs, value.signature.inputs, strict=True)
        if x.spec is not needed and _gathers(x.spec, needed) and _held(needed) >= LARGE
    )


def _gathers(have: TensorSpec, need: TensorSpec) -> bool:
    entries = zip(have.sbp, need.sbp, have.placement.shape, strict=False)
    return any(old.axis is not None and new is B and ranks > 1 for old, new, ranks in entries)


def _held(spec: TensorSpec) -> int:
    return math.prod(max(b - a for a, b in itertools.pairwise(cuts)) for cuts in spec.cuts) * spec.dtype.itemsize
