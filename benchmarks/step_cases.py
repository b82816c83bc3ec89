"""An AdamW step of GPT-2 124M, in the form of `cases`. Run alone, it prints one contender's times and memory."""

import functools
import json
import os
import sys
import time
from typing import Any

import numpy as np
from cases import Call, example
from collective_cases import gloo_group
from training_cases import CONFIG, WIDTH, block_weights, jax_block, jax_norm, torch_block

VOCABULARY, LAYERS, LENGTH, RATE = 50257, 12, 128, 1e-4


def operations(rows: int) -> int:
    """The products' operations in a step."""
    return 3 * rows * LENGTH * WIDTH * (LAYERS * (24 * WIDTH + 2 * LENGTH) + 2 * VOCABULARY)


def _weights(convert: Any) -> dict[str, Any]:
    """Each is converted as soon as it is drawn, so that no contender holds two copies."""
    rng = np.random.default_rng(0)

    def table(rows: int) -> Any:
        return convert(np.multiply(x := rng.standard_normal((rows, WIDTH), np.float32), 0.02, out=x), False)

    def block() -> dict[str, Any]:
        return {name: [convert(x, True) for x in pair] for name, pair in block_weights(rng).items()}

    tables = {"tokens": table(VOCABULARY), "positions": table(1024)}
    return {**tables, "blocks": [block() for _ in range(LAYERS)], "norm": block()["norm1"]}


def _step(contender: str, rows: int) -> Call:
    ids = np.random.default_rng(1).integers(0, VOCABULARY, (rows, LENGTH + 1))
    make = {"nkern": _our_step, "JAX": _jax_step}.get(contender.split()[0], _torch_step)
    return make(contender, ids[:, :-1].copy(), ids[:, 1:].copy())


def training_step(contender: str, rows: int, checked: int) -> Call:
    """Ours is named for its plan, as "nkern sharded on 2 ranks". The first few losses are compared."""
    step = _step(contender, rows)
    losses = [step() for _ in range(checked - 1)]
    return lambda: losses.append(step()) or np.array(losses[:checked])


def _our_step(contender: str, ids: Any, targets: Any) -> Call:
    import nkern as nk

    gpt2, plans = example("gpt2"), example("plans")
    kind = [*contender.split(), "data"][1]
    plan, optimizer = plans.Plan([kind]), nk.optim.AdamW(RATE)
    weights = _weights(lambda x, _: nk.asarray(x, sbp=nk.S(0)))
    weights = plans.laid_out(weights, plan.specs(weights, gpt2.SPLITS))
    state, batch, model = (
        optimizer.init(weights),
        (plan.batch(ids), plan.batch(targets)),
        functools.partial(gpt2.forward, CONFIG),
    )
    step = plans.training_step(model, optimizer, min(len(ids), 8) if kind == "pipeline" else 1, auto=kind == "auto")

    def call() -> float:
        nonlocal weights, state
        weights, state, loss = step(weights, state, *batch)
        return float(loss)

    call.planned = lambda: step.explain(weights, state, *batch).peak_memory  # type: ignore[attr-defined]
    return call


def _torch_step(contender: str, ids: Any, targets: Any) -> Call:
    """It has torch's fused attention, GELU and AdamW, and so is quicker than `transformers`' model."""
    import torch
    from torch import nn
    from torch.nn import functional

    class Block(nn.Module):
        def __init__(self, weights: dict[str, Any]) -> None:
            super().__init__()
            self.w = nn.ModuleDict({name: nn.ParameterList(pair) for name, pair in weights.items()})

        def forward(self, x: Any) -> Any:
            return torch_block(self.w, x)

    class Model(nn.Module):
        def __init__(self, w: dict[str, Any]) -> None:
            super().__init__()
            self.tokens, self.positions, self.norm = w["tokens"], w["positions"], nn.ParameterList(w["norm"])
            self.blocks = nn.Sequential(*map(Block, w["blocks"]))

        def forward(self, ids: Any, targets: Any) -> Any:
            x = self.blocks(functional.embedding(ids, self.tokens) + self.positions[:LENGTH])
            logits = functional.linear(functional.layer_norm(x, (WIDTH,), *self.norm), self.tokens)
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    model: Any = Model(_weights(lambda x, is_linear: nn.Parameter(torch.from_numpy(x.T.copy() if is_linear else x))))
    batch, group = [torch.from_numpy(x) for x in (ids, targets)], gloo_group() if "ranks" in contender else None
    if contender.startswith("DDP"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif contender.startswith("FSDP2"):
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    batch = [x.chunk(2)[group.get_rank()] for x in batch] if group else batch
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    model = torch.compile(model, dynamic=False) if contender == "torch.compile" else model

    def call() -> float:
        (loss := model(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if group:
            group.all_reduce(loss := loss.detach() / 2)
        return float(loss.detach())

    return call


def _jax_step(_: str, ids: Any, targets: Any) -> Call:
    import jax
    from jax import numpy as jnp

    def loss(w: Any, ids: Any, targets: Any) -> Any:
        x = functools.reduce(
            lambda x, block: jax_block(block, x), w["blocks"], w["tokens"][ids] + w["positions"][:LENGTH]
        )
        logits = jax_norm(x, *w["norm"]) @ w["tokens"].T
        return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(w: Any, mean: Any, square: Any, count: Any, ids: Any, targets: Any) -> Any:
        value, g = jax.value_and_grad(loss)(w, ids, targets)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, g)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, g)
        first, second, kept = RATE / (1 - 0.9**count), (1 - 0.999**count) ** -0.5, 1 - 0.01 * RATE
        w = jax.tree.map(lambda p, m, v: p * kept - first * m / (jnp.sqrt(v) * second + 1e-8), w, mean, square)
        return w, mean, square, count + 1, value

    weights, batch = _weights(lambda x, _: jnp.asarray(x)), jax.device_put((ids, targets))
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(1)]

    def call() -> float:
        *state[:], value = jax.block_until_ready(step(*state, *batch))
        return float(value)

    return call


if __name__ == "__main__":
    from resident import resident

    call, ends, losses = _step(sys.argv[1], 4), [time.time()], []
    for _ in range(int(sys.argv[2])):
        losses.append(call())
        ends.append(time.time())
    times = np.diff(ends)
    figures = {"first": ends[1], "loss": losses[0], "compile": times[0] - min(times), "resident": resident()}
    os.write(1, f"{json.dumps(figures | {'planned': getattr(call, 'planned', int)()})}\n".encode())
