"""GPT-2 on Hugging Face's weights, tensor-parallel over any number of ranks.

    mpiexec -n 2 python examples/gpt2.py "The meaning of life is"

Only `load` knows about ranks. The model is written for one machine, and nkern infers from the weights' layouts
that each block needs two all-reduces.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nkern as nk

Tree = dict[str, Any]


def find_model(name: str) -> Path:
    """Return a local folder, or the downloaded copy of a model on the Hugging Face Hub."""
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    if Path(name).is_dir():
        folder = Path(name)
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            paths = [try_to_load_from_cache(name, file) or hf_hub_download(name, file) for file in files]
        except (OSError, ValueError) as error:
            raise OSError(f"{name} is not a folder, and could not be fetched from the Hub. {error}") from None
        folder = Path(str(paths[0])).parent
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise FileNotFoundError(f"{name} has no {' or '.join(missing)}")
    return folder


def read_config(folder: Path) -> Tree:
    try:
        config: Tree = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'} is damaged: {error}") from None
    # GPT-2's relatives that compute something else say so in one of these.
    usual = {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    is_gpt2 = isinstance(config, dict) and config.get("model_type") == "gpt2"
    if not is_gpt2 or any(config.get(key, value) != value for key, value in usual.items()):
        raise ValueError(f"{folder} does not hold a GPT-2 model with {usual}")
    for key in ("n_embd", "n_head", "n_layer", "n_positions", "vocab_size", "bos_token_id", "eos_token_id"):
        if type(config.get(key)) is not int:
            raise ValueError(f"{folder / 'config.json'} needs a whole number as {key}, not {config.get(key)!r}")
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
        folder / "model.safetensors", [*layouts, "*wpe.*", "*ln_*", "*.c_*"], dtype=nk.float32, sbp=layouts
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

    return {
        "tokens": file["wte.weight"],
        "positions": file["wpe.weight"],
        "norm": pair("ln_f"),
        "blocks": [
            {
                "norm1": pair(f"{h}.ln_1"),
                "qkv": tuple(map(qkv, pair(f"{h}.attn.c_attn"))),
                "merge": merge(*pair(f"{h}.attn.c_proj")),
                "norm2": pair(f"{h}.ln_2"),
                "up": pair(f"{h}.mlp.c_fc"),
                "down": pair(f"{h}.mlp.c_proj"),
            }
            for h in (f"h.{layer}" for layer in range(config["n_layer"]))
        ],
    }


def linear(x: nk.Tensor, weight: nk.Tensor, bias: nk.Tensor) -> nk.Tensor:
    return x @ weight + bias


def normalise(config: Tree, x: nk.Tensor, weight: nk.Tensor, bias: nk.Tensor) -> nk.Tensor:
    return nk.nn.layer_norm(x, weight, bias, config["layer_norm_epsilon"])


def block(config: Tree, w: Tree, x: nk.Tensor, cache: Any = None, position: int = 0) -> nk.Tensor:
    """Apply one transformer block to the tokens from `position` on, adding their keys and values to `cache`."""
    batch, length, width = x.shape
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
    x = x + linear(attended.transpose(0, 2, 1, 3).reshape(batch, length, width), *w["merge"])
    hidden = nk.nn.gelu(linear(normalise(config, x, *w["norm2"]), *w["up"]), "tanh")
    return x + linear(hidden, *w["down"])


def forward(config: Tree, weights: Tree, ids: Any, caches: Any = None, position: int = 0) -> nk.Tensor:
    """Return the logits of every token or, when there are caches to fill, of the last."""
    tokens: nk.Tensor = weights["tokens"]
    x = nk.nn.embedding(ids, tokens) + weights["positions"][position : position + ids.shape[1]]
    for layer, w in enumerate(weights["blocks"]):
        x = block(config, w, x, caches and caches[layer], position)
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


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hub, or a local folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to add")
    options = parser.parse_args()

    say = sys.stdout.write if nk.rank() == 0 else len
    try:
        folder = find_model(options.model)
        config = read_config(folder)
        tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # From version 1.0, `tokenizers` has a step between loading and use.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        ids = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
        if not 1 <= options.tokens <= (room := config["n_positions"] - len(ids)):
            fix = f"--tokens must be from 1 to {room}" if room > 0 else "it must be shortened"
            raise ValueError(f"the prompt has {len(ids)} tokens, so {fix}")
        weights = load(folder, config)
    except (OSError, ValueError) as error:
        # Every rank fails alike, unless its machine lacks the files.
        if nk.rank() == 0 or nk.Placement("cpu").machine_devices().keys() != {0}:
            print(f"{parser.prog}: {error}", file=sys.stderr, flush=True)
        sys.exit(1)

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


if __name__ == "__main__":
    main()
