"""Primitives that only move elements: reshape, transpose, slice, update and concat."""

import itertools
import math
from dataclasses import dataclass, replace

from nkern.infer.arguments import Shape, as_axes, as_axis, as_shape, with_extent
from nkern.infer.errors import DTypeError, IndexingError, ShapeError
from nkern.infer.ir.builtin import Broadcast
from nkern.infer.ir.factors import Axis, Factors, numbered, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LoweringContext, Node, Part
from nkern.infer.ir.op import Backward, Factored, Form, Specs
from nkern.infer.layout.spec import Shard, TensorSpec
from nkern.infer.layout.traffic import same_layout

# For each axis, `(start, step, extent, number)`. Unless `number` is None, the run-time number with that index is added
# to `start`.
Window = tuple[tuple[int, int, int, int | None], ...]


def _moved(inputs: Specs, shape: Shape, factors: Factors) -> Form:
    if len({spec.dtype for spec in inputs}) != 1:
        raise DTypeError("the operands must share one dtype.", "Cast them with astype.")
    return Form(shape, inputs[0].dtype, factors, linear=tuple(range(len(inputs))), moves=True)


@dataclass(frozen=True)
class Reshape(Factored):
    """The same elements, in row-major order, in `shape`."""

    name = "reshape"
    is_view = True

    shape: Shape

    def form(self, inputs: Specs, output: int) -> Form:
        """Two axes share a factor when the same number of blocks precedes each."""
        old = inputs[0].shape
        new = as_shape(self.shape)
        if math.prod(old) != math.prod(new):
            raise ShapeError(f"cannot reshape {old} into {new}.", f"The new shape must hold {math.prod(old)} elements.")
        source: list[Axis | None] = [None] * len(old)
        target: list[Axis | None] = [None] * len(new)
        extents: dict[str, int] = {}
        for i, j in itertools.product(range(len(old)), range(len(new))):
            if source[i] or target[j] or math.prod(old[:i]) != math.prod(new[:j]):
                continue
            shared = math.gcd(old[i], new[j])
            if old[i] == new[j] or (shared > 1 and math.prod(old) > 0):
                extents[str(i)] = shared
                source[i] = Axis(str(i), old[i] // shared if shared else 1)
                target[j] = Axis(str(i), new[j] // shared if shared else 1)
        return _moved(inputs, new, Factors((tuple(source),), tuple(target), extents))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g.reshape(back.operands[0].shape)

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.reshape(context.inputs[0], context.shard.shape)


@dataclass(frozen=True)
class Transpose(Factored):
    """Axis i of the result is axis `axes[i]` of the operand."""

    name = "transpose"
    is_view = True

    axes: tuple[int, ...]

    def form(self, inputs: Specs, output: int) -> Form:
        old = inputs[0].shape
        axes = as_axes(self.axes, len(old))
        if len(axes) != len(old) or axes != self.axes:
            raise ShapeError(f"axes {self.axes} are not a permutation of {len(old)} axes.", "List every axis once.")
        new = tuple(old[axis] for axis in axes)
        return _moved(inputs, new, parse(f"{numbered(len(old))} -> {' '.join(map(str, axes))}", [old], new))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g.transpose([self.axes.index(axis) for axis in range(len(self.axes))])

    def lower(self, context: LoweringContext) -> Node:
        return context.graph.transpose(context.inputs[0], self.axes)


def _window_factors(shape: Shape, window: Window, keeps_cuts: bool) -> Factors:
    """A window keeps the cuts that it gets, unless it runs backwards or its position is not yet known."""
    whole: list[Axis | None] = []
    part: list[Axis | None] = []
    extents = {}
    for axis, (bound, (start, step, extent, number)) in enumerate(zip(shape, window, strict=True)):
        last = start + step * (extent - 1)
        if number is None and extent and not (0 <= start < bound and 0 <= last < bound):
            raise IndexingError(f"the window {window} leaves the shape {shape}.")
        if (number is None or keeps_cuts) and step > 0:
            whole.append(Axis(str(axis)))
            part.append(Axis(str(axis), start=start, step=step))
            extents[str(axis)] = bound
        else:
            whole.append(None)
            part.append(None)
    return Factors((tuple(whole),), tuple(part), extents)


def _place(value: Node, window: Window, whole: Shard, part: Shard) -> Part:
    """Say where this rank's piece of the window lies in its shard of the whole."""
    starts = tuple(
        start + step * inner - outer
        for (start, step, _, _), inner, outer in zip(window, part.offsets, whole.offsets, strict=True)
    )
    steps = tuple(step for _, step, _, _ in window)
    shifts = tuple((axis, number) for axis, (_, _, _, number) in enumerate(window) if number is not None)
    return Part(value, starts, steps, shifts)


@dataclass(frozen=True)
class Slice(Factored):
    """The elements in a window. It `keeps_cuts` if no run-time number ever moves an element to another shard."""

    name = "slice"
    is_view = True

    window: Window
    keeps_cuts: bool = False

    @property
    def numbers(self) -> list[int]:
        return [number for *_, number in self.window if number is not None]

    def form(self, inputs: Specs, output: int) -> Form:
        shape = tuple(extent for _, _, extent, _ in self.window)
        return _moved(inputs, shape, _window_factors(inputs[0].shape, self.window, self.keeps_cuts))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g.graph.add(Update(self.window), [zeros(back.signature.inputs[0], back.g), back.g])

    def lower(self, context: LoweringContext) -> Node:
        x = context.inputs[0]
        place = _place(x, self.window, context.input_shards[0], context.shard)
        x = context.graph.shift(x, place.shifts)
        return context.graph.reindex(x, list(zip(itertools.count(), place.starts, place.steps)), context.shard.shape)


@dataclass(frozen=True)
class Update(Factored):
    """The first operand, with the second in place of a window."""

    name = "update"
    arity = 2

    window: Window
    keeps_cuts: bool = False

    @property
    def numbers(self) -> list[int]:
        return [number for *_, number in self.window if number is not None]

    def form(self, inputs: Specs, output: int) -> Form:
        x, value = inputs
        read = Slice(self.window, self.keeps_cuts).form([x], 0)
        if value.shape != read.shape:
            raise ShapeError(f"a value of shape {value.shape} does not fill a window of shape {read.shape}.")
        (whole,) = read.factors.inputs
        return _moved(inputs, x.shape, replace(read.factors, inputs=(whole, read.factors.output), output=whole))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        g = back.g
        if index == 0:
            return g.graph.add(self, [g, zeros(back.signature.inputs[1], g)])
        return g.graph.add(Slice(self.window), [g])

    def lower(self, context: LoweringContext) -> Node:
        x, value = context.inputs
        place = _place(value, self.window, context.shard, context.input_shards[1])
        return context.graph.assemble([Part.at(x), place], x.shape, x.dtype) if value.size else x


@dataclass(frozen=True)
class Concat(Factored):
    """The operands, joined along `axis`."""

    name = "concat"
    arity = None

    axis: int

    def form(self, inputs: Specs, output: int) -> Form:
        shapes = [spec.shape for spec in inputs]
        axis = as_axis(self.axis, len(shapes[0]))
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) != 1:
            fix = "Every other axis must have the same extent in each operand."
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} cannot be joined on axis {axis}.", fix)
        axes = tuple(Axis(str(at)) for at in range(len(shapes[0])))
        operands = []
        extent = 0
        for shape in shapes:
            # Along the axis, each operand is a window of the result.
            operands.append((*axes[:axis], Axis(str(axis), start=extent), *axes[axis + 1 :]))
            extent += shape[axis]
        joined = with_extent(shapes[0], axis, extent)
        extents = {str(at): extent for at, extent in enumerate(joined)}
        return _moved(inputs, joined, Factors(tuple(operands), axes, extents))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        axis = self.axis % back.g.ndim
        start = sum(x.shape[axis] for x in back.operands[:index])
        return along(back.g, axis, start, start + back.operands[index].shape[axis])

    def lower(self, context: LoweringContext) -> Node:
        starts = [0] * len(context.shard.shape)
        parts = []
        for x in context.inputs:
            parts.append(Part.at(x, starts))
            starts[self.axis] += x.shape[self.axis]
        return context.graph.piecewise(parts, context.shard.shape, context.dtype)


def zeros(spec: TensorSpec, beside: Value) -> Value:
    """Return zeros that are split as `spec` is, in the graph of `beside`."""
    return beside.graph.full(spec.resolved(), 0)


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if shape == x.shape else x.graph.add(Broadcast(shape), [x])


def along(x: Value, axis: int, start: int, stop: int | None) -> Value:
    """Return a slice of one axis."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


def accumulated(total: Value, part: Value) -> Value:
    """Return the sum of two gradients. That of a slice is added only where it lies, or many slices would be slow."""
    if not isinstance(part.op, Update) or part.inputs[0].constant != 0 or not same_layout(total.spec, part.spec):
        return total + part
    graph, window = total.graph, part.op.window
    return graph.add(Update(window), [total, graph.add(Slice(window), [total]) + part.inputs[1]])
