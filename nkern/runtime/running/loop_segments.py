"""A loop whose segments are bound: what its two runners, in Python and in native code, both start from."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from nkern.arrays.devices import HOST, AnyArray
from nkern.backends.buffer_map import BufferMap, Numbers
from nkern.infer.dtypes import Array
from nkern.infer.errors import Error
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import BufferKind, View, is_row_major
from nkern.infer.passes.complexes import in_parts
from nkern.infer.passes.loops import LoopStep, PlannedSegment
from nkern.infer.passes.plan import Plan
from nkern.infer.primitives.loops import Cond
from nkern.runtime import world
from nkern.runtime.running.bound_steps import Task
from nkern.runtime.running.fault_log import FaultLog
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loop_fingerprints import LoopRecipes, SegmentRecipes


class BoundPlan(Protocol):
    """What a loop needs of `Executable`, which binds loops."""

    can_fault: bool
    is_compiled: bool
    buffers: BufferMap
    tasks: list[Task]
    workspace_bytes: int

    def run(
        self,
        inputs: Sequence[AnyArray],
        numbers: Numbers,
        written: list[int],
        out: None,
        ledger: Ledger | None,
        log: FaultLog | None,
    ) -> list[AnyArray]: ...


Binder = Callable[[Plan], BoundPlan]


class Segment:
    """A segment that is ready to run. Its plan takes what it reads, then its numbers, and then the loop's arenas.

    Attributes:
        outputs: the view of what it writes to each of its slots.
        copies: the outputs that cannot go into their slots as they are.
        readers: for each number that is an input, what gives its 0-d array.
        sources: for each carry that is left in the memory of one, itself or another, the slot of that.
    """

    def __init__(self, planned: PlannedSegment, step: LoopStep, outer: Plan, bind: Binder) -> None:
        self.planned = planned
        self._step = step
        self._loop = loop = step.loop
        plan = planned.plan
        self.shapes = [kind and kind[0] for kind in plan.inputs[: len(planned.reads)]]
        arenas = {device: index for index, device in enumerate(loop.arenas, len(plan.inputs))}
        # A fault is told by the ranks of the whole run, and not only by those of this segment.
        plan = replace(
            plan, inputs=(*plan.inputs, *[None] * len(arenas)), arena_inputs=arenas, placements=outer.placements
        )
        self.plan = plan = _with_dense_outputs(plan, step)
        self.executable = bind(plan)
        self.outputs = plan.outputs[: len(planned.writes)]
        self.copies = [at for at, view in enumerate(self.outputs) if view and self._must_copy(at, view)]
        self.sources = {
            slot: planned.reads[view.buffer.index]
            for at, (slot, view) in enumerate(zip(planned.writes, self.outputs, strict=True))
            if view and slot < loop.op.carries and view.buffer.kind is BufferKind.INPUT and at not in self.copies
        }
        self.readers = []
        for op in planned.numbers:
            number = Number(loop.tape, op.number, loop.tape.examples[op.number])
            self.readers.append(number.reader(op.spec.dtype))

    def _must_copy(self, at: int, view: View) -> bool:
        """A carry needs row-major memory of its own, which may be what another carry has given up."""
        op, reads = self._loop.op, self.planned.reads
        slot = self.planned.writes[at]
        if slot in self._loop.result_slots[op.carries :]:
            return False
        buffer = view.buffer
        if not view.is_whole or buffer.kind is BufferKind.CONSTANT:
            return True
        is_input = buffer.kind is BufferKind.INPUT
        is_carry = is_input and buffer.index < len(reads) and reads[buffer.index] < op.carries
        if slot >= op.carries:
            return is_carry
        if any(other and other.buffer is buffer for other in self.outputs[:at]):
            return True
        # A pipeline's segment writes only some of the carries, so the others give up nothing.
        return is_input and (not is_carry or (bool(op.stages) and reads[buffer.index] != slot))

    @property
    def loops(self) -> list["Segments"]:
        """The loops in it, in order."""
        return [task.owner for task in self.executable.tasks if isinstance(task.owner, Segments)]

    @functools.cached_property
    def recipes(self) -> SegmentRecipes:
        return SegmentRecipes(self.planned, self.plan, self._loop.tape, [x.recipes for x in self.loops])

    def work_out(self, numbers: list[Any]) -> list[Array]:
        """Fill in its local numbers, given the counters. Return the 0-d arrays of those that are inputs."""
        try:
            self._loop.tape.work_out(self.planned.local_steps, numbers)
            return [read(None, numbers) for read in self.readers]
        except Error as error:
            error.locate(f"the {self._step.ops[0]} at {self._step.line}")
            raise


def _with_dense_outputs(plan: Plan, step: LoopStep) -> Plan:
    """Let a kernel copy each output on the host that is not row-major, so that moving one is moving bytes.

    What it copies becomes a further output, and so still gets its memory.
    """
    steps, outputs = list(plan.steps), list(plan.outputs)
    for at, view in enumerate(plan.outputs):
        if view and view.buffer.device == HOST and not is_row_major(view.shape, view.strides, view.dtype):
            outputs[at] = dense = View.fresh(view.shape, view.dtype, HOST)
            dense.buffer.kind = BufferKind.OUTPUT
            outputs.append(view)
            steps.append(in_parts(RowStep.copy(view, dense, step.ops, step.line)))
    return replace(plan, steps=tuple(steps), outputs=tuple(outputs))


class Segments:
    """The segments of each of a loop's bodies, and the slots of its step's views.

    Attributes:
        slots: that of each view but the arenas, in order.
        sequences, stacks: by slot, the row of the tensor at which this rank's shard begins.
        shapes: by slot, that of this rank's shard.
        exchanged: the carries that may end in each other's memory.
    """

    def __init__(self, step: LoopStep, outer: Plan, bind: Binder) -> None:
        self.step = step
        self.loop = loop = step.loop
        self.bodies = [[Segment(x, step, outer, bind) for x in body] for body in loop.bodies]
        self.segments = [x for body in self.bodies for x in body]
        self.can_fault = any(x.executable.can_fault for x in self.segments)
        op = loop.op
        tensors = [*enumerate(op.needs[op.carries :], op.carries), *zip(loop.result_slots, op.results, strict=True)]
        shards = {slot: shard for slot, spec in tensors if (shard := spec.shard(loop.rank))}
        self.slots = list(shards)
        sequences = range(op.carries, op.carries + op.sequences)
        self.sequences = {slot: shards[slot].offsets[0] for slot in sequences if slot in shards}
        self.stacks = {slot: shards[slot].offsets[0] for slot in loop.result_slots[op.carries :] if slot in shards}
        self.shapes = {slot: shard.shape for slot, shard in shards.items()}
        self.has_gaps = sum(stop - start for start, stop in op.ranges) < op.count
        moves = [move for x in self.segments for move in x.sources.items() if move[0] != move[1]]
        self.exchanged = {slot for move in moves for slot in move}
        # A stored job has no tape, and reads no counter.
        self.counter = op.counter if op.counter in loop.tape.varying else None

    @functools.cached_property
    def recipes(self) -> LoopRecipes:
        return LoopRecipes(self.loop, [x.recipes for x in self.segments])

    @property
    def can_be_native(self) -> bool:
        """Whether it is compiled for the host, and each iteration is one plan on one row of each sequence."""
        op = self.loop.op
        has_one_body = len(self.bodies) == 1 or isinstance(op, Cond)
        if op.stages or self.has_gaps or not has_one_body or list(self.loop.arenas) != [HOST]:
            return False
        if any(self.shapes[slot][:1] != (op.count,) or first for slot, first in (self.sequences | self.stacks).items()):
            return False
        is_on_host = all(view.buffer.device == HOST for view in self.step.views)
        is_compiled = all(x.executable.is_compiled for x in self.segments)
        # Any other step may need more of its frame than the interpreter keeps.
        if not all(task.backend or task.owner for x in self.segments for task in x.executable.tasks if task.steps):
            return False
        return is_on_host and is_compiled and (world.world_size() == 1 or self.recipes.is_foreseen)

    def pass_on_fault(self, ledger: Ledger) -> None:
        """End a loop that the data steers, after a fault. The other ranks may be at any of its collectives."""
        for plan, _ in self.loop.plans:
            for step in plan.collectives:
                ledger.pass_on(step)
