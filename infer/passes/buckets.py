"""Decides when each all-reduce starts, and which share a message.

An all-reduce can run at any time from its value's making to its first use. Uses are put off while that holds little
memory, which widens those spans. Small all-reduces whose spans meet go as one bucket, and each bucket starts as soon
as it can. All this depends on logical shapes alone, so the ranks agree.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from nkern.infer.ir.graph import Value
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, is_all_reduce, moving_axes, reduced_axes, same_layout, stages

# The most bytes of a bucket on one rank.
BUCKET = 2**20
# The most elements that the ops which are put off may hold.
_HELD = 2**20
# The least work that is worth overlapping.
_OVERLAPPED = 2**21


@dataclass
class Bucket:
    """Values to reduce in one message, each with the layout that it then has."""

    members: list[tuple[Value, TensorSpec]]
    # The positions of the first value that needs one of them, and of the last of them.
    deadline: int
    start: int = 0
    nbytes: int = 0
    # Whether there is enough work between the two to hide it.
    overlaps: bool = False


def arrange(values: Sequence[Value]) -> tuple[list[Value], dict[Value, list[Bucket]]]:
    """Return the values in their new order, and the buckets to start after each."""
    reductions = _all_reduces(values)
    if not reductions:
        return list(values), {}
    values = _put_off(values, {reader for reader, _ in reductions.values()})
    position = {value: index for index, value in enumerate(values)}
    # Another reader of the same value may now come first.
    reductions = _all_reduces(values)
    buckets: list[Bucket] = []
    filling: dict[Hashable, Bucket] = {}
    for x in sorted(reductions, key=position.__getitem__):
        reader, target = reductions[x]
        nbytes = x.spec.shard_bytes
        likeness = (x.placement, reduced_axes(x.spec, target), x.spec.pending, x.spec.storage_dtype)
        key = likeness if nbytes <= SMALL else x
        bucket = filling.get(key)
        if bucket is None or position[x] >= bucket.deadline or bucket.nbytes + nbytes > BUCKET:
            bucket = filling[key] = Bucket([], len(values))
            buckets.append(bucket)
        bucket.members.append((x, target))
        bucket.start = position[x]
        bucket.deadline = min(bucket.deadline, position[reader])
        bucket.nbytes += nbytes
    done = [0, *itertools.accumulate(value.op.work(value.signature) for value in values)]
    starting: dict[Value, list[Bucket]] = {}
    for bucket in buckets:
        bucket.overlaps = done[bucket.deadline] - done[bucket.start + 1] >= _OVERLAPPED
        starting.setdefault(values[bucket.start], []).append(bucket)
    return values, starting


def _all_reduces(values: Sequence[Value]) -> dict[Value, tuple[Value, TensorSpec]]:
    """Return each value whose first boxing begins with an all-reduce, with its reader and the all-reduce's result."""
    firsts: dict[Value, tuple[Value, TensorSpec]] = {}
    for value in values:
        for x, needed in zip(value.inputs, value.signature.inputs, strict=True):
            if x.spec.pending and not same_layout(x.spec, needed):
                firsts.setdefault(x, (value, stages(x.spec, needed)[0]))
    reductions = {x: (reader, stage) for x, (reader, stage) in firsts.items() if is_all_reduce(x.spec, stage)}
    return {x: (reader, stage) for x, (reader, stage) in reductions.items() if moving_axes(x.spec, stage)}


def _put_off(values: Sequence[Value], readers: set[Value]) -> list[Value]:
    ordered: list[Value] = []
    waiting: dict[Value, None] = {}
    held = 0
    for value in values:
        if value not in readers and waiting.keys().isdisjoint(value.inputs):
            ordered.append(value)
            continue
        waiting[value] = None
        held += value.op.work(value.signature)
        if held > _HELD:
            ordered += waiting
            waiting.clear()
            held = 0
    return [*ordered, *waiting]
