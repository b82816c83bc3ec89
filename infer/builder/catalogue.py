"""The types of op that a job takes, with their inputs and the defaults of their attributes."""

import difflib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, as_int, as_ints, as_shape
from nkern.infer.errors import ArgumentError, ArgumentTypeError, JobError, ShapeError, located
from nkern.infer.functions import arithmetic, histograms, nn, registry, shapes
from nkern.infer.ir.graph import Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.placement import as_placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.elementwise import astype, where
from nkern.infer.primitives.movement import along

# Stands for the default of an attribute that has none.
_REQUIRED: Any = ...


@dataclass(frozen=True)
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
    # Called with the inputs and then the attributes, in this order. The builder itself makes an op that has none.
    _function: Callable[..., Any] | None = field(repr=False)
    _order: tuple[str, ...] = field(repr=False)

    @property
    def host_arguments(self) -> tuple[str, ...]:
        """The inputs that its kernel reads from the host's memory."""
        return self.inputs if self.cpu_only else ()


_TYPES: dict[str, OpType] = {}


def _add(name: str, inputs: str, function: Any, /, cpu_only: bool = False, **attributes: Any) -> None:
    function = (getattr(function, "declaration", None) and function.declaration.apply) or function
    required = tuple(key for key, default in attributes.items() if default is _REQUIRED)
    defaults = MappingProxyType({key: default for key, default in attributes.items() if key not in required})
    _TYPES[name] = OpType(name, tuple(inputs.split()), required, defaults, cpu_only, function, tuple(attributes))


def _item(items: list[Value], index: int) -> Value:
    if not -len(items) <= (index := as_int(index, "index")) < len(items):
        raise ArgumentError(f"a list of {len(items)} has no item {index}.")
    return items[index]


def _split(x: Value, sizes: Any, axis: int) -> list[Value]:
    sizes, axis = as_ints(sizes, "each of sizes"), as_axis(axis, x.ndim)
    if min(sizes, default=-1) < 0 or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"sizes {sizes} do not add up to the {x.shape[axis]} of axis {axis}.")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, start, stop) for start, stop in bounds]


def _slice(x: Value, start: Any, stop: Any, step: Any, axis: int) -> Value:
    return x[(*[slice(None)] * as_axis(axis, x.ndim), slice(start, stop, step))]


_SOURCE: dict[str, Any] = {
    "shape": _REQUIRED,
    "dtype": dtypes.float32,
    "placement": None,
    "sbp": None,
    "mirrored": False,
}
_add("input", "", None, **_SOURCE, batch_axis=0)
_add("variable", "", None, **_SOURCE, initial=0.0, trainable=True)
_add("constant", "", None, **_SOURCE, value=_REQUIRED)
_add("to_mirrored", "x", None)
_add("to_global", "x", None, sbp=_REQUIRED)
_add("watch", "x", None, cpu_only=True)
_add("watch_gradient", "x", None, cpu_only=True)
_add("to", "x", arithmetic.moved, placement=None, sbp=None)
_add("disable_boxing", "x", arithmetic.disable_boxing, disabled=True)
_add("stop_gradient", "x", lambda x: x.graph.stopped(x))
_add("make_list", "*", list)
_add("list_item", "*", _item, index=_REQUIRED)
_add("split", "x", _split, sizes=_REQUIRED, axis=0)
_add("concat", "*", lambda x, axis: shapes.concat(x, axis), axis=0)
_add("stack", "*", lambda x, axis: shapes.stack(x, axis), axis=0)
for _name, _declared in arithmetic.ELEMENTWISE.items():
    if _name not in ("clip", "round"):
        _add(_name, "x" if len(_declared.operands) == 1 else "a b", _declared.apply)
_add("round", "x", lambda x: arithmetic.round_(x))
_add("where", "condition a b", where)
_add("clip", "x min? max?", arithmetic.takes((1, 2), (1, 2))(lambda x, low, high: arithmetic.clip(x, low, high)))
_add("astype", "x", astype, dtype=_REQUIRED)


