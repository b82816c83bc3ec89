"""The work that `gpu_timings.py` gives to nkern and to torch.

A case returns a call for nkern and for each peer, which does the work once and gives an array that all must agree on.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from gpu_wheels import ROOT
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import nkern as nk

sys.path.insert(0, str(ROOT / "examples"))
import gpt2
import plans

# A long array repeats this many random numbers, which is a prime so that its rows differ.
_PERIOD = 1_000_003
_GPT2 = {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
_TINY_GPT2 = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 23}


class Work(NamedTuple):
    """The calls, how far apart their results may be, and the bytes or operations that one needs at the least."""

    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]
    tolerance: float
    moved: int = 0
    operations: int = 0


class Maker:
    """Makes the same arrays for both. If it `is_tiny`, they are so, and torch's are on the CPU."""

    def __init__(self, is_tiny: bool) -> None:
        self.is_tiny, self.device = is_tiny, "cpu" if is_tiny else "cuda"
        self._rng = np.random.default_rng(0)

    def sized(self, *extents: int) -> tuple[int, ...]:
        return tuple(min(extent // 512 + 2, 12) for extent in extents) if self.is_tiny else extents

    def pair(self, array: Any, dtype: str) -> tuple[nk.Tensor, Any]:
        theirs = torch.from_numpy(array).to(self.device, getattr(torch, dtype))
        return nk.asarray(array, placement=nk.Placement("cuda")).astype(getattr(nk, dtype)), theirs

    def normal(self, dtype: str, *shapes: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Return nkern's arrays of these shapes, and torch's."""
        drawn = (np.resize(self._rng.standard_normal(_PERIOD, np.float32), shape) for shape in shapes)
        pairs = [self.pair(array, dtype) for array in drawn]
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]

    def integers(self, limit: int, shape: Sequence[int]) -> tuple[nk.Tensor, Any]:
        return self.pair(self._rng.integers(0, limit, shape), "int64")

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """A rehearsal leaves torch's compiler out, since it would need a C++ compiler and a minute."""
        return function if self.is_tiny else torch.compile(function, dynamic=False, **options)

    def peers(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Callable[[], Any]]:
        """Return a call of a function in eager torch, and one under torch.compile."""
        compiled = self.compiled(lambda *arguments: function(*arguments))
        return {"torch": lambda: function(*arguments), "torch.compile": lambda: compiled(*arguments)}

    def attending(self, call: Callable[[], Any], dtype: str) -> dict[str, Callable[[], Any]]:
        """Return a call with each of torch's fused kernels for attention that takes a dtype."""
        if self.is_tiny or dtype == "float32":
            return {"torch": call}
        kinds = {"torch's flash": SDPBackend.FLASH_ATTENTION, "torch's cuDNN": SDPBackend.CUDNN_ATTENTION}
        return {name: functools.partial(_with_attention, kind, call) for name, kind in kinds.items()}


def _with_attention(kind: Any, call: Callable[[], Any]) -> Any:
    with sdpa_kernel(kind):
        return call()


def _tolerance(dtype: str) -> float:
    return 1e-4 if dtype == "float32" else 2e-2


def _bytes(*tensors: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


def softmax(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    (x,), (y,) = make.normal(dtype, make.sized(rows, columns))
    return Work(lambda: nk.nn.softmax(x), make.peers(lambda y: y.softmax(-1), y), _tolerance(dtype), 2 * _bytes(y))


def layer_norm(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    shape = make.sized(rows, columns)
    ours, (x, weight, bias) = make.normal(dtype, shape, shape[1:], shape[1:])
    peers = make.peers(functional.layer_norm, x, shape[1:], weight, bias)
    return Work(lambda: nk.nn.layer_norm(*ours), peers, _tolerance(dtype), 2 * _bytes(x))


def layer_norm_gradient(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    """Its forward and backward pass. The operand's gradient is compared."""
    shape = make.sized(rows, columns)
    ours, (*leaves, g) = make.normal(dtype, shape, shape[1:], shape[1:], shape)
    leaves = [x.requires_grad_() for x in leaves]

    @nk.jit
    def both_passes(x: Any, weight: Any, bias: Any, g: Any) -> Any:
        def weighted(*leaves: Any) -> Any:
            result = nk.nn.layer_norm(*leaves)
            return nk.sum(result * g), result

        return nk.grad(weighted, (0, 1, 2), has_aux=True)(x, weight, bias)

    forward = make.peers(functional.layer_norm, leaves[0], shape[1:], *leaves[1:])
    peers = {name: functools.partial(_gradient, call, leaves, g, 0) for name, call in forward.items()}
    return Work(lambda: both_passes(*ours)[0][0], peers, _tolerance(dtype), 4 * _bytes(g))


def _gradient(forward: Callable[[], Any], leaves: list[Any], g: Any, position: int) -> Any:
    return torch.autograd.grad(forward(), leaves, g)[position]


def rms_norm(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    shape = make.sized(rows, columns)
    ours, (x, weight) = make.normal(dtype, shape, shape[1:])
    peers = make.peers(functional.rms_norm, x, shape[1:], weight, 1e-6)
    return Work(lambda: nk.nn.rms_norm(ours[0], ours[1], 1e-6), peers, _tolerance(dtype), 2 * _bytes(x))


def cross_entropy(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    shape = make.sized(rows, columns)
    (x,), (y,) = make.normal(dtype, shape)
    our_targets, their_targets = make.integers(shape[1], shape[:1])
    ours = functools.partial(nk.nn.cross_entropy, x, our_targets, reduction="none")
    peers = make.peers(lambda *given: functional.cross_entropy(*given, reduction="none"), y, their_targets)
    return Work(ours, peers, _tolerance(dtype), _bytes(y))


def bias_gelu(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    shape = make.sized(rows, columns)
    ours, theirs = make.normal(dtype, shape, shape[1:])
    fused = nk.jit(lambda x, bias: nk.nn.gelu(x + bias, "tanh"))
    peers = make.peers(lambda x, bias: functional.gelu(x + bias, approximate="tanh"), *theirs)
    return Work(lambda: fused(*ours), peers, _tolerance(dtype), 2 * _bytes(theirs[0]))


def add(make: Maker, dtype: str, size: int) -> Work:
    shape = make.sized(size)
    (a, b), theirs = make.normal(dtype, shape, shape)
    return Work(lambda: a + b, make.peers(torch.add, *theirs), _tolerance(dtype), 3 * _bytes(theirs[0]))


def transpose(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    (x,), (y,) = make.normal(dtype, make.sized(rows, columns))
    flattened = nk.jit(lambda x: x.T.reshape(-1))
    return Work(lambda: flattened(x), make.peers(lambda y: y.T.reshape(-1), y), 0, 2 * _bytes(y))


def _sums(make: Maker, dtype: str, shape: Sequence[int], axis: int) -> Work:
    (x,), (y,) = make.normal(dtype, make.sized(*shape))
    moved = _bytes(y) + _bytes(y) // y.shape[axis]
    return Work(lambda: nk.sum(x, axis=axis), make.peers(torch.sum, y, axis), _tolerance(dtype), moved)


def row_sums(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    return _sums(make, dtype, (rows, columns), 1)


def column_sums(make: Maker, dtype: str, rows: int, columns: int) -> Work:
    return _sums(make, dtype, (rows, columns), 0)


def matmul(make: Maker, dtype: str, m: int, k: int, n: int) -> Work:
    m, k, n = make.sized(m, k, n)
    (a, b), (c, d) = make.normal(dtype, (m, k), (k, n))
    return Work(lambda: a @ b, {"torch": lambda: c @ d}, _tolerance(dtype), operations=2 * m * k * n)


def attention(make: Maker, dtype: str, *shape: int) -> Work:
    """Causal attention over (batch, heads, length, width), which needs half of each matrix of scores."""
    shape = make.sized(*shape)
    (q, k, v), theirs = make.normal(dtype, shape, shape, shape)
    peers = make.attending(lambda: functional.scaled_dot_product_attention(*theirs, is_causal=True), dtype)
    operations = 2 * theirs[0].numel() * shape[2]
    return Work(lambda: nk.nn.attention(q, k, v, causal=True), peers, _tolerance(dtype), operations=operations)


def attention_gradient(make: Maker, dtype: str, *shape: int) -> Work:
    """Its forward and backward pass. The keys' gradient is compared."""
    shape = make.sized(*shape)
    ours, (*leaves, g) = make.normal(dtype, shape, shape, shape, shape)
    leaves = [x.requires_grad_() for x in leaves]
    gradients = nk.jit(nk.grad(lambda q, k, v, g: nk.sum(nk.nn.attention(q, k, v, causal=True) * g), (0, 1, 2)))
    forward = functools.partial(functional.scaled_dot_product_attention, *leaves, is_causal=True)
    peers = make.attending(functools.partial(_gradient, forward, leaves, g, 1), dtype)
    return Work(lambda: gradients(*ours)[1], peers, _tolerance(dtype), operations=7 * g.numel() * shape[2])


def attention_of_one_query(make: Maker, dtype: str, *shape: int) -> Work:
    """A step of decoding, over caches of (batch, heads, length, width). Four query heads share each of those."""
    batch, heads, _, width = shape = make.sized(*shape)
    (q, k, v), theirs = make.normal(dtype, (batch, 4 * heads, 1, width), shape, shape)
    peers = make.attending(lambda: functional.scaled_dot_product_attention(*theirs, enable_gqa=True), dtype)
    return Work(lambda: nk.nn.attention(q, k, v), peers, _tolerance(dtype), _bytes(*theirs))


def launch(make: Maker, dtype: str, size: int) -> Work:
    """An eager addition so small that its time is Python's and the driver's."""
    (x,), (y,) = make.normal(dtype, [size])
    return Work(lambda: x + x, {"torch": lambda: y + y}, 0)


def _gpt2(make: Maker) -> tuple[dict[str, Any], Any, Any]:
    """Return GPT-2's settings, and the same random weights for each library."""
    config: dict[str, Any] = {**(_TINY_GPT2 if make.is_tiny else _GPT2), "layer_norm_epsilon": 1e-5}
    ours: Any = gpt2.initial(config, nk.random.key(0))
    return config, ours, optree.tree_map(lambda w: torch.tensor(w.numpy(), device=make.device), ours)


def _torch_gpt2(config: dict[str, Any], weights: Any, ids: Any, caches: Any = None, position: int = 0) -> Any:
    """Return the logits, as `gpt2.forward` does. With caches, there is one new token."""
    (batch, length), end = ids.shape, position + ids.shape[1]

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        return functional.linear(x, weight.T, bias)

    def normalise(x: Any, weight: Any, bias: Any) -> Any:
        return functional.layer_norm(x, weight.shape, weight, bias)

    x = functional.embedding(ids, weights["tokens"]) + weights["positions"][position:end]
    for number, w in enumerate(weights["blocks"]):
        qkv = linear(normalise(x, *w["norm1"]), *w["qkv"])
        q, k, v = qkv.view(batch, length, config["n_head"], 3, -1).permute(3, 0, 2, 1, 4)
        if caches:
            keys, values = caches[number]
            keys[:, :, position:end], values[:, :, position:end] = k, v
            k, v = keys[:, :, :end], values[:, :, :end]
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=not caches)
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), *w["merge"])
        hidden = functional.gelu(linear(normalise(x, *w["norm2"]), *w["up"]), approximate="tanh")
        x = x + linear(hidden, *w["down"])
    return normalise(x[:, -1] if caches else x, *weights["norm"]) @ weights["tokens"].T


def gpt2_decoding(make: Maker, dtype: str, length: int) -> Work:
    """The logits of the last token that fits in caches of so many."""
    config, weights, their_weights = _gpt2(make)
    length = min(length, config["n_positions"])
    shape = (1, config["n_head"], length, config["n_embd"] // config["n_head"])
    caches, their_caches = zip(*(make.normal(dtype, shape, shape) for _ in weights["blocks"]), strict=True)
    ids, their_ids = make.integers(config["vocab_size"], (1, 1))
    step = nk.jit(lambda ids, position: gpt2.forward(config, weights, ids, caches, position))
    # torch's graphs would otherwise copy these at each call.
    resident: Any = [their_weights, their_caches]
    for x in optree.tree_leaves(resident):
        torch._dynamo.mark_static_address(x)
    arguments = config, their_weights, their_ids, their_caches, length - 1
    compiled = make.compiled(_torch_gpt2, mode="reduce-overhead")
    peers = {"torch": lambda: _torch_gpt2(*arguments), "torch.compile": lambda: compiled(*arguments)}
    return Work(lambda: step(ids, length - 1), peers, 1e-3, _bytes(*optree.tree_leaves(their_weights)))


def gpt2_training(make: Maker, dtype: str, batch: int, length: int) -> Work:
    """The step of examples/train.py, with AdamW on float32 weights. A first moment shows that the gradients agree."""
    config, weights, their_weights = _gpt2(make)
    shape = (2, config["n_positions"]) if make.is_tiny else (batch, length)
    ids, their_ids = make.integers(config["vocab_size"], shape)
    targets, their_targets = make.integers(config["vocab_size"], shape)
    optimizer = nk.optim.AdamW(1e-4, weight_decay=0.1)
    state: Any = optimizer.init(weights)
    step = plans.training_step(functools.partial(gpt2.forward, config), optimizer, dtype=getattr(nk, dtype))

    def ours() -> Any:
        nonlocal weights, state
        weights, state, _ = step(weights, state, ids, targets)
        return state["mean"]["norm"][0]

    def their_loss(weights: Any) -> Any:
        with torch.autocast(make.device, getattr(torch, dtype)):
            logits = _torch_gpt2(config, weights, their_ids)
        return functional.cross_entropy(logits.float().flatten(0, 1), their_targets.flatten())

    losses = {"torch": their_loss, "torch.compile": make.compiled(their_loss, mode="reduce-overhead")}
    peers = {name: _torch_training(loss, their_weights) for name, loss in losses.items()}
    return Work(ours, peers, 1e-1, operations=6 * ids.size * sum(w.size for w in optree.tree_leaves(weights)))


def _torch_training(loss: Callable[[Any], Any], initial: Any) -> Callable[[], Any]:
    """Return a step that trains its own copy of some weights."""
    weights: Any = optree.tree_map(lambda w: torch.nn.Parameter(w.clone()), initial)
    optimizer = torch.optim.AdamW(optree.tree_leaves(weights), 1e-4, weight_decay=0.1, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        loss(weights).backward()
        optimizer.step()
        return optimizer.state[weights["norm"][0]]["exp_avg"]

    return step


# Each case is a function, a dtype and some sizes.
GROUPS: dict[str, list[tuple[Callable[..., Work], str, tuple[int, ...]]]] = {
    "softmax": [
        (softmax, "float32", (262144, 256)),
        (softmax, "float32", (16384, 4096)),
        (softmax, "float32", (2048, 32768)),
        (softmax, "float32", (512, 262144)),
        (softmax, "bfloat16", (16384, 8192)),
        (softmax, "bfloat16", (4096, 50257)),
        (cross_entropy, "float32", (8192, 32768)),
        (cross_entropy, "bfloat16", (8192, 50257)),
    ],
    "norms": [
        (layer_norm, "float32", (16384, 4096)),
        (layer_norm, "bfloat16", (131072, 768)),
        (layer_norm, "bfloat16", (16384, 8192)),
        (rms_norm, "float32", (16384, 4096)),
        (rms_norm, "bfloat16", (16384, 8192)),
        (layer_norm_gradient, "bfloat16", (32768, 4096)),
    ],
    "arrays": [
        (add, "float32", (2**26,)),
        (bias_gelu, "bfloat16", (32768, 3072)),
        (transpose, "float32", (8192, 8192)),
        (row_sums, "float32", (2**25, 3)),
        (row_sums, "float32", (1, 2**27)),
        (column_sums, "float32", (32768, 4096)),
        (launch, "float32", (64,)),
    ],
    "matmul": [
        (matmul, "float32", (4096, 4096, 4096)),
        (matmul, "bfloat16", (8192, 8192, 8192)),
        (matmul, "bfloat16", (4096, 768, 50257)),
    ],
    "attention": [
        (attention, "bfloat16", (8, 12, 1024, 64)),
        (attention, "bfloat16", (4, 16, 4096, 128)),
        (attention_gradient, "bfloat16", (8, 12, 1024, 64)),
        (attention_gradient, "bfloat16", (4, 16, 4096, 128)),
        (attention_of_one_query, "bfloat16", (8, 8, 8192, 128)),
        (attention, "float32", (8, 12, 1024, 64)),
    ],
    "training": [(gpt2_training, "bfloat16", (8, 1024))],
    "decoding": [(gpt2_decoding, "float32", (256,))],
}
