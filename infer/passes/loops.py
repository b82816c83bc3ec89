"""Lowers a loop to one step, which holds a plan for each segment of its bodies.

The segments run one at a time, so they share an arena, which is one more of the step's results.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.ir import regions
from nkern.infer.ir.builtin import FromNumber
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.local import LocalGraph, Node
from nkern.infer.ir.local_ops import LocalOp
from nkern.infer.ir.numbers import Tape
from nkern.infer.ir.recipes import Recipe
from nkern.infer.ir.steps import Description, Step
from nkern.infer.layout.cluster import Speeds
from nkern.infer.passes.lineage import Lineage
from nkern.infer.passes.pipelining import Turn
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.segments import segments
from nkern.infer.primitives.loops import Cond, Loop

# Plans the outputs of a loop's body, given the indices of the inputs that may be overwritten.
Planner = Callable[[Graph, Sequence[Value], Collection[int], Loop], Plan]


class PlannedSegment(NamedTuple):
    """A segment's plan, whose inputs and outputs are in the slots that it `reads` and `writes`.

    Attributes:
        numbers: the local numbers that are the rest of its inputs.
        local_steps: the local numbers that have to be worked out before each run.
    """

    plan: Plan
    turn: Turn
    reads: Sequence[int]
    writes: Sequence[int]
    frees: Sequence[int]
    numbers: Sequence[FromNumber]
    local_steps: Sequence[int]


@dataclass(frozen=True)
class PlannedLoop:
    """One rank's part in a loop.

    Attributes:
        bodies: the segments of each.
        recipes: how the fingerprint of each operand is made, or None where the rank holds none of it.
        sources: where the fingerprint of each result goes.
        tape: the arithmetic on the run-time numbers, the counter among them.
    """

    op: Loop
    rank: int
    bodies: Sequence[Sequence[PlannedSegment]]
    recipes: Sequence[Recipe | None]
    sources: Sequence[int]
    tape: Tape

    @property
    def plans(self) -> list[tuple[Plan, int]]:
        """Each segment's plan, and how many times it runs."""
        return [(x.plan, len(self.op.iterations(at))) for at, body in enumerate(self.bodies) for x in body]

    @property
    def result_slots(self) -> list[int]:
        """The slot of each result: the carries', and then those after the operands'."""
        operands = len(self.op.needs)
        return [*range(self.op.carries), *range(operands, operands + self.op.stacks)]

    @property
    def arenas(self) -> dict[str, int]:
        """The bytes that the segments' temporaries need on each device. The host comes last."""
        devices = sorted({"cpu", *(device for plan, _ in self.plans for device in plan.arenas)}, reverse=True)
        return {device: max((plan.arenas.get(device, 0) for plan, _ in self.plans), default=0) for device in devices}

    def order(self) -> Iterator[tuple[int, int, int]]:
        """Give the iteration, the body and the segment of each run of a plan, in order."""
        runs = (
            (iteration, body, segment)
            for body, own in enumerate(self.bodies)
            for iteration in self.op.iterations(body)
            for segment in range(len(own))
        )
        if not self.op.stages:
            return runs
        stages = len(self.op.stages)
        return iter(sorted(runs, key=lambda run: self.bodies[run[1]][run[2]].turn.of_part(run[0], stages)))

    def held_bytes(self, device: str) -> int:
        """Return the most memory that segments take outside the arena: their results, and those in flight."""
        in_flight: dict[tuple[int, int], int] = {}
        held = most = 0
        for iteration, body, at in self.order() if self.op.stages else self._first_runs():
            segment = self.bodies[body][at]
            memory = segment.plan.memory_on(device)
            most = max(most, held + memory["results"] + memory["temporaries"] - segment.plan.arenas.get(device, 0))
            for slot, view in zip(segment.writes, segment.plan.outputs, strict=True):
                if view and view.buffer.device == device and slot >= len(self.op.needs) + self.op.stacks:
                    in_flight[iteration, slot] = view.size * view.dtype.itemsize
                    held += in_flight[iteration, slot]
            held -= sum(in_flight.pop((iteration, slot), 0) for slot in segment.frees)
        return most

    def _first_runs(self) -> list[tuple[int, int, int]]:
        return [(0, body, 0) for body in range(len(self.bodies))]


