"""`nkern doctor`: has the checks made in other processes, and prints one report.

A wrong MPI can abort or hang inside a call, and so can a wrong compiler or driver. So this process loads none of them.
Under a launcher its child takes its place as a rank.
"""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nkern.comm import launcher
from nkern.comm.environment import same_mpi
from nkern.tools.doctor.findings import DONE, NOTE, OK, PROBLEM, STEP, WARNING, Finding, counted

# The seconds for which a rank that has failed lets rank 0 speak first, and for which a process may take to end.
_GRACE = 3
# The most characters that are kept of what a check prints besides its findings.
_MOST_QUOTED = 2000

_NETWORK = (
    "Check that `nkern doctor` passes alone on each host, and that the hosts reach each other. On a busy machine, "
    "allow longer with --timeout."
)
_START = (
    "Check that the launcher came with the library, and any MPIR_CVAR_, OMPI_MCA_, FI_ or UCX_ variables that are set."
)
_LOCAL = "Install nkern in a new virtual environment. On a busy machine or file system, allow longer with --timeout."
_FIXES = {
    "launcher": f"{same_mpi() if launcher.name() == launcher.SLURM else _START} {_NETWORK}",
    "ranks": _NETWORK,
    "collectives": f"Try NKERN_SHARED_MEMORY=0. {_NETWORK}",
    "cache": "Set NKERN_CACHE_DIR to a folder on a file system that answers.",
    "CUDA": "Check the driver with nvidia-smi, and try NKERN_CUDA_AWARE_MPI=0.",
}
# What Open MPI's launcher says when it will not start, and the fix.
_REFUSALS = {
    "as root": Finding(
        PROBLEM,
        "launcher",
        "Open MPI refuses to run as root.",
        "Run as another user. In a container, set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1.",
    ),
    "not enough slots": Finding(
        WARNING,
        "launcher",
        "Open MPI has no room for 2 ranks here, so they were not tried.",
        "Ask for more cores or tasks, or try `mpiexec --oversubscribe -n 2 nkern doctor`.",
    ),
}


def examine(timeout: int, write: Callable[[str], None]) -> int:
    """Write the report, on rank 0, and return the exit status. Each step may take `timeout` seconds."""
    if launcher.rank() > 0:
        return _follow(timeout, write)
    found: list[Finding] = []

    def report(findings: Iterator[Finding]) -> None:
        for finding in findings:
            if finding.level not in (STEP, DONE):
                found.append(finding)
                write(str(finding))

    report(_findings(_checker(timeout, "all"), timeout))
    if not launcher.was_launched() and any(x.level == OK and x.topic == "MPI library" for x in found):
        report(_trial(timeout, list(found), write))
    problems = sum(finding.level == PROBLEM for finding in found)
    warnings = sum(finding.level == WARNING for finding in found)
    write(f"\n{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    return int(problems > 0)


def _follow(timeout: int, write: Callable[[str], None]) -> int:
    """Take part as a later rank. A failing status would have the launcher end rank 0 in the middle of its report."""
    found = list(_findings(_checker(timeout, "all"), timeout))
    if found[-1].level == DONE:
        return 0
    time.sleep(_GRACE)
    # Rank 0 could not be told, so this rank may have to speak. What keeps a rank from starting MPI mostly holds for
    # its whole host, so before that one rank speaks for each. Under Open MPI any does: had rank 0 failed too, the job
    # would have ended by now.
    if launcher.local_rank() == 0 or Finding(STEP, "ranks") in found or launcher.name() == launcher.OPEN_MPI:
        write(str(found[-1]._replace(text=f"rank {launcher.rank()} on {os.uname().nodename}: {found[-1].text}")))
        return 1
    return 0


def _trial(timeout: int, known: Sequence[Finding], write: Callable[[str], None]) -> Iterator[Finding]:
    """Launch two ranks with the mpiexec on PATH, and return what that adds."""
    own = shutil.which("mpiexec", path=Path(sys.prefix, "bin"))
    path = shutil.which("mpiexec")
    if path is None:
        fix = f"Activate the environment, or launch with {own}." if own else "Load the library's module, or use srun."
        yield Finding(WARNING if own else NOTE, "launcher", "there is no mpiexec on PATH.", fix)
    if mpiexec := path or own:
        write(f"\nWith `{mpiexec if mpiexec.isprintable() else ascii(mpiexec)} -n 2`:")
        is_past_local = False
        for finding in _findings([mpiexec, "-n", "2", *_checker(timeout, "first")], timeout, is_launch=True):
            is_past_local |= finding.topic == "launcher"
            # A launcher can change which library its ranks load.
            if finding not in known and (is_past_local or finding.level == PROBLEM or finding.topic == "MPI library"):
                yield finding


def _checker(timeout: int, speakers: str) -> list[str]:
    # Files in the current folder must not hide modules, unless nkern itself came from there.
    flags = [] if os.path.realpath(Path(__file__).parents[3]) == os.path.realpath(".") else ["-P"]
    return [sys.executable, *flags, "-m", "nkern.tools.doctor.rank", str(timeout), speakers]


def _findings(command: list[str], timeout: int, is_launch: bool = False) -> Iterator[Finding]:
    """Run the checks, and return their findings as they come. The last is `DONE`, or says what went wrong."""
    step = "launcher" if is_launch else "versions"
    # When MPI aborts a job, this process dies with it. Then the library's own message must have reached the user.
    errors = None if launcher.was_launched() else subprocess.STDOUT
    # The child takes this process's place in the job, and reaches the launcher through a descriptor that it inherits.
    unclaimed = {name: value for name, value in os.environ.items() if name != launcher.CLAIM}
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, close_fds=False, env=unclaimed
        )
    except OSError as error:
        yield Finding(PROBLEM, step, f"{command[0]} cannot be run: {error.strerror}.", "Install it again.")
        return
    lines = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read, args=(child, lines), daemon=True).start()
    last = Finding(STEP, step)
    said = ""
    deadline = time.monotonic() + timeout
    try:
        while line := lines.get(timeout=max(deadline - time.monotonic(), 0)):
            if finding := Finding.decoded(line.decode(errors="replace")):
                last = finding
                deadline = time.monotonic() + timeout
                step = finding.topic if finding.level == STEP else step
                yield finding
            elif time.monotonic() > deadline:
                raise queue.Empty
            elif len(said) < _MOST_QUOTED and line.strip(b"-=* \r\n"):
                said += line.decode(errors="replace")
        status = child.wait(timeout)
        if last.level == PROBLEM or (last.level == DONE and not status):
            return
        outcome = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    except (queue.Empty, subprocess.TimeoutExpired):
        outcome = f"gave no answer in {timeout} s"
    finally:
        _end(child)
    for sign, refusal in _REFUSALS.items():
        if is_launch and sign in said:
            yield refusal
            return
    doing = "starting MPI" if step == "launcher" else "this check"
    if last.level == DONE:
        step = "launcher"
        doing = "ending MPI"
    text = f"{doing} {outcome}. It said: {said}" if said else f"{doing} {outcome}."
    yield Finding(PROBLEM, step, text, _FIXES.get(step, _NETWORK if is_launch else _LOCAL))


def _read(child: "subprocess.Popen[bytes]", lines: "queue.SimpleQueue[bytes]") -> None:
    assert child.stdout is not None
    for line in child.stdout:
        lines.put(line)
    lines.put(b"")


def _end(child: "subprocess.Popen[bytes]") -> None:
    """End a process. A launcher that is asked first takes its ranks with it."""
    for stop in (child.terminate, child.kill):
        stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE)
