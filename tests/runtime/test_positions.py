"""A new position in a split tensor plans nothing."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import S, comm
from nkern.runtime import dispatch

pytestmark = pytest.mark.ranks
A = np.random.default_rng(0).standard_normal((41, 37))


def sweep(x, positions):
    total = 0
    for i in positions:
        row = x[i]
        x[i, i] = x[i - 1, 2] + 1
        x[:, i] *= 0.5
        x[i + 1] = row - x[i - 1]
        row[:3] += 1
        total = total + row.sum() + x[..., i, None].sum()
    return total


@pytest.mark.parametrize("sbp", [S(0), S(1)])
def test_a_sweep_gives_numpys_answer_and_plans_only_at_first(sbp):
    x, expected = nk.asarray(A, sbp=sbp), A.copy()
    totals = [sweep(x, range(6, 8))]
    planned = len(dispatch.eager_cache.programs)
    totals.append(sweep(x, range(8, 30)))
    assert len(dispatch.eager_cache.programs) == planned
    assert list(map(float, totals)) == pytest.approx([sweep(expected, range(6, 8)), sweep(expected, range(8, 30))])
    assert_matches(x, expected, 1e-12)
    assert x.sbp == (sbp,)


def test_a_window_along_an_unsplit_axis():
    x, expected = nk.asarray(A, sbp=S(0)), A.copy()
    for i in range(5, 20):
        planned = len(dispatch.eager_cache.programs)
        for each in (x, expected):
            each[:, i : i + 6 : 2] += each[:, i + 1 : i + 4]
        assert i == 5 or len(dispatch.eager_cache.programs) == planned
    assert_matches(x, expected, 1e-12)


def test_the_layout_does_not_depend_on_the_position():
    for sbp in (S(0), S(1)):
        x = nk.asarray(A, sbp=sbp)
        for key in [lambda i: i, lambda i: (..., i), lambda i: (i, i), lambda i: slice(i, i + 1)]:
            assert nk.world_size() == 1 or x[key(20)].sbp == x[key(0)].sbp
            assert_matches(x[key(20)], A[key(20)], 0)


def test_gradients():
    found = nk.grad(lambda x: sweep(x * 1, [9, 20]) + x[15, 16])(nk.asarray(A, sbp=S(0)))
    step = np.random.default_rng(1).standard_normal(A.shape)
    change = sweep(A + step, [9, 20]) - sweep(A.copy(), [9, 20]) + step[15, 16]
    assert np.vdot(found.numpy(), step) == pytest.approx(change)


def test_a_position_that_differs_between_ranks_is_found():
    if nk.world_size() == 1:
        pytest.skip("it needs several ranks")
    with pytest.raises(comm.DivergenceError):
        float(nk.asarray(A, sbp=S(0))[10 + nk.rank(), 0])
