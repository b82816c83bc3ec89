"""The routines that the ranks along a split axis run together, because what they send depends on the data."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends import ordering
from nkern.backends.ordering import flipped
from nkern.backends.routines import named
from nkern.comm.operations import AllReduce, Gathered, Operation
from nkern.comm.transports.patterns import Exchange, Pattern, span
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.passes.steps import Teamwork
from nkern.runtime import world
from nkern.runtime.collectives import keyspace_of

# For each group rank, the bounds of some rows.
Rows = tuple[tuple[int, int], ...]


class _Rows(Operation):
    """Some rows go to each member, and some come from each. They have told each other how many."""

    name = "all_to_all"

    def __init__(
        self, shape: Shape, dtype: DType, size: int, what: str, sends: Rows, receives: Rows, scale: int
    ) -> None:
        super().__init__(shape, dtype, size)
        row = math.prod(shape[1:]) * dtype.itemsize
        going, coming = (
            [(group_rank, span(a * row, b * row)) for group_rank, (a, b) in enumerate(x) if a < b and row]
            for x in (sends, receives)
        )
        self.shape, self._pattern = (
            (max(stop for _, stop in receives), *shape[1:]),
            Exchange(going, coming, scale, True),
        )
        self.terms.update(tensor=what)

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        return self.shape or (), self._pattern


class _Team:
    """Some ranks, numbered in the order of their pieces."""

    def __init__(self, ranks: Sequence[int], what: str, scale: int, fingerprint: list[int]) -> None:
        self.ranks, self._what, self._scale, self._fingerprint = ranks, what, max(scale, 1), fingerprint
        self.size, self.me, self._seats = len(ranks), ranks.index(world.rank()), np.argsort(ranks).tolist()
        self._keyspace = keyspace_of(tuple(sorted(ranks)))

    def reversed(self) -> "_Team":
        return _Team(self.ranks[::-1], self._what, self._scale, self._fingerprint)

    def exchange(self, x: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        """Send so many rows to each member in turn, and return those that came, in order."""
        return self._moved(x, _bounds(sent), _bounds(received), self._scale)

    def gather(self, x: Array) -> Array:
        """Return a stack of the members' arrays, which have one shape."""
        return self._moved(x[None], [(0, 1)] * self.size, _bounds([1] * self.size), x.nbytes)

    def total(self, x: Array) -> Array:
        """Return their sum."""
        return self._keyspace.call(AllReduce, x, ("add", "id"), {}, self._fingerprint)  # type: ignore[no-any-return]

    def _moved(self, x: Array, sends: Sequence[Any], receives: Sequence[Any], scale: int) -> Array:
        by_member = (tuple(bounds[member] for member in self._seats) for bounds in (sends, receives))
        arguments = (self._what, *by_member, scale)
        return self._keyspace.call(_Rows, np.ascontiguousarray(x), arguments, {}, self._fingerprint)  # type: ignore[no-any-return]


def _bounds(counts: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(map(int, counts), initial=0)))


class TeamRoutine:
    """A `Teamwork` step, which is called with an array for each of its views."""

    def __init__(self, step: Teamwork) -> None:
        self._step, self._function, self._options = step, named(_ROUTINES, step.kind), dict(step.call.options)
        spec = step.route.source
        self._what = f"{step.kind} of {spec.shape} {spec.dtype}"
        self._scale = self._options.pop("size", spec.size) * spec.dtype.itemsize // len(step.call.team) ** 2

    def __call__(self, arrays: Sequence[Array], fingerprint: list[int]) -> None:
        with np.errstate(all="ignore"):
            team = _Team(self._step.call.team, self._what, self._scale, fingerprint)
            self._function(team, *arrays, **self._options)


def _merge(team: _Team, *arrays: Array, axis: int, descending: bool, cuts: Sequence[int]) -> None:
    """The rest of a sample sort, once each piece is sorted. The result has the same cuts, so each element moves once.

    The arrays are the values, perhaps their positions, and the result, which is the last of those in the new order.
    """
    *runs, out = (np.moveaxis(flipped(x, axis, descending), axis, -1) for x in arrays)
    team, sizes = (team.reversed(), np.diff(cuts)[::-1]) if descending else (team, np.diff(cuts))
    runs = [x.reshape(math.prod(out.shape[:-1]), out.shape[-1]) for x in runs]
    bounds = _splitters(team, runs[0], sizes)
    sent = np.diff(bounds)
    received = team.gather(sent)[:, :, team.me]
    merged = [_lines_of(team.exchange(_by_member(x, bounds), sent.sum(0), received.sum(1)), received) for x in runs]
    if len(merged) == 1:
        ordering.sort(np, merged[0], 1, False, merged[0])
    else:
        merged[1] = np.take_along_axis(merged[1], ordering.order(np, merged[0], 1), 1)
    out[...] = merged[-1].reshape(out.shape)


