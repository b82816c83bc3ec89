"""`scan` beside a plain loop in NumPy, and its gradients beside finite differences and the unrolled loop's."""

import warnings
import weakref

import numpy as np
import pytest
from layouts import DEVICE, assert_matches

import nkern as nk
from nkern import B, S
from nkern.comm.errors import DivergenceError
from nkern.infer import TensorSpec


def looped(f, init, xs, reverse=False, stack=np.stack):
    carry, ys = init, []
    for at in range(len(xs))[:: -1 if reverse else 1]:
        carry, y = f(carry, xs[at])
        ys.append(y)
    return carry, stack(ys[:: -1 if reverse else 1])


def cell(xp, w, b):
    def step(h, x):
        h = xp.tanh(h @ w + x + b)
        return h, xp.sum(h * x, axis=1)

    return step


def somehow(rng, array):
    """Return a tensor on any layout, of which one is a pending sum."""
    sbp = [B, nk.P, *map(S, range(array.ndim))][rng.integers(array.ndim + 2)]
    return nk.asarray(array).to(sbp=sbp)


def arguments(rng, length=6):
    return rng.normal(size=(5, 5)) / 2, rng.normal(size=5), rng.normal(size=(4, 5)), rng.normal(size=(length, 4, 5))


@pytest.mark.ranks(3, 2, 4)
@pytest.mark.parametrize("seed", range(6))
def test_any_layouts_give_the_plain_loops_results(seed, target):
    rng, reverse = np.random.default_rng([seed, nk.world_size()]), bool(seed % 2)
    w, b, h, xs = arrays = arguments(rng)
    expected = looped(cell(np, w, b), h, xs, reverse)

    def f(w, b, h, xs):
        return nk.scan(cell(nk, w, b), h, xs, reverse=reverse)

    tensors = [somehow(rng, x) for x in arrays]
    for found in (f(*tensors), nk.jit(f)(*tensors)):
        for x, wanted in zip(found, expected, strict=True):
            assert_matches(x, wanted)
    for x, array in zip(tensors, arrays, strict=True):
        assert_matches(x, array)


@pytest.mark.ranks(3, 2, 4)
@pytest.mark.parametrize("seed", range(6))
def test_gradients_are_those_of_finite_differences(seed, setting):
    setting("NKERN_TARGET", "numpy")
    rng, reverse = np.random.default_rng([seed, nk.world_size()]), bool(seed % 2)
    arrays = arguments(rng)

    def loss(xp, scan, w, b, h, xs):
        h, ys = scan(cell(xp, w, b), h, xs, reverse=reverse)
        return xp.sum(h * h) + xp.sum(xp.sin(ys))

    gradient = nk.grad(lambda *xs: loss(nk, nk.scan, *xs), (0, 1, 2, 3))
    tensors = [somehow(rng, x) for x in arrays]
    for found in (nk.jit(gradient)(*tensors), gradient(*tensors)):
        for at, g in enumerate(found):
            step = rng.normal(size=g.shape) * 1e-6
            ends = [[*arrays[:at], arrays[at] + side * step, *arrays[at + 1 :]] for side in (1, -1)]
            slope = (loss(np, looped, *ends[0]) - loss(np, looped, *ends[1])) / 2
            np.testing.assert_allclose(np.sum(g.numpy() * step), slope, rtol=1e-6, atol=1e-13)
            assert g.spec.sbp == tensors[at].spec.resolved().sbp


def unrolled(f, init, xs, reverse=False):
    return looped(f, init, xs, reverse, nk.stack)


@nk.custom_gradient
def clipped(x):
    limit = abs(x) + 0.1
    return x * 1, lambda g: nk.clip(g, -limit, limit)


def nested(scan, w, x):
    def outer(h, rows):
        h, ys = scan(lambda h, row: (nk.tanh(w @ h + row), h * row), h, rows)
        return h * 0.5, nk.sum(ys)

    h, ys = scan(outer, w[0], x)
    return nk.sum(h * h) + nk.sum(ys * ys)


def swapped(scan, w, x):
    (a, b, _), ys = scan(lambda c, x: ((c[1], nk.sin(c[0].T) * x[0], w), c[0]), (w, w * 2, w), x)
    return nk.sum(a * b) + nk.sum(ys**2)


