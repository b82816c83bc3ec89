"""Functions that give the same values another placement or SBP."""

import contextvars
from dataclasses import replace

from nkern.infer.dtypes import DTypeLike
from nkern.infer.functions.marks import gives_arrays, may_share
from nkern.infer.functions.registry import function
from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.primitives import elementwise, shards

# It is off while `adopting` finds out what layout an assignment would leave.
restores_layouts = contextvars.ContextVar("restores_layouts", default=True)


def laid_out_as(result: Value, x: Value) -> Value:
    """Return `result` with the splits of `x`. It stays pending only where both are."""
    if not restores_layouts.get():
        return result
    resolve = [m for m, entry in enumerate(x.sbp) if entry is not result.sbp[m]]
    spec = replace(x.spec.resolved(resolve), dtype=result.dtype, boxing_disabled=result.spec.boxing_disabled)
    return shards.boxed(result, spec)


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Return `x` in another dtype, with the same splits."""
    return laid_out_as(elementwise.astype(x, dtype), x)


@may_share
def moved(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `x` on another placement or SBP."""
    return x.graph.box(x, x.spec.moved(placement, sbp))


def moved_by_user(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `moved`, with an SBP that an automatic choice of layouts will keep."""
    spec = x.spec.moved(placement, sbp)
    return x.graph.box(x, spec) if sbp is None else x.graph.add(Box(spec, is_stated=True), [x])


@gives_arrays
def left_pending(x: Value, placement: Placement | None, sbp: SBPLike | None) -> Value:
    """Return `moved_by_user` of a 0-d value that is to be pending, as no scalar is."""
    return moved_by_user(x, placement, sbp)


@function
def disable_boxing(x: Value, /, disabled: bool = True) -> Value:
    """Return `x`, marked so that an op on it, or on what is computed from it, raises rather than move data.

    Boxing is the communication that nkern inserts when an op needs an operand in another layout. An op that needs it
    raises `BoxingError`. `.to` and reading a value still move data.

    >>> x = nk.disable_boxing(nk.ones((6, 6), sbp=nk.S(0)))
    >>> (x + 1).sbp  # on several ranks, x + x.T would raise BoxingError
    (S(0),)
    """
    return x.graph.box(x, replace(x.spec, boxing_disabled=bool(disabled)))
