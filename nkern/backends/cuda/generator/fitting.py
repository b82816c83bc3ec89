"""Fits a row program to a GPU: its schedule, the width of its loads, and how its threads share a row."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nkern.backends.cuda.code import WARP, WIDEST, Target, number
from nkern.backends.cuda.generator.bodies import THREADS, TILE, Body, Operand, Role, Schedule
from nkern.backends.cuda.generator.shortcuts import begins_with_softmax_sum
from nkern.backends.cutting import moved, pieces_of
from nkern.backends.passes import densest_axis, pass_needs, passes, steady, varying
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import GATHER, LOAD, STORE, Program
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import BufferKind, View

# A kernel of more lines than this is bound by its arithmetic, and unrolling it would only take long to compile.
_UNROLLED = 48
# A row of this many elements takes the widest loads however it is aligned. A shorter one is mostly ends.
_RAGGED_FROM = 128
# A kernel over this many elements has indices of 64 bits.
_WIDE_FROM = 2**30
# The most operands that go through shared memory, which holds five tiles of float64 without being asked for more.
_MOST_TILES = 4
# The vectors of a row that a thread may keep. There are few choices, so that few kernels are compiled.
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)


class _Group(NamedTuple):
    """So many threads in a `cluster` of blocks. Each keeps at most so many `elements` of a row, in so many `words`."""

    threads: int
    cluster: int
    elements: int
    words: int


# A multiprocessor has 65,536 registers.
_THREADS_WITH_64_REGISTERS = 1024
_IN_ONE_BLOCK = [_Group(WARP, 1, 32, 96), _Group(THREADS, 1, 32, 96)]
_LARGE_BLOCKS = [_Group(512, 1, 64, 64), _Group(1024, 1, 32, 32)]
# Several small blocks fit on a multiprocessor, so one's loads overlap another's arithmetic.
_CLUSTERS = [*(_Group(THREADS * n, n, 32, 64) for n in (2, 4, 8)), _Group(4096, 8, 64, 64)]


class Fit(NamedTuple):
    """A body, its arguments, and the blocks that it can use."""

    body: Body
    arguments: tuple[View, ...]
    blocks: int


def schedule_of(kernel: RowStep) -> tuple[Schedule, list[View]]:
    """Return a kernel's schedule, and its views with their axes in the order that the schedule wants."""
    views = [x if x.shape else replace(x, shape=(1,), strides=(0,)) for x in kernel.views]
    last = len(views[0].shape) - 1
    if len(passes(kernel.program)) == 1:
        return _elementwise(kernel.program, views)
    densest = densest_axis(views, kernel.program)
    if densest == last:
        return Schedule.ROWS, views
    return Schedule.COLUMNS, [moved(view, densest, -1) for view in views]


def _elementwise(program: Program, views: list[View]) -> tuple[Schedule, list[View]]:
    """The columns are the result's dense axis. If an operand's is another, that one becomes the rows of the tiles."""
    shape = views[0].shape
    columns = _dense_axis(views[-1])
    if columns is not None and shape[columns] >= TILE // 2:
        views = [moved(view, columns, -1) for view in views]
    *outer, length = views[0].shape
    loaded = [views[line.operand] for line in program if line.op is LOAD and line.operand is not None]
    turned = [axis for view in loaded if view.strides[-1] and (axis := _dense_axis(view)) not in (None, len(outer))]
    if turned and turned[0] is not None and min(outer[turned[0]], length) >= TILE // 2 and len(turned) <= _MOST_TILES:
        return Schedule.TILES, [moved(view, turned[0], -2) for view in views]
    return Schedule.ELEMENTWISE, views


def _dense_axis(view: View) -> int | None:
    axes = [axis for axis, stride in enumerate(view.strides) if stride == view.dtype.itemsize and view.shape[axis] > 1]
    return max(axes, default=None)


