"""A kernel made ready for the runner, and the arithmetic of cutting one into tiles.

The thread count decides only how the result is cut into tiles. No sum crosses a tile, so it never changes a bit.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nkern.backends.buffer_map import Location
from nkern.backends.cpu.loader import Description
from nkern.backends.cpu.runner import HEADER
from nkern.backends.cutting import pieces_of
from nkern.infer.dtypes import Array
from nkern.infer.ir.launch_cost import BLOCKS, LEAST_WORK
from nkern.infer.ir.views import View, aligned


@dataclass(frozen=True)
class Launch:
    """A kernel ready for the runner. Its views share their leading, batch axes; the last two are its own.

    Attributes:
        block: the rows and columns that the code covers in each batch item.
        tile: the rows and columns that it covers in one call.
        grain: the tiles that a thread claims at once.
        extra: its parameters after the strides.
        scratch: the bytes that each thread needs.
        callee: other code that it calls. Its parameters then begin with that address and `extra`.
        tables: the arrays whose addresses are among its parameters.
    """

    description: Description
    views: Sequence[View]
    block: tuple[int, int]
    tile: tuple[int, int]
    extra: tuple[int, ...] = ()
    scratch: int = 0
    grain: int = 1
    callee: Description | None = None
    tables: tuple[Array, ...] = ()

    @property
    def descriptions(self) -> list[Description]:
        return [self.description, self.callee] if self.callee else [self.description]

    @property
    def tiles(self) -> int:
        """The number of calls in all."""
        return batch_of(self.views) * math.prod(map(pieces_of, self.block, self.tile))

    def grained(self, claims: int) -> "Launch":
        """Let a thread claim several tiles at once where they are many and small."""
        return replace(self, grain=self.tiles if claims == 1 else max(self.tiles // (claims * BLOCKS), 1))

    def record(self, codes: Sequence[int], locate: Callable[[View], Location]) -> list[int]:
        """Return the runner's record, given each description's address and what locates a view."""
        batch = self.views[-1].shape[:-2]
        body = list(batch)
        for view in self.views:
            body += *locate(view), *view.strides[:-2]
        strides = [stride for view in self.views for stride in view.strides[-2:]]
        if self.callee:
            body += codes[1], *self.extra, *strides
        else:
            body += *strides, *self.extra
        return self.headed(codes[0], body)

    def headed(self, code: int, body: Sequence[int]) -> list[int]:
        """Return a record, given the address of its code and what follows its header."""
        batch_axes = len(self.views[-1].shape[:-2])
        header = [code, len(self.views), batch_axes, *self.block, *self.tile, self.tiles, self.grain]
        return [len(HEADER) + len(body), *header, *body]


def batch_of(views: Sequence[View]) -> int:
    """Return the items over the axes before the last two."""
    return math.prod(views[-1].shape[:-2])


def claims_of(work: int, threads: int) -> int:
    """Return how many shares some work is worth."""
    most = threads * BLOCKS if threads > 1 else 1
    claims = min(work // LEAST_WORK, most)
    if claims > threads:
        # Each thread gets as many as the others.
        return claims - claims % threads
    return max(claims, 1)


def laid_out(*sizes: int) -> list[int]:
    """Lay blocks end to end in scratch memory. Return where each after the first begins, and the total."""
    return list(itertools.accumulate(map(aligned, sizes)))


def pitch_of(elements: int, size: int) -> int:
    """Return the bytes for a scratch row: room for a last whole vector, and no power of two to alias in cache."""
    return aligned(elements * size) + 64
