"""The types of op that a job takes, and the completion of an op's configuration.

Most types are public functions, which the runtime supplies. Those that concern a job's own structure are stated here.
"""

import contextlib
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, as_int, as_ints, as_shape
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
    """

    name: str
    inputs: tuple[str, ...]
    required: tuple[str, ...]
    defaults: Mapping[str, Any]
    cpu_only: bool
    _host_arguments: tuple[str, ...] = field(repr=False)
    _function: Function = field(repr=False)
    _signature: inspect.Signature = field(repr=False)
    # The function's parameter for each input and attribute, and those of them that take arrays.
    _parameters: Mapping[str, inspect.Parameter] = field(repr=False)
    _data: frozenset[str] = field(repr=False)

    @property
    def host_arguments(self) -> tuple[str, ...]:
        """The inputs that its kernel reads from the host's memory, and "out" if it writes there."""
        return self._host_arguments

    def _slots(self, config: OpConfig) -> list[str]:
        """Return the entries of `inputs` that are not given by name in a configuration."""
        named = dict(config.attributes)
        return [entry for entry in self.inputs if entry.rstrip("?") not in named]

    def _parameter(self, name: str) -> inspect.Parameter | None:
        """Return the parameter that takes an attribute. For a name that it lacks, that may be its `**options`."""
        found = self._parameters.get(name)
        if found is None and name not in _COMMON:
            return next((x for x in self._parameters.values() if x.kind is x.VAR_KEYWORD), None)
        return found

    def _separated(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[list[object], dict[str, Any]]:
        """Return the arguments of a call of its function as an op's inputs and attributes."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{error}.") from None
        bound.apply_defaults()
        given = {name: bound.arguments[x.name] for name, x in self._parameters.items()}
        for name, x in self._parameters.items():
            if x.kind is x.VAR_KEYWORD:
                given.update(given.pop(name))
        inputs: list[object] = []
        for name in (entry.rstrip("?") for entry in self.inputs):
            if name == "*":
                items = given.pop(name)
                items = getattr(items, "output", items)
                inputs.extend([items] if getattr(items, "is_list", False) else items)
            elif not (isinstance(given[name], list | tuple) and attributes.holds_tensors(given[name])):
                inputs.append(given.pop(name))
        return inputs, given

    def _bound(self, config: OpConfig, operands: Sequence[object]) -> inspect.BoundArguments:
        """Return the arguments for its function. The operands are the inputs and then the attributes' tensors."""
        count = len(operands) - tensor_count(config)
        slots = self._slots(config)
        inputs = [attributes.thawed(x, ()) for x in operands[:count]]
        given: dict[str, Any] = {}
        if slots == ["*"]:
            given[self._parameters["*"].name] = inputs
        else:
            pairs = zip(slots, inputs, strict=True)
            given.update({self._parameters[slot.rstrip("?")].name: x for slot, x in pairs if x is not None})
        for name, x in config.attributes:
            parameter = self._parameter(name)
            if parameter is not None and parameter.kind is parameter.VAR_KEYWORD:
                given.setdefault(parameter.name, {})[name] = attributes.thawed(x, operands[count:])
            elif parameter is not None:
                given[parameter.name] = attributes.thawed(x, operands[count:])
        bound = inspect.BoundArguments(self._signature, given)
        bound.apply_defaults()
        return bound


def make_type(
    name: str,
    function: Function,
    inputs: Mapping[str, str],
    *,
    data: Collection[str] = (),
    renamed: Mapping[str, str] = MappingProxyType({}),
    defaults: Mapping[str, object] = MappingProxyType({}),
    host_arguments: Sequence[str] = (),
) -> OpType:
    """Return the type that applies a function.

    Args:
        inputs: for each parameter that is an input, its entry in `OpType.inputs`. The others are attributes.
        data: the attributes that take arrays.
        renamed, defaults: where an attribute's name or default is not its parameter's.
    """
    signature = inspect.signature(function, eval_str=inspect.isfunction(function))
    parameters = {inputs.get(key, renamed.get(key, key)).rstrip("?"): x for key, x in signature.parameters.items()}
    own = {key: x for key, x in parameters.items() if x.name not in inputs and x.kind is not x.VAR_KEYWORD}
    required = tuple(key for key, x in own.items() if x.default is x.empty)
    optional = {key: defaults.get(key, x.default) for key, x in own.items() if key not in required}
    arrays = frozenset([*data, *(entry.rstrip("?") for entry in inputs.values())])
    described = name, tuple(inputs.values()), required, MappingProxyType(optional), name in WATCHERS
    return OpType(*described, tuple(host_arguments), function, signature, parameters, arrays)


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
    def tracing(self, graph: Graph, capture: Callable[[object], int]) -> contextlib.AbstractContextManager[None]: ...
    def call(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Called: ...


def functions() -> Functions:
    """Return the runtime's part. It is imported on first use, and starts neither MPI nor a compiler."""
    found: Functions = environment.providers["functions"]()
    return found


Shape = int | Sequence[int]
Layout = SBPLike | None


class _Structural:
    """The signatures of the types that the builder makes itself. A parameter `x` or `items` is the input."""

    @staticmethod
    def input(
        shape: Shape,
        dtype: object = dtypes.float32,
        placement: Placement | None = None,
        sbp: Layout = None,
        mirrored: bool = False,
        batch_axis: int | None = 0,
    ) -> None: ...

    @staticmethod
    def variable(
        shape: Shape,
        dtype: object = dtypes.float32,
        placement: Placement | None = None,
        sbp: Layout = None,
        mirrored: bool = False,
        initial: object = 0.0,
        trainable: bool = True,
        shared: bool | str = False,
    ) -> None: ...

    @staticmethod
    def constant(
        shape: Shape,
        value: object,
        dtype: object = dtypes.float32,
        placement: Placement | None = None,
        sbp: Layout = None,
        mirrored: bool = False,
    ) -> None: ...

    @staticmethod
    def to_mirrored(x: object) -> None: ...
    @staticmethod
    def to_global(x: object, sbp: SBPLike) -> None: ...
    @staticmethod
    def watch(x: object) -> None: ...
    @staticmethod
    def watch_gradient(x: object) -> None: ...
    @staticmethod
    def make_list(items: object) -> None: ...
    @staticmethod
    def list_item(items: object, index: int) -> None: ...


STRUCTURAL = tuple(name for name in vars(_Structural) if not name.startswith("_"))


@functools.cache
def _structural() -> dict[str, OpType]:
    found = {}
    for name in STRUCTURAL:
        function = getattr(_Structural, name)
        parameters = inspect.signature(function).parameters
        inputs = {key: entry for key, entry in (("x", "x"), ("items", "*")) if key in parameters}
        hosted = ("x",) if name in WATCHERS else ()
        found[name] = make_type(name, function, inputs, data=("initial", "value"), host_arguments=hosted)
    return found


class _OpTypes(Mapping[str, OpType]):
    def __getitem__(self, name: str) -> OpType:
        found = (_structural().get(name) or functions().type_named(name)) if isinstance(name, str) else None
        if found is None:
            raise KeyError(name)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter([*_structural(), *functions().type_names()])

    def __len__(self) -> int:
        return len(_structural()) + len(functions().type_names())

    def __repr__(self) -> str:
        return f"<{len(self)} op types: {', '.join(self)}>"


def op_types() -> Mapping[str, OpType]:
    """Return every type of op, by name. A name with its namespace, such as "nn.softmax", also finds one."""
    return _OpTypes()


def find_type(op: object) -> OpType:
    """Return the type that a name, a configuration or a public function stands for."""
    if isinstance(op, OpType):
        return op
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


def tensor_count(config: OpConfig) -> int:
    """Return how many of an op's inputs, at their end, are tensors that were given in its attributes."""
    return attributes.tensor_count(config.attributes)


def with_attributes(config: OpConfig, **changed: object) -> OpConfig:
    """Return a configuration with some attributes added or changed."""
    return OpConfig.of(config.op, **{**dict(config.attributes), **changed})


def takes_tensor(kind: OpType, name: str) -> bool:
    """Return whether text in an attribute is the name of a tensor."""
    parameter = kind._parameter(name)
    return name in kind._data or (parameter is not None and parameter.annotation is Key)


def completed(kind: OpType, given: Mapping[str, Any], tensors: list[Overriding], is_checked: bool = True) -> OpConfig:
    """Return a configuration with its defaults. The job's tensors in its attributes are appended to `tensors`.

    Args:
        is_checked: whether to hold the values to their annotations. A function's own checks are more lenient.
    """
    given = _with_usual_names(kind, given)
    listed = f"Its attributes are: {', '.join([*kind.required, *kind.defaults]) or 'none'}."
    unknown = [name for name in given if name == "*" or (name not in _COMMON and kind._parameter(name) is None)]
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
    usual = {x.name: name for name, x in kind._parameters.items() if name != "*" and x.name not in kind._parameters}
    found = {usual.get(name, name): x for name, x in given.items()}
    if "placement" in kind.defaults and found.get("device") is not None and found.get("placement") is None:
        found["placement"], found["device"] = found["device"], None
    return found


def _frozen(kind: OpType, name: str, parameter: inspect.Parameter, x: object, tensors: list[Overriding]) -> object:
    if x is None and parameter.default is None:
        return None
    if name == "dtype" and parameter.kind is not parameter.VAR_KEYWORD:
        return dtypes.as_dtype(x)
    if name == "placement":
        return as_placement(x)
    if parameter.annotation == Subscript:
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
