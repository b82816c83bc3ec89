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


@pytest.mark.parametrize("name", SIZES)
def test_memory(contest, benchmark, measure, name):
    contest.require("matplotlib")
    found = benchmark.pedantic(lambda: {ranks: footprint(measure, name, ranks, SIZES[name][1]) for ranks in (1, 2, 4)})
    for ranks, (peak, data, _) in found.items():
        contest.note(
            f"{ranks} rank(s): {peak / MIB:4.0f} MiB on each; {data / MIB:4.0f} more than a tiny run, "
            f"which is {data / found[1][1]:.0%} of one rank's"
        )


@pytest.mark.parametrize("name", SIZES)
def test_ten_times(contest, benchmark, measure, name):
    contest.require("matplotlib")
    small, large = benchmark.pedantic(lambda: [footprint(measure, name, 2, size) for size in SIZES[name][1:]])
    for what, at, unit, symbol in [("a step", 2, 1e-3, "ms"), ("the data on each", 1, MIB, "MiB")]:
        before, after = small[at] / unit, large[at] / unit
        contest.note(f"on 2 ranks, {what} goes from {before:.1f} to {after:.1f} {symbol}: {after / before:.1f} times")


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_heat_shards(contest, benchmark, measure, ranks):
    planned, measured = benchmark.pedantic(measure, [ranks, "heat_shards", 8000])
    verdict = "met" if max(planned, measured) <= 3 else "MISSED"
    contest.note(f"{planned:.2f} shards planned and {measured:.2f} measured, against a target of at most 3  {verdict}")


@pytest.mark.parametrize("ranks", [1, 2])
def test_first_pca(contest, benchmark, measure, tmp_path, ranks):
    contest.require("sklearn")
    source = "import time; start = time.perf_counter(); import sklearn; print(time.perf_counter() - start)"
    importing = statistics.median(float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(5))
    empty = {"NKERN_CACHE_DIR": str(tmp_path / "cache")}
    compiling, kernels, whole = benchmark.pedantic(measure, [ranks, "first_pca"], empty)
    contest.note(
        f"{compiling:.2f} s of {whole:.2f} s in the compiler, for {kernels:.0f} kernels; the target is 3 imports of "
        f"scikit-learn, {3 * importing:.2f} s  {'met' if compiling <= 3 * importing else 'MISSED'}"
    )
