"""With no `weight`, a function that divides by a count gives the whole batch's result on micro-batches, or raises."""

import numpy as np
import pytest
from layouts import LONG, assert_matches, passes_of

import nkern as nk
from nkern.infer import TensorSpec

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(4, 5)), RNG.normal(size=(7, 3, 4))
# Rows 1 and 4, which are one of three parts, have no token.
TARGETS = np.where(RNG.random((7, 3)) < [[0.7], [0], [0.4], [1], [0], [0.5], [0.5]], RNG.integers(0, 5, (7, 3)), -100)


@pytest.fixture(autouse=True)
def on_numpy(setting):
    """The counts are mended before any target sees them."""
    setting("NKERN_TARGET", "numpy")


def entropy(w, x, y):
    return nk.nn.cross_entropy(x @ w, y)


def each(w, x, y):
    return nk.sum(nk.sin(x @ w), axis=-1)


def masked(w, x, y):
    return nk.sum(each(w, x, y) * (y >= 0))


def holes(w, x, y):
    return nk.where(y >= 0, each(w, x, y), nk.nan)


def drawn(w, x, y):
    kept = nk.random.bernoulli(nk.random.key(0), 0.5, y.shape)
    return nk.sum(each(w, x, y) * kept) / nk.sum(kept)


LOSSES = {
    "cross_entropy": entropy,
    "flattened": lambda w, x, y: entropy(w, x.reshape(-1, 4), y.reshape(-1)),
    "scaled, with other terms": lambda w, x, y: 3 * entropy(w, x, y) / 2 + nk.sum(w * w) - nk.mean(each(w, x, y)),
    "two masks": lambda w, x, y: entropy(w, x, y) + entropy(w, x[:, :2], y[:, 1:]),
    "recomputed": nk.recompute(entropy),
    "masked sum": lambda w, x, y: masked(w, x, y) / nk.sum(y >= 0),
    "clamped count": lambda w, x, y: masked(w, x, y) / nk.maximum(nk.sum(y >= 0) * 1.0, 4),
    "shifted count": lambda w, x, y: masked(w, x, y) / (nk.sum((y >= 0) * 1.0) + 1e-3),
    "guarded count": lambda w, x, y: nk.where((n := nk.sum(y >= 0)) > 5, masked(w, x, y) / n, 0),
    "reciprocal": lambda w, x, y: masked(w, x, y) * (1 / nk.sum(y >= 0)),
    "divided first": lambda w, x, y: nk.sum(each(w, x, y) * ((y >= 0) / nk.sum(y >= 0))),
    "two means": lambda w, x, y: nk.mean(each(w, x, y) * (y >= 0)) / nk.mean(y >= 0),
    "each row's own count": lambda w, x, y: nk.mean(nk.sum(each(w, x, y), 1) / (nk.sum(y >= 0, 1) + 1)),
    "each row's, once flattened": lambda w, x, y: nk.nanmean(holes(w, x, abs(y)).ravel().reshape(-1, 3), axis=1).mean(),
    "each column's, once flattened": lambda w, x, y: nk.nanmean(holes(w, x, y).ravel().reshape(-1, 3), axis=0).sum(),
    "time first": lambda w, x, y: entropy(w, x.transpose(1, 0, 2).reshape(-1, 4), y.T.reshape(-1)),
    "nanmean": lambda w, x, y: nk.nanmean(holes(w, x, y)),
    "nanmean of columns": lambda w, x, y: nk.sum(nk.nanmean(holes(w, x, y).T, axis=1)),
    "average": lambda w, x, y: nk.average(each(w, x, y), weights=(y >= 0) * 0.5),
    "learned weights": lambda w, x, y: nk.average(each(w, x, y), weights=nk.exp(x @ w[:, 0])),
    "dot": lambda w, x, y: nk.dot(m := (y[:, 0] >= 0) * 1.0, each(w, x, y)[:, 0]) / nk.dot(m, m),
    "drawn mask": drawn,
}


def assert_whole(f, count, *arguments):
    found, expected = (nk.jit(nk.value_and_grad(g))(*arguments) for g in (nk.micro_batched(f, count), f))
    for x, y in zip(found, expected, strict=True):
        assert np.isfinite(y.numpy()).all()
        assert_matches(x, y.numpy())


@pytest.mark.ranks(3, 1, 1)
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_gradient_are_the_whole_batchs(name):
    assert_whole(LOSSES[name], 3, nk.asarray(W), nk.asarray(X, sbp=nk.S(0)), nk.asarray(TARGETS, sbp=nk.S(0)))


