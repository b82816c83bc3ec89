"""The most float32 operations per second that this host's cores can do, and the most bytes that they can move."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.codegen.cpu.emitter import Emitter
from nkern.codegen.cpu.loader import load
from nkern.codegen.cpu.target import Target, host_target
from nkern.codegen.ir.flow import Variable

CHAINS, STEPS = 12, 10**8
COPIED_BYTES = 2**29


@dataclass(frozen=True)
class MultiplyAdds:
    """A loop of independent multiply-adds in registers."""

    chains: int

    def emit(self, target: Target) -> Any:
        e, dtype = Emitter(target, "pi"), np.dtype("float32")
        data, steps = e.arguments
        factor, *sums = (Variable((data + 64 * index).load(dtype, e.lanes(dtype))) for index in range(self.chains + 1))
        with e.range(0, steps):
            for total in sums:
                total.value = factor.value.fma(factor.value, total.value)
        for index, total in enumerate(sums):
            (data + 64 * index).store(total.value)
        return e.finish()


def peak_operations() -> float:
    code, cores = load(MultiplyAdds(CHAINS), target := host_target()), len(os.sched_getaffinity(0))
    loop, times = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address), []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(7):
            arrays, start = np.random.default_rng(0).random((cores, 1024), np.float32), time.perf_counter()
            list(pool.map(lambda x: loop(x.ctypes.data, STEPS), arrays))
            times.append(time.perf_counter() - start)
    return cores * STEPS * CHAINS * 2 * (target.blocks.vector // 4) / float(np.median(times))


def copy_bandwidth() -> float:
    """Return the bytes read and written per second while all cores copy an array far larger than the cache.

    The C library's copy bypasses the cache and a plain loop does not. Either can be the faster, and that one counts.
    """
    cores = len(os.sched_getaffinity(0))
    sources, results = np.ones((2, cores, COPIED_BYTES // 8 // cores), np.int64)
    times: dict[Any, list[float]] = {np.copyto: [], lambda result, source: np.invert(source, out=result): []}
    with ThreadPoolExecutor(cores) as pool:
        for copy in [*times] * 7:
            start = time.perf_counter()
            list(pool.map(copy, results, sources))
            times[copy].append(time.perf_counter() - start)
    return 2 * float(sources.nbytes) / min(float(np.median(seconds)) for seconds in times.values())
