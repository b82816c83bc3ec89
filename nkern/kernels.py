"""The `nk.nn` functions and `matmul` on plain NumPy arrays of any strides, in this process alone and with no MPI.

Each takes `out=`, an array of the result's shape and dtype, which may overlap an operand.
"""

from collections.abc import Callable
from typing import Any

from nkern.infer.arguments import Axes
from nkern.infer.dtypes import Array
from nkern.infer.job import nn as composites
from nkern.infer.job import reductions
from nkern.runtime.dispatch import call_on_arrays
from nkern.runtime.jit import Fused, Parameters

__all__ = [
    "attention",
    "cross_entropy",
    "embedding",
    "fuse",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "matmul",
    "relu",
    "rms_norm",
    "rotary",
    "sigmoid",
    "silu",
    "softmax",
]


def fuse(f: Callable[..., Any], *, static: Parameters = ()) -> Fused:
    """Return `f`, written with operators and `nk` functions, as fused kernels on plain arrays. It takes `out=` too.

    As under `nk.jit`, integers and floats are run-time values unless `static` lists their positions or names.
    """
    return Fused(f, static=static)


def matmul(x1: Any, x2: Any, *, out: Array | None = None) -> Array:
    """Return `x1 @ x2`."""
    return call_on_arrays("matmul", reductions.matmul, (x1, x2), out)


def softmax(x: Any, axis: Axes = -1, *, out: Array | None = None) -> Array:
    """See `nk.nn.softmax`."""
    return call_on_arrays("softmax", composites.softmax, (x,), out, axis)


def log_softmax(x: Any, axis: Axes = -1, *, out: Array | None = None) -> Array:
    """See `nk.nn.log_softmax`."""
    return call_on_arrays("log_softmax", composites.log_softmax, (x,), out, axis)


def logsumexp(x: Any, axis: Axes = -1, keepdims: bool = False, *, out: Array | None = None) -> Array:
    """See `nk.nn.logsumexp`."""
    return call_on_arrays("logsumexp", composites.logsumexp, (x,), out, axis, keepdims)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Array | None = None) -> Array:
    """See `nk.nn.layer_norm`."""
    return call_on_arrays("layer_norm", composites.layer_norm, (x, weight, bias, eps), out)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Array | None = None) -> Array:
    """See `nk.nn.rms_norm`."""
    return call_on_arrays("rms_norm", composites.rms_norm, (x, weight, eps), out)


def gelu(x: Any, approximate: str = "none", *, out: Array | None = None) -> Array:
    """See `nk.nn.gelu`."""
    return call_on_arrays("gelu", composites.gelu, (x,), out, approximate)


def relu(x: Any, *, out: Array | None = None) -> Array:
    """See `nk.nn.relu`."""
    return call_on_arrays("relu", composites.relu, (x,), out)


def silu(x: Any, *, out: Array | None = None) -> Array:
    """See `nk.nn.silu`."""
    return call_on_arrays("silu", composites.silu, (x,), out)


def sigmoid(x: Any, *, out: Array | None = None) -> Array:
    """See `nk.nn.sigmoid`."""
    return call_on_arrays("sigmoid", composites.sigmoid, (x,), out)


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """See `nk.nn.attention`."""
    return call_on_arrays("attention", composites.attention, (q, k, v, mask, scale), out, causal)


def rotary(
    x: Any, positions: Any = 0, base: float = 10000.0, frequencies: Any = None, *, out: Array | None = None
) -> Array:
    """See `nk.nn.rotary`."""
    return call_on_arrays("rotary", composites.rotary, (x, positions, frequencies), out, base)


def embedding(ids: Any, table: Any, padding_idx: int | None = None, *, out: Array | None = None) -> Array:
    """See `nk.nn.embedding`."""
    return call_on_arrays("embedding", composites.embedding, (ids, table), out, padding_idx)


def cross_entropy(
    logits: Any, targets: Any, ignore_index: int = -100, reduction: str = "mean", *, out: Array | None = None
) -> Array:
    """See `nk.nn.cross_entropy`."""
    return call_on_arrays("cross_entropy", composites.cross_entropy, (logits, targets), out, ignore_index, reduction)
