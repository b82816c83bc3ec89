"""A job's structure as JSON that loads again, and as Graphviz.

Loading replays the ops that were added, and the primitives of those that were traced, and completes the job again.
The derived ops and each output's description are there for viewers.
"""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from nkern.infer import dtypes
from nkern.infer.builder import adding
from nkern.infer.builder.naming import NamedGraph
from nkern.infer.builder.op_types import find_type
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.builder.training import TrainConfig
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import Error, FormatError, JobError, ShapeError
from nkern.infer.functions import optimizers
from nkern.infer.ir.graph import Leaf, Region, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.sbp import sbp_text
from nkern.infer.layout.symbols import Symbol
from nkern.infer.primitives import configs
from nkern.infer.primitives.loops import Cond, Loop, Parameter, Result

FORMAT = "nkern-job/1"

_OPTIMIZERS = {"SGD": optimizers.SGD, "AdamW": optimizers.AdamW}
# What damaged JSON can make the loader raise.
_DAMAGE = (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)

Json = dict[str, Any]


class Stored(Protocol):
    """What storing and loading need of a job."""

    name: str
    is_complete: bool
    train_config: TrainConfig | None
    _names: NamedGraph

    @property
    def outputs(self) -> tuple[str, ...]: ...
    def train(self, loss: str, optimizer: optimizers.Optimizer, learning_rate: float, loss_scale: float) -> None: ...
    def complete(self, outputs: Sequence[str]) -> None: ...


def copy_ops(source: NamedGraph, target: NamedGraph, chosen: Collection[str]) -> None:
    """Add some of a job's ops to another job, which infers them again. Derived ops are left out."""
    for op in source.ops.values():
        if op.name in chosen and op.origin == "traced":
            writer = _Writer(source)
            entry = writer.op(op)
            _Reader(target, list(writer.symbols)).op(entry)
        elif op.name in chosen and op.origin == "added" and op._type:
            copy, _ = adding.add(target, op._type, op.inputs, op.attributes, op.name, op.line)
            if len(copy.outputs) != len(op.outputs):
                cause = f"{op.name} has {len(op.outputs)} results, but would have {len(copy.outputs)} for these shapes."
                raise ShapeError(cause, "Feed the whole bound along the axis that it takes apart.")


def check_extents(source: NamedGraph, target: NamedGraph) -> None:
    """Refuse a copy of a job in which an extent differs that the job's ops may hold as a number."""
    for (name, axis), line in source.fixed_extents.items():
        for built, fed in zip(source.find(name)._value.values, target.find(name)._value.values, strict=True):
            if built.shape[axis] != fed.shape[axis]:
                cause = (
                    f"{line} took the extent of axis {axis} from the shape of {name}. It was {built.shape[axis]}, "
                    f"and this feed makes it {fed.shape[axis]}."
                )
                fix = "Take only the extents that no feed changes, as in x.shape[1]. Use mean, ones_like or -1 instead."
                raise ShapeError(cause, fix)


class _Writer:
    """Turns ops into JSON. Each symbol is written once, in a table."""

    def __init__(self, names: NamedGraph) -> None:
        self._names = names
        self.symbols: dict[Symbol, int] = {}

    def plain(self, x: object) -> object:
        if isinstance(x, Symbol):
            return {"symbol": self.symbols.setdefault(x, len(self.symbols)), "text": repr(x)}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, complex):
            return {"complex": self.plain((x.real, x.imag))}
        if isinstance(x, tuple):
            return list(map(self.plain, x))
        return {"float": repr(x)} if isinstance(x, float) and not math.isfinite(x) else x

    def attributes(self, config: OpConfig) -> Json:
        return {key: self.plain(x) for key, x in config.attributes}

    def op(self, op: JobOp) -> Json:
        entry = {
            "name": op.name,
            "type": op.type,
            "origin": op.origin,
            "line": op.line,
            "inputs": self.plain(op.inputs),
            "attributes": self.attributes(op.config),
            "placement": self.plain(op.placement),
            "outputs": list(map(_tensor, op.outputs)),
        }
        if op.origin == "traced":
            own = {x: index for index, x in enumerate(op._values)}
            entry["results"] = [own[x._value.first] for x in op.outputs]
            entry["primitives"] = [self.primitive(x, own) for x in op._values]
        return entry

    def primitive(self, x: Value, own: Mapping[Value, int]) -> Json:
        """Its inputs are tensors by name, and the op's `own` primitives by position."""
        inputs = [own.get(operand, self._names.value_names[operand]) for operand in x.inputs]
        entry: Json = {"op": x.config.op, "attributes": self.attributes(x.config), "inputs": inputs}
        if x.regions:
            # A region's parameters, values and results are each an op's name and a position among its primitives.
            members = {y: (op.name, at) for op in self._names.ops.values() for at, y in enumerate(op._values)}
            entry["regions"] = [[[members[y] for y in part] for part in region] for region in x.regions]
        return entry


