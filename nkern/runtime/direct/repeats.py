"""Counts the direct calls, and has the commonest made with no Python once a program proves to make many."""

import itertools

from nkern.infer.layout.environment import providers
from nkern.runtime import native_hook

# So many calls take about a tenth as long as loading the machine code does.
NATIVE_FROM = 2**14

calls = itertools.count()


def go_native() -> None:
    if native_hook.is_on():
        providers["direct_methods"]().install()
