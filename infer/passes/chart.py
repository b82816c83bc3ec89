"""A plan as HTML: where its predicted time goes, and which steps communicate."""

from collections.abc import Sequence

from nkern.infer.layout.drawing import RULE, Markup, caption, element, figure, grid
from nkern.infer.passes.table import Row, StepTable, share_text

# Blue and orange stay apart under the common kinds of colour blindness.
_COMPUTES = "rgb(66,133,214)"
_SENDS = "rgb(235,137,30)"
# The parts into which the strip is cut.
_PARTS = 400
# The pixels of the longest bar.
_BAR = 80
_CELL = "padding:2px 6px;white-space:pre;max-width:none;border:none"


def html(heading: str, table: StepTable, totals: Sequence[str]) -> str:
    parts = [caption(heading, True)]
    if table.total:
        parts += _strip(table)
    for title, rows in table.sections(False):
        if title:
            parts.append(caption(title, True))
        parts.append(_grid(rows, table.total))
    return figure(*parts, *map(caption, totals))


def _strip(table: StepTable) -> list[Markup]:
    runs = [
        element("span", f"display:inline-block;height:16px;width:{length / _PARTS:.2%};{_paint(sends)}")
        for sends, length in table.strip(_PARTS)
    ]
    keys = [
        element("span", "margin-right:16px", _bar(10, sends), f" {text}")
        for sends, text in zip((False, True), table.shares(), strict=True)
    ]
    return [
        element("div", "max-width:760px;white-space:nowrap;line-height:0;margin:6px 0 4px", *runs),
        element("div", "", *keys, element("span", "opacity:.8", "in the order of the steps")),
    ]


def _grid(rows: Sequence[Row], total: float) -> Markup:
    head, *body = rows
    most = max(row.seconds for row in rows) or 1
    lines = [_line(head, f"{_CELL};font-weight:600;border-bottom:{RULE}", ["share"])]
    for row in body:
        style = f"{_CELL};background:rgba(235,137,30,.14)" if row.sends else _CELL
        bar = _bar(max(round(_BAR * row.seconds / most), 1), row.sends)
        lines.append(_line(row, style, [bar, f" {share_text(row.seconds, total)}"] if row.seconds else []))
    return grid("border-collapse:collapse", lines)


def _line(row: Row, style: str, share: Sequence[str]) -> list[Markup]:
    cells = row.cells
    left = f"{style};text-align:left"
    right = f"{style};text-align:right"
    wrapped = f"{left};white-space:normal;min-width:150px"
    if cells.result:
        middle = [element("td", wrapped, cells.what), element("td", wrapped, cells.result)]
    else:
        middle = [element("td", wrapped, cells.what, colspan=2)]
    return [
        element("td", right, cells.number),
        element("td", left, cells.kind),
        *middle,
        element("td", right, cells.sends),
        element("td", right, cells.time),
        element("td", left, *share),
        element("td", left, cells.line),
    ]


def _bar(pixels: int, sends: bool) -> Markup:
    return element("span", f"display:inline-block;height:10px;width:{pixels}px;{_paint(sends)}")


def _paint(sends: bool) -> str:
    return f"background:{_SENDS if sends else _COMPUTES}"
