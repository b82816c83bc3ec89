"""Times nkern and its peers in alternate rounds, so that a noisy host slows both, and prints the ratios."""

import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest

HERE = Path(__file__).parent
# Long enough for an idle thread pool to stop spinning.
SETTLE = 0.15
ROUND = 0.15

# Where these are set they hold OpenBLAS to an older, slower kernel.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

# Each gives the seconds for one call.
Timers = dict[str, Callable[[], float]]

_rows: list[str] = []


class Worker:
    """A contender's process or MPI job. Its ranks sleep on pipes between commands, and so disturb nobody."""

    def __init__(self, contender: str, launcher: Sequence[str] = (), python: str = sys.executable) -> None:
        self._folder = tempfile.TemporaryDirectory()
        paths = [Path(self._folder.name, str(rank)) for rank in range(int(launcher[-1]) if launcher else 1)]
        for path in paths:
            os.mkfifo(path)
        self._pipes = [os.open(path, os.O_RDWR) for path in paths]
        command = [*launcher, python, str(HERE / "worker.py"), self._folder.name]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        self.tell(contender)

    def tell(self, command: Any) -> None:
        for pipe in self._pipes:
            os.write(pipe, f"{json.dumps(command)}\n".encode())

    def ask(self, command: Any) -> Any:
        assert self.process.stdout
        self.tell(command)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise RuntimeError("the worker ended")

    def stop(self) -> None:
        self.tell(None)
        self.process.communicate()
        for pipe in self._pipes:
            os.close(pipe)
        self._folder.cleanup()


class Contest:
    """Runs one case for nkern and its peers."""

    def __init__(self, benchmark: Any, name: str, workers: dict[str, Worker]) -> None:
        self.benchmark, self.name, self.workers = benchmark, name, workers

    def run(
        self, case: Sequence[Any], ours: str, peers: Sequence[str], target: float, tolerance: float, rounds: int
    ) -> float:
        """Time a case beside its fastest peer, and return our seconds."""
        for peer in peers:
            self.require(re.split("[ .]", peer)[0].replace("OpenBLAS", "numpy").lower())
        for contender in (ours, *peers):
            self.hire(contender, ["mpiexec", "-n", contender.split()[-2]] if contender.endswith("ranks") else [])
        return self.compare(self.timers(case, [ours, *peers], tolerance, ROUND), target, rounds)

    def hire(self, contender: str, launcher: Sequence[str], python: str = sys.executable) -> None:
        if contender not in self.workers:
            self.workers[contender] = Worker(contender, launcher, python)

    def timers(self, case: Sequence[Any], contenders: Sequence[str], tolerance: float, seconds: float) -> Timers:
        """Check that every contender gives the same result. Return timers that each run for about `seconds`."""
        timers, results = {}, []
        for contender in contenders:
            worker = self.workers[contender]
            results.append(worker.ask(case))
            np.testing.assert_allclose(results[0], results[-1], rtol=0, atol=tolerance)
            repeats = max(int(seconds / worker.ask(1)), 1)
            repeats = max(int(seconds / worker.ask(repeats)), 1)
            timers[contender] = lambda worker=worker, repeats=repeats: worker.ask(repeats)
        return timers

    def require(self, module: str) -> None:
        if importlib.util.find_spec(module) is None:
            self.skip(f"missing peer: {module}")

    def skip(self, reason: str) -> None:
        self.note(reason)
        pytest.skip(reason)

    def race(self, timers: Timers, rounds: int, settle: float = SETTLE) -> tuple[dict[str, float], dict[str, float]]:
        """Return each contender's median seconds, and each peer's median ratio to the first, which is nkern."""
        ours, *peers = timers
        times: dict[str, list[float]] = {contender: [] for contender in timers}

        def peers_first() -> None:
            for peer in peers:
                time.sleep(settle)
                times[peer].append(timers[peer]())
            time.sleep(settle)

        self.benchmark.pedantic(lambda: times[ours].append(timers[ours]()), setup=peers_first, rounds=rounds)
        ratios = {peer: statistics.median(np.divide(times[peer], times[ours])) for peer in peers}
        self.benchmark.extra_info.update(seconds_per_call=times, ratios=ratios)
        return {contender: statistics.median(seconds) for contender, seconds in times.items()}, ratios

    def compare(self, timers: Timers, target: float, rounds: int) -> float:
        """Report nkern beside the fastest peer."""
        medians, ratios = self.race(timers, rounds)
        best = min(ratios, key=medians.__getitem__)
        self.benchmark.extra_info.update(fastest_peer=best, target=target)
        self.report(next(iter(medians.values())), medians[best], best, ratios[best], target)
        return next(iter(medians.values()))

    def report(self, ours: float, theirs: float, peer: str, ratio: float, target: float | None) -> None:
        verdict = "" if target is None else f"{target:6.2f}  {'met' if ratio >= target else 'MISSED'}"
        self.note(f"{ours * 1e3:10.4f} {theirs * 1e3:10.4f}  {peer:13} {ratio:6.2f} {verdict}")

    def note(self, text: str) -> None:
        _rows.append(f"{self.name:44} {text}")


@pytest.fixture(scope="module")
def workers() -> Iterator[dict[str, Worker]]:
    started: dict[str, Worker] = {}
    yield started
    for worker in started.values():
        worker.stop()


@pytest.fixture
def contest(benchmark: Any, request: pytest.FixtureRequest, workers: dict[str, Worker]) -> Contest:
    return Contest(benchmark, request.node.name.removeprefix("test_"), workers)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    probe = "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0].get('architecture'))"
    kernel = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.strip()
    terminalreporter.section(f"nkern beside its peers, on {os.cpu_count()} cores; OpenBLAS kernel: {kernel}")
    header = f"{'case':44} {'nkern ms':>10} {'peer ms':>10}  {'peer':13} {'ratio':>6} {'target':>6}"
    for row in (header, *_rows):
        terminalreporter.write_line(row)
