"""Runs every test that is marked `ranks` again on real MPI ranks."""

import os
import re

import pytest
from launch import ROOT, passes

# Three ranks give uneven and empty shards, and four a mesh. The other counts run what depends most on the count.
SELECTIONS = {
    2: "not compiled and (test_faults or test_random_p or test_tensors or test_npy or test_checkpoints or pytorch)",
    3: "not compiled or test_random_ or test_nn or test_large or test_faults",
    4: "not (compiled or test_standard or test_mistakes or test_bad_input or test_safetensors or test_launching or "
    "test_interface or test_many or test_npy or test_nn)",
    5: "not compiled and (test_random_p or test_random_n or test_many)",
}


# The two longest are apart, so that different workers start on them.
@pytest.mark.parametrize("ranks", [4, 5, 3, 2])
def test_marked_tests_pass(ranks):
    selection = "" if os.environ.get("NKERN_TEST_LONG") else SELECTIONS[ranks]
    # Each rank would take seconds to collect the other files.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.ranks\b", path.read_text())]
    assert passes(["-m", "ranks", "-k", selection, *files], ranks, {"NKERN_TIMEOUT": 300}, timeout=3600) == ranks