@dataclass(eq=False, repr=False)
class LoopStep(Step):
    """Runs a loop. Its views are those of the loop's tensors that this rank holds, and all are row-major.

    The operands are the sequences and what is captured. The results are the loop's, with each carry's first value
    already in place, and then the arenas.
    """

    loop: PlannedLoop
    writes: int = 1
    kind = "loop"

    def nested(self) -> list[tuple[Step, int]]:
        return [(step, times) for plan, times in self.loop.plans for step in plan.steps]

    def held_bytes(self, device: str) -> int:
        return self.loop.held_bytes(device)

    def seconds(self, speeds: Speeds) -> float:
        return speeds.on("cpu").call * sum(times for plan, times in self.loop.plans if plan.steps)

    def describe(self) -> Description:
        op = self.loop.op
        if not op.is_counted:
            counts = [sum(len(x.plan.listed) for x in body) for body in self.loop.bodies]
            if isinstance(op, Cond):
                return Description(f"{self.ops[0]}: the next {counts[0]} steps, or if true the {counts[1]} after")
            return Description(f"{self.ops[0]}: the next {counts[0]} steps, repeated but counted once")
        runs = []
        for at, body in enumerate(self.loop.bodies):
            steps = sum(len(x.plan.listed) for x in body)
            runs.append(f"{len(self.loop.op.iterations(at)):,} x the next {steps}")
        note = ", whose extents vary" if op.extents else ""
        return Description(f"{self.ops[0]}: {', then '.join(runs)} steps{note}")


@dataclass(eq=False, repr=False)
class LocalLoop(LocalOp):
    """A loop. Its first `carries` results start as copies of its first operands."""

    loop: PlannedLoop
    carries: int

    is_heavy = True
    communicates = True
    is_required = True


def plan_loop(value: Value, tape: Tape, rank: int, lineage: Lineage, planner: Planner) -> PlannedLoop:
    """Plan the bodies of a loop. Every rank does, since which ranks take part in a plan decides how a fault is told."""
    op = value.op
    assert isinstance(op, Loop)
    spare_slots = itertools.count(len(op.needs) + op.stacks)
    bodies = []
    for body in value.regions:
        planned = []
        for turn, region, specs, reads, writes, frees in segments(op, body, spare_slots):
            donated = [index for index, slot in enumerate(reads) if slot < op.carries and slot in writes]
            numbers = {x: x.op for x in region.values if isinstance(x.op, FromNumber)}
            others = tuple(x for x in region.values if x not in numbers)
            fed = Region((*region.parameters, *numbers), others, region.results)
            plan = planner(*regions.as_graph(fed, [*specs, *(x.spec for x in numbers)], tape), donated, op)
            local_steps = tape.local_steps(number for x in region.values for number in x.op.numbers)
            planned.append(PlannedSegment(plan, turn, reads, writes, frees, [*numbers.values()], local_steps))
        bodies.append(planned)
    recipes = [lineage.recipe(x) for x in value.inputs]
    return PlannedLoop(op, rank, bodies, recipes, lineage.result_sources(value), tape)


def lower_loop(graph: LocalGraph, loop: PlannedLoop, operands: Sequence[Node | None]) -> list[Node | None]:
    """Add a loop, and return the node of each of its results, or None where the rank holds none of it."""
    held = {at: (spec, shard) for at, spec in enumerate(loop.op.results) if (shard := spec.shard(loop.rank))}
    types = [(shard.shape, spec.storage_dtype) for spec, shard in held.values()]
    types += [((nbytes,), dtypes.uint8) for nbytes in loop.arenas.values()]
    devices = [*(spec.placement.device for spec, _ in held.values()), *loop.arenas]
    carries = sum(at < loop.op.carries for at in held)
    nodes = graph.add_several(LocalLoop(loop, carries), [x for x in operands if x], types)
    for node, device in zip(nodes, devices, strict=True):
        node.device = device
    results = dict(zip(held, nodes, strict=False))
    return [results.get(at) for at in range(len(loop.op.results))]
