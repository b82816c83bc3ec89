"""Lays a body's arrays and kernels along one axis of the grid, and finds how far each kernel must lag.

A position is an `Index`: element `i` along `axis` lies at `start + step * i`, and with no axis all lie at `start`, as a
boundary row does. Any positions are correct, since the lags follow from them. Good ones make the lags small.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array as NumpyArray
from nkern.infer.ir.sweeps import Lag
from nkern.infer.ir.views import Index, IndexMap
from nkern.infer.layout.traffic import intersection
from nkern.infer.passes.stencils.body import Access, Body, BodyKernel, UnsuitableError

# Carries whose extents differ by no more than this are on one grid, perhaps staggered or without a border.
_STAGGER = 4
# Stands for the lag of a kernel that has not run, and for the distance between kernels that share nothing.
_NONE = -(2**40)

# A kernel's number and one of its accesses.
_Use = tuple[int, Access]
# Two kernels' uses of the same elements, at least one of which writes. The kernels are numbered through a rotation.
Conflict = tuple[_Use, _Use]


class Reach(NamedTuple):
    """The least and the most by which the elements of an access lie beyond its kernel's own.

    An access that goes round the end of the axis is measured once `wraps` periods have been taken off.
    """

    least: int
    most: int
    wraps: int


@dataclass(frozen=True)
class GridAxis:
    """An axis along which a loop can be blocked.

    Attributes:
        arrays, kernels: the position of each.
        reaches: by kernel and view.
        period: if the axis is a ring, its length, and otherwise 0.
        granule: the positions in a cache line.
        lags: by iteration and kernel.
        halos: by iteration, the positions below and above a range on which the range depends until then.
    """

    arrays: Sequence[Index]
    kernels: Sequence[Index]
    reaches: Sequence[dict[int, Reach]]
    period: int
    granule: int
    lags: Sequence[Sequence[Lag]]
    halos: Sequence[tuple[int, int]]


def bounds_of(position: Index, shape: Shape) -> tuple[int, int]:
    """Return the range of the positions of something of this shape, or of the elements that an index reads."""
    axis, start, step = position
    last = start + step * (shape[axis] - 1) if axis >= 0 else start
    return min(start, last), max(start, last) + 1


def conflicts_in(body: Body) -> list[Conflict]:
    """Return the pairs of accesses whose order matters, each in both orders."""
    uses = defaultdict(list)
    for phase, owners in enumerate(body.rotation):
        for number, kernel in enumerate(body.kernels, phase * len(body.kernels)):
            for access in kernel.accesses:
                box = tuple(bounds_of(index, kernel.shape) for index in access.index_map)
                uses[owners[access.array]].append(((number, access), box))
    found: list[Conflict] = []
    for of_array in uses.values():
        writes = [(use, box) for use, box in of_array if use[1].writes]
        for (write, written), (use, box) in itertools.product(writes, of_array):
            if intersection(written, box) is not None:
                found += [(write, use), (use, write)]
    return found


def grid_axis(body: Body, conflicts: Sequence[Conflict], grid: int, axis: int, iterations: int) -> GridAxis:
    """Describe an axis of the carry `grid`, for so many iterations."""
    arrays, kernels = _Positions(body, grid, axis).found()
    extents = [bounds_of(position, array.shape) for position, array in zip(arrays, body.arrays, strict=True)]
    period = max(stop for _, stop in extents) - min(start for start, _ in extents)
    reaches = [
        {access.view: _reach(kernel, position, access, arrays[access.array], period) for access in kernel.accesses}
        for kernel, position in zip(body.kernels, kernels, strict=True)
    ]
    if not any(reach.wraps for of_kernel in reaches for reach in of_kernel.values()):
        period = 0
    if any(step and period % step for _, _, step in arrays):
        raise UnsuitableError

    shape, dtype, _ = body.arrays[grid]
    granule = max(64 // dtype.itemsize, 1) if math.prod(shape[axis + 1 :]) == 1 else 1
    mirrored = [{view: Reach(-x.most, -x.least, x.wraps) for view, x in of_kernel.items()} for of_kernel in reaches]
    lower = _lags(body, conflicts, mirrored, iterations, 1)
    upper = _lags(body, conflicts, reaches, iterations, 1)
    skew = upper if granule == 1 else _lags(body, conflicts, reaches, iterations, granule)
    lags = [list(map(Lag, *rows)) for rows in zip(lower.tolist(), upper.tolist(), skew.tolist(), strict=True)]
    halos = list(zip(_halos(body, lower, mirrored), _halos(body, upper, reaches), strict=True))
    return GridAxis(arrays, kernels, reaches, period, granule, lags, halos)


class _Positions:
    """Spreads positions from the carries, through the kernels that touch them, to the other arrays."""

    def __init__(self, body: Body, grid: int, axis: int) -> None:
        self._body = body
        self._rotation = body.rotation
        self._arrays: dict[int, Index] = {}
        self._kernels: dict[int, Index] = {}
        shape = body.arrays[grid].shape
        for number, array in enumerate(body.arrays[: body.carries]):
            differences = [abs(own - other) for own, other in zip(array.shape, shape, strict=False)]
            if len(array.shape) == len(shape) and max(differences) <= _STAGGER:
                self._place_array(number, (axis, 0, 1))

    def found(self) -> tuple[list[Index], list[Index]]:
        """Return the positions of the arrays and of the kernels."""
        # A kernel that touches one row says little of where the rest of an array lies, so it is asked last.
        while self._spread(is_along=True) or self._spread(is_along=False):
            pass
        arrays, kernels = range(len(self._body.arrays)), range(len(self._body.kernels))
        if len(self._arrays) < len(arrays) or len(self._kernels) < len(kernels):
            raise UnsuitableError
        return [self._arrays[number] for number in arrays], [self._kernels[number] for number in kernels]

    def _spread(self, is_along: bool) -> bool:
        """Place what can be placed along the axis, or else one thing across it. Return whether any was."""
        before = len(self._arrays) + len(self._kernels)
        for number, kernel in enumerate(self._body.kernels):
            if number not in self._kernels:
                self._place_kernel(number, is_along)
            for access in kernel.accesses:
                if not is_along and len(self._arrays) + len(self._kernels) > before:
                    return True
                if number in self._kernels and access.array not in self._arrays:
                    position = _inverted(self._kernels[number], access.index_map)
                    if position[0] >= 0 or not is_along:
                        self._place_array(access.array, position)
        return len(self._arrays) + len(self._kernels) > before

    def _place_kernel(self, number: int, is_along: bool) -> None:
        """A kernel lies where it writes, or else in the middle of what it reads."""
        written: list[Index] = []
        read: list[Index] = []
        for access in self._body.kernels[number].accesses:
            if access.array in self._arrays:
                axis, start, step = _composed(self._arrays[access.array], access.index_map)
                if step > 0 or not is_along:
                    position = (axis, start, step) if step > 0 else (-1, start, 0)
                    (written if access.writes else read).append(position)
        choices = sorted(written or read)
        if choices:
            self._kernels[number] = choices[len(choices) // 2]

    def _place_array(self, number: int, position: Index) -> None:
        """Arrays that take each other's memory lie alike."""
        for owners in self._rotation:
            self._arrays[owners[number]] = position


