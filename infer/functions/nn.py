"""The neural-network functions of `nk.nn`. Half types are worked in float32."""

import functools
import math
from collections.abc import Callable
from typing import Concatenate, Literal, ParamSpec

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_int, broadcast_shapes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from nkern.infer.functions import indexing
from nkern.infer.functions.arithmetic import clip, logistic
from nkern.infer.functions.indexing import elements_at, slices_at
from nkern.infer.functions.reductions import mean, reduce
from nkern.infer.functions.registry import RunTimeFloat, function
from nkern.infer.functions.shapes import at_least, expand_dims, flip, reshape, squeeze
from nkern.infer.ir.builtin import summed_to
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.attention import Attention
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import Operand, as_value, astype, divide_or_zero, where, widen
from nkern.infer.primitives.scalar_ops import exp, log, sqrt

_Rest = ParamSpec("_Rest")
_OfValue = Callable[Concatenate[Value, _Rest], Value]


def _in_float(composite: _OfValue[_Rest]) -> _OfValue[_Rest]:
    """Require a float as the first operand, widen it, and round the result back once."""

    @functools.wraps(composite)
    def wrapper(x: Value, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Value:
        if not dtypes.is_float(x.dtype):
            raise DTypeError(f"it needs a floating-point operand, not {x.dtype}.", "Cast it with astype(nk.float32).")
        return astype(composite(widen(x), *args, **kwargs), x.dtype)

    return wrapper


@_in_float
def _softmax_gradient(g: Value, y: Value, axis: Axes) -> Value:
    """Return the gradient of `softmax`, which needs only the result `y`."""
    return y * (g - reduce(g * y, "sum", axis))


@function("nn", kernel=True, backward=_softmax_gradient)
@_in_float
def softmax(x: Value, axis: Axes = -1) -> Value:
    """Return `exp(x)` scaled to sum to 1 along an axis.

    >>> nk.nn.softmax(nk.asarray([1.0, 1.0, -nk.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    # Subtracting the maximum keeps the exponentials from overflowing.
    weights = exp(x - reduce(x, "max", axis))
    result = weights * (1 / reduce(weights, "sum", axis))
    result.softmax_of = x if as_axes(axis, x.ndim) == (x.ndim - 1,) else None
    return x.graph.derive(result, lambda g, y, _: [_softmax_gradient(g, y, axis)], [x])


@_in_float
def _log_softmax_gradient(g: Value, y: Value, axis: Axes) -> Value:
    """Return the gradient of `log_softmax`, which needs only the result `y`."""
    return g - exp(widen(y)) * reduce(g, "sum", axis)


@function("nn", kernel=True, backward=_log_softmax_gradient)
@_in_float
def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """Return the logarithm of `softmax`, without underflow.

    >>> nk.nn.log_softmax(nk.asarray([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
    """
    # The maximum is subtracted first, or adding the logarithm to it would round the logarithm away.
    shifted = x - reduce(x, "max", axis)
    result = shifted - log(reduce(exp(shifted), "sum", axis))
    return x.graph.derive(result, lambda g, y, _: [_log_softmax_gradient(g, y, axis)], [x])


@function("nn", kernel=True)
@_in_float
def logsumexp(x: Value, axis: Axes = -1, keepdims: bool = False) -> Value:
    """Return `log(sum(exp(x)))` along an axis, without overflow."""
    # The largest float stands in for an infinite maximum, since subtracting that would give NaN.
    limit = float(dtypes.limits(x.dtype).max)
    top = x.graph.stopped(clip(reduce(x, "max", axis), -limit, limit))
    total = reduce(exp(x - top), "sum", axis)
    # A line that is all -inf has gradient 0, as a wholly masked row of attention does.
    result = x.graph.derive(log(total), lambda g, _, total: [divide_or_zero(g, total)], [total]) + top
    return result if keepdims else squeeze(result, range(x.ndim) if axis is None else axis)


@function("nn", kernel=True)
@_in_float
def layer_norm(x: Value, weight: Value | None = None, bias: Value | None = None, eps: RunTimeFloat = 1e-5) -> Value:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis or those that `weight` has.

    >>> nk.nn.layer_norm(nk.asarray([1.0, 5.0]), eps=0.0).tolist()
    [-1.0, 1.0]
    """
    # The variance is taken about the mean, so that a large mean cancels nothing.
    result = _scaled(x, _normalised_axes(x, weight, bias), weight, eps, True)
    return result if bias is None else result + astype(bias, x.dtype)


@function("nn", kernel=True)
@_in_float
def rms_norm(x: Value, weight: Value | None = None, eps: RunTimeFloat = 1e-6) -> Value:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, over the last axis or those that `weight` has.

    >>> nk.nn.rms_norm(nk.asarray([2.0, -2.0]), weight=[1.0, 10.0], eps=0.0).tolist()
    [1.0, -10.0]
    """
    return _scaled(x, _normalised_axes(x, weight), weight, eps, False)


def _scaled(x: Value, axes: Axes, weight: Value | None, eps: Operand, is_centred: bool) -> Value:
    """The gradient's two means depend on nothing but its operands, so one pass makes both."""

    def pull(g: Value, y: Value, _: Value, eps: Value, factor: Value) -> list[Value]:
        along = mean(g * y, axes, keepdims=True) * factor
        for_x = (g - mean(g, axes, keepdims=True) if is_centred else g) * factor - y * along
        return [for_x, summed_to(along * factor * (-0.5 * y.size / max(factor.size, 1)), eps.shape)]

    eps = as_value(eps, x.dtype, x)
    centred = x - mean(x, axes, keepdims=True) if is_centred else x
    factor = 1 / sqrt(mean(centred * centred, axes, keepdims=True) + eps)
    result = x.graph.derive(centred * factor, pull, [x, eps], factor)
    return result if weight is None else result * astype(weight, x.dtype)


def _normalised_axes(x: Value, *parameters: Value | None) -> Axes:
    """The parameters' shape says how many trailing axes are normalised. Without any, it is the last."""
    shapes = {p.shape for p in parameters if p is not None} or {x.shape[-1:]}
    shape = min(shapes)
    if len(shapes) > 1 or not shape or x.shape[-len(shape) :] != shape:
        fix = "Pass arrays that have the shape of the trailing axes to normalise, such as ones(x.shape[-1])."
        raise ShapeError(f"shape {x.shape} does not end in the shape of the weight and bias.", fix)
    return range(-len(shape), 0)


@function("nn", kernel=True)
@_in_float
def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    """Return `x` times the normal distribution function of `x`, or with "tanh" its usual approximation.

    >>> nk.nn.gelu(nk.asarray([0.0, 1.0])).numpy().round(3).tolist()
    [0.0, 0.841]
    """
    # The tanh form uses 1 + tanh(u) = 2 / (1 + exp(-2u)), which is cheaper and does not cancel.
    if approximate == "none":
        return x * scalar_ops.ndtr(x)
    if approximate != "tanh":
        raise ArgumentError(f"approximate is {approximate!r}.", 'Pass "none" or "tanh".')
    slope = -2 * math.sqrt(2 / math.pi)

    def pull(g: Value, _: Value, x: Value) -> list[Value]:
        gate = sigmoid(x * (x * x * (-0.044715 * slope) - slope))
        spread = gate * (1 - gate)
        return [g * (gate + where(spread == 0, 0, spread * x * (x * x * (-3 * 0.044715 * slope) - slope)))]

    return x.graph.derive(x / (1 + exp(x * (x * x * (0.044715 * slope) + slope))), pull, [x])


@function("nn", kernel=True)
def relu(x: Value) -> Value:
    """Return `maximum(x, 0)`.

    >>> nk.nn.relu(nk.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    # NaN stays NaN. The gradient at zero is zero.
    return x.graph.derive(scalar_ops.maximum(x, 0), lambda g, y, _: [where(y <= 0, 0, g)], [x])


@function("nn", kernel=True)
@_in_float
def sigmoid(x: Value) -> Value:
    """Return `1 / (1 + exp(-x))`."""
    return logistic(x)


@function("nn", kernel=True)
@_in_float
def silu(x: Value) -> Value:
    """Return `x * sigmoid(x)`.

    >>> float(nk.nn.silu(nk.asarray(0.0)))
    0.0
    """

    def pull(g: Value, _: Value, x: Value) -> list[Value]:
        gate = sigmoid(x)
        return [g * (gate * (1 + x * (1 - gate)))]

    return x.graph.derive(x / (1 + exp(-x)), pull, [x])


@function("nn", kernel=True, gradients=("q", "k", "v"))
def attention(
    q: Value, k: Value, v: Value, causal: bool = False, mask: Value | None = None, scale: RunTimeFloat | None = None
) -> Value:
    """Return `softmax(q @ k.mT * scale) @ v`, for operands of shape (batch, heads, length, width).

    `k` and `v` may have fewer heads, which consecutive query heads then share. A query that may see no key gives zeros.
    Keys after the last that any query sees are ignored, whatever they hold; NaN in another hidden value may spread.

    Args:
        causal: hide later keys, aligning the last query with the last key.
        mask: broadcasts to (batch, heads, queries, keys). True attends; a float mask is added to the scores.
        scale: by default, one over the square root of the width.

    >>> q = k = nk.zeros((1, 1, 2, 1))  # equal scores, so each query averages the values that it may see
    >>> v = nk.asarray([2.0, 4.0]).reshape(1, 1, 2, 1)
    >>> nk.nn.attention(q, k, v, causal=True).ravel().tolist()
    [2.0, 3.0]
    """
    # It is a primitive, so that its kernel need not hold the scores.
    if any(not dtypes.is_float(x.dtype) for x in (q, k, v)):
        raise DTypeError("q, k and v must be floating-point.", "Cast them with astype(nk.float32).")
    if not isinstance(causal, int | np.bool_):
        raise ArgumentTypeError("causal must be a bool.", "Pass a mask by keyword, as mask=.")
    dtype = dtypes.promote(q.dtype, k.dtype, v.dtype)
    scale = max(q.shape[-1] if q.ndim else 1, 1) ** -0.5 if scale is None else scale
    operands = [*(astype(x, dtype) for x in (q, k, v)), as_value(scale, dtypes.widened(dtype), q)]
    if mask is not None:
        mask = astype(mask, dtypes.widened(dtype)) if dtypes.is_float(mask.dtype) else mask
        operands.append(at_least(mask, 4))
    return q.graph.add(Attention(causal=bool(causal)), operands)


@function("nn", kernel=True, gradients=("x",))
@_in_float
def rotary(x: Value, positions: Operand = 0, base: float = 10000.0, frequencies: Value | None = None) -> Value:
    """Return rotary embeddings of (..., length, width). As in Llama, element i turns with element i + width / 2.

    Args:
        positions: that of the first token, or each token's, as (length,) or (batch, length). They have no gradient.
        base: pair i turns by `base ** (-2 * i / width)` for each position.
        frequencies: those angles, for a model that scales them. They have no gradient either.
    """
    # The angles are float64, in which a late position loses nothing. The gradient turns back by the same angles.
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"x has shape {x.shape}.", "Pass (..., length, width), with an even width.")
    graph = x.graph
    length = x.shape[-2]
    half = x.shape[-1] // 2
    if isinstance(positions, Value) and positions.ndim:
        given = positions
    else:
        given = graph.iota((length,), 0, x.placement) + positions
    places = expand_dims(given, 1) if (given.ndim, x.ndim) == (2, 4) else given
    if broadcast_shapes(places.shape, x.shape[:-1]) != x.shape[:-1]:
        raise ShapeError(f"positions of shape {given.shape} do not fit x, of shape {x.shape}.")
    if frequencies is None:
        if not (isinstance(base, int | float | np.number) and 0 < base < math.inf):
            raise ArgumentError(f"base is {base!r}.", "Pass a positive number, and under jit a static one.")
        frequencies = exp(graph.iota((half,), 0, x.placement) * (-math.log(base) / max(half, 1)))
    if frequencies.shape != (half,):
        raise ShapeError(f"the frequencies have shape {frequencies.shape}.", f"Pass one for each of the {half} pairs.")
    angles = astype(places, dtypes.float64)[..., None, None] * frequencies
    signs = graph.iota((2, 1), 0, x.placement) * 2 - 1
    cos, sin = astype(scalar_ops.cos(angles), x.dtype), astype(scalar_ops.sin(angles) * signs, x.dtype)

    def paired(x: Value) -> Value:
        return reshape(x, (*x.shape[:-1], 2, half))

    def turned(combine: Callable[..., Value], x: Value, cos: Value, sin: Value) -> Value:
        pairs = paired(x)
        return reshape(combine(pairs * cos, flip(pairs, x.ndim - 1) * sin), x.shape)

    def pull(g: Value, _: Value, x: Value, cos: Value, sin: Value) -> list[Value]:
        for_cos = summed_to(paired(g) * paired(x), cos.shape)
        for_sin = summed_to(paired(g) * flip(paired(x), x.ndim - 1), sin.shape)
        return [turned(scalar_ops.subtract, g, cos, sin), for_cos, for_sin]

    return derived(turned(scalar_ops.add, x, cos, sin), pull, [x, cos, sin])


@function("nn", kernel=True, gradients=("table",))
def embedding(ids: Value, table: Value, padding_idx: int | None = None) -> Value:
    """Return the rows of `table` that `ids` name. `padding_idx` must be a row; as in PyTorch it changes no value.

    >>> nk.nn.embedding([1, 1], nk.asarray([[0.0, 1.0], [2.0, 3.0]])).tolist()
    [[2.0, 3.0], [2.0, 3.0]]
    """
    # As in PyTorch, ids do not count from the end, and the padding row is read like any other but gets no gradient.
    if table.ndim != 2:
        raise ShapeError(f"the table has shape {table.shape}.", "Pass the ids first, then a (rows, width) table.")
    if padding_idx is not None and not -table.shape[0] <= as_int(padding_idx, "padding_idx") < table.shape[0]:
        raise ArgumentError(f"padding_idx {padding_idx} is not one of the table's {table.shape[0]} rows.")
    rows = slices_at(table, indexing.positions(ids, table.shape[0], wrap=False), 0, may_route=False)
    if padding_idx is None:
        return rows
    padding = as_int(padding_idx, "padding_idx") % table.shape[0]
    return derived(rows, lambda g, y, _, ids: [where(ids[..., None] == padding, 0, g)], [rows], ids)


def _cross_entropy_gradient(
    g: Value, _: Value, logits: Value, targets: Value, counted: Value, top: Value, spread: Value
) -> list[Value]:
    """Each rank needs only its own classes and a few numbers for each row."""
    classes = g.graph.iota(logits.shape[-1:], 0, g.placement)
    chances = exp(logits - top - spread)
    return [where(counted, g * where(classes == targets, chances - 1, chances), 0)]


@function("nn", kernel=True, gradients=("logits",))
@_in_float
def cross_entropy(
    logits: Value, targets: Value, ignore_index: int = -100, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Value:
    """Return `-log_softmax(logits)` at the integer `targets`, reduced by "mean", "sum" or "none". Classes are last.

    >>> round(float(nk.nn.cross_entropy(nk.zeros((4, 2)), [0, 1, 1, 0])), 4)
    0.6931
    """
    # The mean divides by the count of targets over all ranks, so that ignored ones weigh the same anywhere.
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is {reduction!r}.", 'Pass "mean", "sum" or "none".')
    if logits.ndim == 0 or targets.shape != logits.shape[:-1]:
        fix = "Put the classes on the logits' last axis, and give one integer target for each row."
        raise ShapeError(f"targets of shape {targets.shape} do not match logits of shape {logits.shape}.", fix)
    if targets.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"targets must be integers, not {targets.dtype}.", "Cast them with astype(nk.int64).")
    targets = expand_dims(astype(targets, dtypes.int64), -1)
    counted = targets != as_int(ignore_index, "ignore_index")
    classes = indexing.positions(where(counted, targets, 0), logits.shape[-1], wrap=False)
    picked = elements_at(logits, classes, logits.ndim - 1, may_route=False)
    top = logits.graph.stopped(reduce(logits, "max", -1))
    spread = log(reduce(exp(logits - top), "sum", -1))
    losses = where(counted, spread - (picked - top), 0)
    logits.graph.derive(losses, _cross_entropy_gradient, [logits], targets, counted, top, spread)
    if reduction == "none":
        return squeeze(losses, -1)
    total = reduce(losses, "sum", None, False)
    return total if reduction == "sum" else total / astype(counted.sum(), logits.dtype)
