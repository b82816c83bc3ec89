"""Keeps Ctrl-C from cutting short a call that changes or spends tensors, and from being lost in a finaliser.

Python raises KeyboardInterrupt at almost any point, even between a call's return and the assignment of its results.
So a handler takes the place of Python's own, and defers the interrupt while the caller's tensors are not whole. It is
raised when the caller's loop comes round to its next such call, or else by a timer.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import functools
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from signal import default_int_handler
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# The seconds between attempts to raise a deferred interrupt.
_RETRY = 0.005
# The seconds after a call in which its caller is taken to be still within the same step.
_GRACE = 0.05
# The most seconds for which an interrupt waits for a collective, a loop, or the caller to let go of spent tensors.
_PATIENCE = 2.0
# The modules in which a call may stay for good: those of collectives, and of loops.
_UNBOUNDED = ("nkern.comm.", "nkern.runtime.running.loops")


@dataclass(eq=False, repr=False)
class _Deferred:
    """An interrupt that has yet to be raised.

    Attributes:
        position: that of the latest call since it arrived.
        collective: the frame of the collective or loop that a call was last found in, and since when.
    """

    arrived: float = field(default_factory=monotonic)
    position: list[int] | None = None
    collective: tuple[FrameType | None, float] = (None, math.inf)


@dataclass(eq=False, repr=False)
class _State:
    """What the handler knows of the main thread, which is the only one that Python interrupts.

    Attributes:
        ended: when the latest call did.
        spent: the tensors that the latest donating call spent. They die once its results have replaced them.
        spent_at: when it spent them.
        is_retry: whether the next SIGINT is the timer's, and not the user's.
    """

    thread: int | None
    is_in_call: bool = False
    ended: float = -math.inf
    spent: list[weakref.ref[Any]] = field(default_factory=list)
    spent_at: float = -math.inf
    deferred: _Deferred | None = None
    is_retry: bool = False


_state = _State(threading.main_thread().ident)
# `signal.getsignal` takes twenty times as long, since it tries to make an enum of the result.
handler_of = _signal.getsignal
_SIGINT = int(signal.SIGINT)
# Each finishes the work of finalisers that an interrupt has cut short.
repairs: list[Callable[[], None]] = []


def uninterrupted(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Return `function(*arguments)`, and defer a Ctrl-C until the caller has stored that. Calls may nest."""
    state = _state
    if state.is_in_call or get_ident() != state.thread:
        return function(*arguments)
    # A notebook puts Python's handler back before each cell.
    if handler_of(_SIGINT) is default_int_handler:
        _install()
    if state.deferred is not None:
        _raise_between_steps(state.deferred)
    try:
        state.is_in_call = True
        result = function(*arguments)
        state.ended = monotonic()
        return result
    finally:
        state.is_in_call = False


def admit_atomic() -> bool:
    """Return whether a brief call that runs no Python may go ahead without `uninterrupted`. It then counts as one."""
    state = _state
    if state.deferred is not None or handler_of(_SIGINT) is default_int_handler:
        return False
    if get_ident() == state.thread:
        state.ended = monotonic()
    return True


def note_spent(tensors: Iterable[object]) -> None:
    """Defer interrupts for a while, if the caller still holds any of these tensors."""
    if get_ident() == _state.thread:
        _state.spent = [*map(weakref.ref, tensors)]
        _state.spent_at = monotonic()


def is_default(handler: object) -> bool:
    """Return whether a handler of SIGINT is Python's own, or the one that stands in for it."""
    return handler is default_int_handler or handler is _handle


def guard_finalisers() -> None:
    """Raise again an interrupt that lands in a weak reference's callback or a `__del__`, where Python discards it."""
    sys.unraisablehook = functools.partial(_handle_unraisable, sys.unraisablehook)


def _handle_unraisable(report: Callable[[Any], object], unraisable: "sys.UnraisableHookArgs") -> None:
    is_interrupt = unraisable.exc_type is KeyboardInterrupt and get_ident() == _state.thread
    if not is_interrupt or not is_default(handler_of(_SIGINT)) or sys.is_finalizing():
        report(unraisable)
        return
    for repair in repairs:
        repair()
    _install()
    _defer(_Deferred())


def _install() -> None:
    _state.deferred = None
    _state.is_retry = False
    signal.signal(signal.SIGINT, _handle)


def _handle(number: int, frame: FrameType | None) -> None:
    is_retry, _state.is_retry = _state.is_retry, False
    deferred = _state.deferred
    if is_retry and deferred is None:
        return
    is_second = deferred is not None and not is_retry
    deferred = deferred or _Deferred()
    # A user's handler that passes the signal on to this one expects it to raise, as Python's does.
    if is_second or handler_of(_SIGINT) is not _handle or _may_raise(deferred, frame):
        _state.deferred = None
        raise KeyboardInterrupt
    if _state.is_in_call:
        deferred.position = _position(frame)
    _defer(deferred)


def _may_raise(deferred: _Deferred, frame: FrameType | None) -> bool:
    now = monotonic()
    # What is raised in that hook is discarded for good.
    if any(x.f_code is _handle_unraisable.__code__ for x in _stack(frame)):
        return False
    if not _state.is_in_call:
        return now - _state.ended > _GRACE and not _holds_spent()
    collective = next((x for x in _stack(frame) if str(x.f_globals.get("__name__")).startswith(_UNBOUNDED)), None)
    if collective is None or collective is not deferred.collective[0]:
        deferred.collective = (collective, now)
    return now - deferred.collective[1] > _PATIENCE


def _raise_between_steps(deferred: _Deferred) -> None:
    """A step may make several calls, as `w -= dw; b -= db` does. The next begins when the caller has jumped back."""
    previous, deferred.position = deferred.position, _position(sys._getframe(2))
    if previous is None or deferred.position > previous:
        return
    if not _holds_spent() or monotonic() - deferred.arrived > _PATIENCE:
        _state.deferred = None
        raise KeyboardInterrupt


def _holds_spent() -> bool:
    is_recent = monotonic() - _state.spent_at < _PATIENCE
    return is_recent and any(reference() is not None for reference in _state.spent)


def _position(frame: FrameType | None) -> list[int]:
    """Return the instruction that each frame has reached. Such lists grow in order until a loop starts again."""
    return [x.f_lasti for x in _stack(frame)]


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Return a frame and its callers, the outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return reversed(frames)


def _defer(deferred: _Deferred) -> None:
    _state.deferred = deferred
    # `threading` takes locks, which the interrupted code may be holding.
    _thread.start_new_thread(_retry, (deferred, get_ident()))


def _retry(deferred: _Deferred, thread: int) -> None:
    """Send a real signal, which also wakes a main thread that has gone to sleep."""
    time.sleep(_RETRY)
    if _state.deferred is not deferred:
        return
    if handler_of(_SIGINT) is _handle:
        _state.is_retry = True
    else:
        _state.deferred = None
    signal.pthread_kill(thread, signal.SIGINT)


def _reset_after_fork() -> None:
    global _state
    _state = _State(get_ident())


os.register_at_fork(after_in_child=_reset_after_fork)
