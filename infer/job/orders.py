"""The order in which NumPy would lay out a new array's axes, which decides whether reshaping it gives a view.

Elementwise functions and conversions keep their operands' order, as NumPy's `order="K"` says. Where NumPy promises
none, it is row-major.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.job import arithmetic, view_chains
from nkern.infer.job.view_chains import Chain
from nkern.infer.job.view_steps import Transpose

_ELEMENTWISE = {*arithmetic.UNARY, *arithmetic.BINARY, "where", "clip", "isclose", "deg2rad", "rad2deg"}
_LIKE_THE_FIRST = {
    "astype",
    "asarray",
    "copy",
    "sort",
    "nan_to_num",
    "full_like",
    "zeros_like",
    "ones_like",
    "empty_like",
}


def of_result(name: str, operands: Sequence[Chain], shape: Shape) -> Chain | None:
    """Return the chain with no steps of a call's result, unless that is row-major."""
    if len(shape) < 2 or 0 in shape or not any(x.form for x in operands):
        return None
    # Two elements along each axis are enough to show the order.
    arrays = [replace(x, shape=tuple(min(extent, 2) for extent in x.shape)).stand_in() for x in operands]
    if name in _ELEMENTWISE and all(_broadcasts(x.shape, shape) for x in operands):
        strides = np.nditer([*arrays, None]).operands[-1].strides
    elif name in _LIKE_THE_FIRST:
        strides = np.empty_like(arrays[0]).strides
    else:
        return None
    if len(strides) != len(shape):
        return None
    outermost_first = Transpose(tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis])))
    dense = view_chains.whole(outermost_first.shape_after(shape))
    chain = view_chains.extended(dense, (Transpose(outermost_first.inverse),))
    return chain.as_base() if chain and chain.form else None


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
