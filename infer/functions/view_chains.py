"""A view as a chain of steps from its base, with the strides that NumPy's view would have.

The strides describe no memory of ours. They say what they would in NumPy, whatever the layout: whether a reshape is a
view, and whether two views overlap.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array
from nkern.infer.functions import subscripts
from nkern.infer.functions.marks import gives_arrays, may_share, takes
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.view_steps import (
    Broadcast,
    Diagonal,
    Part,
    Pick,
    Reshape,
    Slice,
    Step,
    Strided,
    Transpose,
    Windows,
    appended,
)
from nkern.infer.ir.graph import Value
from nkern.infer.ir.views import is_row_major
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import elementwise
from nkern.infer.primitives.elementwise import Operand, as_value, where

# The search for a shared element can take exponential time. Past this effort, two views are taken to overlap.
_OVERLAP_EFFORT = 2**12


@dataclass(frozen=True, eq=False)
class Chain:
    """The way from a base to a view.

    Attributes:
        strides, offset: in elements of the base. The offset is None if it is known only at run time.
        is_part: whether it takes one part of each complex number, and so has gaps whatever its strides.
        shorter: the latest chain with fewer steps that it was made from.
    """

    base_shape: Shape
    steps: tuple[Step, ...]
    shape: Shape
    strides: tuple[int, ...]
    offset: int | None = 0
    is_part: bool = False
    is_writable: bool = True
    shorter: "Chain | None" = None

    @functools.cached_property
    def is_contiguous(self) -> bool:
        """Whether it is row-major, with no gaps."""
        return is_row_major(self.shape, self.strides, dtypes.uint8) and not self.is_part

    @functools.cached_property
    def form(self) -> Hashable:
        """What a function could tell it by from a new tensor of its shape, or None."""
        if self.is_contiguous and self.is_writable:
            return None
        strides = tuple(stride for stride, extent in zip(self.strides, self.shape, strict=True) if extent > 1)
        return strides, self.is_part, self.is_writable

    def as_base(self) -> "Chain":
        """Return the chain with no steps of a base that has this view's shape and strides."""
        return replace(self, base_shape=self.shape, steps=(), offset=0, shorter=None)

    def overlaps(self, other: "Chain") -> bool:
        """Return whether two views of one base may share an element."""
        if self.offset is None or other.offset is None:
            return True
        try:
            return np.shares_memory(self.stand_in(), other.stand_in(), max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def stand_in(self) -> Array:
        """Return an array of bytes that has its shape and strides, and must never be read."""
        return np.asarray(_Nowhere(self.shape, self.strides, self.offset or 0))

    def _shortened(self) -> "Chain":
        """Return it with the steps of an earlier chain, if one has the same elements in the same places."""
        earlier = self.shorter
        while earlier is not None and self.offset is not None:
            if earlier._place() == self._place():
                return replace(self, steps=earlier.steps, shorter=earlier.shorter)
            earlier = earlier.shorter
        return self

    def _place(self) -> Hashable:
        strides = [stride for stride, extent in zip(self.strides, self.shape, strict=True) if extent > 1]
        return self.shape, *strides, self.offset, self.is_part

    def _placed(self, step: Step) -> tuple[tuple[int, ...], int | None] | None:
        """Return the strides and the offset after a step, or None if NumPy would make a copy."""
        strides, offset = self.strides, self.offset
        shape = step.shape_after(self.shape)
        if 0 in shape:
            return whole(shape).strides, 0
        match step:
            case Slice(window):
                shift = sum(entry[0] * stride for entry, stride in zip(window, strides, strict=True))
                strides = tuple(entry[1] * stride for entry, stride in zip(window, strides, strict=True))
                return strides, None if offset is None or step.moves else offset + shift
            case Transpose(axes):
                return tuple(strides[axis] for axis in axes), offset
            case Reshape(shape) if shape == tuple([extent for extent in self.shape if extent != 1]):
                # An integer index ends so.
                return tuple([stride for stride, n in zip(strides, self.shape, strict=True) if n != 1]), offset
            case Reshape(shape):
                try:
                    return np.reshape(self.stand_in(), shape, copy=False).strides, offset
                except ValueError:
                    return None
            case Broadcast(shape):
                return np.broadcast_to(self.stand_in(), shape).strides, offset
            case Pick(axes):
                return tuple(stride for axis, stride in enumerate(strides) if axis not in axes), None
            case Windows(axis):
                return (*strides, strides[axis]), offset
            case Strided():
                (unit,) = strides
                shift = step.start * unit
                return tuple(stride * unit for stride in step.strides), None if offset is None else offset + shift
            case Diagonal():
                shift = step.corner[0] * strides[-2] + step.corner[1] * strides[-1]
                return (*strides[:-2], strides[-2] + strides[-1]), None if offset is None else offset + shift
        return strides, offset


class _Nowhere:
    """An array of bytes that has no memory, and whose elements are never read."""

    def __init__(self, shape: Shape, strides: tuple[int, ...], offset: int) -> None:
        address = 2**60 + offset
        self.__array_interface__ = {"data": (address, True), "shape": shape, "strides": strides, "typestr": "|u1"}


@functools.lru_cache(maxsize=1024)
def whole(shape: Shape) -> Chain:
    """Return the chain with no steps of a row-major base."""
    strides = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * max(extent, 1))
    return Chain(shape, (), shape, tuple(strides[: len(shape)]))


