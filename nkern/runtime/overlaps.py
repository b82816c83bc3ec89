"""Lets a traced function's write to one tensor reach the others that it was given, where those overlap.

Each tensor is an input of its own, so that a view at another position needs no other plan. Only where one is used
after an overlapping one was written to does the plan carry that write across, and assume how the two lie.
"""

import bisect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nkern.arrays.picking import picker
from nkern.infer.errors import UnsupportedError
from nkern.infer.functions import view_chains
from nkern.infer.ir.graph import Value
from nkern.runtime.identities import distinct_counter
from nkern.runtime.tensor_data import Tensor


class Writes:
    """The writes to a trace's leaves, and the uses of them. Both are timed by the count of writes so far."""

    def __init__(self) -> None:
        self.count = 0
        self.first_write: dict[int, int] = {}
        self.last_use: dict[int, int] = {}
        # For each base: the time of each write, the leaf, and its new value.
        self._by_base: dict[int, list[tuple[int, int, Value]]] = {}

    def note(self, leaves: Sequence[Any], at: int, value: Value) -> None:
        """Note a leaf's new value."""
        if isinstance(leaves[at], Tensor):
            self.first_write.setdefault(at, self.count)
            self._by_base.setdefault(id(leaves[at]._base), []).append((self.count, at, value))
            self.count += 1

    def applied(self, leaves: Sequence[Any], at: int, value: Value) -> Value:
        """Return a leaf's value, with what has been written to the others since it was last used."""
        x = leaves[at]
        if not isinstance(x, Tensor):
            return value
        since = self.last_use.get(at, 0)
        self.last_use[at] = self.count
        writes = self._by_base.get(id(x._base), [])
        for _, other, new in writes[bisect.bisect_left(writes, since, key=operator.itemgetter(0)) :]:
            if other != at and x._overlaps(leaves[other]):
                value = _carried(new, leaves[other], value, x)
        return value

    def close(self, leaves: Sequence[object]) -> Callable[[Sequence[Any]], bool] | None:
        """End the trace. Return what tells whether other leaves overlap as these do, or None if that cannot matter."""
        # The values would keep the whole graph alive.
        self._by_base.clear()
        if not self.count:
            return None
        traced = self._assumptions(leaves)
        # Calls that have one key have their tensors in the same places.
        positions = [at for at, x in enumerate(leaves) if type(x) is Tensor]
        tensors_of = picker(positions)
        count_distinct = distinct_counter(len(positions))

        def overlap_as_traced(others: Sequence[Any]) -> bool:
            tensors = tensors_of(others)
            for x in tensors:
                if x._view is not None:
                    return self._assumptions(others) == traced
            if count_distinct(tensors) == len(tensors):
                return not traced
            return self._assumptions(others) == traced

        return overlap_as_traced

    def _assumptions(self, leaves: Sequence[Any]) -> list[Hashable]:
        """Return what a plan has to know of how these leaves overlap. It serves any that give the same."""
        bases = [id(x if x._view is None else x._base) for x in leaves if type(x) is Tensor]
        if len(set(bases)) == len(bases):
            return []
        found: list[Hashable] = []
        for written, time in self.first_write.items():
            for used, x in enumerate(leaves):
                is_later = used != written and self.last_use.get(used, 0) > time
                if is_later and type(x) is Tensor and x._overlaps(leaves[written]):
                    steps = (leaves[at]._chain.steps for at in (written, used))
                    found.append((written, used, x._base.spec, *steps))
        return found


def _carried(new: Value, written: Tensor, old: Value, used: Tensor) -> Value:
    if written._indices or used._indices:
        raise UnsupportedError(
            "the function writes to a tensor that may overlap another that it uses, and a tensor indexes one of them.",
            "Pass their base and the index, and take the view inside the function.",
        )
    new.graph.begin("view")
    return view_chains.carried(used._base.spec, new, written._chain.steps, old, used._chain.steps)
