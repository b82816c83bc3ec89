"""A kernel made ready for the runner, and the arithmetic of cutting one into tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nkern.backends.cpu import tiles
from nkern.backends.cpu.loader import Description
from nkern.backends.cpu.runner import HEADER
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
    """

    description: Description
    views: Sequence[View]
    block: tuple[int, int]
    tile: tuple[int, int]
    extra: tuple[int, ...] = ()
    scratch: int = 0
    grain: int = 1
    callee: Description | None = None

    @property
    def descriptions(self) -> list[Description]:
        """Its own code's, and any callee's."""
        return [self.description, self.callee] if self.callee else [self.description]

    @property
    def tiles(self) -> int:
        """The number of calls in all."""
        return batch_of(self.views) * math.prod(map(pieces_of, self.block, self.tile))

    def record(self, codes: Sequence[int], place: Callable[[View], tuple[int, int, int]]) -> list[int]:
        """Return the runner's record, given each description's address and each view's `PLACE`."""
        batch = self.views[-1].shape[:-2]
        table = [number for view in self.views for number in (*place(view), *view.strides[:-2])]
        strides = [stride for view in self.views for stride in view.strides[-2:]]
        body = [*batch, *table, *([codes[1], *self.extra, *strides] if self.callee else [*strides, *self.extra])]
        header = [codes[0], len(self.views), len(batch), *self.block, *self.tile, self.tiles, self.grain]
        return [len(HEADER) + len(body), *header, *body]


def pieces_of(extent: int, step: int) -> int:
    """Return how many steps cover an extent."""
    return -(-extent // step)


def rounded(extent: int, unit: int) -> int:
    """Round up to a multiple."""
    return pieces_of(extent, unit) * unit


def step_of(extent: int, pieces: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `extent` into at most `pieces`."""
    return rounded(pieces_of(extent, pieces), unit)


def batch_of(views: Sequence[View]) -> int:
    """Return the items over the axes before the last two."""
    return math.prod(views[-1].shape[:-2])


def claims_of(work: int, threads: int) -> int:
    """Return how many shares some work is worth."""
    claims = min(work // LEAST_WORK, threads * BLOCKS if threads > 1 else 1)
    return claims - claims % threads if claims > threads else max(claims, 1)


def ordered(view: View, axes: Sequence[int]) -> View:
    """Permute a view, and give it at least two axes."""
    padding = max(2 - len(axes), 0)
    shape, strides = (tuple(values[axis] for axis in axes) for values in (view.shape, view.strides))
    return replace(view, shape=(1,) * padding + shape, strides=(0,) * padding + strides)


def swapped(view: View) -> View:
    """Transpose the last two axes."""
    count = len(view.shape)
    return ordered(view, [*range(count - 2), count - 1, count - 2])


def operand_of(view: View) -> tiles.Operand:
    """Return what the code may assume of a matrix."""
    unit = [stride == view.dtype.itemsize for stride in view.strides[-2:]]
    if unit[1] and (view.shape[-1] > 1 or not unit[0]):
        return tiles.Operand(view.dtype, tiles.BY_ROWS)
    return tiles.Operand(view.dtype, tiles.BY_COLUMNS if unit[0] else tiles.STRIDED)


def laid_out(*sizes: int) -> list[int]:
    """Lay blocks end to end in scratch memory. Return where each after the first begins, and the total."""
    return [sum(map(aligned, sizes[: count + 1])) for count in range(len(sizes))]


def pitch_of(elements: int, size: int) -> int:
    """Return the bytes for a scratch row: room for a last whole vector, and no power of two to alias in cache."""
    return aligned(elements * size) + 64


def grained(launch: Launch, claims: int) -> Launch:
    """Let a thread claim several tiles at once where they are many and small."""
    return replace(launch, grain=launch.tiles if claims == 1 else max(launch.tiles // (claims * BLOCKS), 1))
