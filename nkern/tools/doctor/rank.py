"""The process that makes one rank's checks for `nkern doctor`, and prints each finding as soon as it has it."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from nkern.comm import launcher
from nkern.infer.errors import Error
from nkern.tools.doctor import local_checks
from nkern.tools.doctor.findings import DONE, OK, PROBLEM, STEP, WARNING, Finding

_REINSTALL = "Install nkern in a new virtual environment. If this stays, report it as a bug."
_ALIKE = "Use one environment on every host, and export its settings to all: Open MPI's mpiexec needs -x NAME for each."

_LOCAL = {
    "versions": local_checks.versions,
    "settings": local_checks.settings,
    "MPI library": local_checks.library,
    "vectors": local_checks.vectors,
    "shared memory": local_checks.room,
    "cache": local_checks.folder,
    "self-test": local_checks.kernel,
}


def main(timeout: int, speaks: bool) -> None:
    """Make every check. What the ranks find together, rank 0 prints. One that fails ends them."""

    def say(finding: Finding) -> None:
        if speaks:
            print(finding.encoded(), flush=True)

    def run(topic: str, check: Callable[[], Iterator[Finding]], found: list[Finding]) -> bool:
        # The doctor gives up sooner. This ends a process that it could not reach.
        signal.alarm(timeout + 10)
        say(Finding(STEP, topic))
        try:
            for finding in check():
                found.append(finding)
        except Error as error:
            found.append(Finding(PROBLEM, topic, error.cause, error.fix or _REINSTALL))
        except Exception as error:
            found.append(Finding(PROBLEM, topic, f"{type(error).__name__}: {error}", _REINSTALL))
        else:
            return True
        return False

    # The findings say whatever nkern would log.
    logging.getLogger("nkern").disabled = True
    local: list[Finding] = []
    for topic, check in _LOCAL.items():
        before = len(local)
        run(topic, check, local)
        for finding in local[before:]:
            say(finding)
    # Waits are the doctor's to end, since it can say why.
    os.environ["NKERN_TIMEOUT"] = "inf"
    os.environ.pop("NKERN_TARGET", None)
    for topic, check in _together(local):
        found: list[Finding] = []
        has_worked = run(topic, check, found)
        for finding in found:
            say(finding)
        if not has_worked:
            # Finalising MPI would wait for ranks that may be waiting for this one.
            os._exit(1)
    say(Finding(DONE, ""))


def _together(local: list[Finding]) -> list[tuple[str, Callable[[], Iterator[Finding]]]]:
    def job(name: str) -> Callable[[], Iterator[Finding]]:
        def check() -> Iterator[Finding]:
            from nkern.tools.doctor import job_checks

            yield from job_checks.merged(list(getattr(job_checks, name)()))

        return check

    def differences() -> Iterator[Finding]:
        from nkern.tools.doctor import job_checks

        # Only rank 0 counts the cache, and each host may have its own.
        for finding in job_checks.merged([x for x in local if x[:2] != (OK, "cache")], local):
            if finding.level == OK and finding.topic in ("versions", "settings", "MPI library"):
                yield finding._replace(level=WARNING, text=f"{finding.text}, unlike rank 0.", fix=_ALIKE)
            else:
                yield finding

    steps = {"ranks": "seats", "collectives": "collectives", "self-test": "computation", "CUDA": "cuda"}
    return [("launcher", job("start")), ("ranks", differences), *((topic, job(name)) for topic, name in steps.items())]


if __name__ == "__main__":
    # In a trial launch the ranks share one output, so only the first speaks.
    main(int(sys.argv[1]), sys.argv[2] == "all" or launcher.rank() == 0)
