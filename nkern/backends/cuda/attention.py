"""Launches the attention kernels in `kernels/`, with tiles that fit the registers and the GPU's shared memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nkern.backends.cuda.code import WARP, WIDEST, WITH_WARPGROUPS, Launch, Target, handwritten, launch_of, number
from nkern.backends.cutting import moved, pieces_of, rounded, scratch, step_of
from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir.steps import FlashGradientStep, FlashStep, Kernel, RowStep
from nkern.infer.ir.views import BufferKind, View

# The shared memory of a multiprocessor, less the 1 KB that CUDA keeps for each of two blocks. Others have the least.
_SHARED_BYTES = {(8, 0): 162 * 1024, (8, 7): 162 * 1024, (9, 0): 226 * 1024, (10, 0): 226 * 1024, (10, 3): 226 * 1024}
_LEAST_SHARED_BYTES = 99 * 1024
# Heads whose operands total this much run together, and are read from the L2 cache.
_CACHED_BYTES = 2**24
# The keys are split until there are this many blocks, though each split has a multiple of so many keys.
_BLOCKS = 512
_SPLIT_KEYS = 128
_MOST_SPLITS = 128
# Those blocks are larger, and take this many keys in less time than joining the splits would.
_SPLIT_KEYS_IN_FLOAT32 = 512
_FEW_QUERIES_THREADS = 512
# A warp can keep the gradients of its keys and its values at once if they have up to this many columns together.
_MOST_COLUMNS = 320
# What the kernel for the queries' gradient tells that for the keys' about each row.
_SUMMARY_BYTES = 16
# The kernels count rows and keys in 32 bits, and may count past the end.
_MOST_ROWS = 2**30


class _Tiling(NamedTuple):
    """Each of a block's `warps` keeps the sums of `own` rows or keys, and meets `step` of the others at a time.

    Attributes:
        by_warpgroups: whether four warps multiply together.
        least_blocks: how many blocks must fit on a multiprocessor, which limits their registers.
    """

    warps: int
    own: int
    step: int
    by_warpgroups: bool = False
    least_blocks: int = 1

    @property
    def tile(self) -> int:
        return self.warps * self.own

    def row_bytes(self, *widths: int) -> int:
        """Return what a row of each of some tiles takes in shared memory, as `tiles.Tile` lays it out."""
        return sum(2 * rounded(width, 32) + (0 if self.by_warpgroups else 16) for width in widths)


class _Kernel(NamedTuple):
    """A file in `kernels/`, its names for a tiling's `own` and `step`, and its shared memory for some widths."""

    name: str
    own: str
    step: str
    shared_bytes: Callable[[_Tiling, int, int], int]


def _forward_bytes(tiling: _Tiling, width: int, value_width: int) -> int:
    return tiling.tile * tiling.row_bytes(width) + tiling.step * tiling.row_bytes(width, value_width)


def _queries_bytes(tiling: _Tiling, width: int, value_width: int) -> int:
    return (tiling.tile + tiling.step) * tiling.row_bytes(width, value_width)


def _keys_bytes(tiling: _Tiling, width: int, value_width: int) -> int:
    summaries = max(tiling.step * _SUMMARY_BYTES, 1024 if tiling.by_warpgroups else 0)
    return (tiling.tile + 2 * tiling.step) * tiling.row_bytes(width, value_width) + 2 * summaries


_FORWARD = _Kernel("attention_forward", "WARP_ROWS", "TILE_KEYS", _forward_bytes)
_QUERIES = _Kernel("attention_backward_queries", "WARP_ROWS", "TILE_KEYS", _queries_bytes)
_KEYS = _Kernel("attention_backward_keys", "WARP_KEYS", "TILE_ROWS", _keys_bytes)


