"""Turns a plan's outputs into what the traced function returned, with the same sharing among them and its arguments."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.functions.view_steps import Slice, Step
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.views import Buffer, BufferKind, extent_in_bytes
from nkern.infer.ir.views import View as BufferView
from nkern.runtime import views
from nkern.runtime.running.destinations import repeats_elements
from nkern.runtime.tensor_data import View


class Place(NamedTuple):
    """One of a call's leaves, or one of its outputs."""

    is_leaf: bool
    position: int


class Attachment(NamedTuple):
    """An output that is a view."""

    output: int
    base: Place
    steps: tuple[Step, ...]
    indices: tuple[Place, ...]
    is_writable: bool


@dataclass(eq=False, repr=False)
class Results:
    """What a function returns.

    Attributes:
        returned: the place of each tensor, and each run-time number or constant itself.
        count: how many things that is.
        are_outputs: whether those are just the first outputs, in order, each with elements of its own.
        attachments: the outputs that are views of others, or of arguments.
        forms: for each output that is a 0-d array, or has other strides than a row-major tensor, what says so.
        borrowing: the outputs that need no memory of their own.
    """

    returned: Sequence[object]
    count: int
    are_outputs: bool
    attachments: Sequence[Attachment] = ()
    forms: Mapping[int, View] = field(default_factory=dict)
    borrowing: Collection[int] = ()

    def gathered(self, leaves: Sequence[Any], outputs: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """Return the results of one call."""

        def found(place: Place) -> Any:
            return leaves[place.position] if place.is_leaf else outputs[place.position]

        for at, base, steps, indices, is_writable in self.attachments:
            steps = tuple(_fixed(step, numbers) for step in steps)
            views.make_view(outputs[at], found(base), steps, list(map(found, indices)), is_writable)
        return [found(x) if type(x) is Place else _plain(x, numbers) for x in self.returned]


def _fixed(step: Step, numbers: Sequence[int]) -> Step:
    """Return a step where this call's numbers put it."""
    if not isinstance(step, Slice) or not step.moves:
        return step
    window = []
    for start, stride, extent, number in step.window:
        shift = 0 if number is None else numbers[number]
        window.append((start + shift, stride, extent, None))
    return Slice(tuple(window))


def _plain(x: object, numbers: Sequence[object]) -> object:
    if type(x) is Number:
        return numbers[x.index]
    return x.copy() if isinstance(x, np.ndarray) else x


def arrays_to_copy(outputs: Sequence[BufferView | None]) -> list[int]:
    """Return the outputs that cannot be handed out as plain arrays, which share no memory even among their elements."""
    copied: list[int] = []
    seen: set[Buffer] = set()
    for at, view in enumerate(outputs):
        if view is None:
            continue
        if repeats_elements(view) or view.buffer.kind in (BufferKind.CONSTANT, BufferKind.INPUT) or view.buffer in seen:
            copied.append(at)
        seen.add(view.buffer)
    return copied


def shards_to_copy(
    outputs: Sequence[BufferView | None], borrowing: Collection[int], foreign: Collection[int], owned: Collection[int]
) -> list[int]:
    """Return the outputs whose memory something else can see, and so might write to.

    Args:
        borrowing: the outputs that may share the memory of tensors.
        foreign, owned: the inputs that are the caller's arrays, and those that the call may use up.
    """
    copied: list[int] = []
    kept: dict[Buffer, list[tuple[int, int]]] = {}
    # The last outputs are arguments that were assigned into, which keep their memory.
    for at, view in reversed(list(enumerate(outputs))):
        if view is None:
            continue
        buffer = view.buffer
        if buffer.kind is BufferKind.CONSTANT or (buffer.kind is BufferKind.INPUT and buffer.index in foreign):
            copied.append(at)
        elif at not in borrowing:
            low, high = extent_in_bytes(view.offset, view.shape, view.strides, view.dtype)
            others = kept.setdefault(buffer, [])
            is_lent = buffer.kind is BufferKind.INPUT and buffer.index not in owned
            if is_lent or any(start < high and low < stop for start, stop in others):
                copied.append(at)
            else:
                others.append((low, high))
    return copied
