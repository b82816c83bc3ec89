"""Makes an array whole again, if it was split without being asked and a loop turns out to index it row by row.

Each new position in a split array takes a plan and a collective, which soon cost more than one gather. All the ranks
make those calls, and so count alike.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any

from nkern.infer.errors import Error
from nkern.infer.functions import relayout, subscripts
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import WHOLE_UP_TO
from nkern.runtime import dispatch, fingerprints, gather_warnings, tape, views
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active

# One expression of a stencil has fewer positions than this, even in a loop over a lattice's directions.
_POSITIONS = 48
# Gathering so many bytes takes about as long as one position does.
_BYTES_PER_POSITION = 2**20
# A larger array might not fit on every rank.
_MOST_BYTES = 2**30
_FIX = "It was split for its size, but a loop indexes it. Use whole-array ops, or make it in nk.scope(sbp=nk.B)."

_serials = itertools.count()


def note_read(x: Tensor, template: subscripts.Template, arrays: Sequence[Any]) -> None:
    """Count a read, unless it is of a view that every rank has at hand, which one may be reading alone."""
    if x._is_out_of_date or not x.spec.is_broadcast:
        note_index(x, template, arrays)


def note_index(x: Tensor, template: subscripts.Template, arrays: Sequence[Any]) -> None:
    """Count the key with which a tensor is about to be read or assigned."""
    trace = active.get()
    if tape.sessions or x._spent or (trace is not None and trace.is_repeating):
        return
    x = views.own(x)
    base = x._base
    nbytes = base.size * base.dtype.itemsize
    if base.spec.is_automatic and nbytes <= _MOST_BYTES and _is_small(x, template, arrays):
        by_place = base._positions = getattr(base, "_positions", None) or {}
        seen = by_place.setdefault(_expression(*fingerprints.user_place()), set())
        seen.add((x._chain.steps, _position(template, arrays)))
        if len(seen) > _POSITIONS + nbytes // _BYTES_PER_POSITION:
            by_place.clear()
            _gather(base)


@functools.lru_cache(maxsize=1024)
def _expression(code: CodeType | str, offset: int) -> Hashable:
    """Return an instruction's span in the source. Its offset moves whenever a rank's Python specialises it."""
    if isinstance(code, str):
        return code
    return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None))


def _is_small(x: Tensor, template: subscripts.Template, arrays: Sequence[Any]) -> bool:
    try:
        before, after = subscripts.select(x.shape, template).around
    except Error:
        # The call itself raises it.
        return False
    return math.prod(before + after) * max((each.size for each in arrays), default=1) <= WHOLE_UP_TO


def _position(template: subscripts.Template, arrays: Sequence[Any]) -> Hashable:
    """The position that a tensor holds is not known, and is taken to be a new one."""
    if arrays and not any(each.ndim for each in arrays):
        return next(_serials)
    return _spelled(template), *(each.shape for each in arrays)


def _spelled(item: object) -> Hashable:
    if type(item) is tuple:
        return tuple(map(_spelled, item))
    return f"number {item.index}" if type(item) is Number else item


def _gather(base: Tensor) -> None:
    gather_warnings.warn_of_whole("indexing", base.spec, _FIX)
    trace = active.get()
    if trace is None:
        # They become whole too when they are read again.
        base._expire_views()
        dispatch.update("to", relayout.moved_by_user, (base,), None, B)
    else:
        trace.relay(base, trace.value(dispatch.call("to", relayout.moved_by_user, (base,), None, B)))
