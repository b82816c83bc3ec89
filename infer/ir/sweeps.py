"""The steps of a stencil loop that makes several iterations in each sweep over its arrays.

Along each blocked axis of the grid, every element of a kernel has a position. A sweep runs each kernel on the positions
in one tile before it moves to the next tile. A later kernel lags behind an earlier one, so that what it reads is ready,
and what it overwrites is no longer needed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nkern.infer.ir.launch_cost import LEAST_WORK, Demand, program_seconds
from nkern.infer.ir.local_ops import LocalOp
from nkern.infer.ir.steps import Description, Kernel, RowStep, Step
from nkern.infer.ir.views import Buffer, View
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.spec import Region


class Span(NamedTuple):
    """How one axis of a kernel lies along a blocked axis: `width` elements at every `scale`-th position from `corner`.

    An axis that is never cut has no `axis`, and its extent as its width.
    """

    axis: int | None
    corner: int
    scale: int
    width: int

    def elements(self, bounds: Region) -> tuple[int, int]:
        """Return the bounds of the elements whose positions are within some bounds."""
        if self.axis is None:
            return 0, self.width
        start, stop = (-((self.corner - bound) // self.scale) for bound in bounds[self.axis])
        return start * self.width, stop * self.width


class SweptKernel(NamedTuple):
    """A kernel of a loop's body, over the whole grid. Only the part that a `Visit` names lies in this rank's memory.

    Attributes:
        number: its position in the body. Several may share one, for arrays that swap or for a periodic axis.
        spans: one for each axis of its views.
        advances: the bytes by which each view moves from one iteration to the next.
    """

    kernel: RowStep
    number: int
    spans: tuple[Span, ...]
    advances: tuple[int, ...]


class Lag(NamedTuple):
    """Along one axis, how far a kernel's work stays back from the edge of what a sweep starts from.

    Attributes:
        lower, upper: at the two ends of a range that is computed on its own.
        skew: at the upper end of a tile. It keeps the tile's vectors aligned, so it can exceed `upper`.
    """

    lower: int
    upper: int
    skew: int


class Visit(NamedTuple):
    """One run of a kernel in a sweep, on the positions within `bounds`."""

    kernel: int
    iteration: int
    bounds: Region


@dataclass(eq=False, repr=False)
class SweepStep(Kernel):
    """Makes its `visits`, which are those of several iterations, tile by tile. It has a view of each buffer.

    Attributes:
        lags: by iteration, kernel of the body and axis. They serve a sweep that starts at any iteration.
        position_bytes: the memory that its arrays take for each position.
        granules: the positions in a cache line along each axis. Only the contiguous axis has more than one.
    """

    kernels: tuple[SweptKernel, ...]
    visits: tuple[Visit, ...]
    lags: Sequence[Sequence[tuple[Lag, ...]]]
    position_bytes: int
    granules: tuple[int, ...]
    writes: int = 1
    kind = "sweep"

    @property
    def iterations(self) -> int:
        return len(self.lags)

    def shortened(self, iterations: int) -> "SweepStep":
        """Return the sweep that makes only its first iterations."""
        visits = tuple(visit for visit in self.visits if visit.iteration < iterations)
        return replace(self, visits=visits, lags=self.lags[:iterations])

    def untiled(self) -> list[RowStep]:
        """Return kernels that do the same work, each in a pass of its own."""
        steps = []
        for visit in self.visits:
            kernel, _, spans, advances = self.kernels[visit.kernel]
            elements = [span.elements(visit.bounds) for span in spans]
            starts = [start for start, _ in elements]
            shape = tuple(stop - start for start, stop in elements)
            views = []
            for view, advance in zip(kernel.views, advances, strict=True):
                moved = replace(view, offset=view.offset + visit.iteration * advance)
                views.append(moved.window(starts, shape, [1] * len(shape)))
            if 0 not in shape:
                steps.append(replace(kernel, views=tuple(views), shape=None))
        return steps

    def demand(self, profile: DeviceProfile) -> Demand:
        kernels = self.untiled()
        seconds = sum(program_seconds(kernel.program, kernel.views, profile) for kernel in kernels)
        work = sum(kernel.views[-1].size for kernel in kernels)
        return Demand.of(seconds, self.views, work, math.ceil(work / LEAST_WORK / self.iterations))

    def describe(self) -> Description:
        last = self.views[-1]
        return Description(f"{self.iterations} x {', '.join(self.ops)}", f"{last.shape} {last.dtype}")


@dataclass(frozen=True)
class StencilSchedule:
    """One rank's part in a stencil loop. The buffers of its steps are inputs, each in one of the `slots`.

    Attributes:
        count: the iterations, or None if the loop's last two operands are the bounds of a range.
        reverse: whether the rows of its sequences are read from the last. The sweep's one run-time number is a row.
        slots: which of the loop's views each slot starts with.
        successors: for each slot, the one whose array it has after an iteration.
        carries: the slots of each carry's working array and of its result. They may start with the same array.
        start: what fills the working arrays.
        exchange: what fills their halos, before each sweep.
        finish: what copies them to the results.
    """

    count: int | None
    reverse: bool
    slots: tuple[int, ...]
    successors: tuple[int, ...]
    carries: tuple[tuple[int, int], ...]
    start: tuple[Step, ...]
    exchange: tuple[Step, ...]
    sweep: SweepStep
    finish: tuple[Step, ...]

    @property
    def is_in_place(self) -> bool:
        """Whether it works in its results, which have to start as copies of the carries."""
        return all(self.slots[working] == self.slots[result] for working, result in self.carries)


@dataclass(eq=False, repr=False)
class LocalStencilLoop(LocalOp):
    """A stencil loop. Its first `carries` results start as copies of its first operands."""

    schedule: StencilSchedule
    carries: int

    is_heavy = True
    communicates = True
    is_required = True


@dataclass(eq=False, repr=False)
class StencilLoopStep(Step):
    """Runs a stencil loop. Its views are row-major: its operands, its results, and the arrays that it works in."""

    schedule: StencilSchedule
    writes: int = 1
    kind = "loop"

    def overwritable(self, result: View) -> list[Buffer]:
        """A result that is not worked in is written last of all."""
        schedule = self.schedule
        results = [self.views[schedule.slots[slot]] for _, slot in schedule.carries]
        if schedule.is_in_place or result not in results:
            return []
        return [x.buffer for x in self.operands if x.is_whole and x.buffer.nbytes == result.buffer.nbytes]

    def nested(self) -> Sequence[tuple[Step, int]]:
        """A loop whose count is not yet known is shown with one sweep."""
        schedule = self.schedule
        sweep = schedule.sweep
        whole, left = divmod(schedule.count or sweep.iterations, sweep.iterations)
        steps: list[tuple[Step, int]] = [(step, 1) for step in schedule.start]
        steps += [(step, whole + bool(left)) for step in schedule.exchange]
        steps.append((sweep, whole))
        if left:
            steps.append((sweep.shortened(left), 1))
        if not schedule.is_in_place:
            steps += [(step, 1) for step in schedule.finish]
        return steps

    def seconds(self, speeds: Speeds) -> float:
        return speeds.on("cpu").call

    def describe(self) -> Description:
        schedule = self.schedule
        count = "its" if schedule.count is None else f"{schedule.count:,}"
        depth = schedule.sweep.iterations
        return Description(f"{self.ops[0]}: {count} iterations, {depth} in each sweep")
