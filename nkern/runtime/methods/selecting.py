"""Results whose shapes depend on the data. The ranks first tell each other their counts."""

import json
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from nkern.comm.errors import ranks_text
from nkern.infer.errors import PlacementError, user_line
from nkern.infer.functions import indexing, subscripts
from nkern.infer.functions.registry import Composite
from nkern.runtime import dispatch, world
from nkern.runtime.direct import indexing as direct_indexing
from nkern.runtime.methods import masked
from nkern.runtime.tensor_data import Tensor

_Plain = TypeVar("_Plain")


def read_counts(name: str, function: Composite, operands: Sequence[object], *static: object) -> tuple[int, ...]:
    """Return what `indexing.counts` gives, for a call that cannot be traced."""
    if dispatch.is_tracing():
        error = subscripts.shape_from_data("this")
        error.locate(name)
        raise error
    counts = dispatch.call(name, function, operands, *static)
    return tuple(told_to_all(name, counts, counts.tolist))


def told_to_all(name: str, x: Tensor, read: Callable[[], _Plain]) -> _Plain:
    """Return what the ranks that hold `x` read. Other ranks that run the same line are told, but not waited for."""
    placement = x.placement
    if placement.size == world.world_size():
        return read()
    from nkern.comm.mailbox import Mailbox

    mailbox = Mailbox(f"{name} at {user_line()} on {ranks_text(placement.ranks)}", min(placement.ranks))
    if world.rank() not in placement:
        text = mailbox.read()
        if text is None:
            raise PlacementError(f"{name} failed on {placement}, so there is no tensor.")
        return cast(_Plain, json.loads(text))
    text = None
    try:
        found = read()
        text = json.dumps(found)
    finally:
        if world.rank() == mailbox.author:
            mailbox.post([rank for rank in range(world.world_size()) if rank not in placement], text)
    return found


def nonzero(x: object) -> tuple[Tensor, ...]:
    """Return the positions of the true elements, along each axis."""
    if type(x) is Tensor and dispatch.is_tracing() and x.ndim:
        return masked.nonzero(x)
    found = direct_indexing.nonzero(x)
    if found is not None:
        return found
    return dispatch.call_many("nonzero", indexing.nonzero, (x,), read_counts("nonzero", indexing.count_true, (x,)))