def _tensor(x: JobTensor) -> Json:
    fields = ("batch_axis", "split_axis", "is_list", "is_mirrored", "boxing_disabled")
    described = {"name": x.name, "shape": x.spec.shape, **{name: getattr(x, name) for name in fields}}
    return {**described, "dtype": x.dtype.name, "sbp": list(map(repr, x.sbp))}


def to_json(job: Stored) -> str:
    """Return the JSON."""
    ops = job._names.ops.values()
    _check_types(ops)
    stored: Json = {"format": FORMAT, "name": job.name, "complete": job.is_complete, "train": None}
    config = job.train_config
    if config is not None:
        kind = next(name for name, kind in _OPTIMIZERS.items() if isinstance(config.optimizer, kind))
        settings = {key: np.asarray(x).tolist() for key, x in dataclasses.asdict(config.optimizer).items()}
        stored["train"] = {**vars(config), "optimizer": {"type": kind, **settings}}
    writer = _Writer(job._names)
    stored["outputs"] = job.outputs
    stored["ops"] = list(map(writer.op, ops))
    stored["fixed_extents"] = [[*extent, line] for extent, line in job._names.fixed_extents.items()]
    stored["symbols"] = [x.to_bytes().decode() for x in writer.symbols]
    return json.dumps(stored, indent=1)


def _check_types(ops: Collection[JobOp]) -> None:
    """Only its name is stored of a user's op, so two of one name would load as the same."""
    functions: dict[str, object] = {}
    for op in ops:
        if op._type and functions.setdefault(op.type, op._type._function) is not op._type._function:
            cause = f"the job has two different ops that are both named {op.type!r}."
            raise JobError(cause, "Give their functions names of their own.", "op_name_exists")


@dataclasses.dataclass
class _Reader:
    """Adds the ops that a `_Writer` described, which may have been stored and damaged."""

    _names: NamedGraph
    _symbols: Sequence[Symbol]

    def plain(self, x: Any) -> Any:
        if isinstance(x, dict) and "symbol" in x:
            return self._symbols[_among(x["symbol"], range(len(self._symbols)), "a symbol's number")]
        if isinstance(x, dict) and "complex" in x:
            return complex(*self.plain(x["complex"]))
        if isinstance(x, dict):
            return dtypes.as_dtype(x["dtype"]) if "dtype" in x else float(x["float"])
        return tuple(map(self.plain, x)) if isinstance(x, list) else x

    def attributes(self, entry: Json) -> Json:
        return {key: self.plain(x) for key, x in entry["attributes"].items()}

    def op(self, entry: Json) -> None:
        origin = _among(entry["origin"], ("added", "traced", "derived"), "origin")
        attributes, line = self.attributes(entry), str(entry["line"])
        if origin != "derived":
            self._names.check_name(entry["name"])
        if origin == "added":
            kind = find_type(entry["type"])
            # Only the very name will do, or a user's op that is not defined could load as SciPy's of that name.
            if kind.name != entry["type"]:
                raise JobError(f"there is no op type {entry['type']!r:.60}.", kind="op_type_not_found")
            adding.add(self._names, kind, self.inputs(entry), attributes, entry["name"], line)
        elif origin == "traced":
            config = OpConfig.of(str(entry["type"]), **attributes)
            self._names.graph.begin(config.op, line)
            values: list[Value] = []
            for primitive in entry["primitives"]:
                values.append(self.primitive(primitive, entry["name"], values))
            results = [JobValue.of(values[at]) for at in entry["results"]]
            self._names.wrap(entry["name"], config, values, results, "traced")

    def inputs(self, entry: Json) -> Sequence[object]:
        inputs: Sequence[object] = self.plain(list.copy(entry["inputs"]))
        if entry["type"] == "diff" and isinstance(inputs[0], str):
            # In version 0.1.0 a number to prepend or append took the tensor's dtype.
            dtype = self._names.find(inputs[0]).dtype
            if dtype.name == entry["outputs"][0]["dtype"] and dtypes.promote(dtype, dtypes.int64) != dtype:
                return [dtype.type(x) if isinstance(x, int | float) else x for x in inputs]
        return inputs

    def primitive(self, entry: Json, name: str, earlier: Sequence[Value]) -> Value:
        names = self._names

        def member(op_name: str, at: int) -> Value:
            return (earlier if op_name == name else names.ops[op_name]._values)[at]

        config = OpConfig.of(entry["op"], **self.attributes(entry))
        inputs = [names.find(x)._value.first if isinstance(x, str) else earlier[x] for x in entry["inputs"]]
        if config.op == "input":
            value = names.graph.input(config["spec"], Leaf(names.add_argument(name)))
        else:
            op, output = configs.primitive(config)
            value = names.graph.add(op, inputs, output)
        regions = [[tuple(member(*x) for x in part) for part in region] for region in entry.get("regions", ())]
        value.regions = tuple(Region(*parts) for parts in regions)
        if not _is_whole(value):
            raise FormatError(f"a {value.op.name} of {name!r} does not fit its regions or its operands.")
        return value


