"""Measures this machine, so that the cost model's times are its own."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.api.creation import ones
from nkern.arrays import memory
from nkern.infer import dtypes
from nkern.infer.errors import located
from nkern.infer.ir.launch_cost import LEAST_WORK
from nkern.infer.layout.profile import SIZES, DeviceProfile
from nkern.infer.passes.plan import Plan
from nkern.runtime import profiles, world
from nkern.runtime.fused import Fused
from nkern.runtime.jit import Jitted
from nkern.runtime.program import Program

_ROUNDS, _ROUND = 7, 0.004
_CHAIN = 64


@located
def calibrate(save: bool = True) -> DeviceProfile:
    """Measure this machine in a few seconds, and plan with the result from now on.

    Under a launcher every rank must call it. They are then measured as they run, side by side, and so is their link.

    Args:
        save: also keep it in the cache folder, for later processes on this kind of processor.
    """
    cores = profiles.device_profile().cores
    unit = DeviceProfile(arithmetic=1.0, product=1.0, row=1e-29)

    def rate(function: Callable[..., Any], *shapes: tuple[int, ...]) -> float:
        plan, seconds = _run(function, shapes, 1)
        return plan.kernels[0].demand(unit).arithmetic / seconds

    arithmetic, product = rate(_polynomial, (2**16,)), rate(lambda a, b: a @ b, (512, 512), (512, 512))
    row = _run(lambda x: x.sum(1), [(2**13, 16)], 1)[1] / 2**13 / 1.25
    launch = _run(_chain, [(16,)], 1, "none")[1] / _CHAIN
    apart, shared = (_run(_chain, [(2 * LEAST_WORK * cores,)], n, "none")[1] / _CHAIN for n in (1, cores))
    one, together = (
        tuple(size / _run(lambda a, b: a + b, [(size // 12,)] * 2, n)[1] for size in SIZES) for n in (1, cores)
    )
    # Threads have caches of their own, and what is small is not shared out at all.
    together = tuple(speed if size > 2**22 and cores > 1 else 1e14 for size, speed in zip(SIZES, together, strict=True))
    few, many = (_call(count) for count in (1, 17))
    argument = max(many - few, 0.01 * few) / 32
    sync = max(shared - apart / cores, 4 * launch)
    profile = DeviceProfile(
        cores, max(few - 2 * argument, argument), argument, launch, sync, row, arithmetic, product, one, together
    )
    profile = replace(profile, **_link())
    profiles.adopt(profile, save)
    return profile


def _polynomial(x: Any) -> Any:
    y = x
    for _ in range(24):
        y = y * x + x
    return y


def _chain(x: Any) -> Any:
    for _ in range(_CHAIN // 2):
        x = abs(-x)
    return x


def _seconds(call: Callable[[], object]) -> float:
    """Return the median time of a call."""
    times, repeats = [], 1
    for _ in range(_ROUNDS + 2):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats)
        repeats = math.ceil(_ROUND / times[-1])
    return float(np.median(times[2:]))


def _run(function: Callable[..., Any], shapes: Any, threads: int, fuse: str = "producers") -> tuple[Plan, float]:
    """Return a function's plan, and the time of its kernels alone."""
    arrays = [memory.copy(np.broadcast_to(np.float32(0.5), shape)) for shape in shapes]
    plan = Fused(function, fuse=fuse).explain(*arrays)
    program = Program.on_arrays(plan, threads)
    tiny = np.ones(2, dtypes.float32)
    idle = Program.on_arrays(Fused(lambda x: -x).explain(tiny), 1)
    (out,) = program.run(arrays)
    overhead = _seconds(functools.partial(idle.run, [tiny], np.empty_like(tiny)))
    whole = _seconds(functools.partial(program.run, arrays, out))
    return plan, max(whole - overhead, whole / 10)


def _call(count: int) -> float:
    """Return the time of a compiled call that takes and gives so many small tensors."""
    function = Jitted(lambda xs: [-x for x in xs])
    tensors = [ones(LEAST_WORK // count + 1, dtypes.int8) for _ in range(count)]
    return _seconds(lambda: function(tensors))


def _link() -> dict[str, Any]:
    if world.world_size() == 1:
        return {}
    from nkern import comm

    group, times = comm.world(), []
    for array in (np.zeros(1, np.float32), np.zeros(2**20, np.float32)):
        for _ in range(2):
            start = time.perf_counter()
            for _ in range(20):
                group.all_reduce(array, instance="nkern.calibrate", out=array)
        times.append((time.perf_counter() - start) / 20)
    sent = 2 * 2**22 * (group.size - 1) / group.size
    return {"latency": times[0], "link": sent / max(times[1] - times[0], times[1] / 2)}
