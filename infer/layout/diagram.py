"""Draws which ranks hold which block of a tensor, from its spec alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from nkern.infer.dtypes import Array, DType
from nkern.infer.layout.drawing import RULE, Markup, bytes_text, caption, element, figure, for_terminal, grid
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B

# The most rows or columns of blocks, and the characters that a terminal and a notebook have room for.
_MOST, _TERMINAL, _NOTEBOOK = 8, 80, 110
# The most ranks in a title, runs of ranks in a list, and copies of a pending block that are named.
_LISTED, _RUNS, _COPIES = 8, 4, 2
_REDUCTIONS = {"sum": "sum", "prod": "product", "max": "max", "min": "min"}


class Spec(Protocol):
    """What a drawing reads of a `TensorSpec`, which has the drawing as its `layout`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def placement(self) -> Placement: ...
    @property
    def sbp(self) -> tuple[SBP, ...]: ...
    @property
    def cuts(self) -> tuple[tuple[int, ...], ...]: ...
    @property
    def mirrored(self) -> bool: ...
    @property
    def pending(self) -> str | None: ...
    @property
    def shard_shape(self) -> tuple[int, ...]: ...
    @property
    def storage_dtype(self) -> DType: ...

    def splitters(self, axis: int) -> tuple[int, ...]: ...


class _Block(NamedTuple):
    """What some ranks hold. `share` is its part of the whole, down and across."""

    lines: list[str]
    number: int
    is_empty: bool
    share: tuple[float, float]


@dataclass(frozen=True, repr=False)
class Layout:
    """A tensor's blocks and their ranks. It prints as a drawing, in a terminal and in a notebook.

    `world_size` is that of the job, if there is one.
    """

    spec: Spec
    world_size: int | None = None

    def __repr__(self) -> str:
        blocks, widths = self._fitted(_TERMINAL)

        def rule(left: str, middle: str, right: str) -> str:
            return left + middle.join("─" * (width + 2) for width in widths) + right

        lines = [self._title()]
        for number, row in enumerate(blocks):
            lines.append(rule(*("├┼┤" if number else "┌┬┐")))
            for texts in itertools.zip_longest(*(x.lines if x else "…" for x in row), fillvalue=""):
                lines.append(f"│ {' │ '.join(map(str.ljust, texts, widths))} │")
        return for_terminal("\n".join([*lines, rule(*"└┴┘"), *self._notes()]))

    def _repr_html_(self) -> str:
        return figure(caption(self._title(), True), *self._elements())

    def _html_below(self, text: str) -> str:
        """Return a tensor's own text, and then the drawing."""
        return figure(element("div", "white-space:pre-wrap", text), *self._elements())

    def _title(self) -> str:
        text, placement = repr(self.spec), self.spec.placement
        if placement.size <= _LISTED:
            return text
        mesh = f"a {' x '.join(map(str, placement.shape))} mesh of " if placement.ndim > 1 else ""
        return f'{text.removesuffix(repr(placement))}{mesh}"{placement.device}" {_ranks_text(placement.ranks)}'

    def _elements(self) -> list[Markup]:
        rows = [[_cell(x) for x in row] for row in self._fitted(_NOTEBOOK)[0]]
        return [grid("border-collapse:separate;border-spacing:3px", rows), *map(caption, self._notes())]

    def _fitted(self, room: int) -> tuple[list[list[_Block | None]], list[int]]:
        """Return as many columns of blocks as fit, and the width of each."""
        for most in range(_MOST, 2, -1):
            rows = self._blocks(most)
            widths = [max(max(map(len, x.lines)) if x else 1 for x in column) for column in zip(*rows, strict=True)]
            if sum(widths) + 3 * len(widths) < room:
                break
        return rows, widths

    def _blocks(self, most_columns: int) -> list[list[_Block | None]]:
        """Return the blocks in rows, with None for those left out.

        The last split axis runs across, unless it is the only one and not the tensor's last. The others run down.
        """
        spec = self.spec
        split = [axis for axis, cuts in enumerate(spec.cuts) if len(cuts) > 2]
        across = split[-1:] if len(split) > 1 or split == [len(spec.shape) - 1] else []
        down = [axis for axis in split if axis not in across]
        height, width = (math.prod(len(spec.cuts[axis]) - 1 for axis in axes) for axes in (down, across))
        # By block, copy and addend.
        order = [m for axis in range(len(spec.shape)) for m in spec.splitters(axis)]
        copies = [m for m, entry in enumerate(spec.sbp) if entry is B]
        addends = [m for m, entry in enumerate(spec.sbp) if entry.pending]
        holders = spec.placement._mesh.transpose([*order, *copies, *addends])
        holders = holders.reshape(height * width, math.prod(spec.placement.shape[m] for m in copies), -1)

        def block(number: int) -> _Block:
            pieces = map(int, np.unravel_index(number, [len(cuts) - 1 for cuts in spec.cuts]))
            bounds = [cuts[piece : piece + 2] for cuts, piece in zip(spec.cuts, pieces, strict=True)]
            index = f"[{', '.join(f'{a}:{b}' for a, b in bounds)}]" if bounds else "[()]"
            parts = [(b - a) / max(extent, 1) for (a, b), extent in zip(bounds, spec.shape, strict=True)]
            share = math.prod(parts[axis] for axis in down), math.prod(parts[axis] for axis in across)
            is_empty = not all(parts)
            lines = [*self._holders(holders[number]), f"{index} empty" if is_empty else index]
            return _Block(lines, number, is_empty, share)

        return [
            [None if row is None or x is None else block(row * width + x) for x in _shown(width, most_columns)]
            for row in _shown(height, _MOST)
        ]

    def _holders(self, ranks: Array) -> list[str]:
        if ranks.shape[1] == 1:
            return [_ranks_text(ranks[:, 0])]
        lines = [f"{_REDUCTIONS[self.spec.pending or 'sum']} of {_ranks_text(each)}" for each in ranks[:_COPIES]]
        if len(ranks) > _COPIES:
            lines.append(f"{len(ranks) - _COPIES:,} more like these")
        return [lines[0], *(f"or {line}" for line in lines[1:])]

    def _notes(self) -> list[str]:
        spec, placement = self.spec, self.spec.placement
        least = tuple(min(b - a for a, b in itertools.pairwise(cuts)) for cuts in spec.cuts)
        sizes = [
            f"{shape}, {bytes_text(math.prod(shape) * spec.storage_dtype.itemsize)}"
            for shape in dict.fromkeys([least, spec.shard_shape])
        ]
        blocks = math.prod(len(cuts) - 1 for cuts in spec.cuts)
        empty = blocks - math.prod(len(set(cuts)) - 1 for cuts in spec.cuts)
        count = f"{blocks:,} blocks" if blocks > 1 else "1 block"
        if 0 < empty < blocks:
            count += f", {empty:,} of them empty"
        size = f"from {sizes[0]}, to {sizes[1]}" if len(sizes) > 1 else sizes[0]
        notes = [f"{count}. A shard is {size}."]
        if spec.mirrored:
            notes.append("Each rank has values of its own.")
        if any(entry.pending and extent > 1 for entry, extent in zip(spec.sbp, placement.shape, strict=True)):
            notes.append(f"The {_REDUCTIONS[spec.pending or 'sum']} is pending: each rank holds one of its terms.")
        outside = np.setdiff1d(range(self.world_size or 0), placement.ranks)
        if len(outside):
            notes.append(f"None of it is on {_ranks_text(outside)}.")
        elif max(placement.ranks) >= placement.size:
            notes.append(f"It is on {_ranks_text(placement.ranks)} only.")
        return notes


