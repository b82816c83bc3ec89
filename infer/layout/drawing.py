"""What the drawings of layouts and plans share, in a terminal and in a notebook."""

import sys

_ASCII = str.maketrans("┌┬┐├┼┤└┴┘─│█░…", "+++++++++-|#~:")

# Colours are translucent and text keeps the page's, so that both light and dark themes suit.
RULE = "1px solid rgba(128,128,128,.45)"
_FONT = "font:12px/1.45 ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"


def for_terminal(text: str) -> str:
    """Return a drawing, in ASCII if standard output could not take it."""
    try:
        text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except (UnicodeError, LookupError):
        return text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
    return text


def bytes_text(nbytes: int) -> str:
    """Return a size such as "3.0 KiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def time_text(seconds: float) -> str:
    """Return a time such as "3.0 ms"."""
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


class Markup(str):
    """HTML of our own. Any other text is escaped when it goes into an element."""

    __slots__ = ()


def element(tag: str, style: str, *children: str, **attributes: object) -> Markup:
    """Return an element. Its style is inline, so that nothing leaks into the page."""
    listed = "".join(f' {name}="{_quoted(str(x))}"' for name, x in {"style": style, **attributes}.items() if x)
    return Markup(f"<{tag}{listed}>{''.join(x if isinstance(x, Markup) else _escaped(x) for x in children)}</{tag}>")


def _quoted(text: str) -> str:
    # Every plan imports this module, and few are shown in a notebook.
    import html

    return html.escape(text)


def _escaped(text: str) -> str:
    # A notebook reads what lies between dollar signs as mathematics, unless they are in different elements.
    return _quoted(text).replace("$", "<span>$</span>")


def figure(*children: str) -> Markup:
    """Return the outermost element of a drawing."""
    return element("div", f"{_FONT};overflow-x:auto;margin:4px 0", *children)


def caption(text: str, is_title: bool = False) -> Markup:
    """Return a line above or below a drawing."""
    return element("div", "font-weight:600;margin:4px 0" if is_title else "opacity:.8", text)


def grid(style: str, rows: list[list[Markup]]) -> Markup:
    """Return a table of cells, without the stripes and margins that a notebook would give it."""
    lines = [element("tr", "background:none", *row) for row in rows]
    return element("table", f"font:inherit;color:inherit;table-layout:auto;margin:6px 0;{style}", *lines)
