"""Chooses which iterations of a repeat become a loop: those that read alike, if that makes them no slower."""

import enum
import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from nkern.infer.dtypes import Array
from nkern.infer.ir.graph import Value
from nkern.infer.passes.fusion import MAX_MEMBERS
from nkern.infer.passes.patches import LEAST
from nkern.infer.passes.rerolling.listing import Listing
from nkern.infer.passes.rerolling.repeats import FEWEST_ITERATIONS, Repeat, find_repeats, true_runs
from nkern.infer.passes.stencils.candidates import exceeds_caches
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.movement import Concat, Update
from nkern.infer.primitives.reduction import Matmul, Reduce

# How many iterations back an op may read, as when buffers rotate.
_FARTHEST = 4
# A loop must spare the planner so many ops. Fewer will do for a stencil that can be blocked.
_MANY_OPS = 384
_FEW_OPS = 24
# One that may hold so many more bytes must spare a good part of a second.
_MUCH_MEMORY = 2**18
_VERY_MANY_OPS = 4096
# A call that holds a loop goes through Python. That would show unless it had so many ops, or gave so many elements.
_SLOW_OPS = 2048
_SLOW_WORK = 2**20
# No kernel spans two iterations of a loop. So where one would have, a body takes iterations until it has so many ops,
# or else several kernels' worth if all of them could fuse.
_BODY_OPS = 128
_ELEMENTWISE_BODY_OPS = 3 * MAX_MEMBERS
# So does a body with fewer elements than this, beside whose kernels the start of an iteration would show.
_LIGHT = 2**14
# Such a body may take up to so many ops to hold a whole run of the innermost of nested loops.
_LONGEST_ROW = 1024


class Stretch(NamedTuple):
    """The ops that a loop replaces: `trips` times `period` of them, from position `start`.

    Attributes:
        stacked: the ops of the body whose value in every iteration is read after the loop.
    """

    start: int
    period: int
    trips: int
    stacked: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + self.period * self.trips


class _Link(enum.IntEnum):
    """How an operand is related to the same op's operand in the iteration before."""

    NONE = 0
    # It lies as far back as that one did: in its own iteration, or in one just before.
    MOVING = 1
    SAME = 2
    # Both are rows of one result of an earlier loop.
    ROW = 3
    # Both are 0-d inputs, such as the run-time numbers `t * dt`.
    SCALAR = 4


def takes_long(listing: Listing) -> bool:
    """Return whether a graph takes so long to run or to plan that it may as well have loops."""
    return len(listing.ops) >= _SLOW_OPS or _work(listing.ops) >= _SLOW_WORK


def hides_its_start(listing: Listing, stretch: Stretch) -> bool:
    """Return whether a loop runs for so long that starting it would not show. A sum's operand tells its time."""
    ops = listing.ops[stretch.start : stretch.stop]
    summed = sum(x.op.work(x.signature) for x in ops if isinstance(x.op, Matmul | Reduce))
    return len(ops) >= _SLOW_OPS or _work(ops) + summed >= _SLOW_WORK


def find_stretches(listing: Listing, strided: Collection[int]) -> list[Stretch]:
    """Return those worth rolling, in order. `strided` are the indices of the inputs that are not row-major.

    An outer loop goes first. Its inner loops are found when its body is planned.
    """
    finder = _Finder(listing, strided)
    found: list[Stretch] = []
    # The last of these is the earliest, since a loop can read the stacks of only those that have been found.
    waiting: list[tuple[int, int, list[Repeat], Repeat | None]] = [
        (0, len(listing.ops), find_repeats(listing.kinds), None)
    ]
    while waiting:
        start, stop, repeats, chosen = waiting.pop()
        repeats = [part for repeat in repeats if (part := repeat.within(start, stop))]
        if chosen is not None:
            stretches = list(finder.stretches(chosen))
            found += stretches
            bounds = [start, *(at for stretch in stretches for at in (stretch.start, stretch.stop)), stop]
            waiting += [(low, high, repeats, None) for low, high in zip(bounds[-2::-2], bounds[::-2], strict=True)]
        elif repeats:
            best = max(repeats, key=lambda repeat: repeat.saving)
            repeats.remove(best)
            waiting += [(best.start, stop, repeats, best), (start, best.start, repeats, None)]
    return sorted(found)


