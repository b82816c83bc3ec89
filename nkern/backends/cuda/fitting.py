"""Fits a row program to a GPU: its schedule, the width of its loads, and how its threads share a row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nkern.backends.cuda.bodies import THREADS, VALUE, WARP, WIDEST, Rows
from nkern.backends.passes import SAME, STRIDED, UNIT, densest_axis, passes, varying
from nkern.infer.ir.row_programs import GATHER, LOAD
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import View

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
    if (densest := densest_axis(views, kernel.program)) == last:
        return "row", views
    order = [*(axis for axis in range(last) if axis != densest), densest, last]
    return "column", [
        replace(x, shape=tuple(x.shape[a] for a in order), strides=tuple(x.strides[a] for a in order)) for x in views
    ]


def fits(kernel: RowStep, is_aligned: bool) -> list[Fit]:
    """Return the ways to run a kernel, best first. Each needs fewer registers than the one before.

    Unless its buffers' addresses are aligned for the widest loads, it takes one element at a time.
    """
    (schedule, views), program = schedule_of(kernel), kernel.program
    shape, along = views[0].shape, len(views[0].shape) - 1 - (schedule == "column")
    access = tuple(_access(view, along) for view in views)
    lanes = _lanes(kernel, views, access, along, schedule != "flat") if is_aligned else 1
    body, rows = Rows(program, schedule, len(shape), access, lanes=lanes), math.prod(shape[:along])
    if schedule == "flat":
        return [
            Fit(x, views, THREADS, -(-rows * -(-shape[-1] // x.lanes) // THREADS))
            for x in (body, replace(body, lanes=1))
        ]
    body = replace(body, moving=tuple(index for index, view in enumerate(views) if view.strides[-1]))
    moving = varying(program, body.moving)
    deep = 4 if len(moving) * lanes <= _UNROLLED else 1
    if schedule == "column":
        options = [replace(body, group=THREADS // WARP, depth=depth, lanes=n) for depth, n in [(deep, lanes), (1, 1)]]
        return [Fit(x, views, THREADS, rows * -(-shape[along] // (WARP * x.lanes))) for x in options]
    loads = [line for index, line in enumerate(program) if index in moving and line.op in (LOAD, GATHER)]
    # An operand that every row shares is cached, and need not be kept.
    words = sum(max(x.dtype.itemsize // 4, 1) for x in loads if any(views[x.operand or 0].strides[:-1]) or rows == 1)
    most = max(min(_KEPT // max(words, 1), _UNROLLED * _KEPT // (2 * len(moving) + 1)) // lanes, 1)
    vectors = -(-shape[-1] // lanes)
    group = next((n for n in (WARP, THREADS) if vectors <= n * min(most, 8)), _LARGE)
    options = []
    for size in (group, 2 * group) if group == _LARGE else (group,):
        depth = 1 << (-(-vectors // size) - 1).bit_length()
        full = depth if vectors == size * depth else depth // 2
        kept = replace(body, group=size, depth=depth, is_resident=True, full=full)
        options += [kept] * (depth <= most * (1 + (size == _LARGE)))
    options += [replace(body, group=group, depth=deep), replace(body, group=min(group, THREADS), lanes=1)]
    return [Fit(x, views, max(x.group, THREADS), -(-rows // max(THREADS // x.group, 1))) for x in options]


def _access(view: View, along: int) -> str:
    kind, stride = view.buffer.kind, view.strides[along]
    if kind == "constant" or (view.buffer.device == "cpu" and kind != "counter"):
        return VALUE
    return SAME if not stride else UNIT if stride == view.dtype.itemsize and kind != "counter" else STRIDED


def _lanes(kernel: RowStep, views: Sequence[View], access: Sequence[str], along: int, has_no_tail: bool) -> int:
    """Return the most elements, up to a widest load of the narrowest operand, that every load can be aligned for."""
    steps = {line.operand: kernel.program[line.arguments[2]].operand for line in kernel.program if line.op is GATHER}
    sizes = [view.dtype.itemsize for view, how in zip(views, access, strict=True) if how == UNIT]
    lanes = WIDEST // max(min(sizes), 2) if sizes and len(kernel.program) <= 4 * _UNROLLED else 1
    lanes = math.gcd(lanes, views[0].shape[along]) if has_no_tail else lanes
    for index, view in enumerate(views):
        if access[index] == UNIT:
            others = [stride for axis, stride in enumerate(view.strides) if axis != along]
            gathered = [] if (step := steps.get(index)) is None else [int(views[step].buffer.data)]  # type: ignore[arg-type]
            common = math.gcd(WIDEST, view.offset, *others, *gathered)
            lanes = lanes if common == WIDEST else min(lanes, common // view.dtype.itemsize)
    return lanes
