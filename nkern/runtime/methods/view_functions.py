"""The calls that give views where NumPy's do. Each finds the steps that its function of values takes."""

import functools
from collections.abc import Callable

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes
from nkern.infer.functions import arithmetic, marks, shapes
from nkern.infer.functions.registry import Composite
from nkern.infer.functions.view_steps import Part, Reshape, Slice, Transpose, whole_window
from nkern.infer.ir.graph import Value
from nkern.runtime import dispatch, views
from nkern.runtime.direct import indexing
from nkern.runtime.methods import repeated_views
from nkern.runtime.tensor_data import Tensor

# From the number of axes and a call's options, it gives the order of the axes afterwards.
Order = Callable[..., tuple[int, ...]]


@functools.cache
def sharing(function: Composite) -> Composite:
    """Return a function of values as one whose results may share the memory of its operands."""
    return marks.may_share(lambda *arguments: function(*arguments))


def reshaped(name: str, function: Callable[..., Value], x: object, *options: object) -> Tensor:
    """Return `function(x, *options)`, which keeps the elements in row-major order."""
    result = indexing.reshaped(x, options[0]) if function is shapes.reshape else None
    if result is not None:
        return result
    function = sharing(function)
    result = repeated_views.find(function, x, options)
    if result is not None:
        return result
    result = dispatch.call(name, function, (x,), *options)
    result = views.make_view(result, x, (Reshape(result.spec.shape),))
    return repeated_views.keep(name, function, x, options, result)


def flattened(x: object) -> Tensor:
    """Return a copy of the elements along one axis."""
    return dispatch.call("flatten", shapes.reshape, (x,), -1)


def permuted(name: str, order: Order, x: object, *options: object) -> Tensor:
    """Return `x` with its axes in the order `order(x.ndim, *options)`."""
    result = indexing.permuted(x, order, options)
    if result is not None:
        return result
    function = _permuting(order)
    result = repeated_views.find(function, x, options)
    if result is not None:
        return result
    result = dispatch.call(name, function, (x,), *options)
    result = views.make_view(result, x, (Transpose(order(result.ndim, *options)),))
    return repeated_views.keep(name, function, x, options, result)


@functools.cache
def _permuting(order: Order) -> Composite:
    return marks.may_share(lambda x, *options: shapes.transpose(x, order(x.ndim, *options)))


def flipped(name: str, x: object, axis: Axes) -> Tensor:
    """Return `x` reversed along some axes."""
    result = indexing.flipped(x, axis)
    if result is not None:
        return result
    result = dispatch.call(name, sharing(shapes.flip), (x,), axis)
    if not result.ndim:
        return result
    window = list(whole_window(result.shape))
    for index in as_axes(axis, result.ndim):
        extent = result.shape[index]
        if extent > 1:
            window[index] = (extent - 1, -1, extent, None)
    return views.make_view(result, x, (Slice(tuple(window)),))


def part(name: str, x: object) -> Tensor:
    """Return the part "real" or "imag"."""
    function = arithmetic.ELEMENTWISE[name].apply
    if isinstance(x, Tensor) and not x._is_scalar:
        if dtypes.is_complex(x.dtype):
            result = indexing.part(x, name == "real")
            if result is not None:
                return result
            return views.make_view(dispatch.call(name, function, (x,)), x, (Part(name == "real"),))
        if name == "real":
            return x
    return dispatch.call(name, function, (x,))
