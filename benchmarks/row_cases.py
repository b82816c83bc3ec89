"""Row and column kernels, forward and backward, and the AdamW update, in the manner of `cases`."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import row_forms
from cases import Call, awaited, compiled, converted, empty, fused, jax, jitted, library, normal, without_gradients

# The arrays of the full shape that each must read and write.
PASSES = {
    **dict.fromkeys(["softmax", "log_softmax", "layer_norm", "rms_norm", "gelu", "gelu_tanh"], (1, 1)),
    "silu_gate": (2, 1),
    "cross_entropy": (1, 0),
    "expression": (2, 1),
    "adamw": (4, 3),
    "column_sum": (1, 0),
    "column_softmax": (1, 1),
    "column_norm": (1, 1),
    **{f"{name}_backward": (2, 1) for name in ["softmax", "log_softmax", "layer_norm", "rms_norm", "column_softmax"]},
    "gelu_backward": (2, 1),
    "gelu_tanh_backward": (2, 1),
    "silu_gate_backward": (3, 2),
    "cross_entropy_backward": (1, 1),
}


def _operands(rows: int, columns: int, dtype: str) -> Callable[[str], Any]:
    """Return what makes an operand from its name: inputs, gradients `g` and `h`, and what a forward pass saves."""
    shape = rows, columns

    def lse(axis: int) -> Any:
        return np.log(np.exp(get("x")).sum(axis, keepdims=True, dtype=float)).astype(dtype)

    def like(ufunc: Any, *xs: Any) -> Any:
        return ufunc(*xs, out=empty(shape, dtype))

    makers: dict[str, Call] = {
        "x": lambda: normal(0, shape, dtype),
        "u": lambda: normal(1, shape, dtype),
        "g": lambda: normal(2, shape, dtype),
        "w": lambda: normal(3, [columns], dtype),
        "b": lambda: normal(4, [columns], dtype),
        "h": lambda: normal(5, [rows], dtype),
        "t": lambda: np.arange(rows) * 7 % columns,
        "classes": lambda: np.arange(columns),
        "ones": lambda: np.ones(rows, dtype),
        "out": lambda: empty(shape, dtype),
        "spare": lambda: empty(shape, dtype),
        "lse": lambda: lse(-1),
        "logp": lambda: like(np.subtract, get("x"), get("lse")),
        "p": lambda: like(np.exp, get("logp")),
        "columnp": lambda: like(np.exp, get("x") - lse(0)),
        "silu": lambda: like(np.divide, get("x"), 1 + np.exp(-get("x"))),
        "mean": lambda: get("x").mean(-1, keepdims=True),
        "rstd": lambda: (get("x").var(-1, keepdims=True) + 1e-5) ** -0.5,
        "rrms": lambda: (np.square(get("x")).mean(-1, keepdims=True) + 1e-6) ** -0.5,
    }
    get = functools.cache(lambda name: makers[name]())
    return get


def row_kernel(contender: str, name: str, rows: int, columns: int, dtype: str = "float32") -> list[Call]:
    """nkern allocates its result, as in ordinary use. A peer may write to an array that it is given."""
    without_gradients(contender)
    if name == "adamw":
        return awaited(contender, _adamw(contender, (rows, columns)))
    kind, make = library(contender), _operands(rows, columns, dtype)
    named = row_forms.our_kernels() if contender == "nkern" else {}
    table = {
        "nkern": lambda: row_forms.ours() | named,
        "JAX": lambda: jax(wide=False) and row_forms.in_jax(),
        "torch": row_forms.in_torch,
        "torch.compile": row_forms.in_torch_compile,
        "NumPy": lambda: row_forms.in_numpy(np),
        "CuPy": lambda: row_forms.in_numpy(importlib.import_module("cupy")),
        "numexpr": row_forms.in_numexpr,
    }[kind]()
    operand, forms = functools.cache(lambda name: converted(contender, make(name))), table.get(name, [])
    calls: list[Call] = []
    for form in forms if isinstance(forms, list) else [forms]:
        arguments = list(map(operand, inspect.signature(form).parameters))
        if kind == "JAX":
            calls += jitted(form, *arguments)
        else:
            if kind == "nkern" and name not in named:
                form = fused(contender, form)
            calls.append(functools.partial(compiled(form) if kind == "torch.compile" else form, *arguments))
    return awaited(contender, calls)


def _adamw(contender: str, shape: tuple[int, int]) -> list[Call]:
    """One tensor and its moments are updated in place. On the CPU each takes the first step again and again."""
    kind, arrays = library(contender), [normal(0, shape), normal(2, shape), *(normal(1, shape, scale=0) for _ in "mv")]
    rate, kept, second = 1e-3 / (1 - 0.9), 1 - 1e-3 * 0.01, (1 - 0.999) ** -0.5
    if contender == "nkern":
        from nkern import kernels

        update = functools.partial(kernels.adamw, *arrays, 1)
        return [lambda: update() or arrays[0]]
    if kind == "nkern":
        import nkern as nk

        p, g = (nk.asarray(x, placement="cuda") for x in arrays[:2])
        state, update = (optimizer := nk.optim.AdamW()).init(p), nk.jit(optimizer.update, donate=(1, 2))

        def ours() -> Any:
            nonlocal p, state
            p, state = update(g, state, p)
            return p

        return [ours]
    p, g, m, v = (converted(contender, x) for x in arrays)

    def updated(p: Any, m: Any, v: Any, g: Any) -> Any:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p * kept - rate * m / (v**0.5 * second + 1e-8), m, v

    if kind == "JAX":
        moving, step = [p, m, v], jax(wide=False).jit(updated, donate_argnums=(0, 1, 2))

        def donating() -> Any:
            moving[:] = step(*moving, g)
            return moving[0].block_until_ready()

        return [donating]
    if kind == "torch":
        import torch

        lists = [p], [g], [m], [v], [], [torch.ones((), device=p.device)]
        options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
        return [lambda: torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False) or p]

    def in_place(p: Any, m: Any, v: Any, g: Any) -> Any:
        m *= 0.9
        m += 0.1 * g
        v *= 0.999
        v += 0.001 * g * g
        p *= kept
        p -= rate * m / (v**0.5 * second + 1e-8)
        return p

    function = compiled(in_place) if kind == "torch.compile" else in_place
    return [] if kind == "numexpr" else [functools.partial(function, p, m, v, g)]
