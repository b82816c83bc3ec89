"""The paths that the examples are given, and the files that they write."""

import argparse
from pathlib import Path

import nkern as nk
from nkern.infer.paths import local_path


def argument(text: str) -> Path:
    """Read a path as nkern does. A shell leaves the `~` of `--out=~/run` as it is."""
    try:
        return Path(local_path(text))
    except nk.Error as error:
        raise argparse.ArgumentTypeError(f"{error.cause} {error.fix}") from None


def unlinked(path: Path) -> Path:
    """Return a path to write to, having removed a link that is there. Others may share the file behind it."""
    if path.is_symlink():
        path.unlink()
    return path
