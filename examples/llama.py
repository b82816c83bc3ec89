"""A Llama-family model, written for one device, and its weights in Hugging Face's files."""

import math
from pathlib import Path
from typing import Any

import hub
import numpy as np
from hub import Tree
from layers import dropped

import nkern as nk

# The axis along which tensor parallelism splits each weight: the vocabulary, the heads or the hidden units.
SPLITS = {"tokens": 0, "head": 0, "q": 0, "k": 0, "v": 0, "merge": 1, "gate": 0, "up": 0, "down": 1}


def block(config: Tree, w: Tree, x: nk.Tensor, key: Any = None) -> nk.Tensor:
    (batch, length, _), eps, turns = x.shape, config["rms_norm_eps"], frequencies(config)
    h = nk.nn.rms_norm(x, w["norm1"], eps)
    q, k, v = ((h @ w[name].T).reshape(batch, length, -1, 2 * len(turns)).transpose(0, 2, 1, 3) for name in "qkv")
    q, k = nk.nn.rotary(q, frequencies=turns), nk.nn.rotary(k, frequencies=turns)
    attended = nk.nn.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(batch, length, -1)
    x = x + dropped(config, attended @ w["merge"].T, key, 0)
    h = nk.nn.rms_norm(x, w["norm2"], eps)
    return x + dropped(config, (nk.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T, key, 1)


def forward(config: Tree, weights: Tree, ids: Any, key: Any = None) -> nk.Tensor:
    """Return every token's logits. A `key` turns dropout on."""
    x, layer = nk.nn.embedding(ids, weights["tokens"]), nk.recompute(block) if config.get("recompute") else block
    for number, w in enumerate(weights["blocks"]):
        x = layer(config, w, x, key and nk.random.fold_in(key, number))
    head: nk.Tensor = weights["head" if "head" in weights else "tokens"]
    return nk.nn.rms_norm(x, weights["norm"], config["rms_norm_eps"]) @ head.T


def frequencies(config: Tree) -> Any:
    """Return the angle by which each pair turns for a position. Llama 3 slows the pairs that have long periods."""
    rope, width = config.get("rope_parameters") or config.get("rope_scaling") or {}, _head_width(config)
    plain = float(rope.get("rope_theta") or config.get("rope_theta") or 10000) ** (-np.arange(0, width, 2) / width)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"the model's rotary embeddings are scaled as {kind!r}, but only 'llama3' is known here")
    cycles = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.clip((cycles - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return plain * (kept + (1 - kept) / rope["factor"])


def _head_width(config: Tree) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def read_config(folder: Path) -> Tree:
    config = {"rms_norm_eps": 1e-6, **hub.read_config(folder)}
    usual = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    counts = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"]
    hub.check_config(folder, config, "Llama", usual, [*counts, "max_position_embeddings"])
    frequencies(config)
    return config


def _tree(config: Tree, make: Any) -> Tree:
    """Return the weights, each made from its name in the files and its shape."""
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    queries, keys = (count * _head_width(config) for count in (heads, config.get("num_key_value_heads") or heads))
    parts = {
        "norm1": ("input_layernorm", width),
        "q": ("self_attn.q_proj", queries, width),
        "k": ("self_attn.k_proj", keys, width),
        "v": ("self_attn.v_proj", keys, width),
        "merge": ("self_attn.o_proj", width, queries),
        "norm2": ("post_attention_layernorm", width),
        "gate": ("mlp.gate_proj", hidden, width),
        "up": ("mlp.up_proj", hidden, width),
        "down": ("mlp.down_proj", width, hidden),
    }
    table = (config["vocab_size"], width)
    return {
        "tokens": make("model.embed_tokens.weight", table),
        "blocks": [
            {key: make(f"model.layers.{layer}.{part[0]}.weight", part[1:]) for key, part in parts.items()}
            for layer in range(config["num_hidden_layers"])
        ],
        "norm": make("model.norm.weight", (width,)),
        **({} if config.get("tie_word_embeddings") else {"head": make("lm_head.weight", table)}),
    }


def described(config: Tree, placement: nk.Placement) -> Tree:
    """Return the weights' shapes, with no data."""
    return _tree(config, lambda _, shape: nk.infer.TensorSpec.create(shape, nk.float32, placement))


def load(folder: Path, config: Tree) -> Tree:
    """Return the weights. Each rank reads a share of the rows."""
    shapes: dict[str, tuple[int, ...]] = {}
    _tree(config, shapes.setdefault)
    file = nk.load_safetensors(hub.weights_of(folder), list(shapes), dtype=nk.float32, sbp=nk.S(0))
    if odd := next((name for name, shape in shapes.items() if file[name].shape != shape), None):
        raise ValueError(f"{odd} has shape {file[odd].shape} in {folder}, but config.json makes it {shapes[odd]}")
    return _tree(config, lambda name, _: file[name])


def stored(config: Tree, weights: Tree) -> Tree:
    """Return the weights under their names in the files."""
    import optree

    names: Any = _tree(config, lambda name, _: name)
    return dict(zip(optree.tree_leaves(names), optree.tree_leaves(weights), strict=True))  # type: ignore[arg-type]