def _shown(count: int, most: int) -> list[int | None]:
    return [*range(count)] if count <= most else [*range(most - 2), None, count - 1]


def _ranks_text(ranks: Sequence[int] | Array) -> str:
    """Return text such as "rank 3", "ranks 0-2, 5" or "ranks 0, 64, …, 4032"."""
    listed = np.sort(ranks)
    gaps = np.diff(listed)
    ends = np.flatnonzero(gaps != 1)
    firsts, lasts = listed[np.append(0, ends + 1)], listed[np.append(ends, -1)]
    kept = list(range(len(firsts))) if len(firsts) <= _RUNS else [0, 1, -1]
    runs = [f"{firsts[at]}-{lasts[at]}" if lasts[at] > firsts[at] else f"{firsts[at]}" for at in kept]
    if len(firsts) > _RUNS:
        runs.insert(2, "…" if np.ptp(gaps) == 0 else f"… ({len(listed):,} in all)")
    return f"{'ranks' if len(listed) > 1 else 'rank'} {', '.join(runs)}"


def _cell(block: _Block | None) -> Markup:
    style = "text-align:center;vertical-align:middle;white-space:nowrap;max-width:none;padding:4px 10px"
    if block is None:
        return element("td", f"{style};border:none;opacity:.6", "…")
    # The golden angle keeps neighbours' hues apart.
    hue = round(210 + 137.5 * block.number) % 360
    paint = f"background:hsla({hue},70%,55%,.25);border:1px solid hsla({hue},60%,50%,.8)"
    paint = f"border:{RULE.replace('solid', 'dashed')};opacity:.7" if block.is_empty else paint
    down, across = block.share
    size = f"height:{round(down * 160) if down < 1 else 44}px;width:{round(across * 400) if across < 1 else 160}px"
    *holders, index = block.lines
    lines = [*(element("div", "font-weight:600", line) for line in holders), element("div", "", index)]
    return element("td", f"{style};{paint};{size};border-radius:4px", *lines)
