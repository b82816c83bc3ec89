"""What `nkern doctor` finds, and how a finding travels from a rank to the report."""

import contextlib
import json
import textwrap
from typing import Final, Literal, NamedTuple

from nkern.infer.layout.columns import WIDTH

Level = Literal["ok", "note", "warning", "problem", "step", "done"]

OK: Final = "ok"
NOTE: Final = "note"
WARNING: Final = "warning"
PROBLEM: Final = "problem"
# These two are not printed. The first comes before each check, so that a crash or a hang can be put down to that.
STEP: Final = "step"
DONE: Final = "done"

CACHE_FIX = "Set NKERN_CACHE_DIR to a folder that you, and only you, can write to."

_MARK = "nkern-finding/1 "
_MARGIN = " " * 24
_LONGEST = 1200


class Finding(NamedTuple):
    """One entry of the report. Only a `PROBLEM` makes the command fail."""

    level: Level
    topic: str
    text: str = ""
    fix: str = ""

    def encoded(self) -> str:
        """Return a line that can be told from whatever else a rank or its launcher prints."""
        return _MARK + json.dumps(self)

    @classmethod
    def decoded(cls, line: str) -> "Finding | None":
        """Return the finding in a line of output, if it holds one."""
        with contextlib.suppress(ValueError, TypeError):
            return cls(*json.loads(line.partition(_MARK)[2]))
        return None

    def __str__(self) -> str:
        entry = _wrapped(f"{self.level:<9}{self.topic}".ljust(len(_MARGIN)), self.text)
        if not self.fix:
            return entry
        return entry + "\n" + _wrapped(_MARGIN, f"Fix: {self.fix}")


def _wrapped(head: str, text: str) -> str:
    # Paths, settings and other programs' messages must not drive the terminal.
    plain = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(text.split()))
    if len(plain) > _LONGEST:
        plain = f"{plain[:_LONGEST]}..."
    return textwrap.fill(
        plain, WIDTH, initial_indent=head, subsequent_indent=_MARGIN, break_long_words=False, break_on_hyphens=False
    )


def counted(number: int, noun: str) -> str:
    """Return "1 rank" or "2 ranks"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
