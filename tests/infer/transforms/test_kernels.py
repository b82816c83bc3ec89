"""The compiled backward kernels, beside formulas in float64, and the plans that hold them."""

import numpy as np
import pytest
from layouts import assert_matches, at_each_width

import nkern as nk
from nkern import B, S, kernels
from nkern.infer import TensorSpec

LINE = nk.Placement("cpu", range(4))


def pulled(f, g, *arrays):
    """Return the gradients of `sum(f * g)`."""
    return kernels.fuse(nk.grad(lambda g, *xs: nk.sum(f(*xs) * g), range(1, len(arrays) + 1)))(g, *arrays)


def attention_gradients(g, q, k, v, allowed):
    g, q, k, v = (np.nan_to_num(x.astype(float)) for x in (g, q, k, v))
    repeats, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    k, v = (np.repeat(x, repeats, 1) for x in (k, v))
    weights = np.exp(q @ k.mT * scale) * allowed
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    slopes = weights * (g @ v.mT - (g * (weights @ v)).sum(-1, keepdims=True)) * scale
    shared = (x.reshape(len(x), -1, repeats, *x.shape[2:]).sum(2) for x in (slopes.mT @ q, weights.mT @ g))
    return slopes @ k, *shared


@at_each_width([nk.float32, nk.float64, nk.float16])
def test_attention(dtype, width, rng):
    for length, keys, depth, columns in [(1, 7, 3, 5), (50, 50, 64, 64), (101, 67, 17, 70), (530, 600, 8, 2)]:
        q, g = (rng.normal(size=(2, length, 4, n)).astype(dtype).transpose(0, 2, 1, 3) for n in (depth, columns))
        k, v = (
            rng.normal(size=(2, 2, depth, keys)).astype(dtype).mT,
            rng.normal(size=(2, 2, keys, columns)).astype(dtype),
        )
        causal, mask = np.tri(length, keys, keys - length, bool), rng.random((length, keys)) < 0.7
        mask[length // 2], mask[:, -2:] = False, False
        for options, allowed in [({"causal": True}, causal), ({"mask": mask}, mask)]:
            if "mask" in options:
                k[:, :, -1] = v[:, :, -2] = np.nan
            found = pulled(lambda *xs, options=options: nk.nn.attention(*xs, **options), g, q, k, v)
            for x, expected in zip(found, attention_gradients(g, q, k, v, allowed), strict=True):
                assert_matches(x, expected.astype(dtype), 3e-2 if dtype == np.float16 else None)


@pytest.mark.parametrize("dtype", [np.float32, nk.bfloat16])
def test_embedding_and_take(dtype, compiled, rng):
    for columns in (1, 70, 1000):
        ids, g = rng.integers(0, 9, (7, 30)), rng.integers(-3, 4, (7, 30, columns)).astype(dtype)
        expected = np.zeros((10, columns))
        np.add.at(expected, ids[ids != 3], g[ids != 3].astype(float))
        (found,) = pulled(lambda table, ids=ids: nk.nn.embedding(ids, table, 3), g, np.ones((10, columns), dtype))
        assert_matches(found, expected.astype(dtype), 0)
    (found,) = pulled(lambda x: nk.take_along_axis(x, ids, axis=1), g[..., 0], np.ones((7, 9), dtype))
    assert_matches(found, (np.eye(9)[ids] * g[..., :1].astype(float)).sum(1).astype(dtype), 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_norms_and_losses(axis, compiled, rng):
    x, g, w, targets = (
        rng.normal(size=(300, 131)),
        rng.normal(size=(300, 131)),
        rng.normal(size=131),
        rng.integers(0, 131, 300),
    )
    x = np.asfortranarray(x) if axis == 0 else x
    for norm, centred in [(nk.nn.layer_norm, x - x.mean(1, keepdims=True)), (nk.nn.rms_norm, x)]:
        spread = np.sqrt((centred**2).mean(1, keepdims=True) + 1e-3)
        y = centred / spread
        expected = (g * w - y * (g * w * y).mean(1, keepdims=True)) / spread
        expected -= expected.mean(1, keepdims=True) * (norm is nk.nn.layer_norm)
        for_x, for_w = pulled(lambda x, w, norm=norm: norm(x, w, eps=1e-3), g, x, w)
        assert_matches(for_x, expected)
        assert_matches(for_w, (g * y).sum(0))
    chances = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_matches(pulled(lambda x: nk.nn.cross_entropy(x, targets), 1.0, x)[0], (chances - np.eye(131)[targets]) / 300)


def plan(f, argnums, *specs):
    return nk.jit(nk.grad(f, argnums), fuse="producers").explain(
        *(TensorSpec.create(s, t, LINE, sbp) for s, t, sbp in specs)
    )


def test_backward_kernels_are_fused():
    big, table = ((8, 4, 512, 64), nk.float32, S(0)), ((5000, 64), nk.float32, B)
    found = plan(lambda q, k, v, g: nk.sum(nk.nn.attention(q, k, v, True) * g), (0, 1, 2), *[big] * 4)
    assert [step.kind for step in found.steps] == ["attention_gradient", "rows", "rows"]
    assert found.arena < 2 * 4 * 512 * 512
    found = plan(lambda x, g: nk.sum(nk.nn.layer_norm(x) * g), 0, big, big)
    assert (len(found.steps), found.arena) == (1, 0)
    found = plan(lambda t, ids: nk.sum(nk.nn.embedding(ids, t)), 0, table, ((7,), nk.int64, B))
    assert "scatter_add" in [step.kind for step in found.steps]


def test_a_vocabulary_split_loss_never_gathers_its_logits():
    def loss(table, ids):
        return nk.nn.cross_entropy(nk.nn.embedding(ids, table) @ table.T, ids)

    found = plan(loss, 0, ((50001, 16), nk.float32, S(0)), ((4, 32), nk.int64, B))
    assert {step.kind for step in found.collectives} == {"all_reduce"}
    assert max(step.views[-1].size for step in found.collectives) == 4 * 32 * 16
    assert found.arena < 2.5 * 128 * 12501 * 4


def test_recomputation_saves_memory():
    def loss(wrap, w, x):
        for _ in range(8):
            x = wrap(lambda x: x + nk.tanh(nk.tanh(x @ w) @ w.T))(x)
        return nk.sum(x)

    specs = ((64, 1024), nk.float32, B), ((4096, 64), nk.float32, S(0))
    kept, again = (plan(lambda *xs, wrap=wrap: loss(wrap, *xs), 0, *specs) for wrap in (lambda f: f, nk.recompute))
    assert again.peak_memory < kept.peak_memory / 2
