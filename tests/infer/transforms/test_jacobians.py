"""`vjp`, `jvp`, `jacobian` and `hessian`, beside formulas and finite differences."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk

pytestmark = pytest.mark.ranks(1, 3, 2)

RNG = np.random.default_rng(0)
X, T, W = RNG.normal(size=5), RNG.normal(size=5), RNG.normal(size=(4, 5))
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def nothing_compiled(setting):
    setting("NKERN_TARGET", "numpy")


def split(x):
    return nk.asarray(x, sbp=nk.S(0))


def differences(f, x, step=1e-5):
    """Return the Jacobian of a function of one array."""
    units = np.eye(x.size).reshape(-1, *x.shape)
    columns = [(np.asarray(f(x + step * unit)) - np.asarray(f(x - step * unit))) / (2 * step) for unit in units]
    return np.stack(columns, -1).reshape(*columns[0].shape, *x.shape)


def layer(x):
    return nk.tanh(W @ x)


LAYER = (1 - np.tanh(W @ X) ** 2)[:, None] * W


def recurrence(x):
    last, steps = nk.scan(lambda c, v: (nk.sin(c * v) + x[0], c * c), x[1], x)
    return steps * last


def plain_recurrence(x):
    carries = [x[1]]
    for v in x:
        carries.append(np.sin(carries[-1] * v) + x[0])
    return np.array(carries[:-1]) ** 2 * carries[-1]


@both_ways
def test_vjp_of_trees(wrap):
    def f(params, scale):
        y = layer(params["x"])
        return {"y": y * scale, "again": [y, y], "best": nk.argmax(y), "constant": 1.0}, "aux"

    def used(x):
        result, pull, aux = nk.vjp(f, {"x": x, "unused": x}, 2.0, has_aux=True)
        assert aux == "aux"
        result["y"] *= 0
        first = pull({"y": T[:4], "again": [T[:4], T[1:]], "best": None, "constant": 5.0})
        return first, pull({"y": None, "again": [T[:4], None], "best": 0, "constant": None})

    (for_params, for_scale), (second, _) = wrap(used)(split(X))
    assert_matches(for_params["x"], (3 * T[:4] + T[1:]) @ LAYER)
    assert_matches(for_params["unused"], np.zeros(5))
    assert_matches(for_scale, np.tanh(W @ X) @ T[:4])
    assert_matches(second["x"], T[:4] @ LAYER)
    assert second["x"].sbp == (nk.S(0),)


@both_ways
@pytest.mark.parametrize("f, plain", [(layer, lambda x: np.tanh(W @ x)), (recurrence, plain_recurrence)])
def test_every_way_to_a_jacobian(wrap, f, plain):
    def by_rows(x):
        y, pull = nk.vjp(f, x)
        return nk.vmap(pull)(np.eye(y.size))[0]

    def by_columns(x):
        return nk.vmap(lambda t: nk.jvp(f, (x,), (t,))[1], out_axes=1)(np.eye(5))

    def one_by_one(x):
        return nk.stack([nk.jvp(f, (x,), (t,))[1] for t in np.eye(5)], axis=1)

    for way in (by_rows, by_columns, one_by_one, nk.jacobian(f), nk.jacobian(f, forward=True)):
        assert_matches(wrap(way)(split(X)), differences(plain, X), 1e-7, way.__name__)


@both_ways
def test_every_way_to_a_second_derivative(wrap):
    def f(x):
        return nk.sum(nk.vmap(nk.recompute(recurrence))(nk.stack([x, nk.cumsum(x) / 3])))

    expected = differences(lambda x: nk.grad(f)(nk.asarray(x)).numpy(), X)
    x = split(X)
    assert_matches(wrap(nk.hessian(f))(x), expected, 1e-6)
    assert_matches(wrap(lambda x: nk.jvp(nk.grad(f), (x,), (T,))[1])(x), expected @ T, 1e-6)
    assert_matches(wrap(nk.grad(lambda x: nk.jvp(f, (x,), (T,))[1]))(x), expected @ T, 1e-6)
    assert_matches(wrap(lambda x: nk.vjp(nk.grad(f), x)[1](T)[0])(x), expected @ T, 1e-6)
    twice = wrap(lambda x: nk.jvp(lambda x: nk.jvp(f, (x,), (T,))[1], (x,), (T,))[1])
    assert_matches(twice(x), T @ expected @ T, 1e-6)


@both_ways
def test_nested_derivatives_keep_their_directions_apart(wrap):
    def outer(x):
        return x * nk.jvp(lambda y: x + y, (x,), (1.0,))[1]

    assert float(wrap(lambda x: nk.jvp(outer, (x,), (1.0,))[1])(nk.asarray(2.0))) == 1


@both_ways
@pytest.mark.parametrize("forward", [False, True])
def test_the_tree_of_a_jacobian(wrap, forward):
    def f(params, x, unused):
        return (params["w"] @ x, params["b"] * x[0]), x * 2

    jacobian = nk.jacobian(f, (0, -2), has_aux=True, forward=forward)
    (first, second), aux = wrap(jacobian)({"w": split(W), "b": 3.0}, X, 1)
    assert_matches(first[0]["w"], np.eye(4)[:, :, None] * X)
    assert_matches(first[0]["b"], np.zeros(4))
    assert_matches(first[1], W)
    assert_matches(second[0]["b"], X[0])
    assert_matches(second[1], 3 * np.eye(5)[0])
    assert_matches(aux, 2 * X)


def test_an_eager_function_may_branch_and_select():
    def f(x):
        return nk.sum(x[x > 0] ** 3) if x.sum() < 100 else x[0]

    x = split(X)
    assert_matches(nk.jacobian(f)(x), 3 * X**2 * (X > 0))
    assert_matches(nk.hessian(f)(x), np.diag(6 * X * (X > 0)))
    assert_matches(nk.jvp(f, (x,), (T,))[1], 3 * X**2 * (X > 0) @ T)
    assert_matches(nk.grad(lambda x: nk.jacobian(f)(x) @ T)(x), 6 * X * (X > 0) * T)


@pytest.mark.parametrize("forward", [False, True])
def test_complex_numbers(forward):
    z = X + 1j * T
    assert_matches(nk.jacobian(nk.sin, holomorphic=True, forward=forward)(split(z)), np.diag(np.cos(z)))
    assert_matches(nk.jacobian(lambda x: nk.exp(1j * x), forward=forward)(X), np.diag(1j * np.exp(1j * X)))
    assert_matches(nk.jacobian(lambda z: abs(z) ** 2, forward=forward)(z), np.diag(2 * z))
    assert_matches(nk.jvp(lambda z: z * nk.conj(z) * z, (z,), (1j * X,))[1], 2 * abs(z) ** 2 * 1j * X - z * z * 1j * X)
    assert_matches(nk.vjp(nk.sin, z)[1](z)[0], z * np.conj(np.cos(z)))


@both_ways
def test_custom_gradients(wrap):
    @nk.custom_gradient
    def rounded(x):
        slope = nk.cos(x)
        return nk.round(x), lambda g: (g * slope,)

    @nk.custom_gradient
    def clipped(x):
        return x, lambda g: (nk.clip(g, -0.5, 0.5),)

    assert_matches(wrap(lambda x: nk.jvp(rounded, (x,), (T,))[1])(split(X)), np.cos(X) * T)
    assert_matches(wrap(nk.jacobian(nk.vmap(rounded), forward=True))(split(X)), np.diag(np.cos(X)))
    assert_matches(wrap(nk.jacobian(clipped))(split(X)), np.eye(5) / 2)
    assert_matches(wrap(lambda x: nk.jvp(lambda x: x * nk.stop_gradient(x), (x,), (T,))[1])(X), X * T)
    for f in (clipped, nk.vmap(clipped)):
        with pytest.raises(nk.UnsupportedError, match="clipped is not linear"):
            wrap(lambda x, f=f: nk.jvp(f, (x,), (T,)))(X)


@both_ways
def test_a_users_op(wrap):
    @nk.op("... -> ...", gradient=lambda g, x: g * nk.cos(x))
    def sine(x):
        return np.sin(x)

    assert_matches(wrap(lambda x: nk.jvp(sine, (x,), (T,))[1])(split(X)), np.cos(X) * T)
    assert_matches(wrap(nk.hessian(lambda x: sine(x).sum()))(split(X)), -np.diag(np.sin(X)))


@both_ways
def test_second_derivatives_at_repeated_eigenvalues(wrap):
    direction = W[:3, :3] + W[:3, :3].T

    def f(a):
        return nk.sum(nk.linalg.eigvalsh(a) ** 2)

    def mapped(a):
        return nk.vmap(f)(a[None])[0]

    a = nk.eye(3, dtype=nk.float64)
    assert_matches(nk.tensordot(wrap(nk.hessian(f))(a), direction), 2 * direction, 1e-9)
    for g in (f, mapped):
        assert_matches(wrap(lambda a, g=g: nk.jvp(nk.grad(g), (a,), (direction,))[1])(a), 2 * direction, 1e-9)


def test_half_types_keep_their_dtypes():
    x = nk.asarray(X, nk.float32)
    y, t = nk.jvp(nk.mixed_precision(lambda x: nk.nn.gelu(x) * x), (x,), (T,))
    assert (y.dtype, t.dtype) == (nk.float32, nk.float32)
    assert_matches(t, nk.jvp(lambda x: nk.nn.gelu(x) * x, (x,), (T,))[1].numpy(), 3e-2)


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: nk.jvp(nk.sin, X, T), nk.ArgumentTypeError, "tuples or lists"),
        (lambda: nk.jvp(nk.sin, (X,), (T, T)), nk.ArgumentError, "tree of the primals"),
        (lambda: nk.jvp(nk.sin, (X,), (T[:2],)), nk.ShapeError, r"tangent has shape \(2,\)"),
        (lambda: nk.jvp(nk.sin, (X,), (T * 1j,)), nk.DTypeError, "imaginary"),
        (lambda: nk.jvp(nk.sin, (np.arange(5),), (T,)), nk.DTypeError, "int64 has no gradient"),
        (lambda: nk.vjp(nk.sin, X)[1](1.0), nk.ShapeError, r"gradient has shape \(\)"),
        (lambda: nk.vjp(lambda x: (x, x), X)[1](T), nk.ArgumentError, "tree of the result"),
        (lambda: nk.vjp(nk.sin, X, has_aux=True), nk.ArgumentTypeError, "must return a pair"),
        (lambda: nk.vjp(lambda x: "text", X), nk.ArgumentTypeError, "returned a str"),
        (lambda: nk.jacobian(nk.argsort)(X), nk.DTypeError, "int64 has no derivative"),
        (lambda: nk.jacobian(nk.sin)(X * 1j), nk.DTypeError, "holomorphic=True"),
        (lambda: nk.jacobian(nk.sin, holomorphic=True)(X), nk.DTypeError, "must be complex"),
        (lambda: nk.hessian(nk.sin, 1)(X), nk.ArgumentError, "argnums is 1"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call()
