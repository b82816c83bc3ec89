"""The thread that keeps collectives going while the user's code is elsewhere, and the way a rank leaves."""

import atexit
import collections
import contextlib
import logging
import os
import sys
import threading
import time

from nkern.comm import launcher
from nkern.comm.endpoint import pause
from nkern.comm.environment import environment
from nkern.comm.errors import Failure, RankLeftError
from nkern.comm.matching import progress
from nkern.comm.matching.engine import ENDED, Engine
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.watchdog import ExitWatch, Watchdog

# The seconds between the thread's rounds: when nothing depends on it, and at first when something does.
_IDLE = 0.02
_BUSY = 0.0002

_log = logging.getLogger("nkern")


class Service:
    """Runs an engine in the background.

    Attributes:
        failed: the latest async collectives that failed. One whose error nobody saw is logged at exit.
    """

    def __init__(self) -> None:
        self.engine = Engine(environment())
        self.failed = collections.deque[Instance](maxlen=16)
        self.watchdog = Watchdog(self.engine)
        self._process = os.getpid()
        self._is_stopping = False
        self._next_look = 0.0
        self._start_thread()
        atexit.register(self.leave)
        os.register_at_fork(after_in_child=self._disown)
        if mpi := self.engine.endpoint.mpi:
            # MPI deletes the attributes of COMM_SELF first, should the user finalise it.
            mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self.leave), None)

    def leave(self, *_: object) -> None:
        """Finish what was started. Then answer for this rank until all have ended, so that none waits for it."""
        engine = self.engine
        if os.getpid() != self._process or engine.refusal:
            return
        engine.has_ended = True
        try:
            with engine.endpoint.waiting():
                self._finish_instances()
                engine.close(ENDED)
                self._is_stopping = True
                engine.wake.set()
                self._thread.join()
                for instance in self.failed:
                    if instance.failure and not instance.is_seen:
                        _log.warning("Nothing waited for a collective that failed. %s", instance.failure.error())
                if engine.endpoint.mpi:
                    with contextlib.suppress(Exception):
                        sys.stdout.flush()
                    engine.messenger.close(ExitWatch(engine, self.watchdog).look)
        except KeyboardInterrupt:
            launcher.end_job()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="nkern-service", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        engine = self.engine
        interval = _IDLE
        try:
            while not self._is_stopping:
                # A thread that is waiting does this work itself.
                is_needed = engine.live and not engine.blocked
                if engine.wake.wait(interval if is_needed else _IDLE):
                    engine.wake.clear()
                    interval = _BUSY
                    time.sleep(_BUSY)
                self._serve()
                interval = min(interval * 1.1, _IDLE / 4)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            raise

    def _serve(self) -> None:
        self.engine.poll()
        progress.start_workers(self.engine)
        if time.monotonic() > self._next_look:
            self.watchdog.look()
            self.engine.endpoint.release_abandoned()
            self._next_look = time.monotonic() + _IDLE

    def _finish_instances(self) -> None:
        """Wait for every instance and callback. Fail those that wait for a call which this rank will never make."""
        engine = self.engine
        start = time.monotonic()
        while True:
            waits = [instance for instance in list(engine.live.values()) if not instance.is_done]
            if not waits and not engine.callbacks:
                return
            with engine.lock:
                engine.poll()
                is_calling_back = any(instance.is_done for instance in list(engine.callbacks))
                if waits and not is_calling_back and all(map(_awaits_only_this_rank, waits)):
                    cause = f"{waits[0].located}: rank {engine.rank} ended before it could start."
                    engine.give_up(waits[0], Failure.of(RankLeftError, cause))
            progress.start_workers(engine)
            pause(time.monotonic() - start)

    def _disown(self) -> None:
        """A forked child has none of our threads, and must not use its parent's MPI or shared memory."""
        engine = self.engine
        engine.lock = engine.endpoint.lock = threading.RLock()
        if engine.endpoint.mpi:
            engine.close("only a rank's own process can communicate, not one that it has forked.")
        else:
            engine.live.clear()
            engine.held.clear()
            engine.blocked.clear()
            engine.wake = threading.Event()
            self._start_thread()


def _awaits_only_this_rank(instance: Instance) -> bool:
    needs_others = any(dependency.ranks for dependency in instance.dependencies)
    return instance.stage is Stage.HELD and instance.channel is not None and not needs_others


_service: Service | None = None
_lock = threading.Lock()


def service() -> Service:
    """Return this process's service. Under a launcher the first call starts MPI, and every rank must make it."""
    global _service
    if _service is None:
        with _lock:
            _service = _service or Service()
    return _service


def engine() -> Engine:
    """Return this process's engine."""
    return service().engine
