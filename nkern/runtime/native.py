"""Runs a stretch of compiled kernels in one call, with no Python between them."""

from collections.abc import Callable, Sequence

import numpy as np

from nkern.codegen import memory
from nkern.codegen.cpu.launch import SHARED, prepare
from nkern.codegen.cpu.loader import load
from nkern.codegen.cpu.target import host_target
from nkern.infer.plan.buffers import aligned
from nkern.infer.plan.steps import Kernel
from nkern.infer.plan.views import View
from nkern.runtime.slots import NULL_SLOT, SCRATCH_SLOT, ZERO_SLOT
from nkern.runtime.threads import team


class Stretch:
    """Consecutive kernels as the runner's records. `place` gives a view's slots and offset.

    Attributes:
        scratch: the bytes that it needs for all its threads.
    """

    def __init__(self, kernels: Sequence[Kernel], place: Callable[[View], tuple[int, int, int]], threads: int) -> None:
        target = host_target()
        launches = [launch for kernel in kernels for launch in prepare(kernel, target, threads)]
        threads = threads if any(launch.tiles > launch.grain for launch in launches) else 1
        pitch = aligned(max(launch.scratch for launch in launches))
        shared = max(
            (v.buffer.nbytes for launch in launches for v in launch.views if v.buffer.kind == SHARED), default=0
        )
        self._team, self.scratch = team(threads), pitch * threads + shared

        def located(view: View) -> tuple[int, int, int]:
            if view.buffer.kind == SHARED:
                return NULL_SLOT, SCRATCH_SLOT, pitch * threads
            return (NULL_SLOT, ZERO_SLOT, view.offset) if view.buffer.kind == "counter" else place(view)

        self._code = [load(launch.description, target) for launch in launches]
        records = (launch.record(code.address, located) for launch, code in zip(launches, self._code, strict=True))
        self._records = np.array([len(launches), pitch, *(number for record in records for number in record)], np.int64)
        self._address = memory.address(self._records)

    def run(self, slots: bytes) -> None:
        """Run the kernels on one call's memory."""
        self._team.run(self._address, slots)
