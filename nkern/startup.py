"""The little that has to happen when nkern is imported."""

from nkern.comm import launcher
from nkern.infer import environment


def connect() -> None:
    """Tell inference whom to ask about the job, and under a launcher, make an uncaught exception end the job."""
    environment.provide_machines(_machines)
    if launcher.was_launched() and launcher.expected_size() != 1:
        launcher.guard_exceptions()


def _machines() -> environment.Machines:
    from nkern.runtime import world

    return world.machines()