def fits(kernel: RowStep, target: Target) -> Iterator[Fit]:
    """Yield the ways to run a kernel, best first. Each needs fewer registers than the one before."""
    schedule, views = schedule_of(kernel)
    shape = views[0].shape
    program, arrays = _with_tables(kernel.program, views)
    roles = _roles(program, arrays)
    pairs = zip(roles, arrays, strict=True)
    operands = tuple(_operand(role, view, len(shape)) if role else None for role, view in pairs)
    plain = Body(program, schedule, len(shape), operands, is_narrow=math.prod(shape) < _WIDE_FROM)
    arguments = tuple(_arguments(plain, arrays, shape))
    wide = _widest(plain, arrays, shape[-1], target.is_aligned)
    if schedule is Schedule.ROWS:
        bodies = _row_bodies(wide, plain, shape[-1], target)
    elif schedule is Schedule.COLUMNS:
        warps = THREADS // WARP
        bodies = [replace(wide, group=warps, depth=_streamed_depth(wide)), replace(plain, group=warps)]
    else:
        bodies = [wide, plain]
    for body in bodies:
        yield Fit(body, arguments, _blocks(body, shape))


def _with_tables(program: Program, views: Sequence[View]) -> tuple[Program, list[View]]:
    """Give each gathered operand its axis back, as a first one. A gather then needs only its position."""
    lines, arrays = list(program), list(views)
    for index, line in enumerate(program):
        if line.op is GATHER and line.operand is not None:
            position, *constants = line.arguments
            extent, stride = (int(views[program[at].operand or 0].buffer.data) for at in constants)  # type: ignore[arg-type]
            view = views[line.operand]
            arrays[line.operand] = view.strided((extent, *view.shape), (stride, *view.strides))
            lines[index] = line._replace(arguments=(position,))
    return tuple(lines), arrays


def _roles(program: Program, views: Sequence[View]) -> list[Role | None]:
    roles: list[Role | None] = [None] * len(views)
    used = {argument for line in program for argument in line.arguments}
    by_kind = {BufferKind.FAULT: Role.FAULT, BufferKind.COUNTER: Role.COUNTER, BufferKind.CONSTANT: Role.CONSTANT}
    for index, line in enumerate(program):
        if line.operand is None or not (index in used or line.op is STORE):
            continue
        buffer = views[line.operand].buffer
        if line.op is STORE:
            roles[line.operand] = Role.RESULT
        elif line.op is GATHER:
            roles[line.operand] = Role.TABLE
        else:
            roles[line.operand] = by_kind.get(buffer.kind, Role.NUMBER if buffer.device == "cpu" else Role.ARRAY)
    return roles


def _operand(role: Role, view: View, count: int) -> Operand:
    if role in (Role.FAULT, Role.NUMBER, Role.CONSTANT):
        return Operand(role, view.dtype)
    # A table's first axis is its own.
    extents, strides = view.shape[-count:], view.strides[-count:]
    axes = tuple(axis for axis in range(count) if strides[axis] and extents[axis] > 1)
    unit = 1 if role is Role.COUNTER else view.dtype.itemsize
    return Operand(role, view.dtype, axes, tuple(axis for axis in axes if strides[axis] == unit))


def _arguments(body: Body, views: Sequence[View], shape: Sequence[int]) -> Iterator[View]:
    for at, operand in body.in_order():
        view = views[at]
        if operand.role is Role.FAULT:
            yield view.strided((2,), (dtypes.int64.itemsize,))
        elif operand.role is Role.COUNTER:
            yield number(view.offset)
            yield from (number(view.strides[axis]) for axis in operand.axes if axis not in operand.unit_axes)
        else:
            axes = [0, *(axis + 1 for axis in operand.axes)] if operand.role is Role.TABLE else list(operand.axes)
            yield view.along(axes, tuple(view.shape[axis] for axis in axes))
    yield from (number(extent) for axis, extent in enumerate(shape) if body.holder_of(axis) is None)


