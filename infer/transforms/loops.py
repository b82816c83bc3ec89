"""Makes loops and choices of bodies that have been traced, and gives their gradients.

A scan also stacks the carries that each iteration starts from, which planning drops unless a gradient reads them. The
gradient is a scan in the other direction, whose body computes one step again from those and then goes back through it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir import regions
from nkern.infer.ir.builtin import Box, FromNumber, Input
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.numbers import Number, note_refused
from nkern.infer.ir.phases import united
from nkern.infer.ir.scalar import cast
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import LARGE, same_layout
from nkern.infer.primitives import batches, loops
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.loops import Loop, Parameter
from nkern.infer.primitives.movement import Update, accumulated
from nkern.infer.transforms.backward import Parents, ancestry

# Takes the results' gradients, the targets and each value's parents, and returns the targets' gradients.
Differentiate = Callable[[Mapping[Value, Value], Sequence[Value], Parents[Value]], Sequence[Value | None]]


class Carry(NamedTuple):
    """What a scan hands from step to step: its first value, and what the body takes and gives."""

    initial: Value
    parameter: Value
    next: Value


class Scanned(NamedTuple):
    """A tensor that is scanned along its first axis, the layout in which it is, and what the body takes of it."""

    whole: Value
    layout: TensorSpec
    parameter: Value


def scanned(x: Value) -> Scanned:
    """Add the parameter for the rows of `x`. Every rank needs its share of each, so no split can stay on that axis."""
    spec = x.resolved or x.spec
    if spec.splitters(0):
        others = [axis for axis in range(1, x.ndim) if x.shape[axis] >= x.placement.size]
        entry = S(max(others, key=x.shape.__getitem__)) if others and x.nbytes >= LARGE else B
        spec = spec.moved(sbp=[entry if old.axis == 0 else old for old in spec.sbp])
    return Scanned(x, spec, x.graph.add(Parameter(loops.element_spec(spec))))


def add_scan(
    graph: Graph,
    length: int,
    reverse: bool,
    carries: Sequence[Carry],
    sequences: Sequence[Scanned],
    outputs: Sequence[Value],
    counter: int | None = None,
) -> tuple[list[Value], list[Value]]:
    """Return the last carries and the stacked outputs. `counter` is the index of the number that counts the steps."""
    parameters = [*(x.parameter for x in carries), *(x.parameter for x in sequences)]
    stacked = [*outputs, *(x.parameter for x in carries)]
    results = [*(graph.box(x.next, x.parameter.spec) for x in carries), *stacked]
    loop = loops.add_loop(
        graph,
        [loop_body(parameters, results, may_skip=not length)],
        length,
        [x.initial for x in carries],
        [(x.whole, x.layout) for x in sequences],
        [loops.stack_spec(x.spec, length) for x in stacked],
        ranges=[(0, length)],
        reverse=reverse,
        counter=counter,
    )
    found = [loops.result(loop, index) for index in range(len(carries) + len(outputs))]
    return found[: len(carries)], found[len(carries) :]


def loop_body(parameters: Sequence[Value], results: Sequence[Value], may_skip: bool) -> Region:
    """Return the region that leads from some parameters to some results.

    What is the same at every step is left outside, unless it is free, or has a gradient of its own. If the loop
    `may_skip` its body altogether, what could fail stays inside too.
    """
    first = min((x.number for x in parameters), default=sys.maxsize)
    traced, _ = ancestry(results, first, regions.operands_and_saved)
    sources = [*parameters, *(x for x in traced if x.derivative or _reads_local_number(x))]
    if may_skip:
        sources += filter(_can_fail, traced)
    varying = regions.dependents(traced, sources, regions.operands_and_saved)
    # One micro-batch's values cannot leave their loop, so they stay with any of its exits that varies.
    micro_batches = {parts for x in varying for parts in batches.parts_left(x)}
    for parts in micro_batches:
        varying |= batches.varying(traced, parts)
    inside, captured = regions.enclosed(
        set(parameters), results, lambda x: x in varying or regions.is_free(x), regions.operands_and_saved
    )
    values = sorted(inside, key=lambda x: x.number)
    return Region((*parameters, *captured), tuple(values), tuple(results))


def _reads_local_number(value: Value) -> bool:
    local = value.graph.tape.local
    return bool(local) and not local.isdisjoint(regions.numbers_read(value))


def _can_fail(value: Value) -> bool:
    op = value.op
    return bool(value.regions) or not op.is_fusible or (isinstance(op, Map) and bool(op.fault))


def scan_gradients(
    loop: Value, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value], pull: Differentiate
) -> list[Value | None]:
    """Return the gradient of each operand of a scan, given those of some of its results."""
    op, graph, (body,) = loop.op, loop.graph, loop.regions
    assert isinstance(op, Loop)
    inside = set(body.values)

    def parents_inside(value: Value) -> Sequence[Value | None]:
        return parents(value) if value in inside else ()

    active = _active_parameters(op, body, seeds, wanted, parents_inside)
    carried = {at: graph.add(Parameter(op.needs[at].resolved())) for at in active if at < op.carries}
    seeded = {at: scanned(g) for at, g in seeds.items() if at >= op.carries}
    step_seeds: dict[Value, Value] = {}
    for at, seed in [*carried.items(), *((at, x.parameter) for at, x in seeded.items())]:
        result = body.results[at]
        step_seeds[result] = step_seeds[result] + seed if result in step_seeds else seed
    step_gradients = pull(step_seeds, [body.parameters[at] for at in active], parents_inside)

    carries: dict[int, Carry] = {}
    outputs: dict[int, Value] = {}
    for at, g in zip(active, step_gradients, strict=True):
        if at in carried:
            zeros = graph.full(carried[at].spec, 0)
            carries[at] = Carry(seeds.get(at, zeros), carried[at], zeros if g is None else g)
        elif g is not None and at < op.carries + op.sequences:
            outputs[at] = g
        elif g is not None:
            carries[at] = _summed(g)
    gradients: list[Value | None] = [None] * len(wanted)
    if carries or outputs:
        sequences = [*_forward_sequences(loop), *seeded.values()]
        last, stacked = add_scan(
            graph, op.count, not op.reverse, [*carries.values()], sequences, [*outputs.values()], op.counter
        )
        for at, g in zip([*carries, *outputs], [*last, *stacked], strict=True):
            gradients[at] = _cast(g, op.needs[at].dtype)
    return gradients


def _active_parameters(
    op: Loop, body: Region, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value]
) -> list[int]:
    """Return the positions of the parameters that lie on a path from a wanted operand to a result that has a gradient.

    Zeros must not be passed along any other, where an infinite derivative would turn them into NaN.
    """
    positions = range(len(body.parameters))
    ahead = {at for at in positions if wanted[at]}
    while True:
        reached = regions.dependents(body.values, [body.parameters[at] for at in ahead], parents)  # type: ignore[arg-type]
        carried = {at for at in range(op.carries) if body.results[at] in reached}
        if carried <= ahead:
            break
        ahead |= carried
    seeded = set(seeds)
    while True:
        leading = set(ancestry([body.results[at] for at in seeded], 0, parents)[0])
        behind = {at for at in positions if body.parameters[at] in leading}
        carried = {at for at in behind if at < op.carries}
        if carried <= seeded:
            break
        seeded |= carried
    behind |= {at for at in seeds if at < op.carries}
    return [at for at in sorted(ahead & behind) if dtypes.is_inexact(body.parameters[at].dtype)]


def _forward_sequences(loop: Value) -> list[Scanned]:
    """Return what hands a body its parameters again: the carries that were saved, and the sequences."""
    op, (body,) = loop.op, loop.regions
    assert isinstance(op, Loop)
    saved = [loops.result(loop, at) for at in range(len(op.results) - op.carries, len(op.results))]
    sequences = [Scanned(x, x.spec, parameter) for x, parameter in zip(saved, body.parameters, strict=False)]
    for at in range(op.carries, op.carries + op.sequences):
        sequences.append(Scanned(loop.inputs[at], op.needs[at], body.parameters[at]))
    return sequences


def _summed(g: Value) -> Carry:
    """Return the carry that adds up a captured tensor's gradients. They stay pending, and half types are widened."""
    graph = g.graph
    g = _cast(g, dtypes.widened(g.dtype))
    total = graph.add(Parameter(g.spec))
    return Carry(graph.full(g.spec.resolved(), 0), total, accumulated(total, g))


