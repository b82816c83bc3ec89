"""Makes a program of a finished trace: finds its outputs and its effects, and has it planned."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence

from nkern.arrays.devices import ARRAY_TYPES
from nkern.infer.errors import TracingError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.numbers import Number, counted
from nkern.infer.ir.regions import live_values
from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import WHOLE_UP_TO, TensorSpec
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.planner import make_plan
from nkern.infer.passes.schedule import Strides
from nkern.runtime import profiles, world
from nkern.runtime.running.bindings import Effects, Inputs, sources_of
from nkern.runtime.running.executable import Caller
from nkern.runtime.running.program import Program
from nkern.runtime.running.results import Attachment, Place, Results
from nkern.runtime.tensor_data import Tensor, View
from nkern.runtime.tracing import Trace

# Takes the graph, the outputs, the rank, the inputs' strides, and the indices of those that may be overwritten.
Planner = Callable[[Graph, Sequence[Value], int, Strides, Collection[int]], Plan]


def plain_planner(fuse: str = "parallel", cluster: Cluster | None = None) -> Planner:
    """Return what plans a graph in the layouts that it was traced with."""
    return functools.partial(make_plan, profile=cluster or profiles.device_profile(), fuse=fuse)


def jit_program(
    trace: Trace,
    returned: Sequence[object],
    donated: Sequence[int],
    planner: Planner,
    wants_code: bool,
    name: str = "jit",
) -> Program:
    """Return the program of a `jit` function, whose calls pass all of the trace's leaves."""
    plan, inputs, effects, results = _planned(trace, returned, donated, planner)
    return Program(plan, inputs, effects, results, Caller(name, wants_code), trace.is_local)


def eager_program(name: str, trace: Trace, operands: int, returned: Sequence[object], may_share: bool) -> Program:
    """Return the program of an eager call, whose operands are the first of the trace's leaves.

    Unless its results `may_share` the memory of those, only the ones that are views do.
    """
    plan, inputs, effects, results = _planned(trace, returned, (), plain_planner())
    inputs.captured = trace.leaves[operands:]
    if may_share:
        # A scalar would keep the tensor that it was taken from alive, and from being changed in place.
        results.borrowing = {*results.borrowing, *(at for at, spec in enumerate(plan.output_specs) if spec.shape)}
    return Program(plan, inputs, effects, results, Caller(name, trace.is_local, is_eager=True), trace.is_local)


def _planned(
    trace: Trace, returned: Sequence[object], donated: Sequence[int], planner: Planner
) -> tuple[Plan, Inputs, Effects, Results]:
    outputs = _Outputs(trace)
    results = outputs.add_results(returned, donated)
    effects = outputs.add_effects(donated)
    _refuse_local_numbers(trace.graph, outputs.values)
    leaves = trace.leaves
    inputs = Inputs(
        sources_of(trace.graph),
        trace.graph.tape,
        count=len(leaves),
        arrays={at for at, x in enumerate(leaves) if isinstance(x, ARRAY_TYPES)},
        strides=trace.strides,
        fingerprints=trace.fingerprints,
        scalars={at: leaves[at]._is_scalar for at in trace.kinds if isinstance(leaves[at], Tensor)},
        work_arrays=trace.work_arrays,
        overlap_as_traced=trace.writes.close(leaves),
    )
    rank = 0 if trace.is_local else world.rank()
    plan = planner(trace.graph, outputs.values, rank, trace.strides, effects.overwritable(inputs))
    return plan, inputs, effects, results


def _refuse_local_numbers(graph: Graph, outputs: Sequence[Value]) -> None:
    local = graph.tape.local
    for value in live_values(graph.values, outputs) if local else ():
        if not local.isdisjoint(value.op.numbers):
            cause = f"{value.label} at {value.line} belongs to a loop or a branch, and its result is used outside."
            raise TracingError(cause, "Return it from the function that makes it.")


