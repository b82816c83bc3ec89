"""Evenly spaced values, and the grids that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import as_int, as_shape
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions import arithmetic
from nkern.infer.functions.shapes import lying_along, moveaxis
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives import promotion, scalar_ops
from nkern.infer.primitives.elementwise import Operand, as_values, astype, where
from nkern.numpy import _small
from nkern.numpy._creation import as_device
from nkern.numpy._declaring import native, planned, unconditional
from nkern.numpy._layouts import default_sbp, split_if_large
from nkern.numpy._operands import ArrayLike, operand, tensor

_PLAIN = {int, float, np.int64, np.float64, type(None)}


@unconditional
def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Any:
    if not all(isinstance(x, int | float | Number | np.number | nk.Tensor | None) for x in (start, stop, step)):
        return NotImplemented
    start = 0 if start is None else start
    step = 1 if step is None else step
    if dtype is not None and np.dtype(dtype).kind in "iu" and isinstance(step, float):
        # NumPy truncates the step first.
        return NotImplemented
    if device is None and {type(start), type(stop), type(step)} <= _PLAIN and step:
        size = abs((start if stop is None else stop - start) / step)
        x = _small.created(np.arange, size, start, stop, step, dtype)
        if x is not None:
            return x
    return nk.arange(start, stop, step, dtype=dtype, device=as_device(device), sbp=default_sbp())


@planned
def _spaced(start: Operand, stop: Operand, num: int, endpoint: bool, axis: int) -> Value:
    dtype = promotion.common_type(start, stop)
    first, last = as_values(dtype if dtypes.is_inexact(dtype) else dtypes.float64, start, stop)
    step = (last - first) / max(num - endpoint, 1)
    position = lying_along(step.graph.iota((num,), 0, step.placement), 0, step.ndim + 1)
    values = astype(position, dtypes.part(step.dtype)) * step + first
    return moveaxis(where(position == num - 1, last, values) if endpoint and num > 1 else values, 0, axis)


def _is_number(x: object) -> bool:
    """A narrower scalar of NumPy's decides the result's dtype, as an array does."""
    return isinstance(x, int | float | complex | np.integer | Number)


def _weak(x: Any) -> Any:
    return x if isinstance(x, int | float | complex | Number) else operand(x)


def _as(x: Any, dtype: Any) -> Any:
    return x if dtype is None else x.astype(dtype, copy=False)


@unconditional
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    (num,) = as_shape(as_int(num, "num"))
    if device is None and not retstep and {type(start), type(stop)} <= _PLAIN:
        x = _small.created(np.linspace, num, start, stop, num, bool(endpoint), False, dtype)
        if x is not None:
            return x
    if _is_number(start) and _is_number(stop):
        values = nk.linspace(
            start, stop, num, endpoint=endpoint, dtype=dtype, device=as_device(device), sbp=default_sbp()
        )
    else:
        start, stop = _weak(start), _weak(stop)
        values = _spaced(start, stop, num, bool(endpoint), axis)
        values = _as(nk.floor(values) if dtype is not None and np.dtype(dtype).kind in "iu" else values, dtype)
    if not retstep:
        return values
    intervals = num - bool(endpoint)
    step = (stop - start) / intervals if intervals > 0 else math.nan
    return values, tensor(step) if isinstance(step, np.ndarray) else np.float64(step) if type(step) is float else step


@unconditional
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if not _is_number(base) and operand(base).ndim:
        return NotImplemented
    return _as(nk.pow(base, linspace(start, stop, num, endpoint, axis=axis)), dtype)


@planned
def _geometric(start: Value, stop: Value, num: int, endpoint: bool, axis: int) -> Value:
    """The ends are turned so that the first is positive, and are exact in the result."""
    first, last = as_values(dtypes.promote(start.dtype, stop.dtype, dtypes.float64), start, stop)
    direction = arithmetic.sign(first)
    low, high = (scalar_ops.log10(x / direction) for x in (first, last))
    exponents = _spaced.declaration.body(low, high, num, endpoint, 0)  # type: ignore[attr-defined]
    position = lying_along(low.graph.iota((num,), 0, low.placement), 0, exponents.ndim)
    values = scalar_ops.pow(10.0, exponents) * direction
    values = where(position == num - 1, last, values) if endpoint else values
    return moveaxis(where(position == 0, first, values), 0, axis)


@unconditional
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = operand(start), operand(stop)
    if any(isinstance(x, np.ndarray) and not x.all() for x in (start, stop)):
        raise ArgumentError("a geometric sequence cannot hold zero.")
    return _as(_geometric(start, stop, as_int(num, "num"), bool(endpoint), axis), dtype)


def _sparse(vectors: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    """Return each vector as one of so many axes."""
    shapes = [[-1 if other == axis else 1 for other in range(len(axes))] for axis in axes]
    shapes = [[x.size if n < 0 else n for n in shape] for x, shape in zip(vectors, shapes, strict=True)]
    return tuple(x.reshape(shape) for x, shape in zip(vectors, shapes, strict=True))


def _grids(vectors: Sequence[Any], indexing: Any = "ij") -> Any:
    return split_if_large(tuple(nk.meshgrid(*vectors, indexing=indexing)))


def _dense(vectors: Sequence[Any]) -> Any:
    """Return the grid of each vector, stacked."""
    return nk.stack(_grids(vectors))


@unconditional
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    if copy and not sparse:
        return _grids(xi, indexing)
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing is {indexing!r}.", 'Pass "xy" or "ij".')
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = _sparse([tensor(x).copy() if copy else tensor(x) for x in xi], axes)
    return grids if sparse else tuple(nk.broadcast_arrays(*grids))


@unconditional
def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    vectors = [nk.arange(extent, dtype=dtype) for extent in as_shape(tuple(dimensions))]
    if sparse:
        return _sparse(vectors, range(len(vectors)))
    return _dense(vectors) if vectors else nk.empty(0, dtype)


@unconditional
def fromfunction(
    function: Callable[..., Any], shape: Sequence[int], *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    vectors = [nk.arange(extent, dtype=dtype) for extent in as_shape(tuple(shape))]
    return function(*_grids(vectors), **kwargs)


@native
def ix_(*args: ArrayLike) -> Any:
    vectors = [tensor(x) if len(x) else nk.zeros(0, nk.int64) for x in args]
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError("it takes vectors.")
    return _sparse([nk.nonzero(x)[0] if x.dtype == nk.bool else x for x in vectors], range(len(vectors)))


def of_slice(key: slice) -> Any:
    """Return the values that a slice stands for. An imaginary step is their count, and includes the stop."""
    start = 0 if key.start is None else key.start
    if isinstance(key.step, complex | np.complexfloating):
        return linspace(start, key.stop, int(abs(complex(key.step))))
    return arange(start, key.stop, key.step)


class _Grid:
    """`mgrid` or `ogrid`: index it by a slice for each axis."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return of_slice(key)
        vectors = list(map(of_slice, key))
        dtype = dtypes.promote(*(x.dtype for x in vectors))
        vectors = [x.astype(dtype, copy=False) for x in vectors]
        return _sparse(vectors, range(len(vectors))) if self.sparse else _dense(vectors)


mgrid = _Grid(sparse=False)
ogrid = _Grid(sparse=True)
