# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from typing import Any, Literal

from nkern.api.kernels import adamw as adamw
from nkern.api.kernels import fuse as fuse
from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes
from nkern.infer.dtypes import Array
from nkern.runtime.jit.fused import kernel

@kernel()
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    mask: TensorLike | None = None,
    scale: float | None = None,
    *,
    out: TensorLike | None = None,
) -> Array:
    """Return `nk.nn.attention` of plain arrays."""

@kernel()
def attention_backward(
    g: TensorLike,
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    mask: TensorLike | None = None,
    scale: float | None = None,
) -> tuple[Array, ...]:
    """Return the gradients of `q`, `k` and `v`."""

@kernel()
def cross_entropy(
    logits: TensorLike,
    targets: TensorLike,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    *,
    out: TensorLike | None = None,
) -> Array:
    """Return `nk.nn.cross_entropy` of plain arrays."""

@kernel()
def cross_entropy_backward(
    g: TensorLike,
    logits: TensorLike,
    targets: TensorLike,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Array:
    """Return the gradient of `logits`."""

@kernel()
def embedding(
    ids: TensorLike, table: TensorLike, padding_idx: int | None = None, *, out: TensorLike | None = None
) -> Array:
    """Return `nk.nn.embedding` of plain arrays."""

@kernel()
def embedding_backward(g: TensorLike, ids: TensorLike, table: TensorLike, padding_idx: int | None = None) -> Array:
    """Return the gradient of `table`."""

@kernel()
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none", *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.gelu` of plain arrays."""

@kernel()
def gelu_backward(g: TensorLike, x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Array:
    """Return the gradient of `x`."""

@kernel()
def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-05,
    *,
    out: TensorLike | None = None,
) -> Array:
    """Return `nk.nn.layer_norm` of plain arrays."""

@kernel()
def layer_norm_backward(
    g: TensorLike, x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, eps: float = 1e-05
) -> Any:
    """Return the gradient of `x`, in a tuple with that of `weight` or `bias` if it is given."""

@kernel()
def log_softmax(x: TensorLike, axis: Axes = -1, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.log_softmax` of plain arrays."""

@kernel()
def log_softmax_backward(g: TensorLike, y: TensorLike, axis: Axes = -1) -> Array:
    """Return the gradient of `x`, given the result `y` of `log_softmax` in its place."""

@kernel()
def logsumexp(x: TensorLike, axis: Axes = -1, keepdims: bool = False, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.logsumexp` of plain arrays."""

@kernel()
def logsumexp_backward(g: TensorLike, x: TensorLike, axis: Axes = -1, keepdims: bool = False) -> Array:
    """Return the gradient of `x`."""

@kernel()
def matmul(x1: TensorLike, x2: TensorLike, *, out: TensorLike | None = None) -> Array:
    """Return `nk.matmul` of plain arrays."""

@kernel()
def matmul_backward(g: TensorLike, x1: TensorLike, x2: TensorLike) -> tuple[Array, ...]:
    """Return the gradients of `x1` and `x2`."""

@kernel()
def relu(x: TensorLike, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.relu` of plain arrays."""

@kernel()
def relu_backward(g: TensorLike, x: TensorLike) -> Array:
    """Return the gradient of `x`."""

@kernel()
def rms_norm(
    x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-06, *, out: TensorLike | None = None
) -> Array:
    """Return `nk.nn.rms_norm` of plain arrays."""

@kernel()
def rms_norm_backward(g: TensorLike, x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-06) -> Any:
    """Return the gradient of `x`, in a tuple with that of `weight` if it is given."""

@kernel()
def rotary(
    x: TensorLike,
    positions: TensorLike = 0,
    base: float = 10000.0,
    frequencies: TensorLike | None = None,
    *,
    out: TensorLike | None = None,
) -> Array:
    """Return `nk.nn.rotary` of plain arrays."""

@kernel()
def rotary_backward(
    g: TensorLike,
    x: TensorLike,
    positions: TensorLike = 0,
    base: float = 10000.0,
    frequencies: TensorLike | None = None,
) -> Array:
    """Return the gradient of `x`."""

@kernel()
def sigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.sigmoid` of plain arrays."""

@kernel()
def sigmoid_backward(g: TensorLike, x: TensorLike) -> Array:
    """Return the gradient of `x`."""

@kernel()
def silu(x: TensorLike, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.silu` of plain arrays."""

@kernel()
def silu_backward(g: TensorLike, x: TensorLike) -> Array:
    """Return the gradient of `x`."""

@kernel()
def softmax(x: TensorLike, axis: Axes = -1, *, out: TensorLike | None = None) -> Array:
    """Return `nk.nn.softmax` of plain arrays."""

@kernel()
def softmax_backward(g: TensorLike, y: TensorLike, axis: Axes = -1) -> Array:
    """Return the gradient of `x`, given the result `y` of `softmax` in its place."""
