"""What a rank says about itself when another, which has waited long, asks."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from nkern.backends import cache
from nkern.comm.endpoint import is_ours
from nkern.comm.matching.engine import Engine
from nkern.comm.matching.instance import Stage
from nkern.comm.matching.messages import GroupView, Report, Stuck

# The most collectives that a report lists.
_LISTED = 3
# Stands for a time that is infinitely long ago, in seconds.
_NEVER = 1e9


def report_on(engine: Engine, asker: int, tickets: Sequence[int] = (), groups: Sequence[str] = ()) -> Report:
    """Return this rank's report. The engine's lock must be held."""
    stacks = {thread: list(_stack(frame)) for thread, frame in sys._current_frames().items()}
    try:
        return _report(engine, asker, tickets, groups, stacks)
    finally:
        # This frame is among them. That cycle would keep every thread's arrays until a garbage collection.
        stacks.clear()


def _report(
    engine: Engine, asker: int, tickets: Sequence[int], groups: Sequence[str], stacks: dict[int, list[FrameType]]
) -> Report:
    blocked = [instance for instance, _ in list(engine.blocked.values())]
    others = (instance for instance in reversed(engine.live.values()) if instance not in blocked)
    waits = [f"is waiting in {instance.located}" for instance in blocked]
    for instance in itertools.islice(others, _LISTED):
        waits.append(f"{'gave up on' if instance.failure else 'has started'} {instance.located}")
    absent = {str(ticket): engine.leader.absent(asker, ticket) for ticket in tickets}
    known = [engine.registry.bound[name] for name in groups if name in engine.registry.bound]
    return Report(
        has_ended=engine.has_ended,
        is_blocked=bool(blocked),
        since_compiling=_seconds_since_compiling([frame for stack in stacks.values() for frame in stack]),
        line=_own_line(_working_stack(stacks)),
        waits=waits[:_LISTED],
        held=[instance.key for instance in engine.held] if engine.has_ended else [],
        stuck=_stuck(engine, stacks),
        absent={ticket: members for ticket, members in absent.items() if members},
        groups={x.name: GroupView(text=str(x), ranks=x.ranks or (), attempt=x.attempt, line=x.line) for x in known},
    )


def describe(rank: int, report: Report | None) -> str:
    """Return a line of an error or a warning."""
    if report is None:
        return f"  rank {rank} does not answer: it is stopped, or in a long call that holds the GIL"
    states = list(report["waits"])
    if report["has_ended"]:
        states.insert(0, "has ended")
    elif not any(state.startswith("is waiting") for state in states):
        activity = "running" if report["since_compiling"] else "compiling at"
        states.insert(0, f"is {activity} {report['line']}")
    return f"  rank {rank} {', and '.join(states)}"


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _working_stack(stacks: dict[int, list[FrameType]]) -> list[FrameType]:
    """Return the main thread's stack, or if the program has ended, that of a thread which keeps the process alive."""
    main = threading.main_thread()
    stack = stacks.get(main.ident or 0, [])
    if stack and _module(stack[-1]) == "threading":
        for thread in threading.enumerate():
            if thread is not main and not thread.daemon and thread.ident in stacks:
                return stacks[thread.ident]
    return stack


def _own_line(stack: Sequence[FrameType]) -> str:
    """Return the innermost line that is not in an installed library."""
    libraries = tuple({sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib", "<frozen"})
    own = (x for x in stack if not x.f_code.co_filename.startswith(libraries) and not _module(x).startswith("nkern."))
    frame = next(own, stack[0] if stack else None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "?"


def _seconds_since_compiling(frames: Sequence[FrameType]) -> float:
    if any(_module(frame) == "numba.core.compiler_lock" for frame in frames):
        return 0.0
    return min(cache.seconds_since_compiling(), _NEVER)


def _stuck(engine: Engine, stacks: dict[int, list[FrameType]]) -> Stuck | None:
    """Return this rank's one wait, if nothing here can start a collective until that ends.

    Another thread, a callback or a held instance could, and so could a program that set a timeout and expects it.
    """
    ours = {thread.ident for thread in threading.enumerate() if is_ours(thread)}
    blocked = dict(engine.blocked)
    if len(blocked) != 1 or stacks.keys() - ours != blocked.keys():
        return None
    if engine.callbacks or not all(instance.is_done for instance in engine.held):
        return None
    ((instance, since),) = blocked.values()
    awaits_members = not instance.is_done and instance.stage is Stage.ANNOUNCED and instance.missing
    if not awaits_members or not instance.has_default_timeout:
        return None
    now = time.monotonic()
    return Stuck(
        ticket=instance.ticket,
        located=instance.located,
        missing=instance.missing,
        blocked_for=now - since,
        age=now - instance.looked_at,
    )
