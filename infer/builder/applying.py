"""Turns one op into primitives: once for each rank if it is mirrored, and once for each item of a list."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.builder import memory, op_types, sources
from nkern.infer.builder.attributes import ArrayLiteral, TensorAttribute
from nkern.infer.builder.op_types import STRUCTURAL, Called, OpType, tensor_count, with_attributes
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import ArgumentError, ArgumentTypeError, JobError, PlacementError, ShapeError
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.memory_types import MemoryTypes
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, SBPLike, per_mesh_axis
from nkern.infer.layout.scopes import current_scope, scope, stated_placement
from nkern.infer.layout.spec import TensorSpec, joined_cuts
from nkern.infer.layout.traffic import refuse_transfer
from nkern.infer.primitives.parts import Join, Part

# The types whose results are the items of one list, rather than several outputs.
_GIVE_LISTS = ("make_list", "split")

_Input = TypeVar("_Input")


class Applied(NamedTuple):
    """An op whose primitives have been added.

    Attributes:
        config: with the layout that a source took from the scope.
        called: what its function returned for the first part and item.
        initial: what it starts as, if it is a variable.
    """

    config: OpConfig
    outputs: list[JobValue]
    placement: Placement
    memory_types: MemoryTypes
    called: Called | None = None
    initial: JobValue | None = None


def padded(kind: OpType, config: OpConfig, inputs: Sequence[_Input | None]) -> list[_Input | None]:
    """Return an op's inputs with None for those that were left out, having checked their number."""
    slots = kind._slots(config)
    count = len(inputs) - tensor_count(config)
    if slots == ["*"]:
        slots = ["x"] * max(count, 1)
    if not sum(not slot.endswith("?") for slot in slots) <= count <= len(slots):
        wanted = ", ".join(kind.inputs).replace("*", "one or more") or "none"
        raise JobError(f"{kind.name} was given {count} inputs.", f"Its inputs are: {wanted}.", "input_count")
    found = [*inputs[:count], *[None] * (len(slots) - count)]
    for slot, x in zip(slots, found, strict=True):
        if x is None and not slot.endswith("?"):
            raise ArgumentTypeError(f"the input {slot} is None.", "Pass a tensor of this job, or its name.")
    return [*found, *inputs[count:]]


def in_scope(kind: OpType, config: OpConfig, operands: Sequence[object]) -> OpConfig:
    """Return a configuration with the scope's placement, if that is another than its operands'.

    As in OneFlow, an op stays with an operand whose boxing is disabled. So it does with parts that cannot be moved.
    """
    placement, tensors = stated_placement.get(), tensors_in(operands)
    if placement is None or config.get("placement") is not None or kind.cpu_only:
        return config
    if tensors and all(x.placement is placement for x in tensors):
        return config
    has_own = "placement" in kind.defaults
    for x in tensors:
        if x.spec.boxing_disabled or (x.mirrored_on and (has_own or x.mirrored_on.size != placement.size)):
            return config
    return with_attributes(config, placement=placement)


def apply(graph: Graph, kind: OpType, config: OpConfig, operands: Sequence[object]) -> Applied:
    """Add an op that is no input, variable or constant. Its operands are tensors, arrays, numbers and None."""
    tensors = tensors_in(operands)
    count = len(operands) - tensor_count(config)
    placement = config.get("placement")
    if placement is not None:
        # A function that has a placement of its own moves its input itself, in one step with any change of SBP.
        moving = range(count if "placement" in kind.defaults else 0, len(operands))
        operands = [_moved(x, placement) if at in moving else x for at, x in enumerate(operands)]
    elif tensors:
        placement = tensors[0].placement
    else:
        placement = current_scope().placement
        config = with_attributes(config, placement=placement)
    if kind.cpu_only:
        if not tensors:
            raise ArgumentTypeError("only a tensor can be watched.")
        return Applied(config, [], placement.on("cpu"), memory.memory_types(kind, config, operands, []))
    ready = memory.brought(kind, config, operands)
    if not tensors:
        ready = [_constant(graph, x, placement) for x in ready]
    outputs, called = _results(kind, config, ready)
    if "sbp" in kind.defaults and not tensors_in(operands[:count]) and not outputs[0].mirrored_on:
        config = with_attributes(config, placement=placement, sbp=outputs[0].first.sbp)
    if config.get("output") is not None and "output" not in kind._parameters:
        outputs = [outputs[_checked_index(config["output"], len(outputs), "an op with {} outputs has no output {}.")]]
    return _settled(kind, config, operands, outputs, placement, called)


def source(
    graph: Graph,
    kind: OpType,
    config: OpConfig,
    tensors: Sequence[object],
    position: int,
    shapes: Mapping[int, Shape] | None = None,
) -> Applied:
    """Add a constant, or an input or a variable that is the argument at `position`.

    `shapes` are those of a mirrored input's parts, by rank, where they are not its bound.
    """
    spec = sources.spec_of(config)
    initial = None
    if config.op == "constant":
        output = sources.filled(graph, config, spec, "value", config["value"])
    else:
        output = sources.fed(graph, config, spec, position, shapes)
    if config.op == "variable":
        content = config["initial"]
        if isinstance(content, OpConfig):
            content = _initialised(graph, content, spec)
        elif isinstance(content, TensorAttribute):
            content = tensors[content.index]
        initial = sources.filled(graph, config, spec, "initial", content)
    return _settled(kind, config, tensors, [output], config["placement"])._replace(initial=initial)


