"""How the scientific examples' memory and time scale, and what a first run spends in the compiler."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 2**20
# A size whose data is negligible, a large one, and one with ten times as many elements as that.
SIZES = {
    "kmeans": (20_000, 1_000_000, 10_000_000),
    "conjugate_gradients": (300, 3000, 9487),
    "heat": (512, 4000, 12649),
}


@pytest.fixture
def measure(tmp_path):
    def run(ranks, *arguments, **env):
        command = ["mpiexec", "-n", ranks, sys.executable, Path(__file__).with_name("footprints.py"), *arguments]
        output = subprocess.check_output(list(map(str, command)), cwd=tmp_path, env={**os.environ, **env})
        return json.loads(output.splitlines()[-1])

    return run


def footprint(measure, name, ranks, size):
    """Return the peak bytes on a rank, those of them that a tiny run lacks, and a step's seconds."""

    def run(size):
        return measure(ranks, "whole_example", name, "--size", size, "--steps", 8)

    # Each first run fills the kernel cache, so that the second has no compiler in its memory.
    (floor, _), (peak, seconds) = ([run(size) for _ in range(2)][-1] for size in (SIZES[name][0], size))
    return peak, peak - floor, seconds


@pytest.mark.group("memory")
@pytest.mark.parametrize("name", SIZES)
def test_memory(contest, measure, name):
    found = contest.once(lambda: {ranks: footprint(measure, name, ranks, SIZES[name][1]) for ranks in (1, 2, 4)})
    for ranks, (peak, data, _) in found.items():
        contest.figure(f"on each of {ranks}", peak / MIB, "MiB")
        contest.figure(f"on each of {ranks}, beyond a tiny run's", 100 * data / found[1][1], "% of one rank's")


@pytest.mark.tenfold
@pytest.mark.memory(8)
@pytest.mark.parametrize("name", SIZES)
def test_ten_times(contest, measure, name):
    small, large = contest.once(lambda: [footprint(measure, name, 2, size) for size in SIZES[name][1:]])
    contest.figure("a step on 2 ranks", large[2] / small[2], "times as long")
    contest.figure("the data on each of 2 ranks", large[1] / small[1], "times as much")


@pytest.mark.group("memory")
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_heat_shards(contest, measure, ranks):
    for what, shards in zip(("planned", "measured"), contest.once(measure, ranks, "heat_shards", 8000), strict=True):
        contest.figure(what, shards, "shards", 3)


@pytest.mark.group("planning")
@pytest.mark.parametrize("ranks", [1, 2])
def test_first_pca(contest, measure, tmp_path, ranks):
    compiling, kernels, whole = contest.once(measure, ranks, "first_pca", NKERN_CACHE_DIR=str(tmp_path / "cache"))
    source = "import time; start = time.perf_counter(); import sklearn; print(time.perf_counter() - start)"
    importing = statistics.median(float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(5))
    contest.figure("in the compiler, beside 3 imports of scikit-learn", compiling, "s", 3 * importing)
    contest.figure("compiles", kernels, "kernels")
    contest.figure("in all", whole, "s")
