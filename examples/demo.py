"""A transformer's feed-forward layer, with its hidden units split over the ranks.

mpiexec -n 2 python examples/demo.py
"""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

import nkern as nk

TOKENS, WIDTH, HIDDEN = 1024, 256, 1024


def layer(x: nk.Tensor, up: nk.Tensor, down: nk.Tensor) -> nk.Tensor:
    return nk.nn.softmax(x + nk.nn.gelu(nk.nn.layer_norm(x) @ up, "tanh") @ down)


def layer_in_numpy(x: Any, up: Any, down: Any) -> Any:
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) @ up
    y = x + h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h))) @ down
    weights = np.exp(y - y.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def milliseconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e3


def main() -> None:
    # Every rank draws the same arrays, and keeps its own part of each.
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, WIDTH), np.float32)
    up, down = (
        rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    )
    tensors = nk.asarray(x), nk.asarray(up, sbp=nk.S(1)), nk.asarray(down, sbp=nk.S(0))

    compiled = nk.jit(layer)
    plan, result = compiled.explain(*tensors), compiled(*tensors).numpy()
    ours = milliseconds(lambda: compiled(*tensors))
    if nk.rank() != 0:
        return
    print(plan)
    error = np.abs(result - layer_in_numpy(x.astype(float), up, down)).max()
    print(f"\nLargest difference from NumPy in float64: {error:.1e}")
    if not error < 1e-5:
        raise SystemExit("That is too large.")
    with threadpoolctl.threadpool_limits(os.cpu_count()):
        theirs = milliseconds(lambda: layer_in_numpy(x, up, down))
    print(f"nkern on {nk.world_size()} rank(s): {ours:.1f} ms")
    print(f"NumPy on the same cores: {theirs:.1f} ms, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
