"""Fits a plan's kernel to the CPU: which code it needs, how it is cut into tiles, and its scratch memory.

The thread count decides only how the result is cut into tiles. No sum crosses a tile, so it never changes a bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

from nkern.codegen.cpu import attention, attention_gradient, matmul, rows, scan, scatter, short_rows, tiles
from nkern.codegen.cpu.access import access_of, accesses
from nkern.codegen.cpu.loader import Description
from nkern.codegen.cpu.reducers import KINDS
from nkern.codegen.cpu.rows import RowKernel
from nkern.codegen.cpu.runner import HEADER
from nkern.codegen.cpu.target import Target
from nkern.codegen.cutting import cut, scratch
from nkern.codegen.passes import SAME, UNIT, densest_axis
from nkern.infer.dtypes import DType, is_bfloat16
from nkern.infer.plan.buffers import aligned
from nkern.infer.plan.cost import BLOCKS, LEAST_WORK
from nkern.infer.plan.fusion import LARGE
from nkern.infer.plan.steps import Kernel
from nkern.infer.plan.views import View

# A reduction with fewer rows than the first is cut, if it is long enough, into parts of about the second's elements.
_FEW_ROWS, _PART = 16, 2**15
# A thin product: the depth of one pass, the most bytes of sums in a tile, and its parts and their least depth.
_THIN_DEPTH, _THIN_SUMS, _PARTS, _LEAST_PART = 4096, 2**15, 8, 128
# A result of this many bytes would have left the caches before anything read it.
_STREAMED_FROM = 2**25
# From this depth, a product with few columns is worth transposing, though its results are then scattered.
_DEEP = 256
# The most rows in a product's block, and in attention's; and the keys that attention takes at a time.
_PRODUCT_ROWS, _QUERIES, _KEYS = 1536, 384, 256


@dataclass(frozen=True)
class Launch:
    """A kernel ready for the runner. Its views share their leading, batch axes; the last two are its own.

    Attributes:
        block: the rows and columns that the code covers in each batch item.
        tile: the rows and columns that it covers in one call.
        grain: the tiles that a thread claims at once.
        extra: its parameters after the strides.
        scratch: the bytes that each thread needs.
    """

    description: Description
    views: Sequence[View]
    block: tuple[int, int]
    tile: tuple[int, int]
    extra: tuple[int, ...] = ()
    scratch: int = 0
    grain: int = 1

    @property
    def tiles(self) -> int:
        """The number of calls in all."""
        return _batch(self.views) * math.prod(map(_pieces, self.block, self.tile))

    def record(self, code: int, place: Callable[[View], tuple[int, int, int]]) -> list[int]:
        """Return the runner's record, given the code's address and each view's `PLACE`."""
        batch = self.views[-1].shape[:-2]
        table = [number for view in self.views for number in (*place(view), *view.strides[:-2])]
        body = [*batch, *table, *(stride for view in self.views for stride in view.strides[-2:]), *self.extra]
        header = [code, len(self.views), len(batch), *self.block, *self.tile, self.tiles, self.grain]
        return [len(HEADER) + len(body), *header, *body]