def _initialised(graph: Graph, initialiser: OpConfig, spec: TensorSpec) -> JobValue:
    """Add a source that has a variable's shape and layout, and its dtype unless the source is of integers."""
    kind = op_types.find_type(initialiser)
    if kind.name in STRUCTURAL:
        raise ArgumentError(f"a {kind.name} op cannot be an initialiser.", "Pass a number, an array or a tensor.")
    fitted: dict[str, object] = {"shape": spec.shape, "placement": spec.placement, "sbp": spec.sbp}
    if not dtypes.is_inexact(spec.dtype) or dtypes.is_inexact(initialiser.get("dtype") or spec.dtype):
        fitted["dtype"] = spec.dtype
    changed = {key: x for key, x in fitted.items() if key in kind._parameters and "shape" in kind._parameters}
    config = op_types.completed(kind, initialiser._by_name | changed, [])
    with op_types.functions().tracing(graph):
        return apply(graph, kind, config, padded(kind, config, [])).outputs[0]


def _settled(
    kind: OpType,
    config: OpConfig,
    operands: Sequence[object],
    outputs: list[JobValue],
    placement: Placement,
    called: Called | None = None,
) -> Applied:
    """Return an op that belongs to a placement, with its outputs moved to their own memory."""
    types = memory.memory_types(kind, config, operands, outputs)
    runs_on = outputs[0].placement if outputs else placement
    if placement.device == "cuda":
        outputs = memory.settled(outputs, types.outputs)
    if called and called.is_view:
        outputs = [replace(x, is_view=True) for x in outputs]
    return Applied(config, outputs, runs_on, types, called)


def tensors_in(operands: Sequence[object]) -> list[JobValue]:
    """Return the operands that are no arrays, numbers or None."""
    return [x for x in operands if isinstance(x, JobValue)]


def _constant(graph: Graph, x: object, placement: Placement) -> object:
    """With no tensor beside it, a function would keep only this rank's shard of an array, which no job can store."""
    if not isinstance(x, ArrayLiteral):
        return x
    value = sources.literal(graph, x, placement)
    return JobValue.of(graph.box(value, value.spec.moved(placement)))


def _moved(x: object, placement: Placement) -> object:
    """Return an operand on another placement. The parts of a mirrored one go to its ranks in order."""
    if not isinstance(x, JobValue) or x.placement is placement:
        return x
    is_pinned = x.is_pinned and placement.device == "cuda"
    target = placement.on("cpu") if is_pinned else placement
    if x.mirrored_on is None:
        return JobValue((_boxed(x.rows[0], target),), x.is_list, None, is_pinned)
    if x.mirrored_on.size != placement.size:
        raise PlacementError(f"{x.mirrored_on.size} mirrored parts cannot move to {placement.size} ranks.")
    pairs = zip(x.rows, target.ranks, strict=True)
    rows = tuple(_boxed(row, Placement(target.device, [rank])) for row, rank in pairs)
    return JobValue(rows, x.is_list, target, is_pinned)


def _boxed(values: Sequence[Value], placement: Placement) -> tuple[Value, ...]:
    specs = [x.spec.resolved().moved(placement) for x in values]
    for x, spec in zip(values, specs, strict=True):
        if x.spec.boxing_disabled:
            refuse_transfer(x.spec, spec)
    return tuple(x.graph.box(x, spec) for x, spec in zip(values, specs, strict=True))


def _results(kind: OpType, config: OpConfig, operands: Sequence[object]) -> tuple[list[JobValue], Called | None]:
    tensors = tensors_in(operands)
    mirrored_on = tensors[0].mirrored_on if tensors else None
    if len({x.mirrored_on is None for x in tensors}) > 1:
        fix = "Convert some with a to_mirrored or to_global op."
        raise JobError("mirrored and global tensors cannot be mixed.", fix, "mirrored_and_global")
    if any(x.mirrored_on is not mirrored_on for x in tensors):
        raise PlacementError("the operands are mirrored on different placements.")
    if kind.name in ("to_mirrored", "to_global", "make_list", "list_item") and len(tensors) < len(operands):
        raise ArgumentTypeError(f"the inputs of {kind.name} must be tensors.", "Add a constant op.")
    if kind.name == "to_global":
        return [_checked(_to_global(tensors[0], config["sbp"]))], None
    states_layout = "sbp" in kind.defaults and (config.get("sbp") or config.get("placement")) is not None
    if mirrored_on and (kind.name in ("to_mirrored", "to") or states_layout):
        raise JobError("the input is mirrored.", "Convert it with a to_global op first.", "not_global")
    if kind.name == "to_mirrored":
        return [_checked(_to_mirrored(tensors[0]))], None
    parts = [
        _calls(kind, config, [x.part(at) if isinstance(x, JobValue) else x for x in operands])
        for at in range(mirrored_on.size if mirrored_on else 1)
    ]
    if len({len(called.values) for calls in parts for called in calls}) > 1:
        raise ShapeError(f"{kind.name} gives different numbers of results for the parts or items of its input.")
    first = parts[0][0]
    is_mapped = kind.inputs != ("*",) and any(x.is_list for x in tensors)
    if kind.name in _GIVE_LISTS:
        if is_mapped:
            raise ArgumentTypeError("a list cannot hold lists.", "Take one item first, with a list_item op.")
        outputs = [JobValue(tuple(tuple(calls[0].values) for calls in parts), True, mirrored_on)]
    else:
        outputs = [
            JobValue(tuple(tuple(called.values[at] for called in calls) for calls in parts), is_mapped, mirrored_on)
            for at in range(len(first.values))
        ]
    return list(map(_checked, outputs)), first