class _Outputs:
    """Collects the values that a plan has to give: the results, what their views need, and then the effects."""

    def __init__(self, trace: Trace) -> None:
        self.values: list[Value] = []
        self._trace = trace
        self._places: dict[int, Place] = {}
        self._attachments: list[Attachment] = []
        self._forms: dict[int, View] = {}

    def _add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _add_tensor(self, x: Tensor) -> int:
        """A scalar reaches Python reduced, so that one rank alone may read it.

        So does a small part of an array that was split without being asked, for the program expects no layouts.
        """
        value = self._trace.value(x)
        if value.spec.is_automatic and value.size <= WHOLE_UP_TO:
            value.graph.begin(value.label, value.line)
            value = value.graph.box(value, value.spec.moved(sbp=B))
        elif x._is_scalar and value.spec.pending:
            value.graph.begin(value.label, value.line)
            value = value.graph.box(value, value.spec.resolved())
        return self._add(value)

    def add_results(self, returned: Sequence[object], donated: Collection[int]) -> Results:
        """Add an output for each tensor that the function returned."""
        trace = self._trace
        tensors = [trace.stand_in(x) for x in returned if isinstance(x, Tensor)]
        for x in returned:
            if isinstance(x, Number):
                trace.graph.check_number(x)
                if x.index in x.tape.varying:
                    counted()
        places = [Place(False, self._add_tensor(x)) for x in tensors]
        if not trace.is_local:
            places = self._shared_places(tensors, donated)
        stand_for_others = {at for at, place in enumerate(places) if place != Place(False, at)}
        borrowing = stand_for_others | {attachment.output for attachment in self._attachments}
        are_outputs = len(returned) == len(tensors) == len(self.values) and not borrowing
        remaining = iter(places)
        described = [next(remaining) if isinstance(x, Tensor) else x for x in returned]
        return Results(described, len(returned), are_outputs, self._attachments, self._forms, borrowing)

    def _shared_places(self, tensors: Sequence[Tensor], donated: Collection[int]) -> list[Place]:
        """Return where each result is found, which may be an argument or an earlier result, and note the views."""
        trace = self._trace
        for at, (leaf, x) in enumerate(zip(trace.leaves, trace.stand_ins, strict=True)):
            if isinstance(leaf, Tensor) and at not in donated:
                self._places[id(x)] = Place(True, at)
        places = [self._places.setdefault(id(x), Place(False, at)) for at, x in enumerate(tensors)]
        new = [(at, x) for at, x in enumerate(tensors) if places[at] == Place(False, at)]
        siblings: dict[int, list[Tensor]] = {}
        for _, x in new:
            siblings.setdefault(id(x._base), []).append(x)
        for at, x in new:
            base, chain = x._base, x._chain
            # A view that no other tensor shares elements with needs no base.
            if base is not x and (id(base) in self._places or _any_overlap(siblings[id(base)])):
                indices = tuple(map(self._place, x._indices))
                self._attachments.append(Attachment(at, self._place(base), chain.steps, indices, chain.is_writable))
            else:
                self._note_form(at, x)
        return places

    def _note_form(self, output: int, x: Tensor) -> None:
        if x._view is not None and (x._chain.form or not x.ndim):
            self._forms[output] = View(None, x._chain.as_base())

    def _place(self, x: Tensor) -> Place:
        x = self._trace.stand_in(x)
        if id(x) not in self._places:
            output = self._add_tensor(x)
            self._places[id(x)] = Place(False, output)
            self._note_form(output, x)
        return self._places[id(x)]

    def add_effects(self, donated: Collection[int]) -> Effects:
        """Add an output for each argument that was assigned into, and for each whose reduced copy is worth keeping."""
        trace = self._trace
        # Each has yet to see what was written to those that overlap it.
        for at in trace.writes.first_write:
            trace.value(trace.stand_ins[at])
        assigned: list[tuple[int, int]] = []
        pending: dict[Value, int] = {}
        for at, (x, initial) in enumerate(zip(trace.stand_ins, trace.initial, strict=True)):
            value = x._value if isinstance(x, Tensor) else None
            if value is None:
                continue
            if value is not initial:
                assigned.append((at, self._add(value)))
            elif isinstance(value.op, Input) and value.resolved and value.reduced is None and at not in donated:
                pending[value] = at
        reduced = [(pending[x], self._add(x.graph.box(x, spec))) for x, spec in self._reduced_anyway(pending)]
        spent = [at for at in donated if isinstance(trace.leaves[at], Tensor | TensorSpec)]
        return Effects(assigned, reduced, spent)

    def _reduced_anyway(self, pending: Collection[Value]) -> list[tuple[Value, TensorSpec]]:
        """Return those of some pending inputs that an op needs reduced, each with that layout."""
        live = live_values(self._trace.graph.values, self.values) if pending else []
        needed = {pair for value in live for pair in zip(value.inputs, value.signature.inputs, strict=True)}
        return [(x, x.resolved) for x in pending if x.resolved and (x, x.resolved) in needed]


def _any_overlap(tensors: Sequence[Tensor]) -> bool:
    return any(itertools.starmap(Tensor._overlaps, itertools.combinations(tensors, 2)))
