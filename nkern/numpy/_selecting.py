"""Reading elements by position or by condition."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_axis, as_shape
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError
from nkern.infer.functions import arithmetic, indexing
from nkern.infer.functions.shapes import broadcast_to, flattened_if_none
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives import elementwise
from nkern.numpy._declaring import native, planned, pure, unconditional
from nkern.numpy._layouts import split_if_large
from nkern.numpy._operands import ArrayLike, operand, shape_of, tensor
from nkern.numpy._writing import in_order, into, is_fortran


@native
def where(condition: ArrayLike, x: ArrayLike = None, y: ArrayLike = None, /) -> Any:
    if x is None or y is None:
        return nonzero(condition) if x is y else NotImplemented
    return nk.where(condition, x, y)


@pure
def nonzero(a: ArrayLike) -> Any:
    return nk.nonzero(a)


@pure
def flatnonzero(a: ArrayLike) -> Any:
    return nk.flatnonzero(a)


@pure
def argwhere(a: ArrayLike) -> Any:
    return in_order(nk.argwhere(a).copy(), "F")


def within(index: Value, extent: int, mode: str, wrap: bool = True) -> Value:
    """Return positions along an axis. One outside it raises, wraps around or is clipped, as `mode` says."""
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "raise", "wrap" or "clip".')
    if index.dtype == dtypes.bool_ or not index.size:
        index = index.astype(dtypes.int64)
    if mode != "raise" and index.dtype in dtypes.INTEGERS and extent:
        index = index.astype(dtypes.int64)
        return index % extent if mode == "wrap" else arithmetic.clip(index, 0, extent - 1)
    return indexing.positions(index, extent, wrap)


@planned
def _take(x: Value, indices: Value, axis: int | None, mode: str) -> Value:
    x, axis = flattened_if_none(x, axis)
    return indexing.slices_at(x, within(indices, x.shape[axis], mode), axis)


@pure
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    if mode == "raise":
        return into(out, nk.take(a, indices, axis=axis))
    return into(out, _take(a, indices, axis, mode))


@pure
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Any:
    return nk.take_along_axis(arr, indices, axis=axis)


@planned
def _choose(index: Value, choices: Sequence[Value], mode: str) -> Value:
    index = within(index, len(choices), mode, wrap=False)
    result = choices[0]
    for at, choice in enumerate(choices):
        result = elementwise.where(index == at, choice, result)
    return result


@pure
def choose(a: ArrayLike, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    dtype = _common_dtype(choices)
    return into(out, _choose(a, [operand(x).astype(dtype, copy=False) for x in choices], mode))


def _common_dtype(choices: Any) -> Any:
    return nk.result_type(*(x if isinstance(x, int | float | complex | Number) else operand(x) for x in choices))


@pure
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError("it needs at least one condition, and a choice for each.")
    result = operand(default).astype(_common_dtype([*choicelist, default]))
    for condition, choice in reversed(list(zip(map(operand, condlist), choicelist, strict=True))):
        if condition.dtype != dtypes.bool_:
            raise ArgumentTypeError(f"a condition is {condition.dtype}.", "Pass bools.")
        result = nk.where(condition, choice, result)
    return result


@pure
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Any = None) -> Any:
    x = tensor(a).reshape(-1) if axis is None else tensor(a)
    axis = as_axis(axis or 0, x.ndim)
    mask = operand(condition).astype(bool)
    if mask.ndim != 1:
        raise ShapeError(f"the condition has shape {mask.shape}.", "Pass a vector.")
    if mask.size == x.shape[axis]:
        return into(out, x[(*[slice(None)] * axis, mask)])
    return into(out, nk.take(x, mask.nonzero()[0], axis=axis))


@pure
def extract(condition: ArrayLike, arr: ArrayLike) -> Any:
    return compress(operand(condition).reshape(-1), arr)


@pure
def unravel_index(indices: ArrayLike, shape: ShapeLike, order: str = "C") -> Any:
    if is_fortran(order):
        return nk.unravel_index(indices, as_shape(shape)[::-1])[::-1]
    return nk.unravel_index(indices, shape)


@planned
def _ravel_multi_index(indices: Sequence[Value], dims: Sequence[int], modes: Sequence[str]) -> Value:
    flat = elementwise.as_value(0, dtypes.int64, indices[0])
    for index, extent, mode in zip(indices, dims, modes, strict=True):
        flat = flat * extent + within(index, extent, mode, wrap=False)
    return flat


@pure
def ravel_multi_index(multi_index: Any, dims: ShapeLike, mode: Any = "raise", order: str = "C") -> Any:
    extents = as_shape(dims)
    modes = [mode] * len(extents) if isinstance(mode, str) else list(mode)
    if not len(multi_index) == len(extents) == len(modes):
        raise ArgumentError(f"it needs an index, and a mode, for each of the {len(extents)} axes.")
    direction = -1 if is_fortran(order) else 1
    return _ravel_multi_index(list(multi_index)[::direction], extents[::direction], modes[::direction])


@planned
def cycled(values: Value, count: int) -> Value:
    """Return so many of the elements of `values`, which start again when they run out."""
    flat = values.reshape(-1)
    if flat.size in (1, count):
        return broadcast_to(flat, count)
    return indexing.slices_at(flat, flat.graph.iota((count,), 0, flat.placement) % flat.size, 0)


@pure
def diag(v: ArrayLike, k: int = 0) -> Any:
    return split_if_large(nk.diag(v, k))


@pure
def diagflat(v: ArrayLike, k: int = 0) -> Any:
    return diag(nk.reshape(v, -1), k)


@native
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return nk.diagonal(a, offset, axis1, axis2)


@pure
def tril(m: ArrayLike, k: int = 0) -> Any:
    return nk.tril(m, k=k)


@pure
def triu(m: ArrayLike, k: int = 0) -> Any:
    return nk.triu(m, k=k)


def _of_shape(theirs: Any, arr: ArrayLike, *options: int) -> tuple[Any, ...]:
    """Return the indices that one of NumPy's functions finds from an array's shape."""
    return tuple(map(nk.asarray, theirs(np.broadcast_to(0, shape_of(arr)), *options)))


@native
def diag_indices_from(arr: ArrayLike) -> Any:
    return _of_shape(np.diag_indices_from, arr)


@native
def tril_indices_from(arr: ArrayLike, k: int = 0) -> Any:
    return _of_shape(np.tril_indices_from, arr, k)


@native
def triu_indices_from(arr: ArrayLike, k: int = 0) -> Any:
    return _of_shape(np.triu_indices_from, arr, k)


@unconditional
def mask_indices(n: int, mask_func: Any, k: int = 0) -> Any:
    return tuple(map(nk.asarray, np.mask_indices(n, getattr(mask_func, "theirs", mask_func), k)))
