"""The primitives whose bodies are regions: `Loop`, and its kinds that the data steers, `Range`, `While` and `Cond`.

As in XLA, a loop is one value that stands for all of its results, and `Result` picks one. `transforms.loops` has its
gradient and `passes.loops` its lowering, since each has to treat the bodies as whole graphs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from nkern.infer import dtypes
from nkern.infer.errors import PlacementError
from nkern.infer.ir.builtin import Source
from nkern.infer.ir.graph import Graph, Region, Value
from nkern.infer.ir.op import Specs, Stated
from nkern.infer.ir.phases import united
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, layout_of, refuse_transfer

# Each prime that stands for an extent in a loop's body, with that extent in each iteration.
VaryingExtents = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Parameter(Source):
    """What a loop hands its body at each iteration."""

    name = "parameter"


@dataclass(frozen=True)
class Loop(Stated):
    """Runs a body for each i below `count`. Each of its regions is the body for one of the `ranges` of i.

    The operands, and each body's parameters, are the carries, then the sequences, then what the bodies capture. A body
    is given rows `i::count` of each sequence. It gives the next carries, and then rows `i::count` of each other result.
    Rows that no iteration gives are zeros.

    Attributes:
        carries, sequences: how many there are.
        needs, results: the layouts of the operands and of the results.
        placement: all the ranks that take part.
        stages: if the iterations overlap as a pipeline's do, the placements that each passes through.
        counter: the index of the run-time number that is i.
        extents: those that vary with i, in a Python loop that has been rolled. No operand or result has one.
        controls: how many of the last operands say which bodies run. Every rank has those on its host.
    """

    name = "loop"
    arity = None
    needs_operands = False
    is_heavy = True
    controls: ClassVar[int] = 0

    count: int
    carries: int
    sequences: int
    needs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    placement: Placement
    ranges: tuple[tuple[int, int], ...]
    reverse: bool = False
    stages: tuple[Placement, ...] = ()
    counter: int | None = None
    extents: VaryingExtents = ()

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        if [(x.shape, x.dtype, x.placement) for x in upstream] != [(x.shape, x.dtype, x.placement) for x in self.needs]:
            raise PlacementError(f"{list(upstream)} are not the operands of a loop that needs {list(self.needs)}.")
        for have, need in zip(upstream, self.needs, strict=True):
            if have.boxing_disabled:
                refuse_transfer(have, need)
        return OpSignature(self.needs, TensorSpec.create((0,), dtypes.float32, self.placement, B))

    @property
    def stacks(self) -> int:
        """The number of its results that are no carries."""
        return len(self.results) - self.carries

    @property
    def is_counted(self) -> bool:
        """Whether `ranges` say what runs. If not, they give each body one iteration, for estimates."""
        return type(self) is Loop

    def iterations(self, body: int) -> range:
        """Return those that one of the regions runs, in order."""
        iterations = range(*self.ranges[body])
        return iterations[::-1] if self.reverse else iterations

    def parameter_specs(self, body: Region) -> list[TensorSpec]:
        """Return the layouts in which a body is given its parameters."""
        sequences = slice(self.carries, self.carries + self.sequences)
        specs = list(self.needs)
        specs[sequences] = [x.spec for x in body.parameters[sequences]]
        return specs


@dataclass(frozen=True)
class Range(Loop):
    """A loop whose i goes from one int64 control up to the other. It has only carries for results."""

    name = "range"
    controls = 2


@dataclass(frozen=True)
class While(Loop):
    """A loop that goes on while its first carry, a bool on the host, is true. It has only carries for results."""

    name = "while"


@dataclass(frozen=True)
class Cond(Loop):
    """Runs its second body once if its control is true, and else its first.

    Its results are carries, so that a branch can update an operand in place or leave it alone. The parameter of such
    a carry is the operand itself. Any other carry starts as zeros, which neither body reads.
    """

    name = "cond"
    controls = 1


@dataclass(frozen=True)
class Result(Stated):
    """The result of a loop at position `index`, which is laid out as `spec`."""

    name = "result"

    index: int
    spec: TensorSpec

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        return OpSignature(tuple(upstream), self.spec)


def add_loop(
    graph: Graph,
    bodies: Sequence[Region],
    count: int,
    initial: Sequence[Value],
    sequences: Sequence[tuple[Value, TensorSpec]],
    stacks: Sequence[TensorSpec],
    *,
    ranges: Sequence[tuple[int, int]],
    reverse: bool = False,
    stages: Sequence[Placement] = (),
    counter: int | None = None,
    kind: type[Loop] = Loop,
) -> Value:
    """Add a loop. Each sequence comes with the layout in which it is cut, and `stacks` are the other results'."""
    carries = [x.spec for x in bodies[0].parameters[: len(initial)]]
    captured = bodies[0].parameters[len(initial) + len(sequences) :]
    inputs = [*initial, *(x for x, _ in sequences), *captured]
    needs = (*carries, *(spec for _, spec in sequences), *_captured_layouts(captured, bodies))
    results = (*carries, *stacks)
    counts = (count, len(initial), len(sequences))
    op = kind(*counts, needs, results, placement_of(bodies), tuple(ranges), reverse, tuple(stages), counter)
    loop = graph.add(op, inputs)
    loop.regions = tuple(bodies)
    return loop


