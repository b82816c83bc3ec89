"""NumPy's `lib.stride_tricks`. Its results are views, which follow their bases.

One in which an element may appear twice is read-only.
"""

import math
from collections.abc import Sequence
from typing import Any

from nkern.infer.arguments import ShapeLike, as_axis, as_ints, as_shape
from nkern.infer.errors import ArgumentError, ShapeError, UnsupportedError
from nkern.infer.functions.view_steps import Reshape, Step, Strided, Windows
from nkern.infer.ir.graph import Value
from nkern.numpy import _modules
from nkern.numpy._declaring import native
from nkern.numpy._operands import ArrayLike, tensor
from nkern.runtime import views
from nkern.runtime.direct import indexing
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor


def _read(x: Value, steps: Sequence[Step]) -> Value:
    for step in steps:
        x = step.read(x, ())
    return x


def _view(name: str, x: Tensor, steps: tuple[Step, ...], is_writable: bool) -> Tensor:
    return views.make_view(call(name, _read, (x,), steps), x, steps, is_writable=is_writable)


@native
def sliding_window_view(
    x: ArrayLike, window_shape: ShapeLike, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    if writeable:
        raise ArgumentError("windows that share elements cannot be written to.", "Assign to slices of the array.")
    x = tensor(x)
    sizes = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else [as_axis(each, x.ndim) for each in as_ints(axis, "an axis")]
    if len(sizes) != len(axes):
        raise ShapeError(f"a window of shape {sizes} does not fit {len(axes)} axes.")
    steps = tuple(map(Windows, axes, sizes))
    shape = x.shape
    for step in steps:
        if step.size > shape[step.axis]:
            raise ShapeError(f"a window of shape {sizes} does not fit inside shape {x.shape}.")
        shape = step.shape_after(shape)
    view = indexing.windows(x, steps) if steps else None
    return _view("sliding_window_view", x, steps, is_writable=False) if view is None else view


@native
def as_strided(
    x: ArrayLike, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Any:
    x = views.own(tensor(x))
    shape = x.shape if shape is None else as_shape(shape)
    if strides is None and shape != x.shape:
        strides = [x.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = as_ints(x.strides if strides is None else strides, "a stride")
    if len(strides) != len(shape):
        raise ShapeError(f"strides {strides} do not fit shape {shape}.")
    base = x._base
    start = x._chain.offset
    is_row_major = base._chain.is_contiguous and not x._chain.is_part
    if start is None or not is_row_major or any(stride % x.itemsize for stride in strides):
        cause = "it takes strides of whole elements, from a known position in a row-major array."
        raise UnsupportedError(cause, "Pass np.ascontiguousarray(x), or use sliding_window_view.")
    step = Strided(shape, tuple(stride // x.itemsize for stride in strides), start)
    reaches = [stride * (extent - 1) for stride, extent in zip(step.strides, shape, strict=True)]
    lowest = start + sum(reach for reach in reaches if reach < 0)
    highest = start + sum(reach for reach in reaches if reach > 0)
    if 0 not in shape and (lowest < 0 or highest >= base.size):
        raise ArgumentError(f"it would read from element {lowest} to {highest} of an array that has {base.size}.")
    is_writable = writeable and x._chain.is_writable and not step.may_repeat
    return _view("as_strided", base, (Reshape((base.size,)), step), is_writable)


_modules.complete(globals())
