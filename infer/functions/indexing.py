"""Reading, adding and writing at the positions that an integer array names, and selecting by a mask.

Where the axis is split and much moves, each element goes straight between the two ranks that it concerns. Otherwise
every rank sees all the positions and serves its own, which takes no message whose size depends on the data.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_shape, broadcast_shapes, with_extent
from nkern.infer.errors import DTypeError, IndexingError, ShapeError
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import broadcast_to, flattened_if_none, lying_along, moveaxis, reshape
from nkern.infer.ir.factors import numbered
from nkern.infer.ir.graph import Value
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec, even_cuts
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype, checked, imag, joined, real, where, widen
from nkern.infer.primitives.indexed import Gather, ScatterAdd

# The least bytes that are worth sending straight.
ROUTED = 2**18


def positions(indices: Value, extent: int, wrap: bool = True) -> Value:
    """Return indices as checked int64 positions. With `wrap`, negative ones count from the end."""
    if indices.dtype not in dtypes.INTEGERS:
        raise _NotIndicesError(f"indices must be integers, not {indices.dtype}.", "Cast them with astype.")
    if extent == 0 and indices.size:
        raise IndexingError("the axis is empty, so no index is in range.")
    wrap = wrap and dtypes.kind(indices.dtype) == "i"
    indices = astype(indices, dtypes.int64)
    lowest = -extent if wrap else 0
    message = f"index {{}} is out of range for an axis of extent {extent}."
    indices = checked(indices, (indices >= lowest) & (indices < extent), "index", message)
    return where(indices < 0, indices + extent, indices) if wrap else indices


def _unravelled(flat: Value, shape: Sequence[int]) -> tuple[Value, ...]:
    """Return positions in a flattened tensor as positions along each of its axes."""
    later: list[Value] = []
    for extent in shape[:0:-1]:
        above = flat // max(extent, 1)
        later.insert(0, flat - above * extent)
        flat = above
    return (flat, *later)[: len(shape)]


@function
def unravel_index(indices: Value, /, shape: ShapeLike) -> tuple[Value, ...]:
    """Return positions in a flattened tensor as positions along each of its axes."""
    shape = as_shape(shape)
    return _unravelled(positions(indices, math.prod(shape), wrap=False), shape)


@function
def take(x: Value, /, indices: Value, axis: int | None = None) -> Value:
    """Return the slices of `x` at `indices` along an axis, or the elements of the flattened `x` for None.

    >>> nk.take(nk.asarray([10, 20, 30]), [2, 0]).tolist()
    [30, 10]
    """
    x, axis = flattened_if_none(x, axis)
    return slices_at(x, positions(indices, x.shape[axis]), axis)


def slices_at(x: Value, index: Value, axis: int, may_route: bool = True) -> Value:
    """Return `take` of positions that are known to be in range."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if may_route and _is_routed(x, axis, index, index.size * math.prod(before + after)):
        return reshape(_fetched(x, reshape(index, -1), axis), before + index.shape + after)
    count = max(index.ndim, 1)
    data = reshape(x, before + (1,) * (count - 1) + x.shape[axis:])
    spread = reshape(index, (1,) * len(before) + (index.shape or (1,)) + (1,) * len(after))
    return reshape(x.graph.add(Gather(axis + count - 1), [data, spread]), before + index.shape + after)


@function
def take_along_axis(x: Value, /, indices: Value, axis: int | None = -1) -> Value:
    """Return the element that `indices` names in each line along an axis.

    >>> nk.take_along_axis(nk.asarray([[1, 2], [3, 4]]), [[1], [0]], axis=1).tolist()
    [[2], [3]]
    """
    x, axis = flattened_if_none(x, axis)
    return elements_at(x, positions(indices, x.shape[axis]), axis)


