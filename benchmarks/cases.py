"""The work that each contender does. Each function returns a call that does it once, and gives an array to check."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "openai-community/gpt2"
EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPT = [464, 3616, 286, 1204, 318]
NEW_TOKENS = 32

Call = Callable[[], Any]


def _normal(*shape: int) -> Any:
    """Every contender gets its input on a cache line's boundary, as torch's and nkern's own tensors are."""
    raw = np.empty(4 * math.prod(shape) + 64, np.uint8)
    array = np.ndarray(shape, np.float32, raw, -raw.ctypes.data % 64)
    return np.random.default_rng(len(shape) + shape[0]).standard_normal(dtype=np.float32, out=array)


def row_kernel(contender: str, name: str, rows: int, columns: int) -> Call:
    """Contenders allocate their result, as in ordinary use. "torch out=" is spared that, where torch allows."""
    x, weight = _normal(rows, columns), _normal(columns)
    if contender == "nkern":
        from nkern import kernels

        ours: dict[str, Call] = {
            "softmax": lambda: kernels.softmax(x),
            "layer_norm": lambda: kernels.layer_norm(x, weight, weight),
            "rms_norm": lambda: kernels.rms_norm(x, weight),
            "gelu": lambda: kernels.gelu(x),
            "gelu_tanh": lambda: kernels.gelu(x, "tanh"),
        }
        return ours[name]
    import torch
    from torch.nn import functional

    t, w = torch.from_numpy(x), torch.from_numpy(weight)
    out: dict[str, Any] = {"out": torch.empty_like(t)} if contender == "torch out=" else {}
    theirs: dict[str, Call] = {
        "softmax": lambda: torch.softmax(t, -1, **out),
        "layer_norm": lambda: functional.layer_norm(t, (columns,), w, w),
        "rms_norm": lambda: functional.rms_norm(t, (columns,), w, 1e-6),
        "gelu": lambda: functional.gelu(t, **out),
        "gelu_tanh": lambda: functional.gelu(t, approximate="tanh", **out),
    }
    return theirs[name]


def product(contender: str, m: int, k: int, n: int, transposes: str) -> Call:
    """Both write to an array that they are given."""
    a = _normal(k, m).T if transposes[0] == "T" else _normal(m, k)
    b = _normal(n, k).T if transposes[1] == "T" else _normal(k, n)
    a /= k**0.5
    out = np.empty((m, n), np.float32)
    if contender == "OpenBLAS":
        return lambda: np.matmul(a, b, out=out)
    from nkern import kernels

    return lambda: kernels.matmul(a, b, out=out)


@functools.cache
def _our_model() -> tuple[Any, Any, Any]:
    sys.path.insert(0, str(EXAMPLES))
    import gpt2

    folder = gpt2.hub.find_model(MODEL)
    config = gpt2.read_config(folder)
    return gpt2, config, gpt2.load(folder, config)


@functools.cache
def _their_model() -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def forward(contender: str) -> Call:
    """The logits of all 4 x 128 tokens."""
    ids = np.random.default_rng(0).integers(0, 50257, (4, 128))
    if contender == "transformers":
        import torch

        model = _their_model()
        return torch.inference_mode()(lambda: model(torch.from_numpy(ids), use_cache=False).logits)
    import nkern as nk

    gpt2, config, weights = _our_model()
    return functools.partial(nk.jit(lambda ids: gpt2.forward(config, weights, ids)), ids)


def decoding(contender: str) -> Call:
    """Greedy tokens after a short prompt, with a key-value cache. A bare loop is quicker than `generate`."""
    if contender != "transformers":
        gpt2, config, weights = _our_model()
        generator = gpt2.Generator(config, weights, len(PROMPT) + NEW_TOKENS)
        return lambda: list(generator(PROMPT))
    import torch

    model = _their_model()

    def decode() -> list[int]:
        ids, cache, tokens = torch.tensor([PROMPT]), None, []
        for _ in range(NEW_TOKENS):
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            tokens.append(int(ids))
        return tokens

    return torch.inference_mode()(decode)
