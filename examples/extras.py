"""Stops an example whose packages are not installed, with the command that installs them."""

import importlib.util
import sys
from pathlib import Path

import nkern as nk

_EXAMPLES = 'Run this in nkern\'s clone: pip install ".[examples]"'


def require(*packages: str, fix: str = _EXAMPLES) -> None:
    """Every rank stops, and only rank 0 says why."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if not missing:
        return
    if nk.rank() == 0:
        print(f"{Path(sys.argv[0]).name} needs {', '.join(missing)}.\n{fix}", file=sys.stderr, flush=True)
    sys.exit(1)
