"""Indexing by masks, whose results' shapes depend on the data. The ranks first tell each other their counts."""

import math
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.errors import ShapeError
from nkern.infer.job import indexing, keys
from nkern.infer.job.arithmetic import astype
from nkern.infer.job.graph import Value
from nkern.infer.job.shapes import reshape
from nkern.runtime import dispatch, world
from nkern.runtime.tensor import Tensor


def get(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`."""
    template, arrays, mask = _taken_apart(x, key)
    found = None if mask is None else _counted(x, mask, template)
    return dispatch.call("index", keys.get, (x, *arrays), template, found)


def assign(x: Tensor, key: Any, value: Any) -> None:
    """Carry out `x[key] = value`. One number needs no counts."""
    template, arrays, mask = _taken_apart(x, key)
    value = dispatch.as_operand(value) if isinstance(value, list | tuple) and mask is not None else value
    is_counted = mask is not None and x._shard is not None and math.prod(getattr(value, "shape", ())) != 1
    found = _counted(x, mask, template) if is_counted else None
    dispatch.update("assign", keys.assign, (x, value, *arrays), template, found)


def _taken_apart(tensor: Tensor, key: Any) -> tuple[keys.Template, list[Any], Any]:
    """Return a key's template, its arrays, and its mask if it has nothing else. Other masks become positions."""
    template, arrays = keys.separate(key, dispatch.as_operand)
    masks = [x for x in arrays if x.dtype == dtypes.bool_]
    # A NumPy mask gives a shape that a trace, or a rank outside the placement, can know without any counts.
    if not masks or (len(arrays) == 1 and (isinstance(masks[0], Tensor) or _all_can_count(tensor))):
        return template, arrays, masks[0] if masks else None
    spread = [
        [x] if x.dtype != dtypes.bool_ else np.nonzero(x) if isinstance(x, np.ndarray) else nonzero(x) for x in arrays
    ]
    return template, [x for each in spread for x in each], None


def _all_can_count(x: Tensor) -> bool:
    return not dispatch.is_tracing() and x.placement.size == world.world_size()


def _counted(x: Tensor, mask: Any, template: keys.Template) -> tuple[int, ...] | None:
    return None if dispatch.is_tracing() else read_counts("index", keys.counted, (x, mask), template)


def read_counts(name: str, function: Any, operands: tuple[Any, ...], *static: Any) -> tuple[int, ...]:
    """Return what `indexing.counts` gives, for a call that cannot be traced."""
    if dispatch.is_tracing():
        error = keys.shape_from_data("this")
        error.locate(name)
        raise error
    return tuple(dispatch.call(name, function, operands, *static).numpy().tolist())


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """Return the positions of the true elements, along each axis."""
    return dispatch.call_many("nonzero", _nonzero, (x,), read_counts("nonzero", _count_nonzero, (x,)))


def _truth(x: Value) -> Value:
    if not x.ndim:
        raise ShapeError("a 0-d tensor has no positions.", "Reshape it to one axis.")
    return reshape(astype(x, dtypes.bool_), -1)


def _count_nonzero(x: Value) -> Value:
    return indexing.counts(mask := _truth(x), mask, 0)


def _nonzero(x: Value, found: tuple[int, ...]) -> tuple[Value, ...]:
    return indexing.unravelled(indexing.true_positions(_truth(x), found), x.shape)
