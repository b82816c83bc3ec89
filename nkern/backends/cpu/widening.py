"""Makes a tall, narrow matrix a wide one, by taking several of its rows as one.

A row of three elements would otherwise fill a fifth of a vector, and pay for a mask and a loop. An operand that is the
same in every row is first repeated into scratch memory. Reductions down the columns give a result for each of the rows
that were joined, and a small kernel then merges those.
"""

from dataclasses import replace

from nkern.backends.cutting import cut, pieces_of, rounded, scratch
from nkern.backends.passes import densest_axis
from nkern.infer.ir.row_programs import LOAD, STORE
from nkern.infer.ir.steps import RowStep
from nkern.infer.passes.fusion import LARGE

# Rows shorter than the first are joined until they have about the second's elements.
_NARROW = 128
_WIDE = 1024


def widened(kernel: RowStep) -> list[RowStep]:
    """Return kernels that do the work of this one."""
    shape = kernel.views[-1].shape
    if len(shape) != 2 or kernel.views[-1].size < LARGE:
        return [kernel]
    # A reduction runs along the last axis, so its rows are the second.
    down, across = (1, 0) if kernel.reduces else (0, 1)
    height, width = shape[down], shape[across]
    if width >= _NARROW or densest_axis(kernel.views, kernel.program) != across or not _can_join(kernel, down, across):
        return [kernel]
    count = rounded(pieces_of(_WIDE, width), 16)
    steps = []
    if kernel.reduces:
        for part in cut(kernel, kernel.views, height // count, by_columns=True, in_turn=True):
            steps += _joined(part, 0) if len(part.views[-1].shape) == 3 else widened(part)
        return steps
    rows, rest = divmod(height, count)
    most = tuple(x.strided((rows, count, width), (count * x.strides[0], *x.strides)) for x in kernel.views)
    steps += _joined(replace(kernel, views=most), 1)
    if rest:
        last = tuple(x.window((height - rest, 0), (rest, width), (1, 1)) for x in kernel.views)
        steps.append(replace(kernel, views=last))
    return steps


def _can_join(kernel: RowStep, down: int, across: int) -> bool:
    """Return whether each operand's rows lie end to end, or are all one row that can be repeated or merged."""
    for line in kernel.program:
        view = kernel.view_of(line)
        if view is None or view.strides[down] == view.shape[across] * view.strides[across]:
            continue
        if view.strides[down] or not (line.op is LOAD or (line.op is STORE and kernel.reduces)):
            return False
    return True


def _joined(kernel: RowStep, axis: int) -> list[RowStep]:
    """Make one of an axis and the next."""
    copies = []
    views = []
    for view in kernel.views:
        count, width = view.shape[axis : axis + 2]
        down, across = view.strides[axis : axis + 2]
        if down != width * across and count > 1:
            repeated = scratch((count, width), view.dtype, "cpu")
            source = view.strided((count, width), (down, across))
            copies.append(RowStep.copy(source, repeated, kernel.ops, kernel.line))
            view = repeated.reindexed(((axis, 0, 1), (axis + 1, 0, 1)), view.shape)
        shape = (*view.shape[:axis], count * width, *view.shape[axis + 2 :])
        views.append(view.strided(shape, view.strides[:axis] + view.strides[axis + 1 :]))
    return [*copies, replace(kernel, views=tuple(views))]