class _Finder:
    def __init__(self, listing: Listing, strided: Collection[int]) -> None:
        self._listing = listing
        # For each op that is a row of a loop's result, a number above zero that tells which result.
        self._stacks = np.zeros(len(listing.is_scalar), np.int64)
        # A loop would copy these. But the shards' strides can differ, and several ranks have to roll the same loops.
        alone = [x for x in listing.inputs if x.placement.size == 1]
        self._strided = [listing.positions[x] for x in alone if x.input_index in strided]

    def stretches(self, repeat: Repeat) -> Iterator[Stretch]:
        """Give the loops in a repeat, in order."""
        if repeat.saving < _FEW_OPS:
            return
        period = repeat.period
        links = self._links(repeat.start, period, (repeat.stop - repeat.start) // period)
        is_alike = (links[1:] == links[:-1]).all(axis=1) & links[1:].all(axis=1)
        end = repeat.start
        for first, last in true_runs(is_alike, FEWEST_ITERATIONS - 3):
            start = max(repeat.start + first * period, end)
            stop = repeat.start + (last + 2) * period
            for stretch in self._alike(start, stop, repeat):
                for slot in stretch.stacked:
                    self._stacks[stretch.start + slot : stretch.stop : period] = 1 + stretch.start + slot
                end = stretch.stop
                yield stretch

    def _reads(self, start: int, period: int, count: int) -> tuple[Array, Array]:
        """Return the operands of some iterations, a row for each; and the op of an iteration that has each operand."""
        first_reads = self._listing.first_reads
        reads = self._listing.reads[first_reads[start] : first_reads[start + period * count]]
        readers = np.repeat(np.arange(period), np.diff(first_reads[start : start + period + 1]))
        return reads.reshape(count, len(readers)), readers

    def _links(self, start: int, period: int, count: int) -> Array:
        """Return a row for each iteration but the first, with the `_Link` of each operand."""
        reads, readers = self._reads(start, period, count)
        old, new = reads[:-1], reads[1:]
        distances = start + period * np.arange(count - 1)[:, None] + readers - old
        conditions = {
            _Link.SAME: (old == new) & ~np.isin(old, self._strided),
            _Link.MOVING: (new - old == period) & (old >= 0) & (distances <= _FARTHEST * period),
            _Link.ROW: (self._stacks[old] > 0) & (self._stacks[old] == self._stacks[new]),
            _Link.SCALAR: self._listing.is_scalar[old] & (old < 0) & (new < 0),
        }
        return np.select(list(conditions.values()), list(conditions), _Link.NONE)

    def _alike(self, start: int, stop: int, repeat: Repeat) -> Iterator[Stretch]:
        """Give the loops among some of a repeat's iterations, whose operands all have the same links."""
        listing, period = self._listing, repeat.period
        reads, readers = self._reads(start, period, 2)
        distances = start + readers - reads[0]
        is_moving = (reads[1] - reads[0] == period) & (reads[0] >= 0) & (distances <= _FARTHEST * period)
        # How far ahead each op of an iteration is read by the loop itself.
        reaches = np.zeros(period, np.int64)
        np.maximum.at(reaches, (reads[0][is_moving] - start) % period, distances[is_moving])

        cut = self._cheapest_cut(start, reaches)
        # What every iteration reads must come before the loop.
        late = max(int(reads[0][~is_moving].max(initial=0)) + 1 - start - cut, 0)
        start += cut + late + -late % period
        reaches = np.roll(reaches, -cut)
        count = (stop - start) // period
        if count < FEWEST_ITERATIONS - 3:
            return

        positions = np.arange(start, start + period * count).reshape(count, period)
        escapes = listing.last_readers[positions] - positions > reaches
        ops = listing.ops[start : start + period]
        iterations_back = (np.arange(period) + reaches) // period
        stacked = [
            slot
            for slot in np.flatnonzero(escapes.sum(axis=0) >= count - 2).tolist()
            if iterations_back.max() <= 1 and _is_stored_anyway(ops[slot], bool(reaches[slot]))
        ]
        escapes[:, stacked] = False
        is_closed = np.count_nonzero(escapes | listing.is_output[positions], axis=1) == 0
        carries = list(itertools.compress(ops, iterations_back))
        fewest = max(int(iterations_back.max()), 1)
        together = 1 if stacked else self._iterations_in_body(start, ops, carries, fewest, count)
        # A carry that is not updated in place may need a second buffer.
        doubled = sum(x.spec.shard_bytes for x in carries if not isinstance(x.op, Update))
        worthwhile = _VERY_MANY_OPS if doubled >= _MUCH_MEMORY else _MANY_OPS
        earlier = round((start - repeat.start) / period)
        for begin, last in true_runs(is_closed, 3 * together):
            # After an even number of steps, an array that alternates between two buffers is back in its own.
            first = begin + (earlier + begin) % 2 if together % 2 == 0 else begin
            stretch = Stretch(start + first * period, period * together, (last - first) // together, tuple(stacked))
            spared = (stretch.trips - 1) * stretch.period
            is_long = last - first >= FEWEST_ITERATIONS and spared >= _FEW_OPS
            if spared >= worthwhile or (is_long and self._is_large_stencil(ops, carries)):
                yield stretch

    def _cheapest_cut(self, start: int, reaches: Array) -> int:
        """Return the op of an iteration before which the fewest bytes have to be handed on."""
        period = len(reaches)
        changes = [0] * ((_FARTHEST + 1) * period + 1)
        for slot, reach in enumerate(reaches.tolist()):
            x = self._listing.ops[start + slot]
            weight = (x.nbytes + 1) * (1 if self._ends_kernel(x) else 2)
            changes[slot + 1] += weight
            changes[slot + reach + 1] -= weight
        handed_on = list(itertools.accumulate(changes))
        return min(range(period), key=lambda cut: sum(handed_on[cut::period]))

    def _ends_kernel(self, x: Value) -> bool:
        """Return whether a value would not have fused with its readers."""
        return isinstance(x.op, Update) or not x.op.is_fusible or self._is_read_shifted(x)

    def _iterations_in_body(self, start: int, ops: list[Value], carries: list[Value], fewest: int, count: int) -> int:
        """Return how many of `count` iterations the body takes together: a multiple of the `fewest` that it needs."""
        # With an even number, a carry that cannot be computed in place ends in the buffer in which it began.
        even = math.lcm(fewest, 2)
        if not all(map(self._ends_kernel, carries)):
            if self._is_large_stencil(ops, carries):
                return fewest
            wanted = _ELEMENTWISE_BODY_OPS if all(isinstance(x.op, Map) for x in ops) else _BODY_OPS
            return even * math.ceil(wanted / (even * len(ops))) if len(ops) < wanted else fewest
        if _work(ops) < _LIGHT and len(ops) < _BODY_OPS:
            row = self._row_length(start, ops, count)
            if row % fewest == 0 and 0 < row <= min(_LONGEST_ROW // len(ops), count // 4):
                return row
            together = min(math.ceil(_BODY_OPS / len(ops)), count // 4)
            return max(together - together % even, fewest)
        alternates = fewest == 1 and len(carries) == 1 and self._is_read_shifted(carries[0])
        return 2 if alternates and len(ops) < _BODY_OPS else fewest

    def _row_length(self, start: int, ops: list[Value], count: int) -> int:
        """Return after how many iterations an update's position jumps, as it does in nested loops, or else 0.

        In a body of one whole row, all the positions move together, so only one has to be worked out.
        """
        slot = next((slot for slot, x in enumerate(ops) if isinstance(x.op, Update)), None)
        if slot is None:
            return 0
        column = self._listing.ops[start + slot : start + count * len(ops) : len(ops)]
        corners = np.array([[entry[0] for entry in x.op.window] for x in column if isinstance(x.op, Update)])
        moves = np.diff(corners, axis=0)
        rows = np.diff(np.flatnonzero((moves != np.median(moves, axis=0)).any(axis=1)))
        return int(rows[0]) if len(rows) and (rows == rows[0]).all() else 0

    def _is_large_stencil(self, ops: list[Value], carries: list[Value]) -> bool:
        """Return whether a loop would gain by being blocked, which takes many iterations."""
        is_local = all(isinstance(x.op, Map | Update | Concat) or x.size < LEAST for x in ops)
        return is_local and exceeds_caches(x.spec for x in carries) and any(map(self._is_read_shifted, ops))

    def _is_read_shifted(self, x: Value) -> bool:
        return self._listing.slices[x] > 1


def _work(ops: list[Value]) -> int:
    """Return how many elements some ops give. An update's are those of its new part."""
    return sum(x.inputs[1].size if isinstance(x.op, Update) else x.size for x in ops)


def _is_stored_anyway(x: Value, is_read_in_loop: bool) -> bool:
    """Return whether a value that is read after its loop would have been kept until then, and not made then."""
    return is_read_in_loop or not isinstance(x.op, Map) or x.size < LEAST
