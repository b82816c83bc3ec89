"""Writes the table of op types in docs/jobs.md. With --check, it only compares."""

import re
import sys

from launch import ROOT

import nkern as nk
from nkern import infer

PAGE = ROOT / "docs/jobs.md"
SPACES = {"nk": nk, "nk.nn": nk.nn, "nk.linalg": nk.linalg, "nk.fft": nk.fft, "nk.random": nk.random}
BUILDER = "The builder"


def source(name):
    """Return the first namespace that has a function of this name, or else the builder."""
    prefix, _, function = name.rpartition(".")
    if prefix:
        return f"`nk.{prefix}`"
    for title, space in SPACES.items():
        # nk.scan adds several ops, of which "scan" is the last.
        if function in space.__all__ and callable(getattr(space, function)) and function != "scan":
            return f"`{title}`"
    return BUILDER


def page():
    rows = {title: [] for title in [BUILDER, *(f"`{title}`" for title in SPACES)]}
    for name in infer.op_types():
        rows[source(name)].append(name)
    table = "".join(f"| {title} | `{' '.join(sorted(names))}` |\n" for title, names in rows.items())
    return re.sub(r"(\| From \| Op types \|\n.*\n)(\|.*\n)*", lambda match: match[1] + table, PAGE.read_text())


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        assert PAGE.read_text() == page(), "Run python tests/support/op_types_table.py."
    else:
        PAGE.write_text(page())
