"""The suite's options, and the run that is saved after each case and reported at the end."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

sys.path.insert(0, str(HERE := Path(__file__).parent))
import report
import results
from contest import Contest
from workers import Worker, arrange

PACKAGES = ["numpy", "numba", "numexpr", "torch", "jax", "transformers", "mpich"]
BLAS_KERNEL = "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0].get('architecture'))"


def _output(*command: Any) -> str:
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, cwd=HERE).stdout.strip()
    return ""


def _described(is_quick: bool) -> dict[str, Any]:
    versions, cpu = [f"Python {platform.python_version()}"], Path("/proc/cpuinfo").read_text()
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    model = [*re.findall(r"model name\s*: (.*)", cpu), platform.machine()][0]
    return {
        "host": f"{len(os.sched_getaffinity(0))} cores of {model}",
        "commit": _output("git", "describe", "--always", "--dirty"),
        "mode": "quick" if is_quick else "",
        "forced": os.environ.get("NKERN_VECTOR", ""),
        "OpenBLAS kernel": _output(sys.executable, "-c", BLAS_KERNEL),
        "versions": ", ".join(versions),
    }


class Run:
    """This session's results."""

    def __init__(self, options: Any) -> None:
        self.options, self.key = options, time.strftime("run-%Y%m%d-%H%M%S")
        self.path = options.results / f"{self.key}.json"
        try:
            self.before = options.compare and results.load(options.compare)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(str(error)) from None
        self.results = results.Results({self.key: _described(options.quick)})

    def limits(self) -> dict[str, Any]:
        described = self.results.runs[self.key]
        if "limits" not in described:
            described["limits"] = json.loads(subprocess.check_output([sys.executable, HERE / "limits.py"]))
        return described["limits"]

    def record(self, item: Any, **fields: Any) -> results.Row:
        group = "tenfold" if item.get_closest_marker("tenfold") else item.get_closest_marker("group").args[0]
        defaults = {"group": group, "name": item.name.removeprefix("test_"), "run": self.key}
        row = results.Row(**defaults | fields, vector=os.environ.get("NKERN_VECTOR", ""))
        self.results.rows.append(row)
        self.results.save(self.path)
        return row


RUN = pytest.StashKey[Run]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nkern's benchmarks").addoption
    add("--quick", action="store_true", help="run a few cases of each kind, for a few rounds")
    add("--tenfold", action="store_true", help="run the cases of ten times the usual size, in place of the others")
    add("--avx2", action="store_true", help="hold nkern and its peers to AVX2")
    add("--released", action="store_true", help="time nkern beside its released commit, in place of the peers")
    add("--check", action="store_true", help="check results and fill the compilers' caches, but time nothing")
    add("--compare", type=Path, help="a saved run, with whose ratios these are compared")
    add("--results", type=Path, default=report.FOLDER, help="the folder for the saved run and its report")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "group(name): its place in the report")
    config.addinivalue_line("markers", "quick: is part of the quick run")
    config.addinivalue_line("markers", "tenfold: runs only with --tenfold")
    arrange(config.option.avx2)
    config.stash[RUN] = Run(config.option)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def is_wanted(item: pytest.Item) -> bool:
        marks = {mark.name for mark in item.iter_markers()}
        return "tenfold" in marks if config.option.tenfold else "tenfold" not in marks

    kept = [item for item in items if is_wanted(item)]
    if config.option.quick and not config.option.tenfold:
        kept = [item for item in kept if item.get_closest_marker("quick")]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Any:
    """A case that is skipped or fails stays in the table, with the reason."""
    outcome = yield
    if call.excinfo and call.when != "teardown" and not item.config.option.check:
        item.config.stash[RUN].record(item, problem=str(call.excinfo.value) if outcome.skipped else "failed")
    return outcome


@pytest.fixture(scope="module")
def workers() -> Iterator[dict[str, Worker]]:
    started: dict[str, Worker] = {}
    yield started
    for worker in started.values():
        worker.stop()


@pytest.fixture
def contest(benchmark: Any, request: pytest.FixtureRequest, workers: dict[str, Worker]) -> Contest:
    run, item = request.config.stash[RUN], request.node
    return Contest(
        benchmark,
        item.name.removeprefix("test_"),
        workers,
        lambda **fields: run.record(item, **fields),
        run.limits,
        run.options.quick,
        run.options.check,
        run.options.released,
    )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (run := config.stash[RUN]).results.rows:
        path = report.write(run.results, run.before, run.path.parent)
        terminalreporter.section("nkern beside its peers")
        terminalreporter.write_line(path.read_text("utf-8"))
        terminalreporter.write_line(f"That is {path}, from {run.path}.")
