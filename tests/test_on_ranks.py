"""Runs the tests that are marked `ranks` on real MPI ranks: each on one number of them, or in the long run on all."""

import re

import pytest
from launch import ROOT, passes
from layouts import LONG


# The two longest come first, so that different workers start on them.
@pytest.mark.parametrize("ranks", [3, 4, 2, 5])
def test_marked_tests_pass(ranks):
    # Each rank would take seconds to collect the other files.
    marker = r"mark\.ranks\b" if LONG or ranks < 5 else r"mark\.ranks\([\d, ]*5"
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(marker, path.read_text())]
    options = ["-m", "ranks"] if LONG else ["-m", "ranks", "--dealt"]
    assert passes([*options, *files], ranks, {"NKERN_TIMEOUT": 300}, timeout=7200) == ranks
