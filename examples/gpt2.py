"""GPT-2 on Hugging Face's weights, tensor-parallel over any number of ranks.

    mpiexec -n 2 python examples/gpt2.py "The meaning of life is"

Only `load` knows about ranks. The model is written for one machine, and nkern infers from the weights' layouts
that each block needs two all-reduces.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import extras
import hub
import numpy as np
from hub import Tree
from layers import dropped

import nkern as nk

# The axis along which tensor parallelism splits each weight: the vocabulary, the heads or the hidden units.
SPLITS = {"tokens": 0, "qkv": -1, "merge": 0, "up": -1, "down": 0}
_PARTS = {
    "norm1": "ln_1",
    "qkv": "attn.c_attn",
    "merge": "attn.c_proj",
    "norm2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def read_config(folder: Path) -> Tree:
    config = {"layer_norm_epsilon": 1e-5, **hub.read_config(folder)}
    usual = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    counts = ["n_embd", "n_head", "n_layer", "n_positions", "vocab_size", "bos_token_id", "eos_token_id"]
    hub.check_config(folder, config, "GPT-2", usual, counts)
    return config


def load(folder: Path, config: Tree) -> Tree:
    """Return the weights. Each rank reads only a share, and keeps its own heads, hidden units and vocabulary."""
    rows, columns = nk.S(0), nk.S(1)
    layouts = {
        "*wte.weight": rows,
        "*c_attn.weight": rows,
        "*c_fc.weight": columns,
        "*c_fc.bias": rows,
        "*c_proj.weight": rows,
    }
    file = nk.load_safetensors(
        hub.weights_of(folder), [*layouts, "*wpe.*", "*ln_*", "*.c_*"], dtype=nk.float32, sbp=layouts
    )
    file = {name.removeprefix("transformer."): x for name, x in file.items()}

    def pair(name: str) -> tuple[nk.Tensor, nk.Tensor]:
        return file.pop(f"{name}.weight"), file.pop(f"{name}.bias")

    def qkv(x: nk.Tensor) -> nk.Tensor:
        """The file has all of q, then k, then v. Put each head's three together, and split between heads."""
        heads = nk.swapaxes(x.reshape(*x.shape[:-1], 3, config["n_head"], -1), -3, -2)
        return heads.to(sbp=nk.S(-3)).reshape(x.shape)

    def merge(weight: nk.Tensor, bias: nk.Tensor) -> tuple[nk.Tensor, nk.Tensor]:
        return weight.reshape(config["n_head"], -1).to(sbp=rows).reshape(weight.shape), bias

    blocks = [{key: pair(f"h.{layer}.{name}") for key, name in _PARTS.items()} for layer in range(config["n_layer"])]
    for w in blocks:
        w.update(qkv=(qkv(w["qkv"][0]), qkv(w["qkv"][1])), merge=merge(*w["merge"]))
    return {"tokens": file["wte.weight"], "positions": file["wpe.weight"], "norm": pair("ln_f"), "blocks": blocks}


def stored(config: Tree, weights: Tree) -> Tree:
    """Return the weights as the file has them."""

    def qkv(x: nk.Tensor) -> nk.Tensor:
        x = x.to(sbp=[nk.S(0) if x.ndim > 1 else nk.B] * x.placement.ndim)
        return nk.swapaxes(x.reshape(*x.shape[:-1], config["n_head"], 3, -1), -3, -2).reshape(x.shape)

    pairs = {"ln_f": weights["norm"]}
    for layer, w in enumerate(weights["blocks"]):
        pairs |= {f"h.{layer}.{name}": map(qkv, w[key]) if key == "qkv" else w[key] for key, name in _PARTS.items()}
    file = {
        f"{name}.{part}": x for name, pair in pairs.items() for part, x in zip(("weight", "bias"), pair, strict=True)
    }
    file |= {"wte.weight": weights["tokens"], "wpe.weight": weights["positions"]}
    return {f"transformer.{name}": x for name, x in file.items()}