def elements_at(x: Value, index: Value, axis: int, may_route: bool = True) -> Value:
    """Return `take_along_axis` of positions that are known to be in range."""
    shape = with_extent(x.shape, axis, 1)
    size = math.prod(broadcast_shapes(shape, index.shape)) if index.ndim == x.ndim else 0
    if not (may_route and _is_routed(x, axis, index, size)):
        return x.graph.add(Gather(axis), [x, index])
    x, flat = moveaxis(x, axis, 0), moveaxis(index, axis, 0)
    for other in range(1, x.ndim):
        scaled = flat * x.shape[other]
        line = x.graph.iota(x.shape[other : other + 1], 0, x.placement)
        flat = scaled + lying_along(line, other, x.ndim)
    return moveaxis(reshape(_fetched(reshape(x, -1), reshape(flat, -1), 0), flat.shape), 0, axis)


def added_at(values: Value, index: Value, rows: int) -> Value:
    """Return so many rows, each the sum of the rows of `values` whose position names it."""
    if dtypes.is_complex(values.dtype):
        return joined(*(added_at(part(values), index, rows) for part in (real, imag)))
    graph = values.graph
    wide = widen(values)
    shape = (rows, *values.shape[1:])
    spec = shards.settled(wide)
    nbytes = math.prod(shape) * wide.dtype.itemsize
    count = len(shards.pieces(spec, 0))
    if count > 1 and nbytes >= ROUTED and 2 * count * rows > values.shape[0]:
        result = _delivered(graph.full(_evenly(spec, 0, rows), 0), index, wide, 0, True)
    else:
        layout = graph.full(replace(TensorSpec.create(shape, wide.dtype, values.placement, B), batch_axis=None), 0)
        result = graph.add(ScatterAdd(0), [layout, lying_along(index, 0, values.ndim), wide])
    return astype(result, values.dtype)


def put(x: Value, index: Value, values: Value, axis: int) -> Value:
    """Return `x` with `values` as its slices at a vector of positions. Of those that collide, the last wins."""
    values = broadcast_to(values, with_extent(x.shape, axis, index.size))
    moving = [y for y, a in ((index, 0), (values, axis)) if shards.is_split(y.spec, a)]
    if shards.is_split(shards.settled(x), axis) and any(y.nbytes >= ROUTED for y in moving):
        result = _delivered(x, index, values, axis, False)
    else:
        notation = f"{numbered(x.ndim)}, _, {numbered(x.ndim, _=[axis])} -> {numbered(x.ndim)}"
        (result,) = calls.call("put", notation, [x, index, values], [(x.shape, x.dtype)], updates=True, axis=axis)

    def pull(g: Value, y: Value, x: Value, values: Value, index: Value) -> list[Value]:
        items = g.graph.iota(index.shape, 0, g.placement)
        owners = put(g.graph.full(shards.line_of(shards.settled(x), axis, dtypes.int64), 0), index, items, 0)
        wins = lying_along(slices_at(owners, index, 0) == items, axis, x.ndim)
        zero = g.graph.scalar(0, g.dtype, g.placement)
        return [put(g, index, zero, axis), where(wins, slices_at(g, index, axis), 0)]

    return calls.derived(result, pull, [x, values], index)


def _is_routed(x: Value, axis: int, index: Value, size: int) -> bool:
    """Return whether a read of so many elements would otherwise gather much, or give each rank a large addend."""
    count = len(shards.pieces(shards.settled(x), axis))
    if count == 1 or x.nbytes < ROUTED:
        return False
    is_spread = any(shards.is_split(index.spec, a) for a in range(index.ndim)) and 8 * index.size >= ROUTED
    return is_spread or (size * x.dtype.itemsize >= ROUTED and 2 * count * size > x.size)


def _evenly(spec: TensorSpec, axis: int, extent: int) -> TensorSpec:
    cuts = even_cuts(extent, [spec.placement.shape[m] for m in spec.splitters(axis)])
    return spec.cut_at([cuts if a == axis else None for a in range(spec.ndim)])


def _items(spec: TensorSpec, index: Value, axis: int) -> tuple[TensorSpec, TensorSpec]:
    """Lay out the positions, and a slice for each, over the ranks that split an axis."""
    own = shards.settled(index)
    items = _evenly(spec, axis, index.size)
    if own.splitters(0) == spec.splitters(axis):
        items = shards.with_pieces(spec, axis, shards.pieces(own, 0))
    return shards.line_of(items, axis, dtypes.int64), items


