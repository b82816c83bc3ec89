"""Reads the paths that users give."""

import os
import re

from nkern.infer.errors import ArgumentError, ArgumentTypeError

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# A `pathlib.Path` keeps only one of a URL's two slashes. fsspec chains protocols with "::".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]*:/")


def local_path(path: PathLike) -> str:
    """Return a path as text, with `~` expanded. A URL is refused, since it would be taken for a folder's name."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise ArgumentTypeError(f"a {type(path).__name__} is not a path.", "Pass a str or a Path first.") from None
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not a path.")
    if _URL.match(text):
        fix = "Use a local or mounted folder, and copy the files to or from there."
        raise ArgumentError(f"{text} is a URL, not a path.", fix)
    expanded = os.path.expanduser(text)
    if expanded.startswith("~") and os.sep in expanded:
        fix = "Write ~/ for your own, or ./~ for a folder whose name starts so."
        raise ArgumentError(f"{text} starts with a home folder that does not exist.", fix)
    return expanded