def strided(shape: Shape, strides: Sequence[int], itemsize: int) -> Chain:
    """Return the chain with no steps of an array, whose strides are in bytes."""
    if any(stride % itemsize for stride in strides):
        return Chain(shape, (), shape, tuple(strides), is_part=True)
    return Chain(shape, (), shape, tuple(stride // itemsize for stride in strides))


@functools.lru_cache(maxsize=4096)
def extended(chain: Chain, steps: tuple[Step, ...], is_writable: bool = True) -> Chain | None:
    """Return a chain with more steps, or None if NumPy would make a copy at one of them."""
    for step in steps:
        placed = chain._placed(step)
        if placed is None:
            return None
        merged = appended(chain.base_shape, chain.steps, step)
        shorter = chain
        while shorter.shorter is not None and len(shorter.steps) >= len(merged):
            shorter = shorter.shorter
        chain = Chain(
            chain.base_shape,
            merged,
            step.shape_after(chain.shape),
            *placed,
            chain.is_part or isinstance(step, Part),
            chain.is_writable and not isinstance(step, Broadcast),
            shorter,
        )._shortened()
    return chain if is_writable else replace(chain, is_writable=False)


@functools.lru_cache(maxsize=4096)
def followed(chain: Chain, steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], Shape]:
    """Return a chain's steps with some more, and the shape that they lead to, whether or not that is a view."""
    found, shape = chain.steps, chain.shape
    for step in steps:
        found = appended(chain.base_shape, found, step)
        shape = step.shape_after(shape)
    return found, shape


def _each_read(base: Value, steps: Sequence[Step], indices: Sequence[Value]) -> list[Value]:
    values = [base]
    for step in steps:
        values.append(step.read(values[-1], indices))
    return values


def _written_back(values: Sequence[Value], steps: Sequence[Step], indices: Sequence[Value], new: Value) -> Value:
    for step, old in reversed(list(zip(steps, values, strict=False))):
        new = step.write(old, new, indices)
    return laid_out_as(new, values[0])


@may_share
@gives_arrays
def read(base: Value, *arguments: Any) -> Value:
    """Return a view, from its indices, its steps, and the layout that it has had.

    It keeps that, unless its base has since been split, as a work array is, or its automatic split undone.
    """
    *indices, steps, spec = arguments
    view = _each_read(base, steps, indices)[-1]
    is_newly_split = view.spec.is_split and not (view.spec.pending or spec.is_split or spec.pending)
    is_newly_whole = spec.is_automatic and base.spec.is_broadcast
    return view if is_newly_split or is_newly_whole else base.graph.box(view, spec)


@takes(scalars=(1,))
def assign(base: Value, operand: Operand, *arguments: Any) -> Value:
    """Return what a base becomes when the whole of a view is assigned, from the view's indices, steps and shape."""
    *indices, steps, shape = arguments
    dtype = dtypes.part(base.dtype) if any(isinstance(step, Part) for step in steps) else base.dtype
    new = subscripts.fitted(as_value(operand, dtype, base), shape)
    return _written_back(_each_read(base, steps[:-1], indices), steps, indices, new)


def carried(base: TensorSpec, new: Value, written: Sequence[Step], old: Value, other: Sequence[Step]) -> Value:
    """Return what one view of a base becomes, from its `old` value, when the view `written` becomes `new`."""
    if not written:
        return new.graph.box(_each_read(new, other, ())[-1], old.spec.resolved())
    if not other:
        return _written_back(_each_read(old, written[:-1], ()), written, (), new)

    def as_other(part: Value) -> Value:
        zeros = _each_read(new.graph.full(base.resolved(), 0), written[:-1], ())
        return _each_read(_written_back(zeros, written, (), part), other, ())[-1]

    ones = new.graph.full(new.spec.resolved(), 1 + 1j if dtypes.is_complex(new.dtype) else 1)
    values, reached = as_other(new), as_other(ones)
    if not dtypes.is_complex(old.dtype):
        return laid_out_as(where(reached != 0, values, old), old)
    parts = (where(part(reached) != 0, part(values), part(old)) for part in (elementwise.real, elementwise.imag))
    return laid_out_as(elementwise.joined(*parts), old)


@functools.cache
def through(change: Callable[..., Value]) -> Callable[..., Value]:
    """Return the function that gives what a base becomes when `change` is made to a view of it.

    It takes the base, the other operands of `change`, the view's indices, its steps, and the options of `change`.
    """

    @takes(scalars=getattr(change, "scalar_positions", ()), none=getattr(change, "none_positions", ()))
    def changed(base: Value, *arguments: Any) -> Value:
        *operands, steps, options = arguments
        count = len(operands) - sum(len(step.axes) for step in steps if isinstance(step, Pick))
        operands, indices = operands[:count], operands[count:]
        values = _each_read(base, steps, indices)
        return _written_back(values, steps, indices, change(values[-1], *operands, *options))

    return changed
