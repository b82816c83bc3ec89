"""`vmap`: its arguments, its layouts, and what it composes with."""

import dataclasses

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk

pytestmark = pytest.mark.ranks(1, 3, 2)

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(7, 3)), RNG.normal(size=(7, 3)), RNG.normal(size=(3, 3))
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def nothing_compiled(setting, request):
    if "compiled" not in request.node.name:
        setting("NKERN_TARGET", "numpy")


def split(x, axis=0):
    return nk.asarray(x, sbp=nk.S(axis))


@dataclasses.dataclass
class Particle:
    place: object
    mass: object


@both_ways
def test_trees_of_axes(wrap):
    def f(p, extra, scale, *, shift):
        return {"moment": p.place * p.mass * scale + shift, "same": extra["w"] * 2, "one": 1.0, "none": None}, extra[
            "y"
        ]

    in_axes = [Particle(-1, None), {"y": 0, "w": None}, None]
    out_axes = ({"moment": 1, "same": None, "one": 0, "none": None}, -1)
    mapped = wrap(nk.vmap(f, in_axes, out_axes))
    found, y = mapped(Particle(split(X.T), 2.0), {"w": W, "y": Y}, 3, shift=nk.arange(7.0))
    assert_matches(found["moment"], 6 * X.T + np.arange(7))
    assert_matches(found["same"], 2 * W)
    assert_matches(found["one"], np.ones(7))
    assert_matches(y, Y.T)
    assert found["none"] is None


def test_shared_numbers_and_objects_are_passed_as_they_are():
    class Options:
        power = 2

    def f(x, count, options):
        return sum(x**options.power * k for k in range(count))

    assert_matches(nk.vmap(f, (0, None, None))(X, 3, Options()), 3 * X**2)
    mapped = nk.vmap(lambda x, count: x[:count], (0, None))
    for count in (1, 2):
        assert_matches(mapped(X, count), X[:, :count])


def test_nested_and_empty():
    distances = nk.vmap(nk.vmap(lambda a, b: nk.linalg.norm(a - b), (None, 0)), (0, None))
    assert_matches(distances(split(X), split(Y[:4])), np.linalg.norm(X[:, None] - Y[:4], axis=2))
    captured = nk.vmap(lambda a: nk.vmap(lambda b: nk.searchsorted(nk.sort(a), b))(Y))(split(X))
    assert_matches(captured, np.array([np.searchsorted(np.sort(a), Y) for a in X]))
    for count in (0, 1):
        assert_matches(nk.vmap(lambda x: nk.cumsum(W @ x))(split(X[:count])), np.cumsum(X[:count] @ W.T, 1))


@nk.op("n, n -> n", whole="n", gradient=lambda g, x, w: (g[::-1] * w, g[::-1] * x))
def reversed_product(x, w):
    assert x.ndim == 1
    return (x * w)[::-1]


def busy(x, w, i):
    x = x.copy()
    x[i] = nk.random.normal(nk.random.fold_in(nk.random.key(0), i), (), x.dtype)
    x[1:] += nk.cumsum(x)[:-1]
    y = nk.nn.softmax(w @ nk.sort(x)) + nk.linalg.solve(w + nk.diag(x), x) + nk.fft.fft(x).real
    return reversed_product(y, w[0])[i] + nk.scan(lambda c, v: (c * v + y, None), nk.zeros_like(x), x)[0]


def test_a_split_mapped_axis_stays_split_and_sends_nothing_when_compiled():
    i = np.arange(7) % 3
    mapped = nk.jit(nk.vmap(busy, (0, None, 0)))
    arguments = split(X), nk.asarray(W), split(i)
    assert mapped.explain(*arguments).collectives == []
    found = mapped(*arguments)
    assert found.spec.cuts == arguments[0].spec.cuts and found.sbp == (nk.S(0),)
    assert_matches(
        found, [busy(nk.asarray(x), nk.asarray(W), nk.asarray(at)).numpy() for x, at in zip(X, i, strict=True)], 1e-9
    )


