"""A step of each scientific example, beside NumPy, JAX, and mpi4py with Numba. Each has all the cores."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
import limits
import scientific_cases

# Each array takes 128 to 256 MB.
SIZES = {"kmeans": 2_000_000, "conjugate_gradients": 4000, "heat": 5000}
JAX = {"kmeans": ["JAX", "JAX product"], "conjugate_gradients": ["JAX", "JAX pad"], "heat": ["JAX", "JAX pad"]}
BY_HAND = "Numba on 2 ranks"


@pytest.mark.parametrize("ours", ["nkern", "nkern on 2 ranks"], ids=["1 rank", "2 ranks"])
@pytest.mark.parametrize("name", SIZES)
def test_step(contest, name, ours):
    contest.require("jax")
    contenders = [ours, "NumPy", *JAX[name], *[BY_HAND] * ours.endswith("ranks")]
    for contender in contenders:
        contest.hire(contender, ["mpiexec", "-n", "2"] if contender.endswith("ranks") else [])
    medians, ratios = contest.race(contest.timers([name, SIZES[name]], contenders, 1e-9, 0.2), 7)

    rate, limit = scientific_cases.least_bytes(name, SIZES[name]) / medians[ours], limits.copy_bandwidth()
    contest.report(medians[ours], medians["NumPy"], "NumPy", ratios["NumPy"], None)
    contest.note(
        f"{rate / 1e9:.1f} GB/s, which is {rate / limit:.0%} of a copy's {limit / 1e9:.1f}; the target is 85%, "
        f"or 3 times NumPy  {'met' if ratios['NumPy'] >= 3 or rate >= 0.85 * limit else 'MISSED'}"
    )
    best = min(JAX[name], key=medians.__getitem__)
    contest.report(medians[ours], medians[best], best, ratios[best], 1)
    if BY_HAND in medians:
        contest.report(medians[ours], medians[BY_HAND], "mpi4py+Numba", ratios[BY_HAND], 1 / 1.2)
