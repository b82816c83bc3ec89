"""Turns one op into primitives: once for each rank if it is mirrored, and once for each item of a list."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.builder.catalogue import OpType
from nkern.infer.builder.entries import Content, JobTensor, Reference
from nkern.infer.errors import ArgumentTypeError, DTypeError, JobError, PlacementError, ShapeError
from nkern.infer.functions.arithmetic import moved
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, per_mesh_axis
from nkern.infer.layout.spec import TensorSpec, joined_cuts
from nkern.infer.layout.traffic import refuse_transfer
from nkern.infer.primitives.parts import Join, Part, part_spec

# Each rank's content, and the placement on which they are mirrored, if they are.
Made = tuple[list[Content], Placement | None]


def operands(kind: OpType, inputs: Sequence[Any], find: Callable[[Reference], JobTensor]) -> list[Any]:
    """Return a tensor, a number or None for each of an op's inputs."""
    slots = ("x",) * max(len(inputs), 1) if kind.inputs == ("*",) else kind.inputs
    if not sum(not slot.endswith("?") for slot in slots) <= len(inputs) <= len(slots):
        wanted = ", ".join(kind.inputs).replace("*", "one or more") or "none"
        raise JobError(f"{kind.name} was given {len(inputs)} inputs.", f"Its inputs are: {wanted}.", "input_count")
    scalars = getattr(kind._function, "scalar_positions", ())
    found: list[Any] = []
    for at, slot in enumerate(slots):
        x: Any = inputs[at] if at < len(inputs) else None
        x = x.item() if isinstance(x, np.generic) else x
        is_plain = (x is None and slot.endswith("?")) or (at in scalars and isinstance(x, int | float))
        if not is_plain and not isinstance(x, Reference):
            fix = "Pass a tensor of this job, or its name. An array is fed to an input op."
            raise ArgumentTypeError(f"the input {slot.rstrip('?')} is a {type(x).__name__}.", fix)
        found.append(x if is_plain else find(x))
    if slots and not any(isinstance(x, JobTensor) for x in found):
        raise ArgumentTypeError("at least one input must be a tensor.")
    return found


def source(graph: Graph, config: OpConfig, position: int) -> Made:
    """Add a constant, or an input or a variable that is the argument at `position`."""
    spec = TensorSpec.create(*(config[name] for name in ("shape", "dtype", "placement", "sbp")))
    spec = replace(spec, batch_axis=config.get("batch_axis"))
    if config.op == "variable":
        dtypes.scalar_array(config["initial"], spec.dtype)
        if spec.pending:
            raise PlacementError("a variable cannot be pending.")
        if config["trainable"] and not dtypes.is_float(spec.dtype):
            raise DTypeError(f"a variable of {spec.dtype} has no gradient.", "Pass trainable=False.")
    if 0 in config.get("host_outputs", ()):
        spec = replace(spec, placement=spec.placement.on("cpu"))
    specs = [part_spec(spec, rank) for rank in spec.placement.ranks] if config["mirrored"] else [spec]
    is_constant = config.op == "constant"
    made: list[Content] = [
        graph.full(x, config["value"]) if is_constant else graph.input(x, Leaf(position)) for x in specs
    ]
    return made, spec.placement if config["mirrored"] else None


def apply(kind: OpType, config: OpConfig, operands: Sequence[Any]) -> Made:
    """Add an op of tensors, numbers and None."""
    tensors = [x for x in operands if isinstance(x, JobTensor)]
    if len({x.is_mirrored for x in tensors}) > 1:
        fix = "Convert some with a to_mirrored or to_global op."
        raise JobError("mirrored and global tensors cannot be mixed.", fix, "mirrored_and_global")
    mirrored_on = tensors[0]._mirrored_on
    if any(x._mirrored_on is not mirrored_on for x in tensors):
        raise PlacementError("the operands are mirrored on different placements.")
    if kind.name in ("to_mirrored", "to") and mirrored_on:
        raise JobError(f"{tensors[0].name} is mirrored.", "Convert it with a to_global op first.", "not_global")
    if kind.name == "to_mirrored":
        placement = tensors[0]._values[0].placement
        return [_each(_part, [tensors[0]._contents[0], rank]) for rank in placement.ranks], placement
    if kind.name == "to_global":
        parts = [part._contents[0] for part in tensors[0].parts]
        return [_each(_joined, [mirrored_on, config["sbp"], *parts])], None
    assert kind._function is not None
    attributes, contents = [config[name] for name in kind._order], []
    for at in range(len(tensors[0]._contents)):
        own = [x._contents[at] if isinstance(x, JobTensor) else x for x in operands]
        if kind.inputs == ("*",):
            items = [item for x in own for item in (x if isinstance(x, list) else [x])]
            contents.append(_checked(kind._function(items, *attributes)))
        else:
            contents.append(_each(kind._function, [*own, *attributes]))
    return contents, mirrored_on


def _each(function: Callable[..., Any], arguments: Sequence[Any]) -> Content:
    lengths = {len(x) for x in arguments if isinstance(x, list)}
    if len(lengths) > 1:
        raise ShapeError(f"the lists have different lengths: {sorted(lengths)}.")
    if not lengths:
        return _checked(function(*arguments))
    return _checked([function(*(x[at] if isinstance(x, list) else x for x in arguments)) for at in range(min(lengths))])


def _checked(made: Any) -> Content:
    if isinstance(made, list):
        if any(isinstance(x, list) for x in made):
            raise ArgumentTypeError("a list cannot hold lists.", "Take one item first, with a list_item op.")
        if len({(x.ndim, x.dtype, x.placement) for x in made}) > 1:
            raise ShapeError("a list's tensors must have one number of axes, one dtype and one placement.")
    # An op that changes nothing still gives a tensor of its own, which has its own gradient.
    return [x.graph.alias(x) for x in made] if isinstance(made, list) else made.graph.alias(made)


def _part(x: Value, rank: int) -> Value:
    if x.spec.boxing_disabled:
        refuse_transfer(x.resolved or x.spec, (x.resolved or x.spec).resolved())
    # Another op may have had a pending tensor reduced to a split, which must not change what its parts are.
    return x.graph.add(Part(rank), [x.graph.box(x, x.spec.resolved())])


def _joined(placement: Placement, sbp: Any, *parts: Value) -> Value:
    """Under B it is the first rank's part, so that the result is one value even if the parts differ."""
    first, entries = parts[0], per_mesh_axis(sbp, placement.ndim)
    if all(entry is B for entry in entries):
        return moved(first, placement, B)
    if B in entries:
        raise PlacementError(f"parts cannot be joined as {entries}.", "Use B on every mesh axis or on none.")
    spec = TensorSpec.create(first.shape, first.dtype, placement, entries)
    cuts = joined_cuts(spec, dict(zip(placement.ranks, (x.shape for x in parts), strict=True)))
    if None in cuts:
        raise ShapeError(f"parts of shapes {[x.shape for x in parts]} cannot be joined as {entries}.")
    flags = {"batch_axis": first.spec.batch_axis, "boxing_disabled": first.spec.boxing_disabled}
    return first.graph.add(Join(replace(spec.cut_at(cuts), **flags)), parts)  # type: ignore[arg-type]
