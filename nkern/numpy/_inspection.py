"""What can be asked of an array's shape, dtype and memory. None of it reads a value."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, Shape, as_axes
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.operators import Described
from nkern.numpy._declaring import unconditional
from nkern.numpy._operands import ArrayLike, has_data, operand, shape_of
from nkern.runtime import views
from nkern.runtime.tensor import Tensor


@unconditional
def shape(a: ArrayLike) -> Shape:
    return shape_of(a)


@unconditional
def ndim(a: ArrayLike) -> int:
    return len(shape_of(a))


@unconditional
def size(a: ArrayLike, axis: Axes = None) -> int:
    extents = shape_of(a)
    return math.prod(extents[at] for at in as_axes(axis, len(extents)))


@unconditional
def isscalar(element: object) -> bool:
    return element._is_scalar if isinstance(element, Tensor) else isinstance(element, Number) or np.isscalar(element)


@unconditional
def iterable(y: object) -> bool:
    return bool(y.ndim) if isinstance(y, Tensor) else np.iterable(y)


def _blank(x: Any) -> Any:
    """Return what NumPy can ask about in place of a tensor."""
    if isinstance(x, Number):
        return x.example
    x = operand(x) if isinstance(x, list | tuple) and has_data(x) else x
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Described) else x


def _of_blanks(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return theirs(*map(_blank, args), **{name: _blank(x) for name, x in kwargs.items()})

    function.__module__ = __name__
    return unconditional(function)


can_cast = _of_blanks(np.can_cast)
common_type = _of_blanks(np.common_type)
einsum_path = _of_blanks(np.einsum_path)
iscomplexobj = _of_blanks(np.iscomplexobj)
isrealobj = _of_blanks(np.isrealobj)


@unconditional
def result_type(*arrays_and_dtypes: Any) -> Any:
    blanks = list(map(_blank, arrays_and_dtypes))
    kinds = [x.dtype if isinstance(x, np.ndarray) else x for x in blanks]
    if any(isinstance(x, np.dtype) and dtypes.is_bfloat16(x) for x in kinds):
        return nk.result_type(*blanks)
    return np.result_type(*blanks)


def _theirs(kind: Any) -> Any:
    return kind.theirs if hasattr(type(kind), "theirs") else kind


@unconditional
def issubdtype(arg1: Any, arg2: Any) -> bool:
    return np.issubdtype(_theirs(arg1), _theirs(arg2))


@unconditional
def isdtype(dtype: Any, kind: Any) -> bool:
    return np.isdtype(_theirs(dtype), tuple(map(_theirs, kind)) if isinstance(kind, tuple) else _theirs(kind))


@unconditional
def isfortran(a: Any) -> bool:
    return bool(a.flags.f_contiguous and not a.flags.c_contiguous)


@unconditional
def shares_memory(a: Any, b: Any, /, max_work: int = -1) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return views.own(a)._overlaps(views.own(b))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and np.shares_memory(a, b, max_work)  # type: ignore[arg-type]


@unconditional
def may_share_memory(a: Any, b: Any, /, max_work: int = 0) -> bool:
    """A read-only array may be what NumPy's `asarray` gave, so a caller that means to write should copy it."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return np.may_share_memory(a, b, max_work)  # type: ignore[arg-type]
    return shares_memory(a, b) or any(isinstance(x, np.ndarray) and not x.flags.writeable for x in (a, b))