PROGRAMS = {
    "nested": nested,
    "carries that change places": swapped,
    "recomputed inside": lambda scan, w, x: nk.sum(scan(nk.recompute(cell(nk, w, w[0])), x[0], x)[1]),
    "recomputed outside": lambda scan, w, x: nk.sum(nk.recompute(lambda w: scan(cell(nk, w * 2, 0), x[0], x)[0])(w)),
    "custom gradients": lambda scan, w, x: nk.sum(scan(lambda h, x: (clipped(h @ clipped(w)) + x, h), x[0], x)[0] ** 2),
    "a gradient inside": lambda scan, w, x: nk.sum(
        scan(lambda w, x: (w - 0.1 * nk.grad(lambda w: nk.sum(nk.tanh(x @ w)))(w), w), w, x)[0] ** 2
    ),
    "rows of a captured tensor": lambda scan, w, x: nk.sum(scan(lambda h, x: (h * w[1:3, 0].sum(), w), x[0], x)[1]),
    "a carry that is not read": lambda scan, w, x: nk.sum(scan(lambda _, x: (x @ w, x), x[0], x)[0] ** 2),
    "a stopped carry": lambda scan, w, x: nk.sum(scan(lambda h, x: (nk.stop_gradient(h) @ w + x, h), x[0], x)[1] ** 2),
    "solving": lambda scan, w, x: nk.sum(
        scan(lambda h, x: (nk.linalg.solve(w + 4 * nk.eye(5), h + x.T), h), x[0].T, x)[0]
    ),
    "micro-batches inside": lambda scan, w, x: nk.sum(
        scan(lambda w, x: (w * nk.micro_batched(lambda w, x: nk.mean(nk.sin(x @ w)), 3)(w, x), w), w, x)[0]
    ),
}


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("name", PROGRAMS)
def test_first_and_second_derivatives_are_the_unrolled_loops(name, rng, setting):
    setting("NKERN_TARGET", "numpy")
    w, _, _, x = arguments(rng, 3)
    tensors = nk.asarray(w, sbp=S(1)), nk.asarray(x, sbp=S(1))

    def derivatives(scan):
        def both(w, x):
            value, grads = nk.value_and_grad(lambda w, x: PROGRAMS[name](scan, w, x), (0, 1))(w, x)
            return nk.sum(nk.sin(grads[0])), (value, *grads)

        second, first = nk.jit(nk.grad(both, (0, 1), has_aux=True))(*tensors)
        return [*first, *second]

    # A gradient that is not linear has no second derivative that is the same once a step is computed again.
    count = 3 if name == "custom gradients" else 5
    for found, expected in zip(derivatives(nk.scan)[:count], derivatives(unrolled), strict=False):
        assert_matches(found, expected.numpy())


def test_an_eager_gradient_can_be_taken_again(rng):
    w, _, h, x = arguments(rng, 3)

    def second(scan):
        first = nk.grad(lambda w: nk.sum(scan(cell(nk, w, 0), nk.asarray(h), nk.asarray(x))[1]))
        return nk.grad(lambda w: nk.sum(first(w) ** 2))(w)

    assert_matches(second(nk.scan), second(unrolled).numpy())


def test_zeros_are_not_passed_back_where_nothing_has_a_gradient():
    def f(x):
        (total, _), _ = nk.scan(lambda c, x: ((c[0] + x, nk.sqrt(c[1] * x)), None), (0.0, 0.0), x)
        return total

    assert_matches(nk.jit(nk.grad(f))(np.ones(3)), np.ones(3))


@pytest.mark.ranks(3)
def test_trees_numbers_and_a_length(compiled):
    def step(carry, x):
        total = carry["total"] + x["a"] * scale
        return {"total": total, "count": carry["count"] + 1}, [total, None, nk.max(x["b"]) + carry["count"]]

    a, b, scale = np.arange(7, dtype="f4"), np.arange(21).reshape(7, 3), 2
    carry, (totals, nothing, tops) = nk.scan(step, {"total": 0, "count": 0}, {"a": a, "b": nk.asarray(b, sbp=S(0))})
    assert (carry["total"].dtype, carry["count"].dtype, nothing) == (nk.float32, nk.int64, None)
    assert (float(carry["total"]), int(carry["count"])) == (42, 7)
    assert_matches(totals, np.cumsum(a * 2))
    assert_matches(tops, b.max(1) + np.arange(7))
    pair, numbers = nk.scan(lambda c, _: ((c[1], c[0] + c[1]), c[0]), (0, 1), length=8)
    assert numbers.numpy().tolist() == [0, 1, 1, 2, 3, 5, 8, 13] and list(map(int, pair)) == [21, 34]
    assert nk.scan(lambda c, x: (c, x * 2), None, a)[0] is None
    assert nk.scan(lambda c, _: (c, 3), None, length=2)[1].numpy().tolist() == [3, 3]
    assert nk.scan(lambda c, x: (c.astype(nk.float64) + x, None), 0.0, a)[0].dtype == nk.float64


