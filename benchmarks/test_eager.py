"""Eager ops on large arrays, on one rank beside NumPy. Choose some by name, as in `-k "eager and argmax"`."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
import eager_cases

ROUND, ROUNDS = 0.05, 5


@pytest.mark.parametrize("name", eager_cases.EXPRESSIONS)
def test_eager(contest, workers, name):
    for contender in ("nkern", "NumPy"):
        # A case that fails ends its worker, and should not take the rest of the table with it.
        if contender in workers and workers[contender].process.poll() is not None:
            workers.pop(contender).stop()
        contest.hire(contender, [])
    timers = contest.timers(["eager", name], ["nkern", "NumPy"], eager_cases.tolerance(name), ROUND)
    # OpenBLAS's threads spin for longer than ours.
    medians, ratios = contest.race(timers, ROUNDS, 0.15 if name.startswith(("linalg", "einsum")) else 0.02)
    contest.report(medians["nkern"], medians["NumPy"], "NumPy", ratios["NumPy"], 1 / 1.1)
