"""Lets independent kernels share a launch, where the cost model predicts a gain.

A kernel that is brief, or that cannot use every core, moves up to the first recent launch that comes after all it
depends on. Collectives, checks and other kernels stay where they are, and nothing moves past them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nkern.infer.ir.views import Buffer, View, extent_in_bytes
from nkern.infer.layout.cluster import Speeds
from nkern.infer.passes import cost
from nkern.infer.passes.steps import Kernel, Parallel, Step

# Beyond this many seconds, a kernel that uses every core has nothing to gain.
_BRIEF = 1e-4
# Moving up makes temporaries live longer. So a kernel passes only so many launches, each with so many bytes of them.
_REACH, _TEMPORARIES = 8, 2**22


@dataclass
class _Launch:
    kernels: list[Kernel] = field(default_factory=list)
    demands: list[cost.Demand] = field(default_factory=list)
    temporaries: int = 0


class _Hazards:
    """The last launch that touches each buffer."""

    def __init__(self) -> None:
        self._read: dict[Buffer, int] = {}
        # Pieces that are written one after another, each beyond the last, are independent. So beside the last
        # launch to write, this keeps the last before the present run of pieces, and where that run has come to.
        self._written: dict[Buffer, tuple[int, int, int]] = {}

    def after(self, kernel: Kernel) -> int:
        """Return the last launch that a kernel must follow."""
        found = [self._written.get(view.buffer, (-1,))[0] for view in kernel.views[: -kernel.writes]]
        found += [max(self._read.get(view.buffer, -1), self._before(view)) for view in kernel.results]
        return max(found)

    def _before(self, view: View) -> int:
        last, earlier, end = self._written.get(view.buffer, (-1, -1, 0))
        return earlier if _extent(view)[0] >= end else last

    def note(self, kernel: Kernel, launch: int) -> None:
        """Record that a kernel is in a launch."""
        for view in kernel.views[: -kernel.writes]:
            self._read[view.buffer] = max(self._read.get(view.buffer, -1), launch)
        for view in kernel.results:
            last = self._written.get(view.buffer, (-1,))[0]
            self._written[view.buffer] = (max(last, launch), self._before(view), _extent(view)[1])


def _extent(view: View) -> tuple[int, int]:
    return (
        (0, view.buffer.nbytes) if view.shifts else extent_in_bytes(view.offset, view.shape, view.strides, view.dtype)
    )


def share_launches(steps: Sequence[Step], profile: Speeds) -> list[Step]:
    """Return the steps, with some of the kernels joined in `Parallel` ones."""
    if len(steps) < 2:
        return list(steps)
    done: list[Step] = []
    launches: list[_Launch] = []
    hazards = _Hazards()
    for step in steps:
        demand = _movable(step, profile)
        if launches and (demand is None or step.device != launches[0].kernels[0].device):
            done += [x for launch in launches for x in _joined(launch, profile)]
            launches, hazards = [], _Hazards()
        if demand is None or not isinstance(step, Kernel):
            done.append(step)
            continue
        nbytes = sum(view.size * view.dtype.itemsize for view in step.results if view.buffer.kind == "temporary")
        nbytes = min(nbytes, sum(view.buffer.nbytes for view in step.results))
        reachable = range(max(hazards.after(step) + 1, len(launches) - _REACH), len(launches))
        at = next((at for at in reachable if launches[at].temporaries + nbytes <= _TEMPORARIES), len(launches))
        if at == len(launches):
            launches.append(_Launch())
        launches[at].kernels.append(step)
        launches[at].demands.append(demand)
        launches[at].temporaries += nbytes
        hazards.note(step, at)
    return [*done, *(x for launch in launches for x in _joined(launch, profile))]


def _movable(step: Step, profile: Speeds) -> cost.Demand | None:
    if not isinstance(step, Kernel) or any(view.buffer.kind == "fault" for view in step.views):
        return None
    if step.kind == "call" or (step.device == "cuda" and step.kind != "rows"):
        return None
    demand = cost.demand(step, device := profile.on(step.device))
    return demand if demand.blocks < device.cores or cost.alone(demand, device) < _BRIEF else None


def _joined(launch: _Launch, profile: Speeds) -> Sequence[Kernel]:
    kernels = tuple(launch.kernels)
    if len(kernels) == 1 or not (estimate := cost.estimate(launch.demands, profile.on(kernels[0].device))).gain:
        return kernels
    views = tuple(view for kernel in kernels for view in kernel.views)
    ops = tuple(dict.fromkeys(op for kernel in kernels for op in kernel.ops))
    return [Parallel("parallel", views, ops, kernels[0].line, kernels=kernels, estimate=estimate)]
