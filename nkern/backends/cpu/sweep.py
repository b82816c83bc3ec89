"""Runs a sweep of a stencil loop: the body's ordinary row kernels, several iterations deep, on one tile at a time.

Threads take ranges of the grid. Each iteration of a range stays further from the ends, so it needs nothing from other
ranges. A later launch fills the gaps that this leaves around each cut. Nothing is computed twice.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nkern.backends.buffer_map import Location
from nkern.backends.cpu.access import accesses
from nkern.backends.cpu.emitter import SIGNATURE, Emitter, FunctionCode, Pointer
from nkern.backends.cpu.evaluator import Operands
from nkern.backends.cpu.launch import Launch
from nkern.backends.cpu.loader import Description
from nkern.backends.cpu.rows import RowKernel
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer.ir.sweeps import Span, SweepStep, SweptKernel
from nkern.infer.ir.views import View

# The memory of a tile, which stays in L2 from one kernel to the next, and the cache lines in one of its rows.
TILE_BYTES = 3 * 2**17
ROW_LINES = 64
# Each iteration moves a tile back, so a thinner one would find little of its data in cache.
_LEAST_SIDE = 4
# The ranges for each thread: enough to even out a slow one.
_RANGES = 2
# An end of a range that is an end of the grid.
_FAR = 2**60

# The parameters are int64: this header and the tile's extents, then the ranges, the visits, and the kernels.
_HEADER = ("ranges", "visits", "end_of_visits", "most_operands")
# A range has these for each axis. Its tiles lie from `start` to `stop`, and it is a gap if `is_gap` is 1.
_RANGE = ("start", "stop", "low", "high", "is_gap")
# A visit has where its kernel is and its iteration, and then these for each axis.
_VISIT = ("low", "high", "lower", "upper", "skew")
# A kernel has its code and how many operands, a `Span` for each axis, its operands, and its code's parameters.
# An operand has these, and then its strides along the axes before the last two.
_OPERAND = ("buffer", "offset", "advance")


class _Range(NamedTuple):
    """Along one axis, the positions between two cuts, or the gap around one."""

    low: int
    high: int
    is_gap: bool


@dataclass(frozen=True)
class SweepCode(FunctionCode):
    """Runs some ranges of a sweep that blocks so many `axes`, and whose kernels have `ndim` axes."""

    axes: int
    ndim: int

    def write(self, e: Emitter) -> None:
        writer = _Writer(self, e)
        _, parameters, first, last, *_ = e.arguments
        with e.range(first, last) as number:
            ranges = parameters + (parameters[_HEADER.index("ranges")] + number * self.axes * len(_RANGE)) * 8
            writer.tiles([ranges.words(len(_RANGE), axis * len(_RANGE)) for axis in range(self.axes)], [])


class _Writer:
    def __init__(self, code: SweepCode, e: Emitter) -> None:
        self._code = code
        self._e = e
        self._buffers, self._parameters, *_, self._scratch = e.arguments
        self._header = dict(zip(_HEADER, self._parameters.words(len(_HEADER)), strict=True))
        self._extents = self._parameters.words(code.axes, len(_HEADER))
        self._addresses = e.stack(self._header["most_operands"] * 8)
        # The positions to compute along each axis. One more pair serves the axes that are never cut.
        self._bounds = e.stack((code.axes + 1) * 16)
        self._note_bounds(code.axes, e.int(0), e.int(1))

    def tiles(self, ranges: Sequence[Sequence[Vec]], corner: list[Vec]) -> None:
        """Go through a range's tiles. In row-major order, the ends of a tile's rows are still in cache."""
        axis = len(corner)
        if axis == self._code.axes:
            self._visits(ranges, corner)
            return
        start, stop, *_ = ranges[axis]
        with self._e.range(start, stop, self._extents[axis]) as position:
            self.tiles(ranges, [*corner, position])

    def _visits(self, ranges: Sequence[Sequence[Vec]], corner: Sequence[Vec]) -> None:
        e = self._e
        length = 2 + self._code.axes * len(_VISIT)
        with e.range(self._header["visits"], self._header["end_of_visits"], length) as at:
            visit = self._parameters + at * 8
            least = e.int(1)
            for axis, (_, _, range_low, range_high, is_gap) in enumerate(ranges):
                low, high, lower, upper, skew = visit.words(len(_VISIT), 2 + axis * len(_VISIT))
                low = low.at_least(select(is_gap > 0, range_low - upper, range_low + lower))
                high = high.at_most(select(is_gap > 0, range_high + lower, range_high - upper))
                low = low.at_least(corner[axis] - skew)
                high = high.at_most(corner[axis] + self._extents[axis] - skew)
                self._note_bounds(axis, low, high)
                least = least.at_most(high - low)
            with e.when(least > 0):
                self._kernel(self._parameters + visit[0] * 8, visit[1])

    def _note_bounds(self, axis: int, low: Vec, high: Vec) -> None:
        (self._bounds + axis * 16).store(low)
        (self._bounds + axis * 16 + 8).store(high)

    def _kernel(self, kernel: Pointer, iteration: Vec) -> None:
        elements = []
        for own in range(self._code.ndim):
            axis, corner, scale, width = kernel.words(len(Span._fields), 2 + own * len(Span._fields))
            elements.append([(self._bounds[2 * axis + end] - corner + scale - 1) // scale * width for end in (0, 1)])
        self._planes(kernel, iteration, elements, [])

    def _planes(self, kernel: Pointer, iteration: Vec, elements: Sequence[Sequence[Vec]], index: list[Vec]) -> None:
        """Call a kernel's code for each index of the axes before its last two."""
        e = self._e
        if len(index) < self._code.ndim - 2:
            start, stop = elements[len(index)]
            with e.range(start, stop) as position:
                self._planes(kernel, iteration, elements, [*index, position])
            return
        count = kernel[1]
        operands = kernel + (2 + self._code.ndim * len(Span._fields)) * 8
        length = len(_OPERAND) + len(index)
        with e.range(0, count) as number:
            buffer, offset, advance, *strides = (operands + number * length * 8).words(length)
            address = self._buffers[buffer] + offset + iteration * advance
            for position, stride in zip(index, strides, strict=True):
                address += position * stride
            (self._addresses + number * 8).store(address)
        parameters = operands + count * length * 8
        bounds = [*elements[-2], *elements[-1]]
        e.call_at(kernel.follow(0), SIGNATURE, [self._addresses, parameters, *bounds, self._scratch])


