"""Neural-network functions on tensors, with PyTorch's meanings."""

from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.infer.arguments import Axes
from nkern.infer.errors import located
from nkern.infer.functions import nn as composites
from nkern.infer.functions import random
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor

if TYPE_CHECKING:
    from nkern.random import Key

__all__ = [
    "attention",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "relu",
    "rms_norm",
    "rotary",
    "sigmoid",
    "silu",
    "softmax",
]


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """Return `exp(x)` scaled to sum to 1 along an axis."""
    return call("softmax", composites.softmax, (x,), axis)


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    """Return the logarithm of `softmax`, without underflow."""
    return call("log_softmax", composites.log_softmax, (x,), axis)


def logsumexp(x: Any, axis: Axes = -1, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` along an axis, without overflow."""
    return call("logsumexp", composites.logsumexp, (x,), axis, keepdims)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis or those that `weight` has."""
    return call("layer_norm", composites.layer_norm, (x, weight, bias, eps))


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, over the last axis or those that `weight` has."""
    return call("rms_norm", composites.rms_norm, (x, weight, eps))


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """Return `x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    return call("gelu", composites.gelu, (x,), approximate)


def relu(x: Any) -> Tensor:
    """Return `maximum(x, 0)`."""
    return call("relu", composites.relu, (x,))


def silu(x: Any) -> Tensor:
    """Return `x * sigmoid(x)`."""
    return call("silu", composites.silu, (x,))


def sigmoid(x: Any) -> Tensor:
    """Return `1 / (1 + exp(-x))`."""
    return call("sigmoid", composites.sigmoid, (x,))


def attention(q: Any, k: Any, v: Any, causal: bool = False, mask: Any = None, scale: float | None = None) -> Tensor:
    """Return `softmax(q @ k.mT * scale) @ v`, for operands of shape (batch, heads, length, width).

    `k` and `v` may have fewer heads, which consecutive query heads then share. A query that may see no key gives zeros.
    Keys after the last that any query sees are ignored, whatever they hold; NaN in another hidden value may spread.

    Args:
        causal: hide later keys, aligning the last query with the last key.
        mask: broadcasts to (batch, heads, queries, keys). True attends; a float mask is added to the scores.
        scale: by default, one over the square root of the width.
    """
    return call("attention", composites.attention, (q, k, v, mask, scale), causal)


def rotary(x: Any, positions: Any = 0, base: float = 10000.0, frequencies: Any = None) -> Tensor:
    """Return rotary embeddings of (..., length, width). As in Llama, element i turns with element i + width / 2.

    Args:
        positions: that of the first token, or each token's, as (length,) or (batch, length). They have no gradient.
        base: pair i turns by `base ** (-2 * i / width)` for each position.
        frequencies: those angles, for a model that scales them. They have no gradient either.
    """
    return call("rotary", composites.rotary, (x, positions, frequencies), base)


def embedding(ids: Any, table: Any, padding_idx: int | None = None) -> Tensor:
    """Return the rows of `table` that `ids` name. `padding_idx` must be a row; as in PyTorch it changes no value."""
    return call("embedding", composites.embedding, (ids, table), padding_idx)


def cross_entropy(logits: Any, targets: Any, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """Return `-log_softmax(logits)` at the integer `targets`, reduced by "mean", "sum" or "none". Classes are last."""
    return call("cross_entropy", composites.cross_entropy, (logits, targets), ignore_index, reduction)


@located
def dropout(x: Any, p: float, key: "Key") -> Tensor:
    """Return `x` with each element zeroed with probability `p`, and the rest divided by `1 - p`."""
    # Importing keys loads the library of trees, which nothing else here needs.
    from nkern.random import bits_of

    return call("dropout", random.dropout, (x, p.item() if isinstance(p, np.generic) else p, bits_of(key)))
