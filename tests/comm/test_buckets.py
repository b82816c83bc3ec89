"""A plan's all-reduces share messages and overlap computation."""

import pytest
from layouts import assert_matches

import nkern as nk
from nkern import B, S


def mlp_gradients(weights, x):
    def loss(weights):
        y = x
        for w, b in weights:
            y = nk.tanh(y @ w + b)
        return nk.sum(y)

    return nk.grad(loss)(weights)


def test_gradients_are_reduced_while_the_backward_pass_goes_on():
    def spec(shape, sbp=B):
        return nk.infer.TensorSpec.create(shape, nk.float32, nk.Placement("cpu", range(4)), sbp)

    plan = nk.jit(mlp_gradients).explain([(spec((512, 512)), spec((512,)))] * 6, spec((4096, 512), S(0)))
    kinds = [step.kind for step in plan.steps]
    assert len(plan.collectives) == 7
    assert kinds[kinds.index("all_reduce") : kinds.index("wait")].count("matmul") == 10
    assert "for step" in str(plan)


@pytest.mark.comm
def test_buckets_and_overlap_change_no_gradient(rng):
    weights = [(rng.normal(size=(300, 300)) / 20, rng.normal(size=300)) for _ in range(3)]
    x = rng.normal(size=(3001, 300))
    with nk.comm.record() as calls:
        found = nk.jit(mlp_gradients)(weights, nk.asarray(x, sbp=S(0)))
    assert len(calls) == 4 * (nk.world_size() > 1)
    for pair, expected in zip(found, mlp_gradients(weights, nk.asarray(x)), strict=True):
        for g, wanted in zip(pair, expected, strict=True):
            assert_matches(g, wanted.numpy(), 1e-9)
