"""Makes a tall, narrow matrix a wide one, by taking several of its rows as one.

A row of three elements would otherwise fill a fifth of a vector, and pay for a mask and a loop. An operand that is the
same in every row is first repeated into scratch memory. Reductions down the columns give a result for each of the rows
that were joined, and a small kernel then merges those.
"""

from dataclasses import replace

from nkern.backends.cpu.launch import pieces_of, rounded
from nkern.backends.cutting import cut, scratch
from nkern.backends.passes import densest_axis
from nkern.infer.ir.row_programs import LOAD, STORE
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import View
from nkern.infer.passes.fusion import LARGE

# Rows shorter than the first are joined until they have about the second's elements.
_NARROW, _WIDE = 128, 1024


def widened(kernel: RowStep) -> list[RowStep]:
    """Return kernels that do the work of this one."""
    shape, reduces = kernel.views[-1].shape, kernel.reduces
    if len(shape) != 2 or kernel.views[-1].size < LARGE:
        return [kernel]
    down, across = (1, 0) if reduces else (0, 1)
    height, width = shape[down], shape[across]
    if width >= _NARROW or densest_axis(kernel.views, kernel.program) != across:
        return [kernel]
    for line in kernel.program:
        if line.operand is not None:
            strides = kernel.views[line.operand].strides
            is_fixed = not strides[down] and (line.op is LOAD or (line.op is STORE and reduces))
            if strides[down] != width * strides[across] and not is_fixed:
                return [kernel]
    count = rounded(pieces_of(_WIDE, width), 16)
    if reduces:
        parts = cut(kernel, kernel.views, height // count, by_columns=True, in_turn=True)
        return [x for part in parts for x in (_joined(part, 0) if len(part.views[-1].shape) == 3 else widened(part))]
    rows, rest = divmod(height, count)
    most = tuple(x.strided((rows, count, width), (count * x.strides[0], *x.strides)) for x in kernel.views)
    last = tuple(x.window((height - rest, 0), (rest, width), (1, 1)) for x in kernel.views)
    return _joined(replace(kernel, views=most), 1) + [replace(kernel, views=last)] * (rest > 0)


def _joined(kernel: RowStep, axis: int) -> list[RowStep]:
    """Make one of an axis and the next."""
    steps, views = list[RowStep](), list[View]()
    for view in kernel.views:
        (count, width), (down, across) = view.shape[axis : axis + 2], view.strides[axis : axis + 2]
        if down != width * across and count > 1:
            source, copy = view.strided((count, width), (down, across)), scratch((count, width), view.dtype, "cpu")
            steps.append(RowStep.copy(source, copy, kernel.ops, kernel.line))
            view = copy.reindexed(((axis, 0, 1), (axis + 1, 0, 1)), view.shape)
        shape = (*view.shape[:axis], count * width, *view.shape[axis + 2 :])
        views.append(view.strided(shape, view.strides[:axis] + view.strides[axis + 1 :]))
    return [*steps, replace(kernel, views=tuple(views))]
