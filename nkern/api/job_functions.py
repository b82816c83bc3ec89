"""The public functions as a job's op types, and the tracing that applies one to a job's values.

It is the `Functions` that `infer.builder.op_types` asks for. A type's inputs and attributes are read from the
function's signature, so a new public function is an op type with nothing added here.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import nkern as nk
from nkern.api import custom
from nkern.api.job_ops import WRITTEN, special_type
from nkern.api.namespaces import NAMESPACES, is_op, public_functions
from nkern.api.public import TensorLike
from nkern.infer.builder.op_types import STRUCTURAL, Called, Function, OpType, make_type
from nkern.infer.functions.random_keys import Key
from nkern.infer.functions.registry import alternatives
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.runtime import tape
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, current_trace

_DATA_DEPENDENT = (
    *("nonzero", "flatnonzero", "argwhere"),
    *("unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
)
_TRANSFORMS = ("vmap", "vjp", "jvp", "jacobian", "hessian")
# Why a public function is not an op type. Any other that is not takes or gives something other than tensors.
_REASONS = {
    **dict.fromkeys(_DATA_DEPENDENT, "its result's shape depends on the data. Compute with a mask instead."),
    **dict.fromkeys(("from_local", "map_shards"), "it works on shards. A job's are its mirrored tensors."),
    **dict.fromkeys(("grad", "value_and_grad"), "it transforms a function. Use the job's train() and watch()."),
    **dict.fromkeys(_TRANSFORMS, "it transforms a function. Build the job with nk.jit(f).job(*args)."),
    **dict.fromkeys(("cond", "fori_loop", "while_loop"), "it traces functions. Use nk.scan, or nk.jit(f).job(*args)."),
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


def _public(name: str) -> Function | None:
    """Return the function of a name. A bare one is that of the first namespace that has it."""
    namespace, _, name = name.rpartition(".")
    modules = (getattr(nk, x) if x else nk for x in NAMESPACES if namespace in ("", x))
    found = (getattr(module, name) for module in modules if name in module.__all__ and name not in _DATA_DEPENDENT)
    return next(filter(is_op, found), None)


def _shortest(name: str) -> str:
    """Return a type's own name, which has the namespace only if the bare name is another function's."""
    bare = name.rpartition(".")[2]
    return bare if _public(bare) is _public(name) else name


def _input_entry(parameter: inspect.Parameter) -> str:
    """Return a parameter's entry in `OpType.inputs`, or "" if it takes no tensor."""
    if parameter.annotation == Sequence[TensorLike] or parameter.kind is parameter.VAR_POSITIONAL:
        return "*"
    if TensorLike not in alternatives(parameter.annotation):
        return ""
    name = {"x1": "a", "x2": "b"}.get(parameter.name, parameter.name)
    return name if parameter.default is parameter.empty else f"{name}?"


@functools.lru_cache(maxsize=1024)
def _built_in(name: str) -> OpType | None:
    function = WRITTEN.get(name) or _public(name)
    if function is None:
        return None
    if name != _shortest(name):
        return _built_in(_shortest(name))
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    operands = list(filter(_input_entry, parameters))
    positional = [x for x in operands if x.kind is not x.KEYWORD_ONLY]
    entries = _KEPT_INPUTS.get(name) or map(_input_entry, positional)
    inputs = {x.name: entry for x, entry in zip(positional, entries, strict=True)}
    renamed = _KEPT_NAMES.get(name, {})
    data = [renamed.get(x.name, x.name) for x in operands if x not in positional]
    defaults = _KEPT_DEFAULTS.get(name, {})
    return make_type(name, function, parameters, inputs, data=data, renamed=renamed, defaults=defaults)


def _users_name(op: custom.Op) -> str:
    name = op.__name__
    return f"op.{name}" if name in WRITTEN or name in STRUCTURAL or _public(name) else name


def _users_type(op: custom.Op) -> OpType:
    inputs = {name: name for name in op._operands}
    return make_type(_users_name(op), op, op.__signature__.parameters.values(), inputs, hosted=op._host_arguments)


def _users_ops() -> dict[str, custom.Op]:
    """Return the user's ops by the names of their routines, the latest first."""
    return {name: op for name, op in reversed(list(custom.OPS.items())) if not name.startswith("special.")}


def type_names() -> list[str]:
    """Return the names of the types, with those of the user's ops. SciPy's functions are found but not listed."""
    public = [_shortest(name) for name in public_functions() if name not in _DATA_DEPENDENT]
    return list(dict.fromkeys([*public, *WRITTEN, *map(_users_name, _users_ops().values())]))


def type_named(name: str) -> OpType | None:
    """Return a type. Of a user's ops that have one name, it is the latest."""
    found = _built_in(name)
    if found is not None:
        return found
    for routine, op in _users_ops().items():
        if name in (routine, op.__name__, f"op.{op.__name__}"):
            return _users_type(op)
    return special_type(name.removeprefix("special."))


def type_of(function: Function) -> OpType | None:
    """Return the type that applies a public function or a user's op."""
    if isinstance(function, custom.Op):
        return _users_type(function)
    name = getattr(function, "__name__", "")
    if name in WRITTEN and function is getattr(nk, name, None):
        return _built_in(name)
    for namespace in NAMESPACES:
        if function is _public(f"{namespace}.{name}"):
            return _built_in(f"{namespace}.{name}")
    is_special = name.isidentifier() and function is getattr(nk.special, name, None)
    return special_type(name) if is_special else None


def why_no_type(name: str) -> str | None:
    """Return why a public function is not an op type, or None if there is no such function."""
    is_public = name in dir(nk) and inspect.isfunction(getattr(nk, name))
    return _REASONS.get(name, "it does not compute tensors from tensors.") if is_public else None


@contextlib.contextmanager
def tracing(graph: Graph, capture: Callable[[object], int] = lambda _: 0) -> Iterator[None]:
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
    return type(x)(map(_with_tensors, x)) if type(x) is tuple or type(x) is list else x


def _packed(container: Any, are_keys: bool, outputs: Sequence[object]) -> object:
    items = list(map(Key, outputs)) if are_keys else outputs
    if container is None:
        return items[0]
    return container(items) if container in (tuple, list) else container(*items)
