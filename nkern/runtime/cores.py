"""How many threads this rank may use, for our kernels and for BLAS alike."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nkern.comm import launcher
from nkern.comm.environment import core_share
from nkern.infer.errors import SetupError

MAX_THREADS = 1024


def thread_count() -> int:
    """Return `NKERN_NUM_THREADS`, or else this rank's share of cores, within `OMP_NUM_THREADS` and any CPU quota."""
    forced = os.environ.get("NKERN_NUM_THREADS")
    if forced:
        if not forced.isdecimal() or not 1 <= int(forced) <= MAX_THREADS:
            raise SetupError(f"NKERN_NUM_THREADS is {forced!r}.", f"Set it to a number from 1 to {MAX_THREADS}.")
        return int(forced)
    limit = os.environ.get("OMP_NUM_THREADS", "")
    share = min(core_share(), _quota(), int(limit) if limit.isdecimal() else MAX_THREADS)
    return max(int(share + 1e-6), 1)


@functools.cache
def _quota() -> float:
    """Return the cores that a container's limit allows each of its ranks."""
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return allowed / period / launcher.local_size()
    return MAX_THREADS


def limit_blas() -> None:
    """Hold NumPy's BLAS to this rank's share, so that ranks on one machine do not fight over its cores."""
    for library in _blas_libraries():
        if library.num_threads > thread_count():
            library.set_num_threads(thread_count())


def _blas_libraries() -> list[Any]:
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


# Finding them takes milliseconds, and NumPy's own is loaded with NumPy.
_first_blas_libraries = functools.cache(_blas_libraries)
_blas_lock = threading.RLock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's BLAS on the calling thread. The setting is the whole process's, so callers take turns."""
    with _blas_lock:
        counts = {library: library.num_threads for library in _first_blas_libraries()}
        threaded = [library for library, count in counts.items() if count > 1]
        try:
            for library in threaded:
                library.set_num_threads(1)
            yield
        finally:
            for library in threaded:
                library.set_num_threads(counts[library])
