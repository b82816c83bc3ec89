"""Tells which calls are nkern's to make, and converts what they are given."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from nkern.api.creation import asarray
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.numbers import Number
from nkern.infer.overrides import Overriding
from nkern.numpy._layouts import default_sbp
from nkern.runtime import dispatch, tape, world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import holds_tensors

# A tensor, an array, a number, or nested sequences of those.
ArrayLike: TypeAlias = Any

# Joining more tensors than this is quicker in NumPy than by a plan, which would be made for that very count.
_LONG = 32
_PLAIN = frozenset((bool, int, float, complex, str, type(None), np.float64, np.int64))


def is_supported(dtype: dtypes.DType) -> bool:
    """Return whether a tensor can have this dtype."""
    return dtype in dtypes.SUPPORTED or dtypes.is_bfloat16(dtype)


def has_data(arguments: Iterable[object]) -> bool:
    """Return whether there is a tensor, a numeric array or a run-time number among some arguments, or in their lists.

    NumPy makes any other call. So `np.sqrt(2)` and `np.prod(shape)` are NumPy's scalars, which `jit` can read.
    """
    return any(map(_is_data, arguments))


def _is_data(x: object) -> bool:
    if isinstance(x, Tensor | Number | Overriding):
        return True
    if isinstance(x, list | tuple):
        return not _PLAIN.issuperset(map(type, x)) and has_data(x)
    if isinstance(x, np.ndarray):
        return type(x) in (np.ndarray, np.memmap) and is_supported(x.dtype)
    return hasattr(type(x), "__dlpack__")


def is_long_list(x: object) -> bool:
    """Return whether `x` lists many tensors whose values every rank has at hand, as a run's history does."""
    if not isinstance(x, list | tuple) or len(x) <= _LONG or dispatch.is_tracing() or tape.sessions:
        return False
    specs = {item.spec for item in _leaves(x) if isinstance(item, Tensor)}
    return bool(specs) and all(spec.is_broadcast and spec.placement.size == world.world_size() for spec in specs)


def _leaves(items: Iterable[object]) -> Iterable[object]:
    for item in items:
        if not isinstance(item, list | tuple):
            yield item
        elif not _PLAIN.issuperset(map(type, item)):
            yield from _leaves(item)


def with_tensors(x: Any) -> Any:
    """Return nested lists with a 0-d tensor in place of each run-time number."""
    if not isinstance(x, list | tuple) or not dispatch.is_tracing() or Number not in map(type, _leaves(x)):
        return x
    return [asarray(item) if isinstance(item, Number) else with_tensors(item) for item in x]


def operand(x: ArrayLike) -> Any:
    """Return something that has a shape and a dtype. A plain array stays one, and so can meet any placement."""
    if isinstance(x, Tensor | Overriding):
        return x
    return asarray(x) if isinstance(x, Number) else dispatch.as_operand(with_tensors(x))


def tensor(x: ArrayLike) -> Any:
    """Return `x` as a tensor, with no copy if it is one."""
    return x if isinstance(x, Tensor | Overriding) else converted(x)


def converted(x: ArrayLike, dtype: Any = None, placement: Any = None) -> Tensor:
    """Return a new tensor of data that is not one. It is split if it is large, unless it is joined from tensors."""
    x = with_tensors(x)
    return asarray(x, dtype, placement=placement, sbp=None if holds_tensors(x) else default_sbp())


def shape_of(x: ArrayLike) -> Shape:
    """Return the shape that `x` would have as an array."""
    if isinstance(x, Number):
        return ()
    if isinstance(x, list | tuple) and has_data(x):
        return (len(x), *shape_of(x[0]))
    return tuple(x.shape) if hasattr(x, "shape") else np.shape(x)


def is_traced(x: object) -> bool:
    """Return whether `x` has no value yet."""
    return isinstance(x, Number) or (isinstance(x, Tensor) and dispatch.is_tracing() and x._known() is None)