def test_numbers_take_the_dtypes_that_a_plain_loop_settles_on():
    x = np.arange(4, dtype="f4")
    for first in (0, 0.0):
        carry, _ = nk.scan(lambda c, x: ((c[1], c[2], c[0] + c[2] + x), None), (first,) * 3, x)
        assert_matches(nk.stack(carry), np.array([1, 3, 6], "f4"))
    carry, _ = nk.scan(lambda c, _: ((c[1], c[2], c[2] + 0.5), None), (0, 0, 0), length=3)
    assert list(map(float, carry)) == [0.5, 1, 1.5]
    assert_matches(nk.scan(lambda c, x: (2, c), x[1], x)[1], np.array([1, 2, 2, 2], "f4"))
    assert_matches(nk.scan(lambda c, _: (~c, c), True, length=3)[1], [True, False, True])
    assert_matches(nk.scan(lambda c, _: (c + 1, 1 / c), 0, length=3)[1], [np.inf, 1, 0.5])


@pytest.mark.ranks(3)
def test_arrays_and_numbers_go_where_the_captured_tensors_are(rng):
    w, b, h, xs = arguments(rng)
    last = nk.Placement(DEVICE, [nk.world_size() - 1])
    weights = nk.asarray(w, placement=last)
    found = [
        nk.scan(cell(nk, weights, b), h, xs)[1],
        nk.scan(lambda _, x: (None, x @ weights), None, xs)[1],
        nk.scan(lambda c, _: (c + nk.sum(weights), None), 0, length=2)[0],
    ]
    for x, expected in zip(found, [looped(cell(np, w, b), h, xs)[1], xs @ w, 2 * w.sum()], strict=True):
        assert x.placement == last
        assert_matches(x.to(nk.Placement(DEVICE)), expected)


@pytest.mark.ranks(3, 1)
def test_keys_in_the_carry_give_the_plain_loops_draws():
    def step(carry, x):
        key, own = nk.random.split(carry[1])
        return (nk.nn.dropout(carry[0] + x, 0.5, own), key), carry[0]

    x = nk.ones((4, 7), sbp=S(1))
    found, expected = (scan(step, (x[0], nk.random.key(1)), x)[1] for scan in (nk.scan, unrolled))
    assert_matches(found, expected.numpy(), 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "optimizer",
    [
        nk.optim.AdamW(nk.optim.CosineSchedule(0.1, steps=4, warmup=2, final=0.01)),
        nk.optim.SGD(nk.optim.LinearSchedule(0.1, steps=3), momentum=0.9, dampening=0.5),
        nk.optim.SGD(lambda step: 0.1 / (step + 1)),
    ],
)
def test_an_optimizers_steps_can_be_scanned(optimizer, rng, setting):
    setting("NKERN_TARGET", "numpy")

    def step(carry, x):
        value, g = nk.value_and_grad(lambda w: nk.mean((x @ w - 1) ** 2))(carry[0])
        return optimizer.update(g, carry[1], carry[0], max_norm=1.0), value

    w, _, _, x = (nk.asarray(x.astype("f4"), sbp=S(-1)) for x in arguments(rng))
    (found, state), _ = nk.scan(step, (w, optimizer.init(w)), x)
    (expected, _), _ = unrolled(step, (w, optimizer.init(w)), x)
    assert_matches(found, expected.numpy())
    assert int(state["step"]) == len(x)


SCALE = [1.0]


def scaled(total, x):
    return total * SCALE[0] + x, None


def test_eager_calls_of_a_global_function_share_a_plan_that_sees_what_it_captures():
    with warnings.catch_warnings():
        warnings.simplefilter("error", nk.RetraceWarning)
        for scale in range(20):
            SCALE[0] = float(scale)
            assert float(nk.scan(scaled, 1.0, np.ones(2))[0]) == scale * scale + scale + 1