def _add_declared(name: str, inputs: str, **attributes: Any) -> None:
    found = registry.find(name) or registry.find(f"linalg.{name}") or registry.find(f"fft.{name}")
    assert found is not None
    declaration = registry.find("linalg.diagonal") if name == "diagonal" else found
    assert declaration is not None

    def function(*arguments: Any) -> Any:
        count = len(arguments) - len(attributes)
        given = dict(zip(attributes, arguments[count:], strict=True))
        operands = arguments[0] if inputs == "*" else arguments[:count]
        operands = (*operands, given["value"]) if name == "pad" else operands
        results = declaration.apply(*operands, *(given.get(x.name, x.default) for x in declaration.options))
        return _item(list(results), given["output"]) if "output" in given else results

    vars(function).update(vars(declaration.apply))
    del vars(function)["declaration"]
    _add(name, inputs, function, **attributes)


for _name in ("sum", "prod"):
    _add_declared(_name, "x", axis=None, dtype=None, keepdims=False)
for _name, _truth in (("max", "any"), ("min", "all")):
    _add_declared(_name, "x", axis=None, keepdims=False)
    _add_declared(f"arg{_name}", "x", axis=None, keepdims=False)
    _add_declared(_truth, "x", axis=None, keepdims=False)
for _name in ("var", "std"):
    _add_declared(_name, "x", axis=None, correction=0.0, keepdims=False)
_add_declared("mean", "x", axis=None, keepdims=False)
_add_declared("matmul", "a b")
_add_declared("vecdot", "a b", axis=-1)
_add_declared("tensordot", "a b", axes=2)
_add_declared("reshape", "x", shape=_REQUIRED)
_add_declared("transpose", "x", axes=None)
_add_declared("broadcast_to", "x", shape=_REQUIRED)
_add_declared("expand_dims", "x", axis=0)
_add_declared("squeeze", "x", axis=None)
_add("slice", "x", _slice, start=None, stop=None, step=None, axis=0)
_add_declared("take", "x indices", axis=None)
_add_declared("take_along_axis", "x indices", axis=-1)
_add_declared("flip", "x", axis=None)
_add_declared("roll", "x", shift=_REQUIRED, axis=None)
_add_declared("tile", "x", reps=_REQUIRED)
_add_declared("pad", "x", pad_width=_REQUIRED, mode="constant", value=0)
_add_declared("diff", "x prepend? append?", axis=-1, n=1)
_add_declared("tril", "x", k=0)
_add_declared("triu", "x", k=0)
_add_declared("diagonal", "x", offset=0)
for _name in ("sum", "prod"):
    _add_declared(f"cumulative_{_name}", "x", axis=None, dtype=None, include_initial=False)
for _name in ("sort", "argsort"):
    _add_declared(_name, "x", axis=-1, descending=False)
_add_declared("top_k", "x", k=_REQUIRED, axis=-1, mode="largest", output=0)
_add_declared("searchsorted", "line x sorter?", side="left")
_add_declared("count_nonzero", "x", axis=None, keepdims=False)
_add("segment_sum", "data ids", histograms.segment_sum, num_segments=_REQUIRED)
_add("bincount", "x weights?", histograms.bincount, length=_REQUIRED)
_add_declared("quantile", "x q", axis=None, method="linear", keepdims=False)
_add_declared("einsum", "*", subscripts=_REQUIRED)
_add_declared("vector_norm", "x", axis=None, keepdims=False, ord=2)
_add_declared("solve", "a b")
_add_declared("cholesky", "x", upper=False)
for _name in ("inv", "det", "eigvalsh", "svdvals"):
    _add_declared(_name, "x")
for _name in ("eigh", "slogdet"):
    _add_declared(_name, "x", output=0)
_add_declared("qr", "x", mode="reduced", output=0)
_add_declared("svd", "x", full_matrices=True, output=0)
for _name in ("fft", "ifft", "rfft", "irfft"):
    _add_declared(_name, "x", n=None, axis=-1, norm="backward")
for _name in ("relu", "sigmoid", "silu"):
    _add(_name, "x", getattr(nn, _name))
for _name in ("softmax", "log_softmax"):
    _add(_name, "x", getattr(nn, _name), axis=-1)