def _widest(body: Body, views: Sequence[View], length: int, is_aligned: bool) -> Body:
    """Return the body with as many lanes as fill the widest load of the narrowest operand, where that is possible."""
    last = body.axes - 1
    dense = [at for at, x in enumerate(body.operands) if x and last in x.unit_axes and x.role is not Role.COUNTER]
    if not dense or len(body.program) > 4 * _UNROLLED or body.schedule is Schedule.TILES:
        return body
    most = WIDEST // max(min(views[at].dtype.itemsize for at in dense), 2)
    lanes = math.gcd(most, length) if is_aligned else 1
    for view in (views[at] for at in dense):
        outer = [stride for stride, extent in zip(view.strides[:-1], view.shape, strict=False) if extent > 1]
        alignment = math.gcd(WIDEST, view.offset, *outer, *(stride for _, stride in view.shifts))
        if alignment < WIDEST:
            lanes = min(lanes, alignment // view.dtype.itemsize)
    if lanes < most and length >= _RAGGED_FROM and body.schedule is not Schedule.COLUMNS:
        return replace(body, lanes=most, is_ragged=True)
    if lanes == 1:
        return body
    operands = (x._replace(is_aligned=True) if x and at in dense else x for at, x in enumerate(body.operands))
    return replace(body, lanes=lanes, operands=tuple(operands))


def _vectors(body: Body, length: int) -> int:
    """Return how many cover a row. A ragged one may begin at a vector's last lane."""
    return pieces_of(length + (body.lanes - 1 if body.is_ragged else 0), body.lanes)


def _moving(body: Body) -> set[int]:
    """Return the lines that vary along the axis that is reduced."""
    return varying(body.program, body.along(body.axes - (2 if body.schedule is Schedule.COLUMNS else 1)))


def _streamed_depth(body: Body) -> int:
    return 4 if len(_moving(body)) * body.lanes <= 2 * _UNROLLED else 1


def _row_bodies(wide: Body, plain: Body, length: int, target: Target) -> list[Body]:
    vectors = _vectors(wide, length)
    if length <= 8:
        groups = [_Group(1, 1, 8, 96)]
    elif vectors <= 16:
        groups = [_Group(8, 1, 16, 96)]
    elif _passes_over_row(wide) - begins_with_softmax_sum(wide.program) <= 1:
        groups = _IN_ONE_BLOCK
    else:
        groups = _IN_ONE_BLOCK + (_CLUSTERS if target.architecture >= (9, 0) else _LARGE_BLOCKS)
    resident = itertools.islice(_resident(wide, groups, vectors), 3)
    group = THREADS if vectors > 4 * WARP else groups[0].threads
    streamed = replace(wide, group=group, depth=_streamed_depth(wide))
    if begins_with_softmax_sum(wide.program):
        streamed = replace(streamed, has_running_maximum=True)
    return [*resident, streamed, replace(plain, group=group)]


def _passes_over_row(body: Body) -> int:
    """Return how many of a program's passes need the row."""
    moving = _moving(body)
    fixed = steady(body.program, moving)
    return sum(not moving.isdisjoint(pass_needs(body.program, lines, fixed)) for lines in passes(body.program))


def _resident(body: Body, groups: Sequence[_Group], vectors: int) -> Iterator[Body]:
    """Yield the bodies whose threads keep a whole row between them, and so read it once."""
    # An operand that every row shares is cached, and need not be kept.
    own = [body.operands[at] for at in body.along(body.axes - 1)]
    kept = [x for x in own if x and x.role in (Role.ARRAY, Role.TABLE) and (len(x.axes) > 1 or body.axes == 1)]
    words = sum(max(x.dtype.itemsize // 4, 1) for x in kept)
    by_lines = max(32 * _UNROLLED // (len(_moving(body)) + 1), body.lanes)
    for group in groups:
        most = min(group.elements, group.words // max(words, 1), by_lines) // body.lanes
        depths = [depth for depth in _DEPTHS if vectors <= depth * group.threads and depth <= most]
        if not depths:
            continue
        resident = replace(body, group=group.threads, cluster=group.cluster, depth=depths[0], is_resident=True)
        resident = replace(resident, is_full=vectors == resident.depth * group.threads and not body.is_ragged)
        # Left to itself, the assembler takes half as many registers again as such a kernel needs.
        if 16 <= words * resident.depth * body.lanes <= 32 and resident.threads < _THREADS_WITH_64_REGISTERS:
            yield replace(resident, least_blocks=_THREADS_WITH_64_REGISTERS // resident.threads)
        yield resident


def _blocks(body: Body, shape: Sequence[int]) -> int:
    rows = math.prod(shape[:-1])
    match body.schedule:
        case Schedule.ELEMENTWISE:
            return pieces_of(rows * _vectors(body, shape[-1]), THREADS)
        case Schedule.TILES:
            return math.prod(shape[:-2]) * pieces_of(shape[-2], TILE) * pieces_of(shape[-1], TILE)
        case Schedule.COLUMNS:
            return math.prod(shape[:-2]) * pieces_of(shape[-1], WARP * body.lanes)
    return pieces_of(rows * body.group, body.threads)
