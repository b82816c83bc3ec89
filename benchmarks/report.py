"""Writes the table and charts of saved runs: `python benchmarks/report.py A.json B.json --compare OLD.json`."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))
import charts
from formatting import duration, table
from results import ACCESSES, AT_THE_LIMIT, GROUPS, MET, MISSED, Results, Row, changes, load, mean, merged, verdict

FOLDER = Path(__file__).parent / "results"
KEY = (
    "A ratio is a peer's time over nkern's, so more than 1 is ahead, and a case is judged beside its fastest peer. "
    '"Met at the limit" means that the target would pass the host\'s measured limit, and nkern reaches 85% of that.'
)


def _shown(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, form)


def _judged(text: str) -> str:
    return f"**{text}**" if text == MISSED else text


def _title(vector: str, group: str) -> str:
    return GROUPS[group].title + (f", {vector.upper()} forced" if vector else "")


def summary(results: Results, before: Results | None) -> str:
    """Return a line for each group."""
    lines, change = [], changes(results, before or Results())
    for (vector, group), rows in results.groups().items():
        raced, counts = [row for row in rows if row.ratio], Counter(row.verdict for row in rows)
        ratio, others = mean(row.ratio for row in raced), []
        if ratio and (target := GROUPS[group].mean):
            share = mean(row.share for row in raced) if all(row.share for row in raced) else None
            others.append(f"a mean of {target:g}: {_judged(verdict(ratio, target, share))}")
        if held := [row for row in rows if row.share_verdict]:
            shares, met = [row.share or 0 for row in held], sum(row.share_verdict == MET for row in held)
            others.append(
                f"{held[0].least_share:.0%} of memory bandwidth: {met} of {len(held)}, "
                f"from {min(shares):.0%} to {max(shares):.0%}"
            )
        absent = Counter(f"{peer} {why}" for row in rows for peer, why in row.absent.items())
        absent.update(row.problem for row in rows if row.problem)
        lines.append(
            [
                _title(vector, group),
                str(len(rows)),
                _shown(ratio),
                _shown(min((row.ratio or 0 for row in raced), default=None)),
                *(str(counts[kind] or "") for kind in (MET, AT_THE_LIMIT, MISSED)),
                "; ".join(others),
                _shown(mean(change.get(row.key) for row in rows)),
                "; ".join(f"{text} ({count})" for text, count in absent.items()),
            ]
        )
    header = ["Work", "Cases", "Geometric mean", "Least", "Met", "Met at the limit", "Missed", "Other targets"]
    return table([*header, "Now over before", "Not run"], lines)


def _cases(rows: Sequence[Row], change: dict[Any, float]) -> Iterator[str]:
    races, figures = [], []
    for row in rows:
        if row.value is not None:
            figures.append([row.name, f"{row.value:.4g} {row.unit}", _shown(row.target, ".4g"), _judged(row.verdict)])
        elif row.seconds:
            fastest, *others = row.ratios or [""]
            rest = [f"{peer} {row.ratios[peer]:.2f}" for peer in others]
            rest += [f"{peer} {why}" for peer, why in row.absent.items()]
            races.append(
                [
                    *(row.name, duration(row.ours), fastest, _shown(row.ratio), _shown(row.target, ".3g")),
                    _judged(row.verdict),
                    f"{row.share:.0%} of {row.bound}" if row.share else "",
                    f"{row.least_share:.0%}: {_judged(row.share_verdict)}" if row.share_verdict else "",
                    _shown(change.get(row.key)),
                    ", ".join(rest),
                ]
            )
    if races:
        header = ["Case", "nkern", "Fastest peer", "Ratio", "Target", "Verdict", "Share of the limit", "Its target"]
        yield table([*header, "Now over before", "Other peers"], races)
    if figures:
        yield table(["Case", "Figure", "At most", "Verdict"], figures)
    for problem in dict.fromkeys(row.problem for row in rows if row.problem):
        yield f"Not run ({problem}): {', '.join(f'`{row.name}`' for row in rows if row.problem == problem)}."


def limits_table(run: dict[str, Any]) -> str:
    """Return the limits that a run measured, at its start and if it finished at its end."""
    lines = []
    for when, key in [("At the start", "limits"), ("At the end", "limits at the end")]:
        if limits := run.get(key):
            peaks = [f"{rate / 1e9:.0f}" for rate in limits["operations"].values()]
            levels = [" / ".join(f"{level[kind] / 1e9:.0f}" for kind in ACCESSES) for level in limits["levels"]]
            lines.append([when, *peaks, *levels])
    peaks = [f"{dtype}, GFLOP/s" for dtype in run["limits"]["operations"]]
    return table(["Limits", *peaks, *(f"{level['name']}, GB/s" for level in run["limits"]["levels"])], lines)


def _runs(results: Results) -> Iterator[str]:
    for key, run in results.runs.items():
        facts = "; ".join(f"{name}: {value}" for name, value in run.items() if value and not name.startswith("limits"))
        yield f"**{key}.** {facts}."
        if "limits" in run:
            yield limits_table(run)
            yield "The three bandwidths are of reading, copying and updating in place, in bytes read and written."


def write(results: Results, before: Results | None, folder: Path) -> Path:
    """Write `report.md` and its charts, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    parts, change = ["# nkern beside its peers", KEY, summary(results, before)], changes(results, before or Results())
    for (vector, group), rows in results.groups().items():
        title = _title(vector, group)
        parts += [f"## {title}", *_cases(rows, change)]
        if raced := [row for row in rows if row.ratio]:
            picture = f"{group}-{vector}.png" if vector else f"{group}.png"
            charts.bars(raced, title).savefig(folder / picture, dpi=130)
            parts.append(f"![{title}]({picture})")
    (path := folder / "report.md").write_text("\n\n".join([*parts, "## Runs", *_runs(results)]) + "\n", "utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge saved runs, and write their table and charts.")
    parser.add_argument("runs", nargs="+", type=Path, help="a later file's cases replace an earlier one's")
    parser.add_argument("--compare", type=Path, help="a saved run, with whose ratios these are compared")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder for the report and report.json")
    options = parser.parse_args()
    try:
        results, before = merged(list(map(load, options.runs))), options.compare and load(options.compare)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results.save(options.out / "report.json")
    print(summary(results, before), write(results, before, options.out), sep="\n\n")


if __name__ == "__main__":
    main()
