"""The types of op that a job takes, and the completion of an op's configuration.

Most types are public functions, which the runtime supplies. Those that concern a job's own structure are stated here.
"""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from inspect import Parameter
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_axis, as_int, as_ints, as_shape
from nkern.infer.builder import attributes
from nkern.infer.builder.attributes import KeyLiteral, Subscript
from nkern.infer.errors import ArgumentTypeError, JobError
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout import environment
from nkern.infer.layout.placement import Placement, as_placement
from nkern.infer.layout.sbp import B, SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.overrides import Overriding

Function = Callable[..., Any]

SOURCES = ("input", "variable", "constant")
WATCHERS = ("watch", "watch_gradient")

# What any op takes besides its type's attributes, and how each is read.
_COMMON: dict[str, Callable[[Any], object]] = {
    "placement": as_placement,
    "host_inputs": lambda x: as_ints(x, "each of host_inputs"),
    "host_outputs": lambda x: as_ints(x, "each of host_outputs"),
    "output": lambda x: as_int(x, "output"),
}


@dataclass(frozen=True, eq=False)
class OpType:
    """A type of op.

    Attributes:
        inputs: the names of its inputs. One that ends in "?" may be left out or None, and "*" is any number of them.
        required: the attributes that must be given.
        defaults: the others.
        cpu_only: whether it runs on the host, wherever its input is.
        host_arguments: the inputs that its kernel reads from the host's memory, and "out" if it writes there.
    """

    name: str
    inputs: tuple[str, ...]
    required: tuple[str, ...]
    defaults: Mapping[str, Any]
    cpu_only: bool
    host_arguments: tuple[str, ...] = field(repr=False)
    # The builder itself makes an op that has no function.
    _function: Function | None = field(repr=False)
    # The function's parameter for each input and attribute, in order, and the names of those that take arrays.
    # The name of `**options` is "**".
    _parameters: Mapping[str, Parameter] = field(repr=False)
    _data: frozenset[str] = field(repr=False)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.Signature(list(self._parameters.values()))

    def _slots(self, config: OpConfig) -> list[str]:
        """Return the entries of `inputs` that are not given by name in a configuration."""
        return [entry for entry in self.inputs if entry.rstrip("?") not in config._by_name]

    def _parameter(self, name: str) -> Parameter | None:
        """Return the parameter that takes an attribute. For a name that it lacks, that may be its `**options`."""
        return self._parameters.get(name) or (None if name in _COMMON else self._parameters.get("**"))

    def _separated(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[list[object], dict[str, Any]]:
        """Return the arguments of a call of its function as an op's inputs and attributes."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{error}.") from None
        bound.apply_defaults()
        given = {name: bound.arguments[x.name] for name, x in self._parameters.items()}
        given.update(given.pop("**", {}))
        inputs: list[object] = []
        for name in (entry.rstrip("?") for entry in self.inputs):
            if name == "*":
                items = given.pop(name)
                items = getattr(items, "output", items)
                inputs.extend([items] if getattr(items, "is_list", False) else items)
            elif not (isinstance(given[name], list | tuple) and attributes.holds_tensors(given[name])):
                inputs.append(given.pop(name))
        return inputs, given

    def _apply(self, config: OpConfig, operands: Sequence[object]) -> "Called":
        """Call its function. The operands are the inputs and then the attributes' tensors."""
        assert self._function is not None
        count = len(operands) - tensor_count(config)
        slots = self._slots(config)
        inputs = [attributes.thawed(x, ()) for x in operands[:count]]
        given = {name: attributes.thawed(x, operands[count:]) for name, x in config.attributes if self._parameter(name)}
        if slots == ["*"]:
            given["*"] = inputs
        else:
            given.update((slot.rstrip("?"), x) for slot, x in zip(slots, inputs, strict=True) if x is not None)
        named = {x.name: given.pop(name) for name, x in self._parameters.items() if name in given}
        bound = inspect.BoundArguments(self._signature, named)
        bound.apply_defaults()
        return functions().call(self._function, bound.args, bound.kwargs | given)


def make_type(
    name: str,
    function: Function | None,
    parameters: Iterable[Parameter],
    inputs: Mapping[str, str],
    *,
    data: Collection[str] = (),
    renamed: Mapping[str, str] = MappingProxyType({}),
    defaults: Mapping[str, object] = MappingProxyType({}),
    hosted: Sequence[str] = (),
) -> OpType:
    """Return the type that applies a function.

    Args:
        inputs: for each parameter that is an input, its entry in `OpType.inputs`. The others are attributes.
        data: the attributes that take arrays.
        renamed, defaults: where an attribute's name or default is not its parameter's.
    """
    keys = {**renamed, **{key: entry.rstrip("?") for key, entry in inputs.items()}}
    by_key = {"**" if x.kind is x.VAR_KEYWORD else keys.get(x.name, x.name): x for x in parameters}
    own = {key: x for key, x in by_key.items() if x.name not in inputs and key != "**"}
    required = tuple(key for key, x in own.items() if x.default is x.empty)
    optional = MappingProxyType({key: defaults.get(key, x.default) for key, x in own.items() if key not in required})
    arrays = frozenset([*data, *map(keys.__getitem__, inputs)])
    entries = tuple(inputs.values())
    return OpType(name, entries, required, optional, name in WATCHERS, tuple(hosted), function, by_key, arrays)


class Called(NamedTuple):
    """What a function returned.

    Attributes:
        pack: puts things that stand for the values into the form in which it returned them, such as a named tuple.
        is_view: whether on ordinary tensors the result would be a view of an operand.
    """

    values: list[Value]
    pack: Callable[[Sequence[object]], object]
    is_view: bool = False


class Functions(Protocol):
    """The runtime's part: the public functions as op types, and the way to apply one to a graph's values."""

    def type_names(self) -> list[str]: ...
    def type_named(self, name: str) -> OpType | None: ...
    def type_of(self, function: Function) -> OpType | None: ...
    def why_no_type(self, name: str) -> str | None: ...
    def tracing(self, graph: Graph, capture: Callable[[object], int] = ...) -> AbstractContextManager[None]: ...
    def call(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Called: ...


def functions() -> Functions:
    """Return the runtime's part. It is imported on first use, and starts neither MPI nor a compiler."""
    found: Functions = environment.providers["functions"]()
    return found


def _attribute(name: str, annotation: object, default: object = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _structural(name: str, entry: str, *own: Parameter) -> OpType:
    """Return a type that the builder makes itself. `entry` is that of its input, if it has one."""
    inputs = {"x": entry} if entry else {}
    parameters = [*(_attribute(x, object) for x in inputs), *own]
    return make_type(
        name, None, parameters, inputs, data=("initial", "value"), hosted=["x"] if name in WATCHERS else []
    )


_SOURCE = (
    _attribute("shape", ShapeLike),
    _attribute("dtype", object, dtypes.float32),
    _attribute("placement", Placement | None, None),
    _attribute("sbp", SBPLike | None, None),
    _attribute("mirrored", bool, False),
)
_VARIABLE = (
    _attribute("initial", object, 0.0),
    _attribute("trainable", bool, True),
    _attribute("shared", bool | str, False),
)
STRUCTURAL = {
    kind.name: kind
    for kind in (
        _structural("input", "", *_SOURCE, _attribute("batch_axis", int | None, 0)),
        _structural("variable", "", *_SOURCE, *_VARIABLE),
        _structural("constant", "", *_SOURCE, _attribute("value", object)),
        _structural("to_mirrored", "x"),
        _structural("to_global", "x", _attribute("sbp", SBPLike)),
        _structural("watch", "x"),
        _structural("watch_gradient", "x"),
        _structural("make_list", "*"),
        _structural("list_item", "*", _attribute("index", int)),
    )
}


class _OpTypes(Mapping[str, OpType]):
    def __getitem__(self, name: str) -> OpType:
        found = (STRUCTURAL.get(name) or functions().type_named(name)) if isinstance(name, str) else None
        if found is None:
            raise KeyError(name)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter([*STRUCTURAL, *functions().type_names()])

    def __len__(self) -> int:
        return len(STRUCTURAL) + len(functions().type_names())

    def __repr__(self) -> str:
        return f"<{len(self)} op types: {', '.join(self)}>"


def op_types() -> Mapping[str, OpType]:
    """Return every type of op, by name. A name with its namespace, such as "nn.softmax", also finds one.

    >>> softmax = nk.infer.op_types()["softmax"]
    >>> softmax.inputs, dict(softmax.defaults)
    (('x',), {'axis': -1})
    """
    return _OpTypes()


def find_type(op: object) -> OpType:
    """Return the type that a name, a configuration or a public function stands for."""
    op = op.op if isinstance(op, OpConfig) else op
    found = functions().type_of(op) if callable(op) else op_types().get(op)  # type: ignore[call-overload]
    if isinstance(found, OpType):
        return found
    name = str(getattr(op, "__name__", op))
    reason = functions().why_no_type(name)
    if reason is not None:
        raise JobError(f"{name} cannot be an op of a job, since {reason}", kind="op_type_not_found")
    near = difflib.get_close_matches(name[:40], list(op_types()), 1)
    fix = f"Did you mean {near[0]!r}?" if near and near[0] != name else "infer.op_types() lists them."
    raise JobError(f"there is no op type {name!r:.60}.", fix, "op_type_not_found")


@functools.lru_cache(maxsize=64)
def tensor_count(config: OpConfig) -> int:
    """Return how many of an op's inputs, at their end, are tensors that were given in its attributes."""
    return attributes.tensor_count(config.attributes)


def with_attributes(config: OpConfig, **changed: object) -> OpConfig:
    """Return a configuration with some attributes added or changed."""
    return OpConfig.of(config.op, **config._by_name | changed)


def names_tensor(kind: OpType, name: str, x: object) -> bool:
    """Return whether an attribute's value is the name of a tensor."""
    is_name = isinstance(x, str) and "/" in x
    return is_name and (name in kind._data or getattr(kind._parameter(name), "annotation", None) is Key)


def completed(kind: OpType, given: Mapping[str, Any], tensors: list[Overriding], is_checked: bool = True) -> OpConfig:
    """Return a configuration with its defaults. The job's tensors in its attributes are appended to `tensors`.

    Args:
        is_checked: whether to hold the values to their annotations. A function's own checks are more lenient.
    """
    given = _with_usual_names(kind, given)
    listed = f"Its attributes are: {', '.join([*kind.required, *kind.defaults]) or 'none'}."
    unknown = [
        name for name in given if name.startswith("*") or (name not in _COMMON and kind._parameter(name) is None)
    ]
    if unknown:
        raise JobError(f"{kind.name} has no attribute {min(unknown)!r:.60}.", listed, "attribute_not_found")
    missing = set(kind.required) - given.keys()
    if missing:
        raise JobError(f"{kind.name} needs the attribute {min(missing)!r}.", listed, "attribute_missing")
    found = {}
    for name, x in {**kind.defaults, **given}.items():
        parameter = kind._parameter(name)
        if parameter is not None:
            found[name] = _frozen(kind, name, parameter, x, tensors)
            if is_checked and name in given and x is not parameter.default:
                attributes.check(name, found[name], parameter.annotation)
        elif x is not None:
            found[name] = _COMMON[name](x)
    if kind.name in SOURCES:
        found.update(_source_layout(found, has_batch_axis="batch_axis" in given))
    return OpConfig.of(kind.name, **found)


def _with_usual_names(kind: OpType, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes under the type's names, where some were given under the function's."""
    usual = {x.name: name for name, x in kind._parameters.items() if name[0] != "*" and x.name not in kind._parameters}
    found = {usual.get(name, name): x for name, x in given.items()}
    if "placement" in kind.defaults and found.get("device") is not None and found.get("placement") is None:
        found["placement"], found["device"] = found["device"], None
    return found


def _frozen(kind: OpType, name: str, parameter: Parameter, x: object, tensors: list[Overriding]) -> object:
    if x is None and parameter.default is None:
        return None
    if name == "dtype" and parameter.kind is not parameter.VAR_KEYWORD:
        return dtypes.as_dtype(x)
    if name == "placement":
        return as_placement(x)
    if parameter.annotation is Subscript:
        return attributes.frozen_subscript(x, tensors)
    if parameter.annotation is Key and isinstance(x, Overriding):
        return KeyLiteral(attributes.frozen(x, tensors))
    if name not in kind._data:
        return attributes.frozen(x, tensors)
    if callable(x):
        raise ArgumentTypeError(f"{name} is a function, which no configuration can hold.", "Pass it to add_op.")
    if x is None or isinstance(x, str | np.dtype):
        raise ArgumentTypeError(f"{name} is {x!r:.60}.", "It must be a number, an array or a tensor.")
    return attributes.frozen_data(x, tensors)


def _source_layout(found: Mapping[str, Any], has_batch_axis: bool) -> dict[str, object]:
    """Return a source's shape and layout in their usual forms. What it leaves open comes from the scope."""
    shape, mirrored = as_shape(found["shape"]), found["mirrored"]
    sbp = found["sbp"] or (B if mirrored else None)
    spec = TensorSpec.create(shape, found["dtype"], found["placement"], sbp, mirrored)
    layout: dict[str, object] = {"shape": shape, "placement": spec.placement, "sbp": spec.sbp}
    if found.get("batch_axis") is not None:
        layout["batch_axis"] = as_axis(found["batch_axis"], len(shape)) if shape or has_batch_axis else None
    return layout
