"""`nk.random` and dropout: the published generator, the distributions, and the same bits everywhere."""

import collections
import hashlib

import numpy as np
import pytest
import scipy
from layouts import DEVICE, placements, scattered

import nkern as nk
from nkern import random
from nkern.infer.primitives import sampling

KEY = random.key(7)
COUNT = 2**17
# A sound generator fails one such test in ten thousand, and these seeds are fixed.
LEVEL = 1e-4


def test_threefry_gives_its_known_answers():
    """These are Random123's vectors for threefry2x32 with 20 rounds."""
    for counter, key, expected in [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ]:
        assert sampling.threefry_words(*key, *counter) == expected
        counter, key, expected = (np.uint64([low | high << 32]) for low, high in (counter, key, expected))
        assert sampling.threefry(key, counter) == expected
    assert random.integers(random.Key(0), (), 0, 2**64, nk.uint64).item() == 0x99BA4EFE6B200159


def every_draw(key, **layout):
    shape = (7, 37)
    return [
        *(random.normal(key, shape, dtype, **layout) for dtype in (nk.float32, nk.float64, nk.bfloat16)),
        random.uniform(key, shape, nk.float64, **layout),
        random.uniform(key, shape, nk.float16, low=-3, high=0.1, **layout),
        random.integers(key, shape, -5, 3 * 2**61, **layout),
        random.integers(key, shape, -100, 100, nk.int8, **layout),
        random.bernoulli(key, 0.3, shape, **layout),
        random.categorical(key, random.normal(random.fold_in(key, 1), shape, **layout)),
        nk.nn.dropout(nk.ones(shape, **layout), 0.4, key),
    ]


def assert_pinned(draws):
    """A key draws the same numbers in every release, so this digest never changes."""
    assert hashlib.sha256(b"".join(x.numpy().tobytes() for x in draws)).hexdigest()[:16] == "d6265b77528079ee"


def test_every_width_draws_the_same_bits(width):
    assert_pinned(nk.jit(every_draw)(KEY))


def test_the_gpu_draws_the_same_bits(cupy):
    assert_pinned(nk.jit(lambda key: every_draw(key, placement=nk.Placement("cuda")))(KEY))


