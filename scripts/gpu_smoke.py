"""Prints what a GPU machine has, and tries each of nkern's ways to the GPU once. `gpu_check.py` runs it."""

import contextlib
import importlib.metadata
import platform
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from gpu_check import NO_GPU

import nkern as nk

PACKAGES = "numpy numba llvmlite numba-cuda cuda-bindings cupy-cuda12x cupy-cuda13x mpi4py ml_dtypes torch pytest"


def _centred(x: Any) -> Any:
    return x - x.mean(axis=1, keepdims=True)


def _attention(xp: Any, x: Any) -> Any:
    """Each query's own key outweighs the others by far, and its values are exact in float16."""
    values = xp.round(x)
    if xp is np:
        return values
    keys = nk.asarray(64 * np.eye(8, dtype=np.float16)[None, None], placement=x.placement)
    return nk.nn.attention(keys, keys, values.astype(nk.float16)[None, None])[0, 0]


def _long_attention(xp: Any, x: Any) -> Any:
    """Likewise, with enough queries for `wgmma`, and with values of two panels."""
    values = xp.tile(xp.round(x), (16, 16)) + np.arange(128, dtype=np.float32)[:, None]
    if xp is np:
        return values
    keys = nk.asarray(64 * np.eye(128, dtype=np.float16)[None, None], placement=x.placement)
    return nk.nn.attention(keys, keys, values.astype(nk.float16)[None, None])[0, 0]


def _replayed(xp: Any, x: Any) -> Any:
    def step(y: Any, rate: float) -> Any:
        return xp.tanh(xp.tanh(y @ y.T * rate) @ y) @ y.T / 8

    compiled = nk.jit(step) if xp is nk else step
    return xp.stack([compiled(x, turn / 100) for turn in range(8)])


# Each is a function of an array library and a matrix.
TRIALS: dict[str, Callable[[Any, Any], Any]] = {
    "copies": lambda xp, x: x,
    "an elementwise kernel": lambda xp, x: xp.exp(x) * 2,
    "a row kernel": lambda xp, x: xp.sum(x, axis=1),
    "a long row, in a cluster from sm_90 on": lambda xp, x: (nk.jit(_centred) if xp is nk else _centred)(
        xp.tile(x, 2048)
    ),
    "cuBLASLt": lambda xp, x: x @ x,
    "the tensor cores": _attention,
    "the tensor cores, by warpgroups on sm_90": _long_attention,
    "a graph": _replayed,
    "CuPy's kernels": lambda xp, x: xp.cumsum(x, axis=1),
    "Thrust": lambda xp, x: xp.sort(x),
    "cuSOLVER": lambda xp, x: xp.linalg.inv(x),
    "cuFFT": lambda xp, x: xp.fft.rfft(x),
}


def describe() -> None:
    print("Python", platform.python_version())
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            print(name, importlib.metadata.version(name))
    with contextlib.suppress(OSError):
        subprocess.run(["nvidia-smi"])


def main() -> int:
    describe()
    try:
        nk.empty(0, placement=nk.Placement("cuda"))
    except nk.SetupError as error:
        print(error.cause)
        return NO_GPU
    x = (np.random.default_rng(0).normal(size=(8, 8)) + 8 * np.eye(8)).astype(np.float32)
    failed = []
    for name, trial in TRIALS.items():
        print("Trying", name)
        try:
            found = trial(nk, nk.asarray(x, placement=nk.Placement("cuda"))).numpy()
            np.testing.assert_allclose(found, trial(np, x), rtol=1e-4, atol=1e-4)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    print(f"these failed: {', '.join(failed)}" if failed else f"all {len(TRIALS)} trials equal NumPy's")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
