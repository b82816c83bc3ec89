"""GPT-2 124M's training step: its speed under each plan, its memory, its first compile and its start."""

import json
import os
import subprocess
import sys
import time

import pytest
import step_cases
from contest import long, quick
from limits import Work
from workers import environment

PLANS = [f"nkern {kind} on 2 ranks" for kind in ("data", "tensor", "sharded", "pipeline")]
DDP, FSDP2 = "DDP on 2 ranks", "FSDP2 on 2 ranks"


@pytest.fixture
def race(contest, workers):
    """Each contender takes gigabytes, so none outlives its test."""

    def run(contenders, slow=(), rows=4):
        checked, rounds = (2, 1) if contest.is_quick else (3, 5)
        contest.run([step_cases.training_step, rows, checked], contenders, 1e-4, rounds, slow=slow)
        return Work(step_cases.operations(rows))

    yield run
    while workers:
        workers.popitem()[1].stop()


@pytest.mark.quick
@pytest.mark.memory(14)
@pytest.mark.group("step")
def test_step_on_one_rank(contest, race):
    contest.judge(2, race(["nkern", "torch"], ["torch.compile", "JAX"]))


@pytest.mark.memory(18)
@pytest.mark.group("step")
@pytest.mark.parametrize(
    "kind, peers",
    [quick("auto", [DDP, FSDP2]), long("data", [DDP]), long("sharded", [FSDP2])],
    ids=["auto", "data", "sharded"],
)
def test_step_on_two_ranks(contest, race, kind, peers):
    contest.judge(2, race([f"nkern {kind} on 2 ranks", peers[0]], peers[1:]))


@pytest.mark.memory(18)
@pytest.mark.group("plans")
@pytest.mark.parametrize("rows", [4, long(16)])
def test_automatic_plan(contest, race, rows):
    # Five jobs at once would not fit this much memory with the larger batch.
    plans = PLANS[: 4 if rows == 4 else 3]
    contest.judge(1 / 1.05, race(["nkern auto on 2 ranks", *plans], rows=rows))


def alone(contender, steps, env, ranks=1):
    """Return the largest of the ranks' figures, from a fresh job."""
    command = [*["mpiexec", "-n", str(ranks)] * (ranks > 1), sys.executable, step_cases.__file__, contender, str(steps)]
    start, lines = time.time(), subprocess.check_output(command, env=env).splitlines()[-ranks:]
    figures = {name: max(json.loads(line)[name] for line in lines) for name in json.loads(lines[0])}
    return figures | {"first": figures["first"] - start}


@pytest.mark.memory(8)
@pytest.mark.group("memory")
def test_step_memory(contest):
    contest.require("torch")
    # The first run fills the cache, so that the compiler's memory does not count. torch's malloc keeps nothing here.
    runs = [("nkern", 1, 1), ("nkern", 4, 1), ("torch", 4, 1), ("nkern sharded", 4, 4)]
    _, ours, theirs, sharded = contest.once(lambda: [alone(name, steps, os.environ, n) for name, steps, n in runs])
    contest.figure("resident, beside torch's", ours["resident"] >> 20, "MiB", theirs["resident"] >> 20)
    contest.figure("resident in torch", theirs["resident"] >> 20, "MiB")
    contest.figure("in tensors", ours["planned"] >> 20, "MiB")
    contest.figure("in tensors, sharded on 4 ranks", 100 * sharded["planned"] / ours["planned"], "% of that", 35)
    contest.figure("resident, sharded on 4 ranks", sharded["resident"] >> 20, "MiB")


def fresh(contest, peer, figure, steps, **env):
    """Return timers of new processes, whose first losses must agree."""
    losses = []

    def seconds(contender):
        figures = alone(contender, steps, environment(contender) | env)
        losses.append(figures["loss"])
        assert losses[-1] == pytest.approx(losses[0], abs=1e-3)
        return figures[figure]

    return {contender: lambda name=contender: seconds(name) for contender in contest.present("nkern", peer)}


@pytest.mark.group("compile")
def test_cold_compile(contest, tmp_path):
    caches = {"NKERN_CACHE_DIR": str(tmp_path / "ours"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "theirs")}
    # torch.compile keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
    contest.race(fresh(contest, "torch.compile", "compile", 3, **caches, TMPDIR=str(tmp_path)), 1)
    contest.judge(3)


@pytest.mark.quick
@pytest.mark.group("start")
def test_warm_start(contest):
    timers = fresh(contest, "torch", "first", 1)
    # In a quick run, the step on one rank has just filled the cache.
    if not contest.is_quick:
        timers["nkern"]()
    contest.race(timers, 1 if contest.is_quick else 3)
    contest.judge(1)