def test_the_examples_of_a_shared_matrix_are_one_matmul_and_one_solve():
    plan = nk.jit(nk.vmap(lambda x: nk.linalg.solve(W, W @ x))).job(nk.asarray(X))._names.graph.values
    shapes = {x.op.name: x.shape for x in plan if x.op.name in ("matmul", "call")}
    assert shapes == {"matmul": (7, 3), "call": (3, 7)}


@both_ways
def test_users_ops_and_their_gradients(wrap):
    def loss(x, w):
        return nk.sum(nk.vmap(reversed_product, (0, None))(x, w) * Y)

    for_x, for_w = wrap(nk.grad(loss, (0, 1)))(split(X), nk.asarray(W[0]))
    assert_matches(for_x, Y[:, ::-1] * W[0])
    assert_matches(for_w, (Y[:, ::-1] * X).sum(0))
    table = wrap(nk.vmap(nk.vmap(reversed_product, (None, 0)), (0, None)))(split(X), W)
    assert_matches(table, (X[:, None] * W)[..., ::-1])


def test_an_op_with_leading_axes_gets_all_the_examples_at_once():
    shapes = []

    @nk.op("... n, ... -> ... n", whole="n")
    def scaled_sums(x, scale):
        shapes.append((x.shape, scale.shape))
        return np.cumsum(x, -1) * scale[..., None]

    found = nk.vmap(scaled_sums, (None, 0))(W, nk.asarray(X[:, 0]))
    assert_matches(found, np.cumsum(W, 1) * X[:, :1, None])
    assert shapes == [((3, 3), (7, 1))]


@pytest.mark.cpu
def test_a_halo_is_exchanged_for_every_example():
    @nk.op("n -> n", halo={"n": 1})
    def smoothed(x):
        return np.convolve(x, [1.0, 2.0, 1.0])[1:-1] if x.size else x

    assert_matches(nk.vmap(smoothed)(split(X.T, 1)), [np.convolve(x, [1, 2, 1], "same") for x in X.T])


@both_ways
def test_a_custom_gradient_is_each_examples_own(wrap):
    @nk.custom_gradient
    def clipped(x, w):
        slope = nk.cos(x)
        return nk.sin(x) * w, lambda g: (g * slope * w, g / nk.linalg.norm(g))

    def loss(x, w):
        return nk.sum(nk.vmap(nk.recompute(clipped), (0, None))(x, w) * Y)

    for_x, for_w = wrap(nk.grad(loss, (0, 1)))(split(X), nk.asarray(W[0]))
    assert_matches(for_x, Y * np.cos(X) * W[0])
    assert_matches(for_w, (Y / np.linalg.norm(Y, axis=1, keepdims=True)).sum(0))


def test_recomputation_survives():
    def matmuls(wrap):
        loss = lambda w: nk.sum(nk.vmap(wrap(lambda x: nk.tanh(nk.tanh(w @ x) @ w)))(X) ** 2)  # noqa: E731
        gradient = nk.jit(nk.grad(loss))
        return gradient(W).numpy(), str(gradient.explain(W)).count("matmul again")

    (plain, none), (recomputed, some) = matmuls(lambda f: f), matmuls(nk.recompute)
    assert none == 0 < some
    assert_matches(recomputed, plain)


@both_ways
def test_keys(wrap):
    keys = nk.random.split(nk.random.key(1), 5)
    expected = [nk.random.normal(key, (4,)).numpy() for key in keys]
    np.testing.assert_array_equal(wrap(nk.vmap(lambda key: nk.random.normal(key, (4,))))(keys).numpy(), expected)
    made = nk.vmap(nk.random.key)(nk.arange(5, sbp=nk.S(0)))
    found = wrap(nk.vmap(lambda key: nk.random.permutation(nk.random.split(key)[1], 6)))(made)
    assert found.tolist() == [nk.random.permutation(nk.random.split(nk.random.key(n))[1], 6).tolist() for n in range(5)]


