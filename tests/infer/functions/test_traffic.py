"""What the functions send and hold: in plans for described ranks, and on four real ones with large tensors."""

import math
import time
import tracemalloc
import warnings

import numpy as np
import ops_page
import pytest
from catalogue import CALLS, function_of, planned, specs_of, stencil
from layouts import assert_matches

import nkern as nk
from nkern import B, P, S
from nkern.arrays import memory
from nkern.comm.keyspace import KeySpace
from nkern.comm.transports.patterns import Exchange
from nkern.infer import TensorSpec
from nkern.runtime import dispatch, gather_warnings

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error::nkern.GatherWarning")]

# Each of these needs a whole square matrix, a whole vector, or both operands at once.
GATHERING = {
    *(call for calls in CALLS.values() for call in calls if call.startswith("linalg.") and "(a" in call),
    *("fft.fft(v)", "searchsorted(v, v + 1)", "nn.embedding(i, x)"),
} - {"linalg.diagonal(a)", "linalg.trace(a)"}


def described(*shape):
    return nk.Placement("cpu", np.arange(math.prod(shape)).reshape(shape))


def plan_of(call, placement, sbp, m=2**20, n=64, rank=1, is_gradient=False):
    """Return a plan, what it sends, and the bytes of an even shard of the largest operand or result."""
    specs, function = list(specs_of(call, m, n, placement, sbp)), function_of(call, m, n)
    if is_gradient:
        varied = tuple(at for at, x in enumerate(specs) if x.dtype.kind in "fc")
        forward, function = function, nk.grad(lambda *xs: sum(nk.sum(abs(y * 1.0) ** 2) for y in forward(*xs)), varied)
    plan, results = planned(function, specs, rank)
    shard = max(x.size * x.dtype.itemsize for x in specs + results) // placement.size
    return plan, sum(step.nbytes for step in plan.collectives), shard


@pytest.mark.parametrize("section", list(CALLS)[1:])
def test_nothing_is_gathered_in_silence(section):
    for call in CALLS[section]:
        plan, sent, shard = plan_of(call, described(64), [S(0)], n=4096 if "(a" in call else 64)
        assert bool(plan.gathers) <= (call in GATHERING), call
        assert plan.gathers or (sent <= 4 * shard and plan.peak_memory <= 8 * shard), call


@pytest.mark.parametrize(
    "call, axis",
    [
        *((call, 0) for call in ("var(x)", "std(x, 0)", "cumulative_prod(x, axis=0)", "sort(x, 0)", "top_k(x, 5, 0)")),
        *((call, 0) for call in ("x[i]", "x[3]", "stencil(x)", 'pad(x, 1, "wrap")', "linalg.svd(x, False)")),
        *((call, 1) for call in ("nn.layer_norm(x)", "matmul(x, w)", "nn.softmax(x)")),
    ],
)
def test_nor_by_a_gradient(call, axis):
    plan, sent, shard = plan_of(call, described(64), [S(axis)], is_gradient=True)
    assert not plan.gathers and sent <= 8 * shard and plan.peak_memory <= 12 * shard


@pytest.mark.parametrize("ranks", [4, 64])
def test_partial_results_and_edges_do_not_grow_with_the_axis(ranks):
    calls = ["var(x, 0)", "argmax(x)", "nanmean(x, 0)", "cumulative_sum(x, axis=0)", "top_k(x, 5, 0)", "x[1:]"]
    calls += ["diff(x, axis=0)", "roll(x, 1, 0)", 'pad(x, 1, "reflect")', "stencil(x)", "linalg.lstsq(x, v)"]
    for call in calls:
        short, long = (plan_of(call, described(ranks), [S(0)], m, 16)[1] for m in (2**16, 2**22))
        assert short == long <= 3 * 4 * 17**2 * ranks, call


