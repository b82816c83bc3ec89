"""Planning, micro-batches and scans, in the form of `cases`."""

import functools
from typing import Any

import numpy as np
from cases import Call, example
from training_cases import CONFIG, WIDTH, block_weights

VOCABULARY, LENGTH = 1024, 64


def _weights(layers: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    tokens, positions = (rng.standard_normal((rows, WIDTH), np.float32) * 0.02 for rows in (VOCABULARY, LENGTH))
    blocks = [block_weights(rng) for _ in range(layers)]
    return {"tokens": tokens, "positions": positions, "blocks": blocks, "norm": block_weights(rng)["norm1"]}


def _training(kind: str, layers: int, rows: int, count: int) -> tuple[Call, list[Any]]:
    """Return what makes a step of a GPT-2 with a small vocabulary, and that step's arguments."""
    import optree

    import nkern as nk

    gpt2, plans = example("gpt2"), example("plans")
    plan, optimizer = plans.Plan([kind]), nk.optim.AdamW(1e-4)
    weights = optree.tree_map(nk.asarray, _weights(layers))
    weights = plans.laid_out(weights, plan.specs(weights, gpt2.SPLITS))
    ids = plan.batch(np.random.default_rng(1).integers(0, VOCABULARY, (rows, LENGTH)))
    make = functools.partial(plans.training_step, functools.partial(gpt2.forward, CONFIG), optimizer, count)
    return make, [weights, optimizer.init(weights), ids, ids]


def planning(contender: str, kind: str, count: int) -> Call:
    """Trace and plan a step of 12 layers. A contender such as "nkern with 2 parts" gives its own count."""
    if "parts" in contender:
        count = int(contender.split()[2])
    make, arguments = _training(kind, 12, 128, count)
    return lambda: np.array(bool(make().explain(*arguments).steps))


def micro_batches(_: str, kind: str, count: int) -> Call:
    """A step of 2 layers on 16 rows. The first loss is compared."""
    make, arguments = _training(kind, 2, 16, count)
    step, losses = make(), []

    def call() -> Any:
        *arguments[:2], loss = step(*arguments)
        losses.append(float(loss))
        return np.array(losses[0])

    return call


def recurrence(contender: str, length: int, rows: int, width: int) -> Call:
    """The gradient of a recurrent layer's weights."""
    rng = np.random.default_rng(0)
    w = rng.standard_normal((width, width), np.float32) / np.float32(2 * width**0.5)
    xs = rng.standard_normal((length, rows, width), np.float32)

    def loss(xp: Any, scan: Any, w: Any, xs: Any) -> Any:
        def cell(h: Any, x: Any) -> tuple[Any, Any]:
            h = xp.tanh(h @ w + x)
            return h, xp.sum(h * h)

        return xp.mean(scan(cell, xs[0], xs)[1])

    if contender == "JAX":
        import jax

        theirs = jax.jit(jax.grad(functools.partial(loss, jax.numpy, jax.lax.scan)))
        operands = jax.device_put((w, xs))
        return lambda: theirs(*operands).block_until_ready()
    import nkern as nk

    return functools.partial(nk.jit(nk.grad(functools.partial(loss, nk, nk.scan))), nk.asarray(w), nk.asarray(xs))
