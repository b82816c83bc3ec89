"""Carries out a plan's collectives, in a key space that users' groups cannot reach."""

import functools
import threading
from collections.abc import Sequence

from nkern.comm import reduction
from nkern.comm.errors import ranks_text
from nkern.comm.meeting import Meeting
from nkern.infer.dtypes import Array
from nkern.infer.plan.steps import Collective
from nkern.infer.plan.views import View
from nkern.runtime import memory

MERGES = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@functools.lru_cache(maxsize=256)
def _key(ranks: tuple[int, ...], thread: str) -> str:
    return f"of tensors on {ranks_text(ranks)}" + ("" if thread == "MainThread" else f" in thread {thread!r}")


def meeting_of(ranks: tuple[int, ...]) -> Meeting:
    """Return the next collective of tensors among these sorted ranks. It meets those from threads of this name."""
    return Meeting(_key(ranks, threading.current_thread().name), ranks)


class Boxing:
    """A collective step, called with an array for each of `views`."""

    def __init__(self, step: Collective) -> None:
        self.step = step
        self.views: list[View | None] = list(step.views)
        source, target = step.route.source, step.route.target
        # The hash covers what the text leaves out, such as cuts. Those of tuples of integers agree across ranks.
        layouts = hash((source.placement.id, source.cuts, target.placement.id, target.cuts))
        self._terms = f"{step.route} [layouts {layouts & 0xFFFFFFFFFFFF:012x}]"

    def __call__(self, arrays: Sequence[Array]) -> None:
        step, meeting = self.step, meeting_of(self.step.route.ranks)
        if step.kind == "all_reduce":
            reduction.all_reduce(meeting, self._terms, arrays[0], arrays[1], MERGES[step.route.source.pending or "sum"])
            return
        meeting.agree(step.kind, self._terms)
        if step.fill is not None:
            arrays[-1][...] = step.fill
        sends, receives = (
            [(peer, memory.block(array, starts, shape)) for peer, starts, shape in transfers]
            for array, transfers in ((arrays[0], step.sends), (arrays[-1], step.receives))
        )
        meeting.transfer(sends, receives)
