"""`nkern.numpy`'s large arrays are split without being asked, and programs need not know."""

import pickle
import types

import numpy
import pytest

import nkern as nk
import nkern.numpy as np
from nkern.infer.layout.spec import AUTOMATIC
from nkern.runtime import gather_warnings
from nkern.runtime.methods import unsplitting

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
    "outer": (lambda np: np.arange(1003)[:, None] * np.arange(1001), 0),
    "of slices": (lambda np: np.arange(1004)[1:, None] - np.arange(1002)[:-1], 0),
    "of a repetition": (lambda np: 2 * np.broadcast_to(np.arange(1001), SHAPE), 0),
    "complex": (lambda np: (1j + np.arange(1003))[:, None] * (2j - np.arange(1001)), 0),
    "product": (lambda np: np.ones((1003, 2)) @ np.ones((2, 1001)), 0),
    "looked up": (lambda np: np.eye(40)[np.arange(25_001) % 40], 0),
    "long list": (lambda np: np.array([np.arange(25_001) + i for i in range(40)]), 0),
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


def table(x):
    return x[:, None] * x


@WRAPS
def test_broadcasting_splits_only_in_a_module_that_imports_the_namespace(wrap, several):
    foreign = types.FunctionType(table.__code__, {})
    x = np.arange(1001.0)
    ours, theirs = wrap(table), wrap(foreign)
    for _ in range(40):
        assert theirs(x).sbp == nk.B and ours(x).sbp == nk.S(0)
    gradient = wrap(nk.grad(lambda x: table(x).sum()))(x)
    assert numpy.array_equal(gradient.local(), numpy.full(1001, 1000 * 1001))


def test_a_whole_array_is_updated_with_no_gather(several):
    with nk.scope(sbp=nk.B):
        a = np.ones(SHAPE)
    a[1:, 1:] -= np.outer(a[1:, 0], a[0, 1:]) + a[1:, :1] * a[0, 1:]
    assert a.sbp == nk.B and a.local()[-1, -1] == -1


@WRAPS
def test_what_comes_of_an_automatic_split_is_one_too(wrap, several):
    def derived(u):
        order = np.arange(1003)[::-1] * 7 % 1003
        return u[order], np.sort(u, axis=0), np.cumsum(u, axis=0), np.flip(u) + 1

    ours, theirs = pair()
    expected = (
        theirs[numpy.arange(1003)[::-1] * 7 % 1003],
        numpy.sort(theirs, 0),
        theirs.cumsum(0),
        numpy.flip(theirs) + 1,
    )
    for found, wanted in zip(wrap(derived)(ours), expected, strict=True):
        assert found.spec.is_split and numpy.allclose(found[500].local(), wanted[500])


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


def test_printing_on_every_rank_and_on_one(several):
    ours, theirs = pair()
    for change in (lambda x: x, lambda x: x.T[1:], lambda x: (x > 0.5).reshape(-1), lambda x: -0.0 * x[..., None]):
        x = change(ours)
        several.all_reduce(0)
        assert str(x) == str(change(theirs))
    row, inner = ours[-1], ours[1:-1]
    ours *= 2
    theirs *= 2
    if nk.rank() == 0:
        assert "shard" in str(ours) and "out of date" in str(row)
    assert str(row) == str(theirs[-1]) and str(inner) == str(theirs[1:-1])
    assert float(ours.sum()) == pytest.approx(theirs.sum())


@WRAPS
def test_one_rank_may_read_the_small_parts_that_a_step_leaves(wrap, several, monkeypatch):
    monkeypatch.setattr(unsplitting, "_POSITIONS", 2)
    ours, theirs = pair()
    probe = np.zeros(1003)

    def step(u, probe):
        probe[:] = u[:, 3]
        return u[5]

    row = wrap(step)(ours, probe)
    if nk.rank() == 0:
        assert [row[i] for i in range(20)] == theirs[5, :20].tolist() and probe.max() == theirs[:, 3].max()
    assert ours.sbp == nk.S(0) and float(ours.sum()) == pytest.approx(theirs.sum())


def test_the_ranks_count_positions_alike_though_one_has_run_more_python(several, monkeypatch):
    monkeypatch.setattr(unsplitting, "_POSITIONS", 12)
    monkeypatch.setattr(gather_warnings, "_warned", set())
    ours, theirs = pair()

    def diagonal(x, count):
        total = 0
        for i in range(count):
            total = total + x[i, i]
        return total

    if nk.rank() == 0:
        diagonal(nk.eye(200), 200)
    with pytest.warns(nk.GatherWarning, match="a loop indexes it"):
        assert float(diagonal(ours, 40)) == pytest.approx(diagonal(theirs, 40))


def test_pickling_gathers(several):
    ours, theirs = pair()
    with pytest.warns(nk.GatherWarning, match="pickling"):
        again = pickle.loads(pickle.dumps(ours))
    assert again.sbp == nk.S(0) and numpy.array_equal(again.numpy(), theirs)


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
