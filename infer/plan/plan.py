"""One rank's plan for a job, and the table that it prints as."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nkern.infer.job.graph import Graph, Value
from nkern.infer.plan.buffers import allocate, work_in_place
from nkern.infer.plan.lower import live_values, lower
from nkern.infer.plan.schedule import Strides, schedule
from nkern.infer.plan.steps import Collective, Kernel, Step
from nkern.infer.plan.views import View


@dataclass(frozen=True, repr=False)
class Plan:
    """What one rank will do. Making it needs no MPI and no compiler.

    Attributes:
        steps: kernels and collectives, in order.
        outputs: where each result ends up, or None if this rank holds none of it.
        arena: the bytes that the temporaries need.
        work: the elements that the job's ops touch on all ranks together, which is the same under any layout.
    """

    rank: int
    steps: tuple[Step, ...]
    outputs: tuple[View | None, ...]
    arena: int
    work: int

    @property
    def kernels(self) -> list[Kernel]:
        """The local steps. Each has a `kind`, the `ops` that it fused and a `line`."""
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def collectives(self) -> list[Collective]:
        """The steps that communicate. Each has a `kind`, the `nbytes` that this rank sends and a `line`."""
        return [step for step in self.steps if isinstance(step, Collective)]

    def __repr__(self) -> str:
        rows = [("", "step", "what", "local result", "sends", "line")]
        for number, step in enumerate(self.steps):
            if isinstance(step, Collective):
                cells = (str(step.route), "", _bytes_text(step.nbytes))
            else:
                result = step.views[-1]
                shape = tuple(n for n, stride in zip(result.shape, result.strides, strict=True) if stride)
                cells = (", ".join(step.ops), f"{shape} {result.dtype}", "")
            rows.append((str(number), step.kind, *cells, step.line))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        counts = f"{_counted(self.kernels, 'kernel')}, {_counted(self.collectives, 'collective')}"
        return "\n".join([f"Plan for rank {self.rank}: {counts}, {_bytes_text(self.arena)} of temporaries", *table])


def make_plan(
    graph: Graph, outputs: Sequence[Value], rank: int, strides: Strides | None = None, donated: Collection[int] = ()
) -> Plan:
    """Plan `outputs` for `rank`. `strides` lists the inputs that are not row-major; `donated` may be overwritten."""
    strides = strides or {}
    values = live_values(graph, outputs)
    nodes, results = lower(values, outputs, rank)
    steps, views = work_in_place(*schedule(nodes, results, strides, rank), set(donated) - set(strides))
    return Plan(rank, tuple(steps), tuple(views), allocate(steps, views), sum(map(_work, values)))


def _work(value: Value) -> int:
    return 0 if value.config.op in ("input", "box") else max(x.size for x in (value, *value.inputs))


def _counted(items: Sequence[Step], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def _bytes_text(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
