"""`vmap` and `jvp` of loops and choices, beside the same in Python."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk

pytestmark = pytest.mark.ranks(3, 1, 2)

RNG = np.random.default_rng(0)
X, W = RNG.uniform(0.5, 2, (5, 4)), RNG.uniform(0.5, 1, 4)
N = np.array([3, 0, 4, 1, 2])


@pytest.fixture(autouse=True)
def nothing_compiled(setting, request):
    if "compiled" not in request.node.name:
        setting("NKERN_TARGET", "numpy")


class Python:
    """The same constructs, on NumPy's arrays."""

    sin, sqrt, log, linalg, diag = np.sin, np.sqrt, np.log, np.linalg, np.diag

    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(i, carry)
        return carry

    def while_loop(condition, body, carry):
        while condition(carry):
            carry = body(carry)
        return carry

    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)


def sweep(xp, x, w, n):
    def body(i, u):
        u[i] = u[i] * w[i] + xp.sin(u[i - 1])
        return u

    return xp.fori_loop(1, 4, body, x.copy())


def spreading(xp, x, w, n):
    """Each step makes one more carry depend on x."""
    return xp.fori_loop(0, 4, lambda i, c: (c[1] * w, c[2] + i, c[2] * x), (w, w, w))[0]


def bounded(xp, x, w, n):
    return xp.fori_loop(4 - n, 4, lambda i, total: total * w + x[i] * w[i], x)


def newton(xp, x, w, n):
    def step(carry):
        root, count = carry
        return (root + x * w / root) / 2, count + 1

    root, count = xp.while_loop(lambda c: abs(c[0] ** 2 - x * w).max() > 1e-3, step, (x, 0))
    return root * count


def search(xp, x, w, n):
    """An example that has finished would read past the end."""
    return xp.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] * x[c[0]] + w), (n, x))[1]


def choice(xp, x, w, n):
    """The branch that an example does not take would give it NaN, a bad index and a singular matrix."""

    def if_true(x):
        inverse = xp.linalg.inv(xp.diag(x * n))
        return xp.sqrt(x * n - 0.1) * w + inverse @ w + w[(n - 1) + 9 * (n == 0)] + xp.log(x * n) @ xp.diag(w)

    return xp.cond(n > 0, if_true, lambda x: x * w, x)


def nested(xp, x, w, n):
    """For an example that does not take the branch, the loop would never end."""

    def halved(u):
        return xp.while_loop(lambda c: c[0] != 1, lambda c: (c[0] - 1, c[1] * w), (n, u))[1]

    return xp.fori_loop(0, 2, lambda i, u: xp.cond(n > i, halved, xp.sin, u), x)


def loop_in_choice(xp, x, w, n):
    return xp.cond(n % 2 == 1, lambda: xp.fori_loop(0, 3, lambda i, u: xp.log(u * n + 2 * n) * w[i], x), lambda: w)


REVERSIBLE = [sweep, spreading, choice, loop_in_choice]
PROGRAMS = [*REVERSIBLE, bounded, newton, search, nested]
each_mapping = pytest.mark.parametrize("axes", [(0, None, 0), (0, None, None), (None, None, 0)], ids=str)


def arguments(axes):
    """Return the arguments of `vmap`, and each example's."""
    given = [X if axes[0] == 0 else X[0], W, N if axes[2] == 0 else N[0]]
    pairs = list(zip(given, axes, strict=True))
    examples = [[x if axis is None else x[row] for x, axis in pairs] for row in range(5)]
    return [nk.asarray(x, sbp=nk.B if axis is None else nk.S(0)) for x, axis in pairs], examples


def slope(f, x, w, n):
    """Return the derivative along (w, x)."""
    return (f(Python, x + 1e-6 * w, w + 1e-6 * x, n) - f(Python, x - 1e-6 * w, w - 1e-6 * x, n)) / 2e-6


def pushed(f):
    return lambda x, w, n: nk.jvp(lambda x, w: f(nk, x, w, n), (x, w), (w, x))[1]


@each_mapping
@pytest.mark.parametrize("f", PROGRAMS)
def test_vmap(f, axes):
    given, examples = arguments(axes)
    assert_matches(nk.vmap(lambda *xs: f(nk, *xs), axes)(*given), [f(Python, *own) for own in examples])


@pytest.mark.parametrize("f", PROGRAMS)
def test_jvp(f):
    axes = (0, None, 0)
    given, examples = arguments(axes)
    expected = [slope(f, *own) for own in examples]
    one = nk.asarray(X[0], sbp=nk.S(0)), nk.asarray(W), nk.asarray(N[0])
    assert_matches(pushed(f)(*one), expected[0], 1e-6)
    assert_matches(nk.jit(pushed(f))(*one), expected[0], 1e-6)
    assert_matches(nk.vmap(pushed(f), axes)(*given), expected, 1e-6)

    def outside(x, w, n):
        return nk.jvp(lambda x: nk.vmap(lambda *xs: f(nk, *xs), axes)(x, w, n), (x,), (x,))[1]

    expected = [(f(Python, x * (1 + 1e-6), w, n) - f(Python, x * (1 - 1e-6), w, n)) / 2e-6 for x, w, n in examples]
    assert_matches(nk.jit(outside)(*given), expected, 1e-6)


@each_mapping
@pytest.mark.parametrize("f", REVERSIBLE)
def test_gradients(f, axes):
    given, examples = arguments(axes)

    def loss(x, w, n):
        return f(nk, x, w, n).sum()

    inside = [g.numpy() for g in nk.vmap(nk.grad(loss, (0, 1)), axes)(*given)]
    for for_x, for_w, (x, w, n) in zip(*inside, examples, strict=True):
        assert_matches(for_x @ w + for_w @ x, slope(f, x, w, n).sum(), 1e-6)
    outside = nk.jit(nk.grad(lambda *xs: nk.vmap(loss, axes)(*xs).sum(), (0, 1)))(*given)
    for found, each, axis in zip(outside, inside, axes, strict=False):
        assert_matches(found, each.sum(0) if axis is None else each, 1e-9)


@pytest.mark.parametrize("f", [bounded, nested, choice])
def test_two_levels_of_vmap(f):
    table = nk.vmap(nk.vmap(lambda x, n: f(nk, x, nk.asarray(W), n), (None, 0)), (0, None))
    assert_matches(table(nk.asarray(X, sbp=nk.S(0)), N), [[f(Python, x, W, n) for n in N] for x in X])


@pytest.mark.parametrize("f", [sweep, choice])
def test_split_examples_send_nothing(f):
    given, _ = arguments((0, None, 0))
    assert nk.jit(nk.vmap(lambda *xs: f(nk, *xs), (0, None, 0))).explain(*given).collectives == []


@pytest.mark.parametrize("f", [bounded, newton])
def test_repeated_when_compiled(f):
    given, examples = arguments((0, None, 0))
    mapped = nk.jit(nk.vmap(lambda *xs: f(nk, *xs), (0, None, 0)))
    for _ in range(40):
        found = mapped(*given)
    assert_matches(found, [f(Python, *own) for own in examples])


@pytest.mark.parametrize("forward", [False, True])
def test_an_eager_jacobian_passes_through_a_while_loop(forward):
    found = nk.jacobian(lambda x: newton(nk, x, W, 0), forward=forward)(nk.asarray(X[0]))
    above, below = ([newton(Python, X[0] + side * unit, W, 0) for unit in np.eye(4)] for side in (1e-6, -1e-6))
    assert_matches(found, np.subtract(above, below).T / 2e-6, 1e-6)
