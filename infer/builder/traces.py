"""A traced op as plain data, from which it can be added to a job again."""

from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.builder.naming import NamedGraph
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import FormatError
from nkern.infer.ir.graph import Leaf, Region, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.primitives import configs
from nkern.infer.primitives.loops import Loop, Parameter, Result

# A value of a region, as the name of an op and a position among that op's primitives.
Member = tuple[str, int]


class Primitive(NamedTuple):
    """One of a traced op's primitives.

    Attributes:
        inputs: tensors by name, and the op's earlier primitives by position.
        regions: for each, its parameters, values and results.
    """

    config: OpConfig
    inputs: Sequence[str | int]
    regions: Sequence[Sequence[Sequence[Member]]] = ()


class Trace(NamedTuple):
    """A traced op's primitives, and the positions of those that are its outputs."""

    primitives: list[Primitive]
    results: list[int]


def trace_of(names: NamedGraph, op: JobOp) -> Trace:
    """Return the trace of one of a job's ops."""
    own = {x: index for index, x in enumerate(op._values)}
    members: dict[Value, Member] = {}
    if any(x.regions for x in op._values):
        members = {x: (each.name, index) for each in names.ops.values() for index, x in enumerate(each._values)}
    primitives = []
    for x in op._values:
        inputs = [own.get(operand, names.value_names[operand]) for operand in x.inputs]
        regions = [[[members[value] for value in part] for part in region] for region in x.regions]
        primitives.append(Primitive(x.config, inputs, regions))
    return Trace(primitives, [own[x._value.first] for x in op.outputs])


def add_traced(names: NamedGraph, name: str, config: OpConfig, line: str, trace: Trace) -> None:
    """Add the op of a trace, which may have been stored and damaged."""
    graph, values = names.graph, list[Value]()

    def member(op_name: str, index: int) -> Value:
        return (values if op_name == name else names.ops[op_name]._values)[index]

    names.check_name(name)
    graph.begin(config.op, line)
    for primitive in trace.primitives:
        inputs = [names.find(x)._value.first if isinstance(x, str) else values[x] for x in primitive.inputs]
        if primitive.config.op == "input":
            value = graph.input(primitive.config["spec"], Leaf(names.add_argument(name)))
        else:
            op, output = configs.primitive(primitive.config)
            value = graph.add(op, inputs, output)
        regions = [[tuple(member(*x) for x in part) for part in region] for region in primitive.regions]
        value.regions = tuple(Region(*parts) for parts in regions)
        if not _is_whole(value):
            raise FormatError(f"a {value.op.name} of {name!r} does not fit its regions or its operands.")
        values.append(value)
    names.wrap(name, config, values, [JobValue.of(values[at]) for at in trace.results], "traced")


def _is_whole(value: Value) -> bool:
    op = value.op
    if isinstance(op, Result):
        loop = value.inputs[0].op
        return isinstance(loop, Loop) and loop.results[op.index] is op.spec
    if not isinstance(op, Loop):
        return not value.regions
    return len(value.regions) == 1 and op.ranges == ((0, op.count),) and _is_body(op, value.regions[0])


def _is_body(loop: Loop, body: Region) -> bool:
    """Return whether a region takes and gives what a scan says, and reads nothing else."""
    known = set(body.parameters)
    for value in body.values:
        if value in known or isinstance(value.op, Parameter) or not known.issuperset(value.inputs):
            return False
        known.add(value)
    taken = [(x.shape, x.dtype) for x in body.parameters]
    given = [(x.shape, x.dtype) for x in body.results]
    for at in range(loop.carries, loop.carries + loop.sequences):
        taken[at] = ((loop.count, *taken[at][0]), taken[at][1])
    given[loop.carries :] = [((loop.count, *shape), dtype) for shape, dtype in given[loop.carries :]]
    stated = [[(x.shape, x.dtype) for x in specs] for specs in (loop.needs, loop.results)]
    return known.issuperset(body.results) and [taken, given] == stated
