"""The public functions as a job's op types, and the tracing that applies one to a job's values.

It is the `Functions` that `infer.builder.op_types` asks for. A type's inputs and attributes are read from the
function's signature, so a new public function is an op type with nothing added here.
"""

import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import nkern as nk
from nkern.api import custom
from nkern.api.job_ops import WRITTEN, special_type
from nkern.api.namespaces import NAMESPACES, public_functions
from nkern.api.public import TensorLike
from nkern.infer.builder.op_types import STRUCTURAL, Called, Function, OpType, make_type
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.runtime import tape
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, current_trace

_DATA_DEPENDENT = [
    "nonzero",
    "flatnonzero",
    "argwhere",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
# Why a public function is not an op type. Any other that is not takes or gives something other than tensors.
_REASONS = {
    **dict.fromkeys(_DATA_DEPENDENT, "its result's shape depends on the data. Compute with a mask instead."),
    **dict.fromkeys(("from_local", "map_shards"), "it works on shards. A job's are its mirrored tensors."),
    **dict.fromkeys(("grad", "value_and_grad"), "it transforms a function. Use the job's train() and watch()."),
    **dict.fromkeys(("from_dlpack", "load", "load_npy", "load_safetensors"), "data comes in through an input op."),
    **dict.fromkeys(("save", "save_npy", "save_safetensors"), "data goes out through a launch's results."),
}

# Stored jobs and programs use these names and defaults, which are older than the functions' own.
_KEPT_INPUTS = {
    "where": ("condition", "a", "b"),
    "searchsorted": ("line", "x", "sorter?"),
    "segment_sum": ("data", "ids"),
    "rotary": ("x", "positions", "frequencies?"),
}
_KEPT_NAMES = {"pad": {"constant_values": "value"}}
_KEPT_DEFAULTS = {"diagonal": {"axis1": -2, "axis2": -1}}


@functools.cache
def _functions() -> dict[str, Function]:
    """Return the function of each type. A type has its namespace in its name only if an earlier one has the name."""
    public = public_functions()
    found: dict[str, Function] = {}
    for qualified_name in sorted(public, key=lambda name: NAMESPACES.index(name.rpartition(".")[0])):
        name, function = qualified_name.rpartition(".")[2], public[qualified_name]
        found[name if found.get(name, function) is function else qualified_name] = function
    return {name: function for name, function in found.items() if name not in _DATA_DEPENDENT}


@functools.cache
def _names() -> dict[object, str]:
    """Return the name of the type for each function and each qualified name. A function's own name comes first."""
    found: dict[object, str] = {}
    for name, function in _functions().items():
        if function not in found or name == function.__name__:
            found[function] = name
    for qualified_name, function in public_functions().items():
        name = qualified_name.rpartition(".")[2]
        if function in found:
            found[qualified_name] = name if _functions().get(name) is function else qualified_name
    return found


def _role(parameter: inspect.Parameter) -> str:
    """Return "one" or "many" if a parameter takes tensors, and otherwise ""."""
    annotation = parameter.annotation
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    if annotation == Sequence[TensorLike] or parameter.kind is parameter.VAR_POSITIONAL:
        return "many"
    return "one" if TensorLike in (typing.get_args(annotation) if is_union else (annotation,)) else ""


@functools.cache
def _built_in(name: str) -> OpType:
    function = WRITTEN.get(name) or _functions()[name]
    operands = [x for x in inspect.signature(function, eval_str=True).parameters.values() if _role(x)]
    positional = [x for x in operands if x.kind is not x.KEYWORD_ONLY]
    entries = _KEPT_INPUTS.get(name) or tuple(map(_input_entry, positional))
    renamed = _KEPT_NAMES.get(name, {})
    return make_type(
        name,
        function,
        {x.name: entry for x, entry in zip(positional, entries, strict=True)},
        data=[renamed.get(x.name, x.name) for x in operands if x not in positional],
        renamed=renamed,
        defaults=_KEPT_DEFAULTS.get(name, {}),
    )


def _input_entry(parameter: inspect.Parameter) -> str:
    if _role(parameter) == "many":
        return "*"
    name = {"x1": "a", "x2": "b"}.get(parameter.name, parameter.name)
    return name if parameter.default is parameter.empty else f"{name}?"


def _is_taken(name: str) -> bool:
    return name in WRITTEN or name in _functions() or name in STRUCTURAL


def _users_name(op: custom.Op) -> str:
    return f"op.{op.__name__}" if _is_taken(op.__name__) else op.__name__


def _users_type(op: custom.Op) -> OpType:
    inputs = {name: name for name in op._operands}
    return make_type(_users_name(op), op, inputs, host_arguments=op._host_arguments)


def type_names() -> list[str]:
    """Return the names of the types, with those of the user's ops. SciPy's functions are found but not listed."""
    users = [_users_name(op) for op in custom.OPS.values() if not op.__name__.startswith("special.")]
    return list(dict.fromkeys([*_functions(), *WRITTEN, *users]))


def type_named(name: str) -> OpType | None:
    """Return a type. Of a user's ops that have one name, it is the latest."""
    name = _names().get(name, name)
    if name in WRITTEN or name in _functions():
        return _built_in(name)
    for routine, op in reversed(list(custom.OPS.items())):
        if name in (routine, _users_name(op), f"op.{op.__name__}") and not name.startswith("special."):
            return _users_type(op)
    return special_type(name.removeprefix("special."))


def type_of(function: Function) -> OpType | None:
    """Return the type that applies a public function or a user's op."""
    if isinstance(function, custom.Op):
        return _users_type(function)
    name = getattr(function, "__name__", "")
    if name in WRITTEN and function is getattr(nk, name, None):
        return _built_in(name)
    if function in _names():
        return _built_in(_names()[function])
    is_special = name.isidentifier() and function is getattr(nk.special, name, None)
    return special_type(name) if is_special else None


def why_no_type(name: str) -> str | None:
    """Return why a public function is not an op type, or None if there is no such function."""
    is_public = name in nk.__all__ and inspect.isfunction(getattr(nk, name))
    return _REASONS.get(name, "it does not compute tensors from tensors.") if is_public else None


@contextlib.contextmanager
def tracing(graph: Graph, capture: Callable[[object], int]) -> Iterator[None]:
    """Send a block's calls to a job's graph. `capture` makes an argument of a tensor that they read from elsewhere."""
    trace = Trace([], False)
    trace.graph = graph
    first_source, first_value = len(graph.sources), len(graph.values)
    try:
        with trace.running():
            yield
    finally:
        graph.tape.open = True
    for index, source in enumerate(graph.sources[first_source:], first_source):
        if isinstance(source, Leaf) and trace.leaves:
            graph.sources[index] = Leaf(capture(tape.snapshot(trace.leaves[source.position])))
    for x in graph.values[first_value:]:
        x.reduced = None


def call(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Called:
    """Call a function of tensors on values, inside `tracing`."""
    result = function(*map(_with_tensors, args), **{name: _with_tensors(x) for name, x in kwargs.items()})
    items = result if isinstance(result, tuple | list) else [result]
    if not all(isinstance(x, Tensor | Key) for x in items):
        return Called([], lambda _: result)
    tensors = [nk.asarray(x.bits, nk.int64) if isinstance(x, Key) else x for x in items]
    container = type(result) if items is result else None
    pack = functools.partial(_packed, container, any(isinstance(x, Key) for x in items))
    return Called(list(map(current_trace().value, tensors)), pack, any(x._base is not x for x in tensors))


def _with_tensors(x: object) -> object:
    if isinstance(x, Value):
        return Tensor._tracing(x)
    if isinstance(x, Key):
        return Key(_with_tensors(x.bits))
    if isinstance(x, slice):
        return slice(*map(_with_tensors, (x.start, x.stop, x.step)))
    return type(x)(map(_with_tensors, x)) if type(x) in (tuple, list) and isinstance(x, tuple | list) else x


def _packed(container: Any, are_keys: bool, outputs: Sequence[object]) -> object:
    items = list(map(Key, outputs)) if are_keys else outputs
    if container is None:
        return items[0]
    return container(items) if container in (tuple, list) else container(*items)
