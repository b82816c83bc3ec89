"""The back end that runs kernels on the CPU as machine code. Only what needs llvmlite imports it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, cast

from nkern.arrays.devices import HOST
from nkern.backends.buffer_map import BufferMap
from nkern.backends.cpu.argument_table import ArgumentTable
from nkern.backends.interface import Action, Backend, BoundStep, Settings
from nkern.infer import dtypes
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.ir.steps import Kernel, MatmulStep, RoutineStep, Step
from nkern.infer.ir.views import Buffer


class CpuBackend(Backend):
    """Runs each batch of consecutive kernels in one native call, on a pool of threads."""

    name = "compiled"
    device = HOST
    forms: ClassVar = {"llvm": ";", "assembly": "#"}

    def __init__(self, buffers: BufferMap, settings: Settings) -> None:
        super().__init__(buffers, settings)
        self._table = ArgumentTable(buffers)
        self._is_used = False

    @staticmethod
    def takes(step: Step) -> bool:
        """Multiplications of integer matrices, and the routines but real scans and most FFTs, are left to NumPy."""
        if not isinstance(step, Kernel) or step.device != HOST:
            return False
        if isinstance(step, RoutineStep) and step.call.routine == SpecialRoutine.FFT and not step.call.function:
            from nkern.backends.cpu import fourier_fitting

            return fourier_fitting.takes(step)
        if isinstance(step, RoutineStep):
            return step.call.routine == SpecialRoutine.SCAN and not dtypes.is_complex(step.views[0].dtype)
        return all(
            not isinstance(kernel, MatmulStep) or dtypes.is_float(kernel.views[0].dtype) for kernel in step.members
        )

    @staticmethod
    def can_batch(step: Step) -> bool:
        return True

    def bind(self, steps: Sequence[Step]) -> BoundStep:
        from nkern.backends.cpu.kernel_batch import KernelBatch

        batch = KernelBatch(cast(Sequence[Kernel], steps), self._table, self.settings)
        self.scratch = max(self.scratch, batch.scratch)
        self._is_used = True
        return batch

    def prologue(self) -> Action | None:
        return self._table.filler() if self._is_used else None

    @classmethod
    def source(cls, kernel: Kernel, form: str, buffer_names: Mapping[Buffer, str]) -> Iterator[str]:
        if not cls.takes(kernel):
            return
        from nkern.backends.cpu.compiler import assembly
        from nkern.backends.cpu.kernel_batch import prepare
        from nkern.backends.cpu.target import host_target

        target = host_target()
        launches = prepare(kernel, target, 1)
        for description in dict.fromkeys(each for launch in launches for each in launch.descriptions):
            module = description.emit(target)
            yield str(module) if form == "llvm" else assembly(module, target)