@pytest.mark.parametrize("mesh, sbp", [((4,), [S(0)]), ((4,), [S(1)]), ((2, 2), [S(0), S(1)]), ((2, 2), [S(0), S(0)])])
def test_a_stencil_step_holds_three_shards_at_most(mesh, sbp):
    def periodic(u):
        return u + 0.1 * (nk.roll(u, 1, 0) + nk.roll(u, -1, 0) + nk.roll(u, 1, 1) + nk.roll(u, -1, 1) - 4 * u)

    def padded(u):
        wide = nk.pad(u, 1, "edge")
        return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * u

    spec = TensorSpec.create((4096, 4096), nk.float64, described(*mesh), sbp)
    for step, rank in [(stencil, 0), (stencil, 3), (periodic, 1), (padded, 2)]:
        plan, (result,) = planned(lambda u, step=step: [step(u)], [spec], rank)
        assert result.sbp == spec.sbp and plan.peak_memory <= 3 * 8 * spec.size // 4
        assert sum(step.nbytes for step in plan.collectives) <= 6 * 8 * 4098, step


@pytest.mark.parametrize("call", ["fft.fft(z, axis=0)", "sort(x, 0)", "fft.rfft(x[:, :3], axis=0)"])
def test_an_axis_that_must_be_whole_passes_its_split_to_another(call):
    plan, sent, shard = plan_of(call, described(4), [S(0)])
    assert [step.kind for step in plan.collectives] == ["all_to_all"] and sent <= shard


def test_a_pending_value_is_reduced_before_it_is_broadcast():
    assert plan_of("broadcast_to(x[0], (m, n)).to(sbp=S(0))", described(4), [P])[1] <= 2 * 4 * 64


def test_a_gather_inside_a_function_is_found():
    plan = plan_of("top_k(x, m // 16, 0)", described(4), [S(0)])[0]
    assert {gather.op for gather in plan.gathers} == {"top_k"}
    assert not plan_of("exp(x.to(sbp=B))", described(4), [S(0)])[0].gathers


@pytest.mark.parametrize("mesh", [(4096,), (2,) * 10])
def test_planning_stays_quick(mesh):
    started = time.process_time()
    for call in ("x + y.T", "x @ a", "sort(x, 0)", "stencil(x)", "cumsum(x)"):
        plan_of(call, described(*mesh), [S(m % 2) for m in range(len(mesh))], 8192, 8192)
    assert time.process_time() - started < 5


@pytest.fixture
def measured(monkeypatch, setting):
    """Return what gives a call's result, the most bytes that any rank sent to others, and the most that any held."""
    if nk.world_size() != 4:
        pytest.skip("it takes four ranks")
    setting("NKERN_TARGET", "numpy")
    call, found = KeySpace.call, {}

    def counted(self, make, x, arguments, options, *fingerprint):
        ranks = self.members.ranks
        group_rank = ranks.index(nk.rank())
        pattern = make(x.shape, x.dtype, len(ranks), *arguments).plan(group_rank, None)[1]
        if isinstance(pattern, Exchange):
            found["sent"] += sum(block.nbytes for peer, block in pattern.sends if peer != group_rank)
        else:
            found["sent"] += 2 * x.nbytes * (len(ranks) - 1) // len(ranks)
        return call(self, make, x, arguments, options, *fingerprint)

    def measure(function, *arguments):
        # The first calls import and load what they need. Without their plans, nothing else of them is kept.
        for _ in range(2):
            function(*arguments)
        dispatch.eager_cache.clear()
        memory.pool.shrink(0)
        found["sent"] = 0
        with monkeypatch.context() as patch:
            patch.setattr(KeySpace, "call", counted)
            tracemalloc.start()
            result, held = function(*arguments), tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return result, *nk.comm.world().all_reduce([found["sent"], held], "max").tolist()

    return measure


