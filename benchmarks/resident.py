"""The memory that this process has, and that the host has."""

import re
from pathlib import Path

GIB = 2**30


def _bytes(path: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(path).read_text())[0])


def resident(field: str = "VmHWM") -> int:
    """This process's bytes in memory: by default the most so far. `getrusage` would count its parent's too."""
    return _bytes("/proc/self/status", field)


def host_memory(field: str) -> int:
    return _bytes("/proc/meminfo", field)
