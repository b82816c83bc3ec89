"""Runs one case: checks each contender's result, times them in alternate rounds, and records the rows."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
from limits import Work
from results import Row
from workers import RELEASED, Worker, WorkerError, is_missing

# The seconds of a contender's turn, and of a trial that picks its best form.
TURN, TRIAL = 0.04, 0.008
# A peer that is this many times slower than both nkern and the best peer sits out after two rounds.
HOPELESS = 4
QUICK_ROUNDS = 3
# The least ratio that a noisy host gives two contenders of one speed.
WITHIN_NOISE = 1 / 1.1
# A heap takes several calls to stop growing, and its fresh pages are slow. A turn in which it grows by so many bytes is
# taken again, until such turns have cost a contender so many seconds.
GROWTH, PATIENCE = 2**20, 6


def quick(*values: Any) -> Any:
    """Return a test's parameters, marked as part of the quick run."""
    return pytest.param(*values, marks=pytest.mark.quick)


def tenfold(*values: Any) -> Any:
    """Return a test's parameters, marked as ten times the usual size."""
    return pytest.param(*values, marks=[pytest.mark.tenfold, pytest.mark.memory(16)])


def long(*values: Any) -> Any:
    """Return a test's parameters, marked as too slow for the usual run."""
    return pytest.param(*values, marks=pytest.mark.long)


