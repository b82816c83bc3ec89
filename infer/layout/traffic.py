"""Which mesh axes a boxing sends data along, the stages it takes, and about how many bytes it moves."""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace

from nkern.infer.errors import BoxingError
from nkern.infer.layout.sbp import B, sbp_text
from nkern.infer.layout.spec import Region, TensorSpec

# The bytes from which an operand is too large to gather without need, or without a warning.
LARGE = 2**22
# Up to so many bytes, a message costs more than copying them into a bucket, or than keeping them.
SMALL = 2**18


def same_layout(a: TensorSpec, b: TensorSpec) -> bool:
    """Return whether every rank holds the same thing under both specs."""
    return a.placement is b.placement and a.sbp == b.sbp and a.cuts == b.cuts


def layout_of(spec: TensorSpec) -> Hashable:
    """Return what is equal for specs of one tensor if they have the same layout."""
    return spec.placement, spec.sbp, spec.cuts


def intersection(a: Region, b: Region) -> Region | None:
    """Return the part that two regions share, or None if it is empty."""
    region = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return region if all(start < stop for start, stop in region) else None


def is_recut(source: TensorSpec, target: TensorSpec) -> bool:
    """Return whether two layouts differ only in their cuts."""
    return source.placement is target.placement and source.sbp == target.sbp and source.cuts != target.cuts


def is_gather(source: TensorSpec, target: TensorSpec) -> bool:
    """Return whether the ranks along some mesh axis each get all that they had only a part of."""
    entries = zip(source.sbp, target.sbp, source.placement.shape, strict=False)
    return any(old.axis is not None and new is B and ranks > 1 for old, new, ranks in entries)


@functools.lru_cache(maxsize=1024)
def is_at_hand(source: TensorSpec, target: TensorSpec) -> bool:
    """Return whether each rank of another placement already holds its shard, so that nothing has to be sent."""
    if source.pending or target.pending or not all(rank in source.placement for rank in target.placement.ranks):
        return False
    regions = (
        [spec.region(spec.placement.coordinates(rank) or ()) for spec in (source, target)]
        for rank in target.placement.ranks
    )
    return all(a[0] <= b[0] and b[1] <= a[1] for have, need in regions for a, b in zip(have, need, strict=True))


def reduced_axes(source: TensorSpec, target: TensorSpec) -> tuple[int, ...]:
    """Return the source's mesh axes along which the boxing makes the pending reduction."""
    elsewhere = source.placement is not target.placement
    return tuple(m for m, entry in enumerate(source.sbp) if entry.pending and (elsewhere or target.sbp[m] is not entry))


def moving_axes(source: TensorSpec, target: TensorSpec) -> tuple[int, ...]:
    """Return the mesh axes along which data travels, for two layouts on one placement."""
    mesh = source.placement.shape
    moving = {m for m in reduced_axes(source, target) if mesh[m] > 1}
    for axis in range(source.ndim):
        old, new = ([m for m in spec.splitters(axis) if mesh[m] > 1] for spec in (source, target))
        # An outer split that both layouts share, at the same cuts, keeps its data.
        while old and new and old[0] == new[0]:
            strides = (math.prod(mesh[m] for m in splitters[1:]) for splitters in (old, new))
            if source.cuts[axis][:: next(strides)] != target.cuts[axis][:: next(strides)]:
                break
            old, new = old[1:], new[1:]
        # A shard becomes an addend where it lies, padded with the reduction's identity.
        moving.update(m for m in old if not target.sbp[m].pending)
    return tuple(sorted(moving))


def is_all_reduce(source: TensorSpec, target: TensorSpec) -> bool:
    """Return whether the boxing only turns pending mesh axes into broadcast ones."""
    axes = reduced_axes(source, target)
    return bool(axes) and same_layout(source.resolved(axes), target)


@functools.lru_cache(maxsize=4096)
def stages(source: TensorSpec, target: TensorSpec) -> tuple[TensorSpec, ...]:
    """Return the layouts to pass through, ending in `target`. Each stage is at most one collective."""
    if same_layout(source, target):
        return ()
    if source.placement.device != target.placement.device:
        # Each rank copies its own shard, and what has to move between ranks does so on the host.
        if source.placement.device == "cuda":
            on_host = replace(source, placement=source.placement.on("cpu"))
            return (on_host, *stages(on_host, target))
        return (*stages(source, replace(target, placement=target.placement.on("cpu"))), target)
    axes = reduced_axes(source, target)
    if not axes or is_all_reduce(source, target):
        return (target,)
    if source.placement is not target.placement:
        # Reduce once at home rather than once for each copy that the target keeps.
        return (source.resolved(), target) if _copies(target) > 1 else (target,)
    if target.pending not in (None, source.pending):
        return (source.resolved(), target)
    axes = tuple(m for m in axes if target.sbp[m] is B)
    if not axes:
        return (target,)
    still_pending = tuple(source.sbp[m] if m in axes else entry for m, entry in enumerate(target.sbp))
    routes = [(source.resolved(axes), target), (replace(target, sbp=still_pending), target)]
    return min(routes, key=lambda route: stage_bytes(source, route[0]) + stage_bytes(*route))


@functools.lru_cache(maxsize=4096)
def traffic(source: TensorSpec, target: TensorSpec) -> int:
    """Return the bytes that all ranks together receive, taking splits as even."""
    return sum(itertools.starmap(stage_bytes, itertools.pairwise((source, *stages(source, target)))))


def refuse_transfer(have: TensorSpec, need: TensorSpec) -> None:
    """Raise if a boxing would move data between ranks."""
    if traffic(have, need):
        change = f"from {sbp_text(have.sbp)} to {sbp_text(need.sbp)}"
        if have.sbp == need.sbp:
            change += ", cut elsewhere"
        raise BoxingError(
            f"boxing is disabled, but a {have.shape} {have.dtype} tensor would have to move {change}.",
            "Move it yourself with .to(sbp=...), or choose layouts that fit each other.",
        )


def stage_bytes(source: TensorSpec, target: TensorSpec) -> int:
    """Return `traffic` for a single stage."""
    whole = source.size * source.storage_dtype.itemsize
    mesh = source.placement.shape
    addends = math.prod(mesh[m] for m in reduced_axes(source, target))
    if source.placement is not target.placement:
        return 0 if is_at_hand(source, target) else whole * addends * _copies(target)
    kept = math.prod(mesh[m] for m, entry in enumerate(source.sbp) if entry.pending and entry is target.sbp[m])
    copies = _copies(target) * kept
    if is_all_reduce(source, target):
        return 2 * whole * (addends - 1) * copies // addends
    splits = [m for m in moving_axes(source, target) if not source.sbp[m].pending]
    if source.sbp == target.sbp:
        # Only the cuts change, so only what lies between an old cut and its new place moves.
        pairs = zip(source.cuts, target.cuts, strict=True)
        shifts = [(sum(abs(a - b) for a, b in zip(old, new, strict=True)), old[-1]) for old, new in pairs]
        return copies * min(sum(whole * shifted // max(extent, 1) for shifted, extent in shifts), whole)
    pieces = math.prod(mesh[m] for m in splits)
    return whole * copies * (addends * pieces - 1) // pieces


def _copies(spec: TensorSpec) -> int:
    return math.prod(extent for entry, extent in zip(spec.sbp, spec.placement.shape, strict=True) if entry is B)
