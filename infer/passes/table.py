"""The table of steps that a plan prints as."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nkern.infer.ir.steps import Collective, Kernel, ParallelStep, Step, WaitStep
from nkern.infer.ir.views import Buffer
from nkern.infer.layout.columns import table_rows, unbroken, wrapped
from nkern.infer.layout.drawing import bytes_text, time_text

# The most characters of a cell, and of a file's name with its line.
_WIDTH = 72
_LINE_WIDTH = 300
# The most kinds of kernel that are listed under a shared launch.
_MEMBERS = 8
# A long plan shows only so many steps from its start, from its end, and by their time.
_LONG = 100
_FIRST = 15
_LAST = 5
_SLOWEST = 12
# The marks for computing and for communicating, and how many make the longest bar and the strip.
_MARKS = "█░"
_BAR = 6
_STRIP = 30


class Cells(NamedTuple):
    """The text of one line of the table."""

    number: str = ""
    kind: str = ""
    what: str = ""
    result: str = ""
    sends: str = ""
    time: str = ""
    line: str = ""


class Row(NamedTuple):
    """A line of the table, its predicted time, and whether it communicates."""

    cells: Cells
    seconds: float = 0
    sends: bool = False


_HEAD = Row(Cells("", "step", "what", "local result", "sends", "time", "line"))


class StepTable:
    """A plan's steps, each with its predicted time. `sending` is the part of the `total` that collectives take."""

    def __init__(self, steps: Sequence[Step], seconds: Sequence[float]) -> None:
        self._steps = steps
        self._seconds = seconds
        self._sending = [time if isinstance(step, Collective) else 0 for step, time in zip(steps, seconds, strict=True)]
        self.total = sum(seconds)
        self.sending = sum(self._sending)

    def lines(self, is_whole: bool) -> list[str]:
        """Return the text for a terminal."""
        lines = []
        for title, rows in self.sections(is_whole):
            if title:
                lines.append(title)
            lines += self._section_lines(rows)
        if self.total and any(isinstance(step, Collective) for step in self._steps):
            marks = "".join(_MARKS[sends] * length for sends, length in self.strip(_STRIP))
            key = ", ".join(f"{mark} {share}" for mark, share in zip(_MARKS, self.shares(), strict=True))
            lines.append(f"In order: {marks}  {key}")
        return lines

    def _section_lines(self, rows: Sequence[Row]) -> list[str]:
        """A terminal has no room for a column of the user's lines, so each stands above the steps that it made."""
        most = max(row.seconds for row in rows) or 1
        cells = [(*row.cells[:2], _what_cell(row.cells), row.cells.time, self._share_cell(row, most)) for row in rows]
        lines, *body = table_rows(cells, "><~><")
        heading = ""
        for row, own in zip(rows[1:], body, strict=True):
            if row.cells.line not in ("", heading):
                lines += wrapped(row.cells.line)
            heading = row.cells.line
            lines += own
        return lines

    def sections(self, is_whole: bool) -> list[tuple[str, list[Row]]]:
        """Return the tables, each with its title and its row of headings. A long plan's middle is left out."""
        count = len(self._steps)
        if not count:
            return []
        rows = self._rows()
        is_whole = is_whole or count <= _LONG
        listed = [_HEAD]
        for number, (step, row) in enumerate(zip(self._steps, rows, strict=True)):
            if is_whole or not _FIRST <= number < count - _LAST:
                listed.append(row)
                if isinstance(step, ParallelStep):
                    listed += _member_rows(step)
            elif number == _FIRST:
                listed.append(Row(Cells("…", what=f"{count - _FIRST - _LAST:,} more steps, which table() lists")))
        found = [("", listed)]
        if not is_whole:
            found.append(("The steps that take most time:", self._slowest(rows)))
        return [(title, [_printable_row(row) for row in own]) for title, own in found]

    def strip(self, parts: int) -> list[tuple[bool, int]]:
        """Cut the predicted time into equal parts, and return their runs: whether each communicates, and its length.

        A part that holds both kinds of step goes to the kind that is owed more, so the shares come out right.
        """
        ends = np.cumsum([0, *self._seconds])
        sent = np.cumsum([0, *self._sending])
        sent_by_part = np.interp(np.linspace(0, ends[-1], parts + 1), ends, sent)
        owed = np.floor(sent_by_part / ends[-1] * parts + 0.5)
        return [(sends, len(list(run))) for sends, run in itertools.groupby((np.diff(owed) > 0).tolist())]

    def shares(self) -> tuple[str, str]:
        """Return the shares of the time that go to computing and to communicating."""
        computing = share_text(self.total - self.sending, self.total)
        return f"computing {computing}", f"communicating {share_text(self.sending, self.total)}"

    def _rows(self) -> list[Row]:
        rows = []
        # The number of the collective that fills each buffer.
        starts: dict[Buffer, int] = {}
        for number, (step, seconds) in enumerate(zip(self._steps, self._seconds, strict=True)):
            cells = Cells(str(number), step.kind, *step.describe(), "", time_text(seconds), step.line)
            if isinstance(step, Collective):
                starts[step.views[-1].buffer] = number
                cells = cells._replace(sends=bytes_text(step.nbytes))
            elif isinstance(step, WaitStep):
                cells = cells._replace(what=f"for step {starts[step.views[-1].buffer]}", time="")
            elif isinstance(step, Kernel) and step.device != "cpu":
                cells = cells._replace(kind=f"{step.device} {step.kind}")
            rows.append(Row(cells, seconds, isinstance(step, Collective)))
        return rows

    def _slowest(self, rows: Sequence[Row]) -> list[Row]:
        """Return a row for each of the slowest sets of steps that are alike, as those of repeated layers are."""
        alike: dict[Cells, list[int]] = collections.defaultdict(list)
        for number, row in enumerate(rows):
            alike[row.cells._replace(number="", sends="", time="")].append(number)
        found = []
        for cells, numbers in alike.items():
            seconds = sum(self._seconds[number] for number in numbers)
            steps = [self._steps[number] for number in numbers]
            sent = [step.nbytes for step in steps if isinstance(step, Collective)]
            sends = bytes_text(sum(sent)) if sent else ""
            totals = cells._replace(number=f"{len(numbers):,} x", sends=sends, time=time_text(seconds))
            found.append(Row(totals, seconds, bool(sent)))
        found.sort(key=lambda row: -row.seconds)
        return [_HEAD, *found[:_SLOWEST]]

    def _share_cell(self, row: Row, most: float) -> str:
        if row.cells == _HEAD.cells:
            return "share"
        if not (row.seconds or row.sends):
            return ""
        # However brief, a collective gets one mark.
        length = max(round(_BAR * row.seconds / most), 1 if row.sends else 0)
        return f"{share_text(row.seconds, self.total):>4} {_MARKS[row.sends] * length}"


