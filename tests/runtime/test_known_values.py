"""Under `jit`, Python may use the values of constants and of captured tables, and its own `max` and `min`."""

import math

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
import nkern.numpy as knp

pytestmark = pytest.mark.ranks


def shrinking(xp, x):
    for i in xp.arange(5, 0, -2, dtype=xp.int64):
        x = x[:i] + i
    return x


def timed(xp, x):
    t = xp.zeros(())
    while t < 0.9:
        t = t + 0.25
        x = x * float(t)
    return x


def listed(xp, x):
    shifts = xp.asarray([[1, 0], [-2, 3]])
    return sum(xp.roll(x, shift) for shift in (shifts @ shifts).sum(axis=0).tolist())


@pytest.mark.parametrize("function", [shrinking, timed, listed])
def test_constants_steer_python(function):
    x = np.arange(7.0)
    with nk.scope(sbp=nk.B):
        assert_matches(nk.jit(lambda x: function(nk, x))(nk.asarray(x, sbp=nk.S(0))), function(np, x))


def test_a_split_constant_is_read_by_one_rank_alone():
    function = nk.jit(lambda x: x[: nk.arange(4, sbp=nk.S(0)).sum()])
    x = nk.arange(9)
    if nk.rank() == 0:
        function.explain(x)
    assert_matches(function(x), np.arange(6))


def test_a_table_that_changes_is_followed(compiled, soon_native):
    tables = [nk.asarray([[1, 0], [2, -1]])]
    stream = nk.jit(lambda f: nk.roll(f, tables[0][1, 0]))
    x = np.arange(7.0)

    def check(shift):
        for _ in range(5):
            assert_matches(stream(nk.asarray(x)), np.roll(x, shift))

    check(2)
    tables[0][1] += 1
    check(3)
    tables[0] = nk.asarray([[1, 0], [-1, -1]])
    check(-1)


def test_a_write_to_a_table_is_seen():
    table = nk.asarray([0, 0])

    @nk.jit
    def advance(x):
        table[1] += 1
        return x[table[1] :]

    assert [len(advance(nk.ones(5))) for _ in range(3)] == [4, 3, 2]


FLOATS = nk.ones(3)
UNKNOWN = {
    "argument": lambda x, n: x[: x.astype(nk.int64)[0]],
    "number": lambda x, n: x[: nk.arange(3)[1] * n],
    "captured floats": lambda x, n: x if FLOATS[0] > 0 else -x,
    "large": lambda x, n: x if nk.ones(10**5).sum() > 0 else -x,
    "carry": lambda x, n: nk.fori_loop(0, 3, lambda i, c: c + int(c), nk.ones(())),
    "row": lambda x, n: nk.scan(lambda c, row: (c + int(row), None), x, nk.arange(3))[0],
    "gradient": lambda x, n: nk.grad(lambda y: y * float(y))(nk.ones(())),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_other_values_are_refused(name):
    with pytest.raises(nk.TracingError, match="has no values"):
        nk.jit(UNKNOWN[name])(nk.ones(3), 2)


def test_a_jobs_inputs_are_not_tables():
    table = nk.asarray([1, 2])
    with pytest.raises(nk.TracingError, match="has no values"):
        nk.jit(lambda x: x[table[0] :]).job(nk.ones(3))


@pytest.mark.parametrize("values", [[1, 5, -2], [np.nan, 1, 2], [1, np.nan, -3], [-0.0, 0.0, 0.0]])
def test_max_and_min_are_pythons(values):
    def extremes(x, floor):
        return max(x[0], x[1], x[2]), min([x[0], x[1], x[2]]), max(0.5, floor, x[2])

    x = np.array(values, float)
    found = nk.jit(extremes)(nk.asarray(x, sbp=nk.S(0)), 0.75)
    assert [repr(float(each)) for each in found] == [repr(float(each)) for each in extremes(x, 0.75)]


def test_a_refusal_names_the_line():
    with pytest.raises(nk.TracingError, match=r"(?s)at test_known_values.py:\d+.*nk.sqrt"):
        nk.jit(lambda x: math.sqrt(x[0]))(nk.ones(3))


def test_what_is_left_to_numpy_takes_constants():
    def function(xp, x):
        return x * len(xp.array2string(xp.arange(3) * 50))

    assert_matches(nk.jit(lambda x: function(knp, x))(knp.ones(3)), function(np, np.ones(3)))


def test_an_instance_as_an_argument_is_followed(compiled, soon_native):
    class Grid:
        def __init__(self, spacing):
            self.spacing = spacing

    slope = nk.jit(lambda u, grid: u / grid.spacing)
    grid = Grid(0.5)
    for spacing in [0.5] * 5 + [0.25] * 5:
        grid.spacing = spacing
        assert slope(nk.ones(2), grid).tolist() == [1 / spacing] * 2
    assert slope(nk.ones(2), Grid(2)).tolist() == [0.5] * 2


def test_a_method_of_a_plain_class():
    class Rod:
        def __init__(self, rate):
            self.u = nk.ones(5, sbp=nk.S(0))
            self.rate = rate

        @nk.jit
        def cool(self, steps):
            for _ in range(steps):
                self.u[1:] *= self.rate

    slow, fast = Rod(0.5), Rod(0.25)
    slow.cool(2)
    fast.cool(1)
    slow.rate = 3.0
    slow.cool(2)
    assert (slow.u.tolist(), fast.u.tolist()) == ([1] + [2.25] * 4, [1] + [0.25] * 4)
