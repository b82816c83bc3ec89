"""This host's limits, and the least time that they allow for some work. Run alone, it prints them as JSON."""

import ctypes
import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from results import ACCESSES

from nkern.backends.cpu import amx
from nkern.backends.cpu.emitter import LINE, Emitter
from nkern.backends.cpu.loader import load
from nkern.backends.cpu.target import Target, host_target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, declared

CORES = sorted(os.sched_getaffinity(0))
CHAINS, STEPS, UNROLL = 12, 10**7, 4
TRIES, PAGE = 7, 4096


@dataclass(frozen=True)
class Work:
    """What a call cannot avoid.

    Attributes:
        operations, dtype: its floating-point operations, of which a multiply-add is two.
        moved: the bytes that it reads and writes.
        access: "read" if it writes next to nothing, "update" if it writes where it has read, or else "copy".
        held: the bytes that it touches, if it passes over some more than once.
    """

    operations: float = 0
    dtype: str = "float32"
    moved: float = 0
    access: str = "copy"
    held: float | None = None

    def floor(self, limits: dict[str, Any]) -> tuple[float, str]:
        """Return the least seconds, and the name of the limit that sets them."""
        *caches, memory = limits["levels"]
        level = next((cache for cache in caches if (self.held or self.moved) <= cache["bytes"]), memory)
        unit = self.dtype if self.dtype in limits["operations"] else "float32"
        return max(
            (self.operations / limits["operations"][unit], f"{unit} peak"),
            (self.moved / level[self.access], f"{level['name']} {self.access}"),
        )


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


@dataclass(frozen=True)
class MultiplyAdds:
    """A loop of independent multiply-adds in registers. For bfloat16 each lane adds the products of a pair."""

    dtype: str
    chains: int = CHAINS

    def emit(self, target: Target) -> Any:
        e, dtype = Emitter(target, "pii"), np.dtype(self.dtype.replace("bfloat16", "float32"))
        data, steps, _ = e.arguments
        factor, *sums = (Variable((data + LINE * at).load(dtype, e.lanes(dtype))) for at in range(self.chains + 1))
        with e.range(0, steps):
            for total in sums:
                total.value = self._added(factor.value, total.value)
        for at, total in enumerate(sums):
            (data + LINE * (at + 1)).store(total.value)
        return e.finish()

    def _added(self, x: Vec, total: Vec) -> Vec:
        if self.dtype != "bfloat16":
            return x.fma(x, total)
        pairs, name = x.builder.bitcast(x.ir, _PAIRS), "llvm.x86.avx512bf16.dpbf16ps.512"
        return x.like(declared(x.builder, name, x.ir.type, [total.ir, pairs, pairs]))


