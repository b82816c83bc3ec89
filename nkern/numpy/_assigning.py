"""The functions that write into their first argument. NumPy writes into its own arrays."""

from typing import Any

import numpy as np

import nkern as nk
from nkern.infer.arguments import as_axis
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.numpy._declaring import native, planned
from nkern.numpy._operands import ArrayLike, operand
from nkern.numpy._selecting import cycled, within
from nkern.numpy._writing import check_cast
from nkern.runtime.tensor import Tensor


@native
def copyto(dst: Any, src: ArrayLike, casting: str = "same_kind", where: Any = True) -> Any:
    if not isinstance(dst, Tensor):
        return NotImplemented
    is_weak = type(src) in (bool, int, float, complex, Number)
    src = src if is_weak else operand(src)
    check_cast(nk.result_type(dst, src) if is_weak else src.dtype, dst.dtype, casting)
    if where is not True:
        src = nk.where(where, src if is_weak else src.astype(dst.dtype, copy=False), dst)
    dst[...] = src
    return None


@planned
def _positions(indices: Value, extent: int, mode: str) -> Value:
    return within(indices.reshape(-1), extent, mode)


@native
def put(a: Any, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> Any:
    if not isinstance(a, Tensor):
        return NotImplemented
    positions = _positions(ind, a.size, mode)
    values = operand(v)
    if values.size and positions.size:
        a.flat[positions] = cycled(values, positions.size)
    return None


@native
def put_along_axis(arr: Any, indices: ArrayLike, values: ArrayLike, axis: int | None) -> Any:
    if not isinstance(arr, Tensor):
        return NotImplemented
    if axis is None:
        arr.flat[indices] = values
        return None
    if indices.ndim != arr.ndim:
        raise ShapeError(f"the indices have {indices.ndim} axes, and the array has {arr.ndim}.")
    key = list(np.indices(arr.shape, sparse=True))
    key[as_axis(axis, arr.ndim)] = indices
    arr[tuple(key)] = values
    return None


def _mask_for(a: Tensor, mask: ArrayLike) -> Any:
    mask = operand(mask)
    if mask.size != a.size:
        raise ShapeError(f"the mask has {mask.size} elements, and the array has {a.size}.")
    return mask.reshape(a.shape).astype(bool, copy=False)


@native
def putmask(a: Any, /, mask: ArrayLike, values: ArrayLike) -> Any:
    if not isinstance(a, Tensor):
        return NotImplemented
    values = operand(values).astype(a.dtype, copy=False)
    if values.size:
        spread = values if values.shape in (a.shape, ()) else cycled(values, a.size).reshape(a.shape)
        a[...] = nk.where(_mask_for(a, mask), spread, a)
    return None


@native
def place(arr: Any, mask: ArrayLike, vals: ArrayLike) -> Any:
    if not isinstance(arr, Tensor):
        return NotImplemented
    mask = _mask_for(arr, mask)
    values = operand(vals).astype(arr.dtype, copy=False)
    if not values.size and nk.any(mask):
        raise ArgumentError("there are no values to place.")
    if values.size:
        turn = (nk.cumsum(mask) - 1) % values.size
        arr[...] = nk.where(mask, nk.take(values, turn).reshape(arr.shape), arr)
    return None


@native
def fill_diagonal(a: Any, val: ArrayLike, wrap: bool = False) -> Any:
    if not isinstance(a, Tensor):
        return NotImplemented
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError(f"shape {a.shape} has no main diagonal.")
    values = operand(val).astype(a.dtype, copy=False)
    if not values.size or not a.size:
        return None
    if wrap and a.ndim == 2:
        key = np.unravel_index(np.arange(0, a.size, a.shape[1] + 1), a.shape)
    else:
        key = (np.arange(min(a.shape)),) * a.ndim
    a[key] = cycled(values, key[0].size) if values.ndim else values
    return None