@dataclass(frozen=True)
class _SweepLaunch(Launch):
    """Its `extra` parameters hold the addresses of other code, where `callees` say."""

    callees: dict[int, Description] = field(default_factory=dict)

    @property
    def descriptions(self) -> list[Description]:
        return [self.description, *self.callees.values()]

    def record(self, codes: Sequence[int], locate: Callable[[View], Location]) -> list[int]:
        parameters = list(self.extra)
        for at, address in zip(self.callees, codes[1:], strict=True):
            parameters[at] = address
        places = [word for view in self.views for word in locate(view)]
        return self.headed(codes[0], [*places, *parameters])


def launches(sweep: SweepStep, target: Target, threads: int) -> list[Launch]:
    """Return the launches of a sweep, which goes in shallower parts if its ranges would be too few for the threads."""
    axes = range(len(sweep.granules))
    depth = sweep.iterations
    while depth > 1 and math.prod(_Outline.of(sweep, axis, depth).most_ranges for axis in axes) < threads:
        depth = math.ceil(depth / 2)
    parts = [range(first, min(first + depth, sweep.iterations)) for first in range(0, sweep.iterations, depth)]
    return [launch for iterations in parts for launch in _launches(sweep, iterations, threads)]


def _launches(sweep: SweepStep, iterations: range, threads: int) -> Iterator[Launch]:
    """Yield a launch for the ranges of some iterations, and one for each kind of gap between them."""
    axes = range(len(sweep.granules))
    ndim = max([2, *(len(kernel.spans) for kernel in sweep.kernels)])
    chosen = [visit for visit in sweep.visits if visit.iteration in iterations]
    first_visit = len(_HEADER) + len(axes)
    first_kernel = first_visit + len(chosen) * (2 + len(axes) * len(_VISIT))
    buffers = {view.buffer: at for at, view in enumerate(sweep.views)}
    callees: dict[int, Description] = {}
    kernels: list[int] = []
    for swept in sweep.kernels:
        code, words = _kernel(swept, [buffers[view.buffer] for view in swept.kernel.views], len(axes), ndim)
        callees[first_kernel + len(kernels)] = code
        kernels += words
    places = list(callees)
    visits: list[int] = []
    for visit in chosen:
        visits += places[visit.kernel], visit.iteration
        lags = sweep.lags[visit.iteration - iterations.start][sweep.kernels[visit.kernel].number]
        for bounds, lag in zip(visit.bounds, lags, strict=True):
            visits += *bounds, *lag
    most_operands = max([1, *(len(swept.kernel.views) for swept in sweep.kernels)])
    header = [first_kernel + len(kernels), first_visit, first_kernel, most_operands]
    parameters = [*header, *_tile(sweep), *visits, *kernels]

    outlines = [_Outline.of(sweep, axis, len(iterations)) for axis in axes]
    # The kernels' offsets count from the start of each buffer.
    views = [replace(view, shape=(1, 1), strides=(0, 0), offset=0) for view in sweep.views]
    for ranges in _phases(outlines, threads):
        words = [word for each in ranges for axis in axes for word in outlines[axis].words(each[axis])]
        extra = (*parameters, *words)
        yield _SweepLaunch(SweepCode(len(axes), ndim), views, (len(ranges), 1), (1, 1), extra, callees=callees)


