"""What the members of a collective agree on, and the blocks that they send each other."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.layout.sbp import sbp_text
from nkern.infer.layout.spec import TensorSpec


class PeerBlock(NamedTuple):
    """A block of one of this rank's arrays, which goes to a peer or comes from one."""

    peer: int
    starts: tuple[int, ...]
    shape: Shape


class RouteKind(enum.Enum):
    """Each value is the `kind` of the step. A distributed routine's step has the routine's name instead."""

    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    ALL_TO_ALL = "all_to_all"
    EDGES = "edges"
    TRANSFER = "transfer"
    ROUTINE = "routine"


@dataclass(frozen=True)
class Route:
    """The ranks that take a tensor from one layout to another."""

    kind: RouteKind
    ranks: tuple[int, ...]
    source: TensorSpec
    target: TensorSpec
    # The source and the target of each further tensor in a bucket.
    others: tuple[TensorSpec, ...] = ()

    def __str__(self) -> str:
        source, target = self.source, self.target
        text = f"{source.shape} {source.dtype} {sbp_text(source.sbp)} -> {sbp_text(target.sbp)}"
        if self.others:
            text += f", and {len(self.others) // 2} more"
        if source.placement is not target.placement:
            text += f" on {target.placement}"
        return text
