"""`nkern.numpy`'s large arrays are split without being asked, and programs need not know."""

import numpy
import pytest

import nkern as nk
import nkern.numpy as np
from nkern.infer.layout.spec import AUTOMATIC
from nkern.runtime import gather_warnings
from nkern.runtime.methods import printing, unsplitting

pytestmark = [pytest.mark.ranks(3, 2), pytest.mark.cpu, pytest.mark.filterwarnings("error::nkern.GatherWarning")]
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])
SHAPE = (1003, 1001)


def pair():
    return np.random.default_rng(0).random(SHAPE), numpy.random.default_rng(0).random(SHAPE)


def test_the_bytes_of_other_specs_are_as_stored(several):
    plain = nk.infer.TensorSpec.create(SHAPE, "float64", sbp=nk.S(0))
    automatic = plain.moved(sbp=AUTOMATIC)
    assert plain.to_bytes().endswith(b",0,false,false]}") and automatic is not plain
    assert all(nk.infer.Symbol.from_bytes(spec.to_bytes()) is spec for spec in (plain, automatic))


CREATIONS = {
    "zeros": (lambda np: np.zeros(SHAPE), 0),
    "components": (lambda np: np.full((9, 401, 300), 2, "int8"), 1),
    "arange": (lambda np: np.arange(1_000_000), 0),
    "array": (lambda np: np.array(numpy.eye(1001)), 0),
    "like": (lambda np: np.ones_like(numpy.zeros(SHAPE)), 0),
    "mgrid": (lambda np: np.mgrid[:1003, :1001], 1),
    "fromfunction": (lambda np: np.fromfunction(lambda i, j: i - j, SHAPE), 0),
}


@pytest.mark.parametrize("name", CREATIONS)
def test_a_large_new_array_is_split_unless_a_scope_says_otherwise(name, several):
    make, axis = CREATIONS[name]
    with nk.scope(nk.Placement("cpu")):
        x = make(np)
    assert x.sbp == nk.S(axis) and numpy.array_equal(x.numpy(), make(numpy))
    with nk.scope(sbp=nk.B):
        assert make(np).sbp == nk.B
    assert np.zeros(999_999).sbp == nk.B and nk.zeros(SHAPE).sbp == nk.B


def relaxed(u):
    for _ in range(2):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        u[0] = u[1]
        u[:, -1] = u[:, -2]
    both = u[:1001] + u[:1001].T
    return both, u.mean(axis=0), u[500, :4], u[::250, ::250], u[-1, -1], u.max()


@WRAPS
def test_large_results_stay_split_and_small_ones_are_whole(wrap, several):
    ours, theirs = pair()
    (both, *small), expected = wrap(relaxed)(ours), relaxed(theirs)
    assert ours.sbp == nk.S(0) and both.spec.is_split and numpy.allclose(both.numpy(), expected[0])
    for found, wanted in zip(small, expected[1:], strict=True):
        assert found.sbp == nk.B and numpy.allclose(found.local(), wanted)


def test_printing_on_every_rank_and_on_one(several, monkeypatch):
    ours, theirs = pair()
    for change in (lambda x: x, lambda x: x.T[1:], lambda x: (x > 0.5).reshape(-1), lambda x: -0.0 * x[..., None]):
        x = change(ours)
        several.all_reduce(0)
        assert str(x) == str(change(theirs))
    monkeypatch.setattr(printing, "_WAIT_SECONDS", 0.01)
    if nk.rank() == 0:
        assert "shard" in str(ours)
    assert float(ours.sum()) == pytest.approx(theirs.sum())


def swept(a):
    inner = a[1:]
    total = 0
    for i in range(12):
        inner[80 * i, i] += a[i, 80 * i]
        total = total + inner[i] @ a[-i]
    return total


@WRAPS
def test_a_loop_over_rows_makes_it_whole_again(wrap, several, monkeypatch):
    monkeypatch.setattr(unsplitting, "_POSITIONS", 8)
    monkeypatch.setattr(unsplitting, "_BYTES_PER_POSITION", 2**30)
    monkeypatch.setattr(gather_warnings, "_warned", set())
    ours, theirs = pair()
    for _ in range(20):
        ours[0] = ours[1]
        theirs[0] = theirs[1]
    assert ours.sbp == nk.S(0)
    with pytest.warns(nk.GatherWarning, match="a loop indexes it") as seen:
        total = wrap(swept)(ours)
    assert len(seen) == 1 and float(total) == pytest.approx(swept(theirs))
    assert ours.sbp == nk.B and numpy.allclose(ours.local(), theirs)
    stated = nk.asarray(theirs, sbp=nk.S(0))
    swept(stated)
    assert stated.sbp == nk.S(0)