def _kernel(swept: SweptKernel, buffers: Sequence[int], axes: int, ndim: int) -> tuple[RowKernel, list[int]]:
    """Return a kernel's code, and its parameters with room for the address of that."""
    kernel, _, spans, advances = swept
    padding = ndim - len(spans)
    views = [view.strided((1,) * padding + view.shape, (0,) * padding + view.strides) for view in kernel.views]
    words = [0, len(views)]
    for span in [Span(None, 0, 1, 1)] * padding + list(spans):
        words += axes if span.axis is None else span.axis, span.corner, span.scale, span.width
    for view, buffer, advance in zip(views, buffers, advances, strict=True):
        words += buffer, view.offset, advance, *view.strides[:-2]
    words += [stride for view in views for stride in view.strides[-2:]]
    return RowKernel(kernel.program, Operands(accesses(kernel, views))), words


def _tile(sweep: SweepStep) -> list[int]:
    """Return a tile's extents. Its rows are long, and its other sides are equal."""
    positions = max(TILE_BYTES // sweep.position_bytes, 1)
    if len(sweep.granules) == 1:
        (granule,) = sweep.granules
        return [max(positions // granule, 1) * granule]
    rows = [granule * ROW_LINES for granule in sweep.granules if granule > 1]
    side = max(round((positions / math.prod(rows)) ** (1 / (len(sweep.granules) - len(rows)))), _LEAST_SIDE)
    return [granule * ROW_LINES if granule > 1 else side for granule in sweep.granules]


class _Outline(NamedTuple):
    """Along one axis, the positions that a sweep visits, and the greatest lags in so many iterations."""

    start: int
    stop: int
    lower: int
    upper: int
    skew: int
    granule: int

    @classmethod
    def of(cls, sweep: SweepStep, axis: int, depth: int) -> "_Outline":
        start = min((visit.bounds[axis][0] for visit in sweep.visits), default=0)
        stop = max((visit.bounds[axis][1] for visit in sweep.visits), default=0)
        lags = [of_kernel[axis] for of_iteration in sweep.lags[:depth] for of_kernel in of_iteration]
        lower, upper, skew = map(max, zip(*lags, strict=True))
        return cls(start, stop, lower, upper, skew, sweep.granules[axis])

    @property
    def most_ranges(self) -> int:
        """The gaps around two cuts must not meet."""
        return max((self.stop - self.start) // max(self.lower + self.upper, 1), 1)

    def cuts(self, wanted: int) -> list[int]:
        """Return the inner bounds of up to so many ranges."""
        length = self.stop - self.start
        count = min(wanted, self.most_ranges)
        return [self.start + length * at // count for at in range(1, count)]

    def words(self, positions: _Range) -> list[int]:
        low, high, is_gap = positions
        start = max(low - self.upper if is_gap else low, self.start)
        stop = min(high + self.lower if is_gap else high, self.stop)
        return [start - start % self.granule, stop + self.skew, low, high, int(is_gap)]


def _phases(outlines: Sequence[_Outline], threads: int) -> Iterator[list[tuple[_Range, ...]]]:
    """Yield the ranges of each launch. One that is a gap along some axes comes after those that are along fewer."""
    wanted = threads * _RANGES if threads > 1 else 1
    choices = []
    for outline in outlines:
        cuts = outline.cuts(wanted)
        ranges = [_Range(low, high, False) for low, high in itertools.pairwise([-_FAR, *cuts, _FAR])]
        gaps = [_Range(cut, cut, True) for cut in cuts]
        choices.append([ranges, gaps] if gaps else [ranges])
        wanted = math.ceil(wanted / len(ranges))
    for choice in itertools.product(*choices):
        yield list(itertools.product(*choice))
