"""The neural-network functions in NumPy and float64, written apart from nkern's definitions."""

import math

import numpy as np


def softmax(x, axis=-1):
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def logsumexp(x, axis=-1):
    return np.logaddexp.reduce(x, axis)


def log_softmax(x, axis=-1):
    return x - np.expand_dims(logsumexp(x, axis), axis)


def layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def rms_norm(x, weight=1.0, eps=1e-6):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


def relu(x):
    return np.where(x < 0, 0, x)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def attention(q, k, v, causal=False, mask=None, scale=None):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], k.shape[2] - q.shape[2], bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        return np.where(np.all(scores == -np.inf, -1, keepdims=True), 0, softmax(scores)) @ v


def rotary(x, positions=0, base=10000.0, frequencies=None):
    half = x.shape[-1] // 2
    places = positions + np.arange(x.shape[-2]) if np.ndim(positions) == 0 else positions
    places = places[:, None] if (places.ndim, x.ndim) == (2, 4) else places
    angles = places[..., None] * (base ** (-np.arange(half) / half) if frequencies is None else frequencies)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def cross_entropy(logits, targets, ignore_index=-100, reduction="mean"):
    counted = targets != ignore_index
    losses = -np.take_along_axis(log_softmax(logits), (targets * counted)[..., None], -1)[..., 0] * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def gpt2(state, config, ids):
    """The logits of GPT-2, from the arrays in its checkpoint."""
    w = {name: array.astype(float) for name, array in state.items()}
    x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[1]]
    for layer in range(config["n_layer"]):

        def dense(name, x, layer=layer):
            return x @ w[f"h.{layer}.{name}.weight"] + w[f"h.{layer}.{name}.bias"]

        normed = layer_norm(x, w[f"h.{layer}.ln_1.weight"], w[f"h.{layer}.ln_1.bias"])
        parts = np.split(dense("attn.c_attn", normed), 3, -1)
        q, k, v = (part.reshape(*ids.shape, config["n_head"], -1).swapaxes(1, 2) for part in parts)
        x = x + dense("attn.c_proj", attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        normed = layer_norm(x, w[f"h.{layer}.ln_2.weight"], w[f"h.{layer}.ln_2.bias"])
        x = x + dense("mlp.c_proj", gelu(dense("mlp.c_fc", normed), "tanh"))
    return layer_norm(x, w["ln_f.weight"], w["ln_f.bias"]) @ w["wte.weight"].T
