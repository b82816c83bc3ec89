"""The order in which NumPy would lay out a new array's axes, which decides whether reshaping it gives a view.

Elementwise functions, conversions and joins keep their operands' order, and indexing by arrays puts their axes
outermost. The other results are row-major.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array
from nkern.infer.functions import arithmetic, subscripts, view_chains
from nkern.infer.functions.view_chains import Chain
from nkern.infer.functions.view_steps import Reshape, Slice, Transpose

_ELEMENTWISE = {*arithmetic.ELEMENTWISE, "where", "isclose"}
_LIKE_THE_FIRST = {"astype", "asarray", "copy", "sort", "roll", "nan_to_num", "cumulative_sum", "cumulative_prod"}
_LIKE_THE_FIRST |= {"cumsum", "cumprod", "diff", "full_like", "zeros_like", "ones_like", "empty_like"}


def of_result(name: str, operands: Sequence[Chain], options: Sequence[Any], shape: Shape) -> Chain | None:
    """Return the chain with no steps of a call's result, unless that is row-major."""
    if len(shape) < 2 or 0 in shape or not operands:
        return None
    if name == "index" and len(options) == 2 and any(isinstance(item, str) for item in options[0]):
        return in_order(shape, _indexed_order(operands[0], options[0], len(shape)))
    if not any(x.form for x in operands):
        return None
    if name in _ELEMENTWISE and all(_broadcasts(x.shape, shape) for x in operands):
        return _like(shape, np.nditer([*map(_small, operands), None]).operands[-1])
    if name in _LIKE_THE_FIRST:
        return _like(shape, np.empty_like(_small(operands[0])))
    if name in ("concat", "stack") and options[-1] is not None:
        join: Any = np.concatenate if name == "concat" else np.stack
        return _like(shape, join([np.empty_like(_small(x)) for x in operands], options[-1]))
    return None


def of_copy(array: Array) -> Chain | None:
    """Return the chain with no steps of a copy of an array, unless that is row-major."""
    if array.flags.c_contiguous:
        return None
    return of_result("copy", [view_chains.strided(array.shape, array.strides, array.dtype.itemsize)], (), array.shape)


def _small(x: Chain) -> Array:
    """Two elements along each axis are enough to show the order."""
    return replace(x, shape=tuple(min(extent, 2) for extent in x.shape)).stand_in()


def _indexed_order(x: Chain, template: subscripts.Template, ndim: int) -> list[int]:
    selection = subscripts.select(x.shape, template)
    sliced = view_chains.extended(x, (Slice(selection.window), Reshape(selection.shape)))
    assert sliced is not None
    strides = [abs(stride) for axis, stride in enumerate(sliced.strides) if axis not in selection.axes]
    indexed = range(selection.place, selection.place + ndim - len(strides))
    others = dict(zip((axis for axis in range(ndim) if axis not in indexed), strides, strict=True))
    return [*indexed, *sorted(others, key=lambda axis: -others[axis])]


def _like(shape: Shape, small: Array) -> Chain | None:
    if small.ndim != len(shape):
        return None
    return in_order(shape, sorted(range(small.ndim), key=lambda axis: -small.strides[axis]))


def in_order(shape: Shape, outermost_first: Sequence[int]) -> Chain | None:
    """Return the chain with no steps of a tensor whose axes lie in this order, unless that is row-major."""
    order = Transpose(tuple(outermost_first))
    chain = view_chains.extended(view_chains.whole(order.shape_after(shape)), (Transpose(order.inverse),))
    return chain.as_base() if chain and chain.form else None


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
