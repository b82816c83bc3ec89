"""Chooses a row program's schedule, and cuts it into tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.codegen.cpu import rows, short_rows
from nkern.codegen.cpu.access import access_of, accesses
from nkern.codegen.cpu.launches import (
    Launch,
    batch_of,
    claims_of,
    grained,
    has_reduction,
    ordered,
    pieces_of,
    rounded,
    step_of,
    swapped,
)
from nkern.codegen.cpu.reducers import KINDS
from nkern.codegen.cpu.rows import RowKernel
from nkern.codegen.cpu.target import Target
from nkern.codegen.cutting import cut
from nkern.codegen.passes import UNIT, densest_axis
from nkern.infer.plan.fusion import LARGE
from nkern.infer.plan.steps import Kernel
from nkern.infer.plan.views import View

# A reduction with fewer rows than the first is cut, if it is long enough, into parts of about the second's elements.
_FEW_ROWS, _PART = 16, 2**15
# A result of this many bytes would have left the caches before anything read it.
_STREAMED_FROM = 2**25


def of_rows(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    """Return a row program's launches."""
    return [_row_launch(part, threads) for part in _shareable(kernel)]


def _shareable(kernel: Kernel) -> list[Kernel]:
    """Cut reductions whose results are too few for threads to share."""
    if kernel.views[-1].size < 4 * _PART or not has_reduction(kernel):
        return [kernel]
    *outer, length = kernel.views[-1].shape
    densest = densest_axis(kernel.views, kernel.program)
    breadth = 1 if densest == len(outer) else min(outer[densest], 128)
    step = rounded(_PART // breadth, 64)
    if math.prod(outer) >= _FEW_ROWS * breadth or length < 4 * step:
        return [kernel]
    axes = [*sorted(range(len(outer)), key=lambda axis: axis == densest), len(outer)]
    views = [ordered(view, axes) for view in kernel.views] if outer else kernel.views
    return cut(kernel, views, step, breadth > 1)


def _row_kernel(kernel: Kernel, schedule: str, views: Sequence[View]) -> RowKernel:
    fixed = tuple(index for index, view in enumerate(views) if schedule == "column" and not view.strides[-2])
    return RowKernel(kernel.program, schedule, accesses(kernel, views), fixed)


def _streamed(kernel: Kernel) -> int:
    """Return a bit for each result that is stored past the caches, which saves reading its old lines first."""
    read = {view.buffer for view in kernel.views[: -kernel.writes]}
    large = (
        x.buffer not in read and x.buffer.nbytes >= _STREAMED_FROM and all(x.strides[-1:]) for x in kernel.views[:62]
    )
    return sum(is_large << index for index, is_large in enumerate(large))


def _short_rows(kernel: Kernel, views: Sequence[View]) -> short_rows.ShortRows | None:
    """Return the code for many short rows, if these are such. A small kernel is not worth other code."""
    height, width = views[-1].shape[-2:]
    if width > short_rows.LONGEST or height < short_rows.BLOCK or views[-1].size < LARGE:
        return None
    turned = tuple(index for index, view in enumerate(views) if all(view.strides[-2:]))
    ops = {line.operand: line.op for line in kernel.program}
    # Each transposed operand costs about what one fold saves, and what a row would keep has to be computed twice.
    cost = sum(ops[x] == "load" for x in turned) + 2 * len(_row_kernel(kernel, "row", views).stashed())
    if sum(line.op in KINDS for line in kernel.program) * (2 if width <= 8 else 1) <= cost:
        return None
    if any(
        ops[x] not in ("load", "store") or access_of(views[x]) != UNIT or views[x].dtype.itemsize < 4 for x in turned
    ):
        return None
    seen = [
        replace(x, strides=(*x.strides[:-2], 1, x.dtype.itemsize)) if index in turned else x
        for index, x in enumerate(map(swapped, views))
    ]
    return short_rows.ShortRows(_row_kernel(kernel, "column", seen), turned)


def _row_launch(kernel: Kernel, threads: int) -> Launch:
    axes = list(range(len(kernel.views[-1].shape)))
    schedule = "row" if has_reduction(kernel) else "flat"
    if schedule == "row" and (densest := densest_axis(kernel.views, kernel.program)) != axes[-1]:
        schedule, axes = "column", [*(axis for axis in axes if axis != densest), densest]
    views = [ordered(view, axes) for view in kernel.views]
    code, (height, width) = _row_kernel(kernel, schedule, views), views[-1].shape[-2:]
    claims = claims_of(views[-1].size, threads)
    pieces = pieces_of(claims, batch_of(views))
    if schedule == "row" and (short := _short_rows(kernel, views)):
        tile = (step_of(height, pieces, short_rows.BLOCK), width)
        return grained(Launch(short, views, (height, width), tile, scratch=short.scratch), claims)
    if schedule == "column":
        tile = (height, min(step_of(width, min(pieces, threads), 64), rows.COLUMNS))
    elif schedule == "flat" and len(axes) > 1 and densest_axis(views, kernel.program) == len(views[0].shape) - 2:
        # A transposed operand: narrow tiles use the whole of each cache line while it is there.
        tile = (min(height, 256), min(width, 64))
    else:
        tile = (
            step_of(height, pieces, 1),
            width if schedule == "row" else step_of(width, pieces_of(pieces, height), 64),
        )
    # A pass of dear ops is long enough to hide the fetching of the result's lines.
    launch = Launch(
        code, views, (height, width), tile, (0 if code.stashed() else _streamed(kernel),), code.scratch(width)
    )
    return replace(launch, grain=pieces_of(launch.tiles, claims))
