"""Views and scalars, against NumPy. `test_random_views.py` combines them at random."""

import copy
import operator

import numpy as np
import pytest
from layouts import address, assert_matches

import nkern as nk
from nkern import B, S

pytestmark = pytest.mark.ranks
A = np.arange(35.0).reshape(7, 5)


@pytest.fixture(params=[lambda f: f, nk.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def split(array=A):
    return nk.asarray(array, sbp=S(0))


def chained(x):
    x[0][1] = 5
    x.T[2][1:][::2] -= 1
    x.reshape(-1)[::5] += 1
    np.add(x[0], 1, out=x[0])
    for row in x:
        row /= 2


def swapped(x):
    x[0], x[-1] = x[-1], x[0]


def in_numpys_other_ways(x):
    x[1].sort()
    x[:, ::-1][2].sort()
    x[3:5, 1].fill(-1)
    x.T.flat[::4] = 3
    x.flat[[1, -1]] += 7
    np.copyto(x[5], 2, where=np.arange(5) > 2)
    np.fill_diagonal(x[1:], np.inf)
    np.nan_to_num(x[:4], copy=False, posinf=8)
    np.clip(x[4:], 0, 30, out=x[4:])
    for part in (*np.hsplit(x, [2]), *np.vsplit(x, 7), np.flipud(x)[0], np.fliplr(x)[:, 0], np.atleast_3d(x)[2]):
        part += 1


def into_copies(x):
    for y in (x.T.reshape(-1), x[:, 0].ravel(), x.flatten(), x[[0, 1]], x + 0, x.copy(), x.astype(float), x.flat[:3]):
        y[0] = -1


@pytest.mark.parametrize("write", [chained, swapped, in_numpys_other_ways, into_copies])
def test_writes_reach_as_far_as_numpys(write, wrap):
    x, expected = split(), A.copy()
    left = x[:-1]
    wrap(write)(x)
    write(expected)
    assert_matches(x, expected)
    assert_matches(left, expected[:-1])


def test_what_cannot_be_written_raises():
    x = split()
    for view in (nk.broadcast_to(x, (2, 7, 5)), nk.diagonal(x)[1:], np.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 7
    with pytest.raises(ValueError, match="read-only"):
        nk.jit(operator.iadd)(nk.diag(x), 1)
    with pytest.raises(ValueError, match="copy=False"):
        nk.reshape(nk.asarray(A).T, -1, copy=False)
    for shuffle in (np.random.default_rng(0).shuffle, np.random.RandomState(0).shuffle):
        with pytest.raises(nk.ArgumentTypeError, match="permutation"), pytest.warns(UserWarning):
            shuffle(x)
    assert_matches(x, A)
    np.array(x)[0] = 7
    vector = split(A[:, 0])
    assert (np.random.default_rng(0).permutation(vector) == np.random.default_rng(0).permutation(A[:, 0])).all()


def test_overlapping_arguments_are_told_from_separate_ones():
    traces = []

    def f(a, b):
        a += 1
        return b * 2

    jitted, x, expected = nk.jit(lambda a, b: traces.append(1) or f(a, b)), nk.asarray(A), A.copy()
    for first, second in [(0, 3), (1, 4), (0, 1), (4, 2), (2, 3), (0, 1), (1, 1), (3, 0)]:
        keys = slice(first, first + 2), slice(second, second + 2)
        assert_matches(jitted(x[keys[0]], x[keys[1]]), f(expected[keys[0]], expected[keys[1]]))
        assert_matches(x, expected)
    assert len(traces) == 4


def test_a_result_may_be_a_view_at_a_run_time_position():
    x, row = split(), nk.jit(lambda x, at: (x, x[at : at + 2, 1:]))
    for at in (0, 3):
        same, view = row(x, at)
        view[...] = -at
        assert same is x and (x.numpy()[at : at + 2, 1:] == -at).all()
    assert float(x.sum()) == A[:, 0].sum() + A[[2, 5, 6], 1:].sum() - 24


def test_donation():
    x, double = split(), nk.jit(lambda x: x * 2, donate=0)
    view, other = x[1:], x[2:]
    assert_matches(double(view), 2 * A[1:])
    assert_matches(other, A[2:])
    for use in (operator.add, operator.iadd):
        with pytest.raises(nk.SpentError):
            use(view, 1)
    assert_matches(double(x), 2 * A)
    with pytest.raises(nk.SpentError, match="donated"):
        other + 1
    assert "spent" in repr(other)


def test_a_gradient_refuses_a_write_that_its_copies_would_hide():
    def f(a, b):
        a += 1
        return nk.sum(a * b)

    x = split()
    assert_matches(nk.grad(f)(x[:3], x[3:6]), A[3:6])
    with pytest.raises(nk.ArgumentError, match="overlaps"):
        nk.grad(f)(x[:-1], x[1:])


@pytest.mark.cpu
@pytest.mark.parametrize("size", [12, 60000])
def test_live_views_leave_a_write_in_place(size):
    x = nk.zeros((size, 2), sbp=S(0))
    home, views, element = address(x), [x[:-1], x.T, x.reshape(-1)], x[0, 0]
    x[3] = 1
    x[4] += 2
    x[5][1] = 3
    views[1][0, 6] = 4
    views[2][14] = 5
    x[8] = x[3]
    x += 1
    assert address(x) == home and float(element) == 0
    assert [float(view.sum()) for view in views] == [18 + 2 * size, 20 + 2 * size, 20 + 2 * size]


@pytest.mark.cpu
def test_a_view_of_a_view_has_no_more_steps_than_it_needs():
    x = view = nk.zeros((40, 40))
    for _ in range(30):
        view = view[1:, None].T[:, 0]
    view += 1
    assert len(view._chain.steps) <= 3 and float(x.sum()) == 25 * 25
    for _ in range(30):
        x = x.reshape(4, 10, 40).transpose(1, 2, 0).reshape(400, 4).T.reshape(-1, 1).T[0].reshape(40, 40)
    assert not x._chain.steps


def test_local_and_repr_never_send(several):
    x = split()
    near, far = x[:, 1], x[::-1]
    x += 1
    with nk.comm.record() as calls:
        assert (near.local() == x.local()[:, 1]).all() and "out of date" in repr(far)
        with pytest.raises(nk.PlacementError, match="base has changed"):
            far.local()
    assert not calls
    assert_matches(far, A[::-1] + 1)


@pytest.mark.cpu
def test_copies_share_nothing(wrap):
    def copies(x):
        return x.copy(), copy.deepcopy(x), nk.array(x), x.astype(float), +x, x * 1, x.to(sbp=B), nk.concat([x]), x[1]

    array = np.zeros(4)
    found = wrap(copies)(nk.asarray(array, copy=False))
    array += 1
    assert not any(y.numpy().any() for y in found)
    a, b = wrap(lambda x: (x + 1, x + 1))(nk.zeros(4))
    assert not np.shares_memory(a.local(), b.local())


def test_scalars_never_change(wrap):
    def f(x):
        found = []
        for t in (x.sum(), x[2, 3], x[0] @ x[1], x.max() * 2):
            old = t
            t += 1
            found += [old, t]
        return found

    assert list(map(float, wrap(f)(split()))) == f(A)


def test_an_integer_scalar_repeats_a_list():
    count = (split() > 32).sum()
    assert [0.0] * count == count * [0.0] == [0.0, 0.0]


def test_one_function_takes_both_scalars_and_0d_arrays(wrap):
    increment = wrap(lambda t: operator.iadd(t, 1))
    for _ in range(2):
        scalar, array = split().sum(), nk.asarray(595.0)
        assert float(increment(scalar)) == float(increment(array)) == 596
        assert (float(scalar), float(array)) == (595, 596)
    scalar[...] = 3
    assert float(scalar) == 3


def test_one_rank_alone_may_read_a_scalar(wrap):
    x = nk.disable_boxing(split())
    total, element = wrap(lambda x, y: (x.sum(), y[6, 4]))(x, split())
    if nk.rank() == nk.world_size() - 1:
        assert (str(total), f"{total}", float(total), element.item()) == ("595.0", "595.0", 595, 34)
    assert total.to(sbp=nk.P).sbp == nk.zeros((), sbp=nk.P).sbp == (nk.P,)


@pytest.mark.cpu
def test_a_result_keeps_its_operands_order_once_its_call_is_native(wrap, soon_native, planned_or_direct):
    double = wrap(lambda x: x + x)
    x, expected = nk.asarray(A).T + 1, A.T + 1
    for _ in range(5):
        x, expected = double(x), expected + expected
        for y in (x, expected):
            y.reshape(-1)[0] = -1
            y.T.reshape(-1)[1] = -2
        assert_matches(x, expected)


def test_a_repeated_view_still_refuses_options_that_are_only_equal():
    x = nk.ones((2, 3))
    for view, good, bad in [
        (x.reshape, (3, 2), (3.0, 2)),
        (x.transpose, (1, 0), (1.0, 0)),
        (x.swapaxes, (0, 1), (0, 1.0)),
    ]:
        assert view(*good).shape == view(*good).shape == (3, 2)
        with pytest.raises(TypeError):
            view(*bad)


@pytest.mark.parametrize("wrap", [lambda function: function, nk.jit], ids=["eager", "jit"])
def test_flat_repeats_its_values_and_compares_each_element(wrap):
    def change(x):
        x.flat = [1, 2]
        x.T.flat[::3] = np.array([[7], [8]])
        x.flat[[1, 2]] = (5, 6, 9)
        return x.flat == 2, x.flat > 5

    array = np.zeros((3, 3))
    x = nk.zeros((3, 3), sbp=nk.S(0))
    for found, expected in zip(wrap(change)(x), change(array), strict=True):
        assert np.array_equal(found.numpy(), expected)
    assert np.array_equal(x.numpy(), array)
