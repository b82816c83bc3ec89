"""The team of threads that runs compiled kernels.

Workers are ordinary Python threads that spend their time in native code, without the GIL. One caller at a time
has the team; another that finds it busy works alone, and gets the same bits.
"""

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np

from nkern.codegen.cpu import runner
from nkern.codegen.cpu.loader import load
from nkern.codegen.cpu.target import host_target

_WORD = ctypes.c_int64


class Team:
    """Runs launch records, on the calling thread and on `size - 1` workers."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._code = [load(runner.Runner(), host_target())]
        self._run = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.c_void_p, _WORD, _WORD, _WORD)(self._code[0].address)
        self._state = np.zeros(runner.TEAM_BYTES, np.uint8)
        self._state_address = self._state.ctypes.data
        self._busy = threading.Lock()
        self._asleep: list[Any] = []
        self._started = False

    def run(self, records: int, count: int, slots: Any, scratch: int, pitch: int, shared: bool) -> None:
        """Run `count` records. Thread i has the scratch memory at `scratch + i * pitch`."""
        if not shared or not self._busy.acquire(blocking=False):
            self._run(records, count, slots, scratch, pitch, 0)
            return
        try:
            if not self._started:
                self._start()
            while self._asleep:
                self._asleep.pop().release()
            self._run(records, count, slots, scratch, pitch, self._state_address)
        finally:
            self._busy.release()

    def _start(self) -> None:
        self._code.append(load(runner.Worker(), host_target()))
        self._started = True
        for thread in range(1, self.size):
            threading.Thread(target=self._work, args=(thread,), name=f"nkern-{thread}", daemon=True).start()

    def _work(self, thread: int) -> None:
        work = ctypes.CFUNCTYPE(None, _WORD, _WORD)(self._code[-1].address)
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            work(self._state_address, thread)
            self._asleep.append(alarm)
            alarm.acquire()


@functools.cache
def team(size: int) -> Team:
    """Return the process's team of this size."""
    return Team(size)


# A forked child has none of its parent's workers.
os.register_at_fork(after_in_child=team.cache_clear)