def test_an_eager_call_does_not_keep_a_closures_tensors():
    def scanned():
        w = nk.ones(3)
        nk.scan(lambda c, x: (c + x * w, None), w, np.ones(2))
        return weakref.ref(w)

    assert scanned()() is None


def test_no_steps_leave_the_carry_and_have_a_gradient():
    h, ys = nk.scan(cell(nk, np.eye(5), 0), np.ones((4, 5)), np.ones((0, 4, 5)))
    assert_matches(h, np.ones((4, 5)))
    assert ys.shape == (0, 4)
    assert_matches(nk.jit(nk.grad(lambda h: nk.scan(lambda c, _: (c * c, None), h, length=0)[0]))(3.0), 1.0)


@pytest.mark.ranks(3)
def test_a_stencil_is_updated_in_place_call_after_call(compiled):
    def step(u, _):
        u[1:-1] = u[1:-1] + rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u, None

    @nk.jit(donate=0)
    def advance(u):
        return nk.scan(step, u, length=3)[0]

    rate, expected = 0.2, np.sin(np.arange(22.0)).reshape(11, 2)
    u = nk.asarray(expected, sbp=S(0))
    for _ in range(310):
        u = advance(u)
        for _ in range(3):
            step(expected, None)
    assert_matches(u, expected)
    assert u.sbp == (S(0),)


def test_run_time_numbers_reach_the_body():
    @nk.jit
    def f(x, table, at, scale):
        return nk.scan(lambda c, x: (c * scale + x * table[at], None), 0.0, x)[0]

    for at, scale in [(0, 0.5), (2, 2.0)]:
        table = np.arange(1.0, 4)
        assert float(f(np.ones(3), table, at, scale)) == table[at] * (1 + scale + scale**2)


def test_half_types_gradients_are_summed_in_float32():
    gradient = nk.grad(lambda w: nk.sum(nk.scan(lambda c, _: (c, w * 1), None, length=1024)[1].astype(nk.float32)))
    assert float(nk.jit(gradient)(nk.ones((), nk.bfloat16))) == 1024


def plan_of(length):
    line = nk.Placement("cpu", range(3))
    w, h = TensorSpec.create((64, 64), nk.float32, line), TensorSpec.create((7, 64), nk.float32, line, S(0))
    xs = TensorSpec.create((length, 7, 64), nk.float32, line, S(1))
    return nk.jit(nk.grad(lambda w, h, xs: nk.sum(nk.scan(cell(nk, w, 0), h, xs)[1]))).explain(w, h, xs)


def test_the_plan_does_not_grow_with_the_length():
    short, long = plan_of(2), plan_of(100_000)
    assert len(short.steps) == len(long.steps) and len(short.kernels) == len(long.kernels)
    assert [step.kind for step in long.collectives] == ["all_reduce"] and long.traffic == short.traffic
    assert long.seconds / short.seconds > 10_000 and "100,000 x the next" in repr(long)
    # Only the carries are kept for the backward pass.
    assert long.memory["temporaries"] < 1.02 * 100_000 * 3 * 64 * 4


@pytest.mark.ranks(3)
def test_a_bad_index_in_one_step_is_raised_on_every_rank():
    table, ids = nk.arange(6.0), nk.asarray([[0, 1, 2], [3, 9, 4], [0, 0, 0]], sbp=S(1))
    with pytest.raises(IndexError, match="9"):
        float(nk.scan(lambda c, ids: (nk.sin(c + nk.sum(table[ids])), None), 0.0, ids)[0])
    assert float(nk.sum(table)) == 15


@pytest.mark.ranks(3)
def test_ranks_that_scan_different_numbers_are_stopped(several):
    x = nk.asarray(np.ones((3, 6)), sbp=S(1))
    for scale, length in [(1.0 + nk.rank(), 3), (1.0, 3 + nk.rank())]:
        with pytest.raises(DivergenceError):
            (a, _), _ = nk.scan(lambda c, _: ((c[1], c[1] * scale), None), (x, x), length=length)  # noqa: B023
            float(nk.sum(a))


