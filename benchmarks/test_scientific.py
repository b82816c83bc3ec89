"""A step of each scientific example, beside NumPy, JAX, and mpi4py with Numba. Each has all the cores."""

import pytest
import scientific_cases
from limits import Work

# Each array takes 128 to 256 MB.
SIZES = {"kmeans": 2_000_000, "conjugate_gradients": 4000, "heat": 5000}
JAX = {"kmeans": ["JAX", "JAX product"], "conjugate_gradients": ["JAX", "JAX pad"], "heat": ["JAX", "JAX pad"]}
BY_HAND = "Numba on 2 ranks"


@pytest.mark.group("scientific")
@pytest.mark.parametrize("ours", ["nkern", "nkern on 2 ranks"], ids=["1 rank", "2 ranks"])
@pytest.mark.parametrize("name", SIZES)
def test_scientific_step(contest, name, ours):
    by_hand = [BY_HAND] * ours.endswith("ranks")
    contest.run([getattr(scientific_cases, name), SIZES[name]], [ours, "NumPy", *JAX[name], *by_hand], 1e-9)
    access = {"kmeans": "read", "conjugate_gradients": "update", "heat": "copy"}[name]
    work = Work(moved=scientific_cases.least_bytes(name, SIZES[name]), access=access)
    contest.judge(1, work, beside=["NumPy", *JAX[name]], name=contest.name)
    contest.judge(3, work, beside=["NumPy"], group="named")
    if by_hand:
        contest.judge(1 / 1.2, work, beside=by_hand, group="named")
