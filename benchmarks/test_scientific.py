"""A step of each scientific example, beside NumPy, JAX, and mpi4py with Numba. Each has all the cores."""

import pytest
import scientific_cases
from limits import Work

# Each array takes 128 to 256 MB.
SIZES = {"kmeans": 2_000_000, "conjugate_gradients": 4000, "heat": 5000}
JAX = {"kmeans": ["JAX", "JAX product"], "conjugate_gradients": ["JAX", "JAX pad"], "heat": ["JAX", "JAX pad"]}
BY_HAND = "Numba on 2 ranks"


@pytest.mark.memory(9)
@pytest.mark.group("scientific")
@pytest.mark.parametrize("name", SIZES)
def test_scientific_step(contest, name):
    case, peers = [getattr(scientific_cases, name), SIZES[name]], ["NumPy", *JAX[name]]
    contest.run(case, ["nkern", *peers, BY_HAND], 1e-9, also=["nkern on 2 ranks"])
    access = {"kmeans": "read", "conjugate_gradients": "update", "heat": "copy"}[name]
    work = Work(moved=scientific_cases.least_bytes(name, SIZES[name]), access=access)
    for ours, ranks in zip(contest.ours, ["1 rank", "2 ranks"], strict=True):
        label = f"scientific_step[{name}-{ranks}]"
        contest.judge(1, work, ours=ours, beside=peers, name=label)
        contest.judge(3, work, ours=ours, beside=["NumPy"], name=f"{label} NumPy", group="named")
    contest.judge(1 / 1.2, work, ours=ours, beside=[BY_HAND], name=f"{label} {BY_HAND}", group="named")