def _composed(position: Index, index: IndexMap) -> Index:
    """Return the positions of an array's elements in terms of a kernel that reads them through `index`."""
    axis, start, step = position
    if axis < 0:
        return position
    own, first, stride = index[axis]
    return own, start + step * first, step * stride


def _inverted(position: Index, index: IndexMap) -> Index:
    """Return the position that puts an array's elements where a kernel touches them through `index`."""
    own, start, step = position
    for axis, (along, first, stride) in enumerate(index):
        if along == own >= 0 and stride > 0 and step % stride == 0:
            return axis, start - step // stride * first, step // stride
    return -1, start, 0


def _reach(kernel: BodyKernel, position: Index, access: Access, array: Index, period: int) -> Reach:
    own, start, step = position
    axis, first, stride = _composed(array, access.index_map)
    if axis == own:
        least, stop = bounds_of((axis, first - start, stride - step), kernel.shape)
        most = stop - 1
    else:
        touched = bounds_of((axis, first, stride), kernel.shape)
        computed = bounds_of(position, kernel.shape)
        least = touched[0] - (computed[1] - 1)
        most = (touched[1] - 1) - computed[0]
    wraps = round((least + most) / (2 * period))
    return Reach(least - wraps * period, most - wraps * period, wraps)


def _lags(
    body: Body, conflicts: Sequence[Conflict], reaches: Sequence[dict[int, Reach]], iterations: int, granule: int
) -> NumpyArray:
    """Return how far below some bound each kernel of each iteration must stop, to need no work from beyond the bound.

    At position p, a kernel may meet an earlier one's position p + its own reach - the earlier one's reach.
    """
    count = len(body.kernels)
    total = count * len(body.rotation)
    distances = np.full((total, total), _NONE)
    for (later, own), (earlier, other) in conflicts:
        distance = reaches[later % count][own.view].most - reaches[earlier % count][other.view].least
        distances[later, earlier] = max(distances[later, earlier], distance)
    # No kernel touches an element beyond the bound.
    floors = [max(0, *(reach.most for reach in of_kernel.values())) for of_kernel in reaches]
    latest = np.full(total, _NONE)
    lags = []
    for visit in range(iterations * count):
        number = visit % total
        lag = max(int((distances[number] + latest).max()), floors[number % count])
        lag += -lag % granule
        latest[number] = max(latest[number], lag)
        lags.append(lag)
    return np.reshape(lags, (iterations, count))


def _halos(body: Body, lags: NumpyArray, reaches: Sequence[dict[int, Reach]]) -> list[int]:
    """Return how far below the bound every element has been written, after each iteration."""
    behind = [
        max(0, *(-of_kernel[access.view].least for access in kernel.accesses if access.writes))
        for kernel, of_kernel in zip(body.kernels, reaches, strict=True)
    ]
    return [int(halo) for halo in np.maximum.accumulate((lags + behind).max(axis=1))]
