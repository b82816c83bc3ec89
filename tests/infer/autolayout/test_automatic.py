"""`jit(auto=True)`: the solver beside exhaustive search, what it leaves alone, and what it does with arguments."""

import itertools
import math

import numpy as np
import pytest
from layouts import EAGER_TO_SPLIT, assert_matches

import nkern as nk
from nkern import B, S
from nkern.infer import Cluster, DeviceProfile, TensorSpec
from nkern.infer.autolayout import planner, solver

PROGRAMS = {
    "layers": (lambda x, u, v: nk.tanh(x @ u) @ v, "ab bc cd"),
    "shared": (lambda x, u: (y := x @ u) @ y.T, "ab bc"),
    "rows": (lambda x, u: nk.max(x @ u, axis=0, keepdims=True), "ab bc"),
    "product": (lambda x, u: x @ u, "ab bc"),
}


@pytest.mark.parametrize("seed", range(12))
def test_the_solver_equals_exhaustive_search(seed, monkeypatch):
    rng, problems = np.random.default_rng(seed), []
    monkeypatch.setattr(
        planner, "solve", lambda problem, *rest: problems.append(problem) or solver.solve(problem, *rest)
    )
    name = list(PROGRAMS)[seed % 4]
    (f, terms), extents = PROGRAMS[name], dict(zip("abcd", rng.choice([3, 50, 700, 4096], 4).tolist(), strict=True))
    placement = nk.Placement("cpu", [[0, 1], [2, 3]] if name == "product" else range(rng.integers(2, 6)))
    sbps = [[S(int(rng.integers(2))) for _ in placement.shape], B, B]
    specs = [
        TensorSpec.create([extents[a] for a in term], nk.float32, placement, sbp)
        for term, sbp in zip(terms.split(), sbps, strict=False)
    ]
    nk.jit(f, auto=True, cluster=Cluster(2, network=10 ** rng.uniform(8, 10))).explain(*specs)
    (problem,) = problems
    options = [problem.options(family, near, None) for family, near in enumerate(problem.first())]
    every = [(problem.seconds(x), problem.memory(x).max()) for x in itertools.product(*options)]
    sizes = sorted({size for _, size in every})
    assert len(every) > 20
    for budget in (math.inf, sizes[0], sizes[len(sizes) // 8], (min(every)[1] + sizes[0]) / 2):
        found = solver.solve(problem, budget)
        assert problem.memory(found).max() <= budget
        assert problem.seconds(found) == pytest.approx(min(time for time, size in every if size <= budget), rel=1e-6)
    assert problem.memory(solver.solve(problem, sizes[0] - 1)).max() == pytest.approx(sizes[0], rel=1e-5)


def descend(params, x):
    loss, grads = nk.value_and_grad(lambda ws: nk.sum(nk.tanh(x @ ws[0]) @ ws[1]))(params)
    return loss, [w - 0.01 * g for w, g in zip(params, grads, strict=True)][::-1]


@pytest.mark.ranks
@pytest.mark.parametrize("donate", [(), (0,)])
def test_carried_arguments_are_laid_out_once(donate, rng):
    ws, xs = [rng.normal(size=(24, 24)) / 5 for _ in range(2)], [rng.normal(size=(rows, 24)) for rows in (2, 2, 300, 2)]
    step, params = nk.jit(descend, donate=donate, auto=True, cluster=EAGER_TO_SPLIT), list(map(nk.asarray, ws))
    if nk.rank() == 0:
        # What one rank alone asks must not lead it to other plans.
        step.explain(params, xs[2])
    given, (chosen, _) = params, step.layouts(params, xs[0])
    assert nk.world_size() == 1 or all(spec.sbp != (B,) for spec in chosen)
    for x in xs:
        loss, backwards = step(params, x)
        params, hidden = backwards[::-1], np.tanh(x @ ws[0])
        assert_matches(loss, np.sum(hidden @ ws[1]))
        ws = [ws[0] - 0.01 * x.T @ (ws[1].sum(1) * (1 - hidden**2)), ws[1] - 0.01 * hidden.sum(0)[:, None]]
        assert [w.spec for w in params] == chosen
    assert len(step._cache.programs) == 2
    if donate:
        with pytest.raises(nk.SpentError):
            given[0].numpy()
    else:
        assert given[0].sbp == (B,)


@pytest.mark.ranks
def test_an_update_in_place_is_carried_too():
    def step(w, x):
        w -= nk.tanh(x * w)

    w, x = nk.ones((24, 24)), np.ones(24)
    for _ in range(2):
        assert nk.jit(step, auto=True, cluster=EAGER_TO_SPLIT)(w, x) is None
    assert_matches(w, np.full((24, 24), 1 - np.tanh(1) - np.tanh(1 - np.tanh(1))))
    assert (w.sbp == (B,)) == (nk.world_size() == 1)
    assert nk.jit(lambda a: a + 1, auto=True, memory_limit=9)(2.0) == 3


@pytest.mark.ranks
def test_ranks_that_choose_differently_are_told(several):
    step = nk.jit(lambda x: nk.sum(x @ x), auto=True, cluster=EAGER_TO_SPLIT if nk.rank() else None)
    with pytest.raises(nk.comm.CollectiveError, match="disagree on the automatic plan"):
        step(nk.ones((24, 24)))


def test_what_the_user_states_is_kept():
    four = nk.Placement("cpu", range(4))
    x, w = (TensorSpec.create((512, 512), nk.float32, four, sbp) for sbp in (S(1), B))

    def plan(f):
        step = nk.jit(f, auto=True, cluster=EAGER_TO_SPLIT)
        assert step.layouts(x, w)[0] is x
        return step.explain(x, w)

    assert plan(lambda x, w: nk.sum(nk.exp(w) * x)).traffic < 100
    assert plan(lambda x, w: nk.sum(nk.exp(w).to(sbp=S(0)) * x)).traffic > 100_000
    assert plan(lambda x, w: nk.sum(nk.exp(w * 2).to(sbp=B)) + x[0, 0]).peak_memory > 2**20
    assert plan(lambda x, w: (x * w).to(sbp=S(0))).output_specs[0].sbp == (S(0),)
    assert plan(lambda x, w: nk.exp(w @ w)).output_specs[0].sbp == (B,)
    assert plan(lambda x, w: w @ nk.disable_boxing(x)).traffic == 0


def test_a_described_cluster_is_labelled_and_its_network_counts():
    x = TensorSpec.create((4096, 4096), nk.float32, nk.Placement("cpu", range(16)), S(0))
    near, far = (nk.jit(lambda x: x.to(sbp=B), cluster=Cluster(width, 1e10, 1e8)).explain(x) for width in (16, 4))
    assert near.traffic == far.traffic == 15 * 2**22
    assert (near.seconds, far.seconds) == pytest.approx((near.traffic / 1e10, 12 * 2**22 / 1e8), rel=0.01)
    assert "prediction for 4 machines of 4 ranks" in far.summary() and "all_gather" in str(far)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nk.jit(abs, memory_limit=1e9), "auto=True too"),
        (lambda: nk.jit(abs, auto=True, memory_limit="8GB"), "number of bytes"),
        (lambda: nk.jit(abs, auto=True, memory_limit=math.nan), "number of bytes"),
        (lambda: nk.jit(abs, cluster=DeviceProfile()), "Cluster"),
        (lambda: Cluster(0), "ranks_per_machine is 0"),
        (lambda: Cluster(8, gpu="A100"), "DeviceProfile"),
        (lambda: nk.jit(abs, auto=True, memory_limit=1000)(nk.ones(1000)), r"needs 15.6 KiB \(16000 bytes\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(nk.Error, match=message):
        call()
