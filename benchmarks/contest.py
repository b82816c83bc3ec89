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
    return pytest.param(*values, marks=pytest.mark.tenfold)


def shown(value: Any) -> str | None:
    """Return a shape as a test's name has it."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else None


@dataclass
class Contest:
    """One test's contenders, of which the first is always ours. `record` takes the fields of a `Row`.

    If it `is_beside_release`, the released commit takes the place of the peers.
    """

    benchmark: Any
    name: str
    workers: dict[str, Worker]
    record: Callable[..., Row]
    limits: Callable[[], dict[str, Any]]
    is_quick: bool
    only_checks: bool
    is_beside_release: bool
    seconds: dict[str, list[float]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def run(
        self,
        case: Sequence[Any],
        contenders: Sequence[str],
        tolerance: float,
        rounds: int = 7,
        *,
        slow: Sequence[str] = (),
        ranks: int = 1,
        network: Any = None,
    ) -> None:
        """Check and time a case, which is a function in the manner of `cases` and its arguments.

        Args:
            tolerance: how far results may differ, as a share of their largest element.
            slow: more peers, which a quick run leaves out.
        """
        (function, *arguments), ours, timers, expected = case, contenders[0], {}, None
        if self.is_beside_release:
            contenders, slow = [ours, f"{ours} at {RELEASED}"], ()
        self.absent |= dict.fromkeys(slow if self.is_quick else (), "left out")
        self.require(ours)
        present = self.present(*contenders, *(peer for peer in slow if peer not in self.absent))
        for contender in present:
            if contender in self.workers and self.workers[contender].process.poll() is not None:
                self.workers.pop(contender).stop()
            if contender not in self.workers:
                self.workers[contender] = Worker(contender, ranks, network)
        built = {}
        for contender in present:
            try:
                name = contender.removesuffix(f" at {RELEASED}")
                worker = self.workers[contender]
                built[contender] = worker.ask("build", function.__module__, function.__name__, name, *arguments)
            except WorkerError as error:
                if contender == ours or self.only_checks:
                    raise
                warnings.warn(f"{error}. Run with -s to see why.", stacklevel=2)
                self.absent[contender] = "failed"
        for contender, forms in built.items():
            for number, samples in enumerate(forms):
                expected = expected or samples
                _check(samples, expected, tolerance, f"form {number} of {contender} differs from {ours}")
            if forms and not self.only_checks:
                timers[contender] = _best_timer(self.workers[contender], len(forms))
        self.race(timers, rounds)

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
        (ours, *peers), seconds = timers, self.seconds
        self._leave_if(self.is_beside_release and peers != [f"{ours} at {RELEASED}"], "it has no form for the release")
        seconds |= {contender: [] for contender in timers}

        def peers_first() -> None:
            if len(seconds[ours]) == 2 and peers:
                bar = HOPELESS * max(min(seconds[ours]), min(min(seconds[peer]) for peer in peers))
                peers[:] = [peer for peer in peers if min(seconds[peer]) < bar]
            for peer in peers:
                seconds[peer].append(timers[peer]())

        rounds = min(rounds, QUICK_ROUNDS) if self.is_quick else rounds
        self.benchmark.pedantic(lambda: seconds[ours].append(timers[ours]()), setup=peers_first, rounds=rounds)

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
        self, target: float | None, work: Work | None = None, *, beside: Sequence[str] = (), **fields: Any
    ) -> Row:
        """Record the race: beside the fastest of all peers, or of those named."""
        if self.is_beside_release:
            target, work, beside = WITHIN_NOISE, None, ()
        ours, fields = next(iter(self.seconds)), {"name": " ".join([self.name, *beside[:1]]), **fields}
        floor, bound = work.floor(self.limits()) if work else (None, "")
        seconds = {key: times for key, times in self.seconds.items() if key == ours or key in beside or not beside}
        absent = {peer: why for peer, why in self.absent.items() if peer in beside or not beside}
        return self.record(seconds=seconds, absent=absent, target=target, floor=floor, bound=bound, **fields)

    def figure(self, what: str, value: float, unit: str = "", at_most: float | None = None) -> None:
        self.record(name=f"{self.name} {what}", value=value, unit=unit, target=at_most)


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
