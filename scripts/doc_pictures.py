"""Draws the pictures in docs/ from nkern's own output. It needs matplotlib.

mpiexec -n 2 python scripts/doc_pictures.py

The plan and the timeline come from running the code of docs/profiling.md.
"""

import colorsys
import contextlib
import json
import re
import runpy
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

import nkern as nk

DOCS = Path(__file__).resolve().parents[1] / "docs"
BLUE, ORANGE, GREY, PALE = "#4285d6", "#eb891e", "#9aa0a6", "#fbe3c8"
# The colour of each category of event, in the order in which they nest.
CATEGORIES = {"call": GREY, "kernel": BLUE, "waiting": PALE, "moving": ORANGE}


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / name, dpi=110, bbox_inches="tight", metadata={"Software": None})


def draw_layout(axes: Axes, spec: nk.infer.TensorSpec) -> None:
    """Draw the blocks that a notebook shows for `spec`, with their text and hues. All are drawn the same size."""
    rows = list(ElementTree.fromstring(spec._repr_html_()).iter("tr"))
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            hue = int(re.findall(r"hsla\((\d+)", cell.attrib["style"])[0]) / 360
            fill, edge = colorsys.hls_to_rgb(hue, 0.88, 0.7), colorsys.hls_to_rgb(hue, 0.5, 0.6)
            width, height = 1 / len(row), 1 / len(rows)
            corner = (x * width + 0.01, y * height + 0.01)
            axes.add_patch(Rectangle(corner, width - 0.02, height - 0.02, facecolor=fill, edgecolor=edge))
            text = "\n".join(cell.itertext())
            axes.text((x + 0.5) * width, (y + 0.5) * height, text, ha="center", va="center", size=8, family="monospace")
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.axis("off")


def draw_layouts() -> None:
    line, mesh = nk.Placement("cpu", [0, 1]), nk.Placement("cpu", [[0, 1], [2, 3]])
    cases = {
        "B": (line, [nk.B]),
        "S(0)": (line, [nk.S(0)]),
        "S(1)": (line, [nk.S(1)]),
        "P": (line, [nk.P]),
        "(S(0), S(1)) on a 2 x 2 mesh": (mesh, [nk.S(0), nk.S(1)]),
        "(S(0), B) on a 2 x 2 mesh": (mesh, [nk.S(0), nk.B]),
    }
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    for number, (title, (placement, sbp)) in enumerate(cases.items(), 1):
        axes = figure.add_subplot(2, 3, number)
        draw_layout(axes, nk.infer.TensorSpec.create((7, 6), nk.float32, placement, sbp))
        axes.set_title(title, size=10, family="monospace")
    save(figure, "layouts.png")


def draw_plan(text: str) -> None:
    """Draw a plan as a terminal shows it, with its bars in the colours that a notebook gives them."""
    lines = text.splitlines()
    columns = max(map(len, lines))
    figure = Figure(figsize=(columns * 0.0845, len(lines) * 0.2))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, columns), ylim=(len(lines), 0))
    axes.axis("off")
    for y, line in enumerate(lines):
        for x, character in enumerate(line):
            if character in "█░":
                axes.add_patch(Rectangle((x, y + 0.2), 1, 0.6, color=BLUE if character == "█" else ORANGE))
            else:
                axes.text(x, y + 0.72, character, size=10, family="monospace")
    save(figure, "plan.png")


def draw_timeline(events: list[dict[str, Any]]) -> None:
    """Draw a profile's slices, with a row for each rank's calls and one for what happens inside them."""
    slices = [event for event in events if event["ph"] == "X" and event.get("cat") in CATEGORIES]
    start = min(event["ts"] for event in slices)
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    axes = figure.add_subplot()
    for event in slices:
        top = event["pid"] + (0 if event["cat"] == "call" else 0.2)
        height = 0.18 if event["cat"] == "call" else 0.5
        span = ((event["ts"] - start) / 1e3, event["dur"] / 1e3)
        axes.broken_barh([span], (top, height), color=CATEGORIES[event["cat"]], linewidth=0)
    axes.set_yticks([pid + 0.35 for pid in names], list(names.values()))
    axes.set_xlabel("milliseconds")
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    keys = [Patch(color=colour, label=name) for name, colour in CATEGORIES.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    save(figure, "timeline.png")


def main() -> None:
    if nk.world_size() != 2:
        raise SystemExit("The pictures show two ranks, so run this under mpiexec -n 2.")
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "profiling.md").read_text(), re.DOTALL)
    with tempfile.TemporaryDirectory() as own, contextlib.chdir(own):
        Path("mlp.py").write_text("\n".join(blocks))
        page = runpy.run_path("mlp.py")
        if nk.rank() == 0:
            draw_layouts()
            draw_plan(repr(page["plan"]))
            draw_timeline(json.loads(Path("steps.json").read_text())["traceEvents"])


if __name__ == "__main__":
    main()
