"""GPT-2 and a Llama on their real weights, forward and decoding, in the manner of `cases`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Call, compiled, example, jax, library
from training_cases import jax_block, jax_norm

MODELS = {"gpt2": "openai-community/gpt2", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
BATCH = (4, 128)
PROMPT = [464, 3616, 286, 1204, 318]
NEW_TOKENS = 32
LENGTH = len(PROMPT) + NEW_TOKENS


def multiplied_weights(name: str) -> int:
    """Return how many weights take part in products, and so are read for each token."""
    model = example(name)
    c = model.read_config(model.hub.find_model(MODELS[name]))
    if name == "gpt2":
        return c["n_embd"] * (12 * c["n_embd"] * c["n_layer"] + c["vocab_size"])
    attention = 2 * c["hidden_size"] * (c["num_attention_heads"] + c["num_key_value_heads"]) // c["num_attention_heads"]
    return c["hidden_size"] * ((attention + 3 * c["intermediate_size"]) * c["num_hidden_layers"] + c["vocab_size"])


@functools.lru_cache(1)
def _our_model(name: str) -> tuple[Any, Any, Any]:
    model, plans = example(name), example("plans")
    config = model.read_config(folder := model.hub.find_model(MODELS[name]))
    weights = model.load(folder, config)
    if name == "llama":
        weights = plans.laid_out(weights, plans.Plan(["tensor"]).specs(weights, model.SPLITS))
    return model, config, weights


@functools.lru_cache(1)
def _their_model(name: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(example("hub").find_model(MODELS[name]), dtype=torch.float32).eval()


def forward(contender: str, name: str) -> Call:
    """The logits of every token. Under torch.compile the weights are frozen, which packs them once for oneDNN."""
    ids = np.random.default_rng(0).integers(0, 49152, BATCH)
    if library(contender) == "nkern":
        import nkern as nk

        ours, config, weights = _our_model(name)
        return functools.partial(nk.jit(lambda ids: ours.forward(config, weights, ids)), ids)
    if contender == "JAX":
        model, config, weights = _our_model(name)
        arguments = jax().device_put((jax().tree.map(lambda x: x.numpy(), weights), ids))
        theirs = jax().jit(_jax_gpt2 if name == "gpt2" else functools.partial(_jax_llama, model, config))
        return lambda: theirs(*arguments).block_until_ready()
    import torch

    model = _their_model(name)

    def logits(ids: Any) -> Any:
        return model(ids, use_cache=False).logits

    function = compiled(logits, freezing=True) if contender == "torch.compile" else logits
    return torch.inference_mode()(functools.partial(function, torch.from_numpy(ids)))


def _jax_gpt2(weights: Any, ids: Any) -> Any:
    x = weights["tokens"][ids] + weights["positions"][: ids.shape[1]]
    for w in weights["blocks"]:
        x = jax_block(w, x)
    return jax_norm(x, *weights["norm"]) @ weights["tokens"].T


def _jax_llama(llama: Any, config: Any, weights: Any, ids: Any) -> Any:
    nn, jnp, turns = jax().nn, jax().numpy, llama.frequencies(config)
    angles = np.arange(ids.shape[1])[:, None, None] * turns
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def norm(x: Any, weight: Any) -> Any:
        return x * jax().lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * weight

    def turned(x: Any) -> Any:
        a, b = jnp.split(x, 2, -1)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = weights["tokens"][ids]
    for w in weights["blocks"]:
        h = norm(x, w["norm1"])
        q, k, v = ((h @ w[name].T).reshape(*ids.shape, -1, 2 * len(turns)) for name in "qkv")
        x += nn.dot_product_attention(turned(q), turned(k), v, is_causal=True).reshape(x.shape) @ w["merge"].T
        h = norm(x, w["norm2"])
        x += (nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
    return norm(x, weights["norm"]) @ weights.get("head", weights["tokens"]).T


def decoding(contender: str, name: str) -> Call:
    """Greedy tokens after a short prompt, with a key-value cache. A bare loop is quicker than `generate`."""
    if library(contender) == "nkern":
        model, config, weights = _our_model(name)
        step = model.Generator(config, weights, LENGTH).step if name == "gpt2" else _llama_step(model, config, weights)
        return functools.partial(_decoded, lambda ids, position: step(np.array([ids]), position))
    import torch
    from transformers import DynamicCache, StaticCache

    model, cache = _their_model(name), None

    def best(ids: Any, cache: Any) -> Any:
        return model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    static = StaticCache(model.config, LENGTH) if contender == "torch.compile" else None
    function = best if static is None else compiled(best, freezing=True)

    def theirs(ids: list[int], position: int) -> Any:
        nonlocal cache
        if not position:
            cache = DynamicCache(config=model.config) if static is None else static.reset() or static
        # The prompt sets the cache up, which a compiled function cannot.
        return (function if position else best)(torch.tensor([ids]), cache)

    return torch.inference_mode()(functools.partial(_decoded, theirs))


def _decoded(step: Callable[[list[int], int], Any]) -> list[int]:
    tokens = [int(step(PROMPT, 0))]
    for position in range(len(PROMPT), LENGTH - 1):
        tokens.append(int(step(tokens[-1:], position)))
    return tokens


def _llama_step(llama: Any, config: Any, weights: Any) -> Any:
    """Return the example's forward pass with a cache of keys and values, which gives the next token."""
    import nkern as nk

    eps, turns = config["rms_norm_eps"], llama.frequencies(config)
    shape = (1, config["num_key_value_heads"], LENGTH, 2 * len(turns))
    caches = [[nk.zeros(shape, nk.float32, sbp=nk.S(1)) for _ in "kv"] for _ in weights["blocks"]]

    def step(ids: Any, position: int) -> Any:
        x, length = nk.nn.embedding(ids, weights["tokens"]), ids.shape[1]
        visible = nk.arange(LENGTH) <= nk.arange(position, position + length)[:, None]
        for w, (keys, values) in zip(weights["blocks"], caches, strict=True):
            h = nk.nn.rms_norm(x, w["norm1"], eps)
            q, k, v = ((h @ w[name].T).reshape(1, length, -1, shape[-1]).transpose(0, 2, 1, 3) for name in "qkv")
            keys[:, :, position : position + length] = nk.nn.rotary(k, position, frequencies=turns)
            values[:, :, position : position + length] = v
            attended = nk.nn.attention(nk.nn.rotary(q, position, frequencies=turns), keys, values, mask=visible)
            x = x + attended.transpose(0, 2, 1, 3).reshape(1, length, -1) @ w["merge"].T
            h = nk.nn.rms_norm(x, w["norm2"], eps)
            x = x + (nk.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
        head = weights.get("head", weights["tokens"])
        return nk.argmax(nk.nn.rms_norm(x[:, -1], weights["norm"], eps) @ head.T, axis=-1)

    return nk.jit(step)
