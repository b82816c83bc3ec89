"""Results whose shapes depend on the data. The ranks first tell each other their counts."""

import json
from collections.abc import Callable
from typing import Any

from nkern.comm.errors import ranks_text
from nkern.comm.mailbox import Mailbox
from nkern.infer.errors import PlacementError, user_line
from nkern.infer.functions import keys, sets
from nkern.runtime import dispatch, world
from nkern.runtime.tensor_data import Tensor


def read_counts(name: str, function: Any, operands: tuple[Any, ...], *static: Any) -> tuple[int, ...]:
    """Return what `indexing.counts` gives, for a call that cannot be traced."""
    if dispatch.is_tracing():
        error = keys.shape_from_data("this")
        error.locate(name)
        raise error
    counts = dispatch.call(name, function, operands, *static)
    return tuple(told_to_all(name, counts, counts.tolist))


def told_to_all(name: str, x: Tensor, read: Callable[[], Any]) -> Any:
    """Return what the ranks that hold `x` read. Other ranks that run the same line are told, but not waited for."""
    placement = x.placement
    if placement.size == world.world_size():
        return read()
    mailbox = Mailbox(f"{name} at {user_line()} on {ranks_text(placement.ranks)}", min(placement.ranks))
    if world.rank() not in placement:
        if (text := mailbox.read()) is None:
            raise PlacementError(f"{name} failed on {placement}, so there is no tensor.")
        return json.loads(text)
    text = None
    try:
        text = json.dumps(found := read())
    finally:
        if world.rank() == mailbox.author:
            mailbox.post([rank for rank in range(world.world_size()) if rank not in placement], text)
    return found


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """Return the positions of the true elements, along each axis."""
    return dispatch.call_many("nonzero", sets.true_positions, (x,), read_counts("nonzero", sets.count_true, (x,)))
