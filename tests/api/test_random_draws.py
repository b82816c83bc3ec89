"""`nkern.numpy.random` against NumPy's own numbers."""

import copy
import inspect
import tracemalloc

import numpy
import pytest

import nkern as nk
import nkern.numpy as np

pytestmark = pytest.mark.ranks

PARAMETERS = {"n": 7, "p": 0.3, "low": 2, "left": 0, "mode": 1, "right": 3, "ngood": 5, "nbad": 6, "nsample": 4}
VECTORS = {"alpha": [1, 2], "pvals": [0.2, 0.8], "colors": [3, 4], "cov": [[2, 0], [0, 1]]}


def same(ours, theirs):
    if isinstance(theirs, tuple | list):
        return all(same(a, b) for a, b in zip(ours, theirs, strict=True))
    found = ours.numpy() if isinstance(theirs, numpy.ndarray) else ours
    return numpy.asarray(found).dtype == numpy.asarray(theirs).dtype and numpy.array_equal(found, theirs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("maker", ["RandomState", "default_rng"])
def test_every_distribution_gives_numpys_numbers(maker):
    ours, theirs = getattr(np.random, maker)(5), getattr(numpy.random, maker)(5)
    names = [name for name in dir(theirs) if not name.startswith("_")]
    assert all(hasattr(ours, name) for name in names)
    for name in names:
        method = getattr(theirs, name)
        parameters = inspect.signature(method).parameters if callable(method) else {}
        if "size" not in parameters:
            continue
        known = PARAMETERS | VECTORS | {"a": 3} | ({"mean": [0, 1]} if "cov" in parameters else {})
        given = [known.get(key, 1.5) for key, x in parameters.items() if x.default is x.empty]
        for size in ({}, {"size": 3}, {"size": (2, 3)}):
            assert same(getattr(ours, name)(*given, **size), method(*given, **size)), name


def mixed(np, rng):
    np.random.seed(3)
    x = np.random.rand(7, 3)
    row = x[1]
    np.random.shuffle(x)
    rng.shuffle(x, axis=1)
    noise = np.empty((4, 2))
    rng.standard_normal(out=noise.T)
    return (
        *(x, row * 1, noise, np.random.randn(5), np.random.rand(), np.random.randint(2, 9, (3,), dtype="int8")),
        *(np.random.normal(x, 2), rng.uniform(-1, x[:, :1], (7, 2)), np.random.exponential(x[0])),
        *(np.random.permutation(x), rng.permutation(6), np.random.choice(x[:, 0], 4, replace=False)),
        *(rng.choice(x, 2, axis=1), rng.choice(x), np.random.choice(4, 5, p=[0.1, 0.2, 0.3, 0.4])),
        np.random.default_rng(8).random(3, dtype="float32"),
    )


@pytest.mark.parametrize("sbp", [nk.B, nk.S(0)], ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])
def test_a_program_gives_numpys_numbers_at_each_call(wrap, sbp):
    ours, theirs = np.random.default_rng(1), numpy.random.default_rng(1)
    function = wrap(lambda rng: mixed(np, rng))
    for _ in range(3):
        with nk.scope(sbp=sbp):
            found = function(ours)
        for at, (a, b) in enumerate(zip(found, mixed(numpy, theirs), strict=True)):
            assert numpy.allclose(a.numpy() if isinstance(a, nk.Tensor) else a, b, rtol=1e-14, atol=1e-14), at


def test_a_jit_function_draws_anew_however_often_it_is_called(soon_native):
    def step(np, x, scale):
        return x + rng.normal(0, scale, 5) * np.random.rand() + np.random.randint(0, 9, 5)

    function = nk.jit(lambda x, scale: step(np, x, scale))
    runs = []
    for call, module in ((function, np), (lambda *given: step(numpy, *given), numpy)):
        module.random.seed(0)
        x = module.zeros(5)
        for count in range(40):
            if count % 30 == 0:
                rng = module.random.default_rng(count)
            x = call(x, 1.0 + count)
        runs.append(numpy.asarray(x))
    assert numpy.allclose(*runs, rtol=1e-13)


def test_what_would_be_frozen_raises_and_leaves_the_stream_alone():
    rng, x = np.random.default_rng(0), np.ones(3)
    refused = [
        (lambda x: x if rng.random() < 0.5 else -x, "value of a random number"),
        (lambda x: nk.scan(lambda c, _: (c + rng.random(3), None), x, length=2)[0], "same random numbers"),
        (lambda x: nk.fori_loop(0, 2, lambda i, c: c + rng.random(), x), "same random numbers"),
        (lambda x: nk.cond(x[0] > 0, lambda: x + rng.random(), lambda: x), "same random numbers"),
        (lambda x: nk.vmap(lambda a: a + rng.random())(x), "same random numbers"),
        (lambda x: rng.poisson(x), "tensor cannot be its parameter"),
        (lambda x: rng.shuffle([1, 2]), "cannot be traced"),
        (lambda x: np.random.Generator(numpy.random.PCG64(1)).random(3), "made from a seed"),
    ]
    for function, text in refused:
        with pytest.raises(nk.TracingError, match=text) as caught:
            nk.jit(function)(x)
        assert "test_random_draws.py:" in str(caught.value)
    nk.jit(lambda x: x + rng.random(3)).explain(x)
    assert rng.random() == numpy.random.default_rng(0).random()


@pytest.mark.parametrize("maker", ["RandomState", "default_rng"])
def test_scipy_takes_a_generator(maker):
    sparse, stats = pytest.importorskip("scipy.sparse"), pytest.importorskip("scipy.stats")

    def program(rng):
        matrix = sparse.random(5, 4, 0.5, random_state=rng).toarray()
        return matrix, stats.t.rvs(3, size=3, random_state=rng), stats.norm.rvs(random_state=rng)

    ours, theirs = getattr(np.random, maker)(5), getattr(numpy.random, maker)(5)
    assert all(map(numpy.array_equal, program(ours), program(theirs)))
    assert same(copy.deepcopy(ours).normal(size=3), theirs.normal(size=3))
    with pytest.raises(nk.TracingError, match="draw"):
        nk.jit(lambda x: x + stats.norm.rvs(random_state=ours))(np.ones(2))


def test_with_no_seed_the_ranks_agree(group):
    if nk.rank() == 0:
        np.random.default_rng().random(4)
    np.random.seed()
    makers = [np.random.default_rng, np.random.RandomState, lambda: np.random.Generator(np.random.PCG64())]
    fresh = nk.jit(lambda: np.random.default_rng().random())
    drawn = [np.random.rand(), fresh(), fresh(), *(maker().random() for maker in makers * 2)]
    everyones = group.all_gather(numpy.array([drawn]))
    assert (everyones == drawn).all() and len(set(drawn)) == len(drawn)


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(1_000_003,), (3, 70_001, 5)], ids=str)
def test_a_large_draw_is_split_and_never_whole(shape):
    def program(np):
        np.random.seed(2)
        rng = np.random.default_rng(2)
        return np.random.randn(*shape), rng.integers(0, 7, shape, "int32"), rng.integers(0, 7, shape, "int8")

    expected = program(numpy)
    for found in (program(np), nk.jit(lambda: program(np))()):
        assert same(found, expected) and found[0].spec.is_split == (nk.world_size() > 1)
    tracemalloc.start()
    np.random.rand(*shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected[0].nbytes * (1 / nk.world_size() + 0.25)
