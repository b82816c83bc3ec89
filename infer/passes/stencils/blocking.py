"""Chooses the axes along which a stencil loop is blocked, and the iterations in each sweep.

The halos follow from this choice, so it depends on whole tensors alone: not on a shard, the threads or the caches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.stencils.axes import GridAxis, conflicts_in, grid_axis
from nkern.infer.passes.stencils.body import Body, BodyKernel, UnsuitableError

# The fewest and the most iterations in a sweep.
SHALLOWEST = 2
DEEPEST = 32
# A halo is computed twice, so it is at most this share of a shard. Along other axes the lags only limit the threads.
HALO_SHARE = 1 / 16
LAG_SHARE = 1 / 8
# Another axis is blocked if what lies at one position of those before it takes more than this.
SLAB_BYTES = 2**14
# Cutting shorter rows than this would leave a kernel too little to do in each.
LONG_ROW = 1024
# Beyond this, a few positions would not stay in any cache.
_LARGEST_SLAB = 2**20
# A kernel whose rows are shorter than this is quick only if several are taken as one, which tiles do not allow.
_SHORTEST_ROW = 8


@dataclass(frozen=True, eq=False)
class Blocking:
    """A loop's body, the axes along which it is blocked, and the iterations in a sweep.

    Attributes:
        splitters: the mesh axes that split each of those axes.
        position_bytes: what the arrays take at each position.
    """

    body: Body
    axes: Sequence[GridAxis]
    splitters: Sequence[tuple[int, ...]]
    depth: int
    position_bytes: int


def choose_blocking(body: Body, specs: Sequence[TensorSpec], count: int | None) -> Blocking:
    """Block a body whose parameters are laid out as `specs`, for so many iterations if that is known."""
    grid = max(range(body.carries), key=lambda carry: specs[carry].size)
    spec = specs[grid]
    conflicts = conflicts_in(body)
    depth = min(DEEPEST, count or DEEPEST)
    slab = body.nbytes
    axes: list[GridAxis] = []
    splitters = []
    for axis, extent in enumerate(spec.shape):
        mesh_axes = _splitters(spec, axis)
        is_short_row = bool(axes) and axis == spec.ndim - 1 and extent < LONG_ROW
        if not mesh_axes and (slab <= SLAB_BYTES or is_short_row):
            continue
        try:
            found = grid_axis(body, conflicts, grid, axis, depth)
            _check_layouts(body, specs, found, mesh_axes)
            _check_independent(found, axes)
            share = HALO_SHARE if mesh_axes or found.period else LAG_SHARE
            depth = _depth_within(found, depth, share * spec.shard_shape[axis])
        except UnsuitableError:
            if mesh_axes:
                raise
            continue
        axes.append(found)
        splitters.append(mesh_axes)
        slab //= extent
    if not axes or slab > _LARGEST_SLAB or any(_is_narrow(kernel, spec.size) for kernel in body.kernels):
        raise UnsuitableError
    _check_splits(body, specs, sum(map(len, splitters)))
    if count is not None:
        # Sweeps of equal depth, since a short one passes through as much memory as a long one.
        depth = math.ceil(count / math.ceil(count / depth))
    return Blocking(body, axes, splitters, depth, max(slab, 1))


def _is_narrow(kernel: BodyKernel, grid_size: int) -> bool:
    """Return whether a kernel does much of the work, in short rows that do not lie end to end."""
    shape = kernel.shape
    if len(shape) < 2 or shape[-1] >= _SHORTEST_ROW or 4 * math.prod(shape) < grid_size:
        return False
    return any(view.strides[-2] != view.strides[-1] * shape[-1] for view in kernel.step.views)


def _splitters(spec: TensorSpec, axis: int) -> tuple[int, ...]:
    return tuple(m for m in spec.splitters(axis) if spec.placement.shape[m] > 1)


def _check_layouts(body: Body, specs: Sequence[TensorSpec], found: GridAxis, mesh_axes: tuple[int, ...]) -> None:
    """Each parameter that is an array has to lie along the axis, and be split there as the grid is."""
    for array, (axis, _, step) in zip(body.arrays, found.arrays, strict=True):
        if array.parameter is not None and (step != 1 or _splitters(specs[array.parameter], axis) != mesh_axes):
            raise UnsuitableError


def _check_splits(body: Body, specs: Sequence[TensorSpec], mesh_axes: int) -> None:
    """None of them may be split along any other axis."""
    for array in body.arrays:
        if array.parameter is not None:
            spec = specs[array.parameter]
            if sum(len(_splitters(spec, axis)) for axis in range(spec.ndim)) != mesh_axes:
                raise UnsuitableError


def _check_independent(found: GridAxis, others: Sequence[GridAxis]) -> None:
    """One axis of an array or of a kernel cannot be cut for two of the grid's, as that of a diagonal would be."""
    for other in others:
        pairs = zip([*found.arrays, *found.kernels], [*other.arrays, *other.kernels], strict=True)
        if any(own[0] == theirs[0] >= 0 for own, theirs in pairs):
            raise UnsuitableError


def _depth_within(found: GridAxis, deepest: int, limit: float) -> int:
    """Return the most iterations whose halos are within a limit."""
    depth = sum(max(halo) <= limit for halo in found.halos[:deepest])
    if depth < SHALLOWEST:
        raise UnsuitableError
    return depth
