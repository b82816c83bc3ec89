"""Which pass, and which micro-batches, an op belongs to; and where the operands of a pipeline's stages meet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from nkern.infer.ir.builtin import Box, Broadcast
from nkern.infer.ir.op import Op
from nkern.infer.layout.placement import Placement, ranks_of
from nkern.infer.layout.symbols import Symbol


@dataclass(frozen=True, eq=False)
class Parts(Symbol):
    """Micro-batches `start` to `stop` of `count`. Their shapes and cuts are alike, so one trace stands for them all.

    Part i has every `count`-th row from row i. `loop` tells one call of `micro_batched` from the others in its graph.
    """

    _is_plain = True

    loop: int
    count: int
    start: int
    stop: int

    def rows(self, whole: int) -> int:
        """Return how many rows each of them has, of a batch of `whole`."""
        return len(range(self.start, whole, self.count))


class _Placed(Protocol):
    """What this module needs of a graph's `Value`, which is defined in terms of phases."""

    @property
    def placement(self) -> Placement: ...
    @property
    def phase(self) -> "Phase": ...


_Value = TypeVar("_Value", bound=_Placed)


class MicroBatches(Generic[_Value]):
    """One call of a function that runs on micro-batches.

    Attributes:
        rows: those of the whole batch.
        varying: the values that derive from the batch.
        counters: those that hold a part's own number.
        visited: the placements on which the batch has met other tensors, in order.
        shared: the views and moves of other tensors, which serve every micro-batch. So a weight that two stages use
            travels once, and so does its gradient.
    """

    def __init__(self, count: int, rows: int) -> None:
        self.count = count
        self.rows = rows
        self.varying: set[_Value] = set()
        self.counters: set[_Value] = set()
        self.visited: list[Placement] = []
        self.shared: dict[tuple[Op, _Value], _Value] = {}

    @property
    def stages(self) -> list[Placement]:
        """The visited placements that hold no other."""
        return [x for x in self.visited if not any(_is_within(other, x) for other in self.visited)]

    def can_share(self, op: Op, inputs: Sequence[_Value]) -> bool:
        """Return whether an op belongs in `shared`."""
        if isinstance(op, Box):
            is_shared = op.spec.placement is not inputs[0].placement
        else:
            is_shared = op.is_view and not isinstance(op, Broadcast)
        return is_shared and inputs[0].phase.run is not self and inputs[0] not in self.varying

    def meeting_place(self, operands: Sequence[_Value], has_batch: bool) -> Placement:
        """Return where a call should run: on the later stage, or on the smaller of placements that nest."""

        def order(x: _Value) -> int:
            if x.placement in self.visited:
                return self.visited.index(x.placement)
            return -1 if x in self.varying else len(self.visited)

        placements = {x.placement for x in operands}
        smallest = [x for x in operands if not any(_is_within(other, x.placement) for other in placements)]
        place = max(smallest, key=order).placement
        if has_batch and place not in self.visited and not self.varying.issuperset(operands):
            self.visited.append(place)
        return place


class Phase(NamedTuple):
    """A pass over some of a run's micro-batches, or with no `run`, over the whole batch."""

    run: MicroBatches[Any] | None = None
    parts: Parts | None = None
    is_backward: bool = False


def _is_within(inner: Placement, outer: Placement) -> bool:
    return inner.size < outer.size and all(rank in outer for rank in inner.ranks)


def united(placements: Sequence[Placement]) -> Placement:
    """Return the one placement, or the line of all the ranks of several."""
    if len(set(placements)) == 1:
        return placements[0]
    ranks = ranks_of(placements)
    device = "cuda" if all(x.device == "cuda" for x in placements) else "cpu"
    return Placement._from_fields(device, (len(ranks),), ranks, placements[0].described_width)
