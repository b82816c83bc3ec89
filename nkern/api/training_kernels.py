"""The backward kernels and the AdamW update, on plain arrays. `nkern.kernels` offers them.

`f_backward(g, ...)` takes the gradient of the result and then the arguments of `f`, and gives those of its floats.
"""

import functools
from collections.abc import Callable
from typing import Any

from nkern.infer.arguments import Axes
from nkern.infer.errors import ArgumentTypeError, ShapeError
from nkern.infer.functions import nn, optimizers, reductions
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.movement import zeros
from nkern.infer.transforms.gradients import gradients
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.fused import Fused
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace


def _fused(*static: str) -> Callable[[Callable[..., Any]], Fused]:
    def decorate(function: Callable[..., Any]) -> Fused:
        # Its shapes are the caller's business, so many traces are no mistake.
        (fused := Fused(function, static=static))._watch.silence()
        return fused

    return decorate


def _check_fits(g: Any, result: Any) -> None:
    if getattr(g, "shape", None) != result.shape:
        raise ShapeError(f"the gradient must have the result's shape, {result.shape}.", "Pass the gradient first.")


def _backward(function: Callable[..., Value], wanted: list[int], g: Any, operands: list[Any], *static: Any) -> Any:
    """Return the gradient of the operand at each position in `wanted`, or of the only one."""

    @functools.wraps(function)
    def pulled(*arguments: Any) -> tuple[Value, ...]:
        *given, g = arguments[: len(operands) + 1]
        for at in wanted:
            given[at] = g.graph.alias(given[at])
        _check_fits(g, result := function(*given, *static))
        found = gradients(result, astype(g, result.dtype), targets := [given[at] for at in wanted])
        return tuple(zeros(x.spec, g) if y is None else astype(y, x.dtype) for x, y in zip(targets, found, strict=True))

    results = call_many(f"{function.__name__}_backward", pulled, [*operands, g])
    return results if results[1:] else results[0]


def _from_result(function: Callable[..., Value], g: Any, y: Any, axis: Axes) -> Any:
    _check_fits(g, y)
    return call(function.__name__.replace("gradient", "backward"), function, (g, y), axis)


@_fused("axis")
def softmax_backward(g: Any, y: Any, axis: Axes = -1) -> Any:
    """Return the gradient of `x`, given the result `y = softmax(x, axis)` in its place."""
    return _from_result(nn.softmax_gradient, g, y, axis)


@_fused("axis")
def log_softmax_backward(g: Any, y: Any, axis: Axes = -1) -> Any:
    """Return the gradient of `x`, given the result `y = log_softmax(x, axis)` in its place."""
    return _from_result(nn.log_softmax_gradient, g, y, axis)


@_fused("axis", "keepdims")
def logsumexp_backward(g: Any, x: Any, axis: Axes = -1, keepdims: bool = False) -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.logsumexp, [0], g, [x], axis, keepdims)


@_fused()
def layer_norm_backward(g: Any, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Return the gradient of `x`, in a tuple with those of `weight` and `bias` if either is given."""
    wanted = [at for at, each in enumerate((x, weight, bias)) if each is not None]
    return _backward(nn.layer_norm, wanted, g, [x, weight, bias, eps])


@_fused()
def rms_norm_backward(g: Any, x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """Return the gradient of `x`, in a tuple with that of `weight` if it is given."""
    return _backward(nn.rms_norm, [0] if weight is None else [0, 1], g, [x, weight, eps])


@_fused("approximate")
def gelu_backward(g: Any, x: Any, approximate: str = "none") -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.gelu, [0], g, [x], approximate)


@_fused()
def relu_backward(g: Any, x: Any) -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.relu, [0], g, [x])


@_fused()
def silu_backward(g: Any, x: Any) -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.silu, [0], g, [x])


@_fused()
def sigmoid_backward(g: Any, x: Any) -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.sigmoid, [0], g, [x])


@_fused()
def matmul_backward(g: Any, x1: Any, x2: Any) -> Any:
    """Return the gradients of `x1` and `x2`."""
    return _backward(reductions.matmul, [0, 1], g, [x1, x2])


@_fused("causal")
def attention_backward(
    g: Any, q: Any, k: Any, v: Any, causal: bool = False, mask: Any = None, scale: float | None = None
) -> Any:
    """Return the gradients of `q`, `k` and `v`."""
    return _backward(nn.attention, [0, 1, 2], g, [q, k, v, mask, scale], causal)


@_fused("base")
def rotary_backward(g: Any, x: Any, positions: Any = 0, base: float = 10000.0, frequencies: Any = None) -> Any:
    """Return the gradient of `x`."""
    return _backward(nn.rotary, [0], g, [x, positions, frequencies], base)


@_fused("padding_idx")
def embedding_backward(g: Any, ids: Any, table: Any, padding_idx: int | None = None) -> Any:
    """Return the gradient of `table`."""
    return _backward(nn.embedding, [1], g, [ids, table], padding_idx)


@_fused("ignore_index", "reduction")
def cross_entropy_backward(g: Any, logits: Any, targets: Any, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """Return the gradient of `logits`. For a mean or a sum, `g` is a number, usually 1.0."""
    return _backward(nn.cross_entropy, [0], g, [logits, targets], ignore_index, reduction)


@_fused("betas", "eps", "weight_decay")
def adamw(
    p: Any,
    g: Any,
    mean: Any,
    square: Any,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """Update a parameter and its two moments in place, as `nk.optim.AdamW` does. `step` counts from 1."""
    if not all(isinstance(x, Tensor) for x in (p, g, mean, square)):
        raise ArgumentTypeError("adamw needs four arrays: a parameter, its gradient and its two moments.")
    if len({x.shape for x in (p, g, mean, square)}) > 1:
        raise ShapeError(f"adamw: a parameter of shape {p.shape} has a gradient or a moment of another shape.")
    trace = current_trace()
    trace.graph.begin("adamw")
    trace.graph.tape.apply(optimizers.check_step, lr, step)
    value, gradient, *moments = map(trace.value, (p, g, mean, square))
    news = optimizers.updated(optimizers.AdamW(0, betas, eps, weight_decay), lr, step, value, gradient, moments)
    for old, new in zip((p, mean, square), news, strict=True):
        old[...] = Tensor._tracing(new)
