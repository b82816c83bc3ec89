"""NumPy's functions that give views or write in place, and that nkern has no function for.

Left to NumPy, they would work on a gathered copy. Each does what NumPy documents, or gives `NotImplemented` for a call
that NumPy can make.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.infer.arguments import as_axes, as_axis
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError, located
from nkern.infer.ir.operators import Described
from nkern.runtime import views
from nkern.runtime.tensor_data import Tensor

FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def _for_numpy(function: Callable[..., object]) -> Callable[..., Any]:
    FUNCTIONS[getattr(np, function.__name__)] = located(function)
    return function


@_for_numpy
def flipud(m: Any) -> object:
    return np.flip(m, 0)


@_for_numpy
def fliplr(m: Any) -> object:
    return np.flip(m, 1)


@_for_numpy
def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> object:
    axes = as_axes(axes, m.ndim)
    if len(axes) != 2:
        raise ArgumentError(f"axes is {axes}.", "Pass two.")
    reversed_by_turns = [(), axes[1:], axes, axes[:1]]
    turned = np.flip(m, reversed_by_turns[k % 4])
    return np.swapaxes(turned, *axes) if k % 2 else turned


@_for_numpy
def rollaxis(a: Any, axis: int, start: int = 0) -> object:
    axis = as_axis(axis, a.ndim)
    start = start if start == a.ndim else as_axis(start, a.ndim)
    return np.moveaxis(a, axis, start - 1 if axis < start else start)


@_for_numpy
def atleast_3d(*arys: Any) -> Any:
    results = tuple(_as_3d(x) if isinstance(x, Described) else np.atleast_3d(x) for x in arys)
    return results[0] if len(results) == 1 else results


def _as_3d(x: Any) -> object:
    return np.expand_dims(x, {0: (0, 1, 2), 1: (0, 2), 2: (2,)}.get(x.ndim, ()))


def _several(theirs: Callable[..., object], *operands: object) -> Any:
    """Our own functions of these names take one operand."""
    return NotImplemented if len(operands) == 1 else tuple(map(theirs, operands))


FUNCTIONS |= {theirs: functools.partial(_several, theirs) for theirs in (np.atleast_1d, np.atleast_2d)}


@_for_numpy
def hsplit(ary: Any, indices_or_sections: int | Sequence[int]) -> object:
    return np.split(ary, indices_or_sections, 1 if np.ndim(ary) > 1 else 0)


@_for_numpy
def vsplit(ary: Any, indices_or_sections: int | Sequence[int]) -> object:
    return np.split(ary, indices_or_sections, as_axis(1, np.ndim(ary)) - 1)


@_for_numpy
def dsplit(ary: Any, indices_or_sections: int | Sequence[int]) -> object:
    return np.split(ary, indices_or_sections, 2)


@_for_numpy
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    if not isinstance(dst, Tensor):
        return NotImplemented
    src = np.asarray(src) if isinstance(src, list | tuple) else src
    given = src.dtype if hasattr(src, "dtype") else np.result_type(dst.dtype, getattr(src, "example", src))
    if not np.can_cast(given, dst.dtype, casting):
        raise ArgumentTypeError(f"{given} does not fit {dst.dtype} under the rule {casting!r}.")
    if where is not True:
        everywhere = dst.copy()
        everywhere[...] = src
        src = np.where(where, everywhere, dst)
    dst[...] = src
    return None


@_for_numpy
def fill_diagonal(a: Tensor, val: object, wrap: bool = False) -> object:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError(f"shape {a.shape} has no main diagonal.")
    if wrap:
        return NotImplemented
    a[(np.arange(min(a.shape)),) * a.ndim] = val
    return None


@_for_numpy
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """Replace NaN and the infinities in place, if no copy is wanted."""
    if copy or not isinstance(x, Tensor):
        return NotImplemented
    result = np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
    if x._is_scalar:
        return result
    x[...] = result
    return x


@_for_numpy
def shares_memory(a: object, b: object, /, max_work: object = None) -> bool:
    """Return whether a write to one could change the other."""
    return isinstance(a, Tensor) and isinstance(b, Tensor) and views.own(a)._overlaps(views.own(b))


@_for_numpy
def may_share_memory(a: object, b: object, /, max_work: object = None) -> bool:
    """A read-only array may be what `np.asarray` gave, so a caller that means to write should copy it."""
    return shares_memory(a, b) or any(isinstance(x, np.ndarray) and not x.flags.writeable for x in (a, b))
