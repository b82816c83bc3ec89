"""The memory that this process has."""

import re
from pathlib import Path


def resident(field: str = "VmHWM") -> int:
    """Its bytes in memory: by default the most so far. `getrusage` would count its parent's too."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
