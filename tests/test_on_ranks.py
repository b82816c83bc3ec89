"""Runs the tests that are marked `ranks` on real MPI ranks: each on one number of them, or in the long run on all."""

import re

import pytest
from launch import ROOT, passes
from layouts import LONG, long


# The two longest come first, so that different workers start on them.
@pytest.mark.parametrize("ranks", [3, 4, 2, *long(5)])
def test_marked_tests_pass(ranks):
    # Each rank would take seconds to collect the other files.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.ranks\b", path.read_text())]
    # Three ranks give uneven and empty shards, so they alone also take the tests that are marked `long`.
    options = ["-m", "ranks" if ranks == 3 else "ranks and not long", *([] if LONG else ["--dealt"])]
    assert passes([*options, *files], ranks, {"NKERN_TIMEOUT": 300}, timeout=7200) == ranks