@pytest.mark.ranks(4)
def test_partial_results_and_edges_are_all_that_is_sent(measured, rng):
    a = rng.normal(size=(2**15, 16))
    x, row = nk.asarray(a, sbp=S(0)), a[0].nbytes
    for function, rows in [
        (lambda xp, x: x - xp.var(x, axis=0), 3),
        # Each total goes with a flag that says whether it overflowed.
        (lambda xp, x: xp.cumulative_sum(x, axis=0), 3.1),
        (lambda xp, x: nk.top_k(x, 2, axis=0)[0] if xp is nk else np.sort(x, 0)[:-3:-1], 12),
        (lambda xp, x: x[3:-5:2], 0),
        (lambda xp, x: x[2:] - x[:-2], 2),
        (lambda xp, x: xp.roll(x, 3, axis=0), 6),
        (lambda xp, x: xp.pad(x, ((1, 1), (0, 0)), mode="wrap"), 4),
        (lambda xp, x: stencil(x.copy()), 6),
        (lambda xp, x: x[x[:, 0] > 0], 1),
        (lambda xp, x: xp.reshape(x, (-1, 64)), 0),
        # Each cut moves to the nearest boundary of the new rows.
        (lambda xp, x: xp.reshape(x[: 7 * 4681], (7 * 16, -1)), 300),
    ]:
        result, sent, _ = measured(function, nk, x)
        assert sent <= rows * row, function.__code__.co_firstlineno
        assert_matches(result, function(np, a), 1e-9)


@pytest.mark.ranks(4)
def test_each_element_moves_once_at_most(measured, rng):
    a, order = rng.normal(size=2**19), rng.permutation(2**19)
    shard, samples = a.nbytes // 4, 2**16
    for given, moved in [(a, 0.76), (np.sort(a), 0), (np.zeros_like(a), 0), (-np.sort(a), 1)]:
        x = nk.asarray(given, sbp=S(0))
        result, sent, held = measured(nk.sort, x)
        assert sent <= moved * shard + samples and held < 3.5 * shard
        assert_matches(result, np.sort(given), 0)
    rows = a.reshape(-1, 16)
    x, index = nk.asarray(rows, sbp=S(0)), nk.asarray(order[order < len(rows)], sbp=S(0))
    result, sent, held = measured(x.__getitem__, index)
    assert sent <= 0.85 * shard and held < 3.5 * shard and result.sbp == (S(0),)
    assert_matches(result, rows[order[order < len(rows)]], 0)
    _, sent, held = measured(x.__setitem__, index, result)
    assert sent <= 0.85 * shard and held < 3.5 * shard
    assert_matches(x, rows, 0)


@pytest.mark.ranks(4)
def test_tall_matrices_reduce_small_factors_and_keep_numpys_signs(measured, rng):
    a, b = rng.normal(size=(2**16, 8)), rng.normal(size=2**16)
    x, y = nk.asarray(a, sbp=S(0)), nk.asarray(b, sbp=S(0))
    for function in [
        lambda xp, a, b: xp.linalg.qr(a),
        lambda xp, a, b: xp.linalg.svd(a, full_matrices=False),
        lambda xp, a, b: xp.linalg.lstsq(a, b)[:2],
    ]:
        results, sent, held = measured(function, nk, x, y)
        assert sent <= 8 * 8 * 9**2 and held < 5.5 * a.nbytes // 4
        for result, expected in zip(results, function(np, a, b), strict=True):
            assert_matches(result, expected, 1e-9)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])
def test_a_large_gather_warns_once_with_its_line_and_bytes(wrap, measured, monkeypatch):
    monkeypatch.setattr(gather_warnings, "_warned", set())
    z = nk.ones(2**18, nk.complex128, sbp=S(0))
    first, second = wrap(lambda z: nk.fft.fft(z)), wrap(lambda z: nk.fft.fft(z))
    third = wrap(
        lambda z: nk.fft.fft(z),
    )
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", nk.GatherWarning)
        for function in (first, first, second, third, third):
            function(z)
        wrap(lambda z: (nk.fft.fft(z[:-1]), nk.fft.fft(z.to(sbp=B)), nk.fft.fft(z.reshape(4, -1), axis=0)))(z)
        z.numpy()
    messages = [str(warning.message) for warning in seen if warning.category is nk.GatherWarning]
    line = test_a_large_gather_warns_once_with_its_line_and_bytes.__code__.co_firstlineno + 5
    assert len(messages) == 2
    for message, at in zip(messages, (line, line + 2), strict=True):
        assert f"test_traffic.py:{at} " in message and f"({2**22} bytes)" in message and message.startswith("fft")


def test_the_page_of_ops_is_current():
    assert ops_page.PAGE.read_text() == ops_page.page(), "Run python tests/support/ops_page.py."