def _cast(g: Value, dtype: dtypes.DType) -> Value:
    return g if g.dtype == dtype else g.graph.add(Map(cast, dtype, rounds_late=True), [g])


def add_range(graph: Graph, lower: Value, upper: Value, carries: Sequence[Carry], counter: int | None) -> list[Value]:
    """Return the last carries of a loop whose counter goes from one 0-d int64 tensor up to another."""
    body = _carrying_body(graph, carries)
    (body,) = _with_controls([body], [lower, upper])
    return _add_steered(graph, loops.Range, [body], [x.initial for x in carries], counter)


def add_while(graph: Graph, carries: Sequence[Carry]) -> list[Value]:
    """Return the last carries of a loop that goes on while the first, a 0-d bool that no op reads, is true."""
    flag, *others = carries
    spec = _control_spec(flag.initial, loops.placement_of([_carrying_body(graph, carries)]))
    flag = Carry(graph.box(flag.initial, spec), graph.add(Parameter(spec)), flag.next)
    body = _carrying_body(graph, [flag, *others])
    return _add_steered(graph, loops.While, [body], [x.initial for x in (flag, *others)], None)


def _carrying_body(graph: Graph, carries: Sequence[Carry]) -> Region:
    results = [graph.box(x.next, x.parameter.spec) for x in carries]
    return loop_body([x.parameter for x in carries], results, may_skip=True)


