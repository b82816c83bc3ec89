"""The process that makes one rank's checks for `nkern doctor`, and prints each finding as soon as it has it."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from nkern.comm import launcher
from nkern.infer.errors import Error
from nkern.tools.doctor import job_checks, local_checks
from nkern.tools.doctor.findings import DONE, OK, PROBLEM, STEP, WARNING, Finding
from nkern.tools.doctor.job_checks import merged

_REINSTALL = "Install nkern in a new virtual environment. If this stays, report it as a bug."
_ALIKE = "Use one environment on every host, and export its settings to all: Open MPI's mpiexec needs -x NAME for each."

Check = Callable[[], Iterator[Finding]]

_LOCAL: dict[str, Check] = {
    "versions": local_checks.versions,
    "settings": local_checks.settings,
    "MPI library": local_checks.mpi_library,
    "vectors": local_checks.vectors,
    "shared memory": local_checks.shm_room,
    "cache": local_checks.cache_folder,
    "self-test": local_checks.kernel,
}


def main(timeout: int, speaks: bool) -> None:
    """Make every check, and print the findings if this rank `speaks`. A failure of the job's checks ends them."""

    def say(finding: Finding) -> None:
        if speaks:
            print(finding.encoded(), flush=True)

    def run(topic: str, check: Check) -> tuple[list[Finding], bool]:
        """Return a check's findings, and whether it reached its end."""
        # The doctor gives up sooner. This ends a process that it could not reach.
        signal.alarm(timeout + 10)
        say(Finding(STEP, topic))
        found = []
        has_finished = False
        try:
            for finding in check():
                found.append(finding)
            has_finished = True
        except Error as error:
            found.append(Finding(PROBLEM, topic, error.cause, error.fix or _REINSTALL))
        except Exception as error:
            found.append(Finding(PROBLEM, topic, f"{type(error).__name__}: {error}", _REINSTALL))
        for finding in found:
            say(finding)
        return found, has_finished

    # The findings say whatever nkern would log.
    logging.getLogger("nkern").disabled = True
    local = [finding for topic, check in _LOCAL.items() for finding in run(topic, check)[0]]
    # The doctor ends a long wait itself, since it can say which check stalled.
    os.environ["NKERN_TIMEOUT"] = "inf"
    os.environ.pop("NKERN_TARGET", None)
    together: list[tuple[str, Check]] = [
        ("launcher", lambda: merged(job_checks.start())),
        ("ranks", lambda: _differences(local)),
        ("ranks", lambda: merged(job_checks.ranks())),
        ("collectives", lambda: merged(job_checks.collectives())),
        ("self-test", lambda: merged(job_checks.computation())),
        ("CUDA", lambda: merged(job_checks.gpus())),
    ]
    for topic, check in together:
        _, has_finished = run(topic, check)
        if not has_finished:
            # Finalising MPI would wait for ranks that may be waiting for this one.
            os._exit(1)
    say(Finding(DONE, ""))


def _differences(local: list[Finding]) -> Iterator[Finding]:
    """Return what other ranks found by themselves and this one did not."""
    # Only rank 0 counts the cache, and each host may have its own.
    compared = [finding for finding in local if (finding.level, finding.topic) != (OK, "cache")]
    for finding in merged(compared, local):
        if finding.level == OK and finding.topic in ("versions", "settings", "MPI library"):
            yield finding._replace(level=WARNING, text=f"{finding.text}, unlike rank 0.", fix=_ALIKE)
        else:
            yield finding


if __name__ == "__main__":
    # In a trial launch the ranks share one output, so only the first speaks.
    main(int(sys.argv[1]), sys.argv[2] == "all" or launcher.rank() == 0)
