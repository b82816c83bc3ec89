"""What `nkern doctor` finds, and how a finding travels from a rank to the report."""

import contextlib
import json
import textwrap
from typing import NamedTuple

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "problem"
# These are not printed. A step is about to be taken, so a crash or a hang can be put down to it; or all are done.
STEP, DONE = "step", "done"

_MARK = "nkern-finding/1 "
_WIDTH, _MARGIN = 120, 24
_LONGEST = 1200


class Finding(NamedTuple):
    """One entry of the report. Only a `PROBLEM` makes the command fail."""

    level: str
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
        head = f"{self.level:<9}{self.topic}".ljust(_MARGIN)
        return _wrapped(head, self.text) + ("\n" + _wrapped(" " * _MARGIN, f"Fix: {self.fix}") if self.fix else "")


def _wrapped(head: str, text: str) -> str:
    # Paths, settings and other programs' messages must not drive the terminal.
    plain = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(text.split()))
    plain = plain if len(plain) <= _LONGEST else f"{plain[:_LONGEST]}..."
    indents = {"initial_indent": head, "subsequent_indent": " " * _MARGIN}
    return textwrap.fill(plain, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def counted(number: int, noun: str) -> str:
    """Return "1 rank" or "2 ranks"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
