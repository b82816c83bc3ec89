"""The calls that give views where NumPy's do. Each finds the steps that its function of values takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axes, as_axis, as_int
from nkern.infer.functions import arithmetic, arranging, shapes
from nkern.infer.functions.einsum import parsed
from nkern.infer.functions.view_steps import Broadcast, Diagonal, Part, Reshape, Slice, Step, Transpose
from nkern.infer.ir.graph import Value
from nkern.runtime import dispatch, repeated_views, views
from nkern.runtime.tensor_data import Tensor


@functools.cache
def sharing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of values as one whose results may share the memory of its operands."""
    return arithmetic.may_share(lambda *arguments: function(*arguments))


def reshaped(name: str, function: Callable[..., Value], x: Any, *options: Any) -> Tensor:
    """Return `function(x, *options)`, which keeps the elements in row-major order."""
    function = sharing(function)
    if (result := repeated_views.find(function, x, options)) is not None:
        return result
    result = dispatch.call(name, function, (x,), *options)
    return repeated_views.keep(name, function, x, options, views.make_view(result, x, (Reshape(result.spec.shape),)))


def raveled(x: Any) -> Tensor:
    """Return the elements along one axis. Unlike a reshape, that is a view only if they have no gaps."""
    if isinstance(x, Tensor) and not views.own(x)._chain.is_contiguous:
        return flattened(x)
    return reshaped("ravel", shapes.reshape, x, -1)


def flattened(x: Any) -> Tensor:
    """Return a copy of the elements along one axis."""
    return dispatch.call("flatten", shapes.reshape, (x,), -1)


def permuted(name: str, x: Any, order: Callable[..., tuple[int, ...]], *options: Any) -> Tensor:
    """Return `x` with its axes in the order `order(x.ndim, *options)`."""
    if (result := repeated_views.find(_permuted, x, (order, *options))) is not None:
        return result
    result = dispatch.call(name, _permuted, (x,), order, *options)
    result = views.make_view(result, x, (Transpose(order(result.ndim, *options)),))
    return repeated_views.keep(name, _permuted, x, (order, *options), result)


@arithmetic.may_share
def _permuted(x: Value, order: Callable[..., tuple[int, ...]], *options: Any) -> Value:
    return shapes.transpose(x, order(x.ndim, *options))


def flipped(x: Any, axis: Any) -> Tensor:
    """Return `x` reversed along some axes."""
    result = dispatch.call("flip", sharing(arranging.flip), (x,), axis)
    axes = as_axes(axis, result.ndim)
    window = tuple((n - 1, -1, n, None) if a in axes and n > 1 else (0, 1, n, None) for a, n in enumerate(result.shape))
    return views.make_view(result, x, (Slice(window),)) if result.ndim else result


def broadcast(result: Tensor, x: Any) -> Tensor:
    """Return a result that is `x` broadcast, as a read-only view."""
    return views.make_view(result, x, (Broadcast(result.shape),))


def diagonal_steps(ndim: int, offset: int, first: int, second: int) -> tuple[Step, ...]:
    """Return the steps to a diagonal of the matrices that two axes form."""
    return Transpose(shapes.moved_order(ndim, (first, second), (-2, -1))), Diagonal(as_int(offset, "offset"))


def diagonal(name: str, x: Any, offset: int, first: int, second: int) -> Tensor:
    """Return a diagonal, which is read-only."""
    result = dispatch.call(name, arranging.diagonal, (x,), offset, first, second)
    return views.make_view(result, x, diagonal_steps(result.ndim + 1, offset, first, second), is_writable=False)


def part(name: str, x: Any) -> Tensor:
    """Return the part "real" or "imag"."""
    is_array = isinstance(x, Tensor) and not x._is_scalar
    if is_array and name == "real" and not dtypes.is_complex(x.dtype):
        return x  # type: ignore[no-any-return]
    result = dispatch.call(name, arithmetic.ELEMENTWISE[name].apply, (x,))
    if is_array and dtypes.is_complex(x.dtype):
        return views.make_view(result, x, (Part(name == "real"),))
    return result


def einsum(result: Tensor, x: Any, subscripts: str) -> Tensor:
    """Return the result of an `einsum` of one operand, as a view if it sums over nothing."""
    if not isinstance(x, Tensor) or not result.ndim:
        return result
    (letters,), output = parsed(subscripts, [x.ndim])
    extents = set(zip(letters, x.shape, strict=True))
    if set(letters) != set(output) or len(extents) != len(output):
        return result
    steps: list[Step] = []
    while letter := next((letter for letter in letters if letters.count(letter) > 1), ""):
        first = letters.index(letter)
        steps += diagonal_steps(len(letters), 0, first, letters.index(letter, first + 1))
        letters = letters.replace(letter, "", 2) + letter
    return views.make_view(result, x, (*steps, Transpose(tuple(map(letters.index, output)))))


def sections(parts: tuple[Tensor, ...], x: Any, axis: int, starts: Sequence[int]) -> list[Tensor]:
    """Return some slices of `x` along an axis as views. They keep that axis, or have all lost it."""
    if not isinstance(x, Tensor):
        return list(parts)
    axis, found = as_axis(axis, x.ndim), []
    for result, start in zip(parts, starts, strict=True):
        extent = result.shape[axis] if result.ndim == x.ndim else 1
        window = [(0, 1, n, None) for n in x.shape]
        window[axis] = (start if extent else 0, 1, extent, None)
        steps = (Slice(tuple(window)), Reshape(result.shape))
        found.append(views.make_view(result, x, steps) if result.ndim else result)
    return found
