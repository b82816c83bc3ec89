"""One rank's plan for a job."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir.recipes import Recipe, Source
from nkern.infer.ir.steps import Collective, CopyStep, Kernel, Step
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.layout.cluster import Cluster, Speeds
from nkern.infer.layout.columns import wrapped
from nkern.infer.layout.drawing import bytes_text, for_terminal, time_text
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.profile import H100
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.gathers import Gather
from nkern.infer.passes.table import StepTable, counted


class Resized(NamedTuple):
    """The forms that the steps of a loop's body take, where its extents vary.

    Attributes:
        counter: the index of the run-time number that counts the iterations.
        choices: for each iteration, the position of its form.
        forms: those of each step.
    """

    counter: int
    choices: Sequence[int]
    forms: Mapping[Step, Sequence[Step]]


@dataclass(frozen=True, repr=False)
class Plan:
    """What one rank will do. Making it needs no MPI and no compiler, and it prints as a table.

    Attributes:
        steps: kernels, collectives and loops, in order.
        inputs: the shape and dtype of this rank's shard of each input that is row-major, and None for the others.
        outputs: where each result ends up, or None if this rank holds none of it.
        arenas: the bytes that the temporaries need on "cpu" and, if the job uses it, on "cuda".
        work: the elements that the job's ops touch on all ranks together, which is the same under any layout.
        placements: those that the job uses.
        profile: the speeds that it was made for: a device's, or a cluster's.
        input_specs, output_specs: the layouts of the inputs that it reads, by index, and of the results.
        sources, output_recipes: what the fingerprints of its values and its results are made from.
        gathers: the large operands that its ops have to gather, each with an `op`, a `line` and `nbytes`.
        arena_inputs: for the body of a loop, the input that it is lent as its arena on each device.
        resized: for a body whose extents vary, its steps in every iteration. `steps` are those of the middle one.
        choice: for a plan whose layouts were chosen automatically, a hash of them.

    >>> x = nk.infer.TensorSpec.create((64, 8), "float32", nk.Placement("cpu", range(4)), nk.S(0))
    >>> plan = nk.jit(lambda x: x - x.mean(axis=0)).job(x).plan(rank=3)  # needs no job of four ranks
    >>> [step.kind for step in plan.collectives]
    ['all_reduce']
    """

    rank: int
    steps: tuple[Step, ...]
    inputs: tuple[tuple[Shape, DType] | None, ...]
    outputs: tuple[View | None, ...]
    arenas: Mapping[str, int]
    work: int
    placements: frozenset[Placement]
    profile: Speeds
    input_specs: Mapping[int, TensorSpec]
    output_specs: tuple[TensorSpec, ...]
    sources: tuple[Source, ...]
    output_recipes: tuple[Recipe | None, ...]
    gathers: tuple[Gather, ...] = ()
    choice: int = 0
    arena_inputs: Mapping[str, int] = field(default_factory=dict)
    resized: Resized | None = None

    @functools.cached_property
    def listed(self) -> list[tuple[Step, int]]:
        """Each step, followed by those of its body if it is a loop, and how many times each runs."""
        return list(_listed((step, 1) for step in self.steps))

    @property
    def kernels(self) -> list[Kernel]:
        """The launches. Each has a `kind`, the `ops` that it fused and a `line`. A loop's are listed once."""
        return [step for step, _ in self.listed if isinstance(step, Kernel)]

    @property
    def collectives(self) -> list[Collective]:
        """The steps that communicate. Each has a `kind`, the `nbytes` that this rank sends and a `line`."""
        return [step for step, _ in self.listed if isinstance(step, Collective)]

    @property
    def copies(self) -> list[CopyStep]:
        """The steps of the kinds "to_device" and "to_host"."""
        return [step for step, _ in self.listed if isinstance(step, CopyStep)]

    @property
    def traffic(self) -> int:
        """The bytes that this rank sends to others."""
        return sum(step.nbytes * times for step, times in self.listed if isinstance(step, Collective))

    @property
    def arena(self) -> int:
        """The bytes that the temporaries need."""
        return sum(self.arenas.values())

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        """The bytes of this rank's "inputs", of the "results" that need memory of their own, and of "temporaries"."""
        return self.memory_on(*self.arenas)

    def memory_on(self, *devices: str) -> dict[str, int]:
        """Return the part of `memory` that is on "cpu", or on "cuda"."""
        views = [view for step in self.steps for view in step.views]
        buffers = {view.buffer for view in (*views, *self.outputs) if view and view.buffer.device in devices}
        inputs = sum(x.nbytes for x in buffers if x.kind is BufferKind.INPUT)
        results = sum(x.nbytes for x in buffers if x.kind is BufferKind.OUTPUT)
        held = max((sum(map(step.held_bytes, devices)) for step in self.steps), default=0)
        return {"inputs": inputs, "results": results, "temporaries": held + sum(self.arenas.get(x, 0) for x in devices)}

    @property
    def peak_memory(self) -> int:
        """The most bytes that this rank's tensors take while it runs."""
        return sum(self.memory.values())

    @functools.cached_property
    def step_seconds(self) -> tuple[float, ...]:
        """The predicted time of each step. A loop's includes its body's."""
        return tuple(sum(self._seconds(_listed([(step, 1)]))) for step in self.steps)

    def _seconds(self, listed: Iterable[tuple[Step, int]]) -> list[float]:
        return [step.seconds(self.profile) * times for step, times in listed]

    @property
    def seconds(self) -> float:
        """The predicted time of a call, if no rank waits for another and nothing overlaps."""
        tensors = len({x.buffer for step in self.steps for x in step.views if x.buffer.kind is BufferKind.INPUT})
        host = self.profile.on("cpu")
        return host.call + (tensors + len(self.outputs)) * host.argument + sum(self.step_seconds)

    def summary(self) -> str:
        """Return what printing it would, without the table of steps."""
        return self._text([])

    def table(self) -> str:
        """Return what printing it would, but with every step of a long plan."""
        return self._text(self._table.lines(is_whole=True))

    def __repr__(self) -> str:
        return self._text(self._table.lines(is_whole=False))

    def _repr_html_(self) -> str:
        from nkern.infer.passes import chart

        return chart.html(self._heading(), self._table, self._totals())

    @property
    def _table(self) -> StepTable:
        return StepTable([step for step, _ in self.listed], self._seconds(self.listed))

    def _text(self, steps: Sequence[str]) -> str:
        totals = wrapped("\n".join(self._totals()), indent="  ")
        return for_terminal("\n".join([self._heading(), *steps, *totals]))

    def _heading(self) -> str:
        counts = f"{counted(len(self.kernels), 'kernel')}, {counted(len(self.collectives), 'collective')}"
        return f"Plan for rank {self.rank}: {counts}"

    def _gpu_text(self) -> str:
        if self.profile.on("cuda") == H100:
            return "an H100, by its data sheet"
        return "the described GPU" if isinstance(self.profile, Cluster) else "the GPU, as calibrated"

    def _totals(self) -> list[str]:
        memory = ", ".join(f"{bytes_text(nbytes)} of {name}" for name, nbytes in self.memory.items())
        cores = counted(self.profile.on("cpu").cores, "core")
        if "cuda" in self.arenas:
            memory += f"; {bytes_text(sum(self.memory_on('cuda').values()))} on the GPU"
            cores += f" and {self._gpu_text()}"
        lines = [f"Peak memory on this rank: {bytes_text(self.peak_memory)}\n  ({memory})"]
        if self.collectives:
            sending = time_text(self._table.sending)
            lines.append(f"Sent by this rank: {bytes_text(self.traffic)}, in a predicted {sending}")
        lines.append(f"Predicted time on {cores}: {time_text(self.seconds)}")
        if isinstance(self.profile, Cluster):
            width = self.profile.ranks_per_machine
            machines = counted(len({rank // width for x in self.placements for rank in x.ranks}), "machine")
            lines.append(f"This is a prediction for {machines} of {width} ranks as described, not a measurement.")
        return lines


def _listed(steps: Iterable[tuple[Step, int]]) -> Iterator[tuple[Step, int]]:
    for step, times in steps:
        yield step, times
        if inner := step.nested():
            yield from _listed((x, times * own) for x, own in inner)
