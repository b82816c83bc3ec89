"""Splits this namespace's large new arrays without being asked."""

from collections.abc import Sequence
from typing import Any, cast

from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.scopes import current_scope, states_sbp
from nkern.infer.layout.spec import AUTOMATIC, SPLIT_FROM
from nkern.runtime.callers import are_parts_of_a_whole
from nkern.runtime.tensor import Tensor


def default_sbp() -> SBPLike | None:
    """Return the `sbp=` with which to make a new array."""
    if states_sbp.get() or current_scope().placement.size == 1:
        return None
    return cast(SBPLike, AUTOMATIC)


def split_if_large(x: Any, operands: Sequence[object] = ()) -> Any:
    """Return a new array, or each in a tuple or list, as it would be if it had been made with `default_sbp`."""
    if type(x) in (tuple, list):
        return type(x)(map(split_if_large, x))
    if not isinstance(x, Tensor) or x.size < SPLIT_FROM or x.spec.is_split or x.spec.pending or x._base is not x:
        return x
    if x.placement.size == 1 or states_sbp.get() or x._chain.form or are_parts_of_a_whole(operands):
        return x
    return x.to(sbp=AUTOMATIC)
