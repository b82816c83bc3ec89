"""Cuts an elementwise result where its readers want it, so that only its operands' edges move, and only once.

The terms of a stencil are slices whose cuts differ by a row or two. Each op has to choose cuts before it knows what
reads it, and would otherwise move edges at every step. Likewise a rank computes only its own part of a broadcast
matmul that is read split.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir.factors import Factors
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Factored
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import is_recut, layout_of
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.movement import Concat
from nkern.infer.primitives.reduction import Matmul

# A cut moves for its operands' sake only by this share of the axis, or by a few positions. Beyond that, moving one
# result is cheaper than moving each operand.
_SHARE = 1 / 32
_FEW = 4


def recut_signatures(values: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, OpSignature]:
    """Return the signatures that change."""
    if not any(map(_reads_other_cuts, values)):
        return {}
    wanted: dict[Value, dict[object, TensorSpec]] = defaultdict(dict)
    for value in outputs:
        wanted[value][None] = value.spec
    changed = {}
    for value in reversed(values):
        signature = value.signature
        needed, *others = wanted.pop(value, {}).values() or [value.spec]
        if needed is not value.spec and not others and is_recut(value.spec, needed) and _gains(value, needed):
            changed[value] = signature = _cut_as(value, needed)
        for x, spec in zip(value.inputs, signature.inputs, strict=True):
            wanted[x][layout_of(spec)] = spec
        # Its operands are still made whole, since the pattern of attention may read them in its place.
        if isinstance(value.op, Matmul) and not others and _is_sliced(value, needed):
            changed[value] = _split_as(value, needed)
    return changed


def _reads_other_cuts(value: Value) -> bool:
    """Return whether an op needs an operand in a layout that the operand's own op might give instead."""
    for x, needed in zip(value.inputs, value.signature.inputs, strict=True):
        if needed is not x.spec and (is_recut(x.spec, needed) or (isinstance(x.op, Matmul) and _is_sliced(x, needed))):
            return True
    return False


def _is_sliced(value: Value, needed: TensorSpec) -> bool:
    """Return whether a layout only splits whole axes of a value, along mesh axes on which it is all broadcast."""
    spec = value.spec
    if needed.placement is not spec.placement or needed.sbp == spec.sbp:
        return False
    for m, (old, new) in enumerate(zip(spec.sbp, needed.sbp, strict=True)):
        is_broadcast = all(x.sbp[m] is B for x in (value, *value.inputs))
        if old is not new and (not is_broadcast or new.axis is None or spec.splitters(new.axis)):
            return False
    return all(needed.cuts[axis] == spec.cuts[axis] for axis in range(spec.ndim) if spec.splitters(axis))


def _split_as(value: Value, needed: TensorSpec) -> OpSignature:
    factors = _factors(value)
    inputs = []
    for spec, axes in zip(value.signature.inputs, factors.inputs, strict=True):
        sbp, cuts = list(spec.sbp), list(spec.cuts)
        for m, entry in enumerate(needed.sbp):
            if entry is not value.sbp[m] and entry.axis is not None and factors.output[entry.axis] in axes:
                axis = axes.index(factors.output[entry.axis])
                sbp[m] = S(axis)
                cuts[axis] = needed.cuts[entry.axis]
        inputs.append(replace(spec, sbp=tuple(sbp), cuts=tuple(cuts)))
    return OpSignature(tuple(inputs), replace(value.spec, sbp=needed.sbp, cuts=needed.cuts))


def _factors(value: Value) -> Factors:
    assert isinstance(value.op, Factored)
    return value.op.form(value.signature.inputs, value.output).factors


def _gains(value: Value, needed: TensorSpec) -> bool:
    if not isinstance(value.op, Map):
        return isinstance(value.op, Concat)
    pairs = zip(value.spec.cuts, needed.cuts, strict=True)
    return all(abs(a - b) <= max(old[-1] * _SHARE, _FEW) for old, new in pairs for a, b in zip(old, new, strict=True))


def _cut_as(value: Value, needed: TensorSpec) -> OpSignature:
    factors = _factors(value)
    cuts = {axis.factor: bounds for axis, bounds in zip(factors.output, needed.cuts, strict=True) if axis}
    inputs = []
    for spec, axes in zip(value.signature.inputs, factors.inputs, strict=True):
        own = [axis.cuts(cuts[axis.factor], n) if axis else None for axis, n in zip(axes, spec.shape, strict=True)]
        inputs.append(spec.cut_at(own))
    return OpSignature(tuple(inputs), replace(value.spec, cuts=needed.cuts))
