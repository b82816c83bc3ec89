"""The steps that lead from a tensor to a view of it. Each can read the view, and put a new one back in its place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, with_extent
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import diagonals, indexing, shapes, subscripts
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import elementwise
from nkern.infer.primitives.movement import Window, along

# Windows of up to this size are read as slices, for which ranks exchange only edges.
_SHORT_WINDOW = 16


@dataclass(frozen=True)
class Step:
    """What every step can do. `indices` are the 0-d values that the `Pick` steps of its chain take."""

    def shape_after(self, shape: Shape) -> Shape:
        return shape

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        raise NotImplementedError

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        """Return what `x` becomes when the view becomes `new`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Slice(Step):
    """A window, which keeps every axis."""

    window: Window

    @property
    def moves(self) -> bool:
        """Whether a run-time number says where it starts."""
        return any(number is not None for *_, number in self.window)

    def shape_after(self, shape: Shape) -> Shape:
        return tuple(extent for _, _, extent, _ in self.window)

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return subscripts.read(x, self.window)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        return subscripts.written(x, new, self.window)


@dataclass(frozen=True)
class Reshape(Step):
    """The same elements in row-major order."""

    shape: Shape

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return shapes.reshape(x, self.shape)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        return shapes.reshape(new, x.shape)


@dataclass(frozen=True)
class Transpose(Step):
    """The axes in another order."""

    axes: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        """The order that undoes it."""
        return tuple(map(self.axes.index, range(len(self.axes))))

    def shape_after(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return shapes.transpose(x, self.axes)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        return shapes.transpose(new, self.inverse)


@dataclass(frozen=True)
class Part(Step):
    """The real or the imaginary part of complex numbers."""

    is_real: bool

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return elementwise.real(x) if self.is_real else elementwise.imag(x)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        if self.is_real:
            return elementwise.joined(new, elementwise.imag(x))
        return elementwise.joined(elementwise.real(x), new)


@dataclass(frozen=True)
class Pick(Step):
    """One position along each of some axes, which the indices from `first` on give."""

    axes: tuple[int, ...]
    first: int

    def shape_after(self, shape: Shape) -> Shape:
        return tuple(extent for axis, extent in enumerate(shape) if axis not in self.axes)

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return subscripts.get(x, *indices[self.first :][: len(self.axes)], subscripts.picking(self.axes), None)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        return subscripts.assign(x, new, *indices[self.first :][: len(self.axes)], subscripts.picking(self.axes), None)


@dataclass(frozen=True)
class Diagonal(Step):
    """A diagonal of the matrices that the last two axes form."""

    offset: int

    @property
    def corner(self) -> tuple[int, int]:
        """The row and the column at which it starts."""
        return max(-self.offset, 0), max(self.offset, 0)

    def shape_after(self, shape: Shape) -> Shape:
        top, left = self.corner
        return (*shape[:-2], max(min(shape[-2] - top, shape[-1] - left), 0))

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return diagonals.matrix_diagonal(x, offset=self.offset)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        along = x.graph.iota(new.shape[-1:], 0, x.placement)
        rows, columns = (along + start for start in self.corner)
        return subscripts.assign(x, new, rows, columns, subscripts.picking((x.ndim - 2, x.ndim - 1)), None)


@dataclass(frozen=True)
class Broadcast(Step):
    """Elements repeated, which is read-only."""

    shape: Shape

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return shapes.broadcast_to(x, self.shape)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        raise ArgumentError("the elements of a broadcast view share their memory.")


@dataclass(frozen=True)
class Windows(Step):
    """Every run of `size` positions along an axis. A new last axis goes through each run. It is read-only."""

    axis: int
    size: int

    def shape_after(self, shape: Shape) -> Shape:
        return (*with_extent(shape, self.axis, shape[self.axis] - self.size + 1), self.size)

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        count = x.shape[self.axis] - self.size + 1
        if 0 < self.size <= _SHORT_WINDOW:
            return shapes.stack([along(x, self.axis, at, at + count) for at in range(self.size)], -1)
        starts, offsets = (x.graph.iota((count, self.size), axis, x.placement) for axis in (0, 1))
        return shapes.moveaxis(indexing.slices_at(x, starts + offsets, self.axis), self.axis + 1, -1)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        raise ArgumentError("sliding windows share their elements.")


@dataclass(frozen=True)
class Strided(Step):
    """The elements of a vector that some strides reach from a `start`."""

    shape: Shape
    strides: tuple[int, ...]
    start: int

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    @property
    def may_repeat(self) -> bool:
        """Whether it may reach an element twice. It cannot if each stride passes all that the shorter ones reach."""
        reach = 0
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride <= reach:
                return True
            reach += stride * max(extent - 1, 0)
        return False

    def read(self, x: Value, indices: Sequence[Value]) -> Value:
        return indexing.slices_at(x, self._positions(x), 0)

    def write(self, x: Value, new: Value, indices: Sequence[Value]) -> Value:
        return indexing.put(x, shapes.reshape(self._positions(x), -1), shapes.reshape(new, -1), 0)

    def _positions(self, x: Value) -> Value:
        positions = elementwise.as_value(self.start, dtypes.int64, x)
        for axis, stride in enumerate(self.strides):
            positions = positions + stride * x.graph.iota(self.shape, axis, x.placement)
        return positions


def appended(shape: Shape, steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Return the steps from a tensor of this shape with one more, merged with those before it where it can be.

    So a view of a view has no more steps than it needs, and a write touches no more of the base than it must.
    """
    before = [shape]
    for each in steps:
        before.append(each.shape_after(before[-1]))
    if step in (Reshape(before[-1]), Transpose(tuple(range(len(before[-1])))), Slice(whole_window(before[-1]))):
        return steps
    if isinstance(step, Transpose) and _moves_only_ones(step, before[-1]):
        return appended(shape, steps, Reshape(step.shape_after(before[-1])))
    match steps[-1] if steps else None, step:
        case Reshape(), Reshape():
            return appended(shape, steps[:-1], step)
        case Transpose(first), Transpose(second):
            return appended(shape, steps[:-1], Transpose(tuple(first[axis] for axis in second)))
        case Slice(first), Slice(second):
            window = _within(first, second)
            if window:
                return appended(shape, steps[:-1], Slice(window))
        case Transpose() as last, Slice(second):
            sliced = appended(shape, steps[:-1], Slice(tuple(second[axis] for axis in last.inverse)))
            return appended(shape, sliced, last)
        case Reshape(), Slice(second):
            window = _before_reshape(before[-2], before[-1], second)
            if window:
                sliced = appended(shape, steps[:-1], Slice(window))
                return appended(shape, sliced, Reshape(step.shape_after(before[-1])))
    return (*steps, step)


def _moves_only_ones(step: Transpose, shape: Shape) -> bool:
    """Return whether the axes that are longer than 1 keep their order, which makes a transpose a reshape."""
    longer = [axis for axis in step.axes if shape[axis] != 1]
    return longer == sorted(longer)


def whole_window(shape: Shape) -> Window:
    return tuple((0, 1, extent, None) for extent in shape)


def _within(outer: Window, inner: Window) -> Window | None:
    """Return one window that takes what `inner` takes of `outer`, unless a run-time number stands in the way."""
    window = []
    for (start, step, extent, number), entry in zip(outer, inner, strict=True):
        inner_start, inner_step, count, inner_number = entry
        if entry == (0, 1, extent, None):
            window.append((start, step, extent, number))
        elif number is not None or (inner_number is not None and (start, step) != (0, 1)):
            return None
        else:
            first = start + step * inner_start if count else 0
            stride = step * inner_step if count > 1 else 1
            window.append((first, stride, count, inner_number))
    return tuple(window)


def _before_reshape(old: Shape, new: Shape, window: Window) -> Window | None:
    """Return a window on `new` as one on `old`, if these differ only in axes of extent 1 that it keeps."""
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    if math.prod(entry[2] for entry, n in zip(window, new, strict=True) if n == 1) != 1:
        return None
    entries = (entry for entry, n in zip(window, new, strict=True) if n != 1)
    return tuple((0, 1, 1, None) if n == 1 else next(entries) for n in old)
