"""Adds one op to a job: reads its inputs and attributes, has its primitives made, and names the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer.builder import applying, attributes, memory, op_types, sources
from nkern.infer.builder.attributes import ArrayLiteral
from nkern.infer.builder.naming import Initial, NamedGraph, Variable, registry
from nkern.infer.builder.op_types import SOURCES, Called, OpType
from nkern.infer.builder.ops import Input, JobOp, Reference
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import ArgumentTypeError, Error, JobError, user_line
from nkern.infer.ir import builtin
from nkern.infer.ir.graph import Leaf, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.scopes import entered, scope
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.overrides import Overriding
from nkern.infer.primitives.loops import Parameter


def add(
    names: NamedGraph,
    kind: OpType,
    inputs: Sequence[object],
    given: Mapping[str, Any],
    name: str | None = None,
    line: str = "",
    *,
    origin: str = "added",
    is_checked: bool = False,
    is_scoped: bool = False,
) -> tuple[JobOp, Called | None]:
    """Add an op, and return it with what its function returned. If that raises, the job is as it was.

    Args:
        name: None for its type and a number, after the scope's prefix.
        is_checked: whether to hold the `given` attributes to their annotations.
        is_scoped: whether the scope's placement applies, as it does not to an op that is loaded or derived.
    """
    operands: list[JobTensor | Input] = []
    line = line or user_line()
    try:
        with names.transaction():
            if name is None:
                current = entered.get()
                name = names.free_name(f"{current.prefix if current else ''}{kind.name}")
            names.check_name(name)
            if kind.name == "variable" and callable(given.get("initial")):
                plain = op_types.completed(kind, {**given, "initial": 0}, [], is_checked)
                given = {**given, "initial": _initial(names, given["initial"], sources.spec_of(plain), name, line)}
            config, operands = _read(names, kind, inputs, given, is_checked)
            names.graph.begin(name, line)
            op, called = _add(names, kind, config, operands, origin, is_scoped)
            if is_checked:
                memory.check_pins(op.config, op.memory_types)
            return op, called
    except Error as error:
        error.op = None
        error.locate(str(name)[:80], [repr(x) for x in operands if x is not None])
        raise


def _read(
    names: NamedGraph, kind: OpType, inputs: Sequence[object], given: Mapping[str, Any], is_checked: bool
) -> tuple[OpConfig, list[JobTensor | Input]]:
    """Return an op's configuration, and its inputs followed by the tensors in its attributes."""
    given = {key: names.find(x) if op_types.names_tensor(kind, key, x) else x for key, x in given.items()}
    # A configuration that was completed before already refers to the last of the inputs.
    count = max(len(inputs) - attributes.tensor_count(tuple(given.values())), 0)
    tensors: list[Overriding] = list(map(names.find, inputs[count:]))
    config = op_types.completed(kind, given, tensors, is_checked)
    operands = [*(_operand(names, x) for x in inputs[:count]), *map(names.find, tensors)]
    return config, applying.padded(kind, config, operands)


def _operand(names: NamedGraph, x: object) -> JobTensor | Input:
    if isinstance(x, Reference):
        return names.find(x)
    if isinstance(x, np.generic):
        return ArrayLiteral.of(x)
    if x is None or isinstance(x, int | float | complex | ArrayLiteral):
        return x
    if attributes.holds_tensors(x) or not (isinstance(x, list | tuple | range) or hasattr(x, "__array__")):
        fix = "Pass a tensor of this job or its name, an array or a number."
        raise ArgumentTypeError(f"an input is a {type(x).__name__}.", fix)
    return ArrayLiteral.of(x)


