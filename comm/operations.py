"""What each collective asks its members to agree on, and the transfer that follows.

An operation holds no arrays, so one serves every call with the same arguments. Making it checks those arguments.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.comm.errors import disagreement
from nkern.comm.transports.patterns import Broadcast, Exchange, Gather, Pattern, Reduce, cuts_of, even_cuts, span, spans
from nkern.comm.transports.selection import DEFAULT_ALGORITHM, Algorithm
from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import Array, DType

MERGES = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
FINALS = ("id", "div")

# The source of a call that has none, and the target of one that has no result.
EMPTY: Array = np.empty(0, np.uint8)
_NOTHING = Exchange((), (), 0)


class Gathered(NamedTuple):
    """Each member's detail and line at their agreement, in order of group rank. Details are as JSON gives them."""

    name: str
    ranks: Sequence[int]
    details: Sequence[Any]
    lines: Sequence[str]

    def mismatch(self, subject: str, views: Sequence[str], fix: str) -> Exception:
        """Return the error for members that disagree, given each one's view of the subject."""
        return disagreement(self.name, subject, zip(self.ranks, views, self.lines, strict=True), fix).error()


class Operation:
    """One member's part in a collective.

    Attributes:
        advice: the fix for a member that has ended without making this call.
        choices: the options by which its algorithm can be chosen.
        moves_data: whether a transfer follows the agreement.
        shape: that of the result, if it is known before the group has formed and agreed.
        terms: what must be the same on every member, as an error would show it.
    """

    name: str
    advice = "Every member must make this call."
    algorithm = DEFAULT_ALGORITHM
    choices: tuple[str, ...] = ()
    moves_data = True
    gives_result = True

    def __init__(self, shape: Shape, dtype: DType, size: int) -> None:
        self.source_shape = shape
        self.dtype = dtype
        self.size = size
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.shape: Shape | None = shape
        self.terms = {"operation": self.name}

    @property
    def fast_path_terms(self) -> str:
        """What must be equal on every member for `plan` to be right without details, or "" if it has no fast path."""
        return str(self.terms) if self.moves_data and self.algorithm == DEFAULT_ALGORITHM else ""

    def use(self, algorithm: Algorithm) -> None:
        """Choose the algorithm, which is then among the terms."""
        self.algorithm = algorithm
        self.terms.update(algorithm.terms())

    def detail(self, out: Shape | None) -> object:
        """Return what the other members need to know about this one, given the shape of its `out`."""
        return None

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        """Return the result's shape and the transfer. Without `gathered`, suppose that the others' arrays are alike."""
        return self.source_shape, _NOTHING

    def _require_same_array(self) -> None:
        self.terms.update(shape=str(self.source_shape), dtype=str(self.dtype))


class Barrier(Operation):
    """Every member waits for the others."""

    name = "barrier"
    gives_result = False


class AllReduce(Operation):
    """Every member gets the merged arrays."""

    name = "all_reduce"
    choices: tuple[str, ...] = ("hint", "subdiv_offsets")

    def __init__(self, shape: Shape, dtype: DType, size: int, merge: str, final: str) -> None:
        super().__init__(shape, dtype, size)
        if merge not in tuple(MERGES):
            raise ValueError(f"merge is one of {', '.join(MERGES)}, not {merge!r}.")
        if final not in FINALS:
            raise ValueError(f"final is one of {', '.join(FINALS)}, not {final!r}.")
        if final == "div" and dtype == dtypes.bool_:
            raise TypeError("bools cannot be divided.")
        if merge != "add" and dtypes.is_complex(dtype):
            raise TypeError("complex numbers can only be added.")
        self._require_same_array()
        self.terms.update(merge=merge, final=final)
        self._pattern = Reduce(MERGES[merge], dtypes.part(dtype), size if final == "div" else 1, self.nbytes)

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        return self.source_shape, self._pattern


