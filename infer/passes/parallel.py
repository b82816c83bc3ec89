"""Lets independent kernels share a launch, where the cost model predicts a gain.

A kernel that is brief, or that cannot use every core, moves up to the first recent launch that comes after all it
depends on. Collectives, checks and other kernels stay where they are, and nothing moves past them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.infer.ir.launch_cost import Demand, alone, estimate
from nkern.infer.ir.steps import Kernel, ParallelStep, RoutineStep, RowStep, Step
from nkern.infer.ir.views import Buffer, BufferKind, View
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.profile import DeviceProfile

# Beyond this many seconds, a kernel that uses every core has nothing to gain.
_BRIEF = 1e-4
# Moving up makes temporaries live longer. So a kernel passes only so many launches, each with so many bytes of them.
_REACH = 8
_TEMPORARIES = 2**22


def share_launches(steps: Sequence[Step], speeds: Speeds) -> list[Step]:
    """Return the steps, with some of the kernels joined in `ParallelStep`s."""
    if len(steps) < 2:
        return list(steps)
    done: list[Step] = []
    run = None
    for step in steps:
        device = step.device
        demand = _demand_if_movable(step, speeds.on(device)) if isinstance(step, Kernel) else None
        if run and (demand is None or device != run.device):
            done += run.steps(speeds.on(run.device))
            run = None
        if demand and isinstance(step, Kernel):
            run = run or _Run(device)
            run.add(step, demand)
        else:
            done.append(step)
    if run:
        done += run.steps(speeds.on(run.device))
    return done


def _demand_if_movable(kernel: Kernel, profile: DeviceProfile) -> Demand | None:
    if isinstance(kernel, RoutineStep) or BufferKind.FAULT in [view.buffer.kind for view in kernel.views]:
        return None
    if not isinstance(kernel, RowStep) and kernel.device == "cuda":
        return None
    demand = kernel.demand(profile)
    return demand if demand.blocks < profile.cores or alone(demand, profile) < _BRIEF else None


@dataclass
class _Launch:
    kernels: list[Kernel] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)
    temporaries: int = 0


class _Writes(NamedTuple):
    """The launches that write a buffer. Pieces that are written in turn, each beyond the last, are independent."""

    last: int = -1
    # The last launch before the present series of pieces, and the byte that the series has come to.
    before_pieces: int = -1
    end: int = 0

    def before(self, view: View) -> int:
        """Return the last of them that a write to `view` must follow."""
        return self.before_pieces if self.last < 0 or view.bounds[0] >= self.end else self.last


_UNWRITTEN = _Writes()


class _Run:
    """The launches of consecutive kernels that may all move, with the last launch that touches each buffer."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._launches: list[_Launch] = []
        self._reads: dict[Buffer, int] = {}
        self._writes: dict[Buffer, _Writes] = {}

    def add(self, kernel: Kernel, demand: Demand) -> None:
        """Put a kernel in the first launch that can take it."""
        operands = kernel.operands
        results = kernel.results
        fresh = [view for view in results if view.buffer.kind is BufferKind.TEMPORARY]
        temporaries = sum([view.size * view.dtype.itemsize for view in fresh])
        temporaries = min(temporaries, sum([view.buffer.nbytes for view in results]))
        needed = [self._writes.get(view.buffer, _UNWRITTEN).last for view in operands]
        for view in results:
            needed += [self._reads.get(view.buffer, -1), self._writes.get(view.buffer, _UNWRITTEN).before(view)]
        at = max(max(needed) + 1, len(self._launches) - _REACH)
        while at < len(self._launches) and self._launches[at].temporaries + temporaries > _TEMPORARIES:
            at += 1
        if at == len(self._launches):
            self._launches.append(_Launch())
        launch = self._launches[at]
        launch.kernels.append(kernel)
        launch.demands.append(demand)
        launch.temporaries += temporaries
        for view in operands:
            self._reads[view.buffer] = max(self._reads.get(view.buffer, -1), at)
        for view in results:
            writes = self._writes.get(view.buffer, _UNWRITTEN)
            self._writes[view.buffer] = _Writes(max(writes.last, at), writes.before(view), view.bounds[1])

    def steps(self, profile: DeviceProfile) -> list[Kernel]:
        """Return one step for each launch that gains by being shared, and the kernels of the others."""
        steps: list[Kernel] = []
        for launch in self._launches:
            kernels = tuple(launch.kernels)
            shared = estimate(launch.demands, profile) if len(kernels) > 1 else None
            if shared and shared.gain:
                views = tuple(view for kernel in kernels for view in kernel.views)
                ops = tuple(dict.fromkeys(op for kernel in kernels for op in kernel.ops))
                steps.append(ParallelStep(views, ops, kernels[0].line, kernels, shared))
            else:
                steps += kernels
        return steps
