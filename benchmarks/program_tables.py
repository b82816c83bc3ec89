"""The figures of docs/performance.md that come from `make bench PROGRAMS=1`, in the manner of `page_tables`."""

from collections.abc import Callable, Sequence

import page_tables
from formatting import duration, table, times
from published import Published
from results import GROUPS, MET, Row, mean

BLOCKS: dict[str, Callable[[Published], str]] = {"programs_host": page_tables.host}
SUMMARISED = ["eager programs", "split programs", "eager loops", "jit programs", "jit beside compilers"]


def block(function: Callable[[Published], str]) -> Callable[[Published], str]:
    BLOCKS[function.__name__] = function
    return function


def _beside(row: Row | None, peer: str) -> str:
    return times(row.ratios[peer]) if row and peer in row.ratios else ""


def _reached(rows: Sequence[Row]) -> str:
    """Say how many of a group's cases reach their target."""
    if rows[0].target is None:
        return ""
    return f"{sum(row.verdict == MET for row in rows)} of {len(rows)} reach {rows[0].target:g}"


@block
def programs_summary(run: Published) -> str:
    lines = []
    for group in SUMMARISED:
        rows = run.group(group)
        ratios = [row.ratio or 0 for row in rows]
        spread = [times(ratio) for ratio in (mean(ratios) or 0, min(ratios), max(ratios))]
        lines.append([GROUPS[group].title, *spread, _reached(rows)])
    return table(["Work", "Geometric mean", "Least", "Most", "Target"], lines)


@block
def programs(run: Published) -> str:
    lines = []
    for (name,), eager in (run.cases("eager_program") | run.cases("eager_loop")).items():
        split, jitted = run.get(f"{eager.name} on 2 ranks"), run.get(f"jit_program[{name}]")
        compilers = run.get(f"jit_program[{name}] compilers")
        beside_numpy = [_beside(row, "NumPy") for row in (eager, split, jitted)]
        beside_compilers = [_beside(compilers, peer) for peer in ("Numba", "JAX")]
        lines.append([f"`{name}`", duration(eager.ours * eager.ratios["NumPy"]), *beside_numpy, *beside_compilers])
    header = ["Program", "NumPy's time", "Eager", "Eager, 2 ranks", "`jit`", "`jit` beside Numba", "`jit` beside JAX"]
    return table(header, lines)


@block
def first_calls(run: Published) -> str:
    caches = ["empty", "warm"]
    stencil = [duration(run.figure(f"first_stencil_call[{cache}] time")) for cache in caches]
    lines = [["3,000 stencil steps, in a Python loop", *stencil]]
    for suffix, loop in [("", "a Python loop"), (" scan", "`nk.scan`")]:
        rows = [run[f"first_lstm_gradient[{cache}]{suffix}"] for cache in caches]
        cells = [f"{duration(row.ours)}, JAX {_beside(row, 'JAX')}" for row in rows]
        lines.append([f"An LSTM's gradient over 512 steps, in {loop}", *cells])
    return table(["First call", "Empty kernel cache", "Warm kernel cache"], lines)


@block
def stencil_loops(run: Published) -> str:
    lines = []
    for (ranks,), row in run.cases("heat_steps").items():
        (ratio,) = row.ratios.values()
        lines.append([f"On {ranks}", duration(row.ours), duration(row.ours * ratio), times(ratio)])
    return table(["96 steps of heat", "In one loop", "A sweep for each step", "Gain"], lines)