@pytest.mark.ranks(3)
def test_ranks_outside_the_placement_take_no_part():
    last = nk.Placement("cpu", [nk.world_size() - 1])
    total, _ = nk.scan(lambda c, x: (c + x, x), 0, nk.arange(5, placement=last))
    assert int(total.to(nk.Placement("cpu"))) == 10


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("is_summed_inside", [False, True])
def test_a_scan_in_micro_batches_is_divided_by_the_whole_batchs_count(is_summed_inside, rng, setting):
    setting("NKERN_TARGET", "numpy")
    w, x, mask = rng.normal(size=(5, 5)), rng.normal(size=(7, 4, 5)), (rng.random((7, 4)) < 0.6) * 1.0

    def f(w, x, mask):
        def step(carry, row):
            h, y = cell(nk, w, 0)(carry[0], row[0])
            return (h, carry[1] + nk.sum(y * row[1])), y

        (_, total), ys = nk.scan(step, (x[:, 0], nk.zeros(())), (x.transpose(1, 0, 2), mask.T))
        return (total if is_summed_inside else nk.sum(ys.T * mask)) / nk.sum(mask)

    tensors = nk.asarray(w), nk.asarray(x, sbp=S(0)), nk.asarray(mask, sbp=S(0))
    found, expected = (nk.jit(nk.value_and_grad(g))(*tensors) for g in (nk.micro_batched(f, 3), f))
    for a, b in zip(found, expected, strict=True):
        assert_matches(a, b.numpy())


def test_rows_that_only_the_first_carry_holds_are_counted_over_the_whole_batch(rng):
    def f(w, x):
        _, ys = nk.scan(lambda h, _: (nk.broadcast_to(w, h.shape), h), x, length=2)
        return nk.sum(ys**3) / nk.sum(ys**2)

    w, x = nk.asarray(rng.normal(size=3)), nk.asarray(rng.normal(size=(7, 3)))
    assert_matches(nk.micro_batched(f, 3)(w, x), f(w, x).numpy())

    def nonlinear(w, x):
        _, ys = nk.scan(lambda c, _: (nk.sum(x), nk.exp(c)), nk.sum(x) / nk.sum(x * x), length=2)
        return nk.sum(ys)

    with pytest.raises(nk.UnsupportedError, match="no mean over micro-batches"):
        nk.micro_batched(nonlinear, 3)(w, x)


X = np.ones((4, 2))


def leaking(x):
    kept = []
    nk.scan(lambda c, x: (c, kept.append(x * 2)), None, x)
    return kept[0]


def counting(x):
    count = nk.zeros(1)
    nk.scan(lambda c, x: (c, count.__iadd__(1)), None, x)
    return count


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nk.scan(3, 0, X), "not a function"),
        (lambda: nk.scan(lambda c, x: (c, x), 0), "neither xs nor a length"),
        (lambda: nk.scan(lambda c, x: (c, x), 0, (X, X[:3])), r"lengths \[3, 4\]"),
        (lambda: nk.scan(lambda c, x: (c, x), 0, X, length=5), r"lengths \[4, 5\]"),
        (lambda: nk.scan(lambda c, x: (c, x), 0, length=-1), "not negative"),
        (lambda: nk.scan(lambda c, x: (c, x), 0, 1.0), "has no rows"),
        (lambda: nk.scan(lambda c, x: c + x, X[0], X), "not a pair"),
        (lambda: nk.scan(lambda c, x: (c + x, x), 0.0, X), r"shape \(\) comes back with shape \(2,\)"),
        (lambda: nk.scan(lambda c, x: (c + x, x), np.zeros(2, "f4"), X), "float32 comes back as float64"),
        (lambda: nk.scan(lambda c, x: (x, c), -1, X[0].astype("u1")), "-1 does not fit uint8"),
        (lambda: nk.scan(lambda c, x: ((c, c), x), X[0], X), "tree of init"),
        (lambda: nk.scan(lambda c, x: (c[0], x), (X[0], X[0]), X), "tree of init"),
        (lambda: nk.scan(lambda c, x: (c, x.__imul__(2)), None, X), "assigns into a row of xs"),
        (lambda: nk.jit(counting)(X), "Put that tensor in the carry"),
        (lambda: nk.jit(leaking)(X), "used outside it"),
        (lambda: nk.scan(lambda c, x: (c + np.random.rand(), x), X[0], X), "random"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(nk.Error, match=message):
        call()


def test_eager_calls_that_are_each_planned_anew_are_told_to_use_jit():
    with pytest.warns(nk.RetraceWarning, match="scan is called outside jit"):
        for scale in range(20):
            assert (
                float(nk.scan(lambda total, x, scale=scale: (total + scale * x, None), 0.0, np.ones(2))[0]) == 2 * scale
            )