def initial(config: Tree, key: nk.random.Key) -> Tree:
    """Return random weights, to train from scratch."""
    width, keys = config["n_embd"], iter(nk.random.split(key, 2 + 4 * config["n_layer"]))

    def matrix(rows: int, columns: int) -> nk.Tensor:
        return nk.random.normal(next(keys), (rows, columns)) * 0.02

    def pair(rows: int, columns: int) -> tuple[nk.Tensor, nk.Tensor]:
        weight = matrix(rows * width, columns * width) if rows else nk.ones(width, nk.float32)
        return weight, nk.zeros(columns * width, nk.float32)

    sizes = {"norm1": (0, 1), "qkv": (1, 3), "merge": (1, 1), "norm2": (0, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "tokens": matrix(config["vocab_size"], width),
        "positions": matrix(config["n_positions"], width),
        "norm": pair(0, 1),
        "blocks": [{name: pair(*size) for name, size in sizes.items()} for _ in range(config["n_layer"])],
    }


def linear(x: nk.Tensor, weight: nk.Tensor, bias: nk.Tensor) -> nk.Tensor:
    return x @ weight + bias


def normalise(config: Tree, x: nk.Tensor, weight: nk.Tensor, bias: nk.Tensor) -> nk.Tensor:
    return nk.nn.layer_norm(x, weight, bias, config["layer_norm_epsilon"])


def block(config: Tree, w: Tree, x: nk.Tensor, cache: Any = None, position: int = 0, key: Any = None) -> nk.Tensor:
    """Apply one transformer block to the tokens from `position` on, adding their keys and values to `cache`."""
    batch, length, _ = x.shape
    qkv = linear(normalise(config, x, *w["norm1"]), *w["qkv"])
    q, k, v = qkv.reshape(batch, length, config["n_head"], 3, -1).transpose(3, 0, 2, 1, 4)
    if cache is None:
        attended = nk.nn.attention(q, k, v, causal=True)
    else:
        keys, values = cache
        keys[:, :, position : position + length] = k
        values[:, :, position : position + length] = v
        visible = nk.arange(keys.shape[2]) <= nk.arange(position, position + length)[:, None]
        attended = nk.nn.attention(q, keys, values, mask=visible)
    x = x + dropped(config, linear(attended.transpose(0, 2, 1, 3).reshape(x.shape), *w["merge"]), key, 0)
    hidden = nk.nn.gelu(linear(normalise(config, x, *w["norm2"]), *w["up"]), "tanh")
    return x + dropped(config, linear(hidden, *w["down"]), key, 1)


def forward(config: Tree, weights: Tree, ids: Any, caches: Any = None, position: int = 0, key: Any = None) -> nk.Tensor:
    """Return the logits of every token or, when there are caches to fill, of the last. A `key` turns dropout on."""
    tokens: nk.Tensor = weights["tokens"]
    x = nk.nn.embedding(ids, tokens) + weights["positions"][position : position + ids.shape[1]]
    x, layer = dropped(config, x, key, -1), nk.recompute(block) if config.get("recompute") else block
    for number, w in enumerate(weights["blocks"]):
        x = layer(config, w, x, caches and caches[number], position, key and nk.random.fold_in(key, number))
    return normalise(config, x[:, -1] if caches else x, *weights["norm"]) @ tokens.T


class Generator:
    """Decodes greedily, up to `length` tokens in all."""

    def __init__(self, config: Tree, weights: Tree, length: int) -> None:
        shape = (1, config["n_head"], length, config["n_embd"] // config["n_head"])
        caches = [[nk.zeros(shape, nk.float32, sbp=nk.S(1)) for _ in "kv"] for _ in weights["blocks"]]
        # `position` is a run-time value, so there are two plans in all: the prompt's, and a token's.
        self.step = nk.jit(lambda ids, position: nk.argmax(forward(config, weights, ids, caches, position), axis=-1))
        self.length = length

    def __call__(self, prompt: list[int]) -> Iterator[int]:
        ids, position = prompt, 0
        while position + len(ids) < self.length:
            ids, position = [int(self.step(np.array([ids]), position))], position + len(ids)
            yield ids[0]


def continue_text(options: argparse.Namespace) -> None:
    say = sys.stdout.write if nk.rank() == 0 else len
    folder = hub.find_model(options.model)
    config = read_config(folder)
    tokenizer = hub.read_tokenizer(folder)
    ids = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    if not 1 <= options.tokens <= (room := config["n_positions"] - len(ids)):
        fix = f"--tokens must be from 1 to {room}" if room > 0 else "it must be shortened"
        raise ValueError(f"the prompt has {len(ids)} tokens, so {fix}")
    weights = load(folder, config)

    shown, times = "", []
    for token in Generator(config, weights, len(ids) + options.tokens)(list(ids)):
        times.append(time.perf_counter())
        ids.append(token)
        # A token can end in the middle of a character.
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        say(text[len(shown) :])
        sys.stdout.flush()
        shown = text
        if token == config["eos_token_id"]:
            break
    # The first two tokens include planning, and on a first run compiling.
    rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    say(f"\n[{len(times)} tokens on {nk.world_size()} rank{'s' * (nk.world_size() > 1)}{rate}]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hub, or a local folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to add")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    extras.require("tokenizers")
    try:
        hub.check_device(options.device)
        with nk.scope(nk.Placement(options.device)):
            continue_text(options)
    except (OSError, ValueError, nk.SetupError, nk.OutOfMemoryError) as error:
        hub.fail(parser.prog, error)


if __name__ == "__main__":
    main()
