"""Runs every test that is marked `ranks` again on real MPI ranks."""

import os

import pytest
from launch import ROOT, run

# Three ranks give uneven and empty shards, and four a mesh. The other counts run what depends most on the count.
SELECTIONS = {
    2: "not compiled and (test_faults or test_random_p or test_tensors or test_npy or test_checkpoints or pytorch)",
    3: "not compiled or test_random_ or test_nn or test_large or test_faults",
    4: "not (compiled or test_standard or test_mistakes or test_bad_input or test_safetensors or test_launching or "
    "test_interface or test_many or test_npy or test_nn)",
    5: "not compiled and (test_random_p or test_random_n or test_many)",
}


@pytest.mark.parametrize("ranks", SELECTIONS)
def test_marked_tests_pass(ranks):
    selection = "" if os.environ.get("NKERN_TEST_LONG") else SELECTIONS[ranks]
    options = ["-q", "-x", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark", "-m", "ranks", "-k", selection]
    result = run(["-m", "pytest", *options, ROOT / "tests"], ranks, env={"NKERN_TIMEOUT": 300}, timeout=3600)
    assert result.stdout.count(" passed") == ranks