@pytest.mark.parametrize("count", [5, pytest.param(7, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "name", LOSSES if LONG else ["cross_entropy", "each row's, once flattened", "time first", "dot"]
)
def test_parts_of_one_row(name, count):
    assert_whole(LOSSES[name], count, W, X, TARGETS)


@pytest.mark.parametrize(
    "f",
    [
        lambda w, x, y: masked(w, x, y) / nk.maximum(nk.sum(y >= 0) * 5, 1),
        lambda w, x, y: nk.sum(each(w, x, y) * (y >= 0) / (nk.sum(y >= 0) * 5 + 1e-3)),
    ],
)
def test_a_count_may_be_multiplied_by_the_channels(f):
    assert_whole(f, 2, W, X, TARGETS)


def test_results_may_be_cast_and_in_a_tree():
    def f(w, x, y):
        right = nk.sum(nk.argmax(x @ w, axis=-1) == y) / nk.sum(y >= 0)
        return entropy(w, x, y).astype(nk.float32), {"accuracy": right, "size": nk.mean(x * x)}

    (loss, metrics), (whole, expected) = nk.micro_batched(f, 3)(W, X, TARGETS), f(*map(nk.asarray, (W, X, TARGETS)))
    for x, y in zip([loss, *metrics.values()], [whole, *expected.values()], strict=True):
        assert_matches(x, y.numpy())


@pytest.mark.ranks
def test_stages_with_a_batch_of_arrays():
    first, last = (nk.Placement("cpu", [rank]) for rank in (0, nk.world_size() - 1))

    def f(ws, x, y):
        return entropy(ws[1], nk.tanh(x @ ws[0]), y)

    ws, everywhere = [nk.asarray(W[:, :4], placement=first), nk.asarray(W, placement=last)], nk.Placement("cpu")
    loss, grads = nk.value_and_grad(nk.micro_batched(f, 3))(ws, X, TARGETS)
    whole, expected = nk.value_and_grad(f)([W[:, :4], W], X, TARGETS)
    for x, y in zip([loss, *grads], [whole, *expected], strict=True):
        assert_matches(x.to(everywhere, nk.B), y.numpy())


@pytest.mark.parametrize(
    "f",
    [
        lambda w, x, y: nk.exp(entropy(w, x, y)),
        lambda w, x, y: entropy(w, x, y) * nk.mean(x),
        lambda w, x, y: nk.nanvar(holes(w, x, y)),
        lambda w, x, y: masked(w, x, y) / (y.size - nk.sum(y < 0)),
        lambda w, x, y: masked(w, x, y) / nk.maximum(nk.mean(y >= 0), 0.5),
        lambda w, x, y: (masked(w, x, y) + 0.5) / nk.sum(y >= 0),
        lambda w, x, y: 1 / nk.sum(y >= 0),
        lambda w, x, y: nk.sum(each(w, x, y) * (y >= 0) / (y.size - nk.sum(y < 0))),
        lambda w, x, y: nk.mean(each(w, x, y) * ((y >= 0) / (nk.mean(y >= 0) + 1e-8))),
    ],
)
def test_what_no_mean_gives_is_refused_unless_the_parts_have_weights(f):
    with pytest.raises(nk.UnsupportedError, match="pass weight="):
        nk.micro_batched(f, 2)(W, X, TARGETS)
    parts = [float(f(*map(nk.asarray, (W, X[at::2], TARGETS[at::2])))) for at in range(2)]
    assert_matches(nk.micro_batched(f, 2, weight=lambda *_: 1)(W, X, TARGETS), np.mean(parts))


def layers(ws, x, y, head):
    for w in ws:
        x = nk.tanh(x @ w)
    return nk.nn.cross_entropy(x, y) if head == "cross_entropy" else nk.nanmean(x)


def plan_of(homes, batch, count, rank, head="cross_entropy"):
    ws = [TensorSpec.create((256, 256), nk.float32, home) for home in homes]
    x, y = TensorSpec.create((count * 1024, 256), nk.float32, *batch), TensorSpec.create(count * 1024, nk.int64, *batch)
    return nk.grad(nk.micro_batched(lambda ws, x, y: layers(ws, x, y, head), count)).job(ws, x, y).plan(rank=rank)


@pytest.mark.parametrize("rank", range(3))
def test_each_stage_still_alternates_forward_and_backward(rank):
    plan = plan_of([nk.Placement("cpu", [stage]) for stage in range(3)], [nk.Placement("cpu", range(3))], 6, rank)
    backward, warm = "B" * (1 + (rank > 0)), 3 - rank
    assert passes_of(plan) == "F" * warm + (backward + "F") * (6 - warm) + backward * warm


@pytest.mark.parametrize("head", ["cross_entropy", "nanmean"])
def test_neither_memory_nor_traffic_grows_with_the_count(head):
    line = nk.Placement("cpu", range(4))
    few, many = (plan_of([line] * 3, [line, nk.S(0)], count, 0, head) for count in (3, 12))
    assert many.memory["temporaries"] < 1.3 * few.memory["temporaries"]
    assert many.traffic == few.traffic
