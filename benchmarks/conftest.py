"""The suite's options, the choice of its cases, and the report at the end."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

sys.path.insert(0, str(Path(__file__).parent))
import report
import results
from contest import Contest
from recording import Run
from resident import GIB, host_memory
from workers import Worker, arrange

RUN = pytest.StashKey[Run]()
BEFORE = pytest.StashKey[results.Results | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nkern's benchmarks").addoption
    add("--quick", action="store_true", help="run a few cases of each kind, for a few rounds")
    add("--long", action="store_true", help="add the cases that are too slow for the usual run")
    add("--tenfold", action="store_true", help="run the cases of ten times the usual size, in place of the others")
    add("--programs", action="store_true", help="run the NumPy programs, in place of the other cases")
    add("--tiny", action="store_true", help="give those programs the sizes that tests use, to try the suite")
    add("--avx2", action="store_true", help="hold nkern and its peers to AVX2")
    add("--released", action="store_true", help="time nkern beside its released commit, in place of the peers")
    add("--check", action="store_true", help="check results and fill the compilers' caches, but time nothing")
    add("--compare", type=Path, help="a saved run, with whose ratios these are compared")
    add("--results", type=Path, default=report.FOLDER, help="the folder for the saved run and its report")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "group(name): its place in the report")
    config.addinivalue_line("markers", "quick: is part of the quick run")
    config.addinivalue_line("markers", "tenfold: runs only with --tenfold")
    config.addinivalue_line("markers", "programs: runs only with --programs")
    config.addinivalue_line("markers", "released: runs only with --released")
    config.addinivalue_line("markers", "memory(gibibytes): is skipped if the host has less than that free")
    arrange(config.option.avx2)
    try:
        config.stash[BEFORE] = config.option.compare and results.load(config.option.compare)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


def _is_wanted(item: pytest.Item, options: Any) -> bool:
    marks = {mark.name for mark in item.iter_markers()}
    for suite in ("tenfold", "programs"):
        if getattr(options, suite) or suite in marks:
            return getattr(options, suite) and suite in marks
    if any(name in marks and not getattr(options, name) for name in ("long", "released")):
        return False
    return "quick" in marks or not options.quick


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, config.option)])
    items[:] = [item for item in items if _is_wanted(item, config.option)]


def _mode(config: pytest.Config) -> str:
    """Return how this run differs from the whole, usual one."""
    modes = [name for name in ("quick", "long", "tenfold", "programs", "tiny", "released") if config.getoption(name)]
    is_whole_folder = [Path(path).resolve() for path in config.args] == [Path(__file__).parent.resolve()]
    if config.option.keyword or config.option.markexpr or config.option.deselect or not is_whole_folder:
        modes.append("some cases")
    return ", ".join(modes)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Any:
    """A run that is interrupted keeps its rows, and is not marked as finished."""
    config = session.config
    if config.option.check or config.option.collectonly or not session.items:
        return (yield)
    config.stash[RUN] = Run(config.option.results, _mode(config))
    outcome = yield
    config.stash[RUN].finish()
    return outcome


def _record(item: pytest.Item, **fields: Any) -> results.Row:
    group = "tenfold" if item.get_closest_marker("tenfold") else item.get_closest_marker("group").args[0]
    return item.config.stash[RUN].record(**{"group": group, "name": item.name.removeprefix("test_"), **fields})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Any:
    """A case that is skipped or fails stays in the table, with the reason."""
    outcome = yield
    if call.excinfo and call.when != "teardown" and RUN in item.config.stash:
        _record(item, problem=str(call.excinfo.value) if outcome.skipped else "failed")
    return outcome


@pytest.fixture(autouse=True)
def enough_memory(request: pytest.FixtureRequest) -> None:
    needed = max((mark.args[0] for mark in request.node.iter_markers("memory")), default=0)
    if host_memory("MemAvailable") < needed * GIB:
        pytest.skip(f"needs {needed} GiB of free memory")


@pytest.fixture(scope="module")
def workers() -> Iterator[dict[str, Worker]]:
    started: dict[str, Worker] = {}
    yield started
    for worker in started.values():
        worker.stop()


@pytest.fixture
def contest(benchmark: Any, request: pytest.FixtureRequest, workers: dict[str, Worker]) -> Iterator[Contest]:
    options, item = request.config.option, request.node
    contest = Contest(
        benchmark,
        item.name.removeprefix("test_"),
        workers,
        lambda **fields: _record(item, **fields),
        options.quick,
        options.check,
        options.released,
        has_target_for_release=bool(item.get_closest_marker("released")),
    )
    yield contest
    contest.free_memory()


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if RUN in config.stash and (run := config.stash[RUN]).results.rows:
        path = report.write(run.results, config.stash[BEFORE], run.path.parent)
        terminalreporter.section("nkern beside its peers")
        terminalreporter.write_line(report.summary(run.results, config.stash[BEFORE]))
        terminalreporter.write_line(f"\nEvery case is in {path}, and the run is saved as {run.path}.")
