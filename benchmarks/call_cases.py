"""Calls so small that their time is overhead, and work for more threads or ranks, in the manner of `cases`."""

import functools
import importlib
import operator
from typing import Any

from cases import Call, awaited, converted, library, normal, without_gradients
from collective_cases import gloo_group

SMALL = (8, 8)
# `x` is split by rows, and `w` is on every rank.
SPLIT_OPS = {
    "add": lambda xp, x, w: x + x,
    "scale": lambda xp, x, w: x * 2,
    "exp": lambda xp, x, w: xp.exp(x),
    "row_sum": lambda xp, x, w: xp.sum(x, axis=1),
    "product": lambda xp, x, w: x @ w,
}
JITTED = {
    "add": lambda xp, x, w: x + w,
    "expression": lambda xp, x, w: x * w + x,
    "layer": lambda xp, x, w: xp.tanh(x @ w + x),
}
UPDATES = {
    "slice": lambda x: x[:, 1:],
    "transpose": lambda x: x.T,
    "assignment": lambda x: operator.setitem(x, (slice(None), 2), 1.0) or x,
    "in_place": lambda x: operator.imul(x, 1.0),
}


def split_op(contender: str, name: str) -> Call:
    x, w = normal(0, SMALL), normal(1, SMALL)
    if library(contender) == "nkern":
        import nkern as nk

        return functools.partial(SPLIT_OPS[name], nk, nk.asarray(x, sbp=nk.S(0)), nk.asarray(w))
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    gloo_group()
    mesh = init_device_mesh("cpu", (2,))
    tensors = [distribute_tensor(torch.from_numpy(a), mesh, [way]) for a, way in [(x, Shard(0)), (w, Replicate())]]
    call: Any = functools.partial(SPLIT_OPS[name], torch, *tensors)
    call.result = call().full_tensor()
    return call


def small_update(_: str, name: str) -> Call:
    import nkern as nk

    return functools.partial(UPDATES[name], nk.asarray(normal(0, SMALL), sbp=nk.S(0)))


def conversion(_: str, kibibytes: int, sbp: str) -> Call:
    """`asarray` of an array that every rank has."""
    import nkern as nk

    return functools.partial(nk.asarray, normal(0, (kibibytes * 2, 128)), sbp=nk.B if sbp == "B" else nk.S(0))


def small_kernel(contender: str, name: str) -> Call:
    without_gradients(contender)
    x, w, row = (converted(contender, normal(seed, shape)) for seed, shape in enumerate([SMALL, SMALL, SMALL[1:]]))
    if contender == "nkern":
        from nkern import kernels

        operands = {"softmax": [x], "gelu": [x], "layer_norm": [x, row, row], "matmul": [x, w]}
        return functools.partial(getattr(kernels, name), *operands[name])
    import torch

    operands = {"softmax": [x, -1], "gelu": [x], "layer_norm": [x, row.shape, row, row], "matmul": [x, w]}
    return functools.partial(getattr(torch.nn.functional if name == "gelu" else torch, name), *operands[name])


def small_jit(contender: str, name: str) -> Call:
    """torch runs the same function eagerly."""
    without_gradients(contender)
    xp, function = importlib.import_module(library(contender)), JITTED[name]
    x, w = (xp.asarray(normal(seed, SMALL)) for seed in range(2))
    if library(contender) == "nkern":
        return functools.partial(xp.jit(lambda x, w: function(xp, x, w)), x, w)
    return functools.partial(function, xp, x, w)


def jit_of_state(_: str, kind: str) -> Call:
    """The weights are attributes of a method's object, or an argument that is a dictionary."""
    import nkern as nk

    class Layer:
        def __init__(self) -> None:
            self.w, self.b = (nk.asarray(normal(seed, SMALL)) for seed in (1, 2))

        def apply(self, x: Any) -> Any:
            return x * self.w + self.b

    x, layer = nk.asarray(normal(0, SMALL)), Layer()
    if kind == "method":
        return functools.partial(nk.jit(layer.apply), x)
    return functools.partial(nk.jit(lambda weights, x: x * weights["w"] + weights["b"]), vars(layer), x)


def launch(contender: str) -> list[Call]:
    """An eager addition on a GPU."""
    x = converted(contender, normal(0, [64]))
    return awaited(contender, [lambda: x + x])


def computing(_: str, name: str) -> Call:
    """Work that is bound by arithmetic, split on its first axis."""
    import nkern as nk

    function, shape = {
        "product": (lambda x, w: x @ w, (2048, 1024)),
        "attention": (lambda x, _: nk.nn.attention(x, x, x, causal=True), (4, 4, 1024, 64)),
        "elementwise": (lambda x, _: nk.sin(nk.tanh(nk.exp(nk.cos(x)))) ** nk.abs(x), (1024, 1024)),
    }[name]
    x, w = nk.asarray(normal(0, shape), sbp=nk.S(0)), nk.asarray(normal(1, (1024, 1024)))
    return functools.partial(nk.jit(function), x, w)
