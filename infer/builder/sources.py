"""The ops that read no tensor: inputs, variables and constants."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, broadcast_shapes
from nkern.infer.builder.attributes import ArrayLiteral
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import ArgumentTypeError, DTypeError, JobError, PlacementError, ShapeError
from nkern.infer.functions.shapes import broadcast_to
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.parts import part_spec


def spec_of(config: OpConfig) -> TensorSpec:
    """Return the spec that a source's configuration states."""
    spec = TensorSpec.create(config["shape"], config["dtype"], config["placement"], config["sbp"])
    if 0 in config.get("host_outputs", ()):
        spec = replace(spec, placement=spec.placement.on("cpu"))
    return replace(spec, batch_axis=config.get("batch_axis"))


def _made(
    config: OpConfig, spec: TensorSpec, make: Callable[[TensorSpec], Value], shapes: Mapping[int, Shape] | None = None
) -> JobValue:
    if not config["mirrored"]:
        return JobValue.of(make(spec))
    wholes = {rank: resized(spec, shapes[rank]) if shapes else spec for rank in spec.placement.ranks}
    return JobValue(tuple((make(part_spec(x, rank)),) for rank, x in wholes.items()), mirrored_on=spec.placement)


def resized(spec: TensorSpec, shape: Shape) -> TensorSpec:
    """Return a spec that is not split, with another shape."""
    return spec.cut_at([(0, extent) for extent in shape])


def fed(
    graph: Graph, config: OpConfig, spec: TensorSpec, position: int, shapes: Mapping[int, Shape] | None
) -> JobValue:
    """Add an input or a variable, which is the argument at `position`."""
    if config.op == "variable":
        if spec.pending:
            raise PlacementError("a variable cannot be a partial sum (P).")
        if config["trainable"] and not dtypes.is_float(spec.dtype):
            raise DTypeError(f"a variable of {spec.dtype} has no gradient.", "Pass trainable=False.")
    return _made(config, spec, lambda spec: graph.input(spec, Leaf(position)), shapes)


def filled(graph: Graph, config: OpConfig, spec: TensorSpec, name: str, content: object) -> JobValue:
    """Add a source's values, from what its attribute `name` holds: a number, an array or a tensor."""
    if isinstance(content, int | float | complex):
        return _made(config, spec, lambda spec: graph.full(spec, content))
    if isinstance(content, ArrayLiteral):
        return _made(config, spec, lambda spec: _fitted(name, literal(graph, content, spec.placement), spec))
    if not isinstance(content, JobValue) or content.is_list:
        wanted = "a number or an array" if config.op == "constant" else "a number, an array, a tensor or a function"
        raise ArgumentTypeError(f"{name} is {content!r:.60}.", f"It must be {wanted}.")
    if content.mirrored_on is None:
        return _made(config, spec, lambda spec: _fitted(name, content.first, spec))
    if not config["mirrored"] or content.mirrored_on.ranks != config["placement"].ranks:
        raise JobError(f"{name} is mirrored otherwise than the variable.", kind="mirrored_and_global")
    parts = iter(content.values)
    return _made(config, spec, lambda spec: _fitted(name, next(parts), spec))


def literal(graph: Graph, array: ArrayLiteral, placement: Placement) -> Value:
    """Add an array, which every rank has, on the host of a placement's ranks."""
    return graph.input(TensorSpec.create(array.shape, array.dtype, placement.on("cpu"), B), array.array())


def _fitted(name: str, x: Value, spec: TensorSpec) -> Value:
    if x.ndim > spec.ndim or broadcast_shapes(x.shape, spec.shape) != spec.shape:
        raise ShapeError(f"{name} has shape {x.shape}, which does not broadcast to {spec.shape}.")
    if is_wider_kind(x.dtype, spec.dtype):
        raise DTypeError(f"{name} is {x.dtype}, but the op holds {spec.dtype}.", "Cast it with astype.")
    x = x.astype(spec.dtype)
    return x.graph.alias(x.graph.box(x if x.shape == spec.shape else broadcast_to(x, spec.shape), spec))


def is_wider_kind(given: dtypes.DType, held: dtypes.DType) -> bool:
    """Return whether data would lose more than precision in a source, as floats would in one of integers."""
    order = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    return order[dtypes.kind(given)] > order[dtypes.kind(held)]


def call_initialiser(initialiser: Callable[..., object], spec: TensorSpec) -> object:
    """Return what a function makes of a variable's shape, and of its dtype if the function has that parameter."""
    try:
        signature = inspect.signature(initialiser)
    except ValueError:
        return initialiser(spec.shape)
    options = {"dtype": spec.dtype} if "dtype" in signature.parameters else {}
    try:
        signature.bind(spec.shape, **options)
    except TypeError as error:
        fix = "It must take the variable's shape, and may have a parameter dtype."
        raise ArgumentTypeError(f"the initialiser cannot be called: {error}.", fix) from None
    return initialiser(spec.shape, **options)
