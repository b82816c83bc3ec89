"""The names of a job's ops and tensors. What calls added, rather than `add_op`, is an op for each call."""

import collections
import copy
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nkern.infer.builder.entries import JobOp, JobTensor
from nkern.infer.errors import JobError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.symbols import Symbol

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job

_NAME = re.compile(r"([^/]+/[^/@#]+)(?:@([0-9]{1,9}))?(?:#([0-9]{1,9}))?")
_PLAIN = (type(None), bool, int, float, str)


class Argument(NamedTuple):
    """What a launch can feed by name, and what it has if it is not fed."""

    name: str
    default: Any = None


class Names:
    """One job's names.

    Attributes:
        of_values: for each value so far, the name of its tensor, or else of its op's first.
        arguments: what a launch can feed, by position. The first two are the step and the learning rate.
    """

    def __init__(self, job: "Job", graph: Graph) -> None:
        self._job, self._graph, self._counts = job, graph, collections.Counter[str]()
        self.ops: dict[str, JobOp] = {}
        self._tensors: dict[str, JobTensor] = {}
        self.of_values: dict[Value, str] = {}
        self.arguments = [Argument(""), Argument("")]

    def copy(self) -> "Names":
        """Return the names as they are now."""
        other = copy.copy(self)
        vars(other).update({name: x.copy() for name, x in vars(self).items() if isinstance(x, dict | list)})
        return other

    def check_name(self, name: Any) -> None:
        """Refuse what cannot name a new op."""
        if not isinstance(name, str) or not name or "/" in name:
            raise JobError(f"{name!r:.80} cannot name an op.", 'Pass some text without "/".', "bad_name")
        if name in self.ops:
            raise JobError(f"the op at {self.ops[name].line} has this name.", "Choose another.", "op_name_exists")

    def add_argument(self, name: str, default: Any = None) -> int:
        """Let launches feed a name, and return its position."""
        self.arguments.append(Argument(name, default))
        return len(self.arguments) - 1

    def check_unwatched(self, kind: str, tensor: str) -> None:
        """Refuse a second watcher of one kind for a tensor."""
        if self._counts[key := f"/{kind} {tensor}"]:
            raise JobError(f"{tensor} already has a {kind} op.", "Call both functions from one.", "watcher_exists")
        self._counts[key] += 1

    def free_name(self, stem: str, is_numbered: bool = True) -> str:
        """Return a name that no op has."""
        name = stem = stem.replace("/", ".")
        while name in self.ops or (is_numbered and name == stem):
            name = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        return name

    def enter(self, op: JobOp) -> JobOp:
        """Add an op, and name its outputs."""
        self.ops[op.name] = op
        self.of_values.update(dict.fromkeys(op._values, f"{op.name}/out"))
        for index, tensor in enumerate(op.outputs):
            tensor.name = f"{op.name}/out{index or ''}"
            self._tensors[tensor.name] = tensor
            self.of_values.update(dict.fromkeys(tensor._values, tensor.name))
        return op

    def adopt(self, origin: str, wanted: Iterable[Value]) -> None:
        """Make an op of each call that has added values since the last op."""
        for values, outputs in _calls(self._graph.values[len(self.of_values) :], set(wanted)):
            first, name = values[0], ""
            source = self._graph.sources[first.input_index] if isinstance(first.op, Input) else None
            if isinstance(source, Number) and (entry := self._graph.tape.entries[source.index])[0] is None:
                source = Leaf(entry[1][0])
            if isinstance(source, Leaf):
                name = self.arguments[source.position].name
            config = OpConfig.of("input") if isinstance(first.op, Input) else _config_of(first)
            name = self.free_name(name or f"{first.call.prefix if first.call else ''}{config.op}", not name)
            self.wrap(name, config, values, [JobTensor(self._job, "", [x]) for x in outputs], origin)

    def derive(self, name: str, *outputs: JobTensor, origin: str = "derived") -> JobTensor:
        """Make one op of the values that were added since the last."""
        values = self._graph.values[len(self.of_values) :]
        return self.wrap(
            self.free_name(name, False), OpConfig.of(self._graph.call.label), values, outputs, origin
        ).output

    def wrap(
        self, name: str, config: OpConfig, values: Sequence[Value], outputs: Sequence[JobTensor], origin: str
    ) -> JobOp:
        """Make an op of some values."""
        inputs = tuple(
            dict.fromkeys(self.of_values[x] for value in values for x in value.inputs if x in self.of_values)
        )
        place = (outputs[0].placement, values[-1].line, origin, values)
        return self.enter(JobOp(name, config, inputs, tuple(outputs), *place))

    def find(self, name: Any) -> JobTensor:
        """Return a tensor, a part of one or an item of one."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise JobError(f"{name!r:.80} does not name a tensor.", 'Write "op/output", as in "x/out".', "bad_name")
        found = self._tensors.get(match[1])
        for group, among in ((2, "parts"), (3, "items")):
            if found is not None and match[group]:
                found = next((x for x in getattr(found, among) if x.name == name[: match.end(group)]), None)
        if found is None:
            raise JobError(f"the job {self._job.name!r} has no tensor {name!r:.80}.", kind="tensor_not_found")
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
    groups += [open_group] if open_group else []
    homes = {value: index for index, group in enumerate(groups) for value in group}
    exposed = {*wanted, *(x for value in values for x in value.inputs if homes.get(x) != homes[value])}
    for group in groups:
        yield group, [group[-1], *(x for x in group[:-1] if x in exposed)]


def _config_of(value: Value) -> OpConfig:
    """Return the name of the call that added a value, with those of its arguments that are plain data."""
    function, *arguments = (value.call and value.call.applied) or (lambda: None,)
    attributes = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    return OpConfig.of(value.label, **{name: x for name, x in attributes.items() if _is_plain(x)})


def _is_plain(x: Any) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else type(x) in _PLAIN or isinstance(x, Symbol | np.dtype)
