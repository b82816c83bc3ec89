"""Cuts an elementwise result where its readers want it, so that only its operands' edges move, and only once.

The terms of a stencil are slices whose cuts differ by a row or two. Each op has to choose cuts before it knows what
reads it, and would otherwise move edges at every step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.job.graph import Value
from nkern.infer.ops import find_op
from nkern.infer.signature import OpSignature
from nkern.infer.spec import TensorSpec
from nkern.infer.traffic import is_recut

# A cut moves for its operands' sake only by this share of the axis, or by a few positions. Beyond that, moving one
# result is cheaper than moving each operand.
_SHARE, _FEW = 1 / 32, 4


def recut_signatures(values: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, OpSignature]:
    """Return the signatures that change."""
    wanted: dict[Value, dict[object, TensorSpec]] = defaultdict(dict)
    for value in outputs:
        wanted[value][None] = value.spec
    changed = {}
    for value in reversed(values):
        signature, (needed, *others) = value.signature, wanted[value].values() or [value.spec]
        if needed is not value.spec and not others and is_recut(value.spec, needed) and _gains(value, needed):
            changed[value] = signature = _cut_as(value, needed)
        for x, spec in zip(value.inputs, signature.inputs, strict=True):
            wanted[x][spec.placement, spec.sbp, spec.cuts] = spec
    return changed


def _gains(value: Value, needed: TensorSpec) -> bool:
    if value.config.op != "map":
        return value.config.op == "concat"
    pairs = zip(value.spec.cuts, needed.cuts, strict=True)
    return all(abs(a - b) <= max(old[-1] * _SHARE, _FEW) for old, new in pairs for a, b in zip(old, new, strict=True))


def _cut_as(value: Value, needed: TensorSpec) -> OpSignature:
    form = find_op(value.config.op).form
    assert form is not None
    factors = form(value.config, value.signature.inputs).factors
    cuts = {axis.factor: bounds for axis, bounds in zip(factors.output, needed.cuts, strict=True) if axis}
    inputs = (
        spec.cut_at(
            [axis.cuts(cuts[axis.factor], n) if axis else None for axis, n in zip(axes, spec.shape, strict=True)]
        )
        for spec, axes in zip(value.signature.inputs, factors.inputs, strict=True)
    )
    return OpSignature(tuple(inputs), replace(value.spec, cuts=needed.cuts))
