"""The little that has to happen when nkern is imported."""

import functools
import importlib

from nkern.backends import notice
from nkern.comm import launcher
from nkern.infer.layout import environment
from nkern.runtime import interrupts


def connect(**providers: str) -> None:
    """Name the modules that lower layers ask for. Under a launcher, make an uncaught exception end the job."""
    for name, module in providers.items():
        environment.providers[name] = functools.cache(functools.partial(importlib.import_module, module))
    interrupts.guard_finalisers()
    launcher.claim()
    notice.is_due = launcher.rank() == 0 and not launcher.is_child()
    if launcher.was_launched() and launcher.expected_size() != 1:
        launcher.guard_exceptions()