def _fetched(x: Value, index: Value, axis: int) -> Value:
    spec = shards.settled(x)
    line, items = _items(spec, index, axis)
    mesh_axes = spec.splitters(axis)
    cuts = spec.cuts[axis]
    (result,) = shards.call_each(
        SpecialRoutine.FETCH, [x, index], [spec, line], [items], mesh_axes, axis=axis, cuts=cuts, size=items.size
    )
    return calls.derived(
        result, lambda g, y, x, index: [_delivered(g.graph.full(spec, 0), index, g, axis, True)], [x], index
    )


def _delivered(x: Value, index: Value, values: Value, axis: int, adds: bool) -> Value:
    spec = shards.settled(x)
    needs = [spec, *_items(spec, index, axis)]
    options = {"axis": axis, "cuts": spec.cuts[axis], "size": values.size}
    (result,) = shards.call_each(
        SpecialRoutine.DELIVER, [x, index, values], needs, [spec], spec.splitters(axis), **options, adds=adds
    )
    return calls.derived(result, lambda g, y, x, values, index: [g, slices_at(g, index, axis)], [x, values], index)


def _beside(x: Value, chosen: Value, axis: int) -> TensorSpec:
    """Return the layout in which `x` meets a vector that lies along one of its axes."""
    # It must be the same every time, whatever a pending value has been reduced to since.
    x, chosen = (y.graph.box(y, y.spec.resolved()) for y in (x, chosen))
    return where(lying_along(chosen, axis, x.ndim), x, x).spec.resolved()


def counts(x: Value, chosen: Value, axis: int) -> Value:
    """Return how many slices `selected` takes from each piece of an axis."""
    if chosen.dtype != dtypes.bool_:
        chosen = checked(chosen, chosen >= 0, "negative", "a slice cannot be repeated {} times.")
    line = shards.line_of(_beside(x, chosen, axis), axis, dtypes.int64)
    ones = shards.with_pieces(line, 0, [1] * len(shards.pieces(line, 0)))
    return shards.each("sum", [astype(chosen, dtypes.int64)], [line], ones)


def selected(x: Value, chosen: Value, axis: int, found: Sequence[int]) -> Value:
    """Return each slice as many times as `chosen` says, on the rank that has it. `found` is what `counts` gave."""
    spec = _beside(x, chosen, axis)
    needs = [spec, shards.line_of(spec, axis, chosen.dtype)]
    (result,) = shards.call_each("select", [x, chosen], needs, [shards.with_pieces(spec, axis, found)], axis=axis)
    return calls.derived(result, lambda g, y, x, chosen: [restored(g, x, chosen, axis, found)], [x], chosen)


def restored(values: Value, like: Value, chosen: Value, axis: int, found: Sequence[int]) -> Value:
    """Return zeros, with each of `values` added where `selected` would take it from."""
    spec = _beside(like, chosen, axis)
    needs = [shards.with_pieces(spec, axis, found), shards.line_of(spec, axis, chosen.dtype)]
    (result,) = shards.call_each("restore", [values, chosen], needs, [spec], axis=axis)

    def pull(g: Value, y: Value, values: Value, chosen: Value) -> list[Value]:
        return [selected(g.graph.box(g, spec), chosen, axis, found)]

    return calls.derived(result, pull, [values], chosen)


def _truth(x: Value) -> Value:
    if not x.ndim:
        raise ShapeError("a 0-d tensor has no positions.", "Reshape it to one axis.")
    return reshape(astype(x, dtypes.bool_), -1)


def count_true(x: Value) -> Value:
    """Return how many true elements each piece has."""
    mask = _truth(x)
    return counts(mask, mask, 0)


def nonzero(x: Value, found: tuple[int, ...]) -> tuple[Value, ...]:
    """Return the positions of the true elements along each axis. `found` is what `count_true` gave."""
    mask = _truth(x)
    spec = _beside(mask, mask, 0)
    result = shards.with_pieces(replace(spec, dtype=dtypes.int64), 0, found)
    return _unravelled(shards.call_each("nonzero", [mask], [spec], [result])[0], x.shape)


class _NotIndicesError(DTypeError, IndexError):
    """NumPy raises a TypeError from `take`, and an IndexError from `x[indices]`."""
