"""Fits tables and sentences to a terminal's 80 columns."""

import itertools
import re
import textwrap
from collections.abc import Sequence

WIDTH = 80
_GAP = "  "
_NARROWEST = 16
# Stands for a space at which no line ends.
_GLUE = "\N{NO-BREAK SPACE}"
# A shape or a mesh's layout, and a number with its unit.
_PHRASE = re.compile(r"\((?:[^()a-z]|\([^()]*\))*\)|[0-9] (?:[KMGT]iB|B|[mu]?s)\b")


def unbroken(text: str) -> str:
    """Return text that `wrapped` keeps on one line if it can."""
    return text.replace(" ", _GLUE)


def wrapped(text: str, width: int = WIDTH, indent: str = "") -> list[str]:
    """Return the lines of some text. Those that continue a line of it start with `indent`."""
    wrapper = textwrap.TextWrapper(width, subsequent_indent=indent, break_on_hyphens=False)
    glued = _PHRASE.sub(lambda found: unbroken(found[0]), text)
    return [line.replace(_GLUE, " ") for own in glued.split("\n") for line in wrapper.wrap(own) or [""]]


def table_rows(rows: Sequence[Sequence[str]], sides: str) -> list[list[str]]:
    """Return the lines of each row. A column keeps to the left, "<", or the right, ">", or wraps to fit, "~"."""
    widths = [max(len(line) for cell in cells for line in cell.split("\n")) for cells in zip(*rows, strict=True)]
    if "~" in sides:
        at = sides.index("~")
        excess = sum(widths) + len(_GAP) * (len(widths) - 1) - WIDTH
        widths[at] = min(widths[at], max(widths[at] - excess, _NARROWEST))
    formats = [f"{'>' if side == '>' else '<'}{width}" for side, width in zip(sides, widths, strict=True)]
    found = []
    for row in rows:
        cells = [wrapped(x, width) if side == "~" else [x] for x, side, width in zip(row, sides, widths, strict=True)]
        lines = itertools.zip_longest(*cells, fillvalue="")
        found.append([_GAP.join(map(format, line, formats)).rstrip() for line in lines])
    return found


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Return all the lines of `table_rows`."""
    return [line for row in table_rows(rows, sides) for line in row]
