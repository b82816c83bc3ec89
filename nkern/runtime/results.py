"""Turns a plan's outputs into what the traced function returned, with the same sharing among them and its arguments."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.functions.view_steps import Slice, Step
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.views import View as Placed
from nkern.infer.ir.views import extent_in_bytes
from nkern.runtime import views
from nkern.runtime.tensor import Tensor, View
from nkern.runtime.tracing import Trace


class _Source(NamedTuple):
    """One of a call's leaves, or one of its outputs."""

    is_leaf: bool
    position: int


class _Attachment(NamedTuple):
    """An output that is a view."""

    output: int
    base: _Source
    steps: tuple[Step, ...]
    indices: tuple[_Source, ...]
    is_writable: bool


class Results:
    """What a traced function returned.

    Attributes:
        outputs: a value for each tensor, and then for any base or index that its views need.
        forms: for each output that is a 0-d array, or has other strides than a row-major tensor, what says so.
        count: how many things it returned.
        are_outputs: whether those are just the outputs, in order, each with elements of its own.
    """

    def __init__(self, trace: Trace, returned: Sequence[Any], donated: Collection[int]) -> None:
        self._trace, self._returned, self.count = trace, list(returned), len(returned)
        tensors = [trace.stand_in(x) for x in returned if isinstance(x, Tensor)]
        for x in returned:
            if isinstance(x, Number):
                trace.graph.check_number(x)
        self.outputs = [self._value(x) for x in tensors]
        self._sources: dict[int, _Source] = {}
        self._attachments: list[_Attachment] = []
        self.forms: dict[int, View] = {}
        self._places = [_Source(False, at) for at in range(len(tensors))]
        if not trace.solo:
            self._find_sharing(tensors, donated)
        is_plain = self._places == [(False, at) for at in range(len(self.outputs))]
        self.are_outputs = len(tensors) == len(returned) and is_plain and not self._attachments
        # The traced tensors would keep the whole graph alive.
        self._returned = [Tensor if isinstance(x, Tensor) else x for x in returned]
        del self._trace, self._sources

    def _value(self, x: Tensor) -> Value:
        """A scalar reaches Python reduced, so that one rank alone may read it."""
        value = self._trace.value(x)
        if x._is_scalar and value.spec.pending:
            value.graph.begin(value.label, value.line)
            return value.graph.box(value, value.spec.resolved())
        return value

    def _find_sharing(self, tensors: Sequence[Tensor], donated: Collection[int]) -> None:
        trace = self._trace
        for at, (leaf, x) in enumerate(zip(trace.leaves, trace.stand_ins, strict=True)):
            if isinstance(leaf, Tensor) and at not in donated:
                self._sources[id(x)] = _Source(True, at)
        self._places = [self._sources.setdefault(id(x), _Source(False, at)) for at, x in enumerate(tensors)]
        new = [(at, x) for at, x in enumerate(tensors) if self._places[at] == (False, at)]
        siblings: dict[int, list[Tensor]] = {}
        for _, x in new:
            siblings.setdefault(id(x._base), []).append(x)
        for at, x in new:
            base = x._base
            # A view that no other tensor shares elements with needs no base.
            if base is not x and (id(base) in self._sources or _any_overlap(siblings[id(base)])):
                assert x._view is not None
                indices = tuple(map(self._source, x._view.indices))
                chain = x._view.chain
                self._attachments.append(_Attachment(at, self._source(base), chain.steps, indices, chain.is_writable))
            else:
                self._note_form(at, x)

    def _note_form(self, output: int, x: Tensor) -> None:
        if x._view is not None and (x._chain.form or not x.ndim):
            self.forms[output] = View(None, x._chain.as_base())

    def _source(self, x: Tensor) -> _Source:
        x = self._trace.stand_in(x)
        if id(x) not in self._sources:
            self._sources[id(x)] = _Source(False, len(self.outputs))
            self._note_form(len(self.outputs), x)
            self.outputs.append(self._value(x))
        return self._sources[id(x)]

    def described(self) -> list[tuple[int | None, Any]]:
        """Return, for each thing that a kernel returned, its output's position, or else None and the thing itself."""
        places = iter(self._places)
        return [(next(places).position, None) if x is Tensor else (None, x) for x in self._returned]

    def borrowing(self) -> set[int]:
        """Return the outputs that need no memory of their own: views, and those that stand for another tensor."""
        unused = {at for at, place in enumerate(self._places) if place != (False, at)}
        return unused | {attachment.output for attachment in self._attachments}

    def gathered(self, leaves: Sequence[Any], outputs: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """Return the results of one call."""

        def found(source: _Source) -> Any:
            return leaves[source.position] if source.is_leaf else outputs[source.position]

        for at, base, steps, indices, is_writable in self._attachments:
            steps = tuple(_fixed(step, numbers) for step in steps)
            views.make_view(outputs[at], found(base), steps, list(map(found, indices)), is_writable)
        tensors = map(found, self._places)
        return [next(tensors) if x is Tensor else _plain(x, numbers) for x in self._returned]


def _any_overlap(tensors: Sequence[Tensor]) -> bool:
    return any(itertools.starmap(Tensor._overlaps, itertools.combinations(tensors, 2)))


def _fixed(step: Step, numbers: Sequence[Any]) -> Step:
    """Return a step where this call's numbers put it."""
    if not isinstance(step, Slice) or not step.moves:
        return step
    starts = (start if number is None else start + numbers[number] for start, _, _, number in step.window)
    return Slice(tuple((start, *entry[1:3], None) for start, entry in zip(starts, step.window, strict=True)))


def _plain(x: Any, numbers: Sequence[Any]) -> Any:
    return numbers[x.index] if type(x) is Number else x.copy() if isinstance(x, np.ndarray) else x


def outputs_to_copy(
    outputs: Sequence[Placed | None], borrowing: Collection[int], foreign: Collection[int], owned: Collection[int]
) -> list[int]:
    """Return the outputs whose memory something else can see, and so might write to.

    Args:
        borrowing: the outputs that may share the memory of tensors.
        foreign, owned: the inputs that are the caller's arrays, and those that the call may use up.
    """
    copied: list[int] = []
    kept: dict[Any, list[tuple[int, int]]] = {}
    # The last outputs are arguments that were assigned into, which keep their memory.
    for at, view in reversed(list(enumerate(outputs))):
        if view is None:
            continue
        buffer = view.buffer
        if buffer.kind == "constant" or (buffer.kind == "input" and buffer.index in foreign):
            copied.append(at)
        elif at not in borrowing:
            low, high = extent_in_bytes(view.offset, view.shape, view.strides, view.dtype)
            others = kept.setdefault(buffer, [])
            is_lent = buffer.kind == "input" and buffer.index not in owned
            if is_lent or any(start < high and low < stop for start, stop in others):
                copied.append(at)
            else:
                others.append((low, high))
    return copied
