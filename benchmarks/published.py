"""Finds cases in the saved runs that the docs show, and names their peers as a reader knows them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from results import Results, Row, mean

# The modes of the runs that the docs show, and where each is saved.
USUAL, PROGRAMS = "", "programs"
PATHS = {
    USUAL: Path(__file__).with_name("published.json"),
    PROGRAMS: Path(__file__).with_name("published_programs.json"),
}
# A contender's library, by the start of its name. One that ran in several forms counts by its fastest.
LIBRARIES = {
    "torch.compile": "torch.compile",
    "torch foreach": "PyTorch foreach",
    "torch fused": "PyTorch fused",
    "torch": "PyTorch",
    "DDP": "PyTorch DDP",
    "FSDP2": "PyTorch FSDP2",
    "DTensor": "PyTorch DTensor",
    "JAX": "JAX",
    "Numba": "mpi4py with Numba",
    "MPICH": "MPICH",
    "Open MPI": "Open MPI",
}
MPIS = ["MPICH", "Open MPI"]
# The one reason for which a peer may be absent, and the one group whose cases may be.
TOO_LARGE, OPTIONAL_GROUP = "needs too much memory", "gpu"


def library(contender: str) -> str:
    return next((name for start, name in LIBRARIES.items() if contender.startswith(start)), contender)


def ratios(row: Row) -> dict[str, float]:
    """Return a case's ratio to each library, the fastest first."""
    found: dict[str, float] = {}
    for peer, ratio in row.ratios.items():
        found.setdefault(library(peer), ratio)
    return found


def mean_ratios(rows: Iterable[Row]) -> dict[str, float]:
    """Return the geometric mean beside each library that ran every one of these cases, the fastest first."""
    cases = [ratios(row) for row in rows]
    everywhere = [name for name in cases[0] if all(name in case for case in cases)]
    means = {name: mean(case[name] for case in cases) or 0 for name in everywhere}
    return dict(sorted(means.items(), key=lambda item: item[1]))


def faults(results: Results) -> list[str]:
    """Return the reasons why these results are not one whole run of `make bench`."""
    if len(results.runs) != 1:
        return [f"it joins {len(results.runs)} runs"]
    (run,), found = results.runs.values(), []
    if "limits at the end" not in run:
        found.append("it did not finish")
    if run["mode"] not in PATHS or run["forced"]:
        found.append(f"it is not the usual run, but: {run['forced'] or run['mode']}")
    if not run["commit"] or run["commit"].endswith("-dirty"):
        found.append("its code was not that of a commit")
    for row in results.rows:
        if row.problem and row.group != OPTIONAL_GROUP:
            found.append(f"{row.name} did not run: {row.problem}")
        found += [f"{row.name} lacks {peer}: {why}" for peer, why in row.absent.items() if why != TOO_LARGE]
    return found


class Published:
    """One whole run. Indexing it by a case's name gives that case's row."""

    def __init__(self, results: Results) -> None:
        self.run: dict[str, Any] = next(iter(results.runs.values()))
        self.mode: str = self.run["mode"]
        self._rows = {row.name: row for row in results.rows if not row.problem}

    def __getitem__(self, name: str) -> Row:
        if name not in self._rows:
            raise ValueError(f"the run has no case {name}")
        return self._rows[name]

    def get(self, name: str) -> Row | None:
        return self._rows.get(name)

    def group(self, name: str) -> list[Row]:
        rows = [row for row in self._rows.values() if row.group == name]
        if not rows:
            raise ValueError(f"the run has no case in the group {name}")
        return rows

    def figure(self, name: str) -> float:
        value = self[name].value
        assert value is not None, f"{name} is a race"
        return value

    def cases(self, test: str) -> dict[tuple[str, ...], Row]:
        """Return the rows of a test, by its parameters."""
        matches = ((re.fullmatch(rf"{test}\[(.*)\]", name), row) for name, row in self._rows.items())
        return {tuple(match[1].split("-")): row for match, row in matches if match}