class ReduceScatter(AllReduce):
    """Every member gets some rows of the merged arrays."""

    name = "reduce_scatter"
    choices = ("hint",)

    def __init__(self, shape: Shape, dtype: DType, size: int, merge: str, final: str) -> None:
        super().__init__(shape, dtype, size, merge, final)
        if not shape:
            raise ValueError("a scalar cannot be cut into parts.")
        self.shape = None if shape[0] % size else (shape[0] // size, *shape[1:])

    def detail(self, out: Shape | None) -> object:
        return None if self.shape else out

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        count, *row = self.source_shape
        row_cuts = even_cuts(count, self.size, 1)
        shapes = [(stop - start, *row) for start, stop in itertools.pairwise(row_cuts)]
        if gathered:
            _check_outs(gathered, gathered.details, shapes)
        cuts = even_cuts(count, self.size, math.prod(row) * self.dtype.itemsize)
        return shapes[group_rank], self._pattern._replace(cuts=cuts)


class AllGather(Operation):
    """Every member gets the arrays, joined on axis 0."""

    name = "all_gather"
    choices = ("hint",)

    def __init__(self, shape: Shape, dtype: DType, size: int) -> None:
        super().__init__(shape, dtype, size)
        self.shape = None
        self.terms.update(dtype=str(dtype))

    @property
    def fast_path_terms(self) -> str:
        common = super().fast_path_terms
        return f"{common} {self.source_shape}" if common and self.source_shape else ""

    def detail(self, out: Shape | None) -> object:
        return [self.source_shape, out]

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        shapes = [tuple(shape) for shape, _ in gathered.details] if gathered else [self.source_shape] * self.size
        if gathered and len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            raise gathered.mismatch("shape", list(map(str, shapes)), "Only the first axis may differ.")
        if not self.source_shape:
            raise ValueError("a scalar has no axis 0 to join along. Pass [x].")
        joined = (sum(shape[0] for shape in shapes), *self.source_shape[1:])
        if gathered:
            _check_outs(gathered, [out for _, out in gathered.details], [joined] * self.size)
        return joined, Gather(cuts_of(math.prod(shape) * self.dtype.itemsize for shape in shapes))


class AllToAll(Operation):
    """Part i of every member's array goes to member i."""

    name = "all_to_all"
    choices = ("hint",)

    def __init__(self, shape: Shape, dtype: DType, size: int) -> None:
        super().__init__(shape, dtype, size)
        if not shape or shape[0] % size:
            raise ValueError(f"axis 0 of shape {shape} cannot be cut into {size} equal parts.")
        self._require_same_array()

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        parts = list(enumerate(spans(even_cuts(self.nbytes, self.size, 1))))
        return self.source_shape, Exchange(parts, parts, self.nbytes // self.size, is_plain=True)


class BroadcastSend(Operation):
    """Every member gets this one's array."""

    name = "broadcast"
    sends = True
    choices: tuple[str, ...] = ("hint",)

    def __init__(self, shape: Shape, dtype: DType, size: int) -> None:
        super().__init__(shape, dtype, size)
        self._require_same_array()

    def detail(self, out: Shape | None) -> object:
        return self.sends

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        if gathered is None:
            return self.source_shape, Broadcast(self.nbytes, group_rank if self.sends else None)
        if sum(gathered.details) != 1:
            roles = ["sends" if sends else "receives" for sends in gathered.details]
            raise gathered.mismatch("the sender", roles, "Exactly one member must call broadcast_send.")
        return self.source_shape, Broadcast(self.nbytes, gathered.details.index(True))


class BroadcastReceive(BroadcastSend):
    """This member gets another's array."""

    sends = False

    def __init__(self, _shape: Shape, _dtype: DType, size: int, shape: object, dtype: object) -> None:
        super().__init__(as_shape(shape), dtypes.as_dtype(dtype), size)


class Send(BroadcastSend):
    """The first of two members gives the second an array, and gets no result."""

    name = "send"
    choices = ()
    gives_result = False

    def detail(self, out: Shape | None) -> object:
        return None

    def plan(self, group_rank: int, gathered: Gathered | None) -> tuple[Shape, Pattern]:
        whole = span(0, self.nbytes)
        is_alone = self.size == 1
        if self.sends:
            return (0,), Exchange([] if is_alone else [(1, whole)], [], self.nbytes, is_plain=True)
        return self.source_shape, Exchange([(0, whole)] if is_alone else [], [(0, whole)], self.nbytes, is_plain=True)


class Receive(Send):
    """The second of two members gets the array. A member that is alone gets it from its own source."""

    name = "recv"
    sends = False
    gives_result = True

    def __init__(self, _shape: Shape, _dtype: DType, size: int, shape: object, dtype: object) -> None:
        super().__init__(as_shape(shape), dtypes.as_dtype(dtype), size)
        self.terms.update(operation=Send.name)


class AllGatherObject(Operation):
    """Every member gets one small value from each. It travels with their agreement, so no transfer follows."""

    moves_data = False

    def __init__(self, name: str, terms: dict[str, str], own: object = None) -> None:
        self.name = name
        self._own = own
        super().__init__((0,), dtypes.uint8, 0)
        self.terms.update(terms)

    def detail(self, out: Shape | None) -> object:
        return self._own


def _check_outs(gathered: Gathered, outs: Sequence[Sequence[int] | None], shapes: Sequence[Shape]) -> None:
    """Refuse on every member if any has an `out` that is not of its result's shape."""
    if outs.count(None) == len(outs):
        return
    pairs = [(None if out is None else tuple(out), shape) for out, shape in zip(outs, shapes, strict=True)]
    if any(out not in (None, shape) for out, shape in pairs):
        views = [f"out of shape {out} for {shape}" for out, shape in pairs]
        raise gathered.mismatch("the result's shape", views, "Pass an out of the result's shape, or none.")
