"""Gradients, shared launches, and planning, beside torch, torch.compile and JAX."""

import time

import pytest
import training_cases
from limits import Work

import nkern as nk


@pytest.mark.group("training")
@pytest.mark.parametrize("batch, length", [(4, 128), (1, 1024)])
def test_block(contest, batch, length):
    contest.run([training_cases.block, batch, length], ["nkern", "torch", "torch.compile", "JAX"], 1e-4, 11)
    contest.judge(1.5, Work(training_cases.block_operations(batch, length)))


@pytest.mark.group("training")
@pytest.mark.parametrize("size", [256, 4096])
def test_update_200_tensors(contest, size):
    peers, unshared = ["torch foreach", "torch fused"], ["nkern none", "nkern producers"]
    contest.run([training_cases.update, 200, size], ["nkern", *peers, *unshared], 2e-6, 11)
    contest.judge(1, beside=peers, name=contest.name)
    for form in unshared:
        contest.judge(3, beside=[form], group="plans")


@pytest.mark.group("training")
@pytest.mark.parametrize("width", [256, 1024, 2048])
def test_torch_hooks(contest, width):
    contest.require("torch")
    contest.run([training_cases.hooks, width], ["torch with nkern's hooks on 2 ranks", "DDP on 2 ranks"], 1e-5, 11)
    contest.judge(1.2)


def chain(x, ops):
    for _ in range(ops // 4):
        x = nk.tanh(x @ x) * x + x
    return x


def fan(x, ops):
    return [nk.sum(x[at % 7 :] * at, axis=0) for at in range(2, ops // 3)]


def gradient(x, ops):
    return nk.grad(lambda x: nk.sum(chain(x, ops // 4)))(x)


@pytest.mark.group("planning")
@pytest.mark.parametrize("program", [chain, fan, gradient])
def test_planning_time(contest, program):
    spec = nk.infer.TensorSpec.create((64, 64), nk.float32, nk.Placement("cpu", range(4)), nk.S(0))

    def each(ops):
        start = time.perf_counter()
        nk.jit(program, static=1).explain(spec, ops)
        return (time.perf_counter() - start) / ops

    small, large = contest.once(lambda: (min(each(5000) for _ in range(3)), each(50000)))
    contest.figure("for each of 5,000 ops", small * 1e6, "µs")
    contest.figure("for each of 50,000 ops", large * 1e6, "µs")
