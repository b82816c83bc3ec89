"""The handle of a collective that was started without waiting."""

import contextlib
import functools
import logging
import numbers
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from nkern.comm.errors import CancelledError, CollectiveArgumentError, CollectiveTimeoutError, Failure
from nkern.comm.matching import progress
from nkern.comm.matching.engine import in_callback
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.service import service
from nkern.infer.errors import Error, user_line
from nkern.infer.tracebacks import trim

_Result = TypeVar("_Result", covariant=True)

# The seconds of a wait that only lets this rank make progress.
_MOMENT = 0.001

_log = logging.getLogger("nkern")


class Handle(Generic[_Result]):
    """A running collective. It goes on whether or not the handle is kept. Leave its arrays alone until it is done."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._engine = service().engine
        self._callbacks: list[Callable[[Handle[_Result]], object]] = []
        # Held while the callbacks run. One of them may wait for this handle, which `_depth` counts.
        self._calling = threading.RLock()
        self._depth = 0
        instance.listeners.append(_note_failure)

    def wait(self, timeout: float | None = None) -> _Result:
        """Return the result or raise the error, once the callbacks have run.

        After `timeout` seconds it raises `CollectiveTimeoutError`, and the collective goes on.
        """
        instance = self._instance
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise CollectiveArgumentError(f"the timeout must be a number of seconds, not {timeout!r}.")
        if not self._wait(timeout):
            raise CollectiveTimeoutError(f"{instance.located} is still running after a wait of {timeout} s.")
        try:
            result = instance.outcome()
        except Error as error:
            trim(error)
            raise
        return result if instance.operation.gives_result else None  # type: ignore[return-value]

    def test(self) -> bool:
        """Return whether it has ended, with a result or an error. `wait` would then return at once."""
        # Without THREAD_MULTIPLE our threads run only while the user's waits.
        return self._wait(0 if self._engine.endpoint.is_threaded else _MOMENT)

    def cancel(self) -> bool:
        """Make it raise `CancelledError` on every member, and return True, unless all have already started it."""
        instance, engine = self._instance, self._engine
        failure = Failure.of(CancelledError, f"{instance.located}: rank {engine.rank} cancelled it at {user_line()}.")
        with engine.endpoint.waiting():
            with engine.lock:
                if instance.stage is not Stage.AGREED and not instance.is_done:
                    engine.check_open()
                    engine.give_up(instance, failure)
            while instance.stage is not Stage.AGREED and not instance.is_done:
                progress.wait(engine, instance, _MOMENT)
        is_cancelled = instance.is_done and instance.failure is not None and instance.failure.kind == failure.kind
        instance.is_seen |= is_cancelled
        return is_cancelled

    def add_done_callback(self, callback: Callable[["Handle[_Result]"], object]) -> None:
        """Call `callback(handle)` once it has ended, perhaps on another thread. An exception in it is logged."""
        if not callable(callback):
            raise CollectiveArgumentError(f"a callback must be callable, not {callback!r}.")
        with self._engine.lock:
            self._callbacks.append(callback)
            if not self._instance.is_done:
                self._engine.callbacks.add(self._instance)
                self._instance.listeners.append(lambda _: _callback_queue().put(self))
                return
        self._call_back(None)

    def _wait(self, seconds: float | None) -> bool:
        if not self._instance.is_done:
            self._engine.check_open()
            if not progress.wait(self._engine, self._instance, seconds):
                return False
        return self._call_back(seconds)

    def _call_back(self, seconds: float | None) -> bool:
        """Run the callbacks, or wait for the thread that is running them. Return whether they have all run."""
        if not self._calling.acquire(timeout=-1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)):
            return False
        token = in_callback.set(True)
        self._depth += 1
        try:
            while self._callbacks:
                try:
                    self._callbacks.pop(0)(self)
                except Exception:
                    _log.exception("A callback of %s raised.", self._instance.located)
        finally:
            in_callback.reset(token)
            self._depth -= 1
            if not self._depth and not self._callbacks:
                self._engine.callbacks.discard(self._instance)
            self._calling.release()
        return True

    def __repr__(self) -> str:
        instance = self._instance
        outcome = instance.failure.kind if instance.failure else "done"
        return f"<Handle of {instance.name}: {outcome if instance.is_done else 'running'}>"


def _note_failure(instance: Instance) -> None:
    if instance.failure:
        service().failed.append(instance)


@functools.cache
def _callback_queue() -> "queue.SimpleQueue[Handle[object]]":
    """Start the thread for callbacks, which may be slow or make collectives of their own, and return its queue."""
    handles: queue.SimpleQueue[Handle[object]] = queue.SimpleQueue()

    def run() -> None:
        while True:
            handle = handles.get()
            # A callback's `sys.exit` has no program to end here, so the next callback runs.
            while True:
                with contextlib.suppress(SystemExit):
                    handle._wait(None)
                    break

    threading.Thread(target=run, name="nkern-callbacks", daemon=True).start()
    return handles
