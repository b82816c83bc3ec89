"""Reads composite graphs, and resolves their tensors' names."""

import itertools
from dataclasses import dataclass

from nkern.infer.mindspore.errors import GraphError, MissingEntryError, NoEstimateError, describe
from nkern.infer.mindspore.json_fields import MAX_DIGITS, TOO_LARGE, Field


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """One declaration. It is compared by identity, since a name can come to mean another tensor."""

    size: int
    nbytes: int
    path: str


@dataclass(frozen=True, slots=True)
class Operation:
    """An operation with its declared, non-constant inputs."""

    name: str
    inputs: tuple[Tensor, ...]
    result: Tensor


@dataclass(frozen=True, slots=True)
class Graph:
    """One kernel. `path` leads to its list of operations."""

    target: str
    operations: tuple[Operation, ...]
    outputs: frozenset[Tensor]
    path: str

    def sinks(self) -> list[Operation]:
        """Return, in order, the first writer of each tensor that is an output or that nothing reads."""
        read = {tensor for operation in self.operations for tensor in operation.inputs}
        writers: dict[Tensor, Operation] = {}
        for operation in self.operations:
            writers.setdefault(operation.result, operation)
        return [writer for tensor, writer in writers.items() if tensor in self.outputs or tensor not in read]


def read_set(field: Field) -> list[Graph]:
    """Return the graphs of a set. Nothing after a change of target is read, so nothing there can raise."""
    graphs: list[Graph] = []
    for entry in field.member("graph_desc").entries():
        target = entry.member("process")
        if graphs and target.value != graphs[0].target:
            raise NoEstimateError(
                f"mixed targets: {target.path} is {describe(target.value)}, "
                f"but the first graph's is {describe(graphs[0].target)}.",
                "Estimate each target's graphs as a set of their own.",
            )
        graphs.append(read_graph(entry))
    return graphs


def read_graph(field: Field) -> Graph:
    """Return one graph."""
    target = field.member("process").read(str)
    field.require("op")
    inputs = (slot.first() for slot in field.member("input_desc").entries(nullable=True))
    tensors = {_name(entry): _tensor(entry) for entry in inputs}
    declared = {_name(entry): _tensor(entry) for entry in field.member("output_desc").entries()}
    tensors |= declared
    outputs = set(declared.values())

    operations = []
    listing = field.member("op_desc")
    for entry in listing.entries():
        name = entry.member("name").read(str)
        attributes = entry.member("attr")
        slots = entry.member("input_desc")
        operands = _operands(slots, tensors)
        result = entry.member("output_desc").first()
        result_name = _name(result)
        if name == "InplaceAssign":
            # Its attributes go unchecked, because MindSpore writes them as a bare object too.
            if len(operands) < 3:
                raise MissingEntryError(
                    f"{slots.path} names {len(operands)} declared tensors, but InplaceAssign takes 3."
                )
            outputs.add(operands[1])
            tensors[result_name] = operands[2]
            continue
        for attribute in attributes.entries(nullable=True):
            attribute.require("name", "value")
        if result_name not in tensors:
            tensors[result_name] = _tensor(result)
        operations.append(Operation(name, operands, tensors[result_name]))
    return Graph(target, tuple(operations), frozenset(outputs), listing.path)


def _operands(slots: Field, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
    mentions = (mention for slot in slots.entries() for mention in slot.entries())
    names = (mention.member("tensor_name").read(str) for mention in mentions if not mention.has("value"))
    return tuple(tensors[name] for name in names if name in tensors)


def _name(tensor: Field) -> str:
    tensor.require("tensor_name", "shape", "data_type", "format")
    return tensor.member("tensor_name").read(str)


def _tensor(field: Field) -> Tensor:
    shape = field.member("shape")
    size = 1
    for extent in shape.entries(nullable=True):
        size *= extent.read(int)
        if abs(size) >= TOO_LARGE:
            raise GraphError(f"{shape.path} is too large.", f"Its product may have up to {MAX_DIGITS} digits.")
    return Tensor(size, size * _item_size(field.member("data_type")), shape.path)


def _item_size(data_type: Field) -> int:
    ending = data_type.read(str)[-MAX_DIGITS - 1 :]
    bits = "".join(itertools.takewhile(str.isdecimal, reversed(ending)))[::-1]
    if len(bits) > MAX_DIGITS:
        raise GraphError(f"{data_type.path} ends in more than {MAX_DIGITS} digits.", "Name a type such as float32.")
    return (int(bits or "0") + 1) // 8
