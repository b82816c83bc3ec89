"""What a mask selects, with a shape that does not depend on the data: every element is kept, beside the mask.

The mask's axes stand where the selection has its one axis of unknown length.
"""

import math
from collections.abc import Sequence

from nkern.infer import dtypes
from nkern.infer.arguments import broadcast_shapes
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import DTypeError, ShapeError
from nkern.infer.functions import reductions, subscripts
from nkern.infer.functions.arithmetic import root_of_squares, squared_size
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import broadcast_to, moveaxis, reshape
from nkern.infer.functions.view_steps import whole_window
from nkern.infer.ir.builtin import Constant, Input, Iota
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import Operand, astype, checked, where, widen

# What stands in for the elements that a reduction is to leave out.
_NEUTRAL = {"sum": False, "prod": True, "any": False, "all": True, "count_nonzero": False}
REDUCTIONS = (*_NEUTRAL, "max", "min", "mean", "var", "std", "norm")
# Two masks are compared through at most so many ops.
_MOST_COMPARED = 256


def _lying(mask: Value, after: int) -> Value:
    return reshape(mask, mask.shape + (1,) * after)


def hidden(x: Value, mask: Value, after: int, filler: Operand = True) -> Value:
    """Return `x` with a filler where the mask is false. `x` has so many axes `after` the mask's.

    What is computed from the filler is never used. But it raises no error, and no gradient passes back through it.
    """
    return where(_lying(mask, after), x, filler)


def opened(x: Value, mask: Value, template: subscripts.Template) -> Value:
    """Return all that `x[key]` selects from."""
    selection = subscripts.select(x.shape, template)
    window = reshape(subscripts.read(x, selection.window), selection.shape)
    moved = moveaxis(window, selection.axes, range(selection.place, selection.place + mask.ndim))
    return hidden(moved, mask, len(selection.around[1]))


def positions(mask: Value) -> tuple[Value, ...]:
    """Return each element's position along each axis."""
    return tuple(laid_out_as(mask.graph.iota(mask.shape, axis, mask.placement), mask) for axis in range(mask.ndim))


def assigned(x: Value, value: Value, mask: Value, template: subscripts.Template, after: int) -> Value:
    """Return what `x` becomes when a key is assigned what its own mask has selected."""
    selection = subscripts.select(x.shape, template)
    before, later = selection.around
    shape = before + mask.shape + later
    if after != len(later) or value.ndim > len(shape) or broadcast_shapes(value.shape, shape) != shape:
        raise ShapeError("the value does not fit what the mask selects.", "Give it the same other axes.")
    old = reshape(subscripts.read(x, selection.window), selection.shape)
    new = selection.in_place(broadcast_to(astype(value, x.dtype), shape))
    chosen = selection.in_place(reshape(mask, (1,) * len(before) + mask.shape + (1,) * after))
    part = reshape(where(chosen, new, old), [entry[2] for entry in selection.window])
    is_whole = selection.window == whole_window(x.shape)
    return laid_out_as(part if is_whole else subscripts.written(x, part, selection.window), x)


def reduced(
    x: Value, mask: Value, name: str, after: int, axes: Sequence[int], dtype: DTypeLike | None, correction: float
) -> Value:
    """Return one of `REDUCTIONS` over some axes, which the mask's are among. They are kept, with extent 1."""
    x = x if dtype is None else astype(x, dtype)
    if name in ("sum", "prod"):
        fold = reductions.sum_ if name == "sum" else reductions.prod
        return fold(hidden(x, mask, after, _NEUTRAL[name]), axes, dtype, keepdims=True)
    if name in _NEUTRAL:
        test = {"any": reductions.any_, "all": reductions.all_, "count_nonzero": reductions.count_nonzero}[name]
        return test(hidden(x, mask, after, _NEUTRAL[name]), axes, keepdims=True)
    selected = reductions.count_nonzero(mask)
    if name in ("max", "min"):
        if dtypes.is_complex(x.dtype):
            raise DTypeError(f"complex numbers have no {name}imum.")
        found = reductions.extreme(hidden(x, mask, after, dtypes.identity(name, x.dtype)), name, axes, True)
        selected = checked(
            selected, selected > 0, "value", f"the mask selects {{}} elements, which have no {name}imum."
        )
        # This makes the result depend on the check, which would otherwise be dropped.
        return where(selected > 0, found, False)
    x = reductions.inexact(x)
    wide = widen(x)

    def total(terms: Value) -> Value:
        return reductions.reduce(hidden(terms, mask, after, False), "sum", axes)

    if name == "norm":
        return astype(root_of_squares(total(squared_size(wide))), dtypes.part(x.dtype))
    masks = range(x.ndim - after - mask.ndim, x.ndim - after)
    others = math.prod(x.shape[axis] for axis in axes if axis not in masks)
    count = astype(selected * others, dtypes.part(wide.dtype))
    mean = total(wide) / count
    if name == "mean":
        return astype(mean, x.dtype)
    freedom = where(count > correction, count - correction, 0)
    variance = total(squared_size(hidden(wide - mean, mask, after))) / freedom
    return astype(variance if name == "var" else root_of_squares(variance), dtypes.part(x.dtype))


def are_equal(a: Value, b: Value) -> bool:
    """Return whether the same ops make two values from the same operands, as in `x[x < 0] = -x[x < 0]`."""
    waiting = [(a, b)]
    compared: set[tuple[int, int]] = set()
    while waiting and len(compared) < _MOST_COMPARED:
        x, y = waiting.pop()
        if x is y or (id(x), id(y)) in compared:
            continue
        if not _is_same_op(x, y):
            return False
        compared.add((id(x), id(y)))
        waiting += zip(x.inputs, y.inputs, strict=True)
    return not waiting


def _is_same_op(x: Value, y: Value) -> bool:
    if type(x.op) is Input and type(y.op) is Input:
        first, second = (each.graph.sources[each.input_index] for each in (x, y))
        return type(first) is Number and type(second) is Number and first.index == second.index and x.spec is y.spec
    # Of the ops that have no operands, only these say what their values are.
    is_pure = not x.regions and (bool(x.inputs) or type(x.op) in (Constant, Iota))
    return is_pure and x.op == y.op and x.output == y.output and len(x.inputs) == len(y.inputs)
