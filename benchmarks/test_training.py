"""Gradients, shared launches, and planning, beside torch, torch.compile and JAX."""

import sys
import time
from pathlib import Path

import pytest

import nkern as nk

sys.path.insert(0, str(Path(__file__).parent))
import limits
import training_cases


@pytest.mark.parametrize("batch, length", [(4, 128), (1, 1024)])
def test_block(contest, batch, length):
    peers = ["torch", "torch.compile", "JAX"]
    seconds = contest.run(["block", batch, length], "nkern", peers, target=1.5, tolerance=1e-3, rounds=11)
    rate, peak = training_cases.block_operations(batch, length) / seconds, limits.peak_operations()
    contest.note(f"{rate / 1e9:.0f} GFLOP/s, which is {rate / peak:.0%} of this host's {peak / 1e9:.0f}")


@pytest.mark.parametrize("size", [256, 4096])
def test_update_200_tensors(contest, size):
    contest.require("torch")
    targets = {"nkern none": 3, "nkern producers": 3, "torch foreach": 1, "torch fused": None}
    for contender in ("nkern", *targets):
        contest.hire(contender, [])
    medians, ratios = contest.race(contest.timers(["update", 200, size], ["nkern", *targets], 1e-5, 0.1), 11)
    for peer, target in targets.items():
        contest.report(medians["nkern"], medians[peer], peer, ratios[peer], target)


def chain(x, ops):
    for _ in range(ops // 4):
        x = nk.tanh(x @ x) * x + x
    return x


def fan(x, ops):
    return [nk.sum(x[at % 7 :] * at, axis=0) for at in range(2, ops // 3)]


def gradient(x, ops):
    return nk.grad(lambda x: nk.sum(chain(x, ops // 4)))(x)


@pytest.mark.parametrize("program", [chain, fan, gradient])
def test_planning_time(contest, benchmark, program):
    spec = nk.infer.TensorSpec.create((64, 64), nk.float32, nk.Placement("cpu", range(4)), nk.S(0))

    def each(ops):
        start = time.perf_counter()
        nk.jit(program, static=1).explain(spec, ops)
        return (time.perf_counter() - start) / ops

    small, large = min(each(5000) for _ in range(3)), benchmark.pedantic(each, [50000])
    contest.note(f"{small * 1e6:.0f} us for each of 5,000 ops, and {large * 1e6:.0f} for each of 50,000")