def shown(value: Any) -> str | None:
    """Return a shape as a test's name has it."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else None


@dataclass
class Contest:
    """One test's contenders, of which the first is always ours. `record` takes the fields of a `Row`.

    If it `is_beside_release`, the released commit takes the place of the peers. nkern must then be level with it,
    unless the test `has_target_for_release` of its own.
    """

    benchmark: Any
    name: str
    workers: dict[str, Worker]
    record: Callable[..., Row]
    is_quick: bool
    only_checks: bool
    is_beside_release: bool
    has_target_for_release: bool
    ours: list[str] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    _built: list[Worker] = field(default_factory=list)

    def run(
        self,
        case: Sequence[Any],
        contenders: Sequence[str],
        tolerance: float,
        rounds: int = 5,
        *,
        also: Sequence[str] = (),
        slow: Sequence[str] = (),
        ranks: int = 1,
        network: Any = None,
    ) -> None:
        """Check and time a case, which is a function in the manner of `cases` and its arguments.

        Args:
            tolerance: how far results may differ, as a share of their largest element.
            also: more ways to run nkern, each judged apart from the first. A quick run leaves them out.
            slow: more peers, which a quick run leaves out.
        """
        first, *peers = contenders
        self.ours = [first] if self.is_quick else [first, *also]
        if self.is_beside_release:
            peers, slow = [f"{ours} at {RELEASED}" for ours in self.ours], ()
        self.absent |= dict.fromkeys(slow if self.is_quick else (), "left out")
        self.require(first)
        present = self.present(*self.ours, *peers, *slow)
        for contender in present:
            if contender in self.workers and self.workers[contender].process.poll() is not None:
                self.workers.pop(contender).stop()
            if contender not in self.workers:
                self.workers[contender] = Worker(contender, ranks, network)
        timers, expected = {}, None
        for contender, forms in self._build(case, present).items():
            for number, samples in enumerate(forms):
                expected = expected or samples
                _check(samples, expected, tolerance, f"form {number} of {contender} differs from {first}")
            if forms and not self.only_checks:
                timers[contender] = _best_timer(self.workers[contender], len(forms))
        self.race(timers, rounds)

    def _build(self, case: Sequence[Any], contenders: Sequence[str]) -> dict[str, Any]:
        """Return samples of each form's result. Nothing is timed yet, so the contenders compile side by side."""
        function, *arguments = case
        for contender in contenders:
            name = contender.removesuffix(f" at {RELEASED}")
            self.workers[contender].tell(["build", function.__module__, function.__name__, name, *arguments])
        built, failures = {}, {}
        for contender in contenders:
            try:
                built[contender] = self.workers[contender].answer()
                self._built.append(self.workers[contender])
            except WorkerError as error:
                failures[contender] = error
        for contender, failure in failures.items():
            if contender in self.ours or self.only_checks:
                raise failure
            warnings.warn(f"{failure}. Run with -s to see why.", stacklevel=3)
            self.absent[contender] = "failed"
        return built

    def free_memory(self) -> None:
        """Make the contenders drop the case, so that the next one has all the memory."""
        running = [worker for worker in self._built if worker.process.poll() is None]
        for worker in running:
            worker.tell(["drop"])
        for worker in running:
            worker.answer()

    def present(self, *contenders: str) -> list[str]:
        """Return those that are installed. The table shows the others as missing."""
        self.absent |= {contender: "missing" for contender in contenders if is_missing(contender)}
        return [contender for contender in contenders if contender not in self.absent]

    def require(self, contender: str) -> None:
        if is_missing(contender):
            pytest.skip(f"missing: {contender}")

    def race(self, timers: dict[str, Callable[[], float]], rounds: int) -> None:
        """Let contenders take turns, so that a noisy host slows them all. Each timer gives the seconds of a call."""
        self._leave_if(self.only_checks, "not timed")
        first, seconds = next(iter(timers)), self.seconds
        self.ours = self.ours or [first]
        peers = [contender for contender in timers if contender not in self.ours]
        released = [f"{ours} at {RELEASED}" for ours in self.ours]
        self._leave_if(self.is_beside_release and peers != released, "it has no form for the release")
        seconds |= {contender: [] for contender in timers}

        def others_first() -> None:
            if len(seconds[first]) == 2 and peers:
                best_peer = min(min(seconds[peer]) for peer in peers)
                bar = HOPELESS * max(best_peer, *(min(seconds[ours]) for ours in self.ours))
                peers[:] = [peer for peer in peers if min(seconds[peer]) < bar]
            for contender in (*peers, *self.ours[1:]):
                seconds[contender].append(timers[contender]())

        rounds = min(rounds, QUICK_ROUNDS) if self.is_quick else rounds
        self.benchmark.pedantic(lambda: seconds[first].append(timers[first]()), setup=others_first, rounds=rounds)

    def once(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return a measurement that is not a race."""
        self._leave_if(self.only_checks, "not timed")
        self._leave_if(self.is_beside_release, "it is not a race")
        return self.benchmark.pedantic(function, arguments, options)

    def _leave_if(self, condition: bool, reason: str) -> None:
        if condition:
            self.benchmark.pedantic(int)
            pytest.skip(reason)

    def judge(
        self,
        target: float | None,
        work: Work | None = None,
        *,
        ours: str = "",
        beside: Sequence[str] = (),
        **fields: Any,
    ) -> Row:
        """Record the race of `ours`, by default the first: beside the fastest of all peers, or of those named."""
        ours = ours or self.ours[0]
        name = " ".join([self.name, *beside[:1]])
        if self.is_beside_release:
            name, work, beside = self.name, None, [f"{ours} at {RELEASED}"]
            target = target if self.has_target_for_release else WITHIN_NOISE
        peers = beside or [peer for peer in (*self.seconds, *self.absent) if peer not in self.ours]
        seconds = {name: _rounded(self.seconds[name]) for name in (ours, *peers) if name in self.seconds}
        absent = {peer: self.absent[peer] for peer in peers if peer in self.absent}
        return self.record(seconds=seconds, absent=absent, target=target, work=work, **{"name": name, **fields})

    def figure(self, what: str, value: float, unit: str = "", at_most: float | None = None) -> None:
        self.record(name=f"{self.name} {what}", value=value, unit=unit, target=at_most)


def _rounded(seconds: Sequence[float]) -> list[float]:
    return [float(f"{each:.4g}") for each in seconds]


def _check(found: Sequence[Any], expected: Sequence[Any], tolerance: float, message: str) -> None:
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, 0, tolerance * np.max(np.abs(b)), equal_nan=False, err_msg=message)


def _best_timer(worker: Worker, forms: int) -> Callable[[], float]:
    """Return what times a turn of a contender's fastest form."""
    latest, patience = [math.inf] * forms, float(PATIENCE)

    def timed(form: int, length: float) -> float:
        """A turn that proves much too short, as the first may, only tells how many calls to make."""
        nonlocal patience
        while True:
            repeats = max(round(length / latest[form]), 1)
            latest[form], growth = worker.ask("time", form, repeats)
            if growth > GROWTH and (patience := patience - repeats * latest[form]) > 0:
                continue
            if repeats * latest[form] > length / 3:
                return latest[form]

    best = 0
    if forms > 1:
        trials = [[timed(form, TRIAL) for form in range(forms)] for _ in range(3)]
        best = int(np.argmin(np.min(trials, axis=0)))
    return lambda: timed(best, TURN)
