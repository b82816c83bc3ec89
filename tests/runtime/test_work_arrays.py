"""Work arrays take the layout of what is assigned to them, and gathers that nobody asked for warn."""

import warnings

import numpy as np
import pytest

import nkern as nk
from nkern import B, S
from nkern.numpy.polynomial.polynomial import polyval
from nkern.runtime import gather_warnings

pytestmark = pytest.mark.ranks
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])


def interior(xp, u):
    b = xp.zeros(u.shape)
    b[1:-1] = u[2:] + u[:-2]
    return b


def edges_first(xp, u):
    b = xp.empty(u.shape)
    b[0] = 2 * u[0]
    b[-1] = u[-1]
    b[1:-1] = u[1:-1]
    return b


def through_views(xp, u):
    b = xp.ones(u.shape)
    inner, corner = b[1:-1, 1:], b[:2, :3].T
    inner += u[1:-1, :-1]
    corner *= 3
    b[-2:, :2] = corner[1:]
    return b


def masked(xp, u):
    b = xp.full(u.shape, 2.0)
    b[u > 0] = 1
    return b


def accumulated(xp, u):
    b = xp.zeros_like(xp.zeros(u.shape))
    b += u
    return b


@WRAPS
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("fill", [interior, edges_first, through_views, masked, accumulated])
def test_a_work_array_takes_the_layout_of_what_is_assigned(fill, axis, wrap, rng):
    a = rng.normal(size=(11, 7))
    b = wrap(lambda u: fill(nk, u))(nk.asarray(a, sbp=S(axis)))
    assert b.sbp == S(axis) and np.array_equal(b.numpy(), fill(np, a))


@WRAPS
def test_a_stated_layout_is_kept_whatever_was_planned_before(wrap):
    u = nk.asarray(np.arange(12.0).reshape(6, 2), sbp=S(0))

    @wrap
    def fill(b):
        b[1:] = u[:-1]

    for _ in range(40):
        with nk.scope(sbp=B):
            scoped = nk.zeros((6, 2))
        for b, sbp in ((nk.zeros((6, 2), sbp=B), B), (scoped, B), (nk.zeros((6, 2)), S(0))):
            last = b[-1]
            fill(b)
            assert b.sbp == sbp and last.tolist() == [8, 9]


def test_a_partial_sum_is_not_taken_and_gradients_pass():
    u = nk.asarray(np.arange(12.0).reshape(6, 2), sbp=S(0))
    total = nk.zeros(2)
    total += u.sum(axis=0)
    assert total.sbp == B and total.local().tolist() == [30, 36]
    for wrap in (lambda f: f, nk.jit):
        gradient = wrap(nk.grad(lambda u: interior(nk, u).sum()))(u)
        assert gradient.numpy()[:, 0].tolist() == [1, 1, 2, 2, 1, 1]


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_large_gathers_warn_unless_they_are_asked_for(monkeypatch):
    monkeypatch.setattr(gather_warnings, "_warned", set())
    u = nk.ones(2**19, sbp=S(0))
    whole = nk.zeros(u.shape, sbp=B)

    def assign(target):
        target[...] = u

    def add(target):
        target += u

    unasked = [lambda: np.asarray(u), lambda: assign(whole), lambda: nk.jit(add)(whole), lambda: polyval(u, [1])]
    asked = [u.numpy, lambda: u.to(B), lambda: np.asarray(u[1:]), lambda: assign(nk.zeros(u.shape))]
    for call in unasked + asked:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", nk.GatherWarning)
            call()
            call()
        found = [each for each in seen if each.category is nk.GatherWarning]
        assert len(found) == (call in unasked and nk.world_size() > 1)
        assert all(each.filename == __file__ for each in found)
