"""How a plan is tied to a call: where its inputs come from, and what its outputs do to the arguments.

A call's *leaves* are its tensors, plain arrays and run-time numbers, in one flat list.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nkern.arrays.devices import AnyArray
from nkern.infer.dtypes import DType
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Leaf
from nkern.infer.ir.numbers import Number, Tape
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.schedule import Strides
from nkern.runtime.draws import DrawnSource
from nkern.runtime.fingerprints import ConstantReader, Reader, Recipes, reader_of
from nkern.runtime.tensor_data import Tensor

# The position of a leaf says which kind it is, so a list of them has no one type.
Leaves = Sequence[Any]
# What an input reads: a leaf, a run-time number, a draw, a constant, or nothing.
Source = Leaf | Number | DrawnSource | AnyArray | None
# Takes a call's leaves and numbers.
ArrayFinder = Callable[[Leaves, Sequence[Any]], AnyArray | None]


@dataclass(eq=False, repr=False)
class Inputs:
    """Where a plan's inputs come from.

    Attributes:
        sources: what each input reads, and its dtype.
        tape: the arithmetic on the numbers among the leaves.
        count: how many leaves a call has, if that is known. Some may be None, or read by no input.
        arrays: the positions of the leaves that are plain arrays. Any other that an input reads is a tensor.
        strides: those of the inputs that are not row-major.
        fingerprints: those of the inputs that are constant tensors.
        captured: tensors that follow the leaves in every call, as those that a user's op reads in its gradient.
        scalars: for each 0-d tensor of which it matters, by position, whether it is a scalar or an array.
        work_arrays: for each tensor of which it matters, by position, whether it is a work array.
        overlap_as_traced: tells whether leaves share memory as those that were traced did, if that matters.
    """

    sources: Sequence[tuple[Source, DType]]
    tape: Tape = field(default_factory=Tape)
    count: int | None = None
    arrays: Collection[int] = ()
    strides: Strides = field(default_factory=dict)
    fingerprints: Mapping[int, object] = field(default_factory=dict)
    captured: Sequence[Tensor] = ()
    scalars: Mapping[int, bool] = field(default_factory=dict)
    work_arrays: Mapping[int, bool] = field(default_factory=dict)
    overlap_as_traced: Callable[[Leaves], bool] | None = None

    def fit(self, leaves: Leaves) -> bool:
        """Return whether leaves that have the right key also meet the assumptions that no key states."""
        for at in self.scalars:
            if leaves[at]._is_scalar is not self.scalars[at]:
                return False
        for at in self.work_arrays:
            if leaves[at]._is_work_array is not self.work_arrays[at]:
                return False
        return self.overlap_as_traced is None or self.overlap_as_traced(leaves)

    def array_positions(self) -> dict[int, int]:
        """Return the position of the leaf, for each input that is a plain array."""
        return {index: leaf.position for index, leaf in self._leaves() if leaf.position in self.arrays}

    def shard_positions(self) -> dict[int, int]:
        """Return the position of the leaf, for each input that is a tensor's own shard."""
        tensors = [(index, leaf) for index, leaf in self._leaves() if leaf.position not in self.arrays]
        return {index: leaf.position for index, leaf in tensors if not leaf.reduced}

    def _leaves(self) -> list[tuple[int, Leaf]]:
        return [(index, source) for index, (source, _) in enumerate(self.sources) if isinstance(source, Leaf)]

    def are_leaves(self) -> bool:
        """Return whether the inputs are just the leaves, in order."""
        positions = [leaf.position for _, leaf in self._leaves()]
        is_one_each = self.count == len(self.sources) and positions == list(range(self.count))
        return is_one_each and not self.captured and not self.tape.entries

    def other_readers(self) -> list[tuple[int, ArrayFinder]]:
        """Return each input that is no tensor's own shard, and what finds its array in a call."""
        shards = self.shard_positions()
        return [(index, self._reader(*source)) for index, source in enumerate(self.sources) if index not in shards]

    def _reader(self, source: Source, dtype: DType) -> ArrayFinder:
        if isinstance(source, Number):
            return source.reader(dtype)
        if isinstance(source, DrawnSource):
            return source.shard
        if not isinstance(source, Leaf):
            return lambda leaves, numbers: source
        position = source.position
        if source.reduced:
            return lambda leaves, numbers: leaves[position]._reduced_copy._shard
        return lambda leaves, numbers: leaves[position]

    def recipes(self, plan: Plan) -> Recipes:
        """Return how the fingerprints of a plan's values are made from those of these inputs."""
        arrays = self.array_positions()

        def reader(index: int) -> Reader:
            if index in self.fingerprints:
                return ConstantReader(self.fingerprints[index])
            source, _ = self.sources[index]
            if isinstance(source, DrawnSource):
                return source.word
            return reader_of(source, plan.input_specs[index], index in arrays)

        return Recipes(plan, reader)


def sources_of(graph: Graph) -> list[tuple[Source, DType]]:
    """Return what each input of a graph reads, and its dtype."""
    types = {x.input_index: x.dtype for x in graph.values if isinstance(x.op, Input)}
    return [(source, types[index]) for index, source in enumerate(graph.sources)]


@dataclass(eq=False, repr=False)
class Effects:
    """What a run does to its leaves. The outputs that it takes for this come after the results.

    Attributes:
        assigned: the position of each leaf that is assigned into, and the output that is its new value.
        reduced: the position of each pending tensor that the plan reduces, and the output to keep as its reduced copy.
        donated: the positions of the tensors that are spent.
    """

    assigned: Sequence[tuple[int, int]] = ()
    reduced: Sequence[tuple[int, int]] = ()
    donated: Sequence[int] = ()

    @property
    def owned(self) -> set[int]:
        """The positions of the leaves whose memory the plan may overwrite."""
        return {*self.donated, *(position for position, _ in self.assigned)}

    def overwritable(self, inputs: Inputs) -> dict[int, int]:
        """Return the position of the tensor, for each input that the plan may overwrite."""
        owned = self.owned
        return {index: position for index, position in inputs.shard_positions().items() if position in owned}


NO_EFFECTS = Effects()