def _splitters(team: _Team, lines: Array, sizes: Array) -> Array:
    """Return where to cut each sorted line so that each member gets exactly as many elements as it has.

    Each cut lies in a window. The members sample their windows, and a sample's rank among all the elements says on
    which side of the cut it falls, which narrows the windows. Ties go by member and position, so duplicates do no harm.
    """
    (count, extent), size = lines.shape, team.size
    ways, widest, targets = min(max(4096 // size**2, 4), 64), int(sizes.max()), np.cumsum(sizes)[:-1, None]
    low, high = np.zeros((count, size - 1), np.int64), np.full((count, size - 1), extent)
    is_mine, is_real = ((flags)[:, None, None, None] for flags in (np.arange(size) == team.me, sizes > 0))
    while widest:
        picks = np.minimum(low[..., None] + (high - low)[..., None] * np.arange(1, ways) // ways, extent - 1)
        own = lines[np.arange(count)[:, None, None], picks] if extent else np.zeros(picks.shape, lines.dtype)
        samples, before = team.gather(own), np.empty((size, *picks.shape), np.int64)
        for at, line in enumerate(lines):
            before[: team.me, at] = np.searchsorted(line, samples[: team.me, at], "left")
            before[team.me :, at] = np.searchsorted(line, samples[team.me :, at], "right")
        before[team.me] = picks
        is_below = team.total(before) < targets
        low = np.maximum(low, np.where(is_real & is_below, before + is_mine, 0).max((0, 3)))
        high = np.minimum(high, np.where(is_real & ~is_below, before, extent).min((0, 3)))
        widest //= ways
    return np.pad(low, ((0, 0), (1, 1)), constant_values=(0, extent))


def _by_member(lines: Array, bounds: Array) -> Array:
    if len(lines) < 2:
        return lines.reshape(-1)
    members = range(bounds.shape[1] - 1)
    return np.concatenate(
        [line[cuts[at] : cuts[at + 1]] for at in members for line, cuts in zip(lines, bounds, strict=True)]
    )


def _lines_of(arrived: Array, counts: Array) -> Array:
    """Put together the lines, of which `counts[member, line]` elements came from each member in turn."""
    if (count := counts.shape[1]) < 2:
        return arrived.reshape(count, arrived.size)
    parts = np.split(arrived, np.cumsum(counts)[:-1])
    return np.stack([np.concatenate(parts[line::count]) for line in range(count)])


def _requests(team: _Team, index: Array, cuts: Sequence[int]) -> tuple[Array, Array, Array, Array]:
    """Send each position to its owner. Return their order, the counts each way, and the positions that came."""
    index = np.clip(index, 0, cuts[-1] - 1)
    owners = (np.searchsorted(cuts, index, "right") - 1).astype(np.min_scalar_type(team.size))
    order, sent = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=team.size)
    received = team.gather(sent)[:, team.me]
    return order, sent, received, team.exchange(index[order], sent.tolist(), received.tolist()) - cuts[team.me]


def _fetch(team: _Team, x: Array, index: Array, out: Array, axis: int, cuts: Sequence[int]) -> None:
    order, sent, received, wanted = _requests(team, index, cuts)
    np.moveaxis(out, axis, 0)[order] = team.exchange(np.moveaxis(x, axis, 0)[wanted], received.tolist(), sent.tolist())


def _deliver(
    team: _Team, x: Array, index: Array, values: Array, out: Array, axis: int, cuts: Sequence[int], adds: bool
) -> None:
    """Slices arrive in the order of the whole, so the last of those that collide wins."""
    order, sent, received, places = _requests(team, index, cuts)
    arrived = team.exchange(np.moveaxis(values, axis, 0)[order], sent.tolist(), received.tolist())
    if not adds:
        out[...] = x
        np.moveaxis(out, axis, 0)[places] = arrived
        return
    # NumPy's `at` is quick only for a vector.
    wide = np.result_type(x.dtype, np.float64) if x.dtype.kind not in "iu" else x.dtype
    sums, width = memory.copy(np.moveaxis(x, axis, 0), wide), math.prod(arrived.shape[1:])
    np.add.at(
        sums.reshape(-1), (places[:, None] * width + np.arange(width)).reshape(-1), arrived.reshape(-1).astype(wide)
    )
    np.moveaxis(out, axis, 0)[...] = sums


def _carry(team: _Team, x: Array, own: Array, out: Array, kind: str, axis: int, backwards: bool) -> None:
    """The rest of a scan, once `own` is that of each piece of `x` alone.

    Overflow and underflow depend on the order of the operations. Where there is any, the members take turns instead.
    """
    x, own, out = (np.moveaxis(flipped(y, axis, backwards), axis, 0) for y in (x, own, out))
    team = team.reversed() if backwards else team
    combine = np.add if kind == "sum" else np.multiply
    start = np.full((1, *own.shape[1:]), dtypes.identity(kind, own.dtype), own.dtype)
    totals = team.gather(own[-1:] if len(own) else start)
    is_in_range = np.isfinite(totals).all()
    if kind == "prod":
        is_in_range &= np.abs(own).min(initial=1) >= np.finfo(own.dtype).tiny
    try:
        with np.errstate(over="raise", under="raise"):
            combine(functools.reduce(combine, totals[: team.me], start), own, out=out, casting="same_kind")
    except FloatingPointError:
        is_in_range = np.False_
    if team.total(np.array([not is_in_range], np.int64))[0]:
        _scan_in_turn(team, combine, start, x, out)


def _scan_in_turn(team: _Team, combine: np.ufunc, running: Array, x: Array, out: Array) -> None:
    """Each member goes on from the running value that the one before hands it, so the result is one rank's."""
    for member in range(team.size):
        if member == team.me:
            running = combine.accumulate(np.concatenate([running, x]))
            out[...] = running[1:]
        if member + 1 < team.size:
            sent = [team.me == member and other == member + 1 for other in range(team.size)]
            received = [team.me == member + 1 and other == member for other in range(team.size)]
            arrived = team.exchange(running[-1:], sent, received)
            running = arrived if len(arrived) else running


_ROUTINES: dict[str, Callable[..., None]] = {"merge": _merge, "fetch": _fetch, "deliver": _deliver, "carry": _carry}
