"""Counts the direct calls, and has the commonest made with no Python once a program proves to make many."""

import itertools

from nkern.infer.layout.environment import providers
from nkern.runtime import native_hook
from nkern.runtime.tracing import active

# So many calls take about a tenth as long as loading the machine code does.
NATIVE_FROM = 2**14

calls = itertools.count()


def go_native() -> None:
    """A trace's guards would follow the loading, so that waits for the count to come round again."""
    global calls
    if active.get() is not None:
        calls = itertools.count()
    elif native_hook.is_on():
        providers["direct_methods"]().install()