def _what_cell(cells: Cells) -> str:
    if cells == _HEAD.cells:
        return f"{cells.what} -> {cells.result}"
    if cells.sends:
        return f"{cells.what}; {unbroken(f'sends {cells.sends}')}"
    if not cells.result:
        return cells.what
    result, joint, others = cells.result.partition(" and ")
    return f"{cells.what} {unbroken(f'-> {result}')} {unbroken(joint.lstrip() + others)}".rstrip()


def _member_rows(step: ParallelStep) -> list[Row]:
    alike: dict[Cells, list[str]] = collections.defaultdict(list)
    for kernel in step.kernels:
        what, result = kernel.describe()
        alike[Cells(kind=f"  {kernel.kind}", what=what, line=kernel.line)].append(result)
    rows = [
        Row(cells._replace(result=results[0] if len(results) == 1 else f"{len(results)} results"))
        for cells, results in alike.items()
    ]
    if len(rows) > _MEMBERS:
        rows[_MEMBERS:] = [Row(Cells(what=f"and {len(rows) - _MEMBERS} more"))]
    return rows


def _printable_row(row: Row) -> Row:
    return row._replace(cells=Cells._make([*map(printable, row.cells[:-1]), printable(row.cells.line, _LINE_WIDTH)]))


def share_text(part: float, whole: float) -> str:
    """Return a share such as "12%"."""
    return "<1%" if 0 < part < whole / 200 else f"{part / (whole or 1):.0%}"


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "2 kernels"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(cell: str, width: int = _WIDTH) -> str:
    """Return text with its control characters escaped, cut to a width."""
    cell = cell if cell.isprintable() else repr(cell)[1:-1]
    return cell if len(cell) <= width else f"{cell[: width - 3]}..."