@dataclass(frozen=True)
class TileProducts:
    """A loop of four independent products of AMX's registers."""

    def emit(self, target: Target) -> Any:
        e = Emitter(target, "pii")
        with amx.configured(e), e.range(0, e.arguments[1]):
            for total in range(4):
                amx.instruction(e, "tdpbf16ps", (total, 4 + total // 2, 6 + total % 2))
        return e.finish()


@dataclass(frozen=True)
class Passes:
    """Passes over memory, in so many runs at once. "stream" is a copy that stores past the caches."""

    access: str
    runs: int

    def emit(self, target: Target) -> Any:
        e, dtype, step = Emitter(target, "pii"), np.dtype("int32"), UNROLL * target.blocks.vector
        (data, passes, nbytes), lanes = e.arguments, step // 4
        # Half a page apart, a load is not mistaken for the store before it.
        result = data if self.access == "update" else data + (nbytes + PAGE // 2)
        total, run = Variable(e.constant(0, dtype, lanes)), nbytes // self.runs
        with e.range(0, passes), e.range(0, run, step) as start:
            for at in (start + run * number for number in range(self.runs)):
                x = (data + at).load(dtype, lanes)
                if self.access == "read":
                    total.value = total.value + x
                else:
                    ((result + at).stream if self.access == "stream" else (result + at).store)(x + 1)
        e.fence()
        data.store(total.value)
        return e.finish()


def _seconds(description: Any, arrays: Sequence[Any], *counts: int) -> float:
    """Return the least time in which all cores run a loop, each on its own array."""
    code, times = load(description, host_target()), []
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(code.address)

    def run(core: int, array: Any) -> None:
        os.sched_setaffinity(0, [core])
        loop(array.ctypes.data + -array.ctypes.data % PAGE, *counts)

    with ThreadPoolExecutor(len(CORES)) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            list(pool.map(run, CORES, arrays))
            times.append(time.perf_counter() - start)
    return min(times)


def _operations(dtype: str) -> float:
    arrays = [np.random.default_rng(0).uniform(1, 2, PAGE).astype(dtype.replace("bfloat16", "float32")) for _ in CORES]
    if dtype == "bfloat16" and host_target().has_amx and amx.is_granted():
        return len(CORES) * STEPS // 10 * 4 * 4 * amx.SIDE**3 / _seconds(TileProducts(), arrays, STEPS // 10, 0)
    products = host_target().blocks.vector // {"bfloat16": 2, "float32": 4, "float64": 8}[dtype]
    return len(CORES) * STEPS * CHAINS * 2 * products / _seconds(MultiplyAdds(dtype), arrays, STEPS, 0)


def _caches() -> Iterator[tuple[str, int]]:
    """Yield each level's name, and the bytes that these cores have of it between them."""
    found: dict[str, dict[str, int]] = {}
    for core in CORES:
        for folder in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
            kind, level, size, sharers = (
                (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_list")
            )
            if kind != "Instruction":
                found.setdefault(f"L{level}", {})[sharers] = 1024 * int(size.removesuffix("K"))
    return ((name, sum(found[name].values())) for name in sorted(found))


def _bandwidths(held: int, in_memory: bool) -> dict[str, float]:
    """Return the bytes read and written in a second, by the best way of each kind, over `held` bytes in all."""
    each = max(held // len(CORES) // (2 * PAGE), 1) * 2 * PAGE
    arrays, rates = [np.ones(each + 2 * PAGE, np.uint8) for _ in CORES], {}
    passes = 1 if in_memory else math.ceil(2**29 / each)
    for access in (*ACCESSES, *["stream"] * in_memory):
        nbytes, moved = each // (1 + (access in ("copy", "stream"))), each * (1 + (access == "update"))
        seconds = min(_seconds(Passes(access, runs), arrays, passes, nbytes) for runs in (1, *[4] * in_memory))
        rates[access] = len(CORES) * passes * moved / seconds
    rates["copy"] = max(rates["copy"], rates.pop("stream", 0))
    return rates


def highest(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the higher of each limit in two measurements."""
    operations = {dtype: max(rate, second["operations"][dtype]) for dtype, rate in first["operations"].items()}
    levels = [
        level | {access: max(level[access], other[access]) for access in ACCESSES}
        for level, other in zip(first["levels"], second["levels"], strict=True)
    ]
    return {"operations": operations, "levels": levels}


def measure() -> dict[str, Any]:
    """Return the operations in a second for each dtype, and each level's size and bandwidths."""
    target, levels, inner = host_target(), [], 0
    dtypes = ["float32", "float64", *["bfloat16"] * ("+avx512bf16" in target.features and target.blocks.vector == 64)]
    for name, size in _caches():
        # Well within this level, since other virtual machines may share the last.
        levels.append({"name": name, "bytes": size, **_bandwidths(min(size // 2, 4 * inner or size), False)})
        inner = size
    levels.append({"name": "memory", **_bandwidths(max(2**29, 8 * inner), True)})
    return {"operations": {dtype: _operations(dtype) for dtype in dtypes}, "levels": levels}


if __name__ == "__main__":
    print(json.dumps(measure()))
