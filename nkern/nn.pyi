# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from typing import Literal

from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes
from nkern.infer.functions.random_keys import Key
from nkern.runtime.tensor_data import Tensor

def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    mask: TensorLike | None = None,
    scale: float | None = None,
) -> Tensor:
    """Return `softmax(q @ k.mT * scale) @ v`, for operands of shape (batch, heads, length, width)."""

def cross_entropy(
    logits: TensorLike,
    targets: TensorLike,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Return `-log_softmax(logits)` at the integer `targets`, reduced by "mean", "sum" or "none". Classes are last."""

def dropout(x: TensorLike, p: float, key: Key) -> Tensor:
    """Return `x` with each element zeroed with probability `p`, and the rest divided by `1 - p`."""

def embedding(ids: TensorLike, table: TensorLike, padding_idx: int | None = None) -> Tensor:
    """Return the rows of `table` that `ids` name. `padding_idx` must be a row; as in PyTorch it changes no value."""

def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return `x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""

def layer_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, eps: float = 1e-05
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis or those that `weight` has."""

def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """Return the logarithm of `softmax`, without underflow."""

def logsumexp(x: TensorLike, axis: Axes = -1, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` along an axis, without overflow."""

def relu(x: TensorLike) -> Tensor:
    """Return `maximum(x, 0)`."""

def rms_norm(x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-06) -> Tensor:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, over the last axis or those that `weight` has."""

def rotary(
    x: TensorLike, positions: TensorLike = 0, base: float = 10000.0, frequencies: TensorLike | None = None
) -> Tensor:
    """Return rotary embeddings of (..., length, width). As in Llama, element i turns with element i + width / 2."""

def sigmoid(x: TensorLike) -> Tensor:
    """Return `1 / (1 + exp(-x))`."""

def silu(x: TensorLike) -> Tensor:
    """Return `x * sigmoid(x)`."""

def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """Return `exp(x)` scaled to sum to 1 along an axis."""
