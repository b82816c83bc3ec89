"""A plan as HTML: where its predicted time goes, and which steps communicate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nkern.infer.layout.drawing import RULE, Markup, caption, element, figure, grid
from nkern.infer.passes import table

if TYPE_CHECKING:
    from nkern.infer.passes.plan import Plan

# Blue and orange stay apart under the common kinds of colour blindness.
_COMPUTES, _SENDS = "rgb(66,133,214)", "rgb(235,137,30)"
# The parts into which the strip is cut, and the pixels of the longest bar.
_PARTS, _BAR = 400, 80


def html(plan: "Plan") -> str:
    """Return the drawing."""
    title, *totals = table.text(plan, with_steps=False).splitlines()
    parts = [caption(title, True)]
    if sum(plan.step_seconds):
        parts += _strip(plan)
    for name, rows in table.sections(plan, False):
        parts += [caption(name, True)] * bool(name)
        parts.append(_table(rows, sum(plan.step_seconds)))
    return figure(*parts, *map(caption, totals))


def _strip(plan: "Plan") -> list[Markup]:
    runs = [
        element("span", f"display:inline-block;height:16px;width:{length / _PARTS:.2%};{_paint(sends)}")
        for sends, length in table.strip(plan, _PARTS)
    ]
    computing, sending = table.shares(plan)
    keys = [
        element("span", "margin-right:16px", _bar(10, sends), f" {text}")
        for sends, text in ((False, computing), (True, sending))
    ]
    return [
        element("div", "max-width:760px;white-space:nowrap;line-height:0;margin:6px 0 4px", *runs),
        element("div", "", *keys, element("span", "opacity:.8", "in the order of the steps")),
    ]


def _table(rows: Sequence[table.Row], total: float) -> Markup:
    most = max(row.seconds for row in rows) or 1
    lines = []
    for row in rows:
        style = "padding:2px 6px;white-space:pre;max-width:none;border:none"
        style += f";font-weight:600;border-bottom:{RULE}" if row is rows[0] else ""
        style += ";background:rgba(235,137,30,.14)" if row.sends else ""
        number, kind, what, result, sends, time, line = row.cells
        left, right = f"{style};text-align:left", f"{style};text-align:right"
        wrapped = f"{left};white-space:normal;min-width:150px"
        middle = [element("td", wrapped, x, colspan=0 if result else 2) for x in [what, result][: 1 + bool(result)]]
        share = [_bar(max(round(_BAR * row.seconds / most), 1), row.sends), f" {table.share_text(row.seconds, total)}"]
        share = ["share"] if row is rows[0] else share if row.seconds else []
        lines.append(
            [
                *(element("td", right, number), element("td", left, kind), *middle),
                *(element("td", right, sends), element("td", right, time)),
                *(element("td", left, *share), element("td", left, line)),
            ]
        )
    return grid("border-collapse:collapse", lines)


def _bar(pixels: int, sends: bool) -> Markup:
    return element("span", f"display:inline-block;height:10px;width:{pixels}px;{_paint(sends)}")


def _paint(sends: bool) -> str:
    return f"background:{_SENDS if sends else _COMPUTES}"
