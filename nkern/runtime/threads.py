"""The team of threads that runs compiled kernels.

Workers are ordinary Python threads that spend their time in native code, without the GIL. One caller at a time
has the team; another that finds it busy works alone, and gets the same bits.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

from nkern.codegen import memory
from nkern.codegen.cpu import runner
from nkern.codegen.cpu.loader import load
from nkern.codegen.cpu.target import host_target
from nkern.infer import dtypes

_WORD = ctypes.c_void_p


class Team:
    """Runs stretches of launches, on the calling thread and on `size - 1` workers. `address` is the runner's."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._runner = load(runner.Runner(memory.DATA_OFFSET), host_target())
        self._worker = load(runner.Worker(memory.DATA_OFFSET), host_target())
        self.address = self._runner.address
        self._run = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.c_char_p)(self.address)
        self._disband()
        # A forked child has none of its parent's workers.
        os.register_at_fork(after_in_child=self._disband)

    def _disband(self) -> None:
        self._state = memory.empty((runner.team_bytes(self.size) // 8,), dtypes.int64)
        self._state[0], self._state[1:] = self.size, 0
        self._state_at = _WORD(memory.address(self._state))
        # A worker may still be looking at it while the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self._busy = threading.Lock()
        # Calling one of these puts a worker to work: at first by starting it, and later by waking it.
        self._alarms = [
            threading.Thread(target=self._work, args=(thread,), name=f"nkern-{thread}", daemon=True).start
            for thread in range(1, self.size)
        ]

    def starter(self, stretch: int) -> Callable[[bytes], None]:
        """Return what runs the records at an address, given a call's slots."""
        return (
            functools.partial(self._run, None, _WORD(stretch))
            if self.size == 1
            else functools.partial(self._lead, _WORD(stretch))
        )

    def _lead(self, stretch: ctypes.c_void_p, slots: bytes) -> None:
        if not self._busy.acquire(False):
            self._run(None, stretch, slots)
            return
        try:
            while self._alarms:
                self._alarms.pop()()
            self._run(self._state_at, stretch, slots)
        finally:
            self._busy.release()

    def _work(self, thread: int) -> None:
        work = ctypes.CFUNCTYPE(None, _WORD, ctypes.c_int64)(self._worker.address)
        asleep = threading.Lock()
        asleep.acquire()
        while True:
            work(self._state_at, thread)
            self._alarms.append(asleep.release)
            asleep.acquire()


@functools.cache
def team(size: int) -> Team:
    """Return the process's team of this size."""
    return Team(size)