def _control_spec(x: Value, placement: Placement) -> TensorSpec:
    """Every rank that takes part reads a control, so all of them go the same way."""
    if all(rank in x.placement for rank in placement.ranks):
        placement = x.placement
    else:
        placement = united([placement, x.placement])
    return TensorSpec.create((), x.dtype, placement.on("cpu"), B)


def _with_controls(bodies: Sequence[Region], controls: Sequence[Value]) -> list[Region]:
    placement = united([loops.placement_of(bodies), *(x.placement for x in controls)])
    # Each is a value of its own, since a body may read the same tensor.
    boxed = [x.graph.add(Box(_control_spec(x, placement)), [x]) for x in controls]
    return [body._replace(parameters=(*body.parameters, *boxed)) for body in bodies]


def _add_steered(
    graph: Graph, kind: type[Loop], bodies: Sequence[Region], initial: Sequence[Value], counter: int | None
) -> list[Value]:
    ranges = [(0, 1)] * len(bodies)
    loop = loops.add_loop(graph, bodies, 1, initial, [], [], ranges=ranges, counter=counter, kind=kind)
    return [loops.result(loop, index) for index in range(len(initial))]


def add_cond(
    graph: Graph,
    predicate: Value,
    first: int,
    if_false: Sequence[Value],
    if_true: Sequence[Value],
    older: Set[Value] = frozenset(),
) -> list[Value]:
    """Return the results of the branch that a 0-d bool picks.

    The branches are made of the values from number `first` on, and of any `older` ones that are listed.
    """

    def is_inside(x: Value) -> bool:
        is_traced = x.number >= first or x in older
        return (is_traced and not isinstance(x.op, Input | Parameter)) or regions.is_free(x)

    initial: list[Value] = []
    parameters: list[Value] = []
    for pair in zip(if_false, if_true, strict=True):
        spec = _joint_spec(*pair)
        bases = [_updated(x, is_inside) for x in pair]
        # A list would compare values element by element.
        taken = set(parameters)
        fitting = [x for x in bases if x is not None and x not in taken and same_layout(x.spec, spec)]
        initial.append(fitting[0] if fitting else graph.full(spec.resolved(), 0))
        parameters.append(fitting[0] if fitting else graph.add(Parameter(spec)))

    branches = []
    captured: dict[Value, None] = {}
    for given in (if_false, if_true):
        results = tuple(graph.box(x, parameter.spec) for x, parameter in zip(given, parameters, strict=True))
        inside, read = regions.enclosed(set(parameters), results, is_inside, regions.operands_and_saved)
        branches.append((tuple(sorted(inside, key=lambda x: x.number)), results))
        captured |= dict.fromkeys(read)
    bodies = [Region((*parameters, *captured), values, results) for values, results in branches]
    return _add_steered(graph, loops.Cond, _with_controls(bodies, [predicate]), initial, None)


