"""Draws the ratios: one headline chart of every case, and bars for each group."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from results import GROUPS, Results, Row, mean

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


def headline(groups: dict[str, list[float]], title: str) -> Figure:
    figure, axes = _axes([GROUPS[name].title for name in groups], [x for xs in groups.values() for x in xs], 0.33)
    notes = []
    for at, ratios in enumerate(groups.values()):
        spread = np.linspace(-1, 1, len(ratios)) * min(0.02 * (len(ratios) - 1), 0.28)
        axes.scatter(ratios, at + spread, 22, _colours(ratios), alpha=0.75, linewidths=0, zorder=3)
        axes.plot([mean(ratios)] * 2, [at - 0.36, at + 0.36], color=INK, linewidth=2.2)
        notes.append(f"{mean(ratios):.2f}x, behind in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)}")
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(notes)), notes)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    marks = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in (BEHIND, AHEAD)]
    marks.append(Line2D([], [], color=INK, marker="|", linestyle="", markersize=12, markeredgewidth=2.2))
    labels = ["A case where a peer is faster", "A case where nkern is fastest", "Geometric mean"]
    figure.legend(marks, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title, parse_math=False)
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


def draw(results: Results, folder: Path) -> dict[Any, str]:
    """Save the charts. Return their files' names, by vector unit for a headline and by that and group for the rest."""
    names: dict[Any, str] = {}
    headlines: dict[str, dict[str, list[float]]] = {}

    def save(key: Any, figure: Figure, *words: str) -> None:
        names[key] = "-".join(filter(None, words)) + ".png"
        figure.savefig(folder / names[key], dpi=130)

    for (vector, group), rows in results.groups().items():
        if raced := [row for row in rows if row.ratio]:
            save((vector, group), bars(raced, GROUPS[group].title), group, vector)
            if GROUPS[group].headline:
                headlines.setdefault(vector, {})[group] = [row.ratio or 0 for row in raced]
    hosts = " and ".join(dict.fromkeys(run["host"] for run in results.runs.values()))
    for vector, groups in headlines.items():
        title = f"nkern beside the fastest peer in each case\n{hosts}" + f", {vector.upper()} forced" * bool(vector)
        save(vector, headline(groups, title), "headline", vector)
    return names
