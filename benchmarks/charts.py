"""Draws ratios as bars: the README's chart, and one for each group of the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from formatting import times
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from results import Row

AHEAD, BEHIND, INK, FAINT = "#1f6fb5", "#d1491f", "#222222", "#e4e4e4"


def _axes(labels: Sequence[str], ratios: Sequence[float], pitch: float) -> tuple[Figure, Any]:
    """The scale is logarithmic, so that half as fast lies as far from level as twice as fast."""
    figure = Figure(figsize=(9, 1.5 + pitch * len(labels)), layout="constrained")
    axes = figure.subplots()
    low, high = min(*ratios, 0.5) / 1.15, max(*ratios, 2) * 1.15
    ticks = [power for power in range(-20, 21) if low <= 2.0**power <= high]
    axes.set_xscale("log")
    axes.set_xticks([2.0**power for power in ticks], [f"{2**p}x" if p >= 0 else f"1/{2**-p}" for p in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlim=(low, high), ylim=(len(labels) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel("The fastest peer's time over nkern's")
    axes.axvspan(low, 1, color=BEHIND, alpha=0.06, linewidth=0)
    axes.axvline(1, color=INK, linewidth=1)
    axes.grid(axis="x", color=FAINT)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure, axes


def _colours(ratios: Sequence[float]) -> list[str]:
    return [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]


def headline(figures: Mapping[str, Mapping[str, float]], host: str) -> Figure:
    """Draw a bar for each peer in each kind of work, with an empty line between two kinds."""
    labels: list[str] = []
    places, ratios, middles = [], [], []
    for found in figures.values():
        middles.append(len(labels) + (len(found) - 1) / 2)
        places += range(len(labels), len(labels) + len(found))
        ratios += found.values()
        labels += [*found, ""]
    figure, axes = _axes(labels[:-1], [*ratios, 1.3 * max(ratios)], 0.2)
    drawn = axes.barh(places, np.subtract(ratios, 1), 0.75, 1, color=_colours(ratios))
    axes.bar_label(drawn, [times(ratio) for ratio in ratios], padding=3, fontsize=9)
    kinds = axes.secondary_yaxis(-0.3)
    kinds.set_yticks(middles, list(figures), fontweight="bold")
    kinds.tick_params(length=0)
    kinds.spines[:].set_visible(False)
    axes.set_xlabel("nkern's speed over the peer's. Left of 1x, the peer is faster")
    figure.suptitle(f"nkern beside each peer, on {host}", parse_math=False)
    return figure


def bars(rows: Sequence[Row], title: str) -> Figure:
    ratios, targets = [row.ratio or 0 for row in rows], [row.target or np.nan for row in rows]
    labels = [f"{row.name}, beside {next(iter(row.ratios))}" for row in rows]
    figure, axes = _axes(labels, [*ratios, *(row.target or 1 for row in rows)], 0.17)
    axes.barh(range(len(rows)), np.subtract(ratios, 1), 0.7, 1, color=_colours(ratios))
    axes.scatter(targets, range(len(rows)), 60, INK, marker="|", zorder=3)
    axes.tick_params(axis="y", labelsize=7)
    figure.suptitle(f"{title}. A stroke marks each target")
    return figure
