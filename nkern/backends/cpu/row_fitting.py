"""Chooses a row program's schedule, and cuts it into tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.backends.cpu import columns, packing, short_rows, widening
from nkern.backends.cpu.access import access_of, accesses
from nkern.backends.cpu.emitter import LINE
from nkern.backends.cpu.evaluator import Operands
from nkern.backends.cpu.launch import Launch, batch_of, claims_of
from nkern.backends.cpu.rows import RowKernel
from nkern.backends.cpu.target import Target
from nkern.backends.cutting import cut, moved, pieces_of, rounded, step_of, swapped
from nkern.backends.passes import densest_axis
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import View
from nkern.infer.passes.fusion import LARGE

# A reduction with fewer rows than this is cut into parts, if it is long enough.
_FEW_ROWS = 16
# About the elements in such a part.
_PART = 2**15
# A result of this many bytes would have left the caches before anything read it.
_STREAMED_FROM = 2**25
# Prefetching gains up to a half once a thread's share of the operands is larger than this. In L2 it loses a tenth.
_FETCHED_FROM = 3 * 2**19
# A block of columns with more rows than this leaves L2.
_TALL = 256
# One that is narrower than this needs no prefetching.
_WIDE = 128


def launches(kernel: RowStep, target: Target, threads: int) -> list[Launch]:
    parts = [part for wide in widening.widened(kernel) for part in _shareable(wide)]
    return [_row_launch(each, target, threads) for part in parts for each in _packed(part)]


def _packed(kernel: RowStep) -> list[RowStep]:
    ndim = len(kernel.views[-1].shape)
    is_by_columns = kernel.reduces and densest_axis(kernel.views, kernel.program) != ndim - 1
    return [kernel] if is_by_columns else packing.packed(kernel)


def _shareable(kernel: RowStep) -> list[RowStep]:
    """Cut reductions whose results are too few for threads to share."""
    if kernel.views[-1].size < 4 * _PART or not kernel.reduces:
        return [kernel]
    *outer, length = kernel.views[-1].shape
    densest = densest_axis(kernel.views, kernel.program)
    breadth = 1 if densest == len(outer) else min(outer[densest], 128)
    step = rounded(_PART // breadth, 64)
    if math.prod(outer) >= _FEW_ROWS * breadth or length < 4 * step:
        return [kernel]
    views = kernel.views if densest == len(outer) else [moved(view, densest, -2) for view in kernel.views]
    return cut(kernel, views, step, breadth > 1)


def _as_matrices(view: View) -> View:
    """Give a view at least two axes."""
    padding = max(2 - len(view.shape), 0)
    return view.strided((1,) * padding + view.shape, (0,) * padding + view.strides)


def _streamed(kernel: RowStep) -> tuple[int, ...]:
    """Return the results that are stored past the caches, which saves reading their old lines first."""
    read = {view.buffer for view in kernel.views[: -kernel.writes]}
    return tuple(
        index
        for index, x in enumerate(kernel.views)
        if x.buffer not in read and x.buffer.nbytes >= _STREAMED_FROM and all(x.strides[-1:])
    )


def _unfetched(kernel: RowStep, views: Sequence[View]) -> tuple[int, ...]:
    """Return the operands that lie within a cache line of an earlier one, as a stencil's neighbours in a row do."""
    if kernel.reduces:
        return ()

    def is_beside(a: View, b: View) -> bool:
        is_alike = a.buffer is b.buffer and a.strides == b.strides and a.shifts == b.shifts
        return is_alike and abs(a.offset - b.offset) < LINE

    return tuple(index for index, view in enumerate(views) if any(is_beside(view, x) for x in views[:index]))


def _short_rows(code: RowKernel, views: Sequence[View], target: Target) -> short_rows.ShortRows | None:
    """Return the code for many short rows, if these are such. A small kernel is not worth other code."""
    height, width = views[-1].shape[-2:]
    vectors = pieces_of(width, code.lanes(target))
    if vectors > short_rows.LONGEST or height < short_rows.GROUP or views[-1].size < LARGE:
        return None
    return short_rows.ShortRows(code, tuple(access_of(swapped(view)) for view in views), vectors)


def _row_launch(kernel: RowStep, target: Target, threads: int) -> Launch:
    ndim = len(kernel.views[-1].shape)
    densest = densest_axis(kernel.views, kernel.program) if ndim else 0
    by_columns = kernel.reduces and densest != ndim - 1
    views = [moved(view, densest, -1) if by_columns else _as_matrices(view) for view in kernel.views]
    height, width = views[-1].shape[-2:]
    claims = claims_of(views[-1].size, threads)
    # Each batch item is cut into so many tiles.
    pieces = pieces_of(claims, batch_of(views))

    nbytes = sum(buffer.nbytes for buffer in {view.buffer for view in views})
    is_far = nbytes > _FETCHED_FROM * threads and (width >= _WIDE or not by_columns)
    operands = Operands(accesses(kernel, views), is_far, _streamed(kernel), _unfetched(kernel, views) if is_far else ())
    if by_columns:
        launch = _column_launch(kernel, operands, views, min(pieces, threads))
        return replace(launch, grain=pieces_of(launch.tiles, claims))

    code = RowKernel(kernel.program, operands)
    short = _short_rows(code, views, target) if kernel.reduces else None
    if short:
        tile = (step_of(height, pieces, short_rows.GROUP), width)
        return Launch(short, views, (height, width), tile, scratch=short.scratch).grained(claims)
    if kernel.reduces:
        tile = (step_of(height, pieces, 1), width)
    elif densest == ndim - 2:
        # A transposed operand: narrow tiles use the whole of each cache line while it is there.
        tile = (min(height, 256), min(width, 64))
    else:
        tile = (step_of(height, pieces, 1), step_of(width, pieces_of(pieces, height), 64))
    launch = Launch(code, views, (height, width), tile, scratch=code.scratch(width))
    return replace(launch, grain=pieces_of(launch.tiles, claims))


def _column_launch(kernel: RowStep, operands: Operands, views: Sequence[View], pieces: int) -> Launch:
    height, width = views[-1].shape[-2:]
    fixed = tuple(index for index, view in enumerate(views) if not view.strides[-2])
    code = columns.ColumnKernel(kernel.program, operands, fixed)
    # A narrower block stays in L2 from one pass to the next, unless it is tall.
    widest = columns.COLUMNS if height > _TALL else columns.COLUMNS // 4
    tile = (height, min(step_of(width, pieces, 64), widest))
    return Launch(code, views, (height, width), tile, scratch=code.scratch)