@both_ways
def test_a_write_to_an_example_reaches_the_argument(wrap):
    def f(x):
        tail = x[1:]
        x *= 2
        return tail

    x = split(X.T)
    assert_matches(wrap(nk.vmap(f, 1))(x), 2 * X[:, 1:])
    assert_matches(x, 2 * X.T)

    def loss(x):
        nk.vmap(f)(x)
        return nk.sum(x * x)

    assert_matches(wrap(nk.grad(loss))(split(X)), 8 * X)


def test_repeated_calls_trace_once_and_follow_what_is_captured_when_compiled(capsys):
    state = {"w": nk.asarray(W[0])}

    def f(x):
        print("traced")
        return x * state["w"]

    mapped = nk.vmap(f)
    x = split(X)
    for _ in range(320):
        state["w"] = state["w"] + 1
        found = mapped(x)
    assert_matches(found, X * (W[0] + 320))
    assert capsys.readouterr().out.count("traced") <= 2


def test_it_plans_as_many_kernels_as_a_batch_written_by_hand():
    def loss(w, x):
        return nk.sum(nk.nn.softmax(nk.tanh(x @ w) @ w) ** 2, axis=-1)

    plans = [
        nk.jit(nk.grad(lambda w, x, f=f: f(w, x).sum())).explain(nk.asarray(W), split(X))
        for f in (loss, nk.vmap(loss, (None, 0)))
    ]
    by_hand, mapped = ((len(plan.kernels), len(plan.collectives)) for plan in plans)
    assert mapped == by_hand


def shared_write(x, total):
    total += x


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: nk.vmap(nk.add)(X, W), nk.ShapeError, "7 in argument 0, 3 in argument 1"),
        (lambda: nk.vmap(nk.add)(X, 2.0), nk.ShapeError, "argument 1 is a number"),
        (lambda: nk.vmap(nk.sin, None)(X), nk.ArgumentError, "no argument is mapped"),
        (lambda: nk.vmap(nk.sin, (0, 0))(X), nk.ArgumentError, "2 entries, for 1 positional"),
        (lambda: nk.vmap(nk.sin, ({"a": 0},))(X), nk.ArgumentError, "in_axes does not have the tree"),
        (lambda: nk.vmap(nk.sin, 2)(X), nk.AxisError, "in_axes is 2 for argument 0"),
        (lambda: nk.vmap(nk.sin, 0, 2)(X), nk.AxisError, "out_axes is 2"),
        (lambda: nk.vmap(nk.sin, 0, None)(X), nk.ArgumentError, "depends on the example"),
        (lambda: nk.vmap(nk.sin, "0"), nk.ArgumentTypeError, "in_axes holds '0'"),
        (lambda: nk.vmap(X), nk.ArgumentTypeError, "is not a function"),
        (lambda: nk.vmap(lambda x: "text")(X), nk.ArgumentTypeError, "returned a str"),
        (lambda: nk.vmap(lambda x: x if x[0] > 0 else -x)(X), nk.TracingError, "test_vmap.py"),
        (lambda: nk.vmap(shared_write, (0, None))(X, nk.zeros(3)), nk.UnsupportedError, "its examples share"),
        (lambda: nk.vmap(lambda x, i: x[i])(X, np.arange(7)).numpy(), nk.IndexingError, "out of range"),
        (
            lambda: nk.vmap(nk.micro_batched(lambda w, x: nk.mean(w * x), 2), (0, None))(W, X),
            nk.UnsupportedError,
            "micro",
        ),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_inside_micro_batches():
    loss = nk.micro_batched(lambda w, x: nk.mean(nk.vmap(lambda row: nk.sum(nk.sin(w @ row)))(x)), 2)
    assert_matches(nk.grad(loss)(nk.asarray(W), split(X)), np.cos(X @ W.T).T @ X / 7)
