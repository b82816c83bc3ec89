"""Completes and infers one op, outside any job."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from nkern.infer.arguments import Shape
from nkern.infer.builder import applying, op_types
from nkern.infer.builder.op_types import SOURCES, STRUCTURAL, Function, OpType, find_type, tensor_count
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    Error,
    TracingError,
    UnsupportedError,
    located,
)
from nkern.infer.functions.einsum import parsed
from nkern.infer.ir.builtin import Box, Input
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.inference import infer
from nkern.infer.ir.op import OPS, Factored, Rule, rules, stored_name
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B, P, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.overrides import Overriding
from nkern.infer.passes.planner import make_plan
from nkern.infer.primitives.configs import primitive
from nkern.infer.primitives.parts import part_spec

# The most combinations of inputs' SBPs that `layout_rules` tries.
_TRIED = 4096
# The most axes of an input on which `complete_config` tries an op, and the dtypes of the first input and the others.
_TRIAL_AXES = 16
_TRIAL_DTYPES = (("float32", "float32"), ("float32", "int64"), ("int64", "float32"))


@dataclass(frozen=True, eq=False)
class ResultsSignature(OpSignature):
    """The signature of an op that has several results, or none. A watcher's `output` is its input."""

    results: tuple[TensorSpec, ...]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Every result."""
        return self.results


@located
def complete_config(op: str | OpConfig | Function, /, **attributes: Any) -> OpConfig:
    """Return an op's configuration, with its defaults and its values checked. A source's layout comes from the scope.

    Any op also takes a `placement` to run on; `host_inputs` and `host_outputs`, the positions of tensors to keep in the
    host's memory; and `output`, the position of the one result to keep. An input that is a number or an array may be
    given by its name.
    """
    kind, config = _completed(op, attributes)
    if not kind._slots(config) and not tensor_count(config):
        return _applied(kind, config, [])[1].config
    _check_by_trial(kind, config)
    return config


def _check_by_trial(kind: OpType, config: OpConfig) -> None:
    """Raise the error that an op's own checks find in its attributes, whatever its inputs are.

    The op is tried on inputs of several shapes. An error is the attributes' if every shape gives it, or if it is about
    an argument's value and several shapes give it. Any other may be the fault of the trial, and waits for real inputs.
    """
    if kind.name == "einsum":
        terms = config["subscripts"].replace(" ", "").partition("->")[0].split(",")
        parsed(config["subscripts"], [len(term.replace("...", "")) for term in terms])
    if kind.inputs == ("*",) or kind.name in STRUCTURAL or tensor_count(config):
        return
    own = {name: x for name, x in config.attributes if name in kind._parameters or name == "output"}
    # The defaults are right, but `split` needs one of two attributes.
    has_defaults = kind.name != "split" and all(x == kind.defaults.get(name, ...) for name, x in own.items())
    if own.get("placement") or own.get("sbp") or has_defaults:
        return
    config = OpConfig.of(kind.name, **own)
    count = sum(not slot.endswith("?") for slot in kind._slots(config))
    # An attribute may name, count or list more axes than most inputs have.
    lengths = [len(x) if isinstance(x, tuple) else abs(x) + 1 for x in own.values() if isinstance(x, tuple | int)]
    ndims = [ndim for ndim in sorted({1, 2, 3, 4, *lengths}) if 0 < ndim <= _TRIAL_AXES]
    shapes = [(extent,) * ndim for ndim in ndims for extent in (3, 4)]
    errors: dict[str, dict[Shape, Error]] = {}
    for shape, (first, rest) in itertools.product(shapes, _TRIAL_DTYPES):
        specs = [TensorSpec.create(shape, rest if at else first, Placement("cpu", [0]), B) for at in range(count)]
        try:
            _applied(kind, config, specs)
        except (DTypeError, TracingError):
            continue
        except Error as error:
            errors.setdefault(error.cause, {})[shape] = error
        else:
            return
    for by_shape in errors.values():
        found = next(iter(by_shape.values()))
        # The number of results may follow the shape, as that of `unstack` does.
        is_about_value = type(found) is ArgumentError and "output" not in own
        if len(by_shape) == len(shapes) or (len(by_shape) > 1 and is_about_value):
            # The trial's inputs would mean nothing to the caller.
            found._operands = ()
            raise found


def _completed(op: object, attributes: dict[str, Any]) -> tuple[OpType, OpConfig]:
    kind = find_type(op)
    tensors: list[Overriding] = []
    config = op_types.completed(kind, op._by_name | attributes if isinstance(op, OpConfig) else attributes, tensors)
    if tensors:
        raise ArgumentTypeError("a configuration cannot hold a job's tensor.", "Pass it to add_op.")
    return kind, config


@located
def infer_op(config: OpConfig, upstream: Sequence[TensorSpec | None] = ()) -> OpSignature:
    """Return the signature of an op whose inputs were produced as `upstream`, which is empty for a source.

    The op is one of `op_types()` or a primitive. None stands for an optional input that is left out.
    """
    specs = _specs(config, upstream)
    if _is_primitive(config):
        op, output = primitive(config)
        return infer(op, tuple(specs), output)
    inputs, applied = _applied(*_completed(config, {}), upstream)
    needs = tuple(spec if spec.mirrored else _needed(x.first) for spec, x in zip(specs, inputs, strict=True))
    tensors = [x.item(at) for x in applied.outputs for at in range(len(x.rows[0]))]
    results = tuple(x.spec for x in tensors)
    if len(results) == 1:
        return OpSignature(needs, results[0])
    if not results and not needs:
        raise ArgumentError(f"this {config.op} op has neither inputs nor results.")
    return ResultsSignature(needs, (*results, *needs)[0], results)


def _specs(config: object, upstream: object) -> list[TensorSpec]:
    if not isinstance(config, OpConfig):
        raise ArgumentTypeError(f"{config!r:.60} is not an op's configuration.", "Make one with complete_config.")
    if not isinstance(upstream, list | tuple) or not all(isinstance(x, TensorSpec | None) for x in upstream):
        raise ArgumentTypeError(f"upstream is {upstream!r:.60}.", "Pass a list with a TensorSpec for each input.")
    return [x for x in upstream if x is not None]


def _is_primitive(config: OpConfig) -> bool:
    """A few names, such as "matmul" and "slice", are both. The attributes then tell which is meant."""
    if config.op not in OPS:
        return False
    kind = op_types.op_types().get(config.op)
    own = {OPS[config.op].output_attribute, *map(stored_name, fields(OPS[config.op]))}
    return kind is None or any(name in own and name not in kind._parameters for name, _ in config.attributes)


def _applied(
    kind: OpType, config: OpConfig, upstream: Sequence[TensorSpec | None]
) -> tuple[list[JobValue], applying.Applied]:
    """Add an op to a graph of its own, and return its input tensors and itself."""
    graph = Graph()
    graph.begin(kind.name)
    given = [None if spec is None else _input(graph, spec) for spec in upstream]
    operands = applying.padded(kind, config, given)
    inputs = [x for x in given if x is not None]
    if kind.name in SOURCES:
        return inputs, applying.source(graph, kind, config, operands, 0)
    with op_types.functions().tracing(graph):
        return inputs, applying.apply(graph, kind, config, operands)


def _input(graph: Graph, spec: TensorSpec) -> JobValue:
    if not spec.mirrored:
        return JobValue.of(graph.input(spec, Leaf(0)))
    whole = replace(spec, mirrored=False)
    rows = tuple((graph.input(part_spec(whole, rank), Leaf(0)),) for rank in spec.placement.ranks)
    return JobValue(rows, mirrored_on=spec.placement)


def _needed(x: Value) -> TensorSpec:
    """Return the first other layout in which a primitive takes an input, or else its own."""
    for value in x.graph.values:
        for operand, need in zip(value.inputs, value.signature.inputs, strict=True):
            if operand is x and not same_layout(need, x.spec):
                return need
    return x.spec


@located
def layout_rules(config: OpConfig, upstream: Sequence[TensorSpec | None]) -> list[Rule]:
    """Return the ways in which an op can run along one mesh axis. A mesh takes one for each of its axes.

    Those of an op type that is not a primitive are the SBPs of its inputs with which it sends nothing.
    """
    specs = _specs(config, upstream)
    if _is_primitive(config):
        op, output = primitive(config)
        if not isinstance(op, Factored):
            raise ArgumentError(f"the op {config.op!r} has no rules: its configuration states its layout.")
        return rules(op.form(specs, output))
    kind, config = _completed(config, {})
    if not specs or kind.name in ("to", "to_mirrored", "to_global") or kind.cpu_only:
        raise ArgumentError(f"the op {config.op!r} has no rules: its configuration states its layout.")
    pair = Placement("cpu", range(2))
    inputs, _ = _applied(kind, config, _laid_out(upstream, pair, [B] * len(specs)))
    values = [x.first for x in inputs]
    work = [x for x in values[0].graph.values if not isinstance(x.op, Input | Box)]
    if len(work) == 1 and isinstance(work[0].op, Factored) and list(map(id, work[0].inputs)) == list(map(id, values)):
        return rules(work[0].op.form(specs, work[0].output))
    options = [[B, *map(S, range(spec.ndim)), P] for spec in specs]
    if math.prod(map(len, options)) > _TRIED:
        raise UnsupportedError(f"{kind.name} has too many inputs for its rules to be listed.", "Ask infer_op.")
    found = (_tried(kind, config, _laid_out(upstream, pair, sbps)) for sbps in itertools.product(*options))
    return [rule for rule in found if rule is not None]


def _laid_out(
    upstream: Sequence[TensorSpec | None], placement: Placement, sbps: Sequence[SBP]
) -> list[TensorSpec | None]:
    remaining = iter(sbps)
    return [x and TensorSpec.create(x.shape, x.dtype, placement, next(remaining)) for x in upstream]


def _tried(kind: OpType, config: OpConfig, upstream: Sequence[TensorSpec | None]) -> Rule | None:
    """Return the rule of an op on two ranks, if it takes its inputs as they are and sends nothing."""
    try:
        inputs, applied = _applied(kind, config, upstream)
    except Error:
        return None
    values = [x.first for x in inputs]
    if any(_needed(x) is not x.spec for x in values):
        return None
    outputs = [x for output in applied.outputs for x in output.values]
    if make_plan(values[0].graph, outputs, 0).collectives:
        return None
    return Rule(tuple(x.sbp[0] for x in values), outputs[0].sbp[0])
