"""Reductions and products. Over a split axis they exchange only partial results, and only when those are needed."""

from typing import Any

from nkern.infer.arguments import Axes
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import einsum as summation
from nkern.infer.functions import reductions, scans, statistics
from nkern.runtime import view_functions
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor


def sum(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the sum, accurate at any length. Integers and bools accumulate in 64 bits unless `dtype` is given."""
    return call("sum", reductions.accumulate, (x,), "sum", axis, dtype, keepdims)


def prod(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the product. Integers and bools accumulate in 64 bits unless `dtype` is given."""
    return call("prod", reductions.accumulate, (x,), "prod", axis, dtype, keepdims)


def max(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum, or NaN if any element is."""
    return call("max", reductions.extreme, (x,), "max", axis, keepdims)


def min(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the minimum, or NaN if any element is."""
    return call("min", reductions.extreme, (x,), "min", axis, keepdims)


def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether some element is true."""
    return call("any", reductions.truth, (x,), "max", axis, keepdims)


def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element is true."""
    return call("all", reductions.truth, (x,), "min", axis, keepdims)


def mean(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean."""
    return call("mean", reductions.mean, (x,), axis, keepdims, dtype)


def either(correction: float, ddof: float) -> float:
    """Return the one that was given of the standard's name and NumPy's."""
    given = [x for x in (correction, ddof) if not isinstance(x, int | float) or x]
    if given[1:]:
        raise ArgumentError("correction= and ddof= name the same thing.", "Pass only one.")
    return given[0] if given else 0.0


def var(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, correction: float = 0.0, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the variance, dividing by the count less `correction`, which NumPy calls `ddof`."""
    return call("var", reductions.variance, (x,), axis, either(correction, ddof), keepdims, False, dtype)


def std(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, correction: float = 0.0, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the standard deviation, the square root of `var`."""
    return call("std", reductions.variance, (x,), axis, either(correction, ddof), keepdims, True, dtype)


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of the maximum, or of NaN, along an axis or in the flattened tensor."""
    return call("argmax", reductions.position, (x,), "max", axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of the minimum, or of NaN, along an axis or in the flattened tensor."""
    return call("argmin", reductions.position, (x,), "min", axis, keepdims)


def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return how many elements are true."""
    return call("count_nonzero", statistics.count_nonzero, (x,), axis, keepdims)


def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Return the running sum along an axis, which a vector need not name. With `include_initial`, it begins with 0."""
    return call("cumulative_sum", scans.cumulative, (x,), "sum", axis, dtype, include_initial)


def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Return the running product, as `cumulative_sum` does the sum."""
    return call("cumulative_prod", scans.cumulative, (x,), "prod", axis, dtype, include_initial)


def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Return the sum of products that subscripts such as "ij,jk->ik" describe.

    With `optimize=False` the operands are multiplied from left to right, and otherwise in an order that is cheap.
    """
    result = call("einsum", summation.einsum, operands, subscripts, optimize is not False)
    return view_functions.einsum(result, operands[0], subscripts) if len(operands) == 1 else result


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Return the dot products along an axis."""
    return call("vecdot", reductions.vecdot, (x1, x2), axis)


def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Tensor:
    """Return the product summed over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    return call("tensordot", reductions.tensordot, (x1, x2), axes)
