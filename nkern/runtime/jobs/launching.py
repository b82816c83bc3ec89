"""Runs launched jobs, in order, on one thread. Its name is the same on every rank, so its collectives meet."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from nkern.arrays.devices import gpu
from nkern.comm.service import service
from nkern.infer.builder.job import Job, jobs
from nkern.infer.errors import Error, JobError, launched_at, user_line
from nkern.runtime import dispatch
from nkern.runtime.jobs.job_runs import Results, runner_of

_THREAD = "nkern-jobs"

_Result = TypeVar("_Result")

_log = logging.getLogger("nkern")
_lock = threading.RLock()
_pool: ThreadPoolExecutor | None = None
_is_closed = False


class _Future(Future[_Result]):
    """It cannot be cancelled, since the other ranks count on it. An error that nobody asks for is logged."""

    _is_seen = False

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            _refuse_waiting()
        error = super().exception(timeout)
        self._is_seen = True
        return error

    def result(self, timeout: float | None = None) -> _Result:
        self.exception(timeout)
        return super().result()

    def __del__(self) -> None:
        error = super().exception() if self.done() and not self._is_seen else None
        if error is not None:
            _log.warning("Nothing asked for the result of a launch that failed. %s", error)


def _refuse_waiting() -> None:
    if threading.current_thread().name.startswith(_THREAD):
        raise JobError("a watcher or a callback cannot wait for a launch, which would wait for it.", kind="deadlock")


def _submit(name: str, task: Callable[[], _Result]) -> Future[_Result]:
    global _pool
    future = _Future[_Result]()
    line = user_line()
    # What was fed, and what will be fetched, belongs to the caller's stream.
    stream = gpu().own_stream()

    def run() -> None:
        launched_at.set(line)
        try:
            with gpu().current(stream):
                result = task()
        except BaseException as error:
            if isinstance(error, Error):
                error.locate(name)
            future.set_exception(error)
        else:
            future.set_result(result)

    with _lock:
        if _is_closed:
            raise JobError("the environment has been closed.", kind="closed")
        _pool = _pool or ThreadPoolExecutor(1, _THREAD)
        _pool.submit(run)
    return future


def stop() -> None:
    """Wait for every launch, and end the thread."""
    global _pool
    _refuse_waiting()
    while pool := _pool:
        pool.submit(int).result()
        with _lock:
            # A callback may have launched more.
            if _pool is pool and pool._work_queue.empty():
                _pool = None
        if _pool is not pool:
            pool.shutdown()


def close() -> None:
    """Stop for good."""
    global _is_closed
    stop()
    _is_closed = True
    for job in jobs().values():
        job.discard()
    service().leave()


def launch(job: Job, feeds: object, fetch: object, rate: float | None, train: bool) -> Future[Results]:
    """Check and copy what is fed, here, so that a mistake raises at once. Then queue the run."""
    if dispatch.is_tracing():
        raise JobError("a job cannot be launched while a function is traced.", kind="tracing")
    runner = runner_of(job)
    try:
        prepared = runner.prepare(feeds, fetch, rate, bool(train))
    except Exception as error:
        if runner.shares_feeds:
            _submit(job.name, functools.partial(runner.refuse, error))
        raise
    return _submit(job.name, functools.partial(runner.run, prepared))


def variables(job: Job) -> Results:
    """Return the variables as they are after the launches so far."""
    runner = runner_of(job)
    runner.use_variables()
    is_inside = threading.current_thread().name.startswith(_THREAD)
    return runner.variables() if is_inside or _is_closed else _submit(job.name, runner.variables).result()