def prepare(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    """Return the launches that carry out a kernel, in order."""
    return _KINDS[kernel.kind](kernel, target, threads)


def _pieces(extent: int, step: int) -> int:
    return -(-extent // step)


def _rounded(extent: int, unit: int) -> int:
    return _pieces(extent, unit) * unit


def _step(extent: int, pieces: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `extent` into at most `pieces`."""
    return _rounded(_pieces(extent, pieces), unit)


def _batch(views: Sequence[View]) -> int:
    return math.prod(views[-1].shape[:-2])


def _claims(work: int, threads: int) -> int:
    claims = min(work // LEAST_WORK, threads * BLOCKS if threads > 1 else 1)
    return claims - claims % threads if claims > threads else max(claims, 1)


def _ordered(view: View, axes: Sequence[int]) -> View:
    """Permute a view, and give it at least two axes."""
    padding = max(2 - len(axes), 0)
    shape, strides = (tuple(values[axis] for axis in axes) for values in (view.shape, view.strides))
    return replace(view, shape=(1,) * padding + shape, strides=(0,) * padding + strides)


def _swapped(view: View) -> View:
    count = len(view.shape)
    return _ordered(view, [*range(count - 2), count - 1, count - 2])


def _rows(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    return [_row_launch(part, threads) for part in _shareable(kernel)]


def _shareable(kernel: Kernel) -> list[Kernel]:
    """Cut reductions whose results are too few for threads to share."""
    if kernel.views[-1].size < 4 * _PART or not any(line.op in KINDS for line in kernel.program):
        return [kernel]
    *outer, length = kernel.views[-1].shape
    densest = densest_axis(kernel.views, kernel.program)
    breadth = 1 if densest == len(outer) else min(outer[densest], 128)
    step = _rounded(_PART // breadth, 64)
    if math.prod(outer) >= _FEW_ROWS * breadth or length < 4 * step:
        return [kernel]
    axes = [*sorted(range(len(outer)), key=lambda axis: axis == densest), len(outer)]
    views = [_ordered(view, axes) for view in kernel.views] if outer else kernel.views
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
        for index, x in enumerate(map(_swapped, views))
    ]
    return short_rows.ShortRows(_row_kernel(kernel, "column", seen), turned)


def _row_launch(kernel: Kernel, threads: int) -> Launch:
    axes = list(range(len(kernel.views[-1].shape)))
    schedule = "row" if any(line.op in KINDS for line in kernel.program) else "flat"
    if schedule == "row" and (densest := densest_axis(kernel.views, kernel.program)) != axes[-1]:
        schedule, axes = "column", [*(axis for axis in axes if axis != densest), densest]
    views = [_ordered(view, axes) for view in kernel.views]
    code, (height, width) = _row_kernel(kernel, schedule, views), views[-1].shape[-2:]
    claims = _claims(views[-1].size, threads)
    pieces = _pieces(claims, _batch(views))
    if schedule == "row" and (short := _short_rows(kernel, views)):
        tile = (_step(height, pieces, short_rows.BLOCK), width)
        return _grained(Launch(short, views, (height, width), tile, scratch=short.scratch), claims)
    if schedule == "column":
        tile = (height, min(_step(width, min(pieces, threads), 64), rows.COLUMNS))
    elif schedule == "flat" and len(axes) > 1 and densest_axis(views, kernel.program) == len(views[0].shape) - 2:
        # A transposed operand: narrow tiles use the whole of each cache line while it is there.
        tile = (min(height, 256), min(width, 64))
    else:
        tile = (_step(height, pieces, 1), width if schedule == "row" else _step(width, _pieces(pieces, height), 64))
    # A pass of dear ops is long enough to hide the fetching of the result's lines.
    launch = Launch(
        code, views, (height, width), tile, (0 if code.stashed() else _streamed(kernel),), code.scratch(width)
    )
    return replace(launch, grain=_pieces(launch.tiles, claims))


def _operand(view: View) -> tiles.Operand:
    unit = [stride == view.dtype.itemsize for stride in view.strides[-2:]]
    if unit[1] and (view.shape[-1] > 1 or not unit[0]):
        return tiles.Operand(view.dtype, tiles.BY_ROWS)
    return tiles.Operand(view.dtype, tiles.BY_COLUMNS if unit[0] else tiles.STRIDED)


def _offsets(*sizes: int) -> list[int]:
    """Lay blocks end to end in scratch memory. Return where each after the first begins, and the total."""
    return [sum(map(aligned, sizes[: count + 1])) for count in range(len(sizes))]


def _pitch(elements: int, size: int) -> int:
    """Return the bytes for a scratch row: room for a last whole vector, and no power of two to alias in cache."""
    return aligned(elements * size) + 64


def _grained(launch: Launch, claims: int) -> Launch:
    """Let a thread claim several tiles at once where they are many and small."""
    return replace(launch, grain=launch.tiles if claims == 1 else max(launch.tiles // (claims * BLOCKS), 1))


def _matmul(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    views, strip = list(kernel.views), target.blocks.rows
    (height, depth), width = views[0].shape[-2:], views[1].shape[-1]
    is_deep = depth >= _DEEP and width <= tiles.THIN_ROWS < height and not any(x.op in KINDS for x in kernel.program)
    if is_deep or (width == 1 and height > strip):
        # A matrix times a few vectors is, transposed, a thin product.
        views = [_swapped(view) for view in (views[1], views[0], *views[2:])]
    (height, depth), width = views[0].shape[-2:], views[1].shape[-1]
    epilogue = RowKernel(kernel.program, "flat", (SAME, SAME, *map(access_of, views[2:])))
    code = matmul.MatmulKernel(_operand(views[0]), _operand(views[1]), epilogue)
    claims = _claims(_batch(views) * _pieces(height, strip) * width * depth, threads)
    is_thin = height <= tiles.THIN_ROWS
    # A small product is not worth other code.
    if height >= _PRODUCT_ROWS and 2 * width <= tiles.tile_width(target, code.dtype):
        code = replace(code, is_narrow=True)
    is_dense = tiles.STRIDED not in (code.a.order, code.b.order)
    if is_bfloat16(code.a.dtype) and target.multiplies_pairs and is_dense and not is_thin:
        code = replace(code, a=code.a._replace(pairs=1), b=code.b._replace(pairs=0))
    launches = (_thin if is_thin else _blocked)(code, views, target, min(claims, threads))
    return [
        _grained(launch, claims if index == 0 else _claims(views[-1].size, threads))
        for index, launch in enumerate(launches)
    ]


def _with_parts(views: Sequence[View], count: int, dtype: DType) -> list[View]:
    """Add the operand that holds `count` rows of sums for each batch item, in memory that threads share."""
    shape = (*views[-1].shape[:-2], count, _pitch(views[-1].shape[-1], dtype.itemsize) // dtype.itemsize)
    return [*views, scratch(shape, dtype, "cpu")]


def _thin(code: matmul.MatmulKernel, views: Sequence[View], target: Target, threads: int) -> list[Launch]:
    (height, depth), width, batch = views[0].shape[-2:], views[1].shape[-1], _batch(views)
    # The parts depend on the shape alone. Dot products stream separate stretches without them.
    wanted = 1 if code.b.order == tiles.BY_COLUMNS else min(_pieces(_PARTS, batch), _pieces(depth, _LEAST_PART))
    part_depth = _step(depth, wanted, 16)
    parts = _pieces(depth, part_depth)
    widest = _THIN_SUMS // (height * code.dtype.itemsize)
    step = _step(width, _rounded(_pieces(width, widest), _pieces(threads, batch * parts)), 16)
    a_pitch = _pitch(min(_THIN_DEPTH, depth), code.dtype.itemsize)
    layout = matmul.Layout(matmul.PART, depth, _THIN_DEPTH, a_pitch, height=height, part_depth=part_depth)
    views = _with_parts(views, parts * height, code.dtype)
    return [
        Launch(
            code,
            views,
            (parts, width),
            (1, step),
            astuple(layout),
            0 if code.reads_in_place else tiles.THIN_ROWS * a_pitch,
        ),
        Launch(code, views, (1, width), (1, step), astuple(replace(layout, mode=matmul.MERGE))),
    ]


def _blocked(code: matmul.MatmulKernel, views: Sequence[View], target: Target, threads: int) -> list[Launch]:
    (height, depth), width, blocks = views[0].shape[-2:], views[1].shape[-1], target.blocks
    size, tile_width, group = code.dtype.itemsize, tiles.tile_width(target, code.dtype), code.packed_rows(target)
    unit = 1 if code.a.pairs is None else 2
    depth_step = _step(_pieces(depth, unit), _pieces(depth * size, blocks.depth * unit), 16)
    widest = min(blocks.panel // (depth_step * size), 1024) // tile_width * tile_width
    reduces = any(line.op in KINDS for line in code.epilogue.program)
    down, across = _pieces(height, _PRODUCT_ROWS), 1 if reduces else _pieces(width, widest)
    # Cut further until the threads have equal shares, along the side that repeats the least packing.
    while down * across % _pieces(threads, _batch(views)):
        if not reduces and width // across >= min(height // down, 8 * tile_width):
            across += 1
        else:
            down += 1
    tile = (_step(height, down, group), _step(width, across, tile_width))
    a_pitch, panel_pitch, sums_pitch = _pitch(depth_step, size), depth_step * tile_width * size, _pitch(tile[1], size)
    panels, sums, total = _offsets(
        0 if code.reads_in_place else _rounded(group, 16) * a_pitch,
        tile[1] // tile_width * panel_pitch,
        (tile[0] if depth > depth_step * unit else blocks.rows) * sums_pitch,
    )
    layout = matmul.Layout(matmul.BLOCK, depth, depth_step * unit, a_pitch, panels, panel_pitch, sums, sums_pitch)
    return [Launch(code, _with_parts(views, 0, code.dtype), (height, width), tile, astuple(layout), total)]


def _attention(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    q, k, v, scale, *mask, out = kernel.views
    views = [q, _swapped(k), v, scale, *mask, out]
    code = attention.AttentionKernel(*map(_operand, views[:3]), _operand(mask[0]) if mask else None)  # type: ignore[call-arg]
    (length, width), (keys, columns) = q.shape[-2:], v.shape[-2:]
    size, tile_width, height = code.dtype.itemsize, tiles.tile_width(target, code.dtype), target.blocks.rows
    claims = _claims(_batch(views) * _pieces(length, height) * keys * (width + columns), threads)
    queries = _step(length, max(_pieces(length, _QUERIES), _pieces(claims, _batch(views))), height)
    q_pitch, scores_pitch, sums_pitch = (_pitch(n, size) for n in (width, _KEYS, _rounded(columns, tile_width)))
    k_pitch, v_pitch = _rounded(width, 16) * tile_width * size, _KEYS * tile_width * size
    k_panels, v_panels, scores, sums, states, total = _offsets(
        _rounded(queries, 16) * q_pitch,
        _KEYS // tile_width * k_pitch,
        _pieces(columns, tile_width) * v_pitch,
        height * scores_pitch,
        queries * sums_pitch,
        queries * attention.STATE,
    )
    layout = attention.Layout(
        *(width, keys, kernel.reach, _KEYS, length <= height, kernel.is_strict, q_pitch),
        *(k_panels, k_pitch, v_panels, v_pitch, scores, scores_pitch, sums, sums_pitch, states),
    )
    return [_grained(Launch(code, views, (length, columns), (queries, columns), astuple(layout), total), claims)]


def _attention_gradient(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    q, k, v, _, g, *mask = kernel.views[:-3]
    code = attention_gradient.GradientKernel(*map(_operand, (q, k, v, g)), _operand(mask[0]) if mask else None)  # type: ignore[call-arg]
    (length, width), (keys, columns) = q.shape[-2:], v.shape[-2:]
    size, tile_width, height = code.dtype.itemsize, tiles.tile_width(target, code.dtype), target.blocks.rows
    # A short block wastes less beside a causal diagonal, and a long one reads the keys' sums less often.
    queries = 48 if length <= 512 else 96

    def rows_of(count: int, extent: int) -> tuple[int, int]:
        return _pitch(_rounded(extent, tile_width), size), count

    def panels_of(depth: int, extent: int) -> tuple[int, int]:
        return _rounded(depth, 16) * tile_width * size, _pieces(extent, tile_width)

    areas = [
        *(shape(queries, extent) for shape in (rows_of, panels_of) for extent in (width, columns)),
        *(
            panels_of(keys, width),
            panels_of(width, keys),
            panels_of(columns, keys),
            *[rows_of(queries, keys + height)] * 2,
        ),
        *(rows_of(queries, width), rows_of(keys + height, width), rows_of(keys + height, columns)),
    ]
    *offsets, total = _offsets(queries * attention.STATE, *(pitch * count for pitch, count in areas))
    places = [number for (pitch, _), offset in zip(areas, offsets, strict=True) for number in (pitch, offset)]
    extra = (*astuple(attention_gradient.Layout(width, keys, kernel.reach, queries, 0)), *places)
    launch = Launch(code, kernel.views, (length, columns), (length, columns), extra, total)
    return [
        _grained(launch, _claims(_batch(kernel.views) * _pieces(length, height) * keys * (width + columns), threads))
    ]


def _scatter_add(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    _, values, result = kernel.views
    (batch, count, width), claims = values.shape, _claims(values.size + result.size, threads)
    tile = (count, _step(width, _pieces(min(claims, threads), batch), 64))
    launch = Launch(
        scatter.ScatterKernel(_operand(values), width < 4), kernel.views, (count, width), tile, result.shape[1:2]
    )
    return [_grained(launch, claims)]


def _scan(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    assert kernel.call is not None
    options, result = dict(kernel.call.options), kernel.views[-1]
    axis, step = options["axis"], -1 if options["backwards"] else 1
    others = [a for a, extent in enumerate(result.shape) if a != axis and extent > 1]
    views, shape = (
        [],
        (*(result.shape[a] for a in others[:-1]), result.shape[axis], *(result.shape[a] for a in others[-1:])),
    )
    places = {a: (at, 0, 1) for at, a in enumerate([*others[:-1], axis, *others[-1:]])}
    for view in kernel.views:
        places[axis] = (places[axis][0], (view.shape[axis] - 1) * (step < 0), step)
        views.append(
            view.reindexed(
                tuple(places.get(a, (-1, 0, 0)) for a in range(len(view.shape))),
                (*shape, 1)[: len(shape) + (not others)],
            )
        )
    (height, width), claims = views[-1].shape[-2:], _claims(result.size, threads)
    is_wide = width > 1 and views[-1].strides[-1] == result.dtype.itemsize
    tile = (height, min(_step(width, _pieces(claims, _batch(views)), 64 if is_wide else 1), rows.COLUMNS))
    code = scan.ScanKernel(_operand(views[0]), options["kind"], is_wide)
    return [_grained(Launch(code, views, (height, width), tile, scratch=rows.COLUMN_PITCH), claims)]


_KINDS = {
    "call": _scan,
    "rows": _rows,
    "matmul": _matmul,
    "attention": _attention,
    "attention_gradient": _attention_gradient,
    "scatter_add": _scatter_add,
}
