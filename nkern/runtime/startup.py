"""The little that has to happen when nkern is imported."""

import functools
import importlib

from nkern.backends import notice
from nkern.comm import launcher
from nkern.infer.layout import environment
from nkern.runtime import interrupts, native_hook


def connect(native: native_hook.Plugin, job_functions: str) -> None:
    """Tell inference whom to ask about the job, and under a launcher, make an uncaught exception end the job."""
    modules = {
        "world": "nkern.runtime.world",
        "launching": "nkern.runtime.jobs.launching",
        "profiles": "nkern.runtime.profiles",
        "functions": job_functions,
    }
    for name, module in modules.items():
        environment.providers[name] = functools.cache(functools.partial(importlib.import_module, module))
    native_hook.plugin = native
    interrupts.guard_finalisers()
    launcher.claim()
    notice.is_due = launcher.rank() == 0 and not launcher.is_child()
    if launcher.was_launched() and launcher.expected_size() != 1:
        launcher.guard_exceptions()
