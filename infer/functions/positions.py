"""Makes the positions of a view's first slice run-time numbers, so that one plan serves a whole loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nkern.infer.functions.marks import may_share, takes
from nkern.infer.functions.view_steps import Slice, Step
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import S
from nkern.infer.layout.spec import WHOLE_UP_TO, TensorSpec

# A shorter axis has few positions, and a plan for one position sends less.
_LONG = 32
# A stencil's slices and boundaries lie within so many elements of an end, and are the same at every step.
_EDGE = 4
# In a window, this stands for a run-time number until the call is traced.
_MOVING = -1


def lifted(spec: TensorSpec, steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], list[int]]:
    """Return the steps from a tensor without the positions that a loop is likely to change, and those positions.

    It depends on nothing but its arguments, so the ranks agree.
    """
    if not steps or not isinstance(steps[0], Slice):
        return steps, []
    window = list(steps[0].window)
    positions = []
    for axis, (start, step, extent, _) in enumerate(window):
        length = spec.shape[axis]
        is_inside = start >= _EDGE and start + step * (extent - 1) < length - _EDGE
        # The cuts of a longer slice of a split axis depend on where it starts.
        keeps_cuts = extent == 1 or not spec.splitters(axis)
        if length > _LONG and step > 0 and extent and is_inside and keeps_cuts:
            window[axis] = (0, step, extent, _MOVING)
            positions.append(start)
    return (Slice(tuple(window)), *steps[1:]), positions


@functools.cache
def positioned(function: Callable[..., Value], count: int, steps_at: int) -> Callable[..., Value]:
    """Return a function of a base and steps as one that takes so many positions after the base, and `lifted` steps.

    `steps_at` counts from the end of its arguments.
    """

    def moved(base: Value, *arguments: Any) -> Value:
        numbers = iter(arguments[:count])
        others = list(arguments[count:])
        first, *later = others[steps_at]
        window = tuple((*entry[:3], next(numbers).index) if entry[3] == _MOVING else entry for entry in first.window)
        others[steps_at] = (Slice(window), *later)
        return function(base, *others)

    vars(moved).update(vars(function))
    weak = [at + count for at in getattr(function, "scalar_positions", ())]
    optional = [at + count for at in getattr(function, "none_positions", ())]
    return takes(scalars=(*range(1, count + 1), *weak), none=optional)(moved)


@may_share
def read(x: Value, steps: Sequence[Step]) -> Value:
    """Return what some steps lead to. One slice of a split axis is split along its first, as at a fixed position."""
    result = x
    for step in steps:
        result = step.read(result, ())
    spec = result.spec
    # What is small and was split without being asked is about to be made whole.
    if x.spec.pending or not spec.pending or not spec.shape or (spec.is_automatic and spec.size <= WHOLE_UP_TO):
        return result
    split = spec.moved(sbp=[S(0) if entry.pending else entry for entry in spec.sbp])
    return x.graph.box(result, replace(split, is_automatic=spec.is_automatic))
