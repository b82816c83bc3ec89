"""The rows of a saved run, their verdicts, and the merging and comparing of runs."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

FORMAT = "nkern-bench/1"
NEAR_THE_LIMIT = 0.85
# The kinds of pass over memory whose bandwidth is measured.
ACCESSES = ("read", "copy", "update")
MET, AT_THE_LIMIT, MISSED = "met", "met at the limit", "missed"


@dataclass(frozen=True)
class Group:
    """A kind of work. `mean` is the target for its geometric mean."""

    title: str
    mean: float | None = None


GROUPS = {
    "rows": Group("Row and column kernels", mean=2),
    "products": Group("Matmul in float32 and float64"),
    "thin": Group("Matmul of 1 to 16 rows"),
    "epilogues": Group("Matmul with bias and GELU"),
    "bfloat16": Group("Matmul in bfloat16"),
    "attention": Group("Causal attention"),
    "step": Group("GPT-2 124M training step"),
    "forward": Group("GPT-2 and Llama, forward"),
    "decoding": Group("GPT-2 and Llama, decoding"),
    "split": Group("Small ops on a split tensor"),
    "calls": Group("Small kernel and jit calls"),
    "compile": Group("Cold compile of the step"),
    "start": Group("From launch to the first result"),
    "scientific": Group("Scientific steps"),
    "eager": Group("Eager ops on large arrays"),
    "eager programs": Group("Whole-array programs, eager, beside NumPy", mean=1),
    "split programs": Group("Whole-array programs, eager on 2 ranks, beside NumPy"),
    "eager loops": Group("Loops over rows or elements, eager, beside NumPy"),
    "jit programs": Group("Programs under jit, beside NumPy", mean=4),
    "jit beside compilers": Group("Whole-array programs under jit, beside the better of Numba and JAX", mean=1.5),
    "first calls": Group("The first call of a long loop"),
    "stencil loops": Group("Several steps in each sweep, beside one"),
    "training": Group("Gradients and updates"),
    "collectives": Group("Collectives on one host"),
    "hosts": Group("Collectives between hosts"),
    "gpu": Group("On a GPU"),
    "all_reduce": Group("all_reduce beside MPICH, at all sizes", mean=2),
    "named": Group("Targets beside one named peer"),
    "scaling": Group("Two threads or ranks beside one"),
    "plans": Group("nkern's choices beside its other plans"),
    "checks": Group("The cost of the checks, beside the released commit"),
    "loops": Group("Starting, planning and loops"),
    "import": Group("Importing, beside NumPy"),
    "tenfold": Group("At ten times the size"),
    "memory": Group("Memory"),
    "planning": Group("Planning and compiling"),
    "model": Group("The cost model"),
}


def verdict(ratio: float, target: float, share: float | None) -> str:
    """Judge a ratio. A target that would take nkern past the host's limit is met by coming near that limit."""
    if ratio >= target:
        return MET
    return AT_THE_LIMIT if share is not None and share >= NEAR_THE_LIMIT and share * target / ratio > 1 else MISSED


@dataclass(frozen=True)
class Row:
    """A race, which has `seconds`; a plain figure, which has a `value`; or a case that has only a `problem`.

    Attributes:
        run: the key of its run's description.
        vector: the vector unit that was forced, if any.
        seconds: each contender's time for a call, round by round. The first contender is ours.
        absent: why each other peer did not run.
        target: the least ratio to the fastest peer, or the most that `value` may be.
        floor, bound: the seconds that the host's limit allows, and which limit that is.
        least_share: a target for the share of that limit.
    """

    group: str
    name: str
    run: str = ""
    vector: str = ""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    target: float | None = None
    floor: float | None = None
    bound: str = ""
    least_share: float | None = None
    value: float | None = None
    unit: str = ""
    problem: str = ""

    def stored(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {name: value for name, value in asdict(self).items() if value not in (None, "", {})}

    @property
    def key(self) -> tuple[str, str, str]:
        return self.vector, self.group, self.name

    @property
    def ours(self) -> float:
        return statistics.median(next(iter(self.seconds.values())))

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's median ratio over the rounds that it ran, the fastest peer first."""
        ours, *peers = self.seconds or [""]
        pairs = {peer: zip(self.seconds[peer], self.seconds[ours], strict=False) for peer in peers}
        ratios = {peer: statistics.median(a / b for a, b in rounds) for peer, rounds in pairs.items()}
        return dict(sorted(ratios.items(), key=lambda item: item[1]))

    @property
    def ratio(self) -> float | None:
        return min(self.ratios.values(), default=None)

    @property
    def share(self) -> float | None:
        """The share of the limit. A peer that passes the measured limit shows that the true one is at least its own."""
        return None if self.floor is None else min([self.floor / self.ours, *self.ratios.values()])

    @property
    def verdict(self) -> str:
        """It is empty if there is no target, or no peer to judge by."""
        if self.target is not None and self.value is not None:
            return MET if self.value <= self.target else MISSED
        return "" if self.target is None or self.ratio is None else verdict(self.ratio, self.target, self.share)

    @property
    def share_verdict(self) -> str:
        if self.least_share is None or self.share is None:
            return ""
        return MET if self.share >= self.least_share else MISSED


@dataclass(frozen=True)
class Results:
    """Rows, and a description of each run that they came from: its host, versions and limits."""

    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """An interruption leaves the file as it was."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        rows = ",\n".join(json.dumps(row.stored()) for row in self.rows)
        partial.write_text(f'{{"format": "{FORMAT}", "runs": {json.dumps(self.runs)}, "rows": [\n{rows}\n]}}\n')
        partial.replace(path)

    def groups(self) -> dict[tuple[str, str], list[Row]]:
        """Return the rows of each forced vector unit and group, in the report's order."""
        found: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(self.rows, key=lambda row: (row.vector, list(GROUPS).index(row.group))):
            found.setdefault((row.vector, row.group), []).append(row)
        return found


def load(path: Path) -> Results:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}")
        rows = [Row(**row) for row in stored["rows"]]
        if unknown := {row.group for row in rows} - GROUPS.keys():
            raise ValueError(f"it has the unknown groups {sorted(unknown)}")
        return Results(stored["runs"], rows)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a run in the format {FORMAT}: {error}. Give one from `make bench`.") from None


def merged(parts: Sequence[Results]) -> Results:
    """Join runs. A later one's row replaces an earlier one's of the same case."""
    rows = list({row.key: row for part in parts for row in part.rows}.values())
    used = {row.run for row in rows}
    return Results({key: run for part in parts for key, run in part.runs.items() if key in used}, rows)


def changes(now: Results, before: Results) -> dict[tuple[str, str, str], float]:
    """Return how many times better each case's ratio is now, beside the peers that both runs have."""
    found, earlier = {}, {row.key: row for row in before.rows}
    for row in now.rows:
        old = earlier.get(row.key, replace(row, seconds={}))
        if peers := row.ratios.keys() & old.ratios.keys():
            found[row.key] = min(row.ratios[peer] for peer in peers) / min(old.ratios[peer] for peer in peers)
    return found


def mean(values: Iterable[float | None]) -> float | None:
    """Return the geometric mean of those that are known."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known else None
