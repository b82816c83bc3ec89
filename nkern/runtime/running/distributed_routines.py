"""The routines that the ranks along a split axis run together, because what they send depends on the data."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nkern.arrays import memory
from nkern.backends.routines import ordering
from nkern.backends.routines.ordering import flipped
from nkern.backends.routines.table import known
from nkern.comm.operations import AllReduce, Gathered, Operation
from nkern.comm.transports.patterns import Block, Exchange, Pattern, span
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.ir.steps import DistributedRoutineStep
from nkern.runtime import world
from nkern.runtime.running.collectives import keyspace_of

# For each member, the bounds of some rows.
Rows = tuple[tuple[int, int], ...]
Counts = Sequence[int] | Array


class _Rows(Operation):
    """Some rows go to each group rank, and some come from each. The members have told each other how many."""

    name = "all_to_all"

    def __init__(
        self, shape: Shape, dtype: DType, size: int, what: str, sends: Rows, receives: Rows, scale: int
    ) -> None:
        super().__init__(shape, dtype, size)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.shape = (max(stop for _, stop in receives), *shape[1:])
        self._pattern = Exchange(_blocks(sends, row_bytes), _blocks(receives, row_bytes), scale, True)
        self.terms.update(tensor=what)

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        return self.shape or (), self._pattern


def _blocks(rows: Rows, row_bytes: int) -> list[tuple[int, Block]]:
    spans = (span(start * row_bytes, stop * row_bytes) for start, stop in rows)
    return [(group_rank, block) for group_rank, block in enumerate(spans) if block.nbytes]


class _Members:
    """The ranks that run a routine, numbered in the order of their pieces.

    Attributes:
        me: this rank's number.
    """

    def __init__(self, ranks: Sequence[int], what: str, scale: int, fingerprint: list[int]) -> None:
        self.size = len(ranks)
        self.me = ranks.index(world.rank())
        self._ranks = ranks
        self._what = what
        self._scale = max(scale, 1)
        self._fingerprint = fingerprint
        self._by_group_rank = sorted(range(self.size), key=ranks.__getitem__)
        self._keyspace = keyspace_of(tuple(sorted(ranks)))

    def reversed(self) -> "_Members":
        """Return the same ranks, numbered from the last piece."""
        return _Members(self._ranks[::-1], self._what, self._scale, self._fingerprint)

    def exchange(self, x: Array, sent: Counts, received: Counts) -> Array:
        """Send so many rows to each member in turn, and return those that came, in order."""
        return self._moved(x, _bounds(sent), _bounds(received), self._scale)

    def gather(self, x: Array) -> Array:
        """Return a stack of the members' arrays, which have one shape."""
        return self._moved(x[None], ((0, 1),) * self.size, _bounds([1] * self.size), x.nbytes)

    def total(self, x: Array) -> Array:
        """Return their sum."""
        result: Array = self._keyspace.call(AllReduce, x, ("add", "id"), {}, self._fingerprint)
        return result

    def _moved(self, x: Array, sends: Rows, receives: Rows, scale: int) -> Array:
        sends = tuple(sends[member] for member in self._by_group_rank)
        receives = tuple(receives[member] for member in self._by_group_rank)
        arguments = (self._what, sends, receives, scale)
        result: Array = self._keyspace.call(_Rows, np.ascontiguousarray(x), arguments, {}, self._fingerprint)
        return result


def _bounds(counts: Counts) -> Rows:
    return tuple(itertools.pairwise(itertools.accumulate(map(int, counts), initial=0)))


class BoundRoutine:
    """A distributed routine, which is called with an array for each of its step's views."""

    def __init__(self, step: DistributedRoutineStep) -> None:
        spec = step.route.source
        self._ranks = step.call.ranks
        self._function = _ROUTINES[known(step.kind, _ROUTINES)]
        self._options = dict(step.call.options)
        self._what = f"{step.kind} of {spec.shape} {spec.dtype}"
        # The bytes that one member would send to another if the data were in random order.
        self._scale = self._options.pop("size", spec.size) * spec.dtype.itemsize // len(self._ranks) ** 2

    def __call__(self, arrays: Sequence[Array], fingerprint: list[int]) -> None:
        with np.errstate(all="ignore"):
            members = _Members(self._ranks, self._what, self._scale, fingerprint)
            self._function(members, *arrays, **self._options)


