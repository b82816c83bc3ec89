"""Takes nkern's frames out of the traceback of an error that the user's input caused."""

import os
from types import FrameType, TracebackType

SETTING = "NKERN_FULL_TRACEBACK"
# These modules' frames lie between two of nkern's.
_BETWEEN = ("contextlib", "dataclasses")


def is_own(frame: FrameType) -> bool:
    """Return whether a frame runs nkern's code."""
    return _package(frame) == "nkern"


def trim(error: BaseException) -> None:
    """Leave only the user's frames in a traceback. A bare `raise` then adds none for the frame that caught it."""
    if os.environ.get(SETTING, "") not in ("", "0"):
        return
    entries = []
    entry = error.__traceback__
    while entry is not None:
        if not is_own(entry.tb_frame) and _package(entry.tb_frame) not in _BETWEEN:
            entries.append(entry)
        entry = entry.tb_next
    # The entries are copied, since another thread may be raising the same ones.
    for kept in reversed(entries):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    error.__traceback__ = entry


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
