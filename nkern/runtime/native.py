"""Runs a stretch of compiled kernels in one call, with no Python between them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.codegen.cpu.launch import prepare
from nkern.codegen.cpu.loader import load
from nkern.codegen.cpu.target import host_target
from nkern.infer.plan.buffers import aligned
from nkern.infer.plan.steps import Kernel
from nkern.infer.plan.views import View
from nkern.runtime.threads import team


class Stretch:
    """Consecutive kernels as the runner's records.

    Attributes:
        scratch: the bytes that it needs for all its threads.
    """

    def __init__(self, kernels: Sequence[Kernel], slot: Callable[[View], int], threads: int) -> None:
        target = host_target()
        launches = [prepare(kernel, target, threads) for kernel in kernels]
        self._code = [load(launch.description, target) for launch in launches]
        numbers = [
            x for launch, code in zip(launches, self._code, strict=True) for x in launch.record(code.address, slot)
        ]
        self._records = np.array(numbers, np.int64)
        self._address, self._threads = self._records.ctypes.data, threads
        self._shared = threads > 1 and any(launch.tiles > launch.grain for launch in launches)
        self._pitch = aligned(max(launch.scratch for launch in launches))
        self.scratch = self._pitch * (threads if self._shared else 1)

    def __call__(self, slots: "ctypes.Array[Any]", scratch: int) -> None:
        team(self._threads).run(self._address, len(self._code), slots, scratch, self._pitch, self._shared)
