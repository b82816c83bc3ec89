"""The `nk.nn` functions and `matmul` on plain arrays of any strides, in this process alone and with no MPI.

Each takes `out=`, an array of the result's shape and dtype, which may overlap an operand. Each can be called inside
`numba.njit`, and has `explain` and `source`.
"""

from collections.abc import Callable
from typing import Any

from nkern.api.training_kernels import (
    adamw,
    attention_backward,
    cross_entropy_backward,
    embedding_backward,
    gelu_backward,
    layer_norm_backward,
    log_softmax_backward,
    logsumexp_backward,
    matmul_backward,
    relu_backward,
    rms_norm_backward,
    rotary_backward,
    sigmoid_backward,
    silu_backward,
    softmax_backward,
)
from nkern.infer.arguments import Axes
from nkern.infer.dtypes import Array
from nkern.infer.functions import nn as composites
from nkern.infer.functions import reductions
from nkern.runtime.dispatch import call_on_arrays
from nkern.runtime.fused import Fused, kernel
from nkern.runtime.signatures import Parameters

__all__ = [
    "adamw",
    "attention",
    "attention_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "embedding",
    "embedding_backward",
    "fuse",
    "gelu",
    "gelu_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "logsumexp_backward",
    "matmul",
    "matmul_backward",
    "relu",
    "relu_backward",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
    "rotary_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
]


def fuse(f: Callable[..., Any], *, static: Parameters = ()) -> Fused:
    """Return `f`, written with operators and `nk` functions, as fused kernels on plain arrays. It takes `out=` too.

    As under `nk.jit`, integers and floats are run-time values unless `static` lists their positions or names.
    """
    return Fused(f, static=static)


@kernel()
def matmul(x1: Any, x2: Any, *, out: Any = None) -> Array:
    """Return `x1 @ x2`."""
    return call_on_arrays("matmul", reductions.matmul, (x1, x2), out)


@kernel("axis")
def softmax(x: Any, axis: Axes = -1, *, out: Any = None) -> Array:
    """See `nk.nn.softmax`."""
    return call_on_arrays("softmax", composites.softmax, (x,), out, axis)


@kernel("axis")
def log_softmax(x: Any, axis: Axes = -1, *, out: Any = None) -> Array:
    """See `nk.nn.log_softmax`."""
    return call_on_arrays("log_softmax", composites.log_softmax, (x,), out, axis)


@kernel("axis", "keepdims")
def logsumexp(x: Any, axis: Axes = -1, keepdims: bool = False, *, out: Any = None) -> Array:
    """See `nk.nn.logsumexp`."""
    return call_on_arrays("logsumexp", composites.logsumexp, (x,), out, axis, keepdims)


@kernel()
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Array:
    """See `nk.nn.layer_norm`."""
    return call_on_arrays("layer_norm", composites.layer_norm, (x, weight, bias, eps), out)


@kernel()
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Array:
    """See `nk.nn.rms_norm`."""
    return call_on_arrays("rms_norm", composites.rms_norm, (x, weight, eps), out)


@kernel("approximate")
def gelu(x: Any, approximate: str = "none", *, out: Any = None) -> Array:
    """See `nk.nn.gelu`."""
    return call_on_arrays("gelu", composites.gelu, (x,), out, approximate)


@kernel()
def relu(x: Any, *, out: Any = None) -> Array:
    """See `nk.nn.relu`."""
    return call_on_arrays("relu", composites.relu, (x,), out)


@kernel()
def silu(x: Any, *, out: Any = None) -> Array:
    """See `nk.nn.silu`."""
    return call_on_arrays("silu", composites.silu, (x,), out)


@kernel()
def sigmoid(x: Any, *, out: Any = None) -> Array:
    """See `nk.nn.sigmoid`."""
    return call_on_arrays("sigmoid", composites.sigmoid, (x,), out)


@kernel("causal")
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    *,
    out: Any = None,
) -> Array:
    """See `nk.nn.attention`."""
    return call_on_arrays("attention", composites.attention, (q, k, v, mask, scale), out, causal)


@kernel("base")
def rotary(x: Any, positions: Any = 0, base: float = 10000.0, frequencies: Any = None, *, out: Any = None) -> Array:
    """See `nk.nn.rotary`."""
    return call_on_arrays("rotary", composites.rotary, (x, positions, frequencies), out, base)


@kernel("padding_idx")
def embedding(ids: Any, table: Any, padding_idx: int | None = None, *, out: Any = None) -> Array:
    """See `nk.nn.embedding`."""
    return call_on_arrays("embedding", composites.embedding, (ids, table), out, padding_idx)


@kernel("ignore_index", "reduction")
def cross_entropy(
    logits: Any, targets: Any, ignore_index: int = -100, reduction: str = "mean", *, out: Any = None
) -> Array:
    """See `nk.nn.cross_entropy`."""
    return call_on_arrays("cross_entropy", composites.cross_entropy, (logits, targets), out, ignore_index, reduction)
