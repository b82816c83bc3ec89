"""Times nkern and its peers in alternate rounds, so that a noisy host slows both, and prints the ratios."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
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

_rows: list[str] = []


class Worker:
    """A contender's process."""

    def __init__(self, contender: str) -> None:
        launcher = ["mpiexec", "-n", contender.split()[-2]] if contender.endswith("ranks") else []
        command = [*launcher, sys.executable, str(HERE / "worker.py"), contender]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, command: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(command), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise RuntimeError("the worker ended")


class Contest:
    """Runs one case for nkern and its peers."""

    def __init__(self, benchmark: Any, name: str, workers: dict[str, Worker]) -> None:
        self.benchmark, self.name, self.workers = benchmark, name, workers

    def run(
        self, case: Sequence[Any], ours: str, peers: Sequence[str], target: float, tolerance: float, rounds: int
    ) -> None:
        """Check that every contender gives the same result, then time them."""
        for peer in peers:
            self.require(peer.split()[0].replace("OpenBLAS", "numpy"))
        timers, results = {}, []
        for contender in (ours, *peers):
            if contender not in self.workers:
                self.workers[contender] = Worker(contender)
            worker = self.workers[contender]
            results.append(worker.ask(case))
            np.testing.assert_allclose(results[0], results[-1], rtol=0, atol=tolerance)
            worker.ask(1)
            repeats = max(int(ROUND / worker.ask(1)), 1)
            timers[contender] = lambda worker=worker, repeats=repeats: worker.ask(repeats)
        self.compare(timers, target, rounds)

    def require(self, module: str) -> None:
        if importlib.util.find_spec(module) is None:
            _rows.append(f"{self.name:44} missing peer: {module}")
            pytest.skip(f"{module} is not installed")

    def compare(self, timers: dict[str, Any], target: float, rounds: int) -> None:
        """Each timer gives the seconds for one call; the first is nkern's. The ratio is the median over rounds."""
        ours, *peers = timers
        times: dict[str, list[float]] = {contender: [] for contender in timers}

        def peers_first() -> None:
            for peer in peers:
                time.sleep(SETTLE)
                times[peer].append(timers[peer]())
            time.sleep(SETTLE)

        self.benchmark.pedantic(lambda: times[ours].append(timers[ours]()), setup=peers_first, rounds=rounds)
        medians = {contender: statistics.median(seconds) for contender, seconds in times.items()}
        best = min(peers, key=medians.__getitem__)
        ratio = statistics.median(theirs / mine for mine, theirs in zip(times[ours], times[best], strict=True))
        self.benchmark.extra_info.update(seconds_per_call=times, fastest_peer=best, ratio=ratio, target=target)
        timings = f"{medians[ours] * 1e3:10.3f} {medians[best] * 1e3:10.3f}  {best:13}"
        _rows.append(f"{self.name:44} {timings} {ratio:6.2f} {target:6.2f}  {'met' if ratio >= target else 'MISSED'}")

    def note(self, text: str) -> None:
        _rows.append(f"{self.name:44} {text}")


@pytest.fixture(scope="module")
def workers() -> Iterator[dict[str, Worker]]:
    started: dict[str, Worker] = {}
    yield started
    for worker in started.values():
        worker.process.communicate("null\n")


@pytest.fixture
def contest(benchmark: Any, request: pytest.FixtureRequest, workers: dict[str, Worker]) -> Contest:
    return Contest(benchmark, request.node.name.removeprefix("test_"), workers)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    probe = "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0].get('architecture'))"
    kernel = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.strip()
    terminalreporter.section(f"nkern beside the fastest peer, on {os.cpu_count()} cores; OpenBLAS kernel: {kernel}")
    header = f"{'case':44} {'nkern ms':>10} {'peer ms':>10}  {'peer':13} {'ratio':>6} {'target':>6}"
    for row in (header, *_rows):
        terminalreporter.write_line(row)
