"""The thread that keeps collectives going while the user's code is elsewhere, and the way a rank leaves."""

import atexit
import collections
import contextlib
import logging
import os
import sys
import threading
import time
from typing import Any

from nkern.comm import launcher
from nkern.comm.endpoint import pause
from nkern.comm.environment import environment
from nkern.comm.errors import Failure, RankLeftError
from nkern.comm.matching.engine import ENDED, Engine
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.watchdog import ExitWatch, Watchdog

# The seconds between the thread's rounds: when nothing depends on it, and at first when something does.
_IDLE, _BUSY = 0.02, 0.0002

_log = logging.getLogger("nkern")


class Service:
    """Runs an engine in the background.

    Attributes:
        failed: the latest async collectives that failed. One whose error nobody saw is logged at exit.
    """

    def __init__(self) -> None:
        self.engine, self.failed = Engine(environment()), collections.deque[Instance](maxlen=16)
        self._watchdog, self._process = Watchdog(self.engine, self._serve), os.getpid()
        self._is_stopping, self._next_look = False, 0.0
        self._thread = threading.Thread(target=self._run, name="nkern-service", daemon=True)
        self._thread.start()
        atexit.register(self.leave)
        os.register_at_fork(after_in_child=self._disown)
        if mpi := self.engine.wire.mpi:
            # MPI deletes the attributes of COMM_SELF first, should the user finalise it.
            mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self.leave), None)

    def _serve(self) -> None:
        self.engine.poll()
        self.engine.start_workers()

    def _look(self) -> None:
        self._serve()
        if time.monotonic() > self._next_look:
            self._watchdog.look()
            self.engine.wire.release_abandoned()
            self._next_look = time.monotonic() + _IDLE

    def _run(self) -> None:
        engine, nap = self.engine, _IDLE
        try:
            while not self._is_stopping:
                # A thread that is waiting does this work itself.
                if engine.wake.wait(_IDLE if engine.blocked or not engine.live else nap):
                    engine.wake.clear()
                    nap = _BUSY
                    time.sleep(_BUSY)
                self._look()
                nap = min(nap * 1.1, _IDLE / 4)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            raise

    def leave(self, *_: Any) -> None:
        """Finish what was started. Then answer for this rank until all have ended, so that none waits for it."""
        engine, start = self.engine, time.monotonic()
        if os.getpid() != self._process or engine.refusal:
            return
        engine.has_ended = True
        try:
            with engine.wire.opened():
                while (waits := [x for x in list(engine.live.values()) if not x.is_done]) or engine.callbacks:
                    with engine.lock:
                        engine.poll()
                        is_calling = any(instance.is_done for instance in list(engine.callbacks))
                        if waits and not is_calling and all(map(_awaits_only_this_rank, waits)):
                            cause = f"{waits[0].located}: rank {engine.rank} ended before it could start."
                            engine.give_up(waits[0], Failure.of(RankLeftError, cause))
                    engine.start_workers()
                    pause(time.monotonic() - start)
                engine.close(ENDED)
                self._is_stopping = True
                engine.wake.set()
                self._thread.join()
                for instance in self.failed:
                    if instance.failure and not instance.is_seen:
                        _log.warning("Nothing waited for a collective that failed. %s", instance.failure.error())
                if engine.wire.mpi:
                    with contextlib.suppress(Exception):
                        sys.stdout.flush()
                    engine.wire.close(ExitWatch(engine, self._watchdog).look)
        except KeyboardInterrupt:
            launcher.end_job()

    def _disown(self) -> None:
        """A forked child has none of our threads, and must not use its parent's MPI or shared memory."""
        engine = self.engine
        engine.lock = engine.wire.lock = threading.RLock()
        if engine.wire.mpi:
            engine.close("only a rank's own process can communicate, not one that it has forked.")
        else:
            engine.live.clear()
            engine.held.clear()
            engine.blocked.clear()
            engine.wake = threading.Event()
            self._thread = threading.Thread(target=self._run, name="nkern-service", daemon=True)
            self._thread.start()


def _awaits_only_this_rank(instance: Instance) -> bool:
    return instance.stage is Stage.HELD and bool(instance.channel) and not any(gate.ranks for gate in instance.gates)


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
