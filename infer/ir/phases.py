"""Which pass, and which micro-batch, a job's op belongs to; and where the operands of a pipeline's stages meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nkern.infer.ir.builtin import Box, Broadcast
from nkern.infer.ir.op import Op
from nkern.infer.layout.placement import Placement, ranks_of

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


class MicroBatches:
    """One call of a function that runs on `count` micro-batches. Micro-batch i has every `count`-th row from row i.

    Attributes:
        rows: those of the whole batch.
        varying: the values that derive from the batch.
        visited: the placements on which those have met other tensors, in order.
        shared: the views and moves of other tensors, which serve every micro-batch. So a weight that two stages use
            travels once, and so does its gradient.
    """

    def __init__(self, count: int, rows: int) -> None:
        self.count, self.rows = count, rows
        self.varying: set[Value] = set()
        self.visited: list[Placement] = []
        self.shared: dict[tuple[Op, Value], Value] = {}

    @property
    def stages(self) -> list[Placement]:
        """The visited placements that hold no other."""
        return [x for x in self.visited if not any(_is_within(other, x) for other in self.visited)]

    def can_share(self, op: Op, inputs: Sequence[Value]) -> bool:
        """Return whether an op belongs in `shared`."""
        if isinstance(op, Box):
            is_shared = op.spec.placement is not inputs[0].placement
        else:
            is_shared = op.is_view and not isinstance(op, Broadcast)
        return is_shared and inputs[0].phase.run is not self and inputs[0] not in self.varying

    def meeting_place(self, operands: Sequence[Value], has_batch: bool) -> Placement:
        """Return where a call should run: on the later stage, or on the smaller of placements that nest."""

        def order(x: Value) -> int:
            if x.placement in self.visited:
                return self.visited.index(x.placement)
            return -1 if x in self.varying else len(self.visited)

        smallest = [x for x in operands if not any(_is_within(other.placement, x.placement) for other in operands)]
        place = max(smallest, key=order).placement
        if has_batch and place not in self.visited and not self.varying.issuperset(operands):
            self.visited.append(place)
        return place


class Phase(NamedTuple):
    """A pass over one of a run's micro-batches, or with no `run`, over the whole batch."""

    run: MicroBatches | None = None
    part: int = 0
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