def _add(
    names: NamedGraph, kind: OpType, config: OpConfig, inputs: Sequence[JobTensor | Input], origin: str, is_scoped: bool
) -> tuple[JobOp, Called | None]:
    graph, call = names.graph, names.graph.call
    name = call.label
    operands = [x._value if isinstance(x, JobTensor) else x for x in inputs]
    input_names = tuple(x.name if isinstance(x, JobTensor) else x for x in inputs)
    if kind.cpu_only and any((op.type, op.inputs) == (kind.name, input_names) for op in names.ops.values()):
        fix = "Call both functions from one."
        raise JobError(f"{input_names[0]} already has a {kind.name} op.", fix, "watcher_exists")
    if kind.name in SOURCES:
        position = 0 if kind.name == "constant" else names.add_argument(name)
        applied = applying.source(graph, kind, config, operands, position, names.part_shapes.get(name))
    else:
        with names.tracing():
            config = applying.in_scope(kind, config, operands) if is_scoped else config
            applied = applying.apply(graph, kind, config, operands)
    is_fed_parts = kind.name == "input" and config["mirrored"]
    if is_fed_parts or any(x.is_bounded for x in applying.tensors_in(operands)):
        applied = applied._replace(outputs=[replace(x, is_bounded=x.first.ndim > 0) for x in applied.outputs])
    if applied.initial is not None:
        if inputs:
            _check_initial(names, applied.initial)
        variable = Variable([Initial(names, applied.initial, is_stated=config["initial"] != 0)])
        key = name if config["shared"] is True else config["shared"]
        names.variables[name] = _shared(names, key, variable) if key else variable
    values = names.unnamed
    # A plan names the op, rather than the calls that its function made.
    for x in values:
        x.label, x.line, x.call = name, call.line, call
    described = name, applied.config, input_names, applied.placement, call.line, origin, applied.memory_types
    return names.enter(JobOp(*described, names.outputs(name, applied.outputs), values, kind)), applied.called


def _check_initial(names: NamedGraph, initial: JobValue) -> None:
    unvisited, seen = initial.values, set[Value]()
    while unvisited:
        x = unvisited.pop()
        unvisited += [operand for operand in x.inputs if operand not in seen]
        seen.update(x.inputs)
        if isinstance(x.op, Parameter):
            raise JobError("the initial value depends on a step of a scan.", kind="bad_initialiser")
        source = names.graph.sources[x.input_index] if isinstance(x.op, builtin.Input) else None
        if isinstance(source, Leaf):
            name, default = names.arguments[source.position]
            if default is None and name not in names.variables:
                fix = "Feed the variable instead."
                raise JobError(f"the initial value depends on the input {name!r}.", fix, "bad_initialiser")


def _shared(names: NamedGraph, key: str, variable: Variable) -> Variable:
    """Return the variable that is shared under a name."""
    if key in names.shared:
        raise JobError(f"the job already has the shared variable {key!r}.", "Use that op.", "op_name_exists")
    others = registry.values() if names in registry.values() else ()
    found = next((x.shared[key] for x in others if key in x.shared), None)
    if found is not None:
        theirs, ours = found.initial.value, variable.initial.value
        is_alike = (theirs.spec.shape, theirs.spec.dtype) == (ours.spec.shape, ours.spec.dtype)
        if not is_alike or theirs.mirrored_on is not ours.mirrored_on:
            owner = found.initial.graph.job.name
            cause = f"the variable {key!r} is {theirs.spec} in the job {owner!r}, not {ours.spec}."
            raise JobError(cause, "Only the layouts of global variables may differ.", "variable_mismatch")
        if not found.is_used:
            found.initials += variable.initials
        elif variable.initial.is_stated and not found.initial.is_stated and not found.is_fed:
            cause = f"the variable {key!r} has already started as zeros, in the job {found.initial.graph.job.name!r}."
            raise JobError(cause, "Build the job that gives its initial value first.", "variable_mismatch")
    names.shared[key] = found or variable
    return names.shared[key]


class _ReadsData(Exception):
    """An initialiser read arrays or tensors. A stored trace would lack those, so its result is kept instead."""


def _initial(names: NamedGraph, initialiser: Callable[..., object], spec: TensorSpec, name: str, line: str) -> object:
    """Return the tensor, array or number that a function gives, having added the op that it traces to."""
    with scope(spec.placement, spec.sbp):
        try:
            with names.transaction(), names.tracing():
                called = op_types.functions().call(sources.call_initialiser, (initialiser, spec), {})
                if any(isinstance(x.op, builtin.Input) or not called.values for x in names.unnamed):
                    raise _ReadsData
        except _ReadsData:
            return sources.call_initialiser(initialiser, spec)
    if not called.values:
        return called.pack([])
    names.graph.begin("initialiser", line)
    result = JobValue.of(names.graph.alias(called.values[0]))
    for x in names.unnamed:
        x.label, x.line = "initialiser", line
    return names.derive(f"{name}.initial", result, origin="traced")
