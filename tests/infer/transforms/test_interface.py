"""What `grad` takes and gives, the ways to change a gradient, and the errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layouts import address, assert_matches

import nkern as nk
from nkern import B, S

pytestmark = pytest.mark.ranks

X = np.arange(1.0, 16).reshape(5, 3) / 8


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return nk.jit if request.param == "jit" else lambda f: f


def test_trees_and_auxiliary_outputs(mode):
    def f(tree, scale, x):
        y = x * tree["w"][0] + tree["b"]
        return nk.sum(y * y) * scale, {"y": y, "rows": 5}

    tree = {"w": [nk.asarray(X, sbp=S(1)), nk.ones(2, nk.float16)], "b": nk.ones(3)}
    (value, aux), (grads, for_scale) = mode(nk.value_and_grad(f, (0, 1), has_aux=True))(
        tree, 0.5, nk.asarray(X, sbp=S(0))
    )
    y = X * X + 1
    for found, expected in [(value, (y * y).sum() / 2), (aux["y"], y), (grads["w"][0], y * X), (grads["b"], y.sum(0))]:
        assert_matches(found, expected)
    assert_matches(for_scale, (y * y).sum())
    assert_matches(grads["w"][1], np.zeros(2, np.float16))
    assert (aux["rows"], list(grads), grads["w"][0].sbp, grads["b"].sbp) == (5, ["w", "b"], (S(1),), (B,))


def test_stop_gradient_and_nested_closures(mode):
    x = nk.asarray(X, sbp=S(0))
    assert_matches(mode(nk.grad(lambda x: nk.sum(x * nk.stop_gradient({"x": x})["x"])))(x), X)
    # The inner gradient must not take the outer argument for its own.
    assert_matches(mode(nk.grad(lambda x: nk.sum(x * nk.grad(lambda y: nk.sum(x * y * y))(x))))(x), 6 * X * X)
    assert float(mode(nk.grad(nk.grad(nk.grad(nk.sin))))(0.5)) == pytest.approx(-np.cos(0.5))


def test_custom_gradients(mode):
    @nk.custom_gradient
    def clipped(x, bound):
        return x * 3, lambda g: (nk.clip(g, -bound, bound) * x, None)

    x, gradient = nk.asarray(X, sbp=S(0)), nk.grad(lambda x: nk.sum(clipped(x, 1.0) * X))
    assert_matches(mode(gradient)(x), np.minimum(X, 1) * X)
    assert_matches(mode(nk.grad(lambda x: nk.sum(gradient(x))))(x), np.minimum(X, 1))
    with pytest.raises(nk.TracingError, match="not its argument"):
        mode(nk.grad(lambda w: nk.sum(nk.custom_gradient(lambda x: (x * w, lambda g: g))(x))))(x)
    with pytest.raises(nk.ShapeError, match="gave shape"):
        mode(nk.grad(lambda x: nk.sum(nk.custom_gradient(lambda x: (x * 2, lambda g: g[0]))(x))))(x)


@pytest.mark.parametrize(
    "f, argument, options, error, message",
    [
        (nk.exp, X, {}, nk.ShapeError, "one number"),
        (lambda x: nk.sum(nk.linspace(x[0, 0], 2, 3)), X, {}, nk.TracingError, "tensor"),
        (nk.sum, X.astype(int), {}, nk.DTypeError, "no gradient"),
        (nk.argmax, X, {}, nk.DTypeError, "needs a float"),
        (nk.sum, X, {"argnums": 1}, nk.ArgumentError, "argnums"),
        (nk.sum, X, {"has_aux": True}, nk.ArgumentTypeError, "pair"),
        (lambda x: np.sum(x.numpy()), X, {}, nk.TracingError, "tensor"),
    ],
)
def test_errors(f, argument, options, error, message, mode):
    with pytest.raises(error, match=message):
        mode(nk.grad(f, **options))(nk.asarray(argument, sbp=S(0)))


def test_disabled_boxing_lets_a_weights_gradient_be_reduced(mode):
    x, w = nk.disable_boxing(nk.asarray(X, sbp=S(0))), nk.ones(3)
    assert_matches(mode(nk.grad(lambda w, x: nk.sum(x * nk.exp(w))))(w, x), X.sum(0) * np.e)


@pytest.mark.cpu
def test_an_eager_gradient_leaves_other_threads_compiled():
    traces = []
    doubled = nk.jit(lambda x: traces.append(1) or x * 2)

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(doubled, [nk.ones(2)] * 5))
            assert len(traces) == 1
            return nk.sum(pool.submit(doubled, x).result())

    assert_matches(nk.grad(f)(nk.ones(3)), np.full(3, 2.0))


def test_many_slices_each_touch_only_their_own_part():
    def f(x):
        return sum(nk.sum(x[row] * x[row]) for row in range(40))

    x = np.arange(4000.0).reshape(40, 100)
    assert_matches(nk.jit(nk.grad(f))(nk.asarray(x, sbp=S(0))), 2 * x)
    kernels = [member for step in nk.jit(nk.grad(f)).explain(x).kernels for member in step.members]
    assert sum(kernel.views[-1].size for kernel in kernels) < 8 * x.size


@pytest.mark.parametrize(
    "optimizer",
    [
        nk.optim.SGD(0.1),
        nk.optim.SGD(0.1, 0.9, dampening=0.3, weight_decay=0.1),
        nk.optim.SGD(0.1, 0.8, nesterov=True),
        nk.optim.AdamW(0.1, (0.8, 0.9), 1e-3, 0.2),
    ],
    ids=["plain", "momentum", "nesterov", "adamw"],
)
def test_optimizers_follow_their_formulas(optimizer, mode, rng, target):
    p, first, second = X, 0, 0
    params = {"p": nk.asarray(X, sbp=S(0)), "half": nk.asarray(X, nk.bfloat16), "frozen": nk.ones(2)}
    state, update = optimizer.init(params), mode(optimizer.update)
    for step in range(1, 5):
        g, lr = rng.normal(size=X.shape), 0.1 / step
        grads = {"p": nk.asarray(g, sbp=nk.P), "half": nk.asarray(g, nk.bfloat16), "frozen": None}
        params, state = update(grads, state, params, lr)
        if isinstance(optimizer, nk.optim.AdamW):
            first, second = 0.8 * first + 0.2 * g, 0.9 * second + 0.1 * g * g
            p = p * (1 - lr * 0.2) - lr * first / (1 - 0.8**step) / (np.sqrt(second / (1 - 0.9**step)) + 1e-3)
        else:
            g = g + optimizer.weight_decay * p
            first = g if step == 1 else optimizer.momentum * first + (1 - optimizer.dampening) * g
            p = p - lr * (g + optimizer.momentum * first if optimizer.nesterov else first)
    assert_matches(params["p"], p)
    assert_matches(params["half"], p.astype(nk.bfloat16), 3e-2)
    assert (params["p"].sbp, params["frozen"].numpy().tolist(), state["step"]) == ((S(0),), [1, 1], 4)


def test_a_donated_update_is_one_launch_and_works_in_place(compiled):
    optimizer, params = nk.optim.AdamW(), [nk.ones(100 + size, nk.float32, sbp=S(0)) for size in range(200)]
    grads, state, step = [p * 2 for p in params], optimizer.init(params), nk.jit(optimizer.update, donate=(1, 2))
    plan, before = (
        step.explain(grads, state, params),
        [address(x) for x in (*params, *state["mean"], *state["square"])],
    )
    assert ([len(x.members) for x in plan.steps], plan.memory["results"], plan.arena) == ([200], 0, 0)
    params, state = step(grads, state, params)
    assert sorted(address(x) for x in (*params, *state["mean"], *state["square"])) == sorted(before)
    assert_matches(params[-1], np.full(299, 1 - 1e-5 - 1e-3, np.float32), 1e-6)


def test_optimizers_refuse_bad_input():
    optimizer, params = nk.optim.AdamW(), [nk.ones(3)]
    state = optimizer.init(params)
    for call in [
        lambda: nk.optim.SGD(-1),
        lambda: nk.optim.AdamW(betas=(0.9, 1)),
        lambda: optimizer.init([nk.ones(3, nk.int32)]),
        lambda: optimizer.update([nk.ones(4)], state, params),
        lambda: optimizer.update({"a": nk.ones(3)}, state, params),
        lambda: optimizer.update(params, params, state),
        lambda: optimizer.update(params, {**state, "step": -1}, params),
        lambda: nk.jit(optimizer.update)(params, {**state, "step": nk.asarray(3)}, params),
    ]:
        with pytest.raises(nk.Error):
            call()
