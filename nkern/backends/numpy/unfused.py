"""NumPy's form of the kernels that are not row programs: attention, its gradient, and scatters."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nkern.backends.numpy.kernels import QUIET, wide
from nkern.infer.dtypes import Array
from nkern.infer.ir.steps import AttentionGradientStep, AttentionStep, Kernel, ScatterStep

# Attention holds the scores of this many (query, key) pairs for each head at a time.
_SCORES = 2**16
# Some of the queries, their softmax of the scores, and which keys any of them sees.
_Strip = tuple[slice, Array, Array]


def bound(kernel: Kernel) -> Callable[[Sequence[Array]], None]:
    """Return what runs a kernel, given an array for each of its views."""
    function = _FUNCTIONS[type(kernel)]
    return lambda arrays: QUIET.copy().run(function, kernel, arrays)


def _scatter_add(_: Kernel, arrays: Sequence[Array]) -> None:
    index, values, out = arrays
    items, rows = np.nonzero((index[..., 0] >= 0) & (index[..., 0] < out.shape[1]))
    out[...] = 0
    np.add.at(out, (items, index[items, rows, 0]), wide(values[items, rows]))


def _strips(q: Array, k: Array, scale: Array, masks: Sequence[Array], reach: int, is_strict: bool) -> Iterator[_Strip]:
    keys = k.shape[-2]
    turned = wide(k).swapaxes(-1, -2)
    step = max(_SCORES // keys, 1)
    for first in range(0, q.shape[-2], step):
        rows = slice(first, first + step)
        scores = wide(q[..., rows, :]) @ turned * scale
        allowed = np.arange(keys) < np.arange(first, first + scores.shape[-2])[:, None] + reach
        for whole in masks:
            mask = whole[..., rows, :]
            if mask.dtype == np.bool_:
                allowed = allowed & mask
            else:
                scores = scores + mask
                allowed = allowed & ((mask != -np.inf) | is_strict)
        scores = np.where(allowed, scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        if not is_strict:
            total = np.where(total == 0, 1, total)
        # Whatever a cache holds beyond its end must not matter, even if it is NaN.
        seen = np.expand_dims(allowed.any(-2), -1) | is_strict
        yield rows, weights / total, seen


def _attention(kernel: AttentionStep, arrays: Sequence[Array]) -> None:
    q, k, v, scale, *masks, out = arrays
    for rows, weights, seen in _strips(q, k, scale, masks, kernel.reach, kernel.is_strict):
        is_blank = ~weights.any(-1, keepdims=True)
        out[..., rows, :] = np.where(is_blank, 0, weights @ np.where(seen, wide(v), 0))


def _attention_gradient(kernel: AttentionGradientStep, arrays: Sequence[Array]) -> None:
    q, k, v, scale, g, *masks, for_q, for_k, for_v = arrays
    for_k[...] = 0
    for_v[...] = 0
    for rows, weights, seen in _strips(q, k, scale, masks, kernel.reach, False):
        own_g = wide(g[..., rows, :])
        for_weights = own_g @ np.where(seen, wide(v), 0).swapaxes(-1, -2)
        for_scores = weights * (for_weights - (weights * for_weights).sum(-1, keepdims=True))
        for_q[..., rows, :] = for_scores @ np.where(seen, wide(k), 0)
        for_k += for_scores.swapaxes(-1, -2) @ wide(q[..., rows, :])
        for_v += weights.swapaxes(-1, -2) @ own_g


_FUNCTIONS: dict[type[Kernel], Callable[..., None]] = {
    AttentionStep: _attention,
    AttentionGradientStep: _attention_gradient,
    ScatterStep: _scatter_add,
}
