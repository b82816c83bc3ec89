"""`should_stop`, by which the ranks agree on the step at which to obey a signal."""

import os
import signal
import threading
from types import FrameType
from typing import Any

import numpy as np

from nkern.comm.operations import AllReduce
from nkern.infer.errors import SetupError, TracingError, located
from nkern.runtime import interrupts, world
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.running.collectives import keyspace_of

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_NO, _YES = np.zeros(1, np.uint8), np.ones(1, np.uint8)

_received: set[int] = set()
# The handler that each signal had before.
_replaced: dict[int, Any] = {}


class _ShouldStop(AllReduce):
    name = "should_stop"
    advice = "Every rank must call nk.should_stop() as often as the others."


@located
def should_stop() -> bool:
    """Return True, on every rank at the same call, once any rank has had SIGTERM, SIGUSR1 or SIGINT.

    Every rank must call it, as at the end of each step. Its first call installs the handlers, which go on to call any
    of your own. From then on those signals do not end the process, but a second Ctrl-C raises `KeyboardInterrupt`.
    """
    if is_tracing():
        raise TracingError("a traced function would ask only once.", "Call it outside jit.")
    # Starting MPI may install handlers too, so that comes first.
    size = world.world_size()
    if not _replaced:
        _install()
    elif interrupts.handler_of(signal.SIGINT) is not _handle:
        _resume_in_new_cell()
    if size == 1:
        return bool(_received)
    keyspace = keyspace_of(tuple(range(size)))
    return bool(keyspace.call(_ShouldStop, _YES if _received else _NO, ("max", "id"), {})[0])


def _install() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise SetupError("only the main thread can install signal handlers.", "Call it once from there first.")
    for number in _SIGNALS:
        _replaced[number] = signal.signal(number, _handle)


def _resume_in_new_cell() -> None:
    """A notebook puts Python's handler back before each cell. An earlier cell's Ctrl-C is not meant for this one."""
    handler = signal.getsignal(signal.SIGINT)
    if interrupts.is_default(handler) and threading.current_thread() is threading.main_thread():
        _received.discard(signal.SIGINT)
        _replaced[signal.SIGINT] = signal.signal(signal.SIGINT, _handle)


def _handle(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.add(number)
    previous = _replaced.get(number)
    if callable(previous) and not interrupts.is_default(previous):
        previous(number, frame)


def _restore_after_fork() -> None:
    """A loader's worker never asks whether to stop, and its parent ends it with SIGTERM."""
    for number, previous in _replaced.items():
        if signal.getsignal(number) is _handle:
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
    _replaced.clear()
    _received.clear()


os.register_at_fork(after_in_child=_restore_after_fork)
