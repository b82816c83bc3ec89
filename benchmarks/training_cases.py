"""The training work that each contender does, in the form of `cases`."""

import functools
import itertools
import os
from typing import Any

import numpy as np
from cases import Call, example
from collective_cases import gloo_group

WIDTH, HEADS = 768, 12
CONFIG = {"n_head": HEADS, "layer_norm_epsilon": 1e-5}


def block_weights(rng: Any) -> dict[str, tuple[Any, Any]]:
    sizes = {"qkv": (1, 3), "merge": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes = {name: (a * WIDTH, b * WIDTH) for name, (a, b) in sizes.items()} | dict.fromkeys(
        ["norm1", "norm2"], (WIDTH,)
    )
    return {
        name: (
            rng.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1),
            rng.standard_normal(shape[-1], np.float32) * 0.02,
        )
        for name, shape in shapes.items()
    }


def block_operations(batch: int, length: int) -> int:
    """The products' operations in a block's forward and backward pass, counting only the causal half of attention."""
    return 3 * batch * length * WIDTH * (24 * WIDTH + 2 * length)


def block(contender: str, batch: int, length: int) -> Call:
    """A GPT-2 block, and the gradients of all its weights and of its input, which is the one that is compared."""
    rng = np.random.default_rng(0)
    weights, (x, g) = block_weights(rng), rng.standard_normal((2, batch, length, WIDTH), np.float32)
    return {"nkern": _our_block, "JAX": _jax_block}.get(contender, _torch_block)(contender, weights, x, g)


def _our_block(_: str, weights: Any, x: Any, g: Any) -> Call:
    import optree

    import nkern as nk

    block, arguments = example("gpt2").block, optree.tree_map(nk.asarray, (weights, x, g))
    step = nk.jit(nk.value_and_grad(lambda w, x, g: nk.sum(block(CONFIG, w, x) * g), (0, 1)))
    return lambda: step(*arguments)[1][1]


def torch_block(w: Any, x: Any) -> Any:
    """Its matrices are transposed, as torch's own are."""
    from torch.nn import functional

    qkv = functional.linear(functional.layer_norm(x, (WIDTH,), *w["norm1"]), *w["qkv"])
    q, k, v = qkv.view(*x.shape[:2], HEADS, 3, -1).permute(3, 0, 2, 1, 4)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + functional.linear(attended.transpose(1, 2).reshape(x.shape), *w["merge"])
    hidden = functional.linear(functional.layer_norm(x, (WIDTH,), *w["norm2"]), *w["up"])
    return x + functional.linear(functional.gelu(hidden, approximate="tanh"), *w["down"])


def _torch_block(contender: str, weights: Any, x: Any, g: Any) -> Call:
    import torch

    w = {name: [torch.tensor(part.T.copy(), requires_grad=True) for part in pair] for name, pair in weights.items()}
    x, g = torch.tensor(x, requires_grad=True), torch.tensor(g)

    def loss(x: Any) -> Any:
        return (torch_block(w, x) * g).sum()

    function = torch.compile(loss, dynamic=False) if contender == "torch.compile" else loss
    return lambda: torch.autograd.grad(function(x), [x, *itertools.chain(*w.values())])[0]


def jax_norm(x: Any, weight: Any, bias: Any) -> Any:
    import jax

    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def jax_block(w: Any, x: Any) -> Any:
    import jax

    qkv = jax_norm(x, *w["norm1"]) @ w["qkv"][0] + w["qkv"][1]
    q, k, v = qkv.reshape(*x.shape[:2], HEADS, 3, -1).transpose(3, 0, 1, 2, 4)
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["merge"][0] + w["merge"][1]
    hidden = jax.nn.gelu(jax_norm(x, *w["norm2"]) @ w["up"][0] + w["up"][1])
    return x + hidden @ w["down"][0] + w["down"][1]


def _jax_block(_: str, weights: Any, x: Any, g: Any) -> Call:
    import jax

    step = jax.jit(jax.value_and_grad(lambda w, x, g: (jax_block(w, x) * g).sum(), (0, 1)))
    arguments = jax.device_put((weights, x, g))
    return lambda: jax.block_until_ready(step(*arguments))[1][1]


def update(contender: str, count: int, size: int) -> Call:
    """An AdamW step of many tensors of about one size. Ours is named for what it fuses, such as "nkern none"."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, n), np.float32) for n in rng.integers(size // 2, size * 3 // 2, count)]
    if contender.startswith("torch"):
        import torch

        tensors = [torch.tensor(x[0]) for x in arrays]
        for p, x in zip(tensors, arrays, strict=True):
            p.grad = torch.tensor(x[1])
        theirs = torch.optim.AdamW(tensors, **{contender.split()[1]: True})  # type: ignore[arg-type]
        return lambda: theirs.step() or tensors[-1]
    import nkern as nk

    ours, (params, grads) = nk.optim.AdamW(), ([nk.asarray(x[at]) for x in arrays] for at in (0, 1))
    state, step = ours.init(params), nk.jit(ours.update, donate=(1, 2), fuse=[*contender.split(), "parallel"][1])

    def call() -> Any:
        nonlocal params, state
        params, state = step(grads, state, params)
        return params[-1]

    return call


def hooks(contender: str, width: int) -> Any:
    """A step of the example's PyTorch model on 128 rows, with its hooks or under DDP. It gives the first weights."""
    import torch

    ours = example("torch_hooks")
    model, batch = ours.make_model(width), ours.make_batch(0, 128, width)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if "hooks" in contender:
        step: Any = functools.partial(ours.trainer(model), *batch)
    else:
        gloo_group()
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        torch.set_num_threads(max(torch.get_num_threads() // size, 1))
        shared = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
        inputs, labels = (x[rank::size] for x in batch)

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(shared(inputs), labels).backward()
            optimizer.step()

    return lambda: step() or model[0].weight