def _joint_spec(a: Value, b: Value) -> TensorSpec:
    """Return the layout for a result of two branches. A whole tensor is split at no cost, so a split is kept."""
    if same_layout(a.spec, b.spec):
        return a.spec
    first, second = a.spec.resolved(), b.spec.resolved()
    return second if first.is_broadcast and not second.is_broadcast else first


def _updated(x: Value, is_inside: Callable[[Value], bool]) -> Value | None:
    """Return the tensor from outside that a branch gives back, perhaps after writing to parts of it."""
    while is_inside(x):
        op = x.op
        if isinstance(op, Update | Box) or (isinstance(op, Call) and op.updates):
            x = x.inputs[0]
        elif isinstance(op, loops.Result) and isinstance(loop := x.inputs[0].op, Loop) and op.index < loop.carries:
            x = x.inputs[0].inputs[op.index]
        else:
            return None
    return x


def loop_gradients(
    loop: Value, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value], pull: Differentiate
) -> list[Value | None]:
    """Return the gradient of each operand of any kind of loop, given those of some of its results."""
    if type(loop.op) is Loop:
        return scan_gradients(loop, seeds, wanted, parents, pull)
    if type(loop.op) is loops.Cond:
        return _cond_gradients(loop, seeds, wanted, parents, pull)
    if type(loop.op) is loops.Range:
        # If the bounds are made of arguments, `jit` can trace again with their values.
        note_refused(*map(_number_in, loop.inputs[-2:]))
    raise UnsupportedError(
        f"the {loop.label} at {loop.line} has no gradient in a plan, which would have to keep a carry for each of an "
        "unknown number of iterations.",
        "Use nk.fori_loop with bounds that are Python integers, and skip the spare iterations with nk.cond.",
    )


def _number_in(x: Value) -> object:
    """Return the run-time number that a control holds, if it holds one."""
    while isinstance(x.op, Box):
        (x,) = x.inputs
    if isinstance(x.op, FromNumber):
        tape = x.graph.tape
        return None if x.op.number in tape.varying else Number(tape, x.op.number, tape.examples[x.op.number])
    return x.graph.sources[x.op.index] if isinstance(x.op, Input) else None


def _cond_gradients(
    loop: Value, seeds: Mapping[int, Value], wanted: Sequence[bool], parents: Parents[Value], pull: Differentiate
) -> list[Value | None]:
    """The gradient is another choice, whose branches compute the first one's again and then go back through them."""
    graph = loop.graph
    first = len(graph.values)
    positions = [at for at, is_wanted in enumerate(wanted) if is_wanted]
    found = [_branch_gradients(body, seeds, positions, parents, pull) for body in loop.regions]
    pairs: dict[int, list[Value]] = {}
    for at, *pair in zip(positions, *found, strict=True):
        known = [g for g in pair if g is not None]
        if known:
            dtype = loop.inputs[at].dtype
            pairs[at] = [_cast(graph.full(known[0].spec, 0) if g is None else g, dtype) for g in pair]
    gradients: list[Value | None] = [None] * len(wanted)
    if pairs:
        if_false, if_true = zip(*pairs.values(), strict=True)
        forward = {x for body in loop.regions for x in body.values}
        for at, g in zip(pairs, add_cond(graph, loop.inputs[-1], first, if_false, if_true, forward), strict=True):
            gradients[at] = g
    return gradients


def _branch_gradients(
    body: Region, seeds: Mapping[int, Value], positions: Sequence[int], parents: Parents[Value], pull: Differentiate
) -> Sequence[Value | None]:
    inside = set(body.values)
    own_seeds: dict[Value, Value] = {}
    for at, seed in seeds.items():
        result = body.results[at]
        own_seeds[result] = own_seeds[result] + seed if result in own_seeds else seed
    targets = [body.parameters[at] for at in positions]
    return pull(own_seeds, targets, lambda x: parents(x) if x in inside else ())
