"""A graph whose ops and tensors have names. What calls added, rather than `add_op`, is an op for each call."""

import collections
import contextlib
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.builder import memory
from nkern.infer.builder.op_types import functions
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.tensors import JobTensor, Owner
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import JobError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.symbols import Symbol

_NAME = re.compile(r"([^/]+/[^/@#]+)(?:@([0-9]{1,9}))?(?:#([0-9]{1,9}))?")
_PLAIN = (type(None), bool, int, float, str)

# The graphs of the jobs that have been opened and not discarded, by their names.
registry: dict[str, "NamedGraph"] = {}


class Argument(NamedTuple):
    """What a launch can feed by name, and what it has if it is not fed. One with no name is never fed."""

    name: str
    default: object = None


class Initial(NamedTuple):
    """What one job has a variable start as. It `is_stated` unless that is the default."""

    graph: "NamedGraph"
    value: JobValue
    is_stated: bool

    @property
    def is_abandoned(self) -> bool:
        """Whether its job was discarded before it was complete."""
        return not self.graph.job.is_complete and self.graph not in registry.values()


@dataclass(eq=False)
class Variable:
    """The storage of a variable, which jobs may share.

    Attributes:
        initials: one for each job that has it.
        tensors: what it holds now, for each part. The runtime sets it.
        start: the program of its initial value, if the runtime has planned that ahead.
        is_used, is_fed: whether a job that has it has been launched or read, and whether a launch has fed it.
    """

    initials: list[Initial]
    tensors: list[Any] | None = None
    start: Any = None
    is_used: bool = False
    is_fed: bool = False

    @property
    def initial(self) -> Initial:
        """The first that is stated, or else the first."""
        return min(self.initials, key=lambda x: (x.is_abandoned, not x.is_stated))


