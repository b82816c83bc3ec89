"""Lists a graph's ops in a form in which two iterations of a loop look the same.

Views and constants are not listed. Simplification shares them between iterations, and they cost nothing to repeat, so
each counts as part of the op that reads it.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from nkern.infer.ir.builtin import Box, Broadcast, Constant, Input, Iota
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.scalar import cast
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout, traffic
from nkern.infer.primitives.elementwise import scalar_op
from nkern.infer.primitives.movement import Reshape, Slice, Update

# A longer chain of views is cut, by listing one of them.
_MOST_VIEWS = 12


class Listing:
    """The ops that compute something, in order. The inputs have the negative positions.

    Attributes:
        kinds: for each op, a number that is equal for ops that differ only in positions, constants and operands.
        ignores_extents: whether they may also differ in the extents of unsplit tensors, where those are above 1.
        reads: the positions of the ops' operands, seen through their views, and laid end to end.
        first_reads: where each op's operands begin in `reads`, and then where the last end.
        last_readers: for each op, the position of the last one that reads it.
        is_output, is_scalar: whether each op is, or is viewed by, an output; and whether each op or input is 0-d.
        bases: the op or the input that each unlisted value is a view of, or None if it is made from nothing.
        slices: how many slices of each value are taken.
    """

    def __init__(self, values: Sequence[Value], outputs: Sequence[Value], ignores_extents: bool = False) -> None:
        self.ignores_extents = ignores_extents
        self.ops: list[Value] = []
        self.inputs: list[Value] = []
        self.positions: dict[Value, int] = {}
        self.bases: dict[Value, Value | None] = {}
        self.slices = Counter(x.inputs[0] for x in values if type(x.op) is Slice)
        self._depths: dict[Value, int] = {}
        kinds, reads, first_reads = self._numbered(values)
        count = len(self.ops)
        self.kinds = np.array(kinds, np.int64)
        self.reads = np.array(reads, np.int64)
        self.first_reads = np.array([*first_reads, len(reads)], np.int64)

        readers = np.repeat(np.arange(count), np.diff(self.first_reads))
        is_op = self.reads >= 0
        self.last_readers = np.arange(count)
        np.maximum.at(self.last_readers, self.reads[is_op], readers[is_op])
        self.is_output = np.zeros(count, np.bool_)
        for x in outputs:
            base = self.bases.get(x, x)
            if base is not None and self.positions[base] >= 0:
                self.is_output[self.positions[base]] = True
        self.is_scalar = np.array([not x.spec.shape for x in (*self.ops, *reversed(self.inputs))], np.bool_)

    def _numbered(self, values: Sequence[Value]) -> tuple[list[int], list[int], list[int]]:
        """Sort the values into inputs, ops and views, and return `kinds`, `reads` and `first_reads`."""
        kinds: list[int] = []
        reads: list[int] = []
        first_reads: list[int] = []
        numbers: dict[Hashable, int] = {}
        # Replayed calls share their ops, which are slow to hash.
        op_numbers: dict[int, int] = {}
        # What a reader can tell of each value: its spec, or the kind of view that it is.
        seen_as: dict[Value, Hashable] = {}
        outline: Callable[[TensorSpec], Hashable] = functools.cache(_without_extents)
        for value in values:
            op = value.op
            seen_as[value] = outline(value.spec) if self.ignores_extents else value.spec
            if type(op) is Input:
                self.inputs.append(value)
                self.positions[value] = -len(self.inputs)
                continue
            if id(op) not in op_numbers:
                attributes = _without_shapes(op) if self.ignores_extents else _without_positions(op)
                op_numbers[id(op)] = numbers.setdefault(attributes, len(numbers))
            layouts = seen_as[value] if self.ignores_extents else value.signature
            kind = (op_numbers[id(op)], layouts, *map(seen_as.__getitem__, value.inputs))
            if self._note_if_view(value):
                seen_as[value] = numbers.setdefault(kind, len(numbers))
                continue
            # Lines are kept apart so that errors and profiles name the right one.
            regions = tuple(map(id, value.regions)) if value.regions else None
            kinds.append(numbers.setdefault((kind, value.output, value.line, regions), len(numbers)))
            first_reads.append(len(reads))
            for x in value.inputs:
                base = self.bases.get(x, x)
                if base is not None:
                    reads.append(self.positions[base])
            self.positions[value] = len(self.ops)
            self.ops.append(value)
        return kinds, reads, first_reads

    def _note_if_view(self, value: Value) -> bool:
        """Note the base of a value that costs nothing to make again, and return whether it is one."""
        if len(value.inputs) != 1:
            is_generated = isinstance(value.op, Constant | Iota)
            if is_generated:
                self.bases[value] = None
            return is_generated
        (x,) = value.inputs
        depth = self._depths.get(x, 0) + 1
        if depth > _MOST_VIEWS or not _is_free(value, x):
            return False
        self._depths[value] = depth
        self.bases[value] = self.bases.get(x, x)
        return True


def _without_positions(op: Op) -> Hashable:
    if isinstance(op, Slice | Update):
        return op.name, tuple([entry[1:] for entry in op.window])
    return Constant if isinstance(op, Constant) else op


def _without_shapes(op: Op) -> Hashable:
    if isinstance(op, Slice | Update):
        return op.name, tuple([(step, number) for _, step, _, number in op.window])
    if isinstance(op, Iota):
        return op.name, op.axis
    return op.name if isinstance(op, Reshape | Broadcast | Box | Constant) else op


def _without_extents(spec: TensorSpec) -> Hashable:
    """An empty axis has no kernel, and one of extent 1 is broadcast."""
    return (spec.dtype, *[min(extent, 2) for extent in spec.shape]) if spec.is_replicated_on_host else spec


def _is_free(value: Value, x: Value) -> bool:
    """Return whether fusion would repeat an op of one operand in each kernel that reads it."""
    op = value.op
    (needed,) = value.signature.inputs
    if needed is not x.spec and not same_layout(x.spec, needed):
        is_local = needed.placement is x.placement and not needed.pending and not traffic(x.spec, needed)
        if not is_local:
            return False
    if isinstance(op, Reshape):
        return [n for n in x.shape if n != 1] == [n for n in value.shape if n != 1]
    if scalar_op(op) is cast:
        return value.itemsize > x.itemsize
    return op.is_view
