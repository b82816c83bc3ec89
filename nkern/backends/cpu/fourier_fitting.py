"""Chooses how a Fourier transform runs, and makes its tables. Lengths with a prime factor above 5 are left to NumPy.

Many lines fill the lanes as they are. A long line, or a lone one, is folded into a matrix whose columns are
transformed, and then its rows.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu.fourier import RADICES, FourierKernel, Side
from nkern.backends.cpu.launch import Launch, batch_of, claims_of
from nkern.backends.cpu.target import Target
from nkern.backends.cutting import moved, pieces_of, scratch, step_of, swapped
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.ir.steps import RoutineStep
from nkern.infer.ir.views import View, merged_views

# A vector's worth of longer lines would be far from fitting in L2.
_LONGEST_COLUMN = 2**14
# Folded lines need scratch memory as large as themselves, so they have at most so many elements in all.
_MOST_FOLDED = 2**22
# Fewer lines than this leave most lanes idle.
_FEW_LINES = 4
# Those are folded from the first length, if they are complex. Real ones beat a call of NumPy up to the second.
_FOLDED_FROM = 2**7
_LONGEST_LONE = 2**9
# A point costs as much as so many elements of an elementwise kernel.
_WORK = 8


@dataclass(frozen=True)
class _Transform:
    """A routine's operand, result and options. It has `points` complex numbers in each line."""

    source: View
    result: View
    axis: int
    points: int
    scale: float
    is_inverse: bool
    is_real: bool

    @classmethod
    def of(cls, step: RoutineStep) -> "_Transform":
        options = dict(step.call.options)
        source, result = step.views
        name, n = options["function"], options["n"]
        is_inverse = name.startswith("i")
        is_real = name.endswith("rfft")
        is_divided = options["norm"] == ("backward" if is_inverse else "forward")
        divisor = math.sqrt(n) if options["norm"] == "ortho" else n if is_divided else 1
        axis = options["axis"] % len(result.shape)
        return cls(source, result, axis, n // 2 if is_real else n, 1 / divisor, is_inverse, is_real)

    @property
    def is_lone(self) -> bool:
        return self.result.size < _FEW_LINES * self.result.shape[self.axis]

    @property
    def is_folded(self) -> bool:
        return not self.is_real and (self.points > _LONGEST_COLUMN or (self.is_lone and self.points >= _FOLDED_FROM))


def takes(step: RoutineStep) -> bool:
    """Return whether a transform is one that is compiled."""
    options = dict(step.call.options)
    if step.call.mapped or not step.views[-1].size or options["n"] < 2:
        return False
    x = _Transform.of(step)
    if math.prod(_radices(x.points)) != x.points:
        return False
    extents = (x.source.shape[x.axis], x.result.shape[x.axis])
    is_complex = tuple(dtypes.is_complex(view.dtype) for view in step.views)
    if not x.is_real:
        is_plain = options["function"] in ("fft", "ifft") and extents == (x.points, x.points) and all(is_complex)
        return is_plain and (not x.is_folded or x.result.size <= _MOST_FOLDED)
    real, spectrum = (x.result, x.source) if x.is_inverse else (x.source, x.result)
    if real.dtype not in (dtypes.float32, dtypes.float64) or not dtypes.is_complex(spectrum.dtype):
        return False
    is_even = real.shape[x.axis] == options["n"] == 2 * x.points and spectrum.shape[x.axis] == x.points + 1
    is_paired = is_even and real.strides[x.axis] == real.dtype.itemsize
    return is_paired and x.points <= (_LONGEST_LONE if x.is_lone else _LONGEST_COLUMN)


def launches(step: RoutineStep, target: Target, threads: int) -> list[Launch]:
    x = _Transform.of(step)
    source, result = _as_lines(x)
    if not x.is_folded:
        source, result = (swapped(_in_pairs(view)) for view in (source, result))
        code = FourierKernel(_side(source), _side(result), x.is_inverse, x.is_real)
        factors = _roots(2 * x.points if x.is_real else 1)
        return [_launch(code, [source, result], x.points, x.scale, factors, target, threads)]

    height = max(side for side in range(1, math.isqrt(x.points) + 1) if x.points % side == 0)
    width = x.points // height
    source, result = _folded(source, height, width), _folded(result, width, height)
    middle = scratch(source.shape, dtypes.complex128, "cpu")
    columns = FourierKernel(_side(source), _side(middle), x.is_inverse, has_twiddles=True)
    rows = FourierKernel(_side(swapped(middle)), _side(result), x.is_inverse)
    return [
        _launch(columns, [source, middle], height, 1, _twiddles(height, width), target, threads),
        _launch(rows, [swapped(middle), result], width, x.scale, _roots(1), target, threads),
    ]


def _as_lines(x: _Transform) -> list[View]:
    """Return the operand and the result with their lines last, and the longest of the other axes before that."""
    views = [moved(view, x.axis, -1) for view in (x.source, x.result)]
    outer = merged_views(views, range(len(x.result.shape) - 1))
    lines = [
        view.strided((1, *each.shape, view.shape[-1]), (0, *each.strides, view.strides[-1]))
        for view, each in zip(views, outer, strict=True)
    ]
    longest = max(range(len(lines[0].shape) - 1), key=lambda axis: (min(lines[0].shape[axis], 16), axis))
    return [moved(view, longest, -2) for view in lines]


def _in_pairs(view: View) -> View:
    """Let real lines step from one pair of elements to the next."""
    if dtypes.is_complex(view.dtype):
        return view
    return view.strided((*view.shape[:-1], view.shape[-1] // 2), (*view.strides[:-1], 2 * view.strides[-1]))


def _folded(view: View, height: int, width: int) -> View:
    step = view.strides[-1]
    return view.strided((*view.shape[:-1], height, width), (*view.strides[:-1], width * step, step))


def _side(view: View) -> Side:
    part = dtypes.part(view.dtype)
    return Side(part, view.strides[-1] == 2 * part.itemsize)


def _launch(
    code: FourierKernel, views: list[View], points: int, scale: float, factors: Array, target: Target, threads: int
) -> Launch:
    lanes = target.lanes(dtypes.float64)
    width = views[-1].shape[-1]
    claims = claims_of(views[-1].size * _WORK, threads)
    tile = (points, step_of(width, pieces_of(claims, batch_of(views)), lanes))
    tables = (*_order(points), _roots(points), factors)
    extra = (points, int(np.float64(scale).view(np.int64)), *map(memory.address, tables), factors.strides[0])
    nbytes = points * lanes * dtypes.complex128.itemsize
    return Launch(code, views, (points, width), tile, extra, nbytes, tables=tables).grained(claims)


def _radices(points: int) -> list[int]:
    """Return the factors that there are passes for."""
    found = []
    for radix in RADICES:
        while points % radix == 0:
            found.append(radix)
            points //= radix
    return found


@functools.lru_cache(maxsize=64)
def _order(points: int) -> tuple[Array, Array]:
    """Return each pass's radix, and where each element lies before the first."""
    radices = _radices(points)
    elements = np.zeros(1, np.int64)
    for radix in radices:
        elements = np.add.outer(np.arange(radix), radix * elements).ravel()
    return np.array(radices, np.int64), np.argsort(elements).astype(np.int64)


@functools.lru_cache(maxsize=16)
def _roots(count: int) -> Array:
    return _powers_of_root(np.arange(count), count)


@functools.lru_cache(maxsize=2)
def _twiddles(height: int, width: int) -> Array:
    return _powers_of_root(np.outer(np.arange(height), np.arange(width)), height * width)


def _powers_of_root(powers: Array, count: int) -> Array:
    """Return `exp(-2j * pi * powers / count)`. Quarter turns are taken out first, and so are exact."""
    quarters = (8 * powers + count) // (2 * count)
    angles = (4 * powers - quarters * count) / (4 * count) * math.tau
    turns = np.array([1, -1j, -1, 1j])[quarters % 4]
    return np.ascontiguousarray(np.exp(-1j * angles) * turns)
