"""One contender, alone in its process or its MPI job. Each rank has a pipe of commands, and rank 0 answers."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import sys
import time
import timeit
import traceback
from pathlib import Path
from typing import Any

import cases
import numpy as np

SAMPLES = 4096
LONGEST_SPIN = 0.5

_libc = ctypes.CDLL(None)
_libc.sbrk.restype, _libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]


def sampled(result: Any) -> list[list[float]]:
    """Return elements from all over an array of any library, or over each in a tuple."""
    if isinstance(result, tuple):
        return [samples for part in result for samples in sampled(part)]
    if hasattr(result, "detach"):
        result = result.detach().cpu()
        result = result.float() if result.is_floating_point() and result.element_size() == 2 else result
    result = result.numpy() if hasattr(result, "numpy") else result.get() if hasattr(result, "get") else result
    flat = np.asarray(result).ravel()
    picks = np.random.default_rng(0).integers(0, flat.size, SAMPLES) if flat.size > SAMPLES else np.arange(flat.size)
    return [flat[np.append(picks, [0, -1])].astype(float).tolist()]


def tried(call: Any) -> list[list[float]]:
    result = call()
    getattr(call, "finish", int)()
    return sampled(getattr(call, "result", result))


def timed(call: Any, repeats: int, barrier: Any) -> float:
    finish, timer = getattr(call, "finish", int), timeit.Timer(call, gc.enable)
    # Other contenders have had the caches, and this one's threads are asleep.
    timer.timeit(-(-(repeats - 1) // 8))
    finish()
    barrier()
    start = time.perf_counter()
    timer.timeit(repeats)
    finish()
    barrier()
    return (time.perf_counter() - start) / repeats


def settle() -> None:
    """Wait until this process's other threads stop spinning, so that they take nothing from the next contender."""
    deadline = time.monotonic() + LONGEST_SPIN
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            states = [path.read_text().rpartition(") ")[2][0] for path in Path("/proc/self/task").glob("*/stat")]
            if states.count("R") <= 1:
                return
        time.sleep(0.002)


def main(folder: str) -> None:
    launched, barrier = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK"), int
    if launched:
        from mpi4py import MPI

        barrier = MPI.COMM_WORLD.Barrier
    forms: Any = []
    with open(os.path.join(folder, launched or "0")) as pipe:
        while command := json.loads(pipe.readline() or "null"):
            if command[0] == "time":
                heap = _libc.sbrk(0)
                answer: Any = timed(forms[command[1]], command[2], barrier), _libc.sbrk(0) - heap
            elif command[0] == "drop":
                forms, answer = [], None
                cases.modes.close()
                gc.collect()
                if not gc.get_freeze_count():
                    # The first case leaves the libraries' own objects, which each later collection would search again.
                    gc.freeze()
                getattr(_libc, "malloc_trim", int)(0)
            else:
                forms = getattr(importlib.import_module(command[1]), command[2])(*command[3:])
                forms = forms if isinstance(forms, list) else [forms]
                answer = list(map(tried, forms))
            settle()
            barrier()
            if launched in (None, "0"):
                print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except BaseException:
        traceback.print_exc()
        # An orderly exit would wait for the other ranks.
        os._exit(1)