_add("logsumexp", "x", nn.logsumexp, axis=-1, keepdims=False)
_add("gelu", "x", nn.gelu, approximate="none")
_add("layer_norm", "x weight? bias?", nn.layer_norm, eps=1e-5)
_add("rms_norm", "x weight?", nn.rms_norm, eps=1e-6)
_add("attention", "q k v mask?", nn.attention, scale=None, causal=False)
_add("rotary", "x positions frequencies?", nn.rotary, base=10000.0)
_add("embedding", "ids table", nn.embedding, padding_idx=None)
_add("cross_entropy", "logits targets", nn.cross_entropy, ignore_index=-100, reduction="mean")

# The attributes that are numbers, and those that are flags.
_NUMBERS = ("eps", "scale", "initial", "value", "correction", "ord")
_FLAGS = (
    "mirrored",
    "trainable",
    "keepdims",
    "causal",
    "disabled",
    "descending",
    "include_initial",
    "skip_nan",
    "upper",
    "full_matrices",
)


def op_types() -> Mapping[str, OpType]:
    """Return every type of op, by name."""
    return MappingProxyType(_TYPES)


def find_type(name: Any) -> OpType:
    """Return one type of op."""
    if not isinstance(name, str) or name not in _TYPES:
        near = difflib.get_close_matches(str(name)[:40], _TYPES, 1)
        fix = f"Did you mean {near[0]!r}?" if near else "infer.op_types() lists them."
        raise JobError(f"there is no op type {name!r:.60}.", fix, "op_type_not_found")
    return _TYPES[name]


@located
def complete_config(op: str | OpConfig, /, **attributes: Any) -> OpConfig:
    """Return an op's configuration, checked and with its defaults. A source's layout comes from the scope.

    Any op also takes `host_inputs` and `host_outputs`, the positions of tensors to keep in the host's memory.
    """
    if isinstance(op, OpConfig):
        attributes, op = {**dict(op.attributes), **attributes}, op.op
    kind = find_type(op)
    pinned = {
        name: as_ints(attributes.pop(name), name) for name in ("host_inputs", "host_outputs") if name in attributes
    }
    listed = f"Its attributes are: {', '.join(kind._order) or 'none'}."
    if unknown := attributes.keys() - kind._order:
        raise JobError(f"{op} has no attribute {min(unknown)!r:.60}.", listed, "attribute_not_found")
    if missing := set(kind.required) - attributes.keys():
        raise JobError(f"{op} needs the attribute {min(missing)!r}.", listed, "attribute_missing")
    found = {name: _plain(name, x, kind) for name, x in {**kind.defaults, **attributes}.items()}
    if not kind.inputs:
        shape, mirrored = as_shape(found["shape"]), found["mirrored"]
        sbp = found["sbp"] or (B if mirrored else None)
        spec = TensorSpec.create(shape, found["dtype"], found["placement"], sbp, mirrored)
        found.update(shape=shape, dtype=spec.dtype, placement=spec.placement, sbp=spec.sbp)
        if found.get("batch_axis") is not None:
            is_default = not shape and "batch_axis" not in attributes
            found["batch_axis"] = None if is_default else as_axis(found["batch_axis"], len(shape))
    return OpConfig.of(op, **found, **pinned)


def _plain(name: str, x: Any, kind: OpType) -> Any:
    x = x.tolist() if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.size <= 64) else x
    if x is None and kind.defaults.get(name, _REQUIRED) is None:
        return None
    if name in ("dtype", "placement"):
        return dtypes.as_dtype(x) if name == "dtype" else as_placement(x)
    if (name in _NUMBERS and not isinstance(x, int | float)) or (name in _FLAGS and not isinstance(x, bool)):
        wanted = "a bool" if name in _FLAGS else "a number; an array is fed at a launch"
        raise ArgumentTypeError(f"{name} is {x!r:.60}.", f"It must be {wanted}.")
    return _frozen(x, 2)


def _frozen(x: Any, depth: int) -> Any:
    if isinstance(x, list | tuple | range) and depth:
        return tuple(_frozen(item, depth - 1) for item in x)
    return x.item() if isinstance(x, np.generic) else x