def _is_whole(value: Value) -> bool:
    op = value.op
    if isinstance(op, Result):
        loop = value.inputs[0].op
        return isinstance(loop, Loop) and loop.results[op.index] is op.spec
    if not isinstance(op, Loop):
        return not value.regions
    bodies = 2 if isinstance(op, Cond) else 1
    has_ranges = len(value.regions) == bodies and op.ranges == ((0, op.count),) * bodies
    return has_ranges and _has_controls(op) and all(_is_body(op, body) for body in value.regions)


def _has_controls(loop: Loop) -> bool:
    """Return whether what steers a loop has the types that running it takes for granted."""
    if loop.is_counted:
        return True
    controls = loop.needs[-loop.controls :] if loop.controls else loop.needs[: min(loop.carries, 1)]
    types = [(x.shape, x.dtype.name, x.placement.device) for x in controls]
    expected = [((), "int64", "cpu")] * 2 if loop.controls == 2 else [((), "bool", "cpu")]
    return types == expected and not loop.sequences and not loop.stacks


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


def load(job: Stored, stored: Json) -> None:
    """Fill a new job from what `to_json` wrote."""
    where = "symbols"
    try:
        reader = _Reader(job._names, [Symbol.from_bytes(x.encode()) for x in stored["symbols"]])
        where = "ops"
        for index, entry in enumerate(list.copy(stored["ops"])):
            where = f"ops[{index}]"
            reader.op(entry)
        where = "fixed_extents"
        for name, axis, line in stored.get("fixed_extents", ()):
            tensor = job._names.find(name)
            job._names.fixed_extents[tensor.name, _among(axis, range(tensor.ndim), "an axis")] = str(line)
        where = "train"
        train = stored["train"]
        if train is not None:
            settings = dict(train["optimizer"])
            optimizer = _OPTIMIZERS[settings.pop("type")](**settings)
            job.train(train["loss"], optimizer, train["learning_rate"], train["loss_scale"])
        where = "outputs"
        if _among(stored["complete"], (False, True), "complete") and job._names.ops:
            job.complete(list.copy(stored["outputs"]))
        job.is_complete = stored["complete"]
    except _DAMAGE as error:
        cause = f"it lacks {error}." if type(error) is KeyError else getattr(error, "cause", f"{error}.")
        is_unknown = getattr(error, "kind", "") == "op_type_not_found"
        fix = "If that is an op of yours, define it with nk.op before loading." if is_unknown else ""
        raise FormatError(f"the job's {where} cannot be loaded: {cause:.300}", fix) from error


def _among(x: Any, options: Sequence[object], field: str) -> Any:
    if x not in options or type(x) is not type(options[0]):
        raise FormatError(f"{field} cannot be {x!r:.60}.")
    return x


def to_dot(names: NamedGraph) -> str:
    """Return Graphviz source, in which an edge shows its tensor's shape and layout."""
    numbers = {name: index for index, name in enumerate(names.ops)}
    lines = [f"digraph {_quoted(names.job.name)} {{", "  node [shape=box];"]
    for index, op in enumerate(names.ops.values()):
        style = ", style=dashed" if op.origin == "derived" else ", style=rounded" if not op.inputs else ""
        lines.append(f"  op{index} [label={_quoted(op.name, op.type)}{style}];")
        for x in (names.find(name) for name in op.inputs if isinstance(name, str)):
            label = _quoted(f"{x.shape} {x.dtype}", "mirrored" if x.is_mirrored else sbp_text(x.sbp))
            lines.append(f"  op{numbers[x.name.partition('/')[0]]} -> op{index} [label={label}];")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    """Graphviz reads escapes and HTML's entities even inside quotes."""
    printable = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    escaped = (line.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"') for line in printable)
    return '"' + "\\n".join(escaped) + '"'
