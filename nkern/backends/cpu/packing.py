"""Copies a small strided operand to scratch memory, where a kernel that reads it many times needs no gathers.

One coordinate of some particles is such an operand, in a kernel over all their pairs.
"""

from dataclasses import replace

from nkern.backends.cpu.access import access_of
from nkern.backends.cutting import scratch
from nkern.backends.passes import STRIDED
from nkern.infer.ir.row_programs import LOAD
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import FIRST, View

# The fewest readings of each element, and the fewest elements in a row, that repay a copy.
_READINGS = 16
_SHORTEST_ROW = 16


def packed(kernel: RowStep) -> list[RowStep]:
    """Return kernels that do the work of this one."""
    views = list(kernel.views)
    copies = []
    for line in kernel.program:
        if line.op is not LOAD or line.operand is None or not _is_worth_packing(views[line.operand]):
            continue
        view = views[line.operand]
        source = _distinct(view)
        copy = scratch(source.shape, view.dtype, "cpu")
        copies.append(RowStep.copy(source, copy, kernel.ops, kernel.line))
        index = tuple((axis, 0, 1) if extent > 1 else FIRST for axis, extent in enumerate(source.shape))
        views[line.operand] = copy.reindexed(index, view.shape)
    return [*copies, replace(kernel, views=tuple(views))] if copies else [kernel]


def _is_worth_packing(view: View) -> bool:
    if len(view.shape) < 2 or view.shape[-1] < _SHORTEST_ROW or access_of(view) != STRIDED:
        return False
    return view.size >= _READINGS * _distinct(view).size


def _distinct(view: View) -> View:
    """Give extent 1 to the axes along which a view repeats."""
    shape = tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True))
    return view.strided(shape, view.strides)
