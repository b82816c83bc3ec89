"""Fits a row program to a GPU: its schedule, the width of its loads, and how its threads share a row."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nkern.backends.cuda.bodies import THREADS, VALUE, WARP, WIDEST, Rows
from nkern.backends.cutting import moved, pieces_of
from nkern.backends.passes import SAME, STRIDED, UNIT, densest_axis, passes, varying
from nkern.infer.ir.row_programs import GATHER, LOAD
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import BufferKind, View

# The threads of a block that takes one long row.
_LARGE = 512
# The words of a row that one thread keeps in registers, or twice as many in a block of `_LARGE` threads.
_KEPT = 32
# A kernel of more lines than this is bound by its arithmetic, and unrolling it would only take long to compile.
_UNROLLED = 48


class Fit(NamedTuple):
    """A body, its views with their axes in its order, the threads in its blocks, and the blocks that it can use."""

    body: Rows
    views: Sequence[View]
    threads: int
    blocks: int


def schedule_of(kernel: RowStep) -> tuple[str, list[View]]:
    """Return a kernel's schedule, and its views with the axis of the lanes where that schedule wants it."""
    views = [x if x.shape else replace(x, shape=(1,), strides=(0,)) for x in kernel.views]
    last = len(views[0].shape) - 1
    if len(passes(kernel.program)) == 1:
        return "flat", views
    densest = densest_axis(views, kernel.program)
    if densest == last:
        return "row", views
    return "column", [moved(view, densest, -2) for view in views]


def fits(kernel: RowStep, is_aligned: bool) -> list[Fit]:
    """Return the ways to run a kernel, best first. Each needs fewer registers than the one before.

    Unless its buffers' addresses are aligned for the widest loads, it takes one element at a time.
    """
    schedule, views = schedule_of(kernel)
    shape = views[0].shape
    # The axis of the lanes.
    along = len(shape) - (2 if schedule == "column" else 1)
    rows = math.prod(shape[:along])
    access = tuple(_access(view, along) for view in views)
    lanes = _lanes(kernel, views, access, along, schedule != "flat") if is_aligned else 1
    body = Rows(kernel.program, schedule, len(shape), access, lanes=lanes)
    if schedule == "flat":
        options = [body, replace(body, lanes=1)]
        return [Fit(x, views, THREADS, pieces_of(rows * pieces_of(shape[-1], x.lanes), THREADS)) for x in options]

    body = replace(body, moving=tuple(index for index, view in enumerate(views) if view.strides[-1]))
    moving = varying(kernel.program, body.moving)
    depth = 4 if len(moving) * lanes <= _UNROLLED else 1
    if schedule == "column":
        body = replace(body, group=THREADS // WARP)
        options = [replace(body, depth=depth), replace(body, lanes=1)]
        return [Fit(x, views, THREADS, rows * pieces_of(shape[along], WARP * x.lanes)) for x in options]

    vectors = pieces_of(shape[-1], lanes)
    most = _most_kept(kernel, views, moving, lanes, rows)
    group = next((size for size in (WARP, THREADS) if vectors <= size * min(most, 8)), _LARGE)
    options = [
        *_resident(body, group, vectors, most),
        replace(body, group=group, depth=depth),
        replace(body, group=min(group, THREADS), lanes=1),
    ]
    return [Fit(x, views, max(x.group, THREADS), pieces_of(rows, max(THREADS // x.group, 1))) for x in options]


def _most_kept(kernel: RowStep, views: Sequence[View], moving: Collection[int], lanes: int, rows: int) -> int:
    """Return how many of a row's vectors one thread may keep in registers, given the lines that vary along it."""
    words = 0
    for index, line in enumerate(kernel.program):
        is_load = index in moving and line.op in (LOAD, GATHER)
        # An operand that every row shares is cached, and need not be kept.
        if is_load and (rows == 1 or any(views[line.operand or 0].strides[:-1])):
            words += max(line.dtype.itemsize // 4, 1)
    by_registers = _KEPT // max(words, 1)
    by_lines = _UNROLLED * _KEPT // (2 * len(moving) + 1)
    return max(min(by_registers, by_lines) // lanes, 1)


def _resident(body: Rows, group: int, vectors: int, most: int) -> Iterator[Rows]:
    """Yield the bodies whose threads keep a whole row between them, and so read it once."""
    sizes = (_LARGE, 2 * _LARGE) if group == _LARGE else (group,)
    for size in sizes:
        # The least power of two that covers the row.
        depth = 1 << (pieces_of(vectors, size) - 1).bit_length()
        if depth <= (2 * most if size == _LARGE else most):
            full = depth if vectors == size * depth else depth // 2
            yield replace(body, group=size, depth=depth, is_resident=True, full=full)


def _access(view: View, along: int) -> str:
    is_counter = view.buffer.kind is BufferKind.COUNTER
    if view.buffer.kind is BufferKind.CONSTANT or (view.buffer.device == "cpu" and not is_counter):
        return VALUE
    stride = view.strides[along]
    if not stride:
        return SAME
    return UNIT if stride == view.dtype.itemsize and not is_counter else STRIDED


def _lanes(kernel: RowStep, views: Sequence[View], access: Sequence[str], along: int, has_no_tail: bool) -> int:
    """Return the most elements, up to a widest load of the narrowest operand, that every load can be aligned for."""
    dense = [index for index, how in enumerate(access) if how == UNIT]
    if not dense or len(kernel.program) > 4 * _UNROLLED:
        return 1
    narrowest = min(views[index].dtype.itemsize for index in dense)
    lanes = WIDEST // max(narrowest, 2)
    if has_no_tail:
        lanes = math.gcd(lanes, views[0].shape[along])
    # For each operand that is gathered from, the constant operand that holds its stride.
    gathered = {line.operand: kernel.program[line.arguments[2]].operand for line in kernel.program if line.op is GATHER}
    for index in dense:
        view = views[index]
        strides = [stride for axis, stride in enumerate(view.strides) if axis != along]
        constant = gathered.get(index)
        if constant is not None:
            strides.append(int(views[constant].buffer.data))  # type: ignore[arg-type]
        alignment = math.gcd(WIDEST, view.offset, *strides)
        if alignment < WIDEST:
            lanes = min(lanes, alignment // view.dtype.itemsize)
    return lanes
