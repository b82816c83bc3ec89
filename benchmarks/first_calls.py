"""Times the first call of a long loop, in a new process: `python first_calls.py lstm "nkern scan" 512`.

It prints the seconds of that call, which traces, plans, compiles and runs, and a sum by which to check the result.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Call, jax

GRID = 64
BATCH, WIDTH = 16, 64


def stencil(contender: str, steps: int) -> Call:
    """Heat on a small plate, so that little of the time is the arithmetic's."""

    def heat(u: Any) -> Any:
        for _ in range(steps):
            u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        return u

    plate = np.random.default_rng(0).random((GRID, GRID))
    if contender == "NumPy":
        return functools.partial(heat, plate)
    import nkern as nk

    return functools.partial(nk.jit(heat), nk.asarray(plate))


def _python_loop(cell: Callable[..., Any], state: Any, xs: Any) -> tuple[Any, None]:
    for t in range(len(xs)):
        state, _ = cell(state, xs[t])
    return state, None


def _lstm_loss(xp: Any, sigmoid: Any, scan: Any, weights: Any, xs: Any) -> Any:
    def cell(state: Any, x: Any) -> tuple[Any, None]:
        h, c = state
        gates = x @ weights[0] + h @ weights[1]
        keep, write, show, candidate = (gates[:, k * WIDTH : (k + 1) * WIDTH] for k in range(4))
        c = sigmoid(keep) * c + sigmoid(write) * xp.tanh(candidate)
        return (sigmoid(show) * xp.tanh(c), c), None

    zeros = xp.zeros((BATCH, WIDTH), dtype=xp.float32)
    (h, _), _ = scan(cell, (zeros, zeros), xs)
    return xp.sum(h * h)


def lstm(contender: str, steps: int) -> Call:
    """The gradient of the weights. JAX has its `scan`, and nkern a Python loop unless its name says `scan`."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((2, WIDTH, 4 * WIDTH), np.float32) / WIDTH**0.5
    xs = rng.standard_normal((steps, BATCH, WIDTH), np.float32)
    if contender == "JAX":
        loss = functools.partial(_lstm_loss, jax().numpy, jax().nn.sigmoid, jax().lax.scan)
        return functools.partial(jax().jit(jax().grad(loss)), *jax().device_put((weights, xs)))
    import nkern as nk

    loss = functools.partial(_lstm_loss, nk, nk.nn.sigmoid, nk.scan if "scan" in contender else _python_loop)
    return functools.partial(nk.jit(nk.grad(loss)), nk.asarray(weights), nk.asarray(xs))


def main(name: str, contender: str, steps: str) -> None:
    call = {"stencil": stencil, "lstm": lstm}[name](contender, int(steps))
    start = time.perf_counter()
    result = np.asarray(call())
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "sum": float(np.abs(result).sum())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