class NamedGraph:
    """One job's graph and names.

    Attributes:
        value_names: for each value so far, the name of its tensor, or else of its op's first.
        arguments: what a launch can feed, by position. The first two are the step and the learning rate.
        variables, shared: the variables by the names of their ops, and by those under which they are shared.
        part_shapes: for a mirrored input whose parts are smaller than its bound, their shapes by rank.
        fixed_extents: the tensors' names and axes whose extents a feed may not change, with the line that took each.
        fingerprints: those of the inputs that are constant tensors, by their index.
    """

    def __init__(self, job: Owner, graph: Graph) -> None:
        self.job = job
        self.graph = graph
        self.ops: dict[str, JobOp] = {}
        self.value_names: dict[Value, str] = {}
        self.arguments = [Argument(""), Argument("")]
        self.variables: dict[str, Variable] = {}
        self.shared: dict[str, Variable] = {}
        self.part_shapes: Mapping[str, Mapping[int, Shape]] = {}
        self.fixed_extents: dict[tuple[str, int], str] = {}
        self.fingerprints: Mapping[int, object] = {}
        # For each stem, a number below which all its names are taken.
        self._counts = collections.Counter[str]()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo what a block adds if it raises."""
        lists: list[list[Any]] = [self.graph.values, self.graph.sources, self.arguments]
        tables: list[dict[Any, Any]] = [self.ops, self.value_names, self.variables, self.shared, self.fixed_extents]
        list_sizes, table_sizes = list(map(len, lists)), list(map(len, tables))
        settled = len(self.graph.settled)
        try:
            yield
        except BaseException:
            self.graph.unsettle(settled)
            for items, size in zip(lists, list_sizes, strict=True):
                del items[size:]
            for table, size in zip(tables, table_sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._counts.clear()
            raise

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Send a block's calls on tensors to the graph. A tensor that they take from elsewhere becomes an argument."""
        return functions().tracing(self.graph, lambda x: self.add_argument("", x))

    @property
    def unnamed(self) -> list[Value]:
        """The values that were added since the last op."""
        return self.graph.values[len(self.value_names) :]

    def check_name(self, name: object) -> None:
        """Refuse what cannot name a new op."""
        if not isinstance(name, str) or not name or "/" in name:
            raise JobError(f"{name!r:.80} cannot name an op.", 'Pass some text without "/".', "bad_name")
        if name in self.ops:
            raise JobError(f"the op at {self.ops[name].line} has this name.", "Choose another.", "op_name_exists")

    def add_argument(self, name: str, default: object = None) -> int:
        """Let launches feed a name, and return its position."""
        self.arguments.append(Argument(name, default))
        return len(self.arguments) - 1

    def free_name(self, stem: str, is_numbered: bool = True) -> str:
        """Return a name that no op has."""
        name = stem = stem.replace("/", ".")
        while name in self.ops or (is_numbered and name == stem):
            name = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        return name

    def outputs(self, name: str, values: Sequence[JobValue]) -> list[JobTensor]:
        """Return the tensors of an op that is about to be entered."""
        return [JobTensor(self.job, f"{name}/out{index or ''}", x) for index, x in enumerate(values)]

    def enter(self, op: JobOp) -> JobOp:
        """Add an op."""
        self.ops[op.name] = op
        self.value_names.update(dict.fromkeys(op._values, f"{op.name}/out"))
        for tensor in op.outputs:
            self.value_names.update(dict.fromkeys(tensor._value.values, tensor.name))
        return op

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """Return the names of the ops that some ops or tensors depend on, with their own."""
        found = {name.partition("/")[0] for name in names}
        for op in reversed(self.ops.values()):
            if op.name in found:
                found.update(x.partition("/")[0] for x in op.inputs if isinstance(x, str))
        return found

    def adopt(self, origin: str, wanted: Iterable[Value]) -> None:
        """Make an op of each call that has added values since the last op."""
        for values, outputs in _calls(self.unnamed, set(wanted)):
            first = values[0]
            is_input = isinstance(first.op, Input)
            config = OpConfig.of("input") if is_input else _config_of(first)
            argument = self._argument_name(first) if is_input else ""
            prefix = first.call.prefix if first.call else ""
            name = self.free_name(argument, False) if argument else self.free_name(prefix + config.op)
            self.wrap(name, config, values, list(map(JobValue.of, outputs)), origin)

    def _argument_name(self, x: Value) -> str:
        """Return the name of the argument that an input is, or "" if it is a constant or a computed number."""
        source = self.graph.sources[x.input_index]
        if isinstance(source, Number):
            function, operands = self.graph.tape.entries[source.index]
            return self.arguments[operands[0]].name if function is None else ""
        return self.arguments[source.position].name if isinstance(source, Leaf) else ""

    def derive(self, name: str, *outputs: JobValue, origin: str = "derived") -> JobTensor:
        """Make one op of the values that were added since the last, and return its first output."""
        config = OpConfig.of(self.graph.call.label)
        return self.wrap(self.free_name(name, False), config, self.unnamed, outputs, origin).output

    def wrap(
        self, name: str, config: OpConfig, values: Sequence[Value], outputs: Sequence[JobValue], origin: str
    ) -> JobOp:
        """Make an op of some values."""
        inputs = {self.value_names[x]: x for value in values for x in value.inputs if x in self.value_names}
        types = memory.traced_memory_types(values, list(inputs.values()), [x.first for x in outputs])
        tensors = self.outputs(name, outputs)
        op = JobOp(name, config, tuple(inputs), outputs[0].placement, values[-1].line, origin, types, tensors, values)
        return self.enter(op)

    def find(self, name: object) -> JobTensor:
        """Return a tensor, a part of one or an item of one. An op stands for its first output."""
        if isinstance(name, JobTensor | JobOp):
            tensor = name.output if isinstance(name, JobOp) else name
            if tensor._job is not self.job:
                raise JobError(f"{tensor.name} belongs to the job {tensor._job.name!r}.", kind="tensor_not_found")
            if tensor._value.first not in self.value_names:
                raise JobError(f"the op of {tensor.name} was undone.", kind="tensor_not_found")
            return tensor
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise JobError(f"{name!r:.80} does not name a tensor.", 'Write "op/output", as in "x/out".', "bad_name")
        op = self.ops.get(match.string.partition("/")[0])
        found = next((x for x in op._outputs if x.name == match[1]), None) if op else None
        for group, among in ((2, "parts"), (3, "items")):
            if found is not None and match[group]:
                found = next((x for x in getattr(found, among) if x.name == match.string[: match.end(group)]), None)
        if found is None:
            raise JobError(f"the job {self.job.name!r} has no tensor {name!r:.80}.", kind="tensor_not_found")
        return found


def _calls(values: Sequence[Value], wanted: Collection[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """Give each call's values and its outputs: its last value, and any that is read elsewhere or `wanted`.

    An input is a call of its own, before the one that brought it in.
    """
    groups: list[list[Value]] = []
    open_group: list[Value] = []
    for value in values:
        if isinstance(value.op, Input):
            groups.append([value])
            continue
        if open_group and value.call is not open_group[0].call:
            groups.append(open_group)
            open_group = []
        open_group.append(value)
    if open_group:
        groups.append(open_group)
    group_of = {value: index for index, group in enumerate(groups) for value in group}
    exposed = {*wanted, *(x for value in values for x in value.inputs if group_of.get(x) != group_of[value])}
    for group in groups:
        yield group, [group[-1], *(x for x in group[:-1] if x in exposed)]


def _config_of(value: Value) -> OpConfig:
    """Return the name of the call that added a value, with those of its arguments that are plain data."""
    function, *arguments = (value.call and value.call.applied) or (lambda: None,)
    attributes = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    return OpConfig.of(value.label, **{name: x for name, x in attributes.items() if _is_plain(x)})


def _is_plain(x: object) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else type(x) in _PLAIN or isinstance(x, Symbol | np.dtype)
