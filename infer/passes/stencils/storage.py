"""The arrays in which one rank runs a stencil loop: its part of each, with the halos of a sweep.

On a periodic axis a halo goes on past the end, into the next **image** of the grid. So the kernels that wrap round need
no order of their own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir.views import ALIGNMENTS, Buffer, View, row_major
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.infer.passes.stencils.blocking import Blocking

Interval = tuple[int, int]
IMAGES = (-1, 0, 1)
# The bounds of the positions along an axis that has no halo.
_EVERYWHERE = (-(2**60), 2**60)
_LINE = ALIGNMENTS["cpu"]


class Storage(NamedTuple):
    """Where a rank keeps an array.

    Attributes:
        box: the elements that it has.
        image_strides: for each blocked axis, the bytes from an element to its next image.
        offset: where the whole array's first element would be.
    """

    box: Region
    strides: tuple[int, ...]
    image_strides: tuple[int, ...]
    offset: int
    nbytes: int

    def view(self, buffer: Buffer, dtype: DType, box: Region) -> View:
        """Return some of the elements."""
        offset = sum(start * stride for (start, _), stride in zip(box, self.strides, strict=True))
        return View(buffer, dtype, shape_of(box), self.strides, self.offset + offset)


def shape_of(box: Region) -> Shape:
    return tuple(stop - start for start, stop in box)


def held_by(spec: TensorSpec, rank: int) -> Region:
    """Return the bounds of a rank's shard."""
    return spec.region(spec.placement.coordinates(rank) or ())


def has_halos(blocking: Blocking) -> bool:
    return any(blocking.splitters) or any(axis.period for axis in blocking.axes)


def window_of(blocking: Blocking, specs: Sequence[TensorSpec], rank: int) -> Region:
    """Return the positions that a rank starts each sweep from: those of all its shards, and the halos."""
    window = []
    for axis, splitters in zip(blocking.axes, blocking.splitters, strict=True):
        if not splitters and not axis.period:
            window.append(_EVERYWHERE)
            continue
        bounds = []
        for array, (own, start, _) in zip(blocking.body.arrays, axis.arrays, strict=True):
            if array.parameter is not None:
                bounds += [start + bound for bound in held_by(specs[array.parameter], rank)[own]]
        below, above = axis.halos[blocking.depth - 1]
        window.append((min(bounds) - below, max(bounds) + above))
    return tuple(window)


def box_in(blocking: Blocking, number: int, window: Region) -> Region:
    """Return the elements of an array that lie in a window."""
    shape = blocking.body.arrays[number].shape
    box = [(0, extent) for extent in shape]
    for axis, positions in zip(blocking.axes, window, strict=True):
        own, start, step = axis.arrays[number]
        if own >= 0:
            low, high = (-((start - bound) // step) for bound in positions)
            if not axis.period:
                low, high = (min(max(bound, 0), shape[own]) for bound in (low, high))
            box[own] = (low, high)
    return tuple(box)


def storage_of(blocking: Blocking, number: int, window: Region, is_padded: bool) -> Storage:
    """Lay out the part of an array that lies in a window. If it `is_padded`, rows that tiles cut are aligned."""
    dtype = blocking.body.arrays[number].dtype
    box = box_in(blocking, number, window)
    corner = [start for start, _ in box]
    extents = list(shape_of(box))
    for axis in blocking.axes:
        own, start, step = axis.arrays[number]
        if is_padded and axis.granule > 1 and step == 1 and own == len(box) - 1:
            lead = (start + corner[own]) % axis.granule
            corner[own] -= lead
            # An odd number of lines spreads a tile's rows over the sets of a cache.
            lines = math.ceil((extents[own] + lead) * dtype.itemsize / _LINE) | 1
            extents[own] = lines * _LINE // dtype.itemsize
    strides = row_major(tuple(extents), dtype)
    offset = -sum(start * stride for start, stride in zip(corner, strides, strict=True))
    nbytes = math.prod(extents) * dtype.itemsize

    image_strides = []
    for axis in blocking.axes:
        own, _, step = axis.arrays[number]
        if own >= 0:
            image_strides.append(axis.period // step * strides[own])
        elif axis.period:
            # It lies across the axis, and each of its images has a copy.
            image_strides.append(nbytes)
            offset += nbytes
            nbytes *= len(IMAGES)
        else:
            image_strides.append(0)
    return Storage(box, strides, tuple(image_strides), offset, nbytes)
