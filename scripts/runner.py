"""Runs commands side by side until a deadline, and writes down how each ended as soon as it does. It needs Linux."""

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "FAILED", "TIMED OUT", "NOT RUN"
# The seconds that an interrupted job has to say what went wrong. They are taken from its own time.
GRACE = 5.0
# The log keeps so many characters from each end of a job's output.
_KEPT = 100_000
# Every process of a job inherits this variable, even one that leaves the job's session, as MPI's ranks do.
_TAG = "NKERN_CHECK_JOB"


@dataclass
class Job:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def machine(folder: Path, is_alone: bool) -> Iterator[None]:
    """Use the machine beside the other processes that name a folder, or wait to have it alone."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


class Runner:
    """Appends a line for each job to summary.txt, and its output to log.txt.

    Attributes:
        outcomes: how each job ended, by its name.
        statuses: the exit status of each that ended by itself.
    """

    def __init__(self, folder: Path, grace: float = GRACE) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.outcomes: dict[str, str] = {}
        self.statuses: dict[str, int] = {}
        self._summary, self._log = folder / "summary.txt", folder / "log.txt"
        self._grace, self._lock, self._stopping = grace, threading.RLock(), threading.Event()

    def say(self, line: str) -> None:
        """Print a line, and add it to the summary."""
        with self._lock, self._summary.open("a", encoding="utf-8") as file:
            print(line, file=file)
            print(line, flush=True)

    def stop(self) -> None:
        """End the running jobs as if their time were up, and start no more."""
        self._stopping.set()

    def run(self, jobs: Sequence[Job], deadline: float, workers: int = 1) -> None:
        """Start jobs in order, so many at a time. All have ended by `deadline`, on the clock of `time.monotonic`."""
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda job: self._run(job, deadline - self._grace), jobs))

    def record(self, name: str, outcome: str, seconds: float, output: str) -> None:
        """Write down how a job ended."""
        last_line = output.strip().rpartition("\n")[2].strip("= ")
        if len(output) > 2 * _KEPT:
            output = f"{output[:_KEPT]}\n[...]\n{output[-_KEPT:]}"
        with self._lock, self._log.open("a", encoding="utf-8") as file:
            print(f"##### {name}: {outcome}\n{output}", file=file)
            self.outcomes[name] = outcome
            self.say(f"{outcome:9} {seconds:4.0f} s  {name}: {last_line[:160]}")

    def _is_over(self, limit: float) -> bool:
        return time.monotonic() >= limit or self._stopping.is_set()

    def _run(self, job: Job, limit: float) -> None:
        if self._is_over(limit):
            self.record(job.name, NOT_RUN, 0, "there was no time")
            return
        start, tag = time.monotonic(), uuid.uuid4().hex
        # A pipe would keep this waiting for as long as any stray process held it open.
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
            try:
                process = subprocess.Popen(
                    job.command,
                    env={**os.environ, **job.environment, _TAG: tag},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                self.record(job.name, NOT_RUN, 0, str(error))
                return
            outcome = self._wait(job, process, limit)
            _kill(process, tag)
            output.seek(0)
            self.record(job.name, outcome, time.monotonic() - start, output.read())

    def _wait(self, job: Job, process: subprocess.Popen[bytes], limit: float) -> str:
        while process.poll() is None and not self._is_over(limit):
            time.sleep(0.05)
        if process.returncode is not None:
            self.statuses[job.name] = process.returncode
            return FAILED if process.returncode else PASSED
        # On an interrupt, pytest prints the failures that it has so far.
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self._grace * 0.8)
        return TIMED_OUT


def _kill(process: subprocess.Popen[bytes], tag: str) -> None:
    """End whatever is left of a job. This waits for nothing, since a process can be stuck in the GPU's driver."""
    process.kill()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_TAG}={tag}".encode() in (path / "environ").read_bytes():
                os.kill(int(path.name), signal.SIGKILL)