def placement_of(bodies: Sequence[Region]) -> Placement:
    """Return all the ranks that take part in some bodies."""
    values = [x for body in bodies for x in (*body.parameters, *body.values)]
    return united(list(dict.fromkeys(x.placement for x in values)))


def result(loop: Value, index: int) -> Value:
    """Add one of a loop's results."""
    assert isinstance(loop.op, Loop)
    return loop.graph.add(Result(index, loop.op.results[index]), [loop])


def _captured_layouts(captured: Sequence[Value], bodies: Sequence[Region]) -> list[TensorSpec]:
    """A reduction, or a small tensor's boxing, is made before the loop. A large tensor is gathered at each use."""
    wanted: dict[Value, dict[object, TensorSpec]] = defaultdict(dict)
    outer = set(captured)
    for body in bodies:
        for value in body.values:
            for x, need in zip(value.inputs, value.signature.inputs, strict=True):
                if x in outer:
                    wanted[x][layout_of(need)] = need
    results = {x for body in bodies for x in body.results}
    layouts = []
    for x in captured:
        needs = [need for need in wanted[x].values() if need.placement is x.placement]
        if x in results:
            layouts.append(x.spec)
        elif len(needs) == 1 and (x.nbytes <= SMALL or x.spec.pending) and not needs[0].pending:
            layouts.append(needs[0])
        elif any(not need.pending for need in needs):
            layouts.append(x.spec.resolved())
        else:
            layouts.append(x.spec)
    return layouts


def element_spec(sequence: TensorSpec) -> TensorSpec:
    """Describe one row of a tensor whose first axis is whole."""
    shape = sequence.shape[1:]
    sbp = tuple(entry if entry.axis is None else S(entry.axis - 1) for entry in sequence.sbp)
    batch_axis = sequence.batch_axis
    if batch_axis is not None:
        batch_axis = max(batch_axis - 1, 0) if shape else None
    return replace(sequence, shape=shape, sbp=sbp, cuts=sequence.cuts[1:], batch_axis=batch_axis)


def stack_spec(element: TensorSpec, length: int) -> TensorSpec:
    """Describe the tensor that has so many such rows."""
    sbp = tuple(entry if entry.axis is None else S(entry.axis + 1) for entry in element.sbp)
    batch_axis = None if element.batch_axis is None else element.batch_axis + 1
    shape = (length, *element.shape)
    return replace(element, shape=shape, sbp=sbp, cuts=((0, length), *element.cuts), batch_axis=batch_axis)