class _Problem:
    """A step's operands with the kernels' axes: batch, key head, position, member of the group, and width.

    `packing` has the copies of those that could not be read in place.
    """

    def __init__(self, step: Kernel, reach: int, masks: Sequence[View], target: Target) -> None:
        q, k, v, self.scale = step.views[:4]
        self._step = step
        self._target = target
        self.packing: list[RowStep] = []
        self.batch, query_heads, self.length, self.width = q.shape
        _, self.heads, self.keys, self.value_width = v.shape
        self.group = query_heads // self.heads
        self.rows = self.length * self.group
        if max(self.rows, self.keys) > _MOST_ROWS:
            message = f"attention on a GPU takes up to {_MOST_ROWS} keys, and as many queries for each key head."
            raise UnsupportedError(message, "Split it over more ranks.")
        self._reach = reach
        self._operands = [self.readable(x) for x in (q, k, v)]
        self.has_mask = bool(masks)
        self.is_additive = self.has_mask and masks[0].dtype != dtypes.bool_
        self._constants = {"WIDTH": self.width, "VALUE_WIDTH": self.value_width, "GROUP": self.group}
        self._masks = [number(0)] * 4
        if masks:
            values, seen, clears, ends = masks
            if values.strides[-1] not in (0, values.dtype.itemsize):
                values = self._packed(values)
            spans = [x.along(range(4), x.shape[:4]) for x in map(self.grouped, (clears, ends))]
            self._masks = [self.grouped(values), seen, *spans]
            mask_step = values.strides[-1] // values.dtype.itemsize
            self._constants |= {"HAS_MASK": True, "MASK_STEP": mask_step}

    @property
    def widest(self) -> int:
        return rounded(max(self.width, self.value_width), 32)

    @property
    def suits_warpgroups(self) -> bool:
        """Their tiles are in panels of 64 columns, and they take 64 rows at a time."""
        fills_panels = all(rounded(width, 32) % 64 == 0 for width in (self.width, self.value_width))
        return self._target.architecture == WITH_WARPGROUPS and fills_panels and self.rows > 64

    def grouped(self, view: View) -> View:
        """Return an array of (batch, heads, length, width) with the kernels' axes."""
        batch, heads, length, width = view.shape
        group = heads // self.heads
        batch_stride, head_stride, *strides = view.strides
        shape = (batch, self.heads, group, length, width)
        return moved(view.strided(shape, (batch_stride, group * head_stride, head_stride, *strides)), 2, 3)

    def readable(self, view: View) -> View:
        """Return an operand with the kernels' axes, in rows that `cp.async` can copy."""
        *strides, last = (stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True))
        offsets = [view.offset, *strides, *(step for _, step in view.shifts)]
        is_own = view.buffer.kind is BufferKind.TEMPORARY
        is_aligned = (is_own or self._target.is_aligned) and not any(offset % WIDEST for offset in offsets)
        is_dense = last == view.dtype.itemsize or view.shape[-1] == 1
        return self.grouped(view if is_aligned and is_dense and view.buffer.data is None else self._packed(view))

    def _packed(self, view: View) -> View:
        """Return a copy with dense and aligned rows. What is broadcast along another axis is copied only once."""
        *leading, width = view.shape
        extents = [extent if stride else 1 for extent, stride in zip(leading, view.strides, strict=False)]
        whole = scratch((*extents, rounded(width, WIDEST // view.dtype.itemsize)), view.dtype, "cuda")
        copy = whole.strided((*extents, width), whole.strides)
        self.packing.append(RowStep.copy(view.strided(copy.shape, view.strides), copy, self._step.ops, self._step.line))
        strides = (stride if extent > 1 else 0 for extent, stride in zip(extents, whole.strides, strict=False))
        return copy.strided(view.shape, (*strides, view.dtype.itemsize))

    def fitted(self, kernel: _Kernel, tiling: _Tiling) -> _Tiling:
        """Return a tiling that fits in shared memory. Where there is much, eight warps share a multiprocessor."""
        most = _LEAST_SHARED_BYTES
        if self._target.architecture in _SHARED_BYTES:
            most = _SHARED_BYTES[self._target.architecture] // (2 if tiling.warps <= 4 else 1)
        while kernel.shared_bytes(tiling, self.width, self.value_width) > most:
            least_step = 32 if tiling.warps > 4 else 16
            if tiling.step > least_step:
                tiling = tiling._replace(step=tiling.step // 2)
            else:
                tiling = tiling._replace(warps=tiling.warps // 2)
        return tiling

    def launch(self, kernel: _Kernel, tiling: _Tiling, tiles: int, arguments: Sequence[View], **flags: bool) -> Launch:
        """Return the launch of a kernel with so many blocks for each key head, given its own arguments."""
        heads = self.batch * self.heads
        head_bytes = 2 * max(self.rows, self.keys) * (self.width + self.value_width)
        together = pieces_of(heads, pieces_of(heads * head_bytes, _CACHED_BYTES))
        common = (*self._operands, self.scale, number(self._reach), number(together), *self._masks)
        while True:
            sizes = {"WARPS": tiling.warps, kernel.own: tiling.own, kernel.step: tiling.step}
            options = {"BY_WARPGROUPS": tiling.by_warpgroups, "IS_ADDITIVE": self.is_additive}
            text = handwritten(kernel.name, **self._constants, **sizes, **options, **flags)
            launch = launch_of(
                text,
                kernel.name,
                heads * tiles,
                tiling.warps * WARP,
                *common,
                *arguments,
                least_blocks=tiling.least_blocks,
                shared_bytes=kernel.shared_bytes(tiling, self.width, self.value_width),
            )
            if (tiling.step, tiling.least_blocks) == (16, 1) or not self._target.spills(launch.code):
                return launch
            if tiling.least_blocks > 1:
                tiling = tiling._replace(least_blocks=tiling.least_blocks - 1)
            else:
                tiling = tiling._replace(step=tiling.step // 2)

    def launch_by_rows(self, splits: int, arguments: Sequence[View]) -> Launch:
        """Return the launch for a few queries in float32, which has a block for each row and split."""
        name = "attention_few_queries"
        blocks = self.batch * self.heads * self.rows * splits
        common = (*self._operands, self.scale, number(self._reach), *self._masks)
        return launch_of(handwritten(name, **self._constants), name, blocks, _FEW_QUERIES_THREADS, *common, *arguments)


def forward(step: FlashStep, target: Target) -> list[RowStep | Launch]:
    problem = _Problem(step, step.reach, step.operands[4:], target)
    result, statistics = step.results
    out = problem.grouped(result)
    is_single = result.dtype == dtypes.float32
    tiling = problem.fitted(_FORWARD, _forward_tiling(problem))
    tiles = problem.rows if is_single else pieces_of(problem.rows, tiling.tile)
    split_keys = step_of(problem.keys, _splits(problem, tiles, is_single), _SPLIT_KEYS)
    splits = pieces_of(problem.keys, split_keys)

    results = [out, statistics]
    if splits == 1:
        parts = [x.strided((1, *x.shape), (0, *x.strides)) for x in results]
    else:
        parts = [scratch((splits, *x.shape), dtypes.float32, "cuda") for x in results]
    arguments = [number(split_keys), *parts]
    if is_single:
        launches = [problem.launch_by_rows(splits, arguments)]
    else:
        launches = [problem.launch(_FORWARD, tiling, tiles * splits, arguments)]
    if splits > 1:
        text = handwritten("attention_combine", IS_NATURAL=problem.is_additive or is_single)
        blocks = math.prod(out.shape[:-1]) * pieces_of(problem.value_width, WARP)
        launches.append(launch_of(text, "attention_combine", blocks, WARP, *parts, *results))
    return [*problem.packing, *launches]


def _splits(problem: _Problem, tiles: int, is_single: bool) -> int:
    """Return among how many blocks to split the keys. It sets the order of the sums, so it is fixed by the shapes."""
    blocks = problem.batch * problem.heads * tiles
    # Each split writes all its rows in float32, which should be much less than the keys and values that it reads.
    least_keys = max(_SPLIT_KEYS_IN_FLOAT32 if is_single else _SPLIT_KEYS, 4 * problem.rows)
    return max(min(_BLOCKS // blocks, problem.keys // least_keys, _MOST_SPLITS), 1)


def backward(step: FlashGradientStep, target: Target) -> list[RowStep | Launch]:
    g, result, statistics, *masks = step.operands[4:]
    problem = _Problem(step, step.reach, masks, target)
    for_q, for_k, for_v = map(problem.grouped, step.results)
    g = problem.readable(g)
    multiplier = problem.scale if step.is_scaled else number(1, dtypes.float32)
    summaries = scratch((*statistics.shape[:3], _SUMMARY_BYTES // 4), dtypes.float32, "cuda")

    tiling = problem.fitted(_QUERIES, _queries_tiling(problem))
    arguments = [g, problem.grouped(result), statistics, multiplier, for_q, summaries]
    launches = [problem.launch(_QUERIES, tiling, pieces_of(problem.rows, tiling.tile), arguments)]

    tiling = problem.fitted(_KEYS, _keys_tiling(problem))
    tiles = pieces_of(problem.keys, tiling.tile)
    arguments = [g, summaries, multiplier, for_k, for_v]
    fits_both = rounded(problem.width, 32) + rounded(problem.value_width, 32) <= _MOST_COLUMNS
    for gives_k, gives_v in [(True, True)] if fits_both else [(True, False), (False, True)]:
        launch = problem.launch(_KEYS, tiling, tiles, arguments, GIVES_K=gives_k, GIVES_V=gives_v)
        launches.append(launch)
    return [*problem.packing, *launches]


# Each tiling is the largest whose sums and scores leave a thread some of its 255 registers.


def _forward_tiling(problem: _Problem) -> _Tiling:
    if problem.suits_warpgroups:
        return _Tiling(8, 16, 128 if problem.widest <= 64 else 64, True, 2 if problem.widest <= 128 else 1)
    if problem.rows <= 64:
        return _Tiling(_warps_for(problem.rows), 16, 64)
    if problem.widest > 128:
        return _Tiling(8, 16, 64)
    if problem.has_mask:
        return _Tiling(4, 32, 64 if problem.widest <= 96 else 32)
    return _Tiling(4, 32, 128 if problem.widest <= 64 else 64)


def _queries_tiling(problem: _Problem) -> _Tiling:
    if problem.suits_warpgroups:
        return _Tiling(4, 16, 64, True, {64: 4, 128: 3}.get(problem.widest, 1))
    if problem.rows <= 64:
        return _Tiling(_warps_for(problem.rows), 16, 32)
    if problem.widest > 128:
        return _Tiling(8, 16, 32)
    return _Tiling(4, 32, 64 if problem.widest <= 64 else 32)


def _keys_tiling(problem: _Problem) -> _Tiling:
    if problem.suits_warpgroups:
        return _Tiling(4, 16, 64, True, 3) if problem.widest == 64 else _Tiling(4, 16, 32, True)
    if problem.widest > 128:
        return _Tiling(8, 16, 32)
    if problem.widest > 64:
        return _Tiling(4, 16, 64)
    return _Tiling(4, 32, 32)


def _warps_for(rows: int) -> int:
    """Return the fewest warps that cover some rows with 16 each, rounded up to a power of two."""
    return 1 << (pieces_of(rows, 16) - 1).bit_length()
