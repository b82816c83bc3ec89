"""Work arrays take the layout of what is assigned to them, and gathers that nobody asked for warn."""

import warnings

import numpy as np
import pytest

import nkern as nk
import nkern.numpy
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


@pytest.mark.parametrize("fill", [interior, masked, accumulated])
def test_nkern_numpy_makes_work_arrays(fill, rng):
    a = rng.normal(size=(11, 7))
    b = fill(nkern.numpy, nk.asarray(a, sbp=S(0)))
    assert b.sbp == S(0) and np.array_equal(b.numpy(), fill(np, a))


@WRAPS
def test_a_view_that_was_taken_earlier_is_split_too(wrap):
    def doubled(u):
        b = nk.zeros(u.shape)
        inner = b[1:-1]
        inner += u[2:]
        return 2 * inner

    found = wrap(doubled)(nk.ones((9, 4), sbp=S(0)))
    assert found.sbp == S(0) and np.array_equal(found.numpy(), np.full((7, 4), 2))


def scrambled(xp, sources, seed):
    """Write windows of the sources through views of a work array, which are taken before and between the writes."""
    rng = np.random.default_rng(seed)
    views = [xp.zeros((8, 8))]
    for _ in range(6):
        old = views[rng.integers(len(views))]
        view = old[rng.integers(2) :: rng.integers(1, 3)][:, :: rng.choice([1, -1])] if min(old.shape) > 2 else old
        views.append(view.T if rng.integers(2) else view)
        target = views[rng.integers(len(views))]
        value = sources[rng.integers(len(sources))][: target.shape[0], : target.shape[1]]
        key = [..., 0, (slice(None), -1)][rng.integers(3)]
        target[key] += value[key]
    return [2 * view for view in views]


@WRAPS
@pytest.mark.parametrize("seed", range(4))
def test_views_see_every_write_as_the_layout_changes(seed, wrap, rng):
    arrays = rng.integers(9, size=(3, 8, 8)).astype(float)
    sources = [nk.asarray(a, sbp=sbp) for a, sbp in zip(arrays, (B, S(0), S(1)), strict=True)]
    found = wrap(lambda sources: scrambled(nk, sources, seed))(sources)
    assert all(map(np.array_equal, (x.numpy() for x in found), scrambled(np, arrays, seed)))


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
