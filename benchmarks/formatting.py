"""Tables and numbers, as the report and the docs write them."""

from collections.abc import Sequence


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Columns that are empty are left out."""
    kept = [at for at in range(len(header)) if any(line[at] for line in lines)]
    cells = [[line[at].replace("|", "\\|") for at in kept] for line in (header, ["---"] * len(header), *lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    """Return a ratio with no more digits than a noisy host supports."""
    return f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.2f}"


def listed(items: Sequence[str]) -> str:
    *most, last = items
    return f"{', '.join(most)} and {last}" if most else last
