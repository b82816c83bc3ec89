"""What the launcher's environment says about this process, and how a failure ends the whole job."""

import contextlib
import math
import os
import re
import signal
import sys
import time
from types import TracebackType
from typing import NoReturn

from nkern.infer.errors import SetupError

_RANK = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PALS_RANKID")
_SIZE = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")
_LOCAL_RANK = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID")
# Each of these differs from one launch to the next.
_JOB = ("PMIX_NAMESPACE", "SLURM_STEP_ID", "PALS_APID")
# A rank's children inherit the launcher's variables. They also inherit this one, which says whose those are.
CLAIM = "_NKERN_RANK_PROCESS"

OPEN_MPI, HYDRA, SLURM = "Open MPI's mpiexec", "MPICH's mpiexec", "Slurm's srun"

# Generous, since a member may be reading a data set or compiling.
DEFAULT_TIMEOUT = 1800.0
WARN_AFTER = 60.0
# In MiB.
SHARED_MEMORY = 1024

_owner = os.getpid()
_guarded = False


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def was_launched() -> bool:
    """Return whether an MPI launcher, or Slurm's, started this process."""
    return (_number(_RANK) is not None or (_number(_SIZE) or 1) > 1) and not is_child()


def claim() -> None:
    """Take the place in the job that the launcher's variables describe, so that no child of this process does."""
    if was_launched():
        os.environ[CLAIM] = f"{os.getpid()} {_launch()}"


def is_child() -> bool:
    """Return whether a rank started this process, other than through a launcher of its own."""
    launch = _launch()
    if launch is None:
        return False
    process, _, claimed = os.environ.get(CLAIM, "").partition(" ")
    is_claimed_by_another = process not in ("", str(os.getpid())) and launch in (claimed, "")
    return _is_worker() or is_claimed_by_another


def _is_worker() -> bool:
    """Return whether `multiprocessing` started this process, whose parent may not have imported nkern."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return False
    # A worker learns of its parent only after it has imported the main script.
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_starting or multiprocessing.parent_process() is not None


def _launch() -> str | None:
    """Return what tells this launch from any other, "" if the link to the launcher is closed, or None outside a job."""
    if (descriptor := _number(("PMI_FD",))) is not None:
        try:
            return str(os.fstat(descriptor).st_ino) if os.get_inheritable(descriptor) else ""
        except OSError:
            return ""
    if _number((*_RANK, *_SIZE)) is None:
        return None
    return repr([os.environ.get(name) for name in _JOB])


def expected_size() -> int | None:
    """Return the number of ranks that the launcher says it started."""
    return None if is_child() else _number(_SIZE)


def name() -> str:
    """Return whose launcher started this process. Either MPI's may run inside Slurm's, so they come first."""
    signs = {"OMPI_COMM_WORLD_SIZE": OPEN_MPI, "MPI_LOCALNRANKS": HYDRA, "SLURM_STEP_NUM_TASKS": SLURM}
    return next((found for sign, found in signs.items() if sign in os.environ), "an unknown launcher")


def rank() -> int:
    """Return the rank that the launcher gave this process, without starting MPI."""
    return (_number((*_RANK, "SLURM_PROCID")) or 0) if was_launched() else 0


def local_rank() -> int:
    """Return this process's position among those that the launcher started on this machine."""
    return _number(_LOCAL_RANK) or 0


def local_size() -> int:
    """Return the number of ranks that the launcher says it started on this machine."""
    return _number(_LOCAL_SIZE) or _slurm_local_size() or 1


def _slurm_local_size() -> int:
    """Slurm lists every node's count, as in "4(x2),3"."""
    node = _number(("SLURM_NODEID",)) or 0
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(repeats or 1)
        if node < 0:
            return int(count)
    return 0


def default_timeout() -> float:
    """Return the seconds for which a collective waits unless it is told otherwise."""
    return _seconds("NKERN_TIMEOUT", DEFAULT_TIMEOUT)


def chosen_timeout() -> float:
    """Return the timeout that the user has set, or infinity."""
    return _seconds("NKERN_TIMEOUT", math.inf)


def warn_after(timeout: float) -> float:
    """Return the seconds after which a wait with this timeout first warns."""
    return min(_seconds("NKERN_WARN_AFTER", WARN_AFTER), timeout / 2)


def shared_memory_limit() -> int:
    """Return the most bytes of shared memory that this rank may map."""
    text = os.environ.get("NKERN_SHARED_MEMORY") or str(SHARED_MEMORY)
    if not text.isdecimal():
        raise SetupError(f"NKERN_SHARED_MEMORY is {text!r}.", "Set it to a whole number of MiB, or to 0 for none.")
    return int(text) << 20


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name)
    if not text:
        return default
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise SetupError(f"{name} is {text!r}.", "Set it to a positive number of seconds.")


def end_job() -> NoReturn:
    """End every rank, with a non-zero status."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    # MPICH's launcher drops output that is still in its pipes.
    time.sleep(0.15)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        if mpi.COMM_WORLD.size > 1:
            mpi.COMM_WORLD.Abort(1)
        os._exit(1)
    # Before MPI has started, only death by a signal makes MPICH's launcher end the other ranks.
    os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)


def guard_exceptions() -> None:
    """Make an uncaught exception end the job. Otherwise the other ranks would wait for this one for ever."""
    global _guarded
    if _guarded:
        return
    _guarded = True
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if os.getpid() != _owner:
            report(kind, error, traceback)
            return
        # When every rank fails alike, the lowest ends the job before the others have printed the same traceback.
        own = rank()
        try:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            time.sleep(math.log2(own + 1) * 0.7 if own < 8 else 3)
            print(f"nkern: rank {own} raised an exception, so the job ends.", file=sys.stderr)
            report(kind, error, traceback)
        finally:
            end_job()

    sys.excepthook = hook
