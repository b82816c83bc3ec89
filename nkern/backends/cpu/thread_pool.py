"""The pool of threads that runs compiled kernels.

Workers are ordinary Python threads that spend their time in native code, without the GIL. One caller at a time
has the pool; another that finds it busy works alone, and gets the same bits.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable

from nkern.arrays import memory
from nkern.backends.cpu import runner
from nkern.backends.cpu.loader import load
from nkern.backends.cpu.target import host_target
from nkern.infer import dtypes

_WORD = ctypes.c_void_p


class ThreadPool:
    """Runs batches of launches, on the calling thread and on `size - 1` workers.

    Attributes:
        address, state: where the runner is, and what it shares with the workers.
        alarms: calling one puts a worker to work: at first by starting it, and later by waking it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.alarms: list[Callable[[], None]] = []
        self._runner = load(runner.Runner(memory.DATA_OFFSET), host_target())
        self._worker = load(runner.Worker(memory.DATA_OFFSET), host_target())
        self._words = memory.empty((runner.pool_bytes(size) // 8,), dtypes.int64)
        # A worker may still be looking at it while the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        self.address = self._runner.address
        self.state = memory.address(self._words)
        self._run = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.c_char_p)(self.address)
        self._reset()
        # A forked child has none of its parent's workers.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[0] = self.size
        self._words[1:] = 0
        self.alarms[:] = [
            threading.Thread(target=self._work, args=(thread,), name=f"nkern-{thread}", daemon=True).start
            for thread in range(1, self.size)
        ]

    def starter(self, records: int) -> Callable[[bytes], None]:
        """Return what runs the records at an address, given a run's argument table."""
        run = functools.partial(self._run, _WORD(self.state if self.size > 1 else None), _WORD(records))
        return run if self.size == 1 else functools.partial(self._lead, run)

    def _lead(self, run: Callable[[bytes], None], table: bytes) -> None:
        if self.alarms:
            self.wake()
        run(table)

    def wake(self) -> None:
        """Put the workers to work. Another caller may be doing so too."""
        with contextlib.suppress(IndexError):
            while True:
                self.alarms.pop()()

    def _work(self, thread: int) -> None:
        work = ctypes.CFUNCTYPE(None, _WORD, ctypes.c_int64)(self._worker.address)
        asleep = threading.Lock()
        asleep.acquire()
        while True:
            # The alarm is set first. An idle worker needs the GIL to set it, and may get that only once the next
            # call has begun, through all of which it would then sleep.
            self.alarms.append(asleep.release)
            work(self.state, thread)
            asleep.acquire()


@functools.cache
def thread_pool(size: int) -> ThreadPool:
    return ThreadPool(size)