def _merge(members: _Members, *arrays: Array, axis: int, descending: bool, cuts: Sequence[int]) -> None:
    """The rest of a sample sort, once each piece is sorted. The result has the same cuts, so each element moves once.

    The arrays are the values, perhaps their positions, and the result, which is the last of those in the new order.
    """
    *runs, out = (np.moveaxis(flipped(x, axis, descending), axis, -1) for x in arrays)
    runs = [x.reshape(math.prod(out.shape[:-1]), out.shape[-1]) for x in runs]
    sizes = np.diff(cuts)
    if descending:
        members = members.reversed()
        sizes = sizes[::-1]
    bounds = _splitters(members, runs[0], sizes)
    sent = np.diff(bounds)
    received = members.gather(sent)[:, :, members.me]
    arrived = [members.exchange(_by_member(x, bounds), sent.sum(0), received.sum(1)) for x in runs]
    values, *positions = (_lines_of(x, received) for x in arrived)
    if positions:
        result = np.take_along_axis(positions[0], ordering.order(np, values, 1), 1)
    else:
        ordering.sort(np, values, 1, False, values)
        result = values
    out[...] = result.reshape(out.shape)


def _splitters(members: _Members, lines: Array, sizes: Array) -> Array:
    """Return where to cut each sorted line so that each member gets exactly as many elements as it has.

    Each cut lies in a window. The members sample their windows, and a sample's rank among all the elements says on
    which side of the cut it falls, which narrows the windows. Ties go by member and position, so duplicates do no harm.
    """
    count, extent = lines.shape
    size, me = members.size, members.me
    ways = min(max(4096 // size**2, 4), 64)
    targets = np.cumsum(sizes)[:-1, None]
    low = np.zeros((count, size - 1), np.int64)
    high = np.full((count, size - 1), extent)
    # The axes of `samples` and `before` are the member that took a sample, the line, the cut and the sample.
    is_mine = (np.arange(size) == me)[:, None, None, None]
    is_real = (sizes > 0)[:, None, None, None]
    widest = int(sizes.max())
    while widest:
        picks = low[..., None] + (high - low)[..., None] * np.arange(1, ways) // ways
        picks = np.minimum(picks, extent - 1)
        own = lines[np.arange(count)[:, None, None], picks] if extent else np.zeros(picks.shape, lines.dtype)
        samples = members.gather(own)
        before = np.empty(samples.shape, np.int64)
        for at, line in enumerate(lines):
            before[:me, at] = np.searchsorted(line, samples[:me, at], "left")
            before[me:, at] = np.searchsorted(line, samples[me:, at], "right")
        before[me] = picks
        is_below = members.total(before) < targets
        low = np.maximum(low, np.where(is_real & is_below, before + is_mine, 0).max((0, 3)))
        high = np.minimum(high, np.where(is_real & ~is_below, before, extent).min((0, 3)))
        widest //= ways
    return np.pad(low, ((0, 0), (1, 1)), constant_values=(0, extent))


def _by_member(lines: Array, bounds: Array) -> Array:
    """Return the elements that go to the first member, line by line, then those for the second, and so on."""
    if len(lines) < 2:
        return lines.reshape(-1)
    pairs = list(zip(lines, bounds, strict=True))
    members = range(bounds.shape[1] - 1)
    return np.concatenate([line[cuts[at] : cuts[at + 1]] for at in members for line, cuts in pairs])


def _lines_of(arrived: Array, counts: Array) -> Array:
    """Put together the lines, of which `counts[member, line]` elements came from each member in turn."""
    count = counts.shape[1]
    if count < 2:
        return arrived.reshape(count, arrived.size)
    parts = np.split(arrived, np.cumsum(counts)[:-1])
    return np.stack([np.concatenate(parts[line::count]) for line in range(count)])


def _requests(members: _Members, index: Array, cuts: Sequence[int]) -> tuple[Array, Array, Array, Array]:
    """Send each position to its owner. Return their order, the counts each way, and the positions that came."""
    index = np.clip(index, 0, cuts[-1] - 1)
    owners = (np.searchsorted(cuts, index, "right") - 1).astype(np.min_scalar_type(members.size))
    order = np.argsort(owners, kind="stable")
    sent = np.bincount(owners, minlength=members.size)
    received = members.gather(sent)[:, members.me]
    arrived = members.exchange(index[order], sent, received)
    return order, sent, received, arrived - cuts[members.me]


def _fetch(members: _Members, x: Array, index: Array, out: Array, axis: int, cuts: Sequence[int]) -> None:
    order, sent, received, wanted = _requests(members, index, cuts)
    slices = np.moveaxis(x, axis, 0)[wanted]
    np.moveaxis(out, axis, 0)[order] = members.exchange(slices, received, sent)


def _deliver(
    members: _Members, x: Array, index: Array, values: Array, out: Array, axis: int, cuts: Sequence[int], adds: bool
) -> None:
    """Slices arrive in the order of the whole, so the last of those that collide wins."""
    order, sent, received, places = _requests(members, index, cuts)
    arrived = members.exchange(np.moveaxis(values, axis, 0)[order], sent, received)
    if not adds:
        out[...] = x
        np.moveaxis(out, axis, 0)[places] = arrived
        return
    wide = x.dtype if x.dtype.kind in "iu" else np.result_type(x.dtype, np.float64)
    sums = memory.copy(np.moveaxis(x, axis, 0), wide)
    # NumPy's `at` is quick only for a vector.
    width = math.prod(arrived.shape[1:])
    elements = places[:, None] * width + np.arange(width)
    np.add.at(sums.reshape(-1), elements.reshape(-1), arrived.reshape(-1).astype(wide))
    np.moveaxis(out, axis, 0)[...] = sums


def _carry(members: _Members, x: Array, own: Array, out: Array, kind: str, axis: int, backwards: bool) -> None:
    """The rest of a scan, once `own` is that of each piece of `x` alone.

    Overflow and underflow depend on the order of the operations. Where there is any, the members take turns instead.
    """
    x, own, out = (np.moveaxis(flipped(y, axis, backwards), axis, 0) for y in (x, own, out))
    members = members.reversed() if backwards else members
    combine = np.add if kind == "sum" else np.multiply
    start = np.full((1, *own.shape[1:]), dtypes.identity(kind, own.dtype), own.dtype)
    totals = members.gather(own[-1:] if len(own) else start)
    is_in_range = np.isfinite(totals).all()
    if kind == "prod":
        is_in_range &= np.abs(own).min(initial=1) >= np.finfo(own.dtype).tiny
    try:
        with np.errstate(over="raise", under="raise"):
            before = functools.reduce(combine, totals[: members.me], start)
            combine(before, own, out=out, casting="same_kind")
    except FloatingPointError:
        is_in_range = np.False_
    if members.total(np.array([not is_in_range], np.int64))[0]:
        _scan_in_turn(members, combine, start, x, out)


def _scan_in_turn(members: _Members, combine: np.ufunc, running: Array, x: Array, out: Array) -> None:
    """Each member goes on from the running value that the one before hands it, so the result is one rank's."""
    for member in range(members.size):
        if member == members.me:
            running = combine.accumulate(np.concatenate([running, x]))
            out[...] = running[1:]
        if member + 1 < members.size:
            sent = [members.me == member and other == member + 1 for other in range(members.size)]
            received = [members.me == member + 1 and other == member for other in range(members.size)]
            arrived = members.exchange(running[-1:], sent, received)
            running = arrived if len(arrived) else running


_ROUTINES: dict[str, Callable[..., None]] = {"merge": _merge, "fetch": _fetch, "deliver": _deliver, "carry": _carry}
