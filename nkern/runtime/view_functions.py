"""The calls that give views where NumPy's do. Each finds the steps that its function of values takes."""

import functools
from collections.abc import Callable
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_axes
from nkern.infer.functions import arithmetic, shapes
from nkern.infer.functions.view_steps import Part, Reshape, Slice, Transpose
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
    result = dispatch.call("flip", sharing(shapes.flip), (x,), axis)
    axes = as_axes(axis, result.ndim)
    window = tuple((n - 1, -1, n, None) if a in axes and n > 1 else (0, 1, n, None) for a, n in enumerate(result.shape))
    return views.make_view(result, x, (Slice(window),)) if result.ndim else result


def part(name: str, x: Any) -> Tensor:
    """Return the part "real" or "imag"."""
    is_array = isinstance(x, Tensor) and not x._is_scalar
    if is_array and name == "real" and not dtypes.is_complex(x.dtype):
        return x  # type: ignore[no-any-return]
    result = dispatch.call(name, arithmetic.ELEMENTWISE[name].apply, (x,))
    if is_array and dtypes.is_complex(x.dtype):
        return views.make_view(result, x, (Part(name == "real"),))
    return result