@pytest.mark.ranks
@pytest.mark.cpu
def test_every_layout_draws_the_same_bits(setting):
    setting("NKERN_TARGET", "numpy")
    rows, columns = nk.S(0), nk.S(1)
    sbp = {1: (nk.B,), 2: (nk.B, rows), 4: (columns, rows), 5: (rows,)}.get(nk.world_size(), (columns,))
    draws = every_draw(KEY, placement=placements()[len(sbp) // 2 * (nk.world_size() // 2)], sbp=sbp)
    assert draws[0].sbp == draws[-1].sbp == sbp
    assert_pinned(draws)


@pytest.mark.ranks
def test_each_rank_draws_its_shard_alone(rng, setting):
    setting("NKERN_TARGET", "numpy")
    line = placements()[0]
    flat = random.normal(KEY, 6000).numpy()
    for shape, sbp in [((60, 100), nk.S(1)), ((1000, 2, 3), nk.S(0)), ((2, 1000, 3), nk.S(1)), ((6000,), nk.P)]:
        x = random.normal(KEY, shape, placement=line, sbp=sbp)
        assert x.spec is nk.zeros(shape, nk.float32, placement=line, sbp=sbp).spec
        np.testing.assert_array_equal(x.numpy().ravel(), flat)
    x = scattered(np.ones((9, 5)), line, (nk.S(0),), rng)
    np.testing.assert_array_equal(nk.nn.dropout(x, 0.5, KEY).numpy(), nk.nn.dropout(np.ones((9, 5)), 0.5, KEY).numpy())
    last = nk.Placement(DEVICE, [nk.world_size() - 1])
    if nk.rank() in last.ranks:
        np.testing.assert_array_equal(random.normal(KEY, 6000, placement=last).numpy(), flat)


@pytest.mark.ranks
def test_a_permutation_is_the_same_on_any_layout(rng, setting):
    setting("NKERN_TARGET", "numpy")
    line, a = placements()[0], rng.normal(size=(23, 4))
    order = np.argsort(random.integers(KEY, 23, 0, 2**64, nk.uint64).numpy().view(np.int64))
    np.testing.assert_array_equal(random.permutation(KEY, 23, sbp=nk.S(0)).numpy(), order)
    x = scattered(a.T, line, (nk.S(1),), rng)
    shuffled = nk.jit(lambda key, x: random.permutation(key, x, -1))(KEY, x)
    assert shuffled.spec is x.spec
    np.testing.assert_array_equal(shuffled.numpy(), a[order].T)


def test_every_order_is_as_likely():
    orders = collections.Counter(tuple(random.permutation(key, 3).numpy()) for key in random.split(KEY, 600))
    assert len(orders) == 6
    assert scipy.stats.chisquare(list(orders.values())).pvalue > LEVEL


def test_a_draw_fuses_into_its_consumer_and_sends_nothing():
    spec = nk.infer.TensorSpec.create((512, 512), nk.float32, nk.Placement(DEVICE, range(4)), nk.S(1))
    for f in (
        lambda x, key: x + random.normal(key, x.shape, placement=x.placement, sbp=x.sbp),
        lambda x, key: nk.nn.dropout(nk.tanh(x), 0.1, key) + 1,
    ):
        plan = nk.jit(f).explain(spec, KEY)
        assert (len(plan.kernels), plan.collectives, plan.kernels[0].views[-1].size) == (1, [], 512 * 128)


def test_keys_are_run_time_values():
    traces = []

    def step(state, number):
        traces.append(1)
        key, other = random.split(random.fold_in(state["key"], number))
        return {"key": key}, random.uniform(other, 5, high=number + 2)

    jitted, state = nk.jit(step), {"key": KEY}
    for number in range(3):
        expected, (state, found) = step(state, number), jitted(state, number)
        assert state == expected[0]
        np.testing.assert_array_equal(found.numpy(), expected[1].numpy())
    assert len(traces) == 3 + 1
    for f in (step, jitted):
        held, _ = f({"key": random.fold_in(KEY, nk.asarray(-5))}, 2**63)
        assert int(held["key"].bits) == step({"key": random.fold_in(KEY, -5)}, 2**63)[0]["key"].bits
    assert nk.jit(random.key)(7) == random.key(np.int8(7)) == KEY


def test_related_keys_are_independent():
    keys = [*map(random.key, range(4)), *random.split(KEY, 4), *(random.fold_in(KEY, n) for n in range(4)), KEY]
    assert len(set(keys)) == len(keys)
    draws = np.array([random.normal(key, COUNT).numpy() for key in keys])
    rows = [*draws, *(np.roll(draws[0], lag) for lag in (1, 2, 256))]
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / COUNT**0.5


@pytest.mark.parametrize("dtype", [nk.float32, nk.float64])
def test_floats_follow_their_distributions(dtype, rng):
    assert scipy.stats.kstest(random.normal(KEY, COUNT, dtype).numpy(), "norm").pvalue > LEVEL
    assert scipy.stats.kstest(random.uniform(KEY, COUNT, dtype).numpy(), "uniform").pvalue > LEVEL
    assert (
        scipy.stats.kstest(
            random.uniform(KEY, COUNT, dtype, low=-2, high=5).numpy(), scipy.stats.uniform(-2, 7).cdf
        ).pvalue
        > LEVEL
    )
    # No sample reaches the far tails, so the transform is checked there by itself.
    chances = np.concatenate([2 ** rng.uniform(-63, 0, 10000), rng.random(10000), [2.0**-63, 1]]).astype(dtype)
    exact = scipy.special.erfcinv(chances.astype(float)) * 2**0.5
    np.testing.assert_allclose(sampling.normal_tail(chances), exact, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_never_gives_its_upper_bound(dtype, setting):
    setting("NKERN_TARGET", "numpy")
    one = np.array(1, getattr(nk, dtype))
    assert np.all(random.uniform(KEY, 1000, dtype, low=1, high=float(np.nextafter(one, one + one))).numpy() == 1)
    x = random.uniform(KEY, COUNT, dtype).numpy().astype(float)
    assert 0 <= x.min() < x.max() < 1
    assert abs(x.mean() - 0.5) < 0.003


def test_integers_are_even_over_any_range(setting):
    setting("NKERN_TARGET", "numpy")
    ranges = [(0, 6, nk.int64), (-128, 128, nk.int8), (0, 3 * 2**30, nk.uint32), (0, 3 * 2**62, nk.uint64)]
    for low, high, dtype in [*ranges, (-(2**63), 2**63, nk.int64)]:
        x = random.integers(KEY, 20000, low, high, dtype).numpy()
        np.testing.assert_array_equal(nk.jit(lambda a, b: random.integers(KEY, 99, a, b, dtype))(low, high), x[:99])  # noqa: B023
        offsets, span = x.astype(object) - low, high - low
        assert x.dtype == dtype
        assert 0 <= offsets.min() <= offsets.max() < span
        # With only 64 bits, a span of 3 * 2**62 would favour one remainder in three.
        for classes in (offsets % (3 if span % 3 == 0 else 4), offsets * 2 // span):
            assert scipy.stats.chisquare(np.bincount(classes.astype(int))).pvalue > LEVEL


def test_bernoulli_and_categorical_have_their_probabilities():
    p = np.array([0, 0.01, 0.5, 1])
    x = random.bernoulli(KEY, p, (COUNT // 4, 4)).numpy()
    assert all(scipy.stats.binomtest(int(n), len(x), q).pvalue > LEVEL for n, q in zip(x.sum(0), p, strict=True))
    for column, q in enumerate(p):
        np.testing.assert_array_equal(random.bernoulli(KEY, q, (50, 4)).numpy()[:, column], x[:50, column])
    np.testing.assert_array_equal(random.bernoulli(KEY, nk.asarray(p)).numpy(), x[0])
    logits = np.float32([[0, 1, -2, -np.inf], [50, 50, 51, -np.inf]])
    drawn = random.categorical(KEY, logits.T, axis=0, shape=(10000, 2)).numpy()
    for row, chosen in zip(logits, drawn.T, strict=True):
        assert (
            scipy.stats.chisquare(np.bincount(chosen), scipy.special.softmax(row[:3].astype(float)) * 10000).pvalue
            > LEVEL
        )


def test_dropout_scales_and_has_a_gradient(rng):
    x = nk.asarray(rng.normal(size=(20, 50)))
    factor = ~random.bernoulli(KEY, 0.25, x.shape).numpy() / 0.75
    np.testing.assert_array_equal(nk.nn.dropout(x, 0.25, KEY).numpy(), x.numpy() * factor)
    gradient = nk.grad(lambda x, p, key: nk.nn.dropout(x, p, key).sum())
    for f in (gradient, nk.jit(gradient), nk.grad(nk.recompute(lambda x, p, key: nk.nn.dropout(x, p, key).sum()))):
        np.testing.assert_array_equal(f(x, 0.25, KEY).numpy(), factor)
    np.testing.assert_array_equal(nk.nn.dropout(x, 0, KEY).numpy(), x.numpy())
    assert not nk.nn.dropout(x, 1.0, KEY).numpy().any()
    assert nk.nn.dropout(x.astype(nk.bfloat16), np.float32(0.5), KEY).dtype == nk.bfloat16


def test_empty_and_single_draws():
    assert random.normal(KEY, (0, 3)).numpy().shape == (0, 3)
    assert random.permutation(KEY, 0).numpy().shape == (0,)
    assert random.normal(KEY).item() == random.normal(KEY, 2).numpy()[0]
    assert random.categorical(KEY, [-np.inf, 0.0]).item() == 1


@pytest.mark.parametrize(
    "action, error, text",
    [
        (lambda: random.normal(0, 3), TypeError, "normal: 0 is not a key"),
        (lambda: nk.jit(lambda seed: random.uniform(seed, 3))(0), TypeError, "nk.random.key"),
        (lambda: random.normal(random.split(KEY), 3), TypeError, "is not a key"),
        (lambda: nk.nn.dropout(np.ones(2), 0.5, 1), TypeError, "dropout: 1 is not a key"),
        (lambda: random.key(1.5), TypeError, "must be an integer"),
        (lambda: random.key(2**64), OverflowError, "64 bits"),
        (lambda: random.fold_in(KEY, nk.ones(())), TypeError, "one integer"),
        (lambda: random.split(KEY, -1), ValueError, "split into -1"),
        (lambda: random.normal(KEY, 3, nk.int32), TypeError, "draws floats"),
        (lambda: random.uniform(KEY, 3, low=1, high=1), ValueError, "no finite range"),
        (lambda: random.uniform(KEY, 3, nk.float16, high=1e6), ValueError, "no finite range"),
        (lambda: random.uniform(KEY, 3, high=nk.ones(3)), TypeError, "must be numbers"),
        (lambda: random.integers(KEY, 3, 0, 257, nk.uint8), OverflowError, "do not fit uint8"),
        (lambda: random.integers(KEY, 3, 4, 4), ValueError, "no integer"),
        (lambda: random.integers(KEY, 3, 0, 2.5), TypeError, "must be integers"),
        (lambda: random.bernoulli(KEY, np.ones(3), 2), ValueError, "broadcast"),
        (lambda: random.categorical(KEY, np.ones((3, 2)), shape=1), ValueError, "broadcast"),
        (lambda: nk.nn.dropout(np.ones(2), 1.5, KEY), ValueError, "p is 1.5"),
    ],
)
def test_bad_arguments_are_refused(action, error, text):
    with pytest.raises(error, match=text) as caught:
        action()
    assert isinstance(caught.value, nk.Error)
