"""Assignments after which a work array has the layout of what was assigned to it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nkern.infer.functions.relayout import restores_layouts
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec

Change = Callable[..., Value]


@functools.cache
def adopting(change: Change) -> Change:
    """Return `change`, which keeps the layout of its first operand, as a function that takes that of the others."""

    @functools.wraps(change)
    def changed(x: Value, *arguments: Any) -> Value:
        spec = _wanted(change, x, arguments)
        if spec.sbp != x.sbp and spec.is_split:
            x = x.graph.box(x, spec)
        return change(x, *arguments)

    return changed


def _wanted(change: Change, x: Value, arguments: tuple[Any, ...]) -> TensorSpec:
    """Return the layout that the ops choose for a broadcast `x`, if nothing gathers it back. They are left dead."""
    alike = [each.spec for each in arguments if isinstance(each, Value) and each.ndim == x.ndim and each.spec.is_split]
    if x.placement.size == 1 and alike:
        # No layout sends anything, so the ops have nothing to choose by.
        return x.spec.moved(sbp=alike[0].resolved().sbp)
    graph = x.graph
    settled = len(graph.settled)
    token = restores_layouts.set(False)
    try:
        result = change(graph.box(x, x.spec.moved(sbp=B)), *arguments)
    finally:
        restores_layouts.reset(token)
    graph.unsettle(settled)
    return replace(result.spec.resolved(), boxing_disabled=x.spec.boxing_disabled)
