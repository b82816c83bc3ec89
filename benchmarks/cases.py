"""What the modules of cases share.

A case is a function of a contender's name and some sizes. It returns a call that does the work once and gives the
arrays to check, or a list of such forms, of which the fastest counts. The list is empty if the contender has no such
op. A call may have a `result` to check instead, and a `finish` that waits for a GPU.
"""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
# A prime, so that rows do not repeat with it.
PERIOD = 1_000_003

Call = Callable[[], Any]

# The modes that a case has entered. They last until the next case.
modes = contextlib.ExitStack()


def example(name: str) -> Any:
    """The released commit has its own examples, earlier on the path."""
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def empty(shape: Sequence[int], dtype: Any) -> Any:
    """Every contender's arrays start on a cache line's boundary, as torch's and nkern's own do."""
    raw = np.empty(np.dtype(dtype).itemsize * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


@functools.cache
def _drawn(seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(PERIOD, np.float32)


def normal(seed: int, shape: Sequence[int], dtype: Any = "float32", scale: float = 1) -> Any:
    """A long array repeats its numbers, which is much quicker than drawing them all."""
    array = empty(shape, dtype)
    flat, drawn = array.reshape(-1), (_drawn(seed)[: array.size] * scale).astype(dtype)
    for start in range(0, flat.size, PERIOD):
        flat[start : start + PERIOD] = drawn[: flat.size - start]
    return array


def library(contender: str) -> str:
    return contender.split()[0]


def without_gradients(contender: str) -> None:
    """Spare eager torch the bookkeeping for gradients."""
    if library(contender) == "torch":
        modes.enter_context(importlib.import_module("torch").inference_mode())


def converted(contender: str, x: Any) -> Any:
    """Return a NumPy array as a contender takes it, on the GPU if its name says so."""
    name, on_gpu = library(contender), contender.endswith("GPU")
    if name.startswith("torch"):
        import torch

        halves = x.dtype == ml_dtypes.bfloat16
        tensor = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if halves else torch.from_numpy(x)
        return tensor.cuda() if on_gpu else tensor
    if name == "JAX":
        return jax(x.dtype == np.float64 or None).numpy.array(x)
    if name == "CuPy":
        return importlib.import_module("cupy").asarray(x)
    return importlib.import_module("nkern").asarray(x, placement="cuda") if on_gpu else x


def awaited(contender: str, forms: Sequence[Call]) -> list[Call]:
    """Give each form the `finish` that its device needs."""
    if contender.endswith("GPU"):
        if library(contender) == "nkern":
            finish = importlib.import_module("nkern.backends.cuda.driver").synchronise
        elif library(contender) == "CuPy":
            finish = importlib.import_module("cupy").cuda.get_current_stream().synchronize
        else:
            finish = importlib.import_module("torch").cuda.synchronize
        for form in forms:
            form.finish = finish  # type: ignore[attr-defined]
    return list(forms)


def fused(contender: str, function: Any) -> Any:
    """Return a function as nkern compiles it for what `converted` gives."""
    import nkern as nk
    from nkern import kernels

    return nk.jit(function) if contender.endswith("GPU") else kernels.fuse(function)


def compiled(function: Any, **options: Any) -> Any:
    """torch.compile keeps what it has compiled on disk, but would give up on a function after a few shapes."""
    import torch

    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def jax(wide: bool | None = None) -> Any:
    """Return JAX, with float64 turned on or off if `wide` says which."""
    import jax

    # Each result is waited for, so handing the work to another thread would only add to the time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if wide is not None:
        jax.config.update("jax_enable_x64", wide)
    return jax


def jitted(function: Any, *arguments: Any) -> list[Call]:
    """Return JAX's forms of a function: one that allocates, and one to which the last result is donated."""
    wait, plain = jax().block_until_ready, jax().jit(function)
    reusing = jax().jit(lambda _, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    last = plain(*arguments)
    wait = wait if isinstance(last, tuple) else type(last).block_until_ready

    def donating() -> Any:
        nonlocal last
        last = wait(reusing(last, *arguments))
        return last

    return [lambda: wait(plain(*arguments)), donating]
