"""Makes the calls of the declared functions that need more than a plan. Most give views, where NumPy's do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.api.creation import asarray
from nkern.api.public import delegate, handles
from nkern.infer.arguments import Axes, ShapeLike, as_axis, as_int
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import (
    arithmetic,
    diagonals,
    einsum,
    filling,
    nan_reductions,
    padding,
    random,
    reductions,
    relayout,
    shapes,
    stacking,
    tiling,
)
from nkern.infer.functions.registry import Declaration
from nkern.infer.functions.view_steps import Broadcast, Diagonal, Reshape, Slice, Step, Transpose
from nkern.infer.primitives.elementwise import SCALARS
from nkern.runtime import views, work_arrays
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.methods import view_functions
from nkern.runtime.tensor import Tensor

_BINARY = [declared.body for declared in arithmetic.ELEMENTWISE.values() if "x2" in declared.body.__annotations__]

for _body in (shapes.expand_dims, shapes.squeeze, shapes.atleast_1d, shapes.atleast_2d):
    delegate(_body, view_functions.reshaped, _body.__name__, _body)
delegate(shapes.transpose, view_functions.permuted, "permute_dims", shapes.permuted_order)
delegate(shapes.swapaxes, view_functions.permuted, "swapaxes", shapes.swapped_order)
delegate(shapes.moveaxis, view_functions.permuted, "moveaxis", shapes.moved_order)
delegate(shapes.matrix_transpose, view_functions.permuted, "matrix_transpose", shapes.last_two_swapped)
delegate(shapes.flip, view_functions.flipped, "flip")
delegate(arithmetic.real_, view_functions.part, "real")
delegate(arithmetic.imag_, view_functions.part, "imag")


@handles(*_BINARY)
def _binary(declared: Declaration, x1: object, x2: object) -> Tensor:
    """Two weak scalars would have no dtype and no placement, so the first becomes a tensor."""
    if isinstance(x2, SCALARS) and isinstance(x1, SCALARS):
        x1 = asarray(x1)
    return call(declared.name, declared.apply, (x1, x2))


@handles(shapes.reshape)
def _reshape(declared: Declaration, x: object, shape: ShapeLike, copy: bool | None) -> Tensor:
    if copy:
        return views.as_array(call("reshape", shapes.reshape, (x,), shape))
    if copy is not False:
        return view_functions.reshaped("reshape", shapes.reshape, x, shape)
    result = view_functions.reshaped("reshape", declared.apply, x, shape, copy)
    if isinstance(x, Tensor) and x.ndim and result._view is None:
        raise ArgumentError(f"a view with these strides cannot take the shape {result.shape}.", "Leave out copy=False.")
    return result


@handles(shapes.ravel)
def _ravel(declared: Declaration, x: object) -> Tensor:
    """Unlike a reshape, it is a view only if the elements have no gaps."""
    if isinstance(x, Tensor) and not views.own(x)._chain.is_contiguous:
        return view_functions.flattened(x)
    return view_functions.reshaped("ravel", shapes.reshape, x, -1)


@handles(shapes.broadcast_to)
def _broadcast_to(declared: Declaration, x: object, shape: ShapeLike) -> Tensor:
    return _as_broadcast(call(declared.name, view_functions.sharing(declared.apply), (x,), shape), x)


@handles(tiling.broadcast_arrays)
def _broadcast_arrays(declared: Declaration, arrays: Sequence[object]) -> tuple[Tensor, ...]:
    if not arrays:
        return ()
    results = call_many(declared.name, view_functions.sharing(declared.apply), arrays)
    return tuple(
        x if isinstance(x, Tensor) and x.spec is result.spec else _as_broadcast(result, x)
        for x, result in zip(arrays, results, strict=True)
    )


def _as_broadcast(result: Tensor, x: object) -> Tensor:
    return views.make_view(result, x, (Broadcast(result.shape),))


@handles(tiling.meshgrid)
def _meshgrid(declared: Declaration, arrays: Sequence[object], indexing: str) -> tuple[Tensor, ...]:
    return call_many(declared.name, declared.apply, arrays, indexing) if arrays else ()


@handles(stacking.unstack)
def _unstack(declared: Declaration, x: object, axis: int) -> tuple[Tensor, ...]:
    parts = call_many(declared.name, declared.apply, (x,), axis)
    return tuple(_as_sections(parts, x, axis, range(len(parts)))) if isinstance(x, Tensor) else parts


@handles(stacking.split, stacking.array_split)
def _split(declared: Declaration, x: object, sections: Any, axis: int) -> list[Tensor]:
    sections = sections.tolist() if hasattr(sections, "tolist") else sections
    parts = call_many(declared.name, declared.apply, (x,), sections, axis)
    if not isinstance(x, Tensor):
        return list(parts)
    extent = x.shape[axis]
    starts = [range(extent)[cut:].start for cut in stacking.cuts_of(extent, sections)[:-1]]
    return _as_sections(parts, x, axis, starts)


def _as_sections(parts: Sequence[Tensor], x: Tensor, axis: int, starts: Sequence[int]) -> list[Tensor]:
    """Return some slices of `x` along an axis as views. They keep that axis, or have all lost it."""
    axis = as_axis(axis, x.ndim)
    found = []
    for result, start in zip(parts, starts, strict=True):
        extent = result.shape[axis] if result.ndim == x.ndim else 1
        window = [(0, 1, n, None) for n in x.shape]
        window[axis] = (start if extent else 0, 1, extent, None)
        steps = (Slice(tuple(window)), Reshape(result.shape))
        found.append(views.make_view(result, x, steps) if result.ndim else result)
    return found


@handles(diagonals.diagonal)
def _diagonal(declared: Declaration, x: object, offset: int, axis1: int, axis2: int) -> Tensor:
    result = call(declared.name, diagonals.diagonal, (x,), offset, axis1, axis2)
    return views.make_view(result, x, _diagonal_steps(result.ndim + 1, offset, axis1, axis2), is_writable=False)


@handles(diagonals.matrix_diagonal)
def _matrix_diagonal(declared: Declaration, x: object, offset: int) -> Tensor:
    return _diagonal(declared, x, offset, -2, -1)


@handles(diagonals.diag)
def _diag(declared: Declaration, x: object, k: int) -> Tensor:
    if isinstance(x, Tensor) and x.ndim == 2:
        return _diagonal(declared, x, k, 0, 1)
    return call(declared.name, declared.apply, (x,), k)


def _diagonal_steps(ndim: int, offset: int, first: int, second: int) -> tuple[Step, ...]:
    """Return the steps to a diagonal of the matrices that two axes form."""
    return Transpose(shapes.moved_order(ndim, (first, second), (-2, -1))), Diagonal(as_int(offset, "offset"))


@handles(einsum.einsum)
def _einsum(declared: Declaration, subscripts: str, operands: Sequence[object], optimize: object) -> Tensor:
    """That of one operand is a view if it sums over nothing."""
    result = call(declared.name, declared.apply, operands, subscripts, optimize is not False)
    x = operands[0]
    if len(operands) > 1 or not isinstance(x, Tensor) or not result.ndim:
        return result
    (letters,), output = einsum.parsed(subscripts, [x.ndim])
    extents = set(zip(letters, x.shape, strict=True))
    if set(letters) != set(output) or len(extents) != len(output):
        return result
    steps: list[Step] = []
    for first, second in einsum.diagonals_of(letters):
        steps += _diagonal_steps(len(letters), 0, first, second)
        letters = einsum.after_diagonal(letters, first)
    return views.make_view(result, x, (*steps, Transpose(tuple(map(letters.index, output)))))


@handles(relayout.disable_boxing)
def _disable_boxing(declared: Declaration, x: object, disabled: bool) -> Tensor:
    return views.of_kind(call(declared.name, view_functions.sharing(declared.apply), (x,), disabled), x)


@handles(padding.diff)
def _diff(declared: Declaration, x: object, n: int, axis: int, prepend: object, append: object) -> Tensor:
    """As in NumPy, no differences give the operand itself."""
    result = call(declared.name, declared.apply, (x, prepend, append), n, axis)
    return x if isinstance(x, Tensor) and not n else result


@handles(nan_reductions.nanvar, nan_reductions.nanstd)
def _nan_variance(
    declared: Declaration, x: object, axis: Axes, dtype: object, correction: float, ddof: float, keepdims: bool
) -> Tensor:
    """Once they are run-time numbers, the composite cannot tell whether both were given."""
    operands = (x, reductions.correction_or_ddof(correction, ddof), 0)
    return call(declared.name, declared.apply, operands, axis, dtype, keepdims)


@handles(filling.full_like)
def _full_like(declared: Declaration, x: object, value: object, *options: object) -> Tensor:
    """NumPy's scalar counts as a number, so that one which does not fit the dtype is refused."""
    value = value.item() if isinstance(value, np.generic) else value
    return _made_like(call(declared.name, declared.apply, (x, value), *options), x, options[-1])


@handles(*filling.FILLED_LIKE)
def _filled_like(declared: Declaration, x: object, *options: object) -> Tensor:
    return _made_like(call(declared.name, declared.apply, (x,), *options), x, options[-1])


def _made_like(result: Tensor, x: object, sbp: object) -> Tensor:
    """What is like a work array, or like an array that has no layout, is a work array."""
    has_layout = isinstance(x, Tensor) and not views.own(x)._is_work_array
    return result if has_layout else work_arrays.marked(result, sbp)


@handles(random.dropout)
def _dropout(declared: Declaration, x: object, p: object, key: object) -> Tensor:
    """NumPy's scalar would otherwise become a tensor, and `p` must be a number."""
    return call(declared.name, declared.apply, (x, p.item() if isinstance(p, np.generic) else p, key))
