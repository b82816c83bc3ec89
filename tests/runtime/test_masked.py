"""What a mask selects under `jit`, against NumPy."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import B, S

pytestmark = pytest.mark.ranks
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 7, 5))


def mandelbrot(xp, x, y):
    z, c = x + 1j * y, y - 0.5j
    for _ in range(3):
        m = abs(z) < 2
        z[m] = z[m] ** 2 + c[m]
    return z.real + z.imag


def negated(xp, x, y):
    x[x < 0] *= -1
    y[y > 0.5] = xp.log(y[y > 0.5] - 0.5) * x[0, 0]
    return x + y


def reduced(xp, x, y):
    s = x[y > 0]
    parts = [s.sum(), s.prod(), s.mean(), s.max(), s.min(), s.var(ddof=1), xp.std(s), s @ y[y > 0], xp.linalg.norm(s)]
    return xp.stack([*parts, (s > 0).any() * 1.0, (s > 0).all() * 1.0, xp.count_nonzero(s > 0) * 1.0])


def rows(xp, x, y):
    m = y[:, 0] > 0
    x[m] -= x[m].mean(axis=0) * x[m].sum(axis=1, keepdims=True)
    x[m, 2] *= -1
    y[m] = x[m] @ y[:5] / xp.linalg.norm(x[m], axis=-1)[:, None]
    return x + y


def bounced(xp, x, y):
    m = y[:, 1] > 0
    b = x[m, :]
    column = b[:, 0]
    column += 1
    b[:, 1:3] = 2 * b[:, 3:]
    x[m, :] = b[:, [4, 3, 2, 1, 0]]
    x[1, y[0] > 0] = y[3, y[0] > 0]
    return x


def through_a_view(xp, x, y):
    m = y[1:-1, ::-2] > 0
    inner = x[1:-1, ::-2]
    chosen = inner[m]
    inner += 1
    inner[m] = xp.where(chosen > 0, xp.sqrt(abs(chosen)), inner[m])
    x[:, y[0] > 0] = y[:, y[0] > 0].max(axis=0)
    return x


def as_positions(xp, x, y):
    places = (y * 4).astype(int)
    m = (places >= 0) & (places < 5)
    x[m] = y[0][places[m]] + 2 ** places[m]
    return x


def by_nonzero(xp, x, y):
    found = xp.where(y > 0)
    x[found] = x[found] * found[0] + y[found[0] - 1, -found[1]]
    (columns,) = xp.nonzero(y[0] < 0)
    x[2:, columns] += y[1][columns]
    x[xp.where(x[:, 0] > 0)[0]] = 0.5
    return x


def moved_positions(x):
    (found,) = nk.nonzero(x[0] > 0)
    found -= 1
    x[0][found] = 0


PROGRAMS = [by_nonzero, mandelbrot, negated, reduced, rows, bounced, through_a_view, as_positions]


@pytest.mark.parametrize("sbp", [B, S(0), S(1)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_selection_gives_numpys_answer(program, sbp):
    traced = nk.jit(lambda x, y: program(nk, x, y))
    for x, y in [(X, Y), (Y, X)]:
        found = traced(nk.asarray(x, sbp=sbp), nk.asarray(y, sbp=sbp))
        assert_matches(found, program(np, x.copy(), y.copy()), 1e-12)


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_match_finite_differences(program):
    weights = RNG.standard_normal(program(np, X.copy(), Y.copy()).shape)

    def loss(xp, x, y):
        return (program(xp, x * 1, y * 1) * weights).sum()

    found = nk.jit(nk.grad(lambda x, y: loss(nk, x, y), (0, 1)))(nk.asarray(X, sbp=S(0)), nk.asarray(Y, sbp=S(0)))
    dx, dy = 1e-7 * RNG.standard_normal((2, 7, 5))
    change = (loss(np, X + dx, Y + dy) - loss(np, X - dx, Y - dy)) / 2
    assert np.vdot(found[0].numpy(), dx) + np.vdot(found[1].numpy(), dy) == pytest.approx(change, rel=1e-5)


def test_an_empty_selection():
    x = nk.asarray(X, sbp=S(0))
    total, mean = nk.jit(lambda x: (x[x > 9].sum(), x[x > 9].mean()))(x)
    assert float(total) == 0 and np.isnan(float(mean))
    with pytest.raises(ValueError, match="no maximum"):
        float(nk.jit(lambda x: x[x > 9].max())(x))


def other_mask(x):
    x[x > 0] = x[x < 0]


def changed_mask(x):
    m = x > 0
    chosen = x[m]
    m[0] = False
    x[m] = chosen


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: len(x[x > 0]),
        lambda x: x[x > 0].size,
        lambda x: x[x > 0][0],
        lambda x: nk.sort(x[x > 0]).sum(),
        lambda x: nk.concat([x[x > 0], x[0]]).sum(),
        lambda x: (x[x > 0] + x[x < 0]).sum(),
        lambda x: (x[x > 0] + x[0]).sum(),
        lambda x: nk.nonzero(x),
        moved_positions,
        other_mask,
        changed_mask,
    ],
)
def test_what_needs_the_count_raises_with_the_line(function):
    with pytest.raises(nk.TracingError, match=r"(?s)the mask at test_masked.py:\d+ gives a shape.*nk\.where"):
        nk.jit(function)(nk.asarray(X))