def _calls(kind: OpType, config: OpConfig, operands: Sequence[object]) -> list[Called]:
    """Apply an op to global tensors: once to all the items if it takes any number, and otherwise once for each item."""
    if kind.inputs == ("*",):
        items = [item for x in operands for item in (x.rows[0] if isinstance(x, JobValue) else [x])]
        return [_call(kind, config, items)]
    lengths = {len(x.rows[0]) for x in tensors_in(operands) if x.is_list}
    if len(lengths) > 1:
        raise ShapeError(f"the lists have different lengths: {sorted(lengths)}.")
    return [
        _call(kind, config, [x.rows[0][at if x.is_list else 0] if isinstance(x, JobValue) else x for x in operands])
        for at in range(min(lengths, default=1))
    ]


def _call(kind: OpType, config: OpConfig, operands: Sequence[object]) -> Called:
    values = [x for x in operands if isinstance(x, Value)]
    if kind.name == "make_list":
        return Called(values, list)
    if kind.name == "list_item":
        return Called([values[_checked_index(config["index"], len(values), "a list of {} has no item {}.")]], list)
    placement = values[0].placement if values else config["placement"]
    # Only what a source leaves open comes from the user's scope, and that is then written into its configuration.
    has_input = any(isinstance(x, Value) for x in operands[: len(operands) - tensor_count(config)])
    with scope(placement, None if "sbp" in kind.defaults and not has_input else B):
        return kind._apply(config, operands)


def _checked_index(index: int, count: int, message: str) -> int:
    if not -count <= index < count:
        raise ArgumentError(message.format(count, index))
    return index


def _checked(x: JobValue) -> JobValue:
    if not x.rows[0]:
        raise ShapeError("a list must hold at least one tensor.")
    if any(len({(item.ndim, item.dtype, item.placement) for item in row}) > 1 for row in x.rows):
        raise ShapeError("a list's tensors must have one number of axes, one dtype and one placement.")
    if len({item.ndim for item in x.values}) > 1:
        raise ShapeError("the parts of a mirrored tensor must have one number of axes.")
    # An op that changes nothing still gives a tensor of its own, which has its own gradient.
    return x.mapped(x.first.graph.alias)


def _to_mirrored(x: JobValue) -> JobValue:
    placement = x.first.placement
    rows = tuple(tuple(_part(item, rank) for item in x.rows[0]) for rank in placement.ranks)
    return JobValue(rows, x.is_list, placement)


def _part(x: Value, rank: int) -> Value:
    if x.spec.boxing_disabled:
        refuse_transfer(x.resolved or x.spec, (x.resolved or x.spec).resolved())
    # Another op may have had a pending tensor reduced to a split, which must not change what its parts are.
    return x.graph.add(Part(rank), [x.graph.box(x, x.spec.resolved())])


def _to_global(x: JobValue, sbp: SBPLike) -> JobValue:
    if x.mirrored_on is None:
        raise JobError("the input is global, so it has no parts.", "Add a to_mirrored op.", "not_mirrored")
    return JobValue((tuple(_joined(x.mirrored_on, sbp, parts) for parts in zip(*x.rows, strict=True)),), x.is_list)


def _joined(placement: Placement, sbp: SBPLike, parts: Sequence[Value]) -> Value:
    """Under B it is the first rank's part, so that the result is one value even if the parts differ."""
    first, entries = parts[0], per_mesh_axis(sbp, placement.ndim)
    if all(entry is B for entry in entries):
        return first.graph.box(first, first.spec.moved(placement, B))
    if B in entries:
        raise PlacementError(f"parts cannot be joined as {entries}.", "Use B on every mesh axis or on none.")
    spec = TensorSpec.create(first.shape, first.dtype, placement, entries)
    cuts = joined_cuts(spec, dict(zip(placement.ranks, (x.shape for x in parts), strict=True)))
    if None in cuts:
        raise ShapeError(f"parts of shapes {[x.shape for x in parts]} cannot be joined as {entries}.")
    joined = replace(spec.cut_at(cuts), batch_axis=first.spec.batch_axis, boxing_disabled=first.spec.boxing_disabled)
    return first.graph.add(Join(joined), parts)
