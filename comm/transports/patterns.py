"""What a transfer does to the bytes of each member's source and target arrays, whatever carries it.

Members are named by their group rank, which is their position in the group.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nkern.infer.dtypes import Array, DType

Cuts = tuple[int, ...]


class Block(NamedTuple):
    """Some bytes of an array, in runs that start `pitch` apart."""

    offset: int
    nbytes: int
    run: int
    pitch: int

    @property
    def is_flat(self) -> bool:
        """Whether it is one run."""
        return self.run >= self.nbytes

    def within(self, raw: Array) -> Array:
        """Return its view of an array of bytes."""
        if self.is_flat:
            return raw[self.offset : self.offset + self.nbytes]
        return np.ndarray((self.nbytes // self.run, self.run), np.uint8, raw, self.offset, (self.pitch, 1))


def span(start: int, stop: int) -> Block:
    """Return the block of a range of bytes."""
    return Block(start, stop - start, max(stop - start, 1), 0)


def spans(cuts: Cuts) -> list[Block]:
    """Return the block between each two cuts."""
    return list(itertools.starmap(span, itertools.pairwise(cuts)))


def cuts_of(sizes: Iterable[int]) -> Cuts:
    """Return the bounds of consecutive pieces."""
    return (0, *itertools.accumulate(sizes))


def even_cuts(count: int, parts: int, unit: int) -> Cuts:
    """Cut `count` units of `unit` bytes as `np.array_split` does."""
    least, longer_parts = divmod(count, parts)
    return cuts_of([(least + 1) * unit] * longer_parts + [least * unit] * (parts - longer_parts))


def bytes_of(array: Array) -> Array:
    """Return the bytes of a contiguous array."""
    return np.asarray(array).reshape(-1).view(np.uint8)


class Exchange(NamedTuple):
    """Blocks go from this member's source to some members, and come from some members to its target.

    There is at most one block each way for each member. Of those to and from itself, at least one is flat.

    Attributes:
        scale: the size of a typical block, on which all the members agree.
        is_plain: whether every member's blocks are flat, and its source is apart from its target or left unchanged.
    """

    sends: Sequence[tuple[int, Block]]
    receives: Sequence[tuple[int, Block]]
    scale: int
    is_plain: bool = False

    def as_exchange(self, group_rank: int, size: int) -> "Exchange":
        """Return itself."""
        return self


class Gather(NamedTuple):
    """Every member's source goes to its own part of every target."""

    cuts: Cuts

    @property
    def nbytes(self) -> int:
        """The size of a target."""
        return self.cuts[-1]

    def as_exchange(self, group_rank: int, size: int) -> Exchange:
        """Return the same thing as blocks."""
        parts = spans(self.cuts)
        mine = span(0, parts[group_rank].nbytes)
        sends = [(peer, mine) for peer in range(size)]
        return Exchange(sends, list(enumerate(parts)), max(part.nbytes for part in parts), True)


class Broadcast(NamedTuple):
    """The root's source goes to every target. Until the members have agreed, only the root knows which it is."""

    nbytes: int
    root: int | None

    def as_exchange(self, group_rank: int, size: int) -> Exchange:
        """Return the same thing as blocks."""
        assert self.root is not None
        whole = span(0, self.nbytes)
        sends = [(peer, whole) for peer in range(size)] if group_rank == self.root else []
        return Exchange(sends, [(self.root, whole)], self.nbytes, True)


class Reduce(NamedTuple):
    """The sources are merged by a scalar op, then divided. Each target gets all of that, or its own part of `cuts`."""

    op: str
    dtype: DType
    divisor: int
    nbytes: int
    cuts: Cuts | None = None

    def parts(self, size: int) -> Cuts:
        """Return which part each member merges."""
        return self.cuts or even_cuts(self.nbytes // self.dtype.itemsize, size, self.dtype.itemsize)


Pattern = Exchange | Gather | Broadcast | Reduce
