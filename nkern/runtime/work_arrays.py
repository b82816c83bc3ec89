"""Work arrays: those from `zeros` and its kin that were given no layout, and take that of what is assigned to them.

A tensor is one while it still has the spec that was noted for it. No call's key says so. The native path needs no test
for it, since an assignment that would change the layout takes a collective if it does not, and so is never native.
"""

from collections.abc import Sequence

from nkern.infer.layout.scopes import states_sbp
from nkern.infer.layout.spec import AUTOMATIC, WHOLE_UP_TO
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active


def marked(x: Tensor, sbp: object) -> Tensor:
    """Return a new tensor, having made it a work array unless it was given an SBP, by its `sbp` or by a scope."""
    if (sbp is None and not states_sbp.get()) or sbp == AUTOMATIC:
        x._provisional = x.spec
    return x


def is_work_array(x: object) -> bool:
    """Return whether `x` would take the layout of what is assigned to it."""
    if not isinstance(x, Tensor):
        return False
    trace = active.get()
    return x._is_work_array if trace is None else trace.is_work_array(x)


def marked_if(x: Tensor, is_work: bool) -> Tensor:
    """Return a tensor that stands for another, as a loop's carry does, having made it a work array if that is one."""
    if is_work:
        x._provisional = x.spec
    return x


def leader(operands: Sequence[object]) -> Tensor | None:
    """Return the operand of an update whose layout the first operand may take, if that is a work array."""
    x = operands[0]
    split = [each for each in operands[1:] if type(each) is Tensor and each.spec.is_split and each.spec.size]
    if not split or type(x) is not Tensor:
        return None
    largest = max(split, key=lambda each: each.spec.size)
    # The program takes what is this small to be on every rank.
    if largest.spec.is_automatic and x.size <= WHOLE_UP_TO:
        return None
    # A split is given up only for a stated one, and not for that of a single row.
    is_better = largest.ndim >= x.ndim and not largest.spec.is_automatic
    if (x.spec.is_split and not is_better) or largest.placement is not x.placement:
        return None
    return largest if is_work_array(x) else None


def note_adopted(x: Tensor, leader: Tensor) -> None:
    """Keep it a work array if it has only had a row. `b[0] = u[0]` splits the other axis than `b[1:] = u[1:]` does."""
    trace = active.get()
    x = x if trace is None else trace.stand_in(x)
    if leader.ndim < x.ndim:
        x._provisional = x.spec
