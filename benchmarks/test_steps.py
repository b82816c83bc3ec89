"""GPT-2 124M's training step: its speed under each plan, its memory and its first compile, beside torch and JAX."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(HERE := Path(__file__).parent))
import limits
import step_cases

PLANS = [f"nkern {kind} 2 ranks" for kind in ("data", "tensor", "sharded", "pipeline")]


@pytest.fixture
def race(contest, workers):
    """Each contender takes gigabytes, so none outlives its test."""

    def run(contenders, rows=4, rounds=7):
        for contender in contenders:
            contest.hire(contender, ["mpiexec", "-n", "2"] if contender.endswith("ranks") else [])
        return contest.race(contest.timers(["training_step", rows], contenders, 1e-3, 0), rounds)

    yield run
    while workers:
        workers.popitem()[1].stop()


def test_one_rank(contest, race):
    contest.require("torch")
    contest.require("jax")
    medians, ratios = race(["nkern", "torch", "torch.compile", "JAX"])
    for peer, ratio in ratios.items():
        contest.report(medians["nkern"], medians[peer], peer, ratio, 1.5)
    rate, peak = step_cases.operations(4) / medians["nkern"], limits.peak_operations()
    contest.note(f"{rate / 1e9:.0f} GFLOP/s, which is {rate / peak:.0%} of this host's {peak / 1e9:.0f}")


@pytest.mark.parametrize("kind, peer", [("data", "DDP"), ("sharded", "FSDP2"), ("auto", "DDP"), ("auto", "FSDP2")])
def test_two_ranks(contest, race, kind, peer):
    contest.require("torch")
    medians, ratios = race([ours := f"nkern {kind} 2 ranks", theirs := f"{peer} 2 ranks"])
    contest.report(medians[ours], medians[theirs], peer, ratios[theirs], 2)


@pytest.mark.parametrize("rows", [4, 16])
def test_automatic_plan(contest, race, rows):
    # Five jobs at once would not fit this much memory with the larger batch.
    medians, ratios = race([ours := "nkern auto 2 ranks", *PLANS[: 4 if rows == 4 else 3]], rows, 9 if rows == 4 else 5)
    for plan, ratio in ratios.items():
        contest.report(medians[ours], medians[plan], plan.split()[1], ratio, 1 / 1.05)


def alone(contender, ranks=1, **env):
    """Return the largest of the ranks' figures, from a fresh job."""
    command = [*["mpiexec", "-n", str(ranks)] * (ranks > 1), sys.executable, HERE / "step_cases.py", contender]
    lines = subprocess.check_output(command, env={**os.environ, **env}).splitlines()[-ranks:]
    return {name: max(json.loads(line)[name] for line in lines) for name in json.loads(lines[0])}


def test_memory(contest, benchmark):
    contest.require("torch")
    # The first run fills the cache, so that the compiler's memory does not count.
    alone("nkern")
    ours, theirs, sharded = benchmark.pedantic(alone, ["nkern"]), alone("torch"), alone("nkern sharded", 4)
    verdict = "met" if ours["resident"] < theirs["resident"] else "MISSED"
    contest.note(f"resident: {ours['resident'] >> 20} MiB, against torch's {theirs['resident'] >> 20}: {verdict}")
    share = sharded["planned"] / ours["planned"]
    contest.note(
        f"tensors: {ours['planned'] >> 20} MiB, and sharded on 4 ranks {sharded['planned'] >> 20}, or {share:.1%}: "
        f"{'met' if share < 0.35 else 'MISSED'}; resident there: {sharded['resident'] >> 20} MiB"
    )


def test_cold_compile(contest, benchmark, tmp_path):
    contest.require("torch")
    caches = {"NKERN_CACHE_DIR": str(tmp_path / "ours"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "theirs")}
    ours, theirs = benchmark.pedantic(alone, ["nkern"], caches)["compile"], alone("torch.compile", **caches)["compile"]
    contest.report(ours, theirs, "torch.compile", theirs / ours, 3)
